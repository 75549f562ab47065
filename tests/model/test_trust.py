"""Frames with nothing to see, and confidence."""

import io
import math

import numpy as np
import pytest
from conftest import draw_scene
from PIL import Image, ImageDraw, ImageFont
from skimage import data

import raincap
from raincap.facts import TAGS, Facts
from raincap.model.confidence import confidence
from raincap.model.pixels import is_blank
from raincap.model.result import NOTHING_TO_SEE
from raincap.model.sentences import Sentence
from raincap.model.settings import ConfidenceSettings


def noise(mean, deviation, shape=(240, 320, 3)):
    return Image.fromarray(np.random.default_rng(0).normal(mean, deviation, shape).clip(0, 255).astype(np.uint8))


def as_jpeg(photo):
    photo.save(saved := io.BytesIO(), "JPEG", quality=70)
    return Image.open(saved)


BLANK = {
    "grey": Image.new("RGB", (320, 240), (128, 128, 128)),
    "black": Image.new("RGB", (320, 240)),
    "gradient": Image.linear_gradient("L"),
    "noise": noise(128, 70),
    "grey noise": noise(128, 30, (64, 64)),
    "coarse noise": noise(128, 50, (100, 100, 3)).resize((640, 480)),
    "a dark sensor": as_jpeg(noise(8, 5)),
}


@pytest.mark.parametrize("name", BLANK)
def test_a_frame_with_nothing_in_it_is_blank(name):
    assert is_blank(BLANK[name].convert("RGB"))


def written_on(frame, notice=""):
    frame = frame.convert("RGB").resize((1280, 720), Image.Resampling.NEAREST)
    pen = ImageDraw.Draw(frame)
    pen.text((12, 8), "2026-03-14 02:17:45", "white", ImageFont.load_default(32))
    pen.text((1268, 712), "Front door", "white", ImageFont.load_default(32), "rd")
    pen.multiline_text((640, 360), notice, "white", ImageFont.load_default(64), "mm")
    return as_jpeg(frame)


@pytest.mark.parametrize("notice", ["", "NO SIGNAL", "Video loss", "Camera offline\nCheck the cable"])
@pytest.mark.parametrize("name", ["black", "grey", "gradient", "a dark sensor"])
def test_a_dead_frame_with_a_clock_or_a_notice_is_blank(name, notice):
    assert is_blank(written_on(BLANK[name] if name != "a dark sensor" else noise(14, 3, (720, 1280)), notice))


def test_a_dim_scene_or_one_small_figure_under_a_clock_is_not_blank():
    night = Image.new("RGB", (1280, 720))
    night.paste(Image.fromarray(data.astronaut() // 4).resize((50, 90)), (600, 400))
    assert not is_blank(written_on(night))
    assert not is_blank(written_on(Image.fromarray(data.coffee() // 16)))


@pytest.mark.parametrize("weather", ["clear", "paper", "storm", "downpour", "fog", "night"])
def test_a_scene_is_not_blank_in_any_weather(weather):
    for seed, photo in enumerate([data.coffee(), data.rocket(), data.chelsea(), data.camera()]):
        assert not is_blank(raincap.add_rain(photo, weather=weather, seed=seed))


def test_a_blank_frame_is_flagged_and_leaves_the_captions_beside_it_alone(tiny_model):
    captioner, photos = raincap.load(tiny_model), [draw_scene(number)[0] for number in range(2)]
    first, blank, last = captioner.caption([photos[0], BLANK["noise"], photos[1]])
    assert (blank.text, blank.confidence, blank.blank) == (NOTHING_TO_SEE, 0, True)
    assert [first, last] == captioner.caption(photos)
    assert not first.blank
    assert 0 < first.confidence <= 1


@pytest.mark.parametrize(("text", "agreement"), [("A man by a car.", 0.2 * 0.5), ("A car.", 0.5), ("A tree.", 1)])
def test_the_odds_of_the_confidence_are_a_product_of_powers_of_its_signs(text, agreement):
    tags = dict.fromkeys(TAGS, 0.0) | {"rain": 0.6, "fog": 0.1, "flood": 0.25, "person": 0.2, "vehicle": 0.5}
    fit = ConfidenceSettings(bias=math.log(40), weights={"certainty": 3, "reader": 2, "agreement": 1})
    odds = 40 * 0.5**3 * (0.6 * 0.75) ** 2 * agreement
    assert confidence(Sentence(text, 0.5), Facts(tags), fit) == pytest.approx(odds / (1 + odds))
