"""Labels as people save them, and the facts that follow from them, counted by hand."""

import csv
import json

import numpy as np
import pytest
from scipy.stats import bootstrap

from raincap.datasets.captions import read_captions
from raincap.datasets.labels import Box, Labels, Question, read_labels
from raincap.errors import DataError
from raincap.model.result import Caption
from raincap.research.evaluation.columns import text_table
from raincap.research.evaluation.factuality import UNLABELLED_CLAIMS, all_facts
from raincap.research.evaluation.statistics import balanced_interval
from raincap.research.evaluation.tables import facts_table

YES, NO = Question(question="Is it wet?", answer=True), Question(question="Is there a dog, or two?", answer=False)
ASKED = [{"question": YES.question, "answer": "yes"}, {"question": NO.question, "answer": "no"}]
SCENES = ["A bus on a street.", "A driver's red bus."]
FLAGS = {"flood": True, "night": False, "person": False, "vehicle": True}
ROW = {"file_name": "a.jpg", "text": "A bus in rain.", "scene": SCENES, "weather": "rain", "strength": 2, **FLAGS}
ROW |= {"questions": ASKED, "labels": "model-labelled", "format_version": 1}
LABELS = Labels(scene=SCENES, weather="rain", strength=2, **FLAGS, questions=(YES, NO))


def said(text, weather=None, **tags):
    return Caption(text, "matched", weather=weather, tags=tags)


def shares(facts):
    return {name: (pytest.approx(fact.share.value), fact.count) for name, fact in facts.items()}


def test_each_fact_is_a_share_of_the_photos_that_can_show_it():
    photos = [
        (Labels(weather="rain", flood=True, night=False, person=True, vehicle=True), "A man in a rainy flood.", "rain"),
        (Labels(weather="rain", flood=True, night=True, person=False, vehicle=True), "A man in fog at night.", "fog"),
        (Labels(weather="snow", flood=False, night=False, person=False, vehicle=False), "A snowy night.", "none"),
        (Labels(weather="none", flood=False, night=False, person=True), "A woman by a flooded drain.", "none"),
        (Labels(weather="none", flood=False), "A misty hill.", "dust"),
        (Labels(weather="none"), "A train.", "snow"),
        (Labels(), "A man and a car in rain and a flood at night.", "rain"),
    ]
    vehicles = [0.9, 0.1, 0.49, 0.9, 0.9, 0.9, 0.9]  # Only the first three are labelled.
    results = [said(text, weather, vehicle=p) for (_, text, weather), p in zip(photos, vehicles, strict=True)]
    assert shares(all_facts([labels for labels, *_ in photos], results)) == {
        "Names the weather": (2 / 3, 3),
        "Names a flood": (1 / 2, 2),
        "Names a person or vehicle": (2 / 3, 3),
        "Invents weather": (1 / 3, 3),
        "Invents night": (1 / 3, 3),
        "Invents a flood": (1 / 3, 3),
        "Invents a person or vehicle": (1 / 2, 2),
        "The weather field is right": (2 / 6, 6),
        "It is rain, fog or dust in fair weather": (1 / 3, 3),
        "Tag vehicle: balanced accuracy": ((1 / 2 + 1 / 1) / 2, 3),
        "Tag vehicle: found": (1 / 2, 2),
        "Tag vehicle: claimed falsely": (0, 1),
    }


def test_answers_are_counted_apart_for_yes_and_for_no():
    labels = [Labels(questions=(YES, NO, YES)), Labels(), Labels(questions=(NO, YES))]
    assert shares(all_facts(labels, [said("A bus.")] * 3, [[0.5, 0.5, 0.2], [], [0.1, 0.9]])) == {
        "Right when the answer is yes": (1 / 3, 3),  # 0.5 is "I can't tell", which is right for neither.
        "Right when the answer is no": (1 / 2, 2),
    }


