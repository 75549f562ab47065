"""Closed questions, answered from made-up facts and a decoder that knows only what it is told here."""

import pytest
from fake_facts import facts_of
from hypothesis import given, settings
from hypothesis import strategies as st

from raincap.model.request import Request
from raincap.model.sentences import CANNOT_TELL

STREET = facts_of("rain", found=["person", "person", "car", ("truck", 0.3)])
NOBODY = facts_of("night", found=[])
TRUE = {"is the car white?", "is the man walking?", "is there any fence?", "is there a fence?", "is it on a road?"}


def answer(prompt, facts=STREET, decoder=lambda question: 0.9 if question.lower() in TRUE else 0.1):
    return Request(prompt).question.answer(facts, decoder)


@pytest.mark.parametrize(
    ("prompt", "on_street", "with_nobody"),
    [
        ("Is anybody there?", "Yes.", "No."),
        ("Is nobody there?", "No.", "Yes."),
        ("Nobody there?", "No.", "Yes."),
        ("Is there no one in the picture?", "No.", "Yes."),
        ("Are there no people?", "No.", "Yes."),
        ("Can you see no cars?", "No.", "Yes."),
        ("Is it not raining?", "No.", "Yes."),
        ("Isn’t it raining?", "Yes.", "No."),
        ("Is it raining or not?", "Yes.", "No."),
        ("Is the road free of cars?", "No.", "Yes."),
        ("Is the car gone?", "No.", "Yes."),
        ("Is the street empty?", "No.", "Yes."),
        ("Is the street not empty?", "Yes.", "No."),
        ("Is it daytime?", "Yes.", "No."),
        ("Was this taken at night?", "No.", "Yes."),
        ("Is there a truck?", "No.", "No."),
        ("Is there no fence?", "No.", "No."),
        ("Is the car not red?", "Yes.", "Yes."),
        ("Yes or no: can you see any vehicles?", "Yes.", "No."),
        ("Tell me whether it is raining.", "Yes.", "No."),
        ("Is it raining or snowing? Answer yes or no.", "Yes.", "No."),
        ("Is the man walking?", "Yes.", "No."),
        ("Does the picture show day or night?", "Day.", "Night."),
        ("Is it raining or snowing?", "Raining.", "Neither."),
        ("Is it raining, or is it snowing?", "It is raining.", "Neither."),
        ("Is the car white or red?", "White.", "Neither."),
        ("Is the car red, white or blue?", "White.", "None of those."),
        ("Is the man riding a bike or walking?", "Walking.", "Neither."),
        ("Is it in a field or on a road?", "On a road.", "On a road."),
        ("How many people are there?", "Two.", "None."),
        ("Can you count the cars?", "One.", "None."),
        ("How many vehicles do you see in this photo?", "One.", "None."),
        ("How many men are there?", CANNOT_TELL, "None."),
        ("How many windows are there?", CANNOT_TELL, CANNOT_TELL),
    ],
)
def test_the_answer(prompt, on_street, with_nobody):
    assert (answer(prompt).text, answer(prompt, NOBODY).text) == (on_street, with_nobody)


@pytest.mark.parametrize(
    "prompt",
    [
        "Is the gate open?",
        "Is the gate not shut?",
        "Is the light on?",
        "Is the car moving?",
        "Is there a car with no driver?",
        "Is there not no rain?",
        "Is it safe to drive?",
        "Will it rain tomorrow?",
        "Is 2 + 2 equal to 5?",
    ],
)
@pytest.mark.parametrize("chance", [0.03, 0.97])
def test_what_cannot_be_told_never_sounds_sure(prompt, chance):
    said = answer(prompt, decoder=lambda _: chance)
    assert (said.text, said.probability) == (CANNOT_TELL, 0.5)


def test_a_decoder_that_wavers_or_agrees_to_both_choices_cannot_tell():
    assert answer("Is there a fence?", decoder=lambda _: 0.6).text == CANNOT_TELL
    assert answer("Is the car white or red?", decoder=lambda _: 0.95).text == CANNOT_TELL


def test_a_count_is_also_a_number():
    assert [answer("How many people?", facts).count for facts in (STREET, NOBODY, facts_of())] == [2, 0, None]


def test_one_thing_that_is_absent_does_not_deny_the_other_side_of_an_or():
    assert answer("Is there a person or a parcel?", NOBODY, lambda _: 0.9).text == "Yes."
    assert answer("Is there a person or a dog?", NOBODY, lambda _: 0.9).text == "No."
    assert answer("Is there a bus stop?", NOBODY, lambda _: 0.9).text == "Yes."


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.sampled_from(["rain", "fog", "people", "cars", "animals", "fence", "water on the road"]),
    st.sampled_from([STREET, NOBODY, facts_of("fog")]),
    st.floats(0, 1),
)
def test_a_denial_has_the_chance_that_its_question_lacks(thing, facts, chance):
    asked, denied = (answer(f"Is there {word} {thing}?", facts, lambda _: chance) for word in ("any", "no"))
    assert asked.probability + denied.probability == pytest.approx(1)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["is", "it", "or", "no", "not", "the", "how many", "a", ",", "?", "rain"]), min_size=1))
def test_any_jumble_of_words_gets_an_answer_or_is_no_question(words):
    question = Request(" ".join(words)).question
    assert question is None or question.answer(STREET, lambda _: 0.9).text.endswith(".")
