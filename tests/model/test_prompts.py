"""Which prompts ask for a description, and which for a free answer."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raincap.model.request import Request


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
        "What is the text in this image?",
        "Could you tell me what the sign says?",
        "Is there a car? What colour is it?",
        "Is there a dog, and what is it doing?",
        "Island or mainland",
    ],
)
def test_other_prompts_get_a_free_answer(prompt):
    assert Request(prompt).understood() == Request(prompt)
    assert Request(prompt).question is None


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["is", "it", "what", "describe", "this", "yes or no", "?", "rain", "é"]), min_size=1))
def test_no_prompt_is_both(words):
    request = Request(" ".join(words))
    assert not (request.is_yes_or_no and request.understood().prompt is None)
