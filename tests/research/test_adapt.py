"""`raincap adapt`: what it saves, what it reports, and how it keeps to its time."""

import json
import shutil
import time

import numpy as np
import pytest
import torch
from conftest import draw_scene, run_in_process
from tiny_captioners import save_captioner

import raincap
from raincap.engines.methods import Method
from raincap.media.images import load_image
from raincap.model.folder import Manifest, ModelFolder, StageRecord
from raincap.networks.backbone import load_backbone
from raincap.networks.hf_backbone import Pretrained
from raincap.networks.restorer import build_restorer
from raincap.networks.stored_weights import arrays_of
from raincap.research.training import driver
from raincap.research.training.driver import RunOptions, run
from raincap.research.training.pair_stages import MatchStage


@pytest.fixture(scope="module", autouse=True)
def packaged(tmp_path_factory):
    """A tiny untrained restorer stands in for the packaged one: it is quick, and has much to learn."""
    folder = tmp_path_factory.mktemp("packaged")
    manifest = Manifest(restorer={"light": [4, 4], "transmission": [4, 4], "streaks": [8, 8]})
    record = StageRecord(steps=0, photos=0, recipe={}, validation={})
    torch.manual_seed(0)
    ModelFolder(folder / "default", manifest).save(arrays_of(build_restorer(manifest.restorer)), "restorer", record)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("raincap.model.folder.PACKAGED", folder)
        yield folder / "default"


@pytest.fixture(scope="module")
def git(tmp_path_factory):
    folder = tmp_path_factory.mktemp("git")
    save_captioner("git", folder)
    return folder


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    for number in range(15):
        draw_scene(number)[0].save(folder / f"{number}.png")
    return folder


def adapt(model, photos, output, *options):
    return run_in_process("adapt", model, "--images", photos, "--output", output, "--weather", "paper", *options)


def report_of(folder):
    return json.loads((folder / "adapt-report.json").read_text())


def measured_again(folder, report, method="matched"):
    """The report's mean distance and captions, from the saved model and the public API."""
    captioner, distances, captions = raincap.load(folder, engine="torch"), [], []
    plain, encoder = Method(captioner.engine, "plain"), Method(captioner.engine, method)
    for photo in report["photos"]:
        clean = load_image(photo["path"])
        rainy = raincap.add_rain(clean, weather="paper")
        features = encoder.features(rainy)
        distances.append(np.abs(features - plain.features(clean)).mean())
        captions.append(captioner.engine.caption(features)[0].text)
    return np.mean(distances), captions


