"""The two distributions. `.ci/wheel` installs the small one and uses it."""

import sys
import tomllib
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest
from conftest import run_in_process

from raincap.errors import RaincapError, import_extra

ROOT = Path(__file__).parents[1]
FULL, SLIM = (tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"] for folder in (".", "slim"))


def test_the_two_projects_are_in_step():
    for key in ("version", "license", "requires-python", "scripts"):
        assert SLIM[key] == FULL[key]
    assert (ROOT / "slim/LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()
    large = ("torch>", "transformers>", "opencv-python-headless>")
    assert SLIM["dependencies"] == [each for each in FULL["dependencies"] if not each.startswith(large)]
    extras = dict(SLIM["optional-dependencies"])
    assert extras.pop("rain") == [each for each in FULL["dependencies"] if each.startswith("opencv")]
    assert {"video", "serve", "heic", "mqtt"} <= extras.keys()
    assert extras.items() <= FULL["optional-dependencies"].items()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes these projects the only ones that seem to be installed."""

    def install(*projects):
        for project in projects:
            (tmp_path / project["name"]).mkdir()
            fields = [f"Name: {project['name']}", f"Version: 7.{len(project['name'])}"]
            fields += [f"Provides-Extra: {extra}" for extra in project["optional-dependencies"]]
            (tmp_path / project["name"] / "METADATA").write_text("\n".join(fields))
        monkeypatch.setattr(
            "importlib.metadata.Distribution.discover",
            lambda name: (PathDistribution(folder) for folder in tmp_path.glob(name)),
        )

    return install


@pytest.mark.parametrize("projects, version", [([FULL], "7.7"), ([SLIM], "7.12"), ([SLIM, FULL], "7.7")])
def test_the_version_is_that_of_whichever_is_installed(install, capsys, projects, version):
    install(*projects)
    assert run_in_process("--version") == 0
    assert capsys.readouterr().out == f"raincap {version}\n"


@pytest.mark.parametrize(
    "project, extra, command",
    [
        (FULL, "video", 'run: pip install ".[video]"'),
        (SLIM, "video", 'run: pip install "./slim[video]"'),
        (SLIM, "ray", 'run: pip uninstall raincap-slim, and then: pip install ".[ray]"'),
    ],
)
def test_a_missing_extra_names_the_install_that_has_it(install, project, extra, command):
    install(project)
    with pytest.raises(RaincapError) as refused:
        import_extra("no_such_module", extra, "This")
    assert str(refused.value).endswith(command)


def test_a_command_that_needs_the_full_install_says_so(install, monkeypatch, capsys):
    install(SLIM)
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr("raincap.cli.app", lambda **_: __import__("torch"))
    assert run_in_process() == 1
    assert capsys.readouterr().err.endswith('pip uninstall raincap-slim, and then: pip install "."\n')
    monkeypatch.setattr("raincap.cli.app", lambda **_: __import__("no_such_module"))
    with pytest.raises(ModuleNotFoundError):  # That is a fault of ours, and no install would mend it.
        run_in_process()
