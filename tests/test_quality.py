"""A floor under the packaged model, so that worse weights fail. The photos are scikit-image's: CC0 or public domain.

Wording differs a little between processors, so a floor leaves room for one miss. Never lower it to fit new weights.
"""

import re

import numpy as np
import pytest
from skimage import data

import raincap
from raincap.facts import WEATHERS, named_in

# What a true caption names, whether a person is there, and questions whose answers are yes and no.
PHOTOS = {
    "astronaut": (
        "astronaut|woman",
        True,
        ["Is she smiling?", "Can you see a flag?"],
        ["Is there a dog?", "Is her suit green?"],
    ),
    "camera": (
        "camera|tripod|photograph",
        True,
        ["Is there a tripod?", "Is he outdoors?"],
        ["Is he holding an umbrella?", "Is there a bus?"],
    ),
    "coffee": (
        "coffee|espresso|cup.*saucer",
        False,
        ["Is there a spoon?", "Is the table wooden?"],
        ["Is there a cake?", "Are there two cups?"],
    ),
    "chelsea": (
        r"\bcat\b|kitten",
        False,
        ["Is this an animal?", "Are its eyes open?"],
        ["Is it a dog?", "Is the cat black?"],
    ),
}


@pytest.fixture(scope="module")
def captioner():
    return raincap.load(device="cpu")


@pytest.fixture(scope="module")
def clear(captioner):
    """Each photo's caption, and then its answers."""
    return {name: captioner.ask(getattr(data, name)(), [None, *yes, *no]) for name, (*_, yes, no) in PHOTOS.items()}


def misses(captions):
    return [each.text for name, each in captions.items() if not re.search(PHOTOS[name][0], each.scene)]


def test_clear_photos_are_named_with_no_weather(clear):
    captions = {name: results[0] for name, results in clear.items()}
    assert misses(captions) == []
    for name, caption in captions.items():
        assert (caption.weather, caption.text) == ("none", caption.scene)
        assert named_in(caption.text).isdisjoint({*WEATHERS, "night", "flood"})
        assert (caption.tags["person"] >= 0.5) == PHOTOS[name][1]


def test_the_coffee_is_named(clear):
    assert re.search("coffee|espresso", clear["coffee"][0].scene)


def test_answers_are_right_on_each_side(clear):
    for expected, places in (("Yes.", slice(1, 3)), ("No.", slice(3, 5))):
        answers = [answer.text for results in clear.values() for answer in results[places]]
        assert answers.count(expected) >= len(answers) - 1, answers


def test_in_heavy_rain_the_subject_and_the_rain_are_named(captioner):
    rainy = captioner.caption(raincap.add_rain(getattr(data, name)()) for name in PHOTOS)
    assert len(misses(dict(zip(PHOTOS, rainy, strict=True)))) <= 1, [each.text for each in rainy]
    for caption in rainy:
        assert caption.weather == "rain"
        assert named_in(caption.text) & {*WEATHERS, "night"} == {"rain"}


@pytest.mark.parametrize("name", PHOTOS)
def test_derain_leaves_a_clear_or_misty_photo_no_darker_than_the_scene(name):
    photo = getattr(data, name)()
    for shown in (photo, (0.5 * photo + 0.5 * 215).astype("uint8")):
        restored = raincap.load_restorer().derain(shown).image
        assert 0.9 * photo.mean() < np.mean(restored) < 1.05 * shown.mean()
