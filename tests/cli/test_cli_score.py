"""`raincap score`, on results as `raincap caption` writes them."""

import json
import re
import sys
from pathlib import Path

import pytest
from writing import open_writer

from raincap.cli import main
from raincap.errors import ImageError
from raincap.model.result import Caption

NAMES = [f"{folder}/{n}.jpg" for folder in ("rain", "fog") for n in range(6)]
CAPTIONS = {name: f"A w{n} x{n} y{n}, z{n}." for n, name in enumerate(NAMES)}


@pytest.fixture
def score(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = [json.dumps({"file_name": name, "text": text}) for name, text in CAPTIONS.items()]
    Path("metadata.jsonl").write_text("\n".join(rows))

    def run(*options, references="metadata.jsonl", format="json"):
        arguments = ["score", "results", "--references", references, "--format", format, "--meteor", "none"]
        monkeypatch.setattr(sys, "argv", ["raincap", *arguments, *options])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return stop.value.code, json.loads(out) if out and format == "json" else out, err

    return run


def write_results(captions, format="jsonl", file="results"):
    with Path(file).open("w", encoding="utf-8") as stream:
        writer = open_writer(format, stream, [Path(name) for name in captions])
        for name, text in captions.items():
            caption = Caption(text, "matched")
            writer.write(Path(name), ImageError("cut off") if text is None else caption)
        writer.finish()


@pytest.mark.parametrize("format", ["jsonl", "csv", "coco"])
@pytest.mark.parametrize("path", ["{}.jpg", "/moved/{}.jpg", "rainy\\{}.png"])
def test_every_format_is_matched_by_path(score, format, path):
    write_results({path.format(name[:-4]): CAPTIONS[name] for name in reversed(NAMES)}, format)
    code, found, err = score()
    assert (code, err, found["images"]) == (0, "", 12)
    assert (found["Bleu_4"], found["ROUGE_L"], found["CIDEr"]) == pytest.approx((1, 1, 10))
    assert found["METEOR"] is None


@pytest.mark.parametrize("id_field", ["cocoid", "imgid"])
def test_coco_results_are_matched_by_id_within_a_split(score, id_field):
    images = [
        {"filename": f"{9 - n}.jpg", id_field: n, "split": split, "sentences": [{"raw": f"word{n}"}]}
        for n, split in enumerate(["train", "test", "test"])
    ]
    Path("set.json").write_text(json.dumps({"images": images}))
    Path("results").write_text('[{"image_id": 2, "caption": "word2"}, {"image_id": "1", "caption": "word1"}]')
    code, found, _ = score("--split", "test", references="set.json")
    assert (code, found["ROUGE_L"], found["CIDEr"]) == (0, 1, None)
    code, text, err = score(references="set.json", format="text")
    assert code == 1 and "--split" in err
    assert "n/a" in text and "meaningless" in text


@pytest.mark.parametrize("format", ["jsonl", "csv"])
def test_problems_are_named_and_the_rest_is_scored(score, format):
    captions = CAPTIONS | {"rain/0.jpg": None, "rain/1.jpg": " .", "snow/9.jpg": "A hill."}
    del captions["fog/2.jpg"]
    write_results(captions, format)
    code, found, err = score()
    expected = {
        "missing": "fog/2.jpg",
        "unknown": "snow/9.jpg",
        "failed": "rain/0.jpg",
        "empty": "rain/1.jpg",
    }
    assert (code, found["images"], found["ROUGE_L"]) == (1, 10, pytest.approx(0.9))
    assert found["problems"] == {kind: [name] for kind, name in expected.items()}
    assert all(name in err for name in expected.values())


@pytest.mark.parametrize("format", ["jsonl", "coco"])
def test_a_namesake_in_another_folder_is_not_taken_for_the_photo(score, format):
    write_results({"snow/0.jpg": "A hill."} | CAPTIONS, format)
    code, found, _ = score()
    assert (code, found["ROUGE_L"], found["problems"]) == (1, 1, {"unknown": ["snow/0.jpg"]})


def test_against_compares_on_the_images_both_have(score):
    write_results(CAPTIONS)
    write_results(dict.fromkeys(NAMES[1:], "A dog."), file="other")
    code, found, _ = score("--against", "other")
    assert (code, found["images"], found["against"]["CIDEr"]) == (1, 11, 0)
    assert found["p_values"]["CIDEr"] == pytest.approx(2 / 2**11, abs=0.001)  # It wins on all 11.
    text = score("--against", "other", format="text")[1]
    assert "10.0000 [10.0000, 10.0000]  0.0000 [0.0000, 0.0000]" in text
    assert text.splitlines()[-1] == found["signature"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read results"),
        ("[]", "holds no results"),
        ("path,caption\nrain/0.jpg,A\nx/rain/0.jpg,B\nrain/0.jpg,C", "repeated results for: rain/0.jpg"),
        ("path,caption\n0.jpg,A", "could be fog/0.jpg or rain/0.jpg"),
        ("path,caption\nother.jpg,A", "No image has both"),
        ('{"caption": "A"}', "line 1 has no 'path'"),
        ('{"path": "rain/0.jpg", "caption": ["A", "B"]}', "exactly one 'caption'"),
        ('{"images": [], "annotations": []}', "file of references"),
    ],
)
def test_unusable_results_get_a_message(score, content, message):
    if content is not None:
        Path("results").write_text(content)
    code, out, err = score()
    assert (code, out) == (1, "")
    assert message in err


