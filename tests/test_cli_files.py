"""How `caption` and `derain` treat files, with a stand-in model that reads the photos for real."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image, ImageOps

import raincap
from raincap.cli import main
from raincap.errors import ImageError, UsageError
from raincap.media.images import load_image


class FakeModel:
    def __init__(self):
        self.loads = []
        self.interrupt_at = None

    def load(self, model, *, device):
        self.loads.append((model, device))
        return self

    def stream(self, images, *, method, batch_size):
        if method == "source":
            raise UsageError("this model has no 'source' method")
        self.batch_size = batch_size
        return (self._caption(index, image, method) for index, image in enumerate(images))

    def _caption(self, index, image, method):
        if index == self.interrupt_at:
            raise KeyboardInterrupt
        try:
            return SimpleNamespace(text=f"{load_image(image).width} wide", method=method, visibility=0.5)
        except ImageError as error:
            return error

    def derain(self, image, *, layers):
        photo = load_image(image)
        a, t, s = (Image.new("L", photo.size, level) if layers else None for level in (1, 2, 3))
        return SimpleNamespace(image=ImageOps.invert(photo), light=a, transmission=t, streaks=s)


@pytest.fixture
def model(monkeypatch):
    fake = FakeModel()
    monkeypatch.setitem(vars(raincap), "load", fake.load)
    monkeypatch.setitem(vars(raincap), "load_restorer", fake.load)
    return fake


@pytest.fixture
def run(model, tmp_path, monkeypatch, capsys):
    """Run a command beside in/a.png, in/b.png and in/c.png, which are 1, 2 and 3 pixels wide."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for width, stem in enumerate("abc", 1):
        Image.new("RGB", (width, 5)).save(f"in/{stem}.png")

    def run(command):
        monkeypatch.setattr(sys, "argv", ["raincap", *command.split()])
        with pytest.raises(SystemExit) as exit:
            main()
        return (exit.value.code, *capsys.readouterr())

    return run


def listing(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_one_photo_prints_the_bare_caption(run):
    assert run("caption in/b.png") == (0, "2 wide\n", "")


def test_options_reach_the_model(run, model):
    _, out, _ = run("caption in/a.png --model mine --device cpu --method plain --batch-size 3 --format jsonl")
    assert (model.loads, model.batch_size, json.loads(out)["method"]) == ([("mine", "cpu")], 3, "plain")


def test_a_bad_file_costs_only_itself(run):
    Path("in/b.png").write_bytes(b"")
    Path("in/notes.txt").write_text("rain")
    status, out, err = run("caption in typo.jpg --format jsonl")
    assert (status, err) == (1, "raincap: 2 of 4 photos failed\n")
    assert [row.get("caption") or row["error"] for row in map(json.loads, out.splitlines())] == [
        "1 wide",
        "in/b.png: the file is empty",
        "3 wide",
        "typo.jpg: no such file",
    ]
    status, _, err = run("derain in --output out")
    assert (status, listing("out")) == (1, ["a.png", "c.png"])
    assert "in/b.png: the file is empty" in err


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("caption typo.jpg", 1, "typo.jpg: no such file"),
        ("derain typo.jpg --output out", 1, "typo.jpg: no such file"),
        ("caption empty", 2, "no images found"),
        ("caption in --method best", 2, "best"),
        ("caption in --batch-size 0", 2, "Invalid value"),
        ("caption in --output old.txt", 2, "--overwrite"),
        ("caption in --output empty --overwrite", 2, "is a folder"),
        ("caption in --output old.txt/sub/x", 2, "not a folder"),
        ("caption in --output in/a.png --overwrite", 2, "input photos"),
        ("caption in --output link/a.png --overwrite", 2, "input photos"),
        ("derain in --output old.txt", 2, "not a folder"),
        ("derain in --output link --overwrite", 2, "input photos"),
    ],
)
def test_mistakes_are_caught_before_the_model_loads(run, model, command, status, message):
    Path("empty").mkdir()
    Path("link").symlink_to("in")
    Path("old.txt").write_text("old")
    before = Path("in/a.png").read_bytes()
    code, out, err = run(command)
    assert (code, out, model.loads) == (status, "", [])
    assert message in err
    assert (Path("old.txt").read_text(), Path("in/a.png").read_bytes()) == ("old", before)


def test_a_method_the_model_lacks_leaves_no_output(run):
    assert run("caption in --method source --output new.csv")[:2] == (2, "")
    assert listing(".") == ["in"]


def test_the_output_suffix_picks_the_format_unless_one_is_given(run):
    assert run("caption in/a.png --output new/a.CSV") == (0, "", "")
    assert Path("new/a.CSV").read_text().splitlines()[1] == "in/a.png,1 wide,matched,0.5,"
    assert run("caption in/a.png --output new/a.CSV --format text --overwrite") == (0, "", "")
    assert Path("new/a.CSV").read_text() == "1 wide\n"
    assert listing("new") == ["a.CSV"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_as_output_is_written_to_and_not_replaced(run):
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert run("caption in/a.png --output pipe") == (0, "", "")
        assert reader.read() == "1 wide\n"


def test_ctrl_c_keeps_finished_rows(run, model):
    model.interrupt_at = 2
    status, _, err = run("caption in --output out.json")
    assert status == 130
    assert "2 of 3" in err
    kept = Path("out.json").read_text()
    assert [row["caption"] for row in json.loads(kept)] == ["1 wide", "2 wide"]

    model.interrupt_at = 0
    assert run("caption in --output out.json --overwrite")[0] == 130
    assert (Path("out.json").read_text(), listing(".")) == (kept, ["in", "out.json"])


def test_derain_gives_each_input_its_own_output(run):
    Image.new("RGB", (9, 5)).save("in/a.jpg")
    status, _, err = run("derain in --output out")
    assert status == 0
    assert "in/a.jpg is written as a_jpg.png" in err
    widths = {name: load_image(f"out/{name}").width for name in listing("out")}
    assert widths == {"a_jpg.png": 9, "a_png.png": 1, "b.png": 2, "c.png": 3}


def test_derain_layers(run):
    assert run("derain in/a.png --output out --layers") == (0, "", "")
    levels = {name: load_image(f"out/{name}").getpixel((0, 0))[0] for name in listing("out")}
    assert levels == {"a.png": 255, "a.A.png": 1, "a.T.png": 2, "a.S.png": 3}


def test_derain_again_needs_overwrite_and_ignores_its_own_outputs(run):
    command = "derain in --output in/out"
    assert [run(command)[0], run(command)[0], run(f"{command} --overwrite")[0]] == [0, 2, 0]
    assert listing("in/out") == ["a.png", "b.png", "c.png"]


def test_a_closed_pipe_is_quiet_and_nothing_heavy_is_imported(tmp_path):
    Image.new("RGB", (1, 1)).save(tmp_path / "a.png")
    script = """
import sys
from types import SimpleNamespace as Fake
import raincap, raincap.cli
assert not {"torch", "transformers", "cv2"} & set(sys.modules)
raincap.load = lambda *_, **__: Fake(stream=lambda *_, **__: [Fake(text="A bus.")])
raincap.cli.main()
"""
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", script, "caption", str(tmp_path)]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, timeout=60)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, "")
