"""A name written on a Mac is the same name when written anywhere else."""

import json
import unicodedata
from pathlib import Path

import pytest
from fake_model import listing
from PIL import Image

from raincap.datasets.captions import read_captions
from raincap.datasets.pairs import open_pairs

pytestmark = pytest.mark.parametrize("forms", [("NFC", "NFD"), ("NFD", "NFC")], ids="-".join)


@pytest.fixture
def names(forms, run):
    """Two spellings of one stem. The photo in/<first>.png exists."""
    ours, theirs = (unicodedata.normalize(form, "café비") for form in forms)
    Image.new("RGB", (8, 8)).save(f"in/{ours}.png")
    return ours, theirs


def test_a_typed_name_and_a_sidecar(run, names):
    assert run(f"caption in/{names[1]}.png") == (0, "8 wide\n", "")
    Path(f"in/{names[1]}.txt").write_text("Mine.")
    assert "1 of 4 photos already have a caption" in run("caption in --format txt-sidecar")[2]


def test_two_files_that_only_look_alike_stay_apart(run, names):
    Image.new("RGB", (9, 8)).save(f"in/{names[1]}.png")
    assert run(f"caption in/{names[0]}.png --format txt-sidecar")[0] == 0
    assert run("caption in --format txt-sidecar")[0] == 0
    assert [Path(f"in/{name}.png.txt").read_text() for name in names] == ["8 wide\n", "9 wide\n"]


def test_caption_files_and_results(run, names):
    ours, theirs = names
    Path("in").rename(ours)
    Path("captions.csv").write_text(f"file_name,caption\n{theirs}/{theirs}.png,A red bus.\n", "utf-8")
    assert read_captions(Path("captions.csv"))[0].path.is_file()
    Path("results.jsonl").write_text(json.dumps({"path": f"rainy/{ours}.jpg", "caption": "A red bus."}))
    status, out, _ = run("score results.jsonl --references captions.csv")
    assert (status, "1.000" in out) == (0, True)


def test_twins(names):
    for folder, name in zip(("input", "target"), names, strict=True):
        Path(folder).mkdir()
        Image.new("RGB", (8, 8)).save(f"{folder}/{name}.png")
    assert len(open_pairs(Path()).pairs) == 1


@pytest.mark.parametrize("command", ["caption in --output out/rows.jsonl --resume", "synth in --output out"])
def test_a_run_goes_on_after_a_copy_respelt_the_names(run, names, command):
    assert run(command)[0] == 0
    before = listing("out")
    Path(f"in/{names[0]}.png").rename(f"in/{names[1]}.png")
    assert "4 of 4 photos are already done" in run(command)[2]
    assert listing("out") == before
