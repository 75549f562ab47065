"""Which prompts ask for a description, and which for a yes or no."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raincap.model.sentences import Request


@pytest.mark.parametrize(
    "prompt",
    [
        "Describe this image",
        "What is in this picture?",
        "What’s in this image?",
        "what do you see",
        "Can you describe the photo, please?",
        "Write alt text for this image.",
        "Caption this.",
        "Briefly describe what is happening in the scene in one sentence.",
        "What does this photo show?",
        "Tell me about this picture",
        "Provide a one-sentence caption for the provided image.",
    ],
)
def test_a_prompt_for_a_description_asks_for_the_caption(prompt):
    assert Request(prompt).understood() == Request()


def test_a_prompt_for_a_detailed_description_asks_for_detail():
    assert Request("Describe this image in detail.").understood() == Request(detail=True)


@pytest.mark.parametrize(
    "prompt",
    [
        "What colour is the car?",
        "What is she wearing?",
        "Describe the man's clothes.",
        "Describe this image in French.",
        "How many people are there?",
        "What is the text in this image?",
        "Is it day or night?",
        "Is the car red or blue?",
        "Can you count the cars?",
        "Could you tell me what the sign says?",
        "Is there a car? What colour is it?",
        "Is there a dog, and what is it doing?",
        "Island or mainland",
    ],
)
def test_other_prompts_get_a_free_answer(prompt):
    assert Request(prompt).understood() == Request(prompt)
    assert not Request(prompt).is_yes_or_no


@pytest.mark.parametrize(
    ("prompt", "question", "tag"),
    [
        ("Is the road flooded?", "Is the road flooded?", "flood"),
        ("is it raining", "is it raining?", "rain"),
        ("Is it snowing?", "Is it snowing?", "snowing"),
        ("Was this taken at night?", "Was this taken at night?", "night"),
        ("Is there a person? Answer yes or no.", "Is there a person?", "person"),
        ("Yes or no: can you see any vehicles?", "can you see any vehicles?", "vehicle"),
        ("Is there a person on the road?", "Is there a person on the road?", None),
        ("Is there a bus or a truck?", "Is there a bus or a truck?", None),
        ("Are there any cars? (yes/no)", "Are there any cars?", None),
        ("Any dogs?", "Any dogs?", None),
        ("In this photo, is the gate open?", "In this photo, is the gate open?", None),
        ("Tell me whether the gate is open.", "Tell me whether the gate is open?", None),
        ("Does the man hold an umbrella?", "Does the man hold an umbrella?", None),
    ],
)
def test_a_yes_or_no_question_and_the_tag_that_answers_it(prompt, question, tag):
    assert (Request(prompt).question, Request(prompt).tag) == (question, tag)
    assert not Request(prompt, detail=True).is_yes_or_no


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["is", "it", "what", "describe", "this", "yes or no", "?", "rain", "é"]), min_size=1))
def test_no_prompt_is_both(words):
    request = Request(" ".join(words))
    assert not (request.is_yes_or_no and request.understood().prompt is None)
