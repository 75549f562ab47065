"""A model trained by one command on labelled photos: its gate, its answers and its weather reader."""

import json
import shutil

import numpy as np
import pytest
import torch
from conftest import draw_scene, run_in_process
from PIL import Image
from tiny_detector import save_detr

import raincap
from raincap.facts import TAGS, WEATHERS
from raincap.model.folder import ModelFolder


def labelled(number):
    """Red shapes are in fog, and blue ones at night. A ball counts as a person."""
    photo, (caption, *_) = draw_scene(number)
    red, blue, ball = ("red" in caption), ("blue" in caption), ("ball" in caption)
    photo = Image.blend(photo, Image.new("RGB", photo.size, "white" if red else "black"), 0.6 * (red or blue))
    row = {"file_name": f"{number}.png", "text": "cat sits here.", "split": "train" if number < 40 else "validation"}
    row |= {"weather": "fog" if red else "none", "strength": 3 * red, "night": blue, "flood": False}
    questions = [{"question": "dog dog dog?", "answer": "yes"}, {"question": "cat cat sits cat cat?", "answer": "no"}]
    return photo, row | {"person": ball, "vehicle": not ball, "questions": questions}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("labelled"), []
    for number in range(56):
        photo, row = labelled(number)
        photo.save(folder / row["file_name"])
        rows.append(json.dumps(row | ({"split": "test"} if number >= 48 else {})) + "\n")
    (folder / "metadata.jsonl").write_text("".join(rows))
    return folder


@pytest.fixture(scope="module")
def train(tmp_path_factory, tiny_model, tiny_smolvlm, tiny_dino, photos):
    recipe = tmp_path_factory.mktemp("real") / "recipe.toml"
    recipe.write_text(f"""
        start_from = '{tiny_model}'
        backbone = {{ kind = "smolvlm", name = '{tiny_smolvlm}', rank = 2, opening = "", answers = true }}
        restorer = {{ light = [4, 4], transmission = [4, 4], streaks = [4, 4] }}
        reader = {{ name = '{tiny_dino}', side = 28, blocks = [1, 2], feature_size = 32 }}
        [train]
        gate = {{ steps = 5, mix = [{{ photos = 4 }}, {{ photos = 4, weather = "paper" }}] }}
        reader = {{ steps = 250, batch = 16, learning_rate = 0.03, decay = 1, look_penalty = 0.01 }}
        [train.style]
        steps = 140
        batch = 2
        learning_rate = 0.02
        decay = 0.5
        clip = 1.0
        questions = 1.0
        mix = [{{}}, {{ side = 40 }}, {{ side = 20 }}, {{ photos = 2, weather = "storm" }}]
        """)
    return lambda stage, output, *more: run_in_process(
        "train", stage, recipe, "--captions", photos, "--output", output, *more
    )


