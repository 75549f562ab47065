"""Every file that a release stored opens whole, and its unfinished work goes on.

Each folder here is named for the commit that wrote its archive. a298ba4 is release 0.1.0, and 1288b54 came before it.
"""

import _thread
import csv
import json
import os
import tarfile
import threading
from functools import cache
from itertools import product
from pathlib import Path
from xml.etree import ElementTree

from raincap.engines.methods import Method

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import torch
from clips import BLUE, GREEN
from conftest import COLOURS, run_in_process
from fake_model import Lookout
from huggingface_hub import constants
from PIL import Image
from watchers import read_rows, receiver, upload

import raincap
from raincap.datasets.captions import read_captions
from raincap.datasets.labels import read_labels
from raincap.datasets.pairs import open_pairs
from raincap.datasets.rainy_format import read_layer, read_manifest
from raincap.model.folder import ModelFolder
from raincap.outputs import caption_job
from raincap.research.adaptation.before_after import Report
from raincap.research.evaluation.results import Comparison
from raincap.research.training.checkpoint import read_state
from raincap.research.training.recipe import read_recipe

onnxruntime.disable_telemetry_events()
OLDER, RELEASE = "1288b54", "a298ba4"
RESULTS = ["out.txt", "out.jsonl", "out.csv", "out.json", "out.html", "metadata.jsonl"]

both = pytest.mark.parametrize("commit", [OLDER, RELEASE])


@cache
def files_of(commit):
    with tarfile.open(Path(__file__).parent / commit / "files.tar.xz") as archive:
        return [(Path(file.name), archive.extractfile(file).read(), file.mtime) for file in archive if file.isfile()]


@pytest.fixture
def commit():
    return RELEASE


@pytest.fixture(autouse=True)
def notes(commit, tmp_path, monkeypatch):
    """Works in a fresh copy of the files. Gives the commands that made them, and what the release computed."""
    monkeypatch.chdir(tmp_path)
    for file, content, changed in files_of(commit):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        os.utime(file, (changed, changed))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return read("notes.json")


@pytest.fixture
def lookout(monkeypatch):
    """A model that names colours. A `watch` that waits for a caption which never comes is interrupted."""
    monkeypatch.setitem(vars(raincap), "load", lambda *_, **__: Lookout())
    (timer := threading.Timer(60, _thread.interrupt_main)).start()
    yield
    timer.cancel()


def read(file):
    return json.loads(Path(file).read_bytes())


def run(command):
    assert run_in_process(*command.split()) == 0


def assert_whole(opened, stored):
    """`opened` has every value of `stored`, and may have more keys."""

    def known(new, old):
        if isinstance(old, dict):
            return {key: known(new[key], value) for key, value in old.items()}
        return [known(*pair) for pair in zip(new, old, strict=True)] if isinstance(old, list) else new

    assert known(opened.model_dump(mode="json"), stored) == stored


