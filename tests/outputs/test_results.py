"""The caption formats, read back with the standard library's parsers."""

import csv
import io
import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
from writing import open_writer

from raincap.errors import ImageError
from raincap.facts import TAGS
from raincap.model.result import Caption


def said(text, visibility=0.12345, confidence=0.87654, blank=False):
    return Caption(text, "matched", visibility, confidence, blank)


def written(format, results):
    stream = io.StringIO()
    writer = open_writer(format, stream, [Path(name) for name in results])
    for name, result in results.items():
        writer.write(Path(name), result)
    writer.finish()
    return stream.getvalue()


LATER_COLUMNS = ["scene", "weather", "probability", *TAGS, "objects", "guess", "count"]
NO_FACTS = [*[""] * (2 + len(TAGS)), "[]", "", ""]
MIXED = {"a.jpg": said("A bus."), "bad.jpg": ImageError("bad.jpg: empty"), "雨.png": said('A "b", c.', None, None)}


def test_text(capsys):
    assert written("text", {"a.jpg": said("A bus.")}) == "A bus.\n"
    assert written("text", MIXED) == 'a.jpg\tA bus.\n雨.png\tA "b", c.\n'
    assert capsys.readouterr().err == "raincap: bad.jpg: empty\n"


def test_doubts_are_in_the_row_or_else_on_standard_error(capsys):
    results = {"grey.png": said("Nothing.", confidence=0.0, blank=True), "dim.png": said("A cat.", confidence=0.05)}
    rows = map(json.loads, written("jsonl", results).splitlines())
    assert [(row["confidence"], row["blank"]) for row in rows] == [(0, True), (0.05, False)]
    rows = csv.DictReader(io.StringIO(written("csv", results)))
    assert [(row["confidence"], row["blank"]) for row in rows] == [("0.0", "true"), ("0.05", "false")]
    assert capsys.readouterr().err == ""
    for format in ("text", "coco"):
        written(format, results)
        blank, unsure = capsys.readouterr().err.splitlines()
        assert "grey.png: blank frame" in blank
        assert "dim.png: low confidence (0.05)" in unsure
    assert written("text", {"dim.png": results["dim.png"]}) == "A cat.\n"


def test_objects_and_a_withheld_guess_are_in_each_row_and_need_no_warning(capsys):
    car = {"name": "car", "score": 0.97049, "box": [0.46001, 0.53, 0.71, 0.8]}
    results = {"a.jpg": replace(said("A car.", None, 0.1), objects=[car], guess="=A horse.")}
    cars = [{"name": "car", "score": 0.97, "box": [0.46, 0.53, 0.71, 0.8]}]
    for row in (json.loads(written("jsonl", results)), *json.loads(written("coco", results))):
        assert (row["objects"], row["guess"]) == (cars, "=A horse.")
    [row] = csv.DictReader(io.StringIO(written("csv", results)))
    assert (json.loads(row["objects"]), row["guess"], row["visibility"]) == (cars, "'=A horse.", "")
    assert (written("text", results), capsys.readouterr().err) == ("A car.\n", "")


def test_jsonl():
    seen = {"method": "matched", "blank": False, "weather": None, "tags": {}, "probability": None}
    seen |= {"objects": [], "guess": None, "count": None}
    assert [json.loads(line) for line in written("jsonl", MIXED).splitlines()] == [
        {"path": "a.jpg", "caption": "A bus.", "scene": "A bus.", "visibility": 0.123, "confidence": 0.877} | seen,
        {"path": "bad.jpg", "error": "bad.jpg: empty"},
        {"path": "雨.png", "caption": 'A "b", c.', "scene": 'A "b", c.', "visibility": None, "confidence": None} | seen,
    ]


def test_csv():
    assert list(csv.reader(io.StringIO(written("csv", MIXED)))) == [
        ["path", "caption", "method", "visibility", "error", "confidence", "blank", *LATER_COLUMNS],
        ["a.jpg", "A bus.", "matched", "0.123", "", "0.877", "false", "A bus.", *NO_FACTS],
        ["bad.jpg", "", "", "", "bad.jpg: empty", *[""] * (2 + len(LATER_COLUMNS))],
        ["雨.png", 'A "b", c.', "matched", "", "", "", "false", 'A "b", c.', *NO_FACTS],
    ]


def test_the_weather_the_tags_and_the_chance_of_yes_are_in_the_row():
    tags = dict.fromkeys(TAGS, 0.0) | {"rain": 0.94449, "flood": 0.8806}
    facts = {"scene": "A bus.", "weather": "rain", "tags": tags, "probability": 0.06951}
    results = {"a.jpg": replace(said("A bus in rain."), **facts)}
    rounded = facts | {"tags": tags | {"rain": 0.944, "flood": 0.881}, "probability": 0.07}
    row = json.loads(written("jsonl", results))
    assert {name: row[name] for name in facts} == rounded
    _, row = csv.reader(io.StringIO(written("csv", results)))
    assert row[7:18] == ["A bus.", "rain", "0.07", "0.944", "0.0", "0.0", "0.0", "0.881", "0.0", "0.0", "0.0"]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", " =1"])
def test_csv_cells_are_never_formulas(text):
    row = list(csv.reader(io.StringIO(written("csv", {text: said(text)}))))[1]
    assert row[:2] == [f"'{text}", f"'{text}"]


def test_coco(capsys):
    ids = {
        "val/COCO_val2014_000000391895.jpg": 391895,
        "000000000139.png": 139,
        "x/IMG_0042.jpg": "IMG_0042.jpg",
        "mon/a.jpg": "mon/a.jpg",
        "tue/a.jpg": "tue/a.jpg",
    }
    results = {"bad.jpg": MIXED["bad.jpg"]} | dict.fromkeys(ids, said("A bus."))
    assert json.loads(written("coco", results)) == [
        {"image_id": id, "caption": "A bus.", "file_name": Path(name).name, "objects": [], "guess": None}
        for name, id in ids.items()
    ]
    assert "bad.jpg: empty" in capsys.readouterr().err
    assert json.loads(written("coco", {"bad.jpg": MIXED["bad.jpg"]})) == []


@pytest.mark.parametrize("seed", range(20))
def test_odd_names_cannot_break_a_row(seed):
    rng = random.Random(seed)
    names = ["".join(rng.choices('a雨 ,"\\\t\n\r\x1b\x85\u2028\udce9=', k=6)) + f"{n}.jpg" for n in range(5)]
    results = {name: said(name) for name in names}
    text, jsonl, table, coco = (
        written(format, results).encode().decode() for format in ("text", "jsonl", "csv", "coco")
    )
    assert [line.count("\t") for line in text.splitlines()] == [1] * 5
    assert [json.loads(line)["path"] for line in jsonl.splitlines()] == names
    assert [len(row) for row in csv.reader(table.splitlines())] == [7 + len(LATER_COLUMNS)] * 6
    assert [row["file_name"] for row in json.loads(coco)] == names


def test_each_row_is_on_disk_before_the_next_is_made(tmp_path):
    with (tmp_path / "out").open("w") as stream:
        open_writer("text", stream, [Path("a"), Path("b")]).write(Path("a"), said("A bus."))
        assert (tmp_path / "out").read_text() == "a\tA bus.\n"