@pytest.fixture(scope="module")
def trained(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader") / "model"
    assert train("all", folder) == 0
    return folder


def test_the_stages_that_the_recipe_lacks_come_from_its_start(trained, tiny_model):
    assert ModelFolder.open(trained).manifest.stages.keys() == {
        "restorer",
        "match",
        "source",
        "gate",
        "style",
        "reader",
    }
    assert (trained / "match.safetensors").read_bytes() == (tiny_model / "match.safetensors").read_bytes()


def test_new_photos_get_the_weather_of_their_labels_in_tags_and_words(trained):
    photos, rows = zip(*map(labelled, range(100, 108)), strict=True)
    for caption, row in zip(raincap.load(trained).caption(photos), rows, strict=True):
        assert (caption.weather, caption.tags["night"] >= 0.5) == (row["weather"], row["night"])
        assert (*caption.tags, "animal") == TAGS and sum(caption.tags[kind] for kind in WEATHERS) <= 1 + 1e-6
        assert caption.scene == "cat sits here" + " at night" * row["night"] + "."
        assert caption.text == ("cat sits here in thick fog." if row["weather"] == "fog" else caption.scene)


def test_a_prompt_for_a_description_gets_the_caption_and_a_question_agrees_with_its_tag(trained):
    captioner, photo = raincap.load(trained), labelled(100)[0]
    caption, described, fog, night = captioner.ask(photo, [None, "Describe this.", "Is it foggy?", "Is it night?"])
    assert caption == described == captioner.caption(photo, prompt="What is in this picture?")
    assert (fog.text, fog.probability) == ("Yes.", caption.tags["fog"])
    assert (night.text, night.probability) == ("No.", caption.tags["night"])
    assert caption.probability is None


def test_the_style_learns_the_answers(trained):
    captioner, photo = raincap.load(trained, speed="accurate"), labelled(101)[0]
    prompts = ["dog dog dog? Answer yes or no.", "cat cat sits cat cat? Answer yes or no."]
    together = captioner.ask(photo, prompts)
    assert [each.text for each in together] == ["Yes.", "No."]
    alone = [captioner.caption(photo, prompt=prompt).probability for prompt in prompts]
    assert [each.probability for each in together] == pytest.approx(alone, abs=1e-4)


def test_a_blank_frame_has_no_weather_and_a_model_with_no_reader_has_no_tags(trained, tiny_model):
    blank = raincap.load(trained).caption(Image.new("RGB", (64, 64), "grey"), prompt="Is it foggy?")
    assert (blank.blank, blank.weather, blank.tags, blank.probability) == (True, None, {}, None)
    caption = raincap.load(tiny_model).caption(labelled(0)[0])
    assert (caption.scene, caption.weather, caption.tags) == (caption.text, None, {})


def test_evaluate_gives_the_facts_of_a_labelled_folder(trained, photos, capsys):
    options = ("--model", trained, "--weather", "none", "--method", "matched", "--format", "json")
    assert run_in_process("evaluate", photos, *options) == 0
    facts = json.loads(capsys.readouterr().out)["rows"][1]["facts"]
    found = {name: (fact["share"]["value"], fact["count"]) for name, fact in facts.items()}
    assert found["Names the weather"] == (1, 2) and found["Invents weather"] == (0, 6)
    assert found["Names a person or vehicle"] == (0, 8)
    prompts = [f"{each['question']} Answer yes or no." for each in labelled(0)[1]["questions"]]
    captioner = raincap.load(trained)
    yes, no = zip(*(captioner.ask(photos / f"{number}.png", prompts) for number in range(48, 56)), strict=True)
    assert found["Right when the answer is yes"] == ([each.text for each in yes].count("Yes.") / 8, 8)
    assert found["Right when the answer is no"] == ([each.text for each in no].count("No.") / 8, 8)
    assert "Names a flood" not in found


def test_in_added_weather_the_scene_is_what_is_scored(trained, photos, capsys):
    assert run_in_process("evaluate", photos, "--model", trained, "--method", "matched", "--format", "json") == 0
    captions = [caption for row in json.loads(capsys.readouterr().out)["rows"] for caption in row["captions"]]
    assert len(captions) == 32 and not any("fog" in caption for caption in captions)


def test_a_paused_run_ends_with_the_same_weights(train, trained, tmp_path):
    assert train("all", tmp_path, "--minutes", "0") == 0
    assert not ModelFolder.open(tmp_path).has("reader")
    assert train("all", tmp_path) == 0
    for name in ("gate", "style", "reader"):
        assert (tmp_path / f"{name}.safetensors").read_bytes() == (trained / f"{name}.safetensors").read_bytes()


def test_the_joint_stage_learns_from_photos_as_they_came_and_keeps_the_reader(train, trained, tmp_path):
    joint = f"{{steps = 2, batch = 2, sizes = [32], start_from = '{trained}', mix = [{{photos = 2}}]}}"
    changes = ["--set", f"train={{joint = {joint}}}", "--set", "reader={}"]  # The reader brings its own settings.
    assert train("joint", tmp_path, *changes, "--minutes", 0) == train("joint", tmp_path, *changes) == 0
    before, after = (raincap.load(model, engine="torch").engine for model in (trained, tmp_path))
    assert all(
        torch.equal(a, b)
        for a, b in zip(before.restorer("match").parameters(), after.restorer("match").parameters(), strict=True)
    )
    assert not torch.equal(before.source("match")["widen0"].up.bias, after.source("match")["widen0"].up.bias)
    assert raincap.load(tmp_path).caption(labelled(100)[0]).weather == "fog"


def test_the_packaged_models_recipes_each_run_in_one_command_and_resume(tiny_smolvlm, tiny_dino, tmp_path):
    rows = []
    for number in range(18):
        photo, row = labelled(number)
        photo.save(tmp_path / row["file_name"])
        row |= {"text": "A woman sits here.", "set": ("weather", "coco", "style")[number % 3], "place": "street"}
        row |= {"source": {0: "dawn", 6: "cctv", 9: "harbour"}.get(number, "bdd"), "flood": number == 0}
        row |= {"dataset": "flickr8k"} if number == 2 else {}
        rows.append(row | {"split": "train" if number < 12 else "validation" if number < 15 else "test"})
    (tmp_path / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    save_detr(tmp_path / "detr")
    scratch = [f"train.{stage}.size=64" for stage in ("restorer", "match", "source")]
    scratch += ["train.restorer.window=32", "train.match.window=32", "train.match.depths=[1]", "train.joint.sizes=[32]"]
    packaged = [f"start_from='{tmp_path / 'whole'}'", f"detector={{name='{tmp_path / 'detr'}', side=64}}"]
    packaged += [f"reader={{name='{tiny_dino}', side=28, blocks=[2], feature_size=32, surroundings=true}}"]

    def train(stage, output, *more, recipe="scratch", changes=scratch):
        options = ["--captions", tmp_path / "metadata.jsonl", "--output", tmp_path / output, "--steps", 2, *more]
        options += [f"--set={each}" for each in (f"backbone.name={tiny_smolvlm}", *changes)]
        assert run_in_process("train", stage, recipe, *options) == 0
        return {file.stem: file.read_bytes() for file in (tmp_path / output).glob("*.safetensors")}

    whole = train("all", "whole")
    assert whole.keys() == {"restorer", "match", "source", "gate", "style"}
    assert ModelFolder.open(tmp_path / "whole").manifest.stages["restorer"].photos == 7  # 8 are clean; 1 is held out.
    assert train("match", "whole") == whole  # It leaves what the joint stage made of it.

    train("restorer", "paused")
    assert train("match", "paused")["match"] != whole["match"]
    train("joint", "paused", "--minutes", 0)
    assert train("all", "paused") == whole

    final = train("all", "final", recipe="packaged", changes=packaged)
    assert {stage for stage in final if final[stage] != whole.get(stage)} == {"detr", "detector", "style", "reader"}
    assert final.keys() > whole.keys()
    assert raincap.load(tmp_path / "final").caption(labelled(100)[0]).weather


def test_a_fault_in_the_last_mix_is_named_before_any_stage_is_trained(train, tmp_path, capsys):
    assert train("all", tmp_path, "--set", "train.reader.mix=[{says = 'moon'}]") == 1
    assert "says 'moon'" in capsys.readouterr().err and not list(tmp_path.rglob("*.safetensors"))


def test_training_one_stage_leaves_the_settings_of_the_others(train, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "model")
    changes = ["backbone.style_rank=3", "backbone.strength=0.2", "backbone.opening=A", "clear_below=0.5"]
    assert train("gate", folder, "--restart", *(part for change in changes for part in ("--set", change))) == 0
    before, after = (ModelFolder.open(each).manifest for each in (trained, folder))
    assert (after.backbone, after.clear_below) == (before.backbone, before.clear_below)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("train.reader.mix=[{where = {source = 'moon'}}]", "No training photo has {'source': 'moon'}"),
        ("train.reader.mix=[{says = 'moon'}]", "a caption that says 'moon'"),
        ("reader.feature_size=8", "have 32 values"),
        ("reader.blocks=[3]", "has 2 blocks"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused(train, tmp_path, capsys, change, cause):
    assert train("reader", tmp_path, "--set", change) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("size", [(64, 48), (1000, 700), (3, 2)])
def test_strength_goes_evenly_from_the_photo_to_the_restored_one(trained, size):
    derainer, rainy = raincap.load_restorer(trained), raincap.add_rain(draw_scene(0)[0].resize(size))
    none, half, whole = (np.asarray(derainer.derain(rainy, strength=each).image, float) for each in (0, 0.5, 1))
    assert np.array_equal(none, np.asarray(rainy))
    assert np.abs(half - (none + whole) / 2).mean() < 1 < np.abs(whole - none).max()
