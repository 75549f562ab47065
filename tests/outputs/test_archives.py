"""Results files under kills, full disks and second runs. The truth is the file that an unbroken run writes."""

import csv
import json
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from clips import scene, write_clip
from fake_model import listing
from PIL import Image

from raincap.model.result import Caption
from raincap.system.storage import Journal
from raincap.video import TimedCaption

FILES = ["out.txt", "out.jsonl", "out.csv", "out.json", "out.html"]

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")


def start(command, setup):
    """The command in a process of its own, with the stand-in model."""
    script = f"""
import resource, sys
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from clips import scene
from clips import write_clip
from fake_model import FakeCaptioner, main, raincap
model = FakeCaptioner()
raincap.load = model.load
{setup}
main()
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-B", "-c", script, *command.split()], text=True, **pipes)


def unbroken(run, name):
    assert run(f"caption in --output whole/{name}")[0] == 0
    return Path("whole", name).read_bytes()


def paths_in(name):
    return [json.loads(line)["path"] for line in Path(name).read_text().splitlines()]


def test_the_file_is_well_formed_and_current_while_the_model_works(run, model):
    counts = []
    model.before = lambda index: index and counts.append(len(json.loads(Path("out.json").read_text())))
    assert run("caption in --output out.json")[0] == 0
    assert counts == [1, 2]


@posix
def test_a_second_run_is_refused_until_the_first_is_killed(run, model):
    whole = unbroken(run, "out.jsonl")
    wait = "model.before = lambda index: index == 2 and (print(flush=True), input())"
    with start("caption in --output out.jsonl", wait) as first:
        assert first.stdout.readline() == "\n"
        Path("link.jsonl").symlink_to("out.jsonl")
        for options in ("out.jsonl --resume", "out.jsonl --overwrite", "link.jsonl --resume"):
            status, _, err = run(f"caption in --output {options}")
            assert (status, "another run is writing" in err) == (2, True)
        first.kill()
        assert first.wait() == -signal.SIGKILL
    assert paths_in("out.jsonl") == ["in/a.png", "in/b.png"]
    assert run("caption in --output out.jsonl --resume") == (0, "", "raincap: 2 of 3 photos are already done\n")
    assert (Path("out.jsonl").read_bytes(), model.seen) == (whole, ["c.png"])


@posix
@pytest.mark.parametrize(("name", "length"), [("out.jsonl", 900), ("out.json", 900), ("out.csv", 1)])
def test_a_full_disk_leaves_whole_rows(run, model, name, length):
    """Long captions fill the file first, and short ones its log."""
    model.says = {f"{stem}.png": {"text": stem * length} for stem in "abc"}
    whole = unbroken(run, name)
    limit = len(whole) - 500 if length > 1 else Path(f"whole/.{name}.raincap").stat().st_size - 20
    setup = f"model.says = {model.says}; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))"
    with start(f"caption in --output {name}", setup) as process:
        _, err = process.communicate()
    assert (process.returncode, err.count("\n")) == (1, 1)
    assert f"cannot write {name}: File too large" in err
    lines = Path(name).read_text().splitlines()
    read = {"out.jsonl": lambda: map(json.loads, lines), "out.json": lambda: json.loads("".join(lines))}
    rows = read.get(name, lambda: csv.DictReader(lines))()
    assert [row["caption"] for row in rows] == ["a" * length, "b" * length]
    assert run(f"caption in --output {name} --resume")[0] == 0
    assert (Path(name).read_bytes(), model.seen) == (whole, ["c.png"])


@pytest.mark.parametrize("name", FILES)
def test_a_file_cut_anywhere_resumes_to_the_same_bytes(run, name):
    whole = unbroken(run, name)
    rng = random.Random(name)
    cuts = [cut for cut in range(len(whole) + 1) if not whole[:cut].endswith(b"\n") or name in FILES[:3]]
    for cut in [0, cuts[-1], *rng.sample(cuts, 6)]:
        Path("whole", name).write_bytes(whole[:cut])
        assert run(f"caption in --output whole/{name} --resume")[0] == 0, cut
        assert Path("whole", name).read_bytes() == whole, cut


@pytest.mark.parametrize("name", FILES)
def test_a_failed_photo_is_tried_again_and_keeps_one_row(run, model, name):
    assert run(f"caption in/a.png in/c.png in/b.png --output whole/{name}")[0] == 0
    photo = Path("in/b.png").read_bytes()
    Path("in/b.png").write_bytes(b"")
    assert [run(f"caption in --output {name} --resume")[0] for _ in range(2)] == [1, 1]
    assert Path(name).read_text().count("the file is empty") == (name not in ("out.txt", "out.json"))
    Path("in/b.png").write_bytes(photo)
    assert run(f"caption in --output {name} --resume")[0] == 0
    assert (Path(name).read_bytes(), model.seen) == (Path("whole", name).read_bytes(), ["b.png"])


def test_a_stop_between_the_file_and_its_log_loses_nothing(run, monkeypatch):
    Path("in/a.png").write_bytes(b"")
    assert run("caption in --output out.jsonl")[0] == 1
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "rewrite", lambda *_: sys.exit(9))
        assert run("caption in --output out.jsonl --resume")[0] == 9
    assert run("caption in --output out.jsonl --resume")[0] == 1
    assert paths_in("out.jsonl") == ["in/b.png", "in/c.png", "in/a.png"]


@pytest.mark.parametrize(
    "saved", [lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"), bytes.rstrip], ids=["windows", "no-end"]
)
def test_a_journal_that_an_editor_saved_still_counts(run, saved):
    assert run("caption in --output out.csv")[0] == 0
    Path(".out.csv.raincap").write_bytes(saved(Path(".out.csv.raincap").read_bytes()))
    assert run("caption in --output out.csv --resume") == (0, "", "raincap: 3 of 3 photos are already done\n")


def test_resume_knows_photos_by_another_spelling_and_after_a_move(run, model, monkeypatch):
    assert run("caption in --output out.jsonl")[0] == 0
    assert run(f"caption {Path('in').absolute()} --output out.jsonl --resume --batch-size 2")[0] == 0
    assert len(model.loads) == 1
    Path("moved").mkdir()
    for name in ("in", "out.jsonl", ".out.jsonl.raincap"):
        Path(name).rename(f"moved/{name}")
    monkeypatch.chdir("moved")
    Image.new("RGB", (4, 5)).save("in/0.png")
    assert run("caption in --output out.jsonl --resume")[0] == 0
    assert paths_in("out.jsonl") == ["in/a.png", "in/b.png", "in/c.png", "in/0.png"]


@pytest.mark.parametrize(
    "option", ["--method plain", "--speed fast", "--prompt Who?", "--detail", "--format csv", "--model mine"]
)
def test_other_settings_are_refused_by_name(run, option):
    whole = unbroken(run, "out.jsonl")
    status, _, err = run(f"caption in --output whole/out.jsonl --resume {option}")
    assert (status, Path("whole/out.jsonl").read_bytes()) == (2, whole)
    assert f"was made with {option.split()[0][2:]}" in err


@pytest.mark.parametrize("source", ["in", "clip.mp4"])
def test_a_model_goes_on_with_the_results_of_an_earlier_one_of_its_name(run, monkeypatch, source):
    write_clip(Path("clip.mp4"), [scene(0)] * 3)
    monkeypatch.setattr(
        "raincap.cli.video.caption_video", lambda *_, **__: iter([TimedCaption(0, 1, Caption("A.", ""))])
    )
    monkeypatch.setattr("raincap.outputs.caption_job.PACKAGED", Path("weights"))
    command = f"caption {source} --output out.jsonl --resume"
    for name in ("default", "large"):
        Path("weights", name).mkdir(parents=True)
        Path("weights", name, "raincap.json").write_text(name)
    assert run(command)[0] == 0
    Path("weights/default/raincap.json").write_text("a later one")
    others = ("--model large", "--model weights/default", "--method plain")
    assert [run(f"{command} {other}")[0] for other in others] == [2, 2, 2]
    runs = [run(command), run(command)]
    assert [(status, "begun by an earlier 'default' model" in err) for status, _, err in runs] == [
        (0, True),
        (0, False),
    ]


def test_a_model_trained_again_is_another_model(run):
    Path("mine").mkdir()
    for steps, status in ((1, 0), (1, 0), (2, 2)):
        Path("mine/raincap.json").write_text(json.dumps({"steps": steps}))
        assert run("caption in --output out.csv --resume --model mine")[0] == status


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("out.jsonl", lambda text: text.replace("2 wide", "9 wide"), "has been changed"),
        ("out.jsonl", lambda text: text.replace("3 wide", "3"), "has been changed"),
        ("out.jsonl", lambda text: text + "mine", "has been changed"),
        ("out.jsonl", lambda text: "mine", "has been changed"),
        (".out.jsonl.raincap", lambda text: "", "missing or damaged"),
        (".out.jsonl.raincap", lambda text: text.replace("false, 0,", 'false, "0",'), "missing or damaged"),
        (".out.jsonl.raincap", lambda text: text.replace('version": 1', 'version": 2'), "format version 2"),
    ],
)
def test_a_file_that_is_not_ours_is_left_alone(run, file, change, message):
    assert run("caption in --output out.jsonl")[0] == 0
    Path(file).write_text(change(Path(file).read_text()))
    before = Path("out.jsonl").read_bytes()
    status, _, err = run("caption in --output out.jsonl --resume")
    assert (status, Path("out.jsonl").read_bytes()) == (2, before)
    assert message in err
    assert listing(".") == [".out.jsonl.raincap", "in", "out.jsonl"]
