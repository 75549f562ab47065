"""Whether captions, tags and answers are true to a set's labels, whatever their wording."""

from collections.abc import Iterator, Sequence
from enum import StrEnum

import numpy as np

from raincap.datasets.labels import Box, Labels
from raincap.facts import FAIR, OBJECTS, THINGS, THRESHOLD, WEATHERS, Object, named_in
from raincap.model.detector import matches
from raincap.model.result import Caption
from raincap.research.evaluation.results import Fact
from raincap.research.evaluation.statistics import balanced_interval, mean_interval

_IN_THE_AIR = {"rain", "fog", "dust"}  # Not snow, which lies in many ordinary photos.
_TAGS_SCORED = (*THINGS, "flood", "night")
_THINGS = ("person", "vehicle")
_LEAST_HEIGHT = 0.05  # of the photo's, for a box to count
UNLABELLED_CLAIMS = "The weather field is rain, fog or dust"


class Check(StrEnum):
    """Each is a share of the photos, or questions, that can show it."""

    NAMES_WEATHER = "Names the weather"
    NAMES_FLOOD = "Names a flood"
    NAMES_THING = "Names a person or vehicle"
    INVENTS_WEATHER = "Invents weather"
    INVENTS_NIGHT = "Invents night"
    INVENTS_FLOOD = "Invents a flood"
    INVENTS_THING = "Invents a person or vehicle"
    WEATHER_RIGHT = "The weather field is right"
    CLAIMS = "It is rain, fog or dust in fair weather"
    INVENTS_ANIMAL = "Invents an animal"
    WITHHELD = "The decoder's sentence is withheld"
    BOXES = "Objects: F1 of the boxes"
    VISIBILITY = "The visibility is within a quarter"
    RIGHT_WHEN_YES = "Right when the answer is yes"
    RIGHT_WHEN_NO = "Right when the answer is no"


def all_facts(
    labels: Sequence[Labels], results: Sequence[Caption], answers: Sequence[Sequence[float]] = ()
) -> dict[str, Fact]:
    """Each fact that the labels allow. `answers` has the probability of "yes" for each of a photo's questions."""
    outcomes: dict[str, list[bool]] = {name: [] for name in Check}
    for truth, result in zip(labels, results, strict=True):
        for name, outcome in _outcomes(truth, result):
            outcomes[name].append(outcome)
    for truth, chances in zip(labels, answers, strict=False):
        for asked, chance in zip(truth.questions, chances, strict=False):
            outcomes[Check.RIGHT_WHEN_YES if asked.answer else Check.RIGHT_WHEN_NO].append(
                chance != THRESHOLD and (chance > THRESHOLD) == asked.answer  # "I can't tell" is not right.
            )
    facts = {str(name): Fact(share=mean_interval(found), count=len(found)) for name, found in outcomes.items() if found}
    for tag in _TAGS_SCORED:
        pairs = [(truth.holds(tag), result.tags.get(tag)) for truth, result in zip(labels, results, strict=True)]
        known = [(holds, chance >= THRESHOLD) for holds, chance in pairs if holds is not None and chance is not None]
        if share := balanced_interval([holds for holds, _ in known], [said for _, said in known]):
            facts[f"Tag {tag}: balanced accuracy"] = Fact(share=share, count=len(known))
            for name, truth_of_tag in {"found": True, "claimed falsely": False}.items():
                said = [each for holds, each in known if holds == truth_of_tag]
                facts[f"Tag {tag}: {name}"] = Fact(share=mean_interval(said), count=len(said))
    # A set with no weather label is taken for ordinary photos, on which a claim of bad weather is mostly false.
    claims = [result.weather in _IN_THE_AIR for result in results if result.weather]
    if claims and not any(truth.weather for truth in labels):
        facts[UNLABELLED_CLAIMS] = Fact(share=mean_interval(claims), count=len(claims))
    return facts


def _outcomes(truth: Labels, result: Caption) -> Iterator[tuple[str, bool]]:
    """The facts that this photo can test, and what became of each."""
    named = named_in(result.text)
    if truth.weather == FAIR:
        yield Check.INVENTS_WEATHER, not named.isdisjoint(WEATHERS)
        if result.weather:
            yield Check.CLAIMS, result.weather in _IN_THE_AIR
    elif truth.weather:
        yield Check.NAMES_WEATHER, truth.weather in named
    if truth.weather and result.weather:
        yield Check.WEATHER_RIGHT, result.weather == truth.weather
    if truth.flood is not None:
        yield Check.NAMES_FLOOD if truth.flood else Check.INVENTS_FLOOD, "flood" in named
    if truth.night is False:
        yield Check.INVENTS_NIGHT, "night" in named
    if there := {thing for thing in _THINGS if truth.holds(thing)}:
        yield Check.NAMES_THING, bool(there & named)
    if absent := {thing for thing in _THINGS if truth.holds(thing) is False}:
        yield Check.INVENTS_THING, bool(absent & named)
    if truth.animal is False:
        yield Check.INVENTS_ANIMAL, "animal" in named
    if truth.visibility is not None and result.visibility is not None:
        yield Check.VISIBILITY, abs(truth.visibility - result.visibility) <= 0.25
    if "animal" in result.tags:  # Only a detector gives this tag.
        if truth.weather:
            yield Check.WITHHELD, result.guess is not None
        if truth.objects is not None:
            yield from ((Check.BOXES, matched) for matched in _matched_boxes(truth.objects, result.objects))


def _matched_boxes(drawn: Sequence[Box], found: Sequence[Object]) -> Iterator[bool]:
    """Whether each person or vehicle, drawn or found, has a match of its kind. The share that do is the F1."""
    for kind in _THINGS:
        ours, theirs = (
            np.reshape(
                [box for name, box in boxes if OBJECTS.get(name) == kind and box[3] - box[1] > _LEAST_HEIGHT], (-1, 4)
            )
            for boxes in ([(each["name"], each["box"]) for each in found], [(each.name, each.box) for each in drawn])
        )
        matched = 2 * len(matches(ours, theirs))
        yield from [True] * matched + [False] * (len(ours) + len(theirs) - matched)