@pytest.fixture(scope="module")
def adapted(git, photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted") / "model"
    assert adapt(git, photos, folder, "--steps", 12) == 0
    return folder


def test_the_report_is_true_of_the_saved_model(adapted, packaged, photos, capsys):
    report = report_of(adapted)
    assert (report["saved"], report["steps"], report["training_photos"], len(report["photos"])) == (
        "trained",
        12,
        12,
        3,
    )
    assert report["distance"]["after"] == min(report["tried"].values()) < report["distance"]["before"]
    assert ModelFolder.open(adapted).manifest.backbone.strength == report["strength"]
    for method, arm in (("matched", "after"), ("plain", "plain"), ("derained", "before")):
        distance, captions = measured_again(adapted, report, method)
        assert distance == pytest.approx(report["distance"][arm], rel=1e-4)
        assert captions == [photo["captions"][arm] for photo in report["photos"]]
    assert f"{report['distance']['after']:.4f}" in (adapted / "adapt-report.txt").read_text()
    assert not (adapted / "runs").exists()
    assert (adapted / "restorer.safetensors").read_bytes() == (packaged / "restorer.safetensors").read_bytes()
    assert run_in_process("caption", photos / "0.png", "--model", adapted, "--format", "jsonl") == 0
    assert 0 < json.loads(capsys.readouterr().out)["confidence"] <= 1


def test_a_stopped_run_resumes_to_the_same_weights_and_never_trains_on_held_out_photos(
    adapted, git, photos, tmp_path, monkeypatch, capsys
):
    trained_on, example = set(), MatchStage.example

    def noting(self, index, validation, rng):
        if not validation:
            trained_on.add(str(self.pairs.photos[index]))
        return example(self, index, validation, rng)

    def stopping(stage, state, checkpoint, seed, options, accelerator):
        run(stage, state, checkpoint, seed, RunOptions(minutes=0), accelerator)
        raise KeyboardInterrupt

    monkeypatch.setattr(MatchStage, "example", noting)
    with monkeypatch.context() as patch:
        patch.setattr(driver, "run", stopping)
        assert adapt(git, photos, tmp_path, "--steps", 12) == 130
    assert not (tmp_path / "raincap.json").exists()
    assert adapt(git, photos, tmp_path, "--steps", 12, "--seed", 1) == 1
    assert adapt(git, photos, tmp_path, "--steps", 12) == 0
    messages = capsys.readouterr().err
    assert "differs in: the model, seed" in messages and "resuming at step 1" in messages
    assert (tmp_path / "match.safetensors").read_bytes() == (adapted / "match.safetensors").read_bytes()
    assert len(trained_on) == 12 and trained_on.isdisjoint(photo["path"] for photo in report_of(tmp_path)["photos"])


def test_the_budget_holds_and_the_rate_runs_down_though_the_machine_slows(git, photos, tmp_path, monkeypatch):
    """On a clock that only the encoder moves: a second a call, and two once the first minute is over."""
    now, factors, encode, descend = [0.0], [], Pretrained.encode, driver.descend

    def slow(*arguments):
        now[0] += 1 if now[0] < 60 else 2
        return encode(*arguments)

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(Pretrained, "encode", slow)
    monkeypatch.setattr(driver, "descend", lambda each, factor: (factors.append(factor), descend(each, factor)))
    assert adapt(git, photos, tmp_path, "--minutes", 2, "--held-out", 1) == 0
    assert 105 <= now[0] <= 128  # The report was planned at the first pace: 7 calls, each a second longer.
    assert report_of(tmp_path)["steps"] == len(factors)
    assert max(factors) > 0.8 and factors[-1] < 0.05


def test_harmful_training_is_not_saved_and_the_report_says_so(adapted, photos, tmp_path, monkeypatch, capsys):
    def harmful(stage, *arguments):
        run(stage, *arguments)
        # To a random encoder a ruined photo is no further off than a rainy one, so the harm is done to the features.
        encode = stage.backbone.encode
        stage.backbone.encode = lambda images, source: encode(images, source) + 5 * (source is stage.trained.source)

    monkeypatch.setattr(driver, "run", harmful)
    assert adapt(adapted, photos, tmp_path, "--steps", 1) == 0
    assert "Training did not help" in capsys.readouterr().out
    report = report_of(tmp_path)
    assert report["distance"]["after"] == report["distance"]["before"] < min(report["tried"].values())
    for name in ("match.safetensors", "raincap.json"):
        assert (tmp_path / name).read_bytes() == (adapted / name).read_bytes()


def test_a_raincap_model_goes_on_from_its_match_and_keeps_its_other_stages(tiny_model, photos, tmp_path):
    start = ModelFolder.open(shutil.copytree(tiny_model, tmp_path / "start"))
    backbone = start.manifest.backbone.model_copy(update={"strength": 0.4})
    start = ModelFolder(start.path, start.manifest.model_copy(update={"backbone": backbone}))
    start.save(arrays_of(load_backbone(start).new_style()), "style", start.manifest.stages["match"])
    output = tmp_path / "output"
    assert adapt(start.path, photos, output, "--steps", 8) == 0
    report = report_of(output)
    assert report["saved"] == "trained"
    assert measured_again(start.path, report)[0] == pytest.approx(report["distance"]["before"], rel=1e-4)
    assert measured_again(output, report)[0] == pytest.approx(report["distance"]["after"], rel=1e-2)
    assert measured_again(output, report, "source") == measured_again(start.path, report, "source")
    for stage in ("restorer", "source", "style"):
        assert ModelFolder.open(output).weights_file(stage).read_bytes() == start.weights_file(stage).read_bytes()


def test_a_smolvlm_folder_is_adapted_and_one_bad_photo_costs_only_itself(tiny_smolvlm, photos, tmp_path, capsys):
    images = shutil.copytree(photos, tmp_path / "images")
    (images / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    assert adapt(tiny_smolvlm, images, tmp_path / "model", "--steps", 1, "--held-out", 1) == 1
    assert "broken.jpg" in capsys.readouterr().err
    assert raincap.load(tmp_path / "model").caption(photos / "0.png").method == "matched"


def test_wrong_usage_is_refused_and_changes_nothing(adapted, git, photos, tmp_path, capsys):
    before, output = (adapted / "match.safetensors").read_bytes(), tmp_path / "model"
    for status, message, arguments in [
        (2, "pass --overwrite", (git, photos, adapted)),
        (2, "is the model to start from", (adapted, photos, adapted, "--overwrite")),
        (2, "not both", (git, photos, output, "--minutes", 1, "--steps", 1)),
        (2, "above 0", (git, photos, output, "--minutes", "nan")),
        (2, "no such folder", (git, tmp_path / "absent", output)),
        (2, "--revision is for", ("default", photos, output, "--revision", "main")),
        (1, "no such model", (tmp_path / "absent", photos, output)),
        (1, "has no config.json", (photos, photos, output)),
    ]:
        assert adapt(*arguments) == status
        assert message in capsys.readouterr().err
    assert not output.exists() and (adapted / "match.safetensors").read_bytes() == before
