"""One answer about several frames of one event: which frames to look at, and how to join what each shows."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from PIL import Image

from raincap.errors import ImageError
from raincap.facts import OBJECTS, WEATHERS, Object, named_in
from raincap.media.images import load_image
from raincap.model.pixels import is_blank
from raincap.model.request import Request
from raincap.model.result import Caption

MOST_CHOSEN = 3
MOST_COMPARED = 24

_CELLS = 32
_LEAST_CHANGE = 8  # Grey levels in the cell that changed most. Noise and streaks average out within a cell.


def choose(frames: Sequence[bytes]) -> list[int]:
    """The places of the frames worth a look, best first. A blank or damaged one only if there is no other.

    The first is the frame least like the usual one, which on a fixed camera is the one with something in it. Each
    of the others is the frame least like those chosen.
    """
    thumbnails, blank = {}, 0
    for place in np.linspace(0, len(frames) - 1, min(len(frames), MOST_COMPARED)).round().astype(int).tolist():
        with suppress(ImageError):
            if is_blank(frame := load_image(frames[place], at_least=128)):
                blank = place
            else:
                thumbnails[place] = np.asarray(frame.resize((_CELLS, _CELLS), Image.Resampling.BOX), float).ravel()
    if not thumbnails:
        return [blank]
    cells = np.stack(list(thumbnails.values()))
    chosen = [np.square(cells - np.median(cells, 0)).sum(1).argmax()]
    while len(chosen) < MOST_CHOSEN:
        changes = np.abs(cells[:, None] - cells[chosen])  # frame, chosen frame, cell
        is_new = changes.max(2).min(1) >= _LEAST_CHANGE
        if not is_new.any():
            break
        chosen.append((np.square(changes).sum(2).min(1) * is_new).argmax())
    return [list(thumbnails)[each] for each in chosen]


def join(prompt: str | None, results: Sequence[Caption]) -> Caption:
    """The event's result for a prompt, from those of its frames in their order. What any frame shows has happened."""
    question = Request(prompt).question
    # Nobody is there only if no frame has anybody.
    sign = -1 if question and question.is_yes_or_no and question.claims[0].denied else 1
    best = max(results, key=lambda each: (sign * (each.probability or 0), each.count or 0, each.confidence or 0))
    tags = {tag: max(each.tags.get(tag, 0) for each in results) for tag in best.tags if tag not in WEATHERS}
    best = replace(best, tags=best.tags | tags, objects=_most_at_once(results))
    if prompt is not None:
        return best
    told = [best.scene]
    for result in results:
        if _adds_to(" ".join(told), result.scene):
            told.append(result.scene)
    scenes = list(dict.fromkeys(each.scene for each in results if each.scene in told))
    texts = [best.text if scene == best.scene else scene for scene in scenes]  # The weather is said once.
    return replace(best, text=" ".join(texts), scene=" ".join(scenes))


def _most_at_once(results: Sequence[Caption]) -> list[Object]:
    """The objects of each tag from the frame that has the most of them, so that none is counted twice."""
    found: list[Object] = []
    for tag in dict.fromkeys(OBJECTS.values()):
        by_frame = [[each for each in result.objects if OBJECTS[each["name"]] == tag] for result in results]
        found += sorted(by_frame, key=len)[-1]
    return sorted(found, key=lambda each: -each["score"])


def _adds_to(told: str, scene: str) -> bool:
    """False for the same sight in other words."""
    old, new = ({*re.findall(r"\w{3,}", text.lower())} - {"the", "and", "with"} for text in (told, scene))
    return not named_in(scene) <= named_in(told) or len(new - old) > len(new) / 2
