"""The API's reference, as a reader would use it."""

import json
import shutil
import subprocess

import httpx
import jsonschema
import pytest
from lxml import html
from serving import data_uri, photo, serving


@pytest.fixture(scope="module")
def server():
    with serving(api_key="sesame") as server:
        server.api = httpx.get(f"{server.url}/openapi.json", trust_env=False).json()
        yield server


@pytest.fixture(scope="module")
def reference(server):
    return html.fromstring(httpx.get(f"{server.url}/docs", trust_env=False).text)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_every_route_has_a_command_that_works(server, reference, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(photo(7))
    commands = reference.xpath("//pre/code/text()")
    assert len(commands) == len(server.api["paths"])
    for command in commands:
        assert command.startswith(f"curl {server.url}/")
        command = command.replace("data:image/jpeg;base64,/9j/4AAQ...", data_uri(photo(7)))
        script = f"RAINCAP_API_KEY=sesame; {command} --fail --silent --noproxy '*'"
        printed = subprocess.run(["sh", "-c", script], cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout
        assert (b"Photo 7" in printed) == ("/caption" in command or "application/json" in command)
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["derain.png", "rain.png"]


def test_the_example_answers_fit_their_schemas(server, reference):
    for name, example in zip(("Captioned", "Health"), reference.xpath("//samp/text()"), strict=True):
        jsonschema.validate(json.loads(example), {"$ref": f"#/components/schemas/{name}"} | server.api)


def test_required_fields_are_marked(reference):
    for section, field in (("ChatRequest", "messages"), ("ResponsesRequest", "input")):
        assert reference.xpath(f"//section[@id='{section}']//td[b='required']/code/text()") == [field]