def test_wrong_usage_exits_2(score):
    assert score(format="xml")[0] == 2


def test_a_rainy_copy_beside_the_photos_does_not_stop_it(score):
    for copy in (Path(top, name) for top in ("photos", "rainy") for name in NAMES):
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.touch()
    write_results({f"rainy/{name}": text for name, text in CAPTIONS.items()})
    code, found, err = score()
    assert (code, err, found["images"], found["CIDEr"]) == (0, "", 12, pytest.approx(10))


def test_each_against_is_compared_with_the_results(score):
    write_results(CAPTIONS)
    write_results(dict.fromkeys(NAMES, "A dog."), file="worse")
    write_results(CAPTIONS, "csv", file="same")
    options = ("--against", "worse", "--against", "same")
    code, found, _ = score(*options)
    figures = [(each["file"], each["CIDEr"], each["p_values"]["CIDEr"]) for each in found["comparisons"]]
    assert (code, figures) == (0, [("worse", 0, pytest.approx(2 / 2**12, abs=0.001)), ("same", pytest.approx(10), 1)])
    assert (found["against"]["CIDEr"], found["p_values"]["CIDEr"]) == figures[1][1:]
    header = score(*options, format="text")[1].splitlines()[0]
    assert header.replace("[95% interval]", "").split() == ["results", "worse", "p", "same", "p"]


def test_markdown_and_latex_have_a_row_for_each_file_and_names_stay_text(score):
    write_results(CAPTIONS)
    write_results(CAPTIONS, file=(name := "[_a]&b%--1|~.jsonl"))
    cells = [*["100.0"] * 5, "10.000 [10.000, 10.000]", "1.0000"]
    lines = score("--against", name, format="markdown")[1].splitlines()
    assert lines[0] == "| Results | BLEU-1 | BLEU-2 | BLEU-3 | BLEU-4 | ROUGE-L | CIDEr | p (CIDEr) |"
    assert lines[3] == rf"| [\_a]\&b%--1\|\~.jsonl | {' | '.join(cells)} |"
    lines = score("--against", name, format="latex")[1].splitlines()
    assert lines[:2] == [r"\begin{tabular}{lrrrrrrr}", r"\toprule"]
    assert lines[5] == rf"{{}}[\_a]\&b\%-{{}}-1\textbar{{}}\textasciitilde{{}}.jsonl & {' & '.join(cells)} \\"
    assert lines[6:9] == [r"\bottomrule", r"\end{tabular}", ""] and all(line[0] == "%" for line in lines[9:])


@pytest.mark.parametrize("format", ["jsonl", "csv"])
def test_labelled_references_give_the_facts(score, format):
    rows = [{"file_name": name, "text": "A.", "weather": name[:-6], "night": name[-5] == "0"} for name in NAMES]
    Path("labelled.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with Path("results").open("w", encoding="utf-8") as stream:
        writer = open_writer(format, stream, [Path(name) for name in NAMES])
        for n, name in enumerate(NAMES):  # It says fog of the last 9, and night of the first 2.
            tags = {"night": 0.8 if n < 2 else 0.1}
            writer.write(Path(name), Caption("A rainy day.", "matched", weather="rain" if n < 3 else "fog", tags=tags))
    code, found, err = score(references="labelled.jsonl")
    assert (code, err) == (0, "")
    assert {name: (fact["share"]["value"], fact["count"]) for name, fact in found["facts"].items()} == {
        "Names the weather": (6 / 12, 12),
        "Invents night": (0, 10),
        "The weather field is right": (9 / 12, 12),
        "Tag night: balanced accuracy": (pytest.approx((1 / 2 + 9 / 10) / 2), 12),
        "Tag night: found": (1 / 2, 2),
        "Tag night: claimed falsely": (1 / 10, 10),
    }
    assert "| The weather field is right | 12 | 75% [" in score(references="labelled.jsonl", format="markdown")[1]


def test_fields_that_mean_something_else_cost_no_caption(score, caplog):
    rows = [{"path": name, "caption": text, "tags": ["bus"], "confidence": 87} for name, text in CAPTIONS.items()]
    Path("results").write_text(json.dumps(rows))
    code, found, _ = score()
    assert (code, found["ROUGE_L"], found["facts"]) == (0, 1, {})
    assert "'tags'" in caplog.text and "(87)" in caplog.text


def test_the_command_and_the_changelog_give_one_version(run):
    newest = re.search(r"^## (\S+)", (Path(__file__).parents[2] / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert run("--version") == (0, f"raincap {newest}\n", "")