def test_a_set_with_no_weather_label_gets_the_share_that_is_called_bad_weather():
    results = [said("A bus.", weather) for weather in ("rain", "fog", "dust", "snow", "none", None)]
    assert shares(all_facts([Labels()] * 6, results)) == {UNLABELLED_CLAIMS: (3 / 5, 5)}
    assert UNLABELLED_CLAIMS not in all_facts([Labels(weather="none"), *[Labels()] * 5], results)
    assert all_facts([Labels()], [said("A bus in rain.")]) == {}


def test_the_table_gives_both_counts_where_systems_differ():
    full, part = (all_facts([Labels()] * 2, [said("A", "rain"), said("A", other)]) for other in ("rain", None))
    assert "1 to 2  100% [100%, 100%]  100% [100%, 100%]" in text_table(facts_table([("a", full), ("b", part)]))


@pytest.mark.parametrize("seed", range(3))
def test_balanced_accuracy_is_the_mean_of_sensitivity_and_specificity(seed):
    def equation(truth, guess, axis=-1):
        hits, rejections = (truth * guess).sum(axis), ((1 - truth) * (1 - guess)).sum(axis)
        return (hits / truth.sum(axis) + rejections / (1 - truth).sum(axis)) / 2

    rng = np.random.default_rng(seed)
    truth = (rng.random(300) < 0.2).astype(int)
    guess = (rng.random(300) < 0.1 + 0.5 * truth).astype(int)
    ours = balanced_interval(truth, guess)
    theirs = bootstrap((truth, guess), equation, paired=True, method="percentile", n_resamples=2000, rng=rng)
    assert ours.value == pytest.approx(equation(truth, guess))
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs.confidence_interval), abs=0.015)
    assert balanced_interval(truth, np.zeros(300)).value == 0.5
    assert balanced_interval(np.ones(300), guess) is None


@pytest.fixture
def labels_in(tmp_path):
    def read(kind, *rows):
        with (file := tmp_path / f"metadata.{kind}").open("w", encoding="utf-8-sig", newline="") as stream:
            if kind == "jsonl":
                stream.writelines(json.dumps(row) + "\r\n" for row in rows)
            else:
                writer = csv.DictWriter(stream, list(rows[0]), delimiter=";")
                writer.writeheader()
                writer.writerows(rows)
        return read_labels(read_captions(file))

    return read


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@pytest.mark.parametrize(
    "spelling",
    [
        {},
        {"weather": " Rain ", "flood": "TRUE", "night": "No ", "person": "n", "vehicle": "Yes"},
        {"flood": 1.0, "night": 0.0, "person": 0, "vehicle": "1", "strength": 2.0, "format_version": 1.0},
        {"scene": json.dumps(SCENES), "questions": json.dumps(ASKED)},
    ],
)
def test_labels_are_the_same_however_they_were_saved(labels_in, kind, spelling, caplog):
    gaps = {"file_name": "b.jpg", "text": "A hill.", "weather": None, "flood": "", "scene": "A hill."}
    gaps |= {"strength": float("nan")} if kind == "jsonl" else {}
    assert labels_in(kind, ROW | spelling, gaps) == [LABELS, Labels(scene=["A hill."])]
    assert not caplog.text


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("name", "value"),
    [("weather", "hail"), ("flood", "maybe"), ("strength", 7), ("scene", "city street"), ("questions", "[{'a")],
)
def test_an_unknown_value_is_named_and_costs_only_itself(labels_in, kind, name, value, caplog):
    found = labels_in(kind, ROW | {name: value}, ROW | {"file_name": "b.jpg"})
    assert found == [LABELS.model_copy(update={name: getattr(Labels(), name)}), LABELS]
    assert all(str(part) in caplog.text for part in (name, value, "a.jpg")) and "b.jpg" not in caplog.text


def test_labels_of_a_later_format_are_refused(labels_in):
    with pytest.raises(DataError, match=r"a\.jpg.*version 2"):
        labels_in("jsonl", ROW | {"format_version": 2})


def test_an_objects_name_is_read_in_any_case():
    assert Box(name=" Car", box=(0, 0, 1, 1)).name == "car"
