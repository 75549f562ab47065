"""Facts that the packaged models must get right, whatever their wording.

The photos are scikit-image's: CC0 or public domain. Never choose weights by them, or lower a check to fit new weights.
"""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from skimage import data

import raincap
from raincap.facts import OBJECTS, THINGS, WEATHERS, named_in
from raincap.model.detector import overlaps
from raincap.model.request import NOT_UNDERSTOOD
from raincap.model.sentences import CANNOT_TELL
from raincap.model.wording import NOT_A_PHOTO
from raincap.weather.fixed_camera import as_fixed_camera

# The things in each photo, and questions whose answers are yes and no.
PHOTOS = {
    "astronaut": ({"person"}, ["Is she smiling?", "Can you see a flag?"], ["Is there a dog?", "Is her suit green?"]),
    "camera": (
        {"person"},
        ["Is there a tripod?", "Is he outdoors?"],
        ["Is he holding an umbrella?", "Is there a bus?"],
    ),
    "coffee": (set(), ["Is there a spoon?", "Is the table wooden?"], ["Is there a cake?", "Are there two cups?"]),
    "chelsea": ({"animal"}, ["Is this an animal?", "Is there a cat?"], ["Is it a dog?", "Is the cat black?"]),
}
FOG = Path(__file__).parents[1] / "examples" / "fog.jpg"


@pytest.fixture(scope="module", params=["default", "large"])
def captioner(request):
    return raincap.load(request.param, device="cpu")


@pytest.fixture(scope="module")
def clear(captioner):
    """Each photo's caption, and then its answers."""
    return {name: captioner.ask(getattr(data, name)(), [None, *yes, *no]) for name, (_, yes, no) in PHOTOS.items()}


def things_in(caption):
    """Those that its words, tags and objects all name. They must agree."""
    tagged = {tag for tag in THINGS if caption.tags[tag] >= 0.5}
    assert named_in(caption.text) & set(THINGS) <= tagged == {OBJECTS[each["name"]] for each in caption.objects}
    return named_in(caption.text) & tagged


def test_clear_photos_have_their_things_and_no_weather(clear):
    for name, (caption, *_) in clear.items():
        assert (things_in(caption), caption.weather) == (PHOTOS[name][0], "none")
        assert named_in(caption.text).isdisjoint({*WEATHERS, "night", "flood"})


def test_the_box_is_round_the_man(clear):
    box = np.array([clear["camera"][0].objects[0]["box"]])
    assert overlaps(box, np.array([[0, 0.12, 0.65, 1]])) > 0.7


def test_answers_are_right_on_each_side(clear):
    for expected, places in (("Yes.", slice(1, 3)), ("No.", slice(3, 5))):
        answers = [answer.text for results in clear.values() for answer in results[places]]
        assert answers.count(expected) >= len(answers) - 1, answers


def test_negations_choices_counts_and_nonsense(captioner):
    answers = {
        "Is nobody there?": "No.",
        "Is it not raining?": "Yes.",
        "Is it day or night?": "Day.",
        "How many people are there?": "One.",
        "Is the gate open?": CANNOT_TELL,
        "Is there a sofa?": "No.",
        "Is the flurb zqxing?": NOT_UNDERSTOOD,
        "¿Hay una persona en la foto?": NOT_UNDERSTOOD,
        "Banana": NOT_UNDERSTOOD,
    }
    assert [each.text for each in captioner.ask(data.astronaut(), list(answers))] == list(answers.values())


def test_in_heavy_rain_the_rain_is_named_and_nothing_is_invented(captioner):
    rainy = dict(
        zip(PHOTOS, captioner.caption(raincap.add_rain(getattr(data, name)()) for name in PHOTOS), strict=True)
    )
    assert sum(things_in(caption) == PHOTOS[name][0] for name, caption in rainy.items()) >= len(PHOTOS) - 1
    for name, caption in rainy.items():
        assert things_in(caption) <= PHOTOS[name][0]
        assert (caption.weather, named_in(caption.text) & {*WEATHERS, "night"}) == ("rain", {"rain"})


@pytest.mark.parametrize("name", ["camera", "chelsea"])
def test_infrared_is_night_and_not_weather(captioner, name):
    photo = Image.fromarray(getattr(data, name)()).convert("RGB")
    caption = captioner.caption(as_fixed_camera(photo, np.random.default_rng(0), infrared=True))
    assert (things_in(caption), caption.weather, caption.visibility) == (PHOTOS[name][0], "none", None)
    assert caption.tags["night"] >= 0.5


def test_real_fog_is_named_and_lowers_the_visibility(captioner, clear):
    caption = captioner.caption(FOG)
    assert (things_in(caption), caption.weather) == (set(), "fog")
    assert caption.visibility < 0.5 < clear["camera"][0].visibility


@pytest.mark.parametrize("name", ["checkerboard", "shepp_logan_phantom"])
def test_a_graphic_gets_no_scene(captioner, name):
    caption = captioner.caption(getattr(data, name)())
    assert (caption.text, caption.objects) == (NOT_A_PHOTO, [])


@pytest.mark.parametrize("name", PHOTOS)
def test_derain_leaves_a_clear_or_misty_photo_no_darker_than_the_scene(name):
    photo = getattr(data, name)()
    for shown in (photo, (0.5 * photo + 0.5 * 215).astype("uint8")):
        restored = raincap.load_restorer().derain(shown).image
        assert 0.9 * photo.mean() < np.mean(restored) < 1.05 * shown.mean()
