"""A recipe of several rounds, run by one command."""

import json
import shutil

import numpy as np
import pytest
from conftest import draw_scene, run_in_process
from safetensors.numpy import load_file

import raincap
from raincap.model.folder import ModelFolder


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("sets"), []
    for number in range(20):
        draw_scene(number)[0].save(folder / f"{number}.png")
        split, kind = {0: "validation", 1: "test"}.get(number // 2, "train"), "ab"[number % 2]
        rows.append({"file_name": f"{number}.png", "text": "cat sits here.", "split": split, "set": kind})
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows if row["set"] == "a"))
    return folder


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, tiny_recipe, tiny_smolvlm):
    path = tmp_path_factory.mktemp("rounds") / "rounds.toml"
    shutil.copy(tiny_recipe, path.with_name("pairs.toml"))
    path.write_text(f"""
        weather = "mixed"
        backbone = {{ kind = "smolvlm", name = '{tiny_smolvlm}', rank = 2, max_tokens = 8, opening = "" }}
        restorer = {{ light = [4, 4], transmission = [4, 4], streaks = [4, 4] }}
        [round.encoder]
        recipe = "pairs.toml"
        stages = ["restorer", "match"]
        only = {{ set = ["a"] }}
        [round.words]
        start_from = "encoder"
        train.style = {{ steps = 40, batch = 2, learning_rate = 0.02 }}
        [round.more]
        start_from = "words"
        seed = 1
        backbone.beam = 2
        train.style = {{ steps = 5, batch = 2, learning_rate = 0.02, mix = [{{ photos = 4 }}] }}
        [round.mean]
        start_from = "words"
        average_with = "more"
        """)
    return path


@pytest.fixture(scope="module")
def train(recipe, photos):
    return lambda output, *more, stage="all": run_in_process(
        "train", stage, recipe, "--captions", photos / "metadata.jsonl", "--output", output, *more
    )


@pytest.fixture(scope="module")
def trained(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "model"
    assert train(folder) == 0
    return folder


def weights(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}


def test_a_round_gives_what_its_own_commands_give(trained, tiny_recipe, photos, tmp_path):
    for stage in ("restorer", "match"):
        assert run_in_process("train", stage, tiny_recipe, "--captions", photos / "a.jsonl", "--output", tmp_path) == 0
    assert weights(trained / "runs" / "rounds" / "encoder") == weights(tmp_path)
    assert weights(tmp_path).items() < weights(trained).items()
    assert raincap.load(trained).caption(draw_scene(20)[0]).text == "cat sits here ."


def test_a_round_changes_single_keys_of_the_shared_sections(trained):
    words, more = (ModelFolder.open(trained / "runs" / "rounds" / name).manifest.backbone for name in ("words", "more"))
    assert (words.beam, words.rank, more.beam, more.rank) == (1, 2, 2, 2)


def test_averaged_styles_are_the_truncated_svd_of_their_mean_correction(trained):
    rounds = trained / "runs" / "rounds"
    styles = [load_file(folder / "style.safetensors") for folder in (rounds / "words", rounds / "more", trained)]
    for down in (key for key in styles[0] if key.endswith(".down.weight")):
        first, second, mean = (each[down.replace(".down.", ".up.")].astype(float) @ each[down] for each in styles)
        left, values, right = np.linalg.svd((first + second) / 2, full_matrices=False)
        rank = len(styles[0][down])
        expected = left[:, :rank] * values[:rank] @ right[:rank]
        assert np.linalg.norm(mean - expected) < 0.002 * np.linalg.norm(expected) < np.linalg.norm(first - expected)


def test_a_paused_run_ends_in_the_same_weights(train, trained, tmp_path, capsys):
    assert train(tmp_path, "--minutes", "0") == 0
    assert "paused" in capsys.readouterr().err and not weights(tmp_path)
    for _ in range(2):  # The second finds every round finished.
        assert train(tmp_path) == 0
        assert weights(tmp_path) == weights(trained)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("round.more.train.style.stepz=1", "round more: train.style.stepz: unknown key"),
        ("round.more.start_from=mean", "round more: mean: no such model"),
        ("round.more.train.style.start_from=wrods", "round more: wrods: no such model"),
        ("round.more.only.set=['c']", "round more: No training photo has"),
        ("round.more.train.style.mix=[{says='dog'}]", "round more: No training photo has"),
        ("round.more.stages=['gate']", "there is no section train.gate"),
        ("round.more.recipe=absent.toml", "absent.toml: no such recipe"),
        ("round.more.average_with=words", "average_with needs a start_from, and no train section"),
        ("round.last.seed=1", "round last: The recipe has no [train.STAGE] section"),
        ("round.a/b.seed=1", "names a folder"),
        ("round.more=1", "a section [round.NAME]"),
    ],
)
def test_a_fault_in_a_late_round_is_named_before_any_is_trained(train, tmp_path, capsys, change, named):
    assert train(tmp_path / "model", "--set", change) != 0
    assert named in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.safetensors"))


def test_no_model_is_replaced(train, trained, tiny_model, tmp_path, capsys):
    other, before = shutil.copytree(tiny_model, tmp_path / "other"), weights(trained)
    assert train(other) == 2 and "holds another model" in capsys.readouterr().err
    assert train(trained, "--restart") == 2 and "delete its folder" in capsys.readouterr().err
    assert (weights(other), weights(trained)) == (weights(tiny_model), before)


def test_a_lone_average_replaces_only_its_own_model(trained, tiny_model, photos, tmp_path):
    (tmp_path / "mean.toml").write_text(f"round.mean = {{ start_from = '{trained}', average_with = '{trained}' }}")
    command = ["train", "all", tmp_path / "mean.toml", "--captions", photos / "metadata.jsonl", "--output"]
    other = shutil.copytree(tiny_model, tmp_path / "other")
    assert [run_in_process(*command, output) for output in (tmp_path / "new", tmp_path / "new", other)] == [0, 0, 2]
    assert weights(other) == weights(tiny_model)


def test_one_stage_of_several_rounds_is_refused(train, tmp_path, capsys):
    assert train(tmp_path, stage="style") == 2
    assert "only `raincap train all`" in capsys.readouterr().err
