"""The style stage."""

import shutil

import pytest
from conftest import draw_scene, run_in_process, save_smolvlm
from safetensors.numpy import load_file

import raincap

STYLE = ["steps=40", "batch=2", "learning_rate=0.02", "speeds=['fast', 'fastest']", "validation_photos=2"]


def train(recipe, photos, folder, *more):
    changes = [part for change in (*STYLE, *more) for part in ("--set", f"train.style.{change}")]
    changes += ["--set", "backbone.opening=''"]
    assert run_in_process("train", "style", recipe, "--captions", photos, "--output", folder, *changes) == 0
    return load_file(folder / "style.safetensors")


@pytest.fixture(scope="module")
def styled(tmp_path_factory, tiny_model, tiny_recipe):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("style") / "model")
    photos = folder.parent / "photos"
    photos.mkdir()
    for number in range(10):
        draw_scene(number)[0].save(photos / f"{number}.png")
    rows = [f'{{"file_name": "{number}.png", "text": "cat sits here."}}\n' for number in range(10)]
    (photos / "metadata.jsonl").write_text("".join(rows))
    train(tiny_recipe, photos, folder)
    return folder


@pytest.mark.parametrize("speed", ["accurate", "balanced", "fast", "fastest"])
def test_the_decoder_learns_the_manner_of_the_captions(styled, speed):
    assert raincap.load(styled, speed=speed).caption(draw_scene(20)[0]).text == "cat sits here ."


def test_a_wider_captioner_takes_the_restorer_of_its_start_but_not_the_style(styled, tiny_recipe, tmp_path, capsys):
    wider, output = save_smolvlm(tmp_path / "wider", hidden_size=48), tmp_path / "model"
    matching = "{steps = 1, batch = 1, size = 64, validation_photos = 1}"
    changes = [f"start_from='{styled}'", f"backbone.name='{wider}'", "backbone.opening=''"]
    changes += [f"train={{match = {matching}, source = {matching}, style = {{{', '.join(STYLE)}}}}}"]
    command = [tiny_recipe, "--captions", styled.parent / "photos", "--output", output]
    command += [part for change in changes for part in ("--set", change)]
    assert [run_in_process("train", stage, *command) for stage in ("match", "style")] == [0, 0]
    assert (output / "restorer.safetensors").read_bytes() == (styled / "restorer.safetensors").read_bytes()
    assert raincap.load(output).caption(draw_scene(20)[0]).text == "cat sits here ."
    assert run_in_process("train", "style", *command, "--restart", "--set", f"train.style.start_from='{styled}'") == 1
    assert "has another captioner" in capsys.readouterr().err


@pytest.mark.parametrize("afresh", [False, True])
def test_a_style_goes_on_from_the_recipes_start_unless_its_own_is_empty(styled, tiny_recipe, tmp_path, afresh):
    own = ["steps = 1", "batch = 1", "learning_rate = 1e-9", "validation_photos = 2", *["start_from = ''"] * afresh]
    changes = [f"start_from='{styled}'", "backbone.opening=''", f"train={{style = {{{', '.join(own)}}}}}"]
    command = [tiny_recipe, "--captions", styled.parent / "photos", "--output", tmp_path]
    assert run_in_process("train", "style", *command, *(f"--set={change}" for change in changes)) == 0
    assert (raincap.load(tmp_path).caption(draw_scene(20)[0]).text == "cat sits here .") != afresh


def test_a_question_is_answered_by_the_decoder_as_it_was(styled, tiny_model):
    photos = [draw_scene(number)[0] for number in range(3)]
    before, after = (raincap.load(model).caption(photos, prompt="dog") for model in (tiny_model, styled))
    assert before == after


def test_a_detailed_description_begins_with_the_caption(styled):
    text = raincap.load(styled).caption(draw_scene(0)[0], detail=True).text
    assert text.startswith("cat sits here .")
    assert len(text) > len("cat sits here .")


@pytest.mark.parametrize("prompt", ["", " \n", "why? " * 500, "\udcff"])
def test_a_prompt_that_cannot_be_asked_is_refused(tiny_model, prompt):
    with pytest.raises(raincap.UsageError, match="prompt"):
        raincap.load(tiny_model).stream([], prompt=prompt)
