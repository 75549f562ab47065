"""Training pairs read from a synthesised set or from two folders."""

import json
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from PIL import Image

from raincap.datasets.captions import CaptionedImage
from raincap.datasets.pairs import open_pairs
from raincap.datasets.rainy_format import Settings
from raincap.datasets.rainy_set import SynthJob
from raincap.errors import DataError
from raincap.weather.depth_sources import open_depth
from raincap.weather.presets import PRESETS
from raincap.weather.streaks import Particles
from raincap.weather.synthesis import Weather

rng = np.random.default_rng


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path)
    return path


def ramps(height, width):
    """Red grows to the right and green downwards, so a crop shows where it was taken."""
    y, x = np.mgrid[0 : 200 : height * 1j, 0 : 200 : width * 1j]
    return np.dstack([x, y, np.full_like(x, 50)]).round()


def job(folder, splits, weather="paper"):
    items = [
        CaptionedImage(str(n), save(folder / f"in/{n}.png", ramps(60, 80 + n)), ("A ramp.",), split)
        for n, split in enumerate(splits)
    ]
    return SynthJob(items, folder / "set", Settings(weather=weather, layers=True)).run(open_depth("prior"))


def synthesise(folder, splits, weather="paper"):
    assert not any(job(folder, splits, weather))
    return folder / "set"


@pytest.mark.parametrize("size", [16, 48, 128])
def test_examples_from_a_set_obey_eq_4(tmp_path, monkeypatch, size):
    weather = Weather(4, (0.5, 0.6, 0.8), near_streaks=(Particles(cover=0.3),))
    monkeypatch.setitem(PRESETS, "near", lambda _: weather)
    pairs = open_pairs(synthesise(tmp_path, [None], "near"))
    for seed in range(5):
        example = pairs.example(0, size, rng(seed))
        shapes = {name: (size, size, 3) for name in ("rainy", "clean", "light", "streaks")}
        assert {name: part.shape for name, part in example.items()} == shapes | {"transmission": (size, size, 1)}
        assert all(part.dtype == np.float32 and part.flags.c_contiguous for part in example.values())
        t, s = example["transmission"], example["streaks"]
        expected = t * (example["clean"] + s) + (1 - t) * example["light"]
        np.testing.assert_allclose(example["rainy"], expected, atol=1 / 255)
        np.testing.assert_allclose(example["light"][0, 0], weather.light, atol=1e-4)
        assert s.max() > 1


def test_only_the_training_split_is_used(tmp_path):
    pairs = open_pairs(synthesise(tmp_path, ["test", "train", None, "val", "train"]))
    assert pairs.photos == [tmp_path / f"set/train/clean/{n}.png" for n in (1, 4)]
    with pytest.raises(DataError, match=r"no split 'train'\. It has: val"):
        open_pairs(synthesise(tmp_path / "other", ["val"]))


def test_pairs_can_be_sent_to_a_worker(tmp_path):
    pairs = open_pairs(synthesise(tmp_path, [None]))
    sent = ForkingPickler.loads(ForkingPickler.dumps(pairs))
    np.testing.assert_equal(sent.example(0, 8, rng(1)), pairs.example(0, 8, rng(1)))


def test_damage_to_a_set_is_listed_on_opening(tmp_path):
    folder = synthesise(tmp_path, [None] * 3)
    (folder / "train/light/0.png").unlink()
    cut = folder / "train/streaks/1.png"
    cut.write_bytes(cut.read_bytes()[:-40])
    save(folder / "train/clean/2.png", ramps(5, 7))
    with pytest.raises(DataError, match=r"light.0\.png: No such.*\n.*streaks.1\.png: damaged.*\n.*2\.png is 7×5"):
        open_pairs(folder)


def test_a_set_that_is_unfinished_newer_or_garbled_is_refused(tmp_path):
    running = job(tmp_path, [None] * 2)
    next(running)
    running.close()
    with pytest.raises(DataError, match="unfinished"):
        open_pairs(tmp_path / "set")
    manifest = synthesise(tmp_path, [None] * 2) / "manifest.json"
    document = json.loads(manifest.read_text())
    for change, cause in [({"format_version": 2}, "format version 2"), ({"photos": [{}]}, "damaged")]:
        manifest.write_text(json.dumps(document | change))
        with pytest.raises(DataError, match=cause):
            open_pairs(tmp_path / "set")


@pytest.mark.parametrize(
    ("rainy", "clean"), [("input", "target"), ("Rainy", "Clean"), ("rain", "norain"), ("train/input", "train/target")]
)
def test_twins_are_matched_by_stem_and_cropped_alike(tmp_path, rainy, clean):
    for offset, (stem, size) in enumerate([("a.1", (40, 60)), ("b", (1, 1)), ("more/b", (2, 900))], 1):
        save(tmp_path / rainy / f"{stem}.BMP", ramps(*size) + 10 * offset)
        save(tmp_path / clean / f"{stem}.png", ramps(*size))
    (tmp_path / rainy / "notes.txt").write_text("not a photo")
    pairs = open_pairs(tmp_path)
    assert pairs.photos == [tmp_path / clean / name for name in ("a.1.png", "b.png", "more/b.png")]
    for index in range(3):
        for seed in range(5):
            example = pairs.example(index, 16, rng(seed))
            assert example.keys() == {"rainy", "clean"} and example["clean"].shape == (16, 16, 3)
            np.testing.assert_allclose(example["rainy"] - example["clean"], 10 * (index + 1) / 255, atol=1e-5)
    crops = [pairs.example(0, 16, rng(seed))["clean"] for seed in range(20)]
    assert {bool(crop[0, 0, 0] < crop[0, -1, 0]) for crop in crops} == {True, False}
    assert all(crop[0, 0, 1] < crop[-1, 0, 1] for crop in crops)
    assert len({crop[0, 0, 1] for crop in crops}) > 5


def test_every_unfit_pair_is_listed_on_opening(tmp_path):
    inputs = ["fine.png", "lone.png", "cut.jpg", "wide.png", "twice.png", "twice.jpg"]
    for name in inputs:
        save(tmp_path / "input" / name, ramps(64, 64))
    for stem in ("fine", "orphan", "cut", "wide", "twice"):
        save(tmp_path / f"target/{stem}.png", ramps(64, 65 if stem == "wide" else 64))
    cut = tmp_path / "input/cut.jpg"
    cut.write_bytes(cut.read_bytes()[:-100])
    with pytest.raises(DataError) as error:
        open_pairs(tmp_path)
    for part in ("lone.png: no twin", "orphan.png: no twin", "cut.jpg: damaged", "wide.png is 65×64", "twice.jpg"):
        assert part in str(error.value)
    assert "fine.png" not in str(error.value)


def test_other_folders_are_refused(tmp_path):
    with pytest.raises(DataError, match="not a folder"):
        open_pairs(tmp_path / "absent")
    (tmp_path / "input").mkdir()
    with pytest.raises(DataError, match="input/ and target/"):
        open_pairs(tmp_path)
    (tmp_path / "target").mkdir()
    with pytest.raises(DataError, match="holds no images"):
        open_pairs(tmp_path)