def times_of(folder):
    return {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*") if file.is_file()}


def of(older, release):
    return pytest.mark.parametrize("commit, name", [*product([OLDER], older), *product([RELEASE], release)])


@of(older=["smolvlm", "joint", "local", "adapted", "git", "attend-tell"], release=["smolvlm", "rounds", "adapted"])
def test_a_model_gives_what_it_gave(notes, name):
    assert_whole(ModelFolder.find(f"models/{name}").manifest, read(f"models/{name}/raincap.json"))
    captioner, photo = raincap.load(f"models/{name}", speed="accurate"), Image.open("photos/images/5.png")
    for method, expected in notes["models"][name].items():
        caption, encoder = captioner.caption(photo, method=method), Method(captioner.engine, method)
        features = encoder.features(photo)[0, 0, :8].tolist()
        assert caption.text == expected["text"]
        assert caption.tags == pytest.approx(expected.get("tags", {}), abs=2e-3)
        assert [caption.confidence, caption.visibility, *features] == pytest.approx(expected["numbers"], abs=2e-3)


@both
def test_a_recipe_means_what_it_meant(notes):
    assert len(notes["recipes"]) >= 7
    for name, settings in notes["recipes"].items():
        for schedule in filter(None, settings["train"].values()):
            assert schedule.pop("blend", 1) in (1, {})  # That key is gone. These values did nothing.
        assert_whole(read_recipe(f"recipes/{name}"), settings)


@of(
    older=[
        *(f"smolvlm-{stage}" for stage in ("restorer", "match", "source", "style", "joint")),
        *("local-match", "git-match", "attend-tell-target"),
    ],
    release=[*(f"smolvlm-{stage}" for stage in ("restorer", "match", "gate", "style", "reader"))],
)
def test_a_paused_run_takes_the_step_that_the_release_took(notes, name, monkeypatch):
    monkeypatch.setattr("raincap.research.training.driver.Driver.shrink_checkpoint", lambda _: None)  # Read below.
    paused = notes["runs"][name]
    checkpoint = Path(paused["checkpoint"])
    first = read_state(checkpoint).history
    run(paused["command"])
    *kept, second = read_state(checkpoint).history
    assert kept == first
    # The joint stage multiplies in int8 where the processor can.
    assert second.training["loss"] == pytest.approx(paused["next_loss"], rel=0.03 if "joint" in name else 1e-3)
    assert {float(count) for key, count in safetensors.numpy.load_file(checkpoint).items() if "/step" in key} == {2}
    assert {record.steps for record in ModelFolder.open(checkpoint.parents[1]).manifest.stages.values()} == {2}


def test_a_paused_round_goes_on_by_the_upgrade_step(notes):
    paused, rounds = notes["runs"]["rounds-style"], "paused/rounds-style/runs/rounds"
    shared = Path("recipes/rounds.toml").read_text().partition("[round.")[0]
    own = Path("recipes/rounds.toml").read_text().partition("[round.more]")[2].partition("[round.")[0]
    Path("more.toml").write_text(own.replace('"words"', f'"{rounds}/words"') + shared)
    run(f"train all more.toml --captions photos --output {rounds}/more")
    first, second = read_state(Path(paused["checkpoint"])).history
    assert (first.step, second.training["loss"]) == (1, pytest.approx(paused["next_loss"], rel=1e-3))


def test_a_labels_file_opens():
    rows = read_rows(Path("photos/metadata.jsonl"))
    for labels, row in zip(read_labels(read_captions(Path("photos"))), rows, strict=True):
        stored = {name: row[name] for name in ("scene", "weather", "strength", "flood", "night", "person", "vehicle")}
        assert_whole(labels, stored | {"questions": [{"question": "A ball?", "answer": True}]})


@both
def test_a_stopped_adaptation_goes_on(notes, capsys):
    run(notes["adapt"])
    assert "resuming at step 1" in capsys.readouterr().err
    assert read("paused/adapt/adapt-report.json")["steps"] == 2


@both
def test_an_adaptation_report_opens():
    stored = read("models/adapted/adapt-report.json")
    assert_whole(Report.model_validate(stored), stored)


@both
def test_a_rainy_set_opens_with_its_captions_and_layers():
    assert_whole(read_manifest(Path("sets/whole")), read("sets/whole/manifest.json"))
    captions = [sorted(item.captions for item in read_captions(Path(folder))) for folder in ("sets/whole", "photos")]
    assert captions[0] == captions[1]
    pairs = open_pairs(Path("sets/whole"))
    assert len(pairs.photos) == 4
    parts = pairs.example(0, 16, np.random.default_rng(0))
    veil = (1 - parts["transmission"]) * parts["light"]
    rainy = parts["transmission"] * (parts["clean"] + parts["streaks"]) + veil  # Eq. 4
    assert np.abs(rainy.clip(0, 1) - parts["rainy"]).mean() < 0.01


@both
def test_a_half_made_set_ends_as_the_whole_one(notes, capsys):
    before = {file: time for file, time in times_of("sets/half").items() if file.suffix == ".png"}
    run(notes["synth"])
    assert "3 of 8 photos are already done" in capsys.readouterr().err
    assert before.items() < times_of("sets/half").items()
    made, whole = (read_manifest(Path("sets", name)).photos for name in ("half", "whole"))
    assert [entry.source_sha256 for entry in made] == [entry.source_sha256 for entry in whole]
    for part, reader in {"rainy": Image.open, "transmission": read_layer, "streaks": read_layer}.items():
        for entry in whole:
            levels = [np.asarray(reader(Path("sets", name, entry.file(part))), float) for name in ("half", "whole")]
            np.testing.assert_allclose(*levels, atol=2)


@of(older=RESULTS, release=RESULTS)
def test_half_written_results_go_on_with_the_packaged_model(notes, model, name):
    file = Path("results", name)
    torn = file.read_text(encoding="utf-8")
    model.says = {"c.png": {"scene": "A bus.", "weather": "rain", "tags": {"rain": 0.9}}}
    run(notes["results"][name] + " --resume")
    text = file.read_text(encoding="utf-8")
    assert model.seen == ["c.png"]
    assert text.startswith(torn[: torn.rindex("\n")])
    if name == "out.csv":
        header, _, _, row = csv.reader(text.splitlines())
        assert row[:7] == ["results/in/c.png", "3 wide", "matched", "0.5", "", "0.9", "false"]
        assert row[7:] == [{"scene": "A bus.", "weather": "rain", "rain": "0.9"}.get(key, "") for key in header[7:]]
    elif name == "metadata.jsonl":
        first, _, row = map(json.loads, text.splitlines())
        assert row.keys() == first.keys()  # Or Hugging Face's loader refuses the file.
        assert {"file_name": "in/c.png", "text": "3 wide", "confidence": 0.9}.items() <= row.items()
    elif name == "out.html":
        assert (text.count("<li>"), text.count("</li>"), text.endswith("</html>\n")) == (3, 3, True)
        assert "c.png · rain 90%" in text
    elif name == "out.txt":
        assert [line.split("\t")[1] for line in text.splitlines()] == ["1 wide", "2 wide", "3 wide"]
    else:
        rows = json.loads(text) if name == "out.json" else map(json.loads, text.splitlines())
        assert [row["caption"] for row in rows] == ["1 wide", "2 wide", "3 wide"]


@pytest.mark.parametrize("commit", [OLDER])
def test_only_the_model_of_the_same_name_takes_over_and_it_says_so_once(notes, model, monkeypatch, capsys):
    Path("weights/default").mkdir(parents=True)
    Path("weights/default/raincap.json").write_text("a later model")
    monkeypatch.setattr(caption_job, "PACKAGED", Path("weights"))
    command = notes["results"]["out.csv"] + " --resume"
    for other in ("--model weights/default", "--method plain"):
        assert run_in_process(*f"{command} {other}".split()) == 2
    run(command)
    run(command)
    assert capsys.readouterr().err.count("begun by an earlier 'default' model") == 1


@pytest.mark.parametrize("suffix", ["jsonl", "vtt", "srt", "txt"])
def test_a_half_captioned_video_goes_on(notes, lookout, capsys, suffix, monkeypatch):
    Path("weights/default").mkdir(parents=True)
    Path("weights/default/raincap.json").write_text("a later model")
    monkeypatch.setattr(caption_job, "PACKAGED", Path("weights"))
    file = Path(f"video/drive.{suffix}")
    half = file.read_text()
    run(notes["video"][suffix] + " --resume")
    told = capsys.readouterr().err
    assert ("going on from 1.0 s" in told, "begun by an earlier 'default' model" in told) == (True, True)
    assert file.read_text().startswith(half)
    captions = [row["caption"] for row in read_rows(file)] if suffix == "jsonl" else file.read_text().split()
    assert [word for word in captions if word in COLOURS] == ["red", "green", "blue", "yellow"]


@of(older=["txt-sidecar", "xmp-sidecar"], release=["txt-sidecar", "xmp-sidecar", "xmp-description"])
def test_a_sidecar_counts_as_a_caption(model, name):
    run(f"caption sidecars --format {name}")
    assert model.seen == ["c.png"]


def test_a_description_is_known_as_our_own_and_so_may_be_replaced(model):
    model.says = {"a.png": {"text": "A flooded road.", "tags": {"flood": 0.9}}}
    run("caption sidecars/a.png --format xmp-description --overwrite")
    texts = {each.text for each in ElementTree.parse("sidecars/a.png.xmp").iterfind(".//{*}li")}
    assert texts == {"A flooded road.", "flood"}


def test_watching_goes_on_with_no_alert_lost_or_repeated(lookout):
    """Two alerts wait for the webhook, the yard is still flooded, and the last third of a clip is left."""
    log = Path("cameras/rows.jsonl")
    before = read_rows(log)
    upload(Path("cameras/yard"), "4.jpg", BLUE, 1_700_005_000)
    with receiver() as phone:
        run(f"watch --config cameras/cameras.toml --webhook http://{phone.host}/hook --count 2")
    rows = read_rows(log)
    assert rows[: len(before)] == before
    new = {(Path(row["source"]).name, row.get("start"), row["caption"]) for row in rows[len(before) :]}
    assert new == {("4.jpg", None, "blue"), ("1.mp4", 2.0, "blue")}
    assert phone.posts == [row for row in rows if "alerts" in row]
    assert [post["alerts"] for post in phone.posts] == [["gate open"], ["flood"]]
    assert all(Path(post["frame"]).is_file() for post in phone.posts)


def test_a_row_that_a_kill_kept_from_the_log_is_written_once(lookout):
    upload(Path("cameras/yard"), "4.jpg", GREEN, 1_700_005_000)
    run("watch cameras/yard --backlog --format text --output cameras/rows.txt --count 1")
    lines = Path("cameras/rows.txt").read_text().splitlines()
    assert [line.split("\t")[1] for line in lines] == ["green", "yellow", "blue", "green"]


@both
def test_an_evaluation_opens():
    stored = read("evaluation.json")
    assert_whole(Comparison.model_validate(stored), stored)


@both
@torch.no_grad()
def test_an_export_still_agrees_with_its_model():
    engine = raincap.load("models/smolvlm", speed="accurate", engine="torch").engine
    photo = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    small = photo[..., :32, :32].contiguous()
    (restored,) = onnxruntime.InferenceSession("export/restorer.onnx").run(["restored"], {"rainy": photo.numpy()})
    (features,) = onnxruntime.InferenceSession("export/encoder.onnx").run(["features"], {"pixels": small.numpy()})
    np.testing.assert_allclose(restored, engine.restorer("match")(photo).restored.clamp(0, 1), atol=1 / 255)
    np.testing.assert_allclose(features, engine.encode("match", small.numpy()), atol=2e-3)
