"""Every file that a release stored opens whole, and its unfinished work goes on. release/make.py made the files."""

import csv
import json
import os
import tarfile
from pathlib import Path

from raincap.engines.methods import Method

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import torch
from conftest import run_in_process
from huggingface_hub import constants
from PIL import Image

import raincap
from raincap.datasets.captions import read_captions
from raincap.datasets.pairs import open_pairs
from raincap.datasets.rainy_format import read_layer, read_manifest
from raincap.model.folder import ModelFolder
from raincap.outputs import caption_job
from raincap.research.adaptation.before_after import Report
from raincap.research.evaluation.results import Comparison
from raincap.research.training.checkpoint import read_state
from raincap.research.training.recipe import read_recipe

onnxruntime.disable_telemetry_events()
ARCHIVE = Path(__file__).parent / "release" / "0.1.0" / "files.tar.xz"
RESULTS = ["out.txt", "out.jsonl", "out.csv", "out.json", "out.html", "metadata.jsonl"]


@pytest.fixture(scope="module")
def stored():
    with tarfile.open(ARCHIVE) as archive:
        return {file.name: archive.extractfile(file).read() for file in archive if file.isfile()}


@pytest.fixture(autouse=True)
def notes(stored, tmp_path, monkeypatch):
    """Works in a fresh copy of the files. Gives the commands that made them, and what the release computed."""
    monkeypatch.chdir(tmp_path)
    for name, content in stored.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return read("notes.json")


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


@pytest.mark.parametrize("name", ["smolvlm", "joint", "local", "adapted", "git", "attend-tell"])
def test_a_model_gives_what_it_gave(notes, name):
    assert_whole(ModelFolder.find(f"models/{name}").manifest, read(f"models/{name}/raincap.json"))
    captioner, photo = raincap.load(f"models/{name}", speed="accurate"), Image.open("photos/images/5.png")
    for method, expected in notes["models"][name].items():
        caption, encoder = captioner.caption(photo, method=method), Method(captioner.engine, method)
        features = encoder.features(photo)[0, 0, :8].tolist()
        assert caption.text == expected["text"]
        assert [caption.confidence, caption.visibility, *features] == pytest.approx(expected["numbers"], abs=2e-3)


def test_a_recipe_means_what_it_meant(notes):
    assert len(notes["recipes"]) == 10
    for name, settings in notes["recipes"].items():
        assert_whole(read_recipe(f"recipes/{name}"), settings)


@pytest.mark.parametrize(
    "name",
    [
        *(f"smolvlm-{stage}" for stage in ("restorer", "match", "source", "style", "joint")),
        *("local-match", "git-match", "attend-tell-target"),
    ],
)
def test_a_paused_run_takes_the_step_that_the_release_took(notes, name):
    paused = notes["runs"][name]
    checkpoint = Path(paused["checkpoint"])
    (first,) = read_state(checkpoint).history
    run(paused["command"])
    kept, second = read_state(checkpoint).history
    assert kept == first
    # The joint stage multiplies in int8 where the processor can.
    assert second.training["loss"] == pytest.approx(paused["next_loss"], rel=0.03 if "joint" in name else 1e-3)
    assert {float(count) for key, count in safetensors.numpy.load_file(checkpoint).items() if "/step" in key} == {2}
    assert {record.steps for record in ModelFolder.open(checkpoint.parents[1]).manifest.stages.values()} == {2}


def test_a_stopped_adaptation_goes_on(notes, capsys):
    run(notes["adapt"])
    assert "resuming at step 1" in capsys.readouterr().err
    assert read("paused/adapt/adapt-report.json")["steps"] == 2


def test_an_adaptation_report_opens():
    stored = read("models/adapted/adapt-report.json")
    assert_whole(Report.model_validate(stored), stored)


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


@pytest.mark.parametrize("name", RESULTS)
def test_half_written_results_go_on_with_the_packaged_model(notes, model, name):
    file = Path("results", name)
    torn = file.read_text(encoding="utf-8")
    model.says = {"c.png": {"scene": "A bus.", "weather": "rain", "tags": {"rain": 0.9}}}
    run(notes["results"][name] + " --resume")
    text = file.read_text(encoding="utf-8")
    assert model.seen == ["c.png"]
    assert text.startswith(torn[: torn.rindex("\n")])
    if name == "out.csv":
        assert [*csv.reader(text.splitlines())][3:] == [
            ["results/in/c.png", "3 wide", "matched", "0.5", "", "0.9", "false"]
        ]
    elif name == "metadata.jsonl":
        assert [*map(json.loads, text.splitlines())][2:] == [
            {"file_name": "in/c.png", "text": "3 wide", "confidence": 0.9}
        ]
    elif name == "out.html":
        assert (text.count("<li>"), text.count("</li>"), text.endswith("</html>\n")) == (3, 3, True)
        assert "c.png · rain 90%" in text
    elif name == "out.txt":
        assert [line.split("\t")[1] for line in text.splitlines()] == ["1 wide", "2 wide", "3 wide"]
    else:
        rows = json.loads(text) if name == "out.json" else map(json.loads, text.splitlines())
        assert [row["caption"] for row in rows] == ["1 wide", "2 wide", "3 wide"]


def test_only_the_model_of_the_same_name_takes_over_and_it_says_so_once(notes, model, monkeypatch, capsys):
    Path("weights/default").mkdir(parents=True)
    Path("weights/default/raincap.json").write_text("a later model")
    monkeypatch.setattr(caption_job, "PACKAGED", Path("weights"))
    command = notes["results"]["out.csv"] + " --resume"
    for other in ("--model weights/default", "--method plain"):
        assert run_in_process(*f"{command} {other}".split()) == 2
    run(command)
    run(command)
    assert capsys.readouterr().err.count("begun by an earlier release's model") == 1


@pytest.mark.parametrize("kind", ["txt", "xmp"])
def test_a_sidecar_counts_as_a_caption(model, kind):
    run(f"caption sidecars --format {kind}-sidecar")
    assert model.seen == ["c.png"]


def test_an_evaluation_opens_and_its_cache_is_used(notes):
    stored = read("evaluation.json")
    assert_whole(Comparison.model_validate(stored), stored)
    for file in Path("cache").rglob("*.json"):
        file.write_text(json.dumps(read(file) | {"text": "From the cache."}))
    before = times_of("cache")
    run(f"{notes['evaluate']} --weather none --method plain --output again.json")
    assert {caption for row in read("again.json")["rows"] for caption in row["captions"]} == {"From the cache."}
    assert times_of("cache") == before


@torch.no_grad()
def test_an_export_still_agrees_with_its_model():
    engine = raincap.load("models/smolvlm", speed="accurate", engine="torch").engine
    photo = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    small = photo[..., :32, :32].contiguous()
    (restored,) = onnxruntime.InferenceSession("export/restorer.onnx").run(["restored"], {"rainy": photo.numpy()})
    (features,) = onnxruntime.InferenceSession("export/encoder.onnx").run(["features"], {"pixels": small.numpy()})
    np.testing.assert_allclose(restored, engine.restorer("match")(photo).restored.clamp(0, 1), atol=1 / 255)
    np.testing.assert_allclose(features, engine.encode("match", small.numpy()), atol=2e-3)
