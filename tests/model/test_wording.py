"""A scene and its facts, put into one sentence."""

import pytest
from fake_facts import facts_of
from hypothesis import given, settings
from hypothesis import strategies as st

from raincap.facts import OBJECTS, PLACES, THINGS, WEATHERS, WORDS, named_in
from raincap.model.grounding import contradicts
from raincap.model.wording import compose, what_is_sure


@pytest.mark.parametrize(
    ("sentence", "facts", "caption"),
    [
        ("Two cars drive down a street.", facts_of(), "Two cars drive down a street."),
        (
            "Two cars drive down a street.",
            facts_of("rain", "flood", strength=3),
            "Two cars drive down a flooded street in heavy rain.",
        ),
        ("A man wades through deep water.", facts_of("flood"), "A man wades through deep floodwater."),
        ("A street light stands by a road.", facts_of("flood"), "A street light stands by a flooded road."),
        ("A park ranger waves.", facts_of("flood"), "A park ranger waves amid floodwater."),
        ("A street seller waits in a yard.", facts_of("flood"), "A street seller waits in a flooded yard."),
        ("A jeep is on a dirt road.", facts_of("flood"), "A jeep is on a flooded dirt road."),
        ("A forest path leads to a hut.", facts_of("flood"), "A flooded forest path leads to a hut."),
        ("A jeep is on a mountain road.", facts_of("fog"), "A jeep is on a foggy mountain road."),
        ("A car waits at an intersection.", facts_of("flood"), "A car waits at a flooded intersection."),
        ("A truck drives down a road.", facts_of("fog", strength=3), "A truck drives down a road in thick fog."),
        ("A truck drives down a road.", facts_of("rain", "night"), "A truck drives down a road in the rain at night."),
        ("A cow stands in a pen.", facts_of("fog"), "A cow stands in a pen on a foggy day."),
        ("A cow stands in a pen.", facts_of("fog", "night"), "A cow stands in a pen on a foggy night."),
        ("A cow stands in a field.", facts_of("fog", "night"), "A cow stands in a foggy field at night."),
        ("A road runs through a forest.", facts_of("fog", strength=1), "A road runs through a misty forest."),
        ("A bird sits on a road sign.", facts_of("fog"), "A bird sits on a road sign in the fog."),
        ("A wet dog sits by a door.", facts_of("rain"), "A wet dog sits by a door in the rain."),
        ("Water drops cover a window.", facts_of("rain"), "Raindrops cover a window."),
        ("Water drops cover a window.", facts_of(), "Water drops cover a window."),
        ("A truck is covered in dust.", facts_of("dust"), "A truck is covered in dust."),
        ("Cars drive down a snowy road.", facts_of("snow", strength=0), "Cars drive down a snowy road."),
        ("Cars drive down a snowy road.", facts_of("snow"), "Cars drive down a snowy road as snow falls."),
        ("Cars drive down a road.", facts_of("snow", strength=3), "Cars drive down a road in heavy snow."),
        (
            "A path runs between trees.",
            facts_of("night", found=["animal"]),
            "A path runs between trees at night, with an animal in view.",
        ),
    ],
)
def test_the_caption(sentence, facts, caption):
    assert compose(sentence, facts)[1] == caption


@pytest.mark.parametrize(
    ("facts", "sentence"),
    [
        (facts_of(found=["animal"], place="yard"), "An animal is in a yard."),
        (facts_of(found=["car", "person", "person"], place="street"), "Two people and a car are on a street."),
        (facts_of(found=["car", "truck"]), "Two vehicles are in view."),
        (facts_of(found=["car", "car", ("car", 0.4)], place="highway"), "Cars are on a highway."),
        (facts_of(found=["bus"] * 5, place="road"), "Several buses are on a road."),
        (facts_of(found=["boat"], place="water"), "A boat is on the water."),
        (facts_of(found=[("person", 0.4)], place="field"), "A view of a field."),
        (facts_of(found=[]), "Little can be made out for sure."),
    ],
)
def test_what_is_sure(facts, sentence):
    assert what_is_sure(facts) == sentence


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(list(OBJECTS)), max_size=6),
    st.sampled_from([None, *PLACES]),
    st.sampled_from(["none", *WEATHERS]),
    st.sets(st.sampled_from(["night", "flood"])),
    st.floats(0, 3),
)
def test_a_caption_of_facts_says_each_once_and_nothing_else(found, place, weather, flags, strength):
    facts = facts_of(weather, *flags, strength=strength, found=found, place=place)
    scene, caption = compose(what_is_sure(facts), facts)
    for tag in (*WEATHERS, "night", "flood"):
        assert len(WORDS[tag].findall(caption)) == (tag in {weather, *flags})
    assert named_in(caption) & set(THINGS) == {OBJECTS[name] for name in found} - {"boat"}
    assert named_in(scene).isdisjoint(WEATHERS) and not contradicts(caption, facts)
    assert caption.endswith(".") and "  " not in caption
