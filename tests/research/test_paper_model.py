"""models/paper, and the benchmark that freezes its test."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from conftest import draw_scene, run_in_process
from PIL import Image
from skimage import data

import raincap
from raincap.engines.methods import Method
from raincap.model.folder import ModelFolder
from raincap.research.evaluation.comparison import is_the_papers

ROOT = Path(__file__).parents[2]
MODEL = ROOT / "models" / "paper"


def frozen(*arguments):
    return subprocess.run([sys.executable, ROOT / "benchmarks/frozen.py", *arguments], capture_output=True, check=False)


def test_it_is_the_papers_and_matching_brings_rainy_features_nearer_to_the_clear_ones():
    assert is_the_papers(ModelFolder.open(MODEL).manifest)
    assert sum(file.stat().st_size for file in MODEL.iterdir()) < 40e6
    engine, photo = raincap.load(MODEL, device="cpu").engine, Image.fromarray(data.astronaut()).resize((224, 224))
    clear, rainy = Method(engine, "plain").features(photo), raincap.add_rain(photo)
    plain, source, matched = (
        np.abs(Method(engine, name).features(rainy) - clear).mean() for name in ("plain", "source", "matched")
    )
    assert max(source, matched) < min(plain, np.abs(clear).mean())


def test_it_draws_where_each_word_looked(tmp_path, capsys):
    assert run_in_process("caption", ROOT / "examples/rain.png", "--model", MODEL, "--attention", tmp_path) == 0
    assert len(capsys.readouterr().out.split()) > 3
    assert [Image.open(file).format for file in tmp_path.iterdir()] == ["PNG"]


def test_a_frozen_benchmark_gives_a_copy_of_a_photo_the_rain_that_the_test_had(tmp_path):
    photo, table = draw_scene(0)[0], tmp_path / "table.json"
    photo.save(tmp_path / "a.png")
    rows = [{"method": "plain", "rain": False, "captions": ["A ball."]}]
    settings = {"weather": "paper", "seed": 3, "depth": "prior"}
    table.write_text(json.dumps({"settings": settings, "photos": ["a.png"], "rows": rows}))
    assert frozen("freeze", table, tmp_path, tmp_path / "set").returncode == 0
    assert json.loads((tmp_path / "set/clear.jsonl").read_text()) == {"image_id": "a.png", "caption": "A ball."}

    copy = np.array(photo)
    copy[0, 0] ^= 1
    Image.fromarray(copy).save(tmp_path / "a.png")
    assert frozen("rain", tmp_path / "set", tmp_path, tmp_path / "rainy").returncode == 0
    made = np.asarray(Image.open(tmp_path / "rainy/a.png"), int)
    assert np.abs(made - np.asarray(raincap.add_rain(photo, seed=3))).mean() < 0.5
    assert b"is not empty" in frozen("rain", tmp_path / "set", tmp_path, tmp_path / "rainy").stderr
