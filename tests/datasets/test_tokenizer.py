"""The tokeniser against fixed cases, and against the COCO scorer's Java one."""

import random
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raincap.datasets.tokenizer import tokenize

CASES = {
    "A man's dog can't swim.": "a man 's dog ca n't swim",
    "The dogs' bowls, it’s said, are “full”…": "the dogs bowls it 's said are full",
    "A bird 's nest does n't move .": "a bird 's nest does n't move",
    "You cannot park; we're gonna walk!": "you can not park we 're gon na walk",
    "A black-and-white T-shirt -- soaked": "a black-and-white t-shirt soaked",
    "A bus (red) and/or a van [blue]": "a bus -lrb- red -rrb- and/or a van -lsb- blue -rsb-",
    "Mr. Lee on Main St. at 6:55pm in the U.S.": "mr. lee on main st. at 6:55 pm in the u.s.",
    "Bus No. 5 has no. roof": "bus no. 5 has no roof",
    'Gates No.7 and "No. 8"': "gates no. 7 and no. 8",
    "J. Smith holds the letter B.": "j. smith holds the letter b",
    "A $5.99 pie, 50% off, for 1,000 people": "a $ 5.99 pie 50 % off for 1,000 people",
    "An AT&T van with salt &amp; grit": "an at&t van with salt & grit",
    "Rock 'n' roll at five o'clock in the '90s": "rock 'n' roll at five o'clock in the '90s",
    "A 'stop' sign.It is wet?!": "a stop sign.it is wet ?!",
    "A café in 東京 sells ½ cakes 😀": "a café in 東京 sells 1/2 cakes",
    "  Two\tcats\n": "two cats",
    "...": "",
}


@pytest.mark.parametrize(("text", "expected"), CASES.items())
def test_known_cases(text, expected):
    assert tokenize(text) == expected.split()


@pytest.mark.skipif(not shutil.which("java"), reason="needs Java")
def test_agrees_with_the_java_tokeniser():
    oracle = pytest.importorskip("pycocoevalcap.tokenizer.ptbtokenizer").PTBTokenizer()
    words = "dog Rain man's isn't they're kids' 3 4x4 2.5 1950s 10-speed two-tone red/blue TV t.v. St. etc. café"
    shapes = ["{}"] * 8 + ["{},", "{}.", "{};", "{}:", "{}!", "({})", '"{}"', "{} -", "{} ,", "{}..."]
    rng = random.Random(0)
    texts = [*CASES] + [
        "A " + " with ".join(rng.choice(shapes).format(word) for word in rng.choices(words.split(), k=4))
        for _ in range(500)
    ]
    # The Java one looks past the end of a line, so each is followed by what most captions start with.
    expected = oracle.tokenize({text: [{"caption": text}, {"caption": "A dog"}] for text in texts})
    assert {text: " ".join(tokenize(text)) for text in texts} == {text: expected[text][0] for text in texts}


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.text("aAnİß東5½ .,'’\"-/&;:()<#@_\t\x00\u200b😀"))
def test_any_text_gives_clean_tokens(text):
    for token in tokenize(text):
        assert token.split() == [token]
        assert token == token.lower()
