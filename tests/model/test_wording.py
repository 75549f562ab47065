"""A scene and a reading, put into one sentence."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raincap.facts import TAGS, WEATHERS, WORDS, Reading, named_in
from raincap.model.wording import compose

SKY = " under a pale grey sky"


def reading(*holding, strength=2):
    return Reading({tag: 0.9 if tag in holding else 0.01 for tag in TAGS}, strength)


@pytest.mark.parametrize(
    ("sentence", "read", "caption"),
    [
        ("Two cars drive down a street.", reading(), "Two cars drive down a street."),
        (
            "Two cars drive down a wet street.",
            reading("rain", "flood", strength=3),
            "Two cars drive down a flooded street in heavy rain.",
        ),
        ("A man wades through deep water.", reading("flood"), "A man wades through deep floodwater."),
        ("A bus crosses a flooded road.", reading(), "A bus crosses a wet road."),
        ("A street light stands by a road.", reading("flood"), "A street light stands by a flooded road."),
        ("A park ranger waves.", reading("flood"), "A park ranger waves amid floodwater."),
        ("A street seller waits in a yard.", reading("flood"), "A street seller waits in a flooded yard."),
        ("A jeep is on a dirt road.", reading("flood"), "A jeep is on a flooded dirt road."),
        ("A forest path leads to a hut.", reading("flood"), "A flooded forest path leads to a hut."),
        ("A jeep is on a mountain road.", reading("fog"), "A jeep is on a foggy mountain road."),
        ("A car waits at an intersection.", reading("flood"), "A car waits at a flooded intersection."),
        (
            "A truck drives down a road at night.",
            reading("fog", strength=3),
            "A truck drives down a road in thick fog.",
        ),
        ("A truck drives down a road.", reading("rain", "night"), "A truck drives down a road in the rain at night."),
        ("A cow stands in a pen.", reading("fog"), "A cow stands in a pen on a foggy day."),
        ("A cow stands in a pen.", reading("fog", "night"), "A cow stands in a pen on a foggy night."),
        ("A cow stands in a field.", reading("fog", "night"), "A cow stands in a foggy field at night."),
        ("A road runs through a forest.", reading("fog", strength=1), "A road runs through a misty forest."),
        ("A bird sits on a road sign.", reading("fog"), "A bird sits on a road sign in the fog."),
        ("A bus is on a wet road.", reading("fog"), "A bus is on a wet road in the fog."),
        ("A bus is on a wet road.", reading("rain", strength=1), "A bus is on a rainy road."),
        ("A bus is at a wet intersection.", reading("rain"), "A bus is at an intersection in the rain."),
        ("A wet dog sits by a door.", reading("rain"), "A wet dog sits by a door in the rain."),
        ("Huts stand under a blue sky.", reading("rain", "night"), "Huts stand in the rain at night."),
        ("Huts stand under a blue sky.", reading("snow", strength=0), "Huts stand under a blue sky in the snow."),
        ("Water drops cover a window.", reading("rain"), "Raindrops cover a window."),
        ("Water drops cover a window.", reading(), "Water drops cover a window."),
        ("Water splashes on a wet road.", reading("rain", strength=3), "Heavy rain splashes on a wet road."),
        ("Water splashes around a bus.", reading("rain"), "Water splashes around a bus in the rain."),
        ("A rainy empty road on a foggy day.", reading(), "An empty road."),
        ("A man walks in the rain with a dog.", reading("dust"), "A man walks with a dog in a dust storm."),
        ("A man in a rain coat waits by a bus.", reading(), "A man in a rain coat waits by a bus."),
        ("Cars drive down a snowy road.", reading("snow", strength=0), "Cars drive down a snowy road."),
        ("Cars drive down a snowy road.", reading("snow"), "Cars drive down a road in falling snow."),
        ("Cars drive down a snowy road.", reading("snow", strength=3), "Cars drive down a road in heavy snow."),
        ("Snow covers a parked car.", reading("snow", strength=3), "Snow covers a parked car in a blizzard."),
        ("Cars drive down a snowy road.", reading(), "Cars drive down a road."),
    ],
)
def test_the_caption(sentence, read, caption):
    assert compose(sentence, read)[1] == caption


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.sampled_from(["A car drives down a", "Two people stand in a", "An old bus is on a"]),
    st.sampled_from(["", "wet ", "rainy ", "foggy ", "flooded "]),
    st.sampled_from(["road", "city street", "garden"]),
    st.sampled_from(
        ["", " in the rain", " in thick fog", " on a misty day", " at night", " in a dust storm at night", SKY]
    ),
    st.sampled_from(["none", *WEATHERS]),
    st.sets(st.sampled_from(["night", "flood"])),
    st.floats(0, 3),
)
def test_a_caption_says_what_was_read_once_and_nothing_else(start, kind, place, ending, weather, flags, strength):
    scene, caption = compose(f"{start} {kind}{place}{ending}.", reading(weather, *flags, strength=strength))
    for tag in (*WEATHERS, "night", "flood"):
        assert len(WORDS[tag].findall(caption)) == (tag in {weather, *flags})
    assert named_in(scene).isdisjoint(WEATHERS)
    assert caption.endswith(".") and "  " not in caption
    assert (scene == caption) == (weather == "none")
