"""What the page writes into the user's files."""

import tomllib

import pytest
from PIL import Image

from raincap.cameras.config import gather
from raincap.cameras.editing import labels_in, named, save_example, save_zones
from raincap.errors import RaincapError, UsageError

DRIVE = [[0.1, 1.0], [0.5, 0.4], [0.9, 1.0]]
URL = '"rtsp://admin:p%23ss@192.0.2.1/a"'
LAYOUTS = {
    "none": f"# top\n[cameras.gate] # one\nsource = {URL} # two\n\n# three\n[cameras.road]\nsource = {URL}\n",
    "general": f"zones = [[0, 0.5, 1, 1]] # all\n[cameras.gate]\nsource = {URL}",
    "list": f"[cameras.gate]\nzones = [\n  [0,0,0.5,1], # one\n  # two\n  [0.5,0,1,1],\n] # three\nsource = {URL}\n",
    "inline": f"[cameras.gate]\nsource = {URL}\nzones = {{ lawn = [0, 0, 0.5, 1] }} # one\n",
    "table": f"[cameras.gate]\nsource = {URL}\n[cameras.gate.zones]\n# one\nlawn = [0, 0, 0.5, 1] # two\n",
    "dotted": f"[cameras.gate]\nsource = {URL}\nzones.lawn = [0, 0, 0.5, 1] # one\nevery = 2\n",
    "states": f'[cameras.gate]\nsource = {URL}\n\n# one\n[cameras.gate.states.door]\nexamples = "x" # two\n',
    "apart": f'[cameras.gate]\nsource = {URL}\n[cameras.b]\nsource = {URL}\n[cameras.gate.states.c]\nexamples = "x"\n',
    "one line": f"[cameras]\ngate = {{ source = {URL} }} # one\n",
    "list in one line": f"[cameras]\ngate = {{ source = {URL}, zones = [[0, 0, 1, 1]] }} # one\n",
}


def zones_of(config):
    return named(gather([], {}, config).cameras["gate"].zones)


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_zone_is_added_and_removed_and_all_else_stays(tmp_path, layout, windows):
    config, text, name = tmp_path / "cameras.toml", LAYOUTS[layout], 'Opa\'s "drive" ]\\ é'
    config.write_text(text, "utf-8-sig" if windows else "utf-8", newline="\r\n" if windows else "\n")
    config.chmod(0o640)
    before = zones_of(config)
    save_zones(config, "gate", before | {name: DRIVE}, name)
    assert zones_of(config) == before | {name: DRIVE}
    save_zones(config, "gate", before, name)
    assert zones_of(config) == before
    saved = config.read_bytes()
    assert all(f"# {word}".encode() in saved for word in ("top", "all", "one", "two", "three") if f"# {word}" in text)
    assert saved.startswith(b"\xef\xbb\xbf") == windows and saved.count(b"\r\n") == saved.count(b"\n") * windows
    assert config.stat().st_mode & 0o777 == 0o640


def test_what_the_user_wrote_meanwhile_stays(tmp_path):
    config = tmp_path / "cameras.toml"
    config.write_text(LAYOUTS["inline"])
    save_zones(config, "gate", {"drive": DRIVE}, "drive")
    assert tomllib.loads(config.read_text())["cameras"]["gate"]["zones"] == {"lawn": [0, 0, 0.5, 1], "drive": DRIVE}
    with pytest.raises(RaincapError, match="not in it"):
        save_zones(config, "gone", {"drive": DRIVE}, "drive")


def test_examples_stay_in_their_folder_and_replace_nothing(tmp_path):
    examples, photo = tmp_path / "examples", Image.new("RGB", (8, 8))
    for label in ("", ".", "..", "../out", "/out", "a/b", "a\\b", "C:", ".hidden", "nul", "open.", "a\0", "x" * 41):
        with pytest.raises(UsageError):
            save_example(examples, label, photo)
    assert not list(tmp_path.iterdir())
    (examples / "ajar (a bit)").mkdir(parents=True)
    (examples / "notes.txt").touch()
    for label in ("open", "open", "Open", "fermé", "ajar (a bit)"):
        save_example(examples, label, photo)
    assert {each: len(list((examples / each).iterdir())) for each in labels_in(examples)} == {
        "ajar (a bit)": 1,
        "fermé": 1,
        "open": 3,
    }
