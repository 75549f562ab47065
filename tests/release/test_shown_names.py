"""The commands, flags, routes, extras and Python names that a release's manual shows are still there."""

import inspect
import pkgutil
import tomllib
from pathlib import Path

import httpx
import pytest
import typer.main
from serving import serving

from raincap.cli import app

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(HERE.glob("*/names.toml")), ids=lambda file: file.parent.name)
def shown(request):
    return tomllib.loads(request.param.read_text())


def test_commands_and_flags(shown):
    commands = typer.main.get_command(app).commands
    for name, flags in shown["commands"].items():
        offered = {flag for option in commands[name].params for flag in [*option.opts, *option.secondary_opts]}
        assert set(flags.split()) - offered == set(), name


def test_python_names(shown):
    for name, keywords in shown["python"].items():
        found = pkgutil.resolve_name(name)
        if keywords:
            parameters = inspect.signature(found).parameters
            takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())  # Its own tests try each.
            assert takes_any or set(keywords.split()) - parameters.keys() == set(), name


def test_routes(shown):
    with serving() as server, httpx.Client(base_url=f"http://127.0.0.1:{server.port}", trust_env=False) as client:
        described = client.get("/openapi.json").json()["paths"]
        for method, path, *options in map(str.split, shown["routes"]):
            if method == "GET":
                assert client.get(path).status_code == 200, path
            else:
                offered = {each["name"] for each in described[path]["post"].get("parameters", [])}
                assert set(options) - offered == set(), path


def test_extras(shown):
    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
    assert set(shown["extras"].split()) - project["optional-dependencies"].keys() == set()
