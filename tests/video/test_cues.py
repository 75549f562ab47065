"""Which captions of a recording become subtitles."""

import random
from itertools import pairwise

import numpy as np
import pytest

from raincap.facts import OBJECTS, TAGS
from raincap.model.result import Caption
from raincap.video.timeline import View, cues

ROAD, TUNNEL = View(np.array([1, 0]), {"road": 0.8}), View(np.array([0, 1]), {"road": 0.8})
BEACH = View(ROAD.layout, {"road": 0.01, "beach": 0.9})
# By a letter: the view, the words, and what is there.
SECONDS = {
    "t": (ROAD, "A truck drives along a road.", ["truck"]),
    "T": (ROAD, "Drops cover the glass in front of a truck.", ["truck"]),
    "c": (ROAD, "A car is on a road.", ["car"]),
    "p": (ROAD, "A person is beside a truck.", ["truck", "person"]),
    "-": (ROAD, "A view of a road.", []),
    "u": (TUNNEL, "A truck is in a tunnel.", ["truck"]),
    "b": (BEACH, "A truck is on a beach.", ["truck"]),
}


def subtitles(letters, **options):
    def seen(second, view, text, names):
        objects = [{"name": name, "score": 0.9, "box": [0, 0, 1, 1]} for name in names]
        tags = dict.fromkeys(TAGS, 0.0) | {OBJECTS[name]: 0.9 for name in names}
        return second, view, Caption(text, "matched", tags=tags, objects=objects)

    captions = [seen(second, *SECONDS[letter]) for second, letter in enumerate(letters) if letter != " "]
    return list(cues(captions, lambda: len(letters), **options))


@pytest.mark.parametrize(
    "letters, starts",
    [
        ("tTtTTtTt", [0]),
        ("tT-tTc-t", [0]),
        ("tTcccc", [0, 2]),
        ("tT-   t   ", [0, 2, 6]),
        ("tTpTtT", [0, 2, 3]),
        ("tut", [0, 1, 2]),
        ("tb", [0, 1]),
    ],
)
def test_a_cue_stays_while_it_is_true_of_the_same_view(letters, starts):
    assert [each.start for each in subtitles(letters)] == starts


def test_each_new_answer_is_a_cue():
    assert len(subtitles("tTtT", answers=True)) == 4


def test_cues_leave_no_gap_and_miss_no_person():
    rng = random.Random(0)
    for _ in range(200):
        made = subtitles(letters := "t" + "".join(rng.choices("tTcp-ub ", k=20)))
        assert (made[0].start, made[-1].end) == (0, 21) and all(a.start < a.end == b.start for a, b in pairwise(made))
        assert all("person" in each.text for each in made if "p" in letters[each.start : each.end])
