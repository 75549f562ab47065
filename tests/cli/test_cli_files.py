"""How `caption` and `derain` treat files, with a stand-in model that reads the photos for real."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fake_model import listing
from PIL import Image

from raincap.cli import app
from raincap.cli.arguments import without_passwords
from raincap.errors import ImageError
from raincap.media.images import load_image


def test_one_photo_prints_the_bare_caption(run):
    assert run("caption in/b.png") == (0, "2 wide\n", "")


def test_options_reach_the_model(run, model):
    _, out, _ = run("caption in/a.png --model mine --device cpu --method plain --batch-size 3 --format jsonl")
    assert (model.loads, model.batch_size, json.loads(out)["method"]) == ([("mine", "cpu")], 3, "plain")
    assert (model.speed, model.request) == ("balanced", (None, False))
    assert run("caption in/a.png --speed fast --prompt Who? --detail")[0] == 0
    assert (model.speed, model.request, model.batch_size) == ("fast", ("Who?", True), None)


def test_videos_go_to_the_video_command(run, model, monkeypatch):
    calls = []
    monkeypatch.setattr("raincap.cli.video.caption_videos", lambda *given, **rest: calls.append((*given, rest)))
    Path("in/clip.mp4").write_bytes(b"")
    assert run("caption in/clip.mp4 --every 2 --no-combine --format srt --speed fast --output - --detail")[0] == 0
    [(videos, asked, options)] = calls
    assert (videos, options.pop("load")(), model.speed) == ([Path("in/clip.mp4")], model, "fast")
    assert options.pop("settings")["speed"] == "fast"
    assert (list(asked.zones), list(asked.ignore)) == ([], [])
    assert (asked.every, asked.combine, asked.sensitivity) == (2, False, 0.5)
    assert (asked.method, asked.prompt, asked.detail) == ("matched", None, True)
    assert options == {"format": "srt", "output": None, "overwrite": False, "resume": False}
    status, out, _ = run("caption in")
    assert (status, len(out.splitlines()), len(calls)) == (0, 3, 1)


def test_help_groups_the_options(run):
    _, out, _ = run("caption --help")
    words = ["What to say", "--prompt", "─ Output", "--overwrite", "─ Speed", "--device", "─ Video", "--every"]
    assert sorted(words, key=out.index) == words
    assert "--no-overwrite" not in out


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
        ("caption in --output in/a.png --overwrite", 2, "one of the inputs"),
        ("caption in --output link/a.png --overwrite", 2, "one of the inputs"),
        ("caption in --resume", 2, "--resume needs --output"),
        ("caption in --output old.txt --resume --overwrite", 2, "not both"),
        ("caption in --output old.txt --resume", 2, "not known to be raincap's own"),
        ("caption in --prompt=", 2, "prompt is empty"),
        ("caption in --workers 2", 2, "needs --ray"),
        ("caption in --ray in", 2, "local, auto or HOST:PORT"),
        ("caption in --output new.srt", 2, "is for video"),
        ("caption in clip.mp4", 2, "separate calls"),
        ("caption clip.mp4 --format csv", 2, "is for photos"),
        ("caption clip.mp4 --resume", 2, "--resume needs --output"),
        ("caption clip.mp4 --every 0", 2, "above 0"),
        ("caption in --format txt-sidecar --output new", 2, "leave out --output"),
        ("caption in/a.png --format imagefolder", 2, "one folder"),
        ("caption in --format imagefolder --output empty", 2, "is not inside"),
        ("caption in --format imagefolder --output in/list.jsonl", 2, "metadata.jsonl"),
        ("derain in --output old.txt", 2, "not a folder"),
        ("derain in --output link --overwrite", 2, "one of the inputs"),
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


@pytest.mark.parametrize(
    "command",
    [
        *(f"caption {{}} --output out/old.{suffix}" for suffix in ("txt", "jsonl", "csv", "json", "html")),
        "derain {} --output out",
        "synth {} --layers --output out",
    ],
)
def test_a_mistyped_input_replaces_nothing(run, command):
    assert run(command.format("in"))[0] == 0
    before = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    status, _, err = run(command.format("a.jpg") + " --overwrite" + " --seed 1" * command.startswith("synth"))
    assert (status, err.count("a.jpg: no such file")) == (1, 1)
    assert {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()} == before


def test_an_error_before_the_first_caption_keeps_its_row(run):
    Path("old.jsonl").write_text("old")
    assert run("caption typo.jpg in/a.png --output old.jsonl --overwrite")[0] == 1
    assert [json.loads(line)["path"] for line in Path("old.jsonl").read_text().splitlines()] == ["typo.jpg", "in/a.png"]


@pytest.mark.parametrize("url", ["https://me:s3cret@127.0.0.1/a.jpg", "https://127.0.0.1/a.jpg?token=s3cret"])
@pytest.mark.parametrize(
    "command",
    [
        "caption in {} --output out.jsonl",
        "caption in --output {}",
        "caption in --output out.html --model={} --prompt {}",
        "caption in --method {}",
        "caption in --ray {}",
        "derain in {} --output out",
        "synth in {} --output out",
        "score {} --references {}",
        "export --output out {}",
        "watch in --every {}",
        "watch --config={}",
        "{}",
    ],
)
def test_a_password_is_never_printed_or_stored(run, command, url):
    _, out, err = run(command.replace("{}", url))
    stored = [(path, path.is_file() and path.read_bytes()) for path in Path().rglob("*")]
    assert "s3cret" not in f"{out} {err} {stored}"


def test_only_what_will_not_be_opened_is_hidden(run):
    url = "rtsp://me:s3cret@127.0.0.1/1"
    Path("in/a.png").rename("cam:1@2x.png")
    for words in (
        ["watch", url, "--insecure", url, "--webhook", url, f"--mqtt={url}"],
        ["caption", "cam:1@2x.png", "--prompt", "Is http://a.example on the sign? Answer yes or no."],
        ["serve", "--api-key", "ab:c@d"],
    ):
        assert without_passwords(words, app) == words
    with pytest.raises(ImageError, match=r"^https://\*\*\*@127.0.0.1/a.jpg: URLs are not fetched"):
        load_image("https://me:s3cret@127.0.0.1/a.jpg")


def test_a_method_the_model_lacks_leaves_no_output(run):
    assert run("caption in --method source --output new.csv")[:2] == (2, "")
    assert listing(".") == ["in"]


def test_the_output_suffix_picks_the_format_unless_one_is_given(run):
    assert run("caption in/a.png --output new/a.CSV") == (0, "", "")
    assert Path("new/a.CSV").read_text().splitlines()[1].startswith("in/a.png,1 wide,matched,0.5,,0.9,false,1 wide,")
    assert run("caption in/a.png --output new/a.CSV --format text --overwrite") == (0, "", "")
    assert Path("new/a.CSV").read_text() == "1 wide\n"
    assert listing("new") == [".a.CSV.raincap", "a.CSV"]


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
    assert (Path("out.json").read_text(), listing(".")) == (kept, [".out.json.raincap", "in", "out.json"])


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
from raincap.model.result import Caption
assert not {"torch", "transformers", "cv2", "numpy"} & set(sys.modules)
raincap.load = lambda *_, **__: Fake(stream=lambda *_, **__: [Caption("A bus.", "")])
raincap.cli.main()
"""
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", script, "caption", str(tmp_path)]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, timeout=60)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, "")


