"""The packaged model, and the smoke recipe, with their real backbones."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import run_in_process, run_process
from PIL import Image
from skimage import data
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from transformers import AutoModelForImageTextToText, AutoProcessor

import raincap
from raincap.engines.methods import Method
from raincap.model.folder import PACKAGED
from raincap.model.pixels import to_square

ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "examples" / "rain.png"


@pytest.fixture(scope="module")
def captioner():
    return raincap.load(device="cpu")


def test_the_readmes_example_names_the_same_things_offline_from_any_folder(captioner, tmp_path):
    """The wording depends on the kind of processor, so it is compared only with this machine's."""
    lines = (ROOT / "README.md").read_text(encoding="utf-8").splitlines()
    shown = lines[lines.index("$ raincap caption examples/rain.png") + 1]
    done = run_process("caption", EXAMPLE, cwd=tmp_path, env={**os.environ, "HF_HUB_OFFLINE": "1"})
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == f"{captioner.caption(EXAMPLE).text}\n"
    things = ["cup", "coffee", "heavy rain"]
    assert [thing for thing in things if thing in shown and thing in done.stdout] == things


def test_a_question_gets_the_answer_that_transformers_gives_with_one_tile(captioner):
    folder, question = captioner.engine.model.folder, "What is she wearing?"
    processor = AutoProcessor.from_pretrained(folder, do_image_splitting=False, size={"longest_edge": 512})
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[Image.fromarray(data.astronaut())], return_tensors="pt")
    made = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).generate(
        **inputs, max_new_tokens=40
    )
    expected = processor.decode(made[0], skip_special_tokens=True).split("Assistant: ")[1]
    assert raincap.load(speed="accurate").caption(data.astronaut(), method="plain", prompt=question).text == expected


def test_the_engines_agree_and_int8_stays_near_float32(captioner):
    ours, theirs = captioner.caption(EXAMPLE), raincap.load(device="cpu", engine="torch").caption(EXAMPLE)
    assert (captioner.engine.name, ours.weather) == ("onnx", theirs.weather)
    assert ours.visibility == pytest.approx(theirs.visibility, abs=0.15)
    assert ours.tags == pytest.approx(theirs.tags, abs=0.15)
    assert all(thing in each.scene for thing in ("cup", "coffee", "wooden table") for each in (ours, theirs))
    pixels = to_square(Image.fromarray(data.astronaut()), 512)
    target = captioner.engine.encode("target", pixels)
    assert np.linalg.norm(captioner.engine.encode("clear", pixels) - target) < 0.1 * np.linalg.norm(target)


def test_neither_the_batch_nor_the_count_of_threads_changes_a_result(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    alone = raincap.load(device="cpu", speed="fastest").caption(EXAMPLE)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert raincap.load(device="cpu", speed="fastest").caption([data.chelsea(), EXAMPLE])[1] == alone
    assert "cup" in alone.scene and alone.weather == "rain"


def test_the_methods_come_in_the_papers_order_in_feature_distance(captioner):
    def features(photo, method):
        way = Method(captioner.engine, method)
        return way.encode([way.prepare(photo)])

    clean = Image.fromarray(data.chelsea())
    target, rainy = features(clean, "plain"), raincap.add_rain(clean)
    distances = [np.abs(features(rainy, method) - target).mean() for method in ("matched", "derained", "plain")]
    assert distances == sorted(distances)


@pytest.mark.parametrize("weather", ["paper", "storm", "downpour"])
def test_restoring_brings_a_photo_nearer_to_the_clean_one(weather):
    clean = data.astronaut()
    rainy = raincap.add_rain(clean, weather=weather)
    before, after = np.asarray(rainy), np.asarray(raincap.load_restorer().derain(rainy).image)
    assert peak_signal_noise_ratio(clean, after) > peak_signal_noise_ratio(clean, before) + 2
    assert structural_similarity(clean, after, channel_axis=2) > structural_similarity(clean, before, channel_axis=2)


def test_a_large_photo_is_restored_as_its_small_copy_is():
    derainer, small = raincap.load_restorer(), Image.open(EXAMPLE)
    large = derainer.derain(small.resize((3000, 2000), Image.Resampling.BICUBIC)).image
    assert large.size == (3000, 2000)
    assert peak_signal_noise_ratio(np.asarray(derainer.derain(small).image), np.asarray(large.resize(small.size))) > 25


def test_visibility_is_the_transmission_of_a_clear_or_thickly_veiled_photo(captioner):
    """A thin, even veil can pass for a clear day; the model card says so."""
    encoder = Method(captioner.engine, "matched")
    veiled = [Image.fromarray(np.uint8(t * data.astronaut() + (1 - t) * 180)) for t in (1, 0.1, 0.05)]
    assert [encoder.prepare(photo).visibility for photo in veiled] == pytest.approx([1, 0.1, 0.05], abs=0.07)


def test_the_packaged_weights_stay_small():
    sizes = {model.name: sum(file.stat().st_size for file in model.rglob("*.*")) for model in PACKAGED.iterdir()}
    assert sizes.keys() == {"default", "large"}
    assert 0 < sizes["default"] < 16e6 and 0 < sizes["large"] < 17e6


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "raincap", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert "torch" not in imported


def test_the_smoke_recipe_runs(scenes, tmp_path):
    assert run_in_process("reproduce", "smoke", "--data", scenes, "--output", tmp_path) == 0
    assert len(json.loads((tmp_path / "table.json").read_text())["rows"]) == 5
