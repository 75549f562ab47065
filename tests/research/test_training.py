"""The loop's promises, checked through the command."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time

import pytest
import torch
from conftest import run_in_process
from safetensors.torch import load_file

from raincap.datasets.pairs import RainedOn
from raincap.model.folder import ModelFolder
from raincap.networks.backbone import MatchedEncoder, load_backbone
from raincap.networks.restorer import build_restorer
from raincap.networks.stored_weights import load_stage
from raincap.research.training.checkpoint import checkpoint_file, read_state
from raincap.research.training.optimizers import orthogonalise, rate_factor
from raincap.research.training.pair_stages import MatchStage, RestorerStage
from raincap.research.training.recipe import Schedule, read_recipe
from raincap.research.training.stage import Progress, TrainingBatches
from raincap.research.training.target_stage import DecoderStage
from raincap.weather.presets import paper


@pytest.fixture
def train(tiny_recipe, scenes):
    def arguments(stage, output, *more):
        return ["train", stage, tiny_recipe, "--images", scenes / "images", "--output", output, *more]

    return arguments


def same_weights(first, second, stage):
    weights = [load_file(folder / f"{stage}.safetensors") for folder in (first, second)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(train, tmp_path):
    longer = ["--set", "train.restorer.steps=60", "--checkpoint-seconds", 0]
    assert run_in_process(*train("restorer", tmp_path / "whole", *longer)) == 0
    command = [sys.executable, "-m", "raincap", *map(str, train("restorer", tmp_path / "killed", *longer))]
    checkpoint = checkpoint_file(tmp_path / "killed", "restorer")
    for step in (5, 22):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not (checkpoint.exists() and read_state(checkpoint).step >= step):
                time.sleep(0.01)
            process.kill()
        assert step <= read_state(checkpoint).step < 60
    assert run_in_process(*train("restorer", tmp_path / "killed", *longer)) == 0
    same_weights(tmp_path / "whole", tmp_path / "killed", "restorer")
    assert read_state(checkpoint).history == read_state(checkpoint_file(tmp_path / "whole", "restorer")).history


def test_matching_paused_by_its_time_budget_is_usable_and_resumes(train, tiny_model, tmp_path, capsys):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    assert run_in_process(*train("match", folder, "--restart", "--minutes", 0)) == 0
    assert re.search("paused.*Leave out --restart", capsys.readouterr().err)
    assert ModelFolder.open(folder).manifest.stages["match"].steps == 1
    assert run_in_process(*train("match", folder, "--workers", 1)) == 0
    same_weights(tiny_model, folder, "match")


@pytest.mark.parametrize("stage", ["match", "target"])
def test_two_processes_give_what_one_gives(stage, train, tiny_model, tiny_resnet, scenes, tmp_path):
    def arguments(folder):
        if stage == "match":
            return train("match", shutil.copytree(tiny_model, folder), "--restart")
        backbone = f"backbone.name={tiny_resnet}"
        return ["train", "target", "smoke", "--captions", scenes, "--output", folder, "--set", backbone, "--steps", 6]

    assert run_in_process(*arguments(tmp_path / "one")) == 0
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", *launch, "-m", "raincap", *map(str, arguments(tmp_path / "two"))]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=600, env={**os.environ, "OMP_NUM_THREADS": "1"}
    )
    assert done.returncode == 0, done.stderr
    one, two = (read_state(checkpoint_file(tmp_path / name, stage)).history[-1] for name in ("one", "two"))
    assert two.training == pytest.approx(one.training, rel=1e-4)
    assert two.validation == pytest.approx(one.validation, rel=1e-4)
    # Not quite all: where the true gradient is zero, as for a bias under a softmax, Adam follows rounding errors.
    first, second = (load_file(tmp_path / name / f"{stage}.safetensors") for name in ("one", "two"))
    gaps = torch.cat([(first[name] - second[name]).abs().flatten() for name in first])
    assert (gaps < 1e-5).float().mean() > 0.98


def test_a_loss_that_turns_nan_stops_the_run_and_keeps_the_last_good_checkpoint(train, tmp_path, monkeypatch, capsys):
    honest = RestorerStage.forward

    def poisoned(self, batch, progress):
        return {
            name: loss * (torch.nan if progress.step == 5 else 1)
            for name, loss in honest(self, batch, progress).items()
        }

    monkeypatch.setattr(RestorerStage, "forward", poisoned)
    assert run_in_process(*train("restorer", tmp_path, "--checkpoint-seconds", 0)) == 1
    assert "no longer a number at step 5" in capsys.readouterr().err
    checkpoint = checkpoint_file(tmp_path, "restorer")
    assert read_state(checkpoint).step == 5
    assert all(tensor.isfinite().all() for tensor in load_file(checkpoint).values())


def test_the_restorer_learns(train, tmp_path):
    assert (
        run_in_process(*train("restorer", tmp_path, "--set", "train.restorer.steps=60", "--set", "weather=paper")) == 0
    )
    history = read_state(checkpoint_file(tmp_path, "restorer")).history
    assert history[-1].validation["loss"] < 0.8 * history[0].validation["loss"]


def test_matching_trains_restorer_and_source_together_and_nothing_else(tiny_model, tiny_recipe, scenes):
    folder = ModelFolder.open(tiny_model)
    backbone, restorer = load_backbone(folder), build_restorer(folder.manifest.restorer)
    load_stage(folder, "restorer", restorer)
    pairs = RainedOn(sorted((scenes / "images").iterdir()), paper)
    stage = MatchStage(
        MatchedEncoder(restorer, backbone.new_source()), backbone, pairs, read_recipe(tiny_recipe).train.match
    )
    stage.train()(TrainingBatches(stage, 0, 0, 1)[0], Progress(5, 0))["features"].backward()
    for part in (restorer.light, restorer.transmission, restorer.streaks, stage.trained.source):
        assert sum(parameter.grad.abs().sum() for parameter in part.parameters()) > 0
    assert all(parameter.grad is None for parameter in backbone.parameters())


def test_validation_photos_are_never_trained_on(scenes, tiny_recipe):
    class Recording(RainedOn):
        def example(self, index, size, rng):
            seen.append(index)
            return super().example(index, size, rng)

    seen, recipe = [], read_recipe(tiny_recipe)
    pairs = Recording(sorted((scenes / "images").iterdir()), paper)
    batches = TrainingBatches(RestorerStage(build_restorer(recipe.restorer), pairs, recipe.train.restorer), 0, 0, 1)
    for step in range(22):
        batches[step]
    assert sorted(seen) == list(range(44))


@pytest.mark.parametrize(
    ("stage", "more", "message"),
    [
        ("restorer", ["--set", "train.restorer.learning_rate=0.1"], "differs in: learning_rate"),
        ("restorer", ["--set", "restorer.light=[8, 8]", "--restart"], "other [restorer] settings"),
        ("match", ["--set", "seed=1"], "differs in: seed"),
    ],
)
def test_a_changed_run_is_refused_and_the_model_is_left_alone(
    train, tiny_model, tmp_path, capsys, stage, more, message
):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    assert run_in_process(*train(stage, folder, *more)) == 1
    assert message in capsys.readouterr().err
    same_weights(tiny_model, folder, "restorer")


def test_weights_with_no_checkpoint_are_not_overwritten(train, tiny_model, tmp_path, capsys):
    folder = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("runs"))
    assert run_in_process(*train("restorer", folder)) == 1
    assert "--restart" in capsys.readouterr().err


def test_a_stage_taken_from_the_start_brings_the_settings_that_were_chosen_for_it(train, tiny_model, tmp_path):
    start = shutil.copytree(tiny_model, tmp_path / "start")
    manifest = json.loads((start / "raincap.json").read_text())
    manifest["backbone"]["strength"], manifest["clear_below"] = 0.4, 0.02
    (start / "raincap.json").write_text(json.dumps(manifest))
    changes = ["--set", f"start_from='{start}'", "--set", "train={restorer = {steps = 1, batch = 1, size = 32}}"]
    assert run_in_process(*train("restorer", tmp_path / "new", *changes)) == 0
    made = ModelFolder.open(tmp_path / "new").manifest
    assert (made.backbone.strength, made.clear_below, made.stages["restorer"].steps) == (0.4, 0.02, 1)
    same_weights(start, tmp_path / "new", "match")


def test_a_start_of_another_rank_is_not_called_damaged(train, tiny_model, tmp_path, capsys):
    changes = ["--set", f"train.source.start_from='{tiny_model}'", "--set", "backbone.rank=5"]
    assert run_in_process(*train("source", tmp_path, *changes)) == 1
    assert "does not fit this recipe" in capsys.readouterr().err


def test_a_recipe_with_no_stage_is_refused(tiny_recipe, scenes, tmp_path, capsys):
    options = ["--captions", scenes, "--output", tmp_path, "--set", "train={}"]
    assert run_in_process("train", "all", tiny_recipe, *options) == 2
    assert "nothing to train" in capsys.readouterr().err


def test_matching_needs_the_restorer_first(train, tmp_path, capsys):
    assert run_in_process(*train("match", tmp_path)) == 1
    assert "raincap train restorer" in capsys.readouterr().err


def test_a_bad_photo_is_named_at_the_start_and_costs_only_itself(tiny_recipe, tiny_model, scenes, tmp_path, capsys):
    photos = shutil.copytree(scenes / "images", tmp_path / "photos")
    (photos / "empty.jpg").touch()
    assert run_in_process("train", "restorer", tiny_recipe, "--images", photos, "--output", tmp_path / "model") == 1
    assert "empty.jpg" in capsys.readouterr().err.splitlines()[0]
    same_weights(tiny_model, tmp_path / "model", "restorer")


def test_training_reads_a_set_that_synth_wrote(tiny_recipe, scenes, tmp_path):
    assert run_in_process("synth", scenes / "dataset_scenes.json", "--output", tmp_path / "set") == 0
    assert (
        run_in_process("train", "restorer", tiny_recipe, "--pairs", tmp_path / "set", "--output", tmp_path / "m") == 0
    )
    record = json.loads((tmp_path / "m" / "raincap.json").read_text())["stages"]["restorer"]
    assert record["photos"] == 24 - 4
    assert "layers" in record["validation"]


def test_the_learning_rate_rises_holds_and_falls():
    schedule = Schedule(steps=10, warmup=1, decay=0.4)
    assert [rate_factor(schedule, step) for step in range(10)] == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("shape", [(8, 30), (30, 8), (1, 9)])
def test_muon_keeps_the_singular_vectors_and_levels_the_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalise(matrix) @ right.T
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-3, rtol=0)
    assert 0.6 < values.diag().min() <= values.diag().max() < 1.25


def test_every_stage_takes_a_step_in_mixed_precision(tiny_resnet, tiny_model, train, scenes, tmp_path, monkeypatch):
    """What a GPU run does, on the CPU's bfloat16."""
    for stage in (RestorerStage, MatchStage, DecoderStage):
        monkeypatch.setattr(stage, "forward", torch.autocast("cpu", torch.bfloat16)(stage.forward))
    backbone = f"backbone.name={tiny_resnet}"
    assert (
        run_in_process("reproduce", "smoke", "--data", scenes, "--output", tmp_path, "--set", backbone, "--steps", 1)
        == 0
    )
    folder = shutil.copytree(tiny_model, tmp_path / "smolvlm")
    assert run_in_process(*train("match", folder, "--restart")) == 0
    half, full = (read_state(checkpoint_file(each, "match")).history[0].training for each in (folder, tiny_model))
    assert half != full
    assert half == pytest.approx(full, rel=0.1)
