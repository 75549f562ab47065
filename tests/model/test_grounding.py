"""Which sentences the facts bear out."""

import pytest
from fake_facts import facts_of

from raincap.model.grounding import contradicts, unfit_for_scene

DOG = facts_of(found=["animal"], classes={"dog": 0.99})


@pytest.mark.parametrize(
    ("sentence", "wrong", "right"),
    [
        ("A person stands by a bin.", facts_of(found=["animal"]), facts_of(found=["person"])),
        ("A truck is on a road.", facts_of(found=["car"]), facts_of(found=["truck"])),
        ("A boat lies in a bay.", facts_of(found=[("boat", 0.4)]), facts_of(found=["boat"])),
        ("Two cars are on a road.", facts_of(found=["car"] * 3), facts_of(found=["car"] * 2)),
        ("Several people cross.", facts_of(found=["person"] * 2), facts_of(found=["person"] * 4)),
        ("Cars are on a road.", facts_of(found=["car"]), facts_of(found=["car"] * 2)),
        ("An empty road runs past.", facts_of(found=["car"]), facts_of(found=[])),
        ("A kite flies over a field.", facts_of(found=[]), facts_of(found=[], classes={"kite": 0.9})),
        ("A plane is on a road.", *(facts_of(found=[], classes={"airplane": score}) for score in (0.0, 0.9))),
        ("A dog sits in a yard.", facts_of(found=["animal"], classes={"dog": 0.5}), DOG),
        ("A dog sits in a yard.", facts_of("night", found=["animal"], classes={"dog": 0.99}), DOG),
        ("A bus crosses a flooded road.", facts_of(), facts_of("flood")),
        ("A truck is covered in dust.", facts_of(), facts_of("dust")),
        ("Snow covers a hill.", facts_of(), facts_of("snow")),
    ],
)
def test_a_sentence_stands_only_with_its_facts(sentence, wrong, right):
    assert contradicts(sentence, wrong) and not contradicts(sentence, right)


@pytest.mark.parametrize("sentence", ["Water drops cover a window.", "Droplets of water are on a lens."])
def test_a_scene_has_drops_only_in_rain(sentence):
    assert unfit_for_scene(sentence, facts_of("night")) and not unfit_for_scene(sentence, facts_of("rain"))


@pytest.mark.parametrize("sentence", ["A hot dog lies on a plate.", "A teddy bear sits.", "A carpet by a bus stop."])
def test_words_that_only_look_like_things_need_no_object(sentence):
    assert not contradicts(sentence, facts_of(found=[]))


@pytest.mark.parametrize(
    "sentence", ["A car in the rain.", "A car at night.", "A red car.", "A car is parked.", "An SUV."]
)
def test_a_scene_has_no_weather_and_no_guessed_detail(sentence):
    facts = facts_of("rain", "night", found=["car"])
    assert unfit_for_scene(sentence, facts) and not contradicts(sentence, facts)
