"""The manual: its walk-throughs run, and its links, files, names and flags exist."""

import itertools
import json
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

import pytest
import typer.main
from clips import BLUE, PASSWORD, camera, scene, write_clip
from conftest import draw_scene, run_in_process
from fake_model import Lookout
from PIL import Image
from watchers import read_rows, receiver

import raincap
from raincap.cli import app
from raincap.model import folder as model_folder
from raincap.server.app import Server

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src" / "raincap"
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", *MANUAL, ROOT / "CONTRIBUTING.md", ROOT / "benchmarks/README.md"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
OTHERS_FLAGS = {"--multi_gpu"}  # Accelerate's

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def text_of(page):
    return page.read_text(encoding="utf-8")


def steps_of(page):
    """Each code block with its language, but a shell's line by line."""
    for language, code in BLOCK.findall(text_of(page)):
        lines = code.replace("\\\n", "").splitlines()
        if language in ("sh", "console"):
            yield from (("sh", line.removeprefix("$ ")) for line in lines if language == "sh" or line.startswith("$ "))
        else:
            yield language, code


def code_of(page):
    """The shell's lines, and all that stands between backticks."""
    spans = re.findall(r"`([^`]+)`", BLOCK.sub("", text_of(page)))
    return [*(line for language, line in steps_of(page) if language == "sh"), *spans]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, folder):
    file, _, anchor = link.partition("#")
    return (folder / file).exists() and (not anchor or anchor in anchors_of(folder / file))


@every_page
def test_links_lead_somewhere(page):
    links = re.findall(r'(?:\]\(|src=")(?!https://)([^)"]+)', BLOCK.sub("", text_of(page)))
    links = [page.name + link if link.startswith("#") else link for link in links]
    assert links
    assert [link for link in links if not leads_somewhere(link, page.parent)] == []


