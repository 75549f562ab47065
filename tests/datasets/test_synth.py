"""`raincap synth`: rainy copies, the heavy-rain data set, and resuming."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import raincap
from raincap.cli import main
from raincap.datasets import rainy_set
from raincap.datasets.captions import read_captions
from raincap.weather.camera_effects import Camera

# A photo of a train must not be taken for a split.
SPLITS = {"a": "train", "b": "restval", "test_1": "train", "a train é": "val", "e": "test"}

KILLED_AT_THE_THIRD_PHOTO = """
import os, pathlib
from raincap.cli import main
replace, rainy = pathlib.Path.replace, []
def dying(partial, path):
    rainy.extend([path] * (path.parent.name == "rainy"))
    if len(rainy) == 3:
        os._exit(9)
    return replace(partial, path)
pathlib.Path.replace = dying
main()
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run the command beside five photos in in/ and their captions in set.json. Gives status and stderr."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    images = []
    for number, (stem, split) in enumerate(SPLITS.items()):
        pixels = np.random.default_rng(number).integers(0, 256, (24, 30 + number, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"in/{stem}.bmp")
        sentences = [{"raw": f"Photo {stem}."}, {"raw": "Noise."}]
        images.append({"filename": f"{stem}.bmp", "cocoid": number, "split": split, "sentences": sentences})
    Path("set.json").write_text(json.dumps({"images": images}))

    def run(command):
        monkeypatch.setattr(sys, "argv", ["raincap", "synth", *command.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().err

    return run


@pytest.fixture
def made(monkeypatch):
    """The stems of the photos that get rained on."""
    stems, make = [], rainy_set.make_photo
    monkeypatch.setattr(rainy_set, "make_photo", lambda path, *rest: stems.append(path.stem) or make(path, *rest))
    return stems


def tree(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def unit(path):
    levels = np.atleast_3d(cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED))[..., ::-1]
    return levels / np.iinfo(levels.dtype).max


def test_plain_photos_get_rainy_copies_and_nothing_else(run):
    assert run("in --output out --weather storm --seed 3") == (0, "")
    assert {path.name for path in Path("out").glob("[!.]*")} == {f"{stem}.png" for stem in SPLITS}
    for stem in SPLITS:
        expected = raincap.add_rain(f"in/{stem}.bmp", weather="storm", seed=3)
        np.testing.assert_array_equal(Image.open(f"out/{stem}.png"), expected)


@pytest.mark.parametrize("size", [(1, 1), (40_000, 2), (1, 700)])
def test_any_size(run, size):
    Image.new("L", size, 90).save("odd.png")
    assert run("odd.png --output out --layers --weather lens-drops")[0] == 0
    assert [Image.open(path).size for path in Path("out").rglob("odd.png")] == [size] * 6


@pytest.mark.parametrize("weather", ["paper", "snow", "night"])
def test_eq_4_holds_in_the_files(run, monkeypatch, weather):
    # Tinted light and streaks before the veil, without the camera effects that follow Eq. 4.
    monkeypatch.setattr("raincap.weather.presets.Camera", lambda **_: Camera())
    assert run(f"in --layers --output out --weather {weather}")[0] == 0
    manifest = json.loads(Path("out/manifest.json").read_text())
    assert (manifest["format_version"], manifest["weather"], len(manifest["photos"])) == (1, weather, 5)
    for entry in manifest["photos"]:
        i, j, a, t, s, depth = (
            unit(f"out/train/{part}/{entry['name']}.png")
            for part in ("rainy", "clean", "light", "transmission", "streaks", "depth")
        )
        scale, parameters = entry["made"]["streak_scale"], entry["made"]["parameters"]
        np.testing.assert_array_equal(j, unit(f"in/{entry['source_id']}"))
        np.testing.assert_allclose(t * (j + s * scale) + (1 - t) * a, i, atol=0.6 / 255)
        np.testing.assert_allclose(t, np.exp(-parameters["beta"] * depth), atol=5e-5)
        np.testing.assert_allclose(a.mean((0, 1)) / a.mean(), parameters["light"] / np.mean(parameters["light"]), 0.01)
    assert any(entry["made"]["streak_scale"] > 1 for entry in manifest["photos"]) == (weather != "paper")


def test_the_set_keeps_its_captions_and_splits(run):
    assert run("set.json --output out")[0] == 0
    found = {item.path.stem: item for item in read_captions(Path("out"))}
    assert found.keys() == SPLITS.keys()
    for number, (stem, split) in enumerate(SPLITS.items()):
        item = found[stem]
        assert (item.split, item.extra["source_id"]) == (split.replace("restval", "train"), str(number))
        assert item.captions == (f"Photo {stem}.", "Noise.")
        np.testing.assert_array_equal(Image.open(item.path), raincap.add_rain(f"in/{stem}.bmp"))


def test_hugging_face_datasets_opens_it(run, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert run("set.json --output out")[0] == run("in --layers --output bare")[0] == 0
    loaded = datasets.load_dataset("imagefolder", data_dir="out", cache_dir="cache")
    assert loaded.num_rows == {"train": 3, "validation": 1, "test": 1}
    row = loaded["test"][0]
    assert row["captions"] == ["Photo e.", "Noise."]
    np.testing.assert_array_equal(row["image"], raincap.add_rain("in/e.bmp"))
    np.testing.assert_array_equal(row["clean"], Image.open("in/e.bmp"))
    np.testing.assert_array_equal(np.asarray(row["transmission"]) / 65535, unit("out/test/transmission/e.png")[..., 0])
    assert row["light"].size == row["streaks"].size == row["depth"].size == (34, 24)
    assert datasets.load_dataset("imagefolder", data_dir="bare", cache_dir="cache").num_rows == {"train": 5}


def test_splits_can_be_added_one_by_one(run):
    assert run("in --captions set.json --split val --output out")[0] == 0
    assert [item.split for item in read_captions(Path("out"))] == ["val"]
    assert run("in --captions set.json --split test --output out")[0] == 0
    assert sorted(item.split for item in read_captions(Path("out"))) == ["test", "val"]


def test_a_photo_that_changes_split_leaves_the_old_one(run):
    run("set.json --output out")
    Path("set.json").write_text(Path("set.json").read_text().replace('"split": "test"', '"split": "val"'))
    assert run("set.json --output out")[0] == 0
    assert not tree("out/test")
    assert [item.split for item in read_captions(Path("out")) if item.path.stem == "e"] == ["val"]


def test_the_worker_count_changes_no_byte(run):
    for workers in (1, 4):
        assert run(f"set.json --output {workers} --weather mixed --workers {workers}")[0] == 0
    assert tree("1") == tree("4")


@pytest.mark.parametrize("options", ["", "--overwrite"])
def test_a_killed_run_ends_as_an_unbroken_one(run, made, options):
    run("set.json --output whole")
    if options:
        run("set.json --output out --seed 5")
    command = f"set.json --output out --workers 1 {options}"
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_THE_THIRD_PHOTO, "synth", *command.split()])
    assert killed.returncode == 9 and not Path("out/manifest.json").exists()
    with Path("out/.raincap-synth.jsonl").open("a") as journal:
        journal.write('["train/rai')
    made.clear()
    assert run(command)[0] == 0
    assert made[-3:] == ["test_1", "a train é", "e"] and "a" not in made
    assert tree("out") == tree("whole")


def test_only_what_is_missing_is_made_again(run, made):
    run("in --output out")
    before = tree("out")
    Path("out/b.png").unlink()
    made.clear()
    assert run("in --output out") == (0, "raincap: 4 of 5 photos are already done\n")
    assert made == ["b"] and tree("out") == before


@pytest.mark.parametrize("change", ["--seed 1", "--weather fog", "--layers"])
def test_other_settings_are_refused(run, change):
    run("in --output out")
    before = tree("out")
    status, message = run(f"in --output out {change}")
    assert status == 2 and change.split()[0][2:] in message and "--overwrite" in message
    assert tree("out") == before


def test_overwrite_replaces_the_whole_set_and_nothing_else(run):
    run("set.json --output out")
    Path("out/notes.md").write_text("mine")
    assert run("set.json --split train --seed 1 --output out --overwrite")[0] == 0
    run("set.json --split train --seed 1 --output fresh")
    assert tree("out") == tree("fresh") | {"notes.md": b"mine"}


def test_files_made_from_something_else_are_not_replaced_silently(run):
    run("in/a.bmp --output out")
    Path("out/b.png").write_text("mine")
    shutil.copy("in/e.bmp", "a.bmp")
    before = tree("out")
    for path in ("in/b.bmp", "a.bmp"):
        status, message = run(f"{path} --output out")
        assert status == 2 and "already exists" in message and tree("out") == before
    assert run("a.bmp --output out --overwrite")[0] == 0
    np.testing.assert_array_equal(Image.open("out/a.png"), raincap.add_rain("in/e.bmp"))


def test_an_input_is_never_replaced(run):
    run("in --layers --output out")
    before = tree("out")
    for command in (
        "out/train/clean --layers --output out --seed 1",
        "out/train/clean/a.png --output out/train/clean",
        "in --depth out/train/depth --output out/train/depth",
        "in --output in",
    ):
        status, message = run(f"{command} --overwrite")
        assert status == 2 and "input" in message
    assert tree("out") == before


def test_a_bad_photo_costs_only_itself(run):
    run("set.json --output whole")
    shutil.copytree("in", "kept")
    Path("in/a.bmp").write_bytes(b"")
    Path("in/e.bmp").unlink()
    status, message = run("in --captions set.json --output out")
    assert status == 1 and all(part in message for part in ("a.bmp", "e.bmp", "2 of 5 photos failed"))
    assert {item.path.stem for item in read_captions(Path("out"))} == {"b", "test_1", "a train é"}
    assert run("kept --captions set.json --output out")[0] == 0
    assert tree("out") == tree("whole")


def test_depth_maps_are_used(run):
    Path("maps").mkdir()
    np.save("maps/a.npy", [[2.0, 8.0]])
    for options, ends in [("--output far", [0.25, 1]), ("--bright-is-near --output near", [1, 0.1])]:
        status, message = run(f"in/a.bmp in/b.bmp --layers --depth maps {options}")
        assert status == 1 and "b.bmp: no depth map" in message
        np.testing.assert_allclose(unit(f"{options.split()[-1]}/train/depth/a.png")[0, [0, -1], 0], ends, atol=1e-4)


@pytest.mark.parametrize(
    "options", ["--weather hail", "--seed -1", "--workers 0", "--split val", "--depth maps", "--bright-is-near"]
)
def test_wrong_usage_writes_nothing(run, options):
    assert run(f"in --output out {options}")[0] == 2
    assert not Path("out").exists()


def test_a_second_run_on_a_folder_is_refused_until_the_first_is_killed(run):
    assert run("in --output whole")[0] == 0
    waiting = KILLED_AT_THE_THIRD_PHOTO.replace("os._exit(9)", "print(flush=True), input()")
    command = [sys.executable, "-c", waiting, "synth", "in", "--output", "rainy", "--workers", "1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        try:
            assert first.stdout.readline().isspace()
            Path("link").symlink_to("rainy")
            for options in ("rainy", "rainy --seed 1 --overwrite", "link"):
                status, message = run(f"in --output {options}")
                assert (status, "another run is writing" in message) == (2, True)
            assert len(list(Path("rainy").glob(".*.partial"))) == 1  # The first run's file in progress is left alone.
        finally:
            first.kill()
    assert run("in --output rainy")[0] == 0
    assert tree("rainy") == tree("whole")