def test_help_lists_every_speed_and_recipe(run, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 200)
    assert "accurate|balanced|fast|fastest" in run("serve --help")[1]
    assert "one of: flickr8k, large, packaged, " in run("train --help")[1]


def test_a_photo_too_large_for_the_memory_costs_only_itself(run, model, monkeypatch):
    derain = model.derain

    def hungry(image, **options):
        np.empty(1 << 60 if image.width == 2 else 1, np.uint8)
        return derain(image, **options)

    monkeypatch.setattr(model, "derain", hungry)
    status, _, err = run("derain in --output out")
    assert (status, listing("out")) == (1, ["a.png", "c.png"])
    assert err.splitlines()[0] == "raincap: in/b.png: not enough memory to restore it"
    monkeypatch.setattr("raincap.load", lambda *_, **__: np.empty(1 << 60, np.uint8))
    status, _, err = run("caption in")
    assert (status, err.count("\n"), "not enough memory" in err) == (1, 1, True)


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("derain in --output out", "out/a.png"),
        ("synth in --output out", "out/.raincap-synth.jsonl"),
        ("caption in --format xmp-description", "in/a.png.xmp"),
    ],
)
def test_a_full_disk_names_the_file_and_leaves_no_part_of_it(run, monkeypatch, command, file):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert run(command) == (1, "", f"raincap: cannot write {file}: No space left on device\n")
    assert not [*Path().rglob("*.partial"), *Path().glob(file)]