def test_the_readme_lists_every_page_and_the_code_names_no_other():
    assert [page.name for page in MANUAL if f"](docs/{page.name}) |" not in text_of(PAGES[0])] == []
    patterns = ("src/**/*.py", "src/**/*.toml", "tests/*.py", "benchmarks/*.py", "examples/*.py", "deploy/*")
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    named = {link for file in files for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", text_of(file))}
    assert named
    assert [link for link in named if not leads_somewhere(link, ROOT)] == []


@every_page
def test_source_files_and_python_names_exist(page):
    words = {word for code in code_of(page) for word in re.findall(r"[\w./-]+", code)}
    ours = ("src/", "tests/", "benchmarks/", "scripts/", "deploy/", "examples/", "data/", ".ci/")
    files = [word for word in words if word.endswith(".py") or word.startswith(ours)]
    assert [file for file in files if not (ROOT / file).exists() and not (SOURCE / file).exists()] == []
    imports = re.findall(r"^from (raincap\S*) import (.*)", text_of(page), re.MULTILINE)
    names = {f"{module}.{name}" for module, names in imports for name in names.split(", ")}
    for name in names | {word for word in words if word.startswith("raincap.")} - {"raincap.json"}:
        pkgutil.resolve_name(name)


def test_the_layout_has_every_package():
    table = text_of(ROOT / "CONTRIBUTING.md").split("| In `src/raincap` |")[1].split("\n\n")[0]
    assert set(re.findall(r"`(\w+)/`", table)) == {file.parent.name for file in SOURCE.glob("*/__init__.py")}


@pytest.fixture(scope="module")
def flags():
    """Of each command, and of each script."""
    main = typer.main.get_command(app)
    found = {
        name: {"--help", *(flag for option in command.params for flag in [*option.opts, *option.secondary_opts])}
        for name, command in [("raincap", main), *main.commands.items()]
    }
    scripts = [*ROOT.glob("benchmarks/*.py"), *ROOT.glob("scripts/*.py")]
    return found | {
        file.relative_to(ROOT).as_posix(): set(re.findall(r'"(--[\w-]+)"', text_of(file))) for file in scripts
    }


@every_page
def test_flags_exist(page, flags):
    """A flag must be its command's. One that stands alone must be some command's, or a script's on that page."""
    owners = [name for name in flags if not name.endswith(".py") or name in text_of(page)]
    wrong = []
    for code in code_of(page):
        code = re.sub(r"^(python |raincap (?=\w)|.* -m raincap )", "", code)
        first = code.split()[0]
        if first in flags or first.startswith("--"):
            known = flags.get(first) or OTHERS_FLAGS.union(*(flags[name] for name in owners))
            wrong += [(first, flag) for flag in re.findall(r"(?<!\S)--[\w-]+", code) if flag not in known]
    assert wrong == []


@every_page
def test_extras_exist(page):
    for project, extras in re.findall(r'pip install "(\.[\w/]*)\[([\w,]+)\]"', text_of(page)):
        offered = tomllib.loads(text_of(ROOT / project / "pyproject.toml"))["project"]["optional-dependencies"]
        assert set(extras.split(",")) <= set(offered)


def succeed(*arguments):
    assert run_in_process(*arguments) == 0, arguments


def follow(steps, stand_ins=None, run=succeed):
    """Do as a page says, with the tests' own servers and folders standing in for the reader's."""
    stand_ins = stand_ins or {}
    for language, code in steps:
        for theirs, ours in stand_ins.items():
            code = code.replace(theirs, ours)
        for host in re.findall(r"://(?:[^/\s]*@)?([\w.:-]+)", code if language != "yaml" else ""):
            assert any(ours.endswith(host) for ours in stand_ins.values()), f"{host} has no stand-in"
        match language, shlex.split(code, comments=True) if language == "sh" else None:
            case "sh", ["raincap", *arguments]:
                run(*arguments)
            case "sh", ["curl", *arguments]:
                subprocess.run(["curl", "--fail", "--silent", "--noproxy", "*", *arguments], check=True, timeout=60)
            case "python", _:
                exec(code, {})
            case "toml", _:
                Path("cameras.toml").write_text(code, encoding="utf-8")
            case ("sh", ["pip", "install", *_]) | ("yaml", _):
                pass  # Installing is checked in CI, and the YAML is Home Assistant's.
            case _:
                pytest.fail(f"cannot run {code}")


@pytest.fixture
def tiny_default(tiny_model, tmp_path, monkeypatch):
    """An empty folder to work in, where the model called "default" is a tiny one."""
    shutil.copytree(tiny_model, tmp_path / "packaged" / "default")
    monkeypatch.setattr(model_folder, "PACKAGED", tmp_path / "packaged")
    monkeypatch.chdir(tmp_path)


def test_the_camera_owner_s_walk_through(tmp_path, monkeypatch):
    def run(command, *arguments):
        for state in tmp_path.glob(".rows.jsonl.state*"):  # Or only the first run would alert.
            state.unlink()
        endless = command == "watch" and "--count" not in arguments
        succeed(command, *arguments, *["--count", 2 if "--config" in arguments else 1] * endless)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(vars(raincap), "load", lambda *_, **__: Lookout())
    Path("yard").mkdir()
    write_clip(Path("drive.mp4"), [scene(BLUE)] * 10)
    with camera(itertools.repeat([BLUE] * 30)) as flooded, receiver() as phone, receiver(listening=False) as broker:
        stand_ins = {f"admin:PASSWORD@192.0.2.{last}": f"admin:{PASSWORD}@{flooded.host}" for last in (10, 11)}
        stand_ins |= {"ntfys://ntfy.sh": f"json://{phone.host}", "192.0.2.2": broker.host, "/srv/ftp/yard": "yard"}
        steps = itertools.takewhile(lambda step: "venv" not in step[1], steps_of(ROOT / "docs/cameras.md"))
        follow(steps, stand_ins, run)  # Up to installing the service.
    assert {row["camera"] for row in read_rows(Path("rows.jsonl")) if "caption" in row} == {"road", "gate"}
    assert [post["message"].splitlines()[0] for post in phone.posts] == ["road (flood): blue"]
    assert any(Path("frames/road").glob(f"*-{phone.posts[0]['attachments'][0]['filename']}"))
    assert "blue" in Path("drive.vtt").read_text()


def test_the_alt_text_writer_s_walk_through(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    draw_scene(0)[0].save("photos/storm.jpg")
    follow(steps_of(ROOT / "docs/photos.md"))
    for file in ("gallery.html", "captions.csv", "photos/storm.xmp", "photos/storm.jpg.xmp", "photos/storm.txt"):
        assert "64 wide" in Path(file).read_text(encoding="utf-8"), file
    with Image.open("restored/storm.jpg") as restored:
        assert restored.format == "JPEG"


def test_the_researcher_s_walk_through(tiny_default, tiny_resnet, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "nltk", None)  # WordNet takes seconds to load, and METEOR has its own tests.
    Path("my-set/images").mkdir(parents=True)
    with Path("my-set/metadata.jsonl").open("w") as rows:
        for number in range(10):
            photo, captions = draw_scene(number)
            photo.save(f"my-set/images/{number}.png")
            print(json.dumps({"file_name": f"images/{number}.png", "text": captions}), file=rows)
    quick = {"--minutes 30": "--steps 1", "evaluate my-set/": "evaluate my-set/ --limit 3"}
    quick |= {"smoke": f"smoke --steps 1 --set backbone.name={tiny_resnet.as_posix()}"}
    follow(itertools.takewhile(lambda step: step[0] == "sh", steps_of(ROOT / "docs/research.md")), quick)
    printed = capsys.readouterr().out
    assert [
        word
        for word in ("Feature distance", "MyRestorer", "MyCaptioner", "PSNR", "theirs.jsonl")
        if word not in printed
    ] == []
    assert len(read_rows(Path("adapted.jsonl"))) == 10
    assert Path("storm.png").is_file() and Path("runs/smoke/report.html").is_file()


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_developer_s_walk_through(tiny_default, monkeypatch, capfd):
    steps, serve = steps_of(ROOT / "docs/developers.md"), Server.serve_until_stopped

    def go_on_in_a_second_terminal(server):
        thread = threading.Thread(target=serve, args=(server,), daemon=True)
        thread.start()
        try:
            assert server.ready.wait(60)
            follow(steps, {"127.0.0.1:8000": f"127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"})
        finally:
            server.should_exit = True
            thread.join(60)

    monkeypatch.setattr(Server, "serve_until_stopped", go_on_in_a_second_terminal)
    Path("examples").mkdir()
    for number, name in enumerate(("fog.jpg", "rain.png")):
        draw_scene(number)[0].save(f"examples/{name}")
    follow(steps, {"raincap serve": "raincap serve --port 0"})
    printed = capfd.readouterr().out
    assert "ok:" in printed and "failed: gone.jpg" in printed and printed.count('"doubt"') == 2
    with Image.open("restored.png") as restored, Image.open("examples/rain.png") as rainy:
        assert restored.size == rainy.size
