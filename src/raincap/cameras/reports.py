"""What the loop tells delivery and the page, and the words and the picture of an alert for a visit."""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from raincap.cameras.config import CameraSettings
from raincap.cameras.sources.samples import Marks, Sample
from raincap.cameras.visits import Visit
from raincap.facts import THINGS, Facts, Findings, Object
from raincap.model.result import Caption
from raincap.model.wording import compose, what_is_sure
from raincap.outputs.rows import Row
from raincap.video.zones import Box


@dataclass(frozen=True)
class Report:
    """One step of the loop, with all that delivery needs of it."""

    row: Row
    news: bool  # It says something that the row before it did not.
    state: dict[str, Any]  # of the camera after it, for a restart
    marks: Marks | None
    sample: Sample | None = None  # These two are None for an event.
    caption: Caption | None = None
    visit: Visit | None = None  # It is reported when it begins, with each alert for it, and when it has ended.
    picture: bytes | None = None  # a JPEG with the boxes drawn, for an alert or a visit
    scores: Mapping[str, float | None] = field(default_factory=dict)  # by rule; None for one that cannot be told
    holding: frozenset[str] = frozenset()  # the rules that are true
    counts: Mapping[str, int] = field(default_factory=dict)  # of the people, vehicles and animals on a visit, by tag


@dataclass(frozen=True)
class View:
    """A camera's latest frame, and what is known of it."""

    time: datetime
    photo: Image.Image
    settings: CameraSettings
    objects: list[Object] = field(default_factory=list)  # all that are followed, visitors or not
    visits: list[Visit] = field(default_factory=list)  # that are going on, each with its latest box
    scores: Mapping[str, float | None] = field(default_factory=dict)  # These two are as in a report.
    holding: frozenset[str] = frozenset()
    states: Mapping[str, str | None] = field(default_factory=dict)
    lessons: Mapping[str, str] = field(default_factory=dict)  # how well each state's examples tell it, in words


def in_short(visits: Sequence[Visit], things: list[Object], weather: Facts, method: str) -> Caption:
    """A caption from the detector and the last reading of the weather, such as "A car is at the gate in the rain"."""
    visitors = [Object(name=each.name, score=1.0, box=each.box) for each in visits]
    sentence = what_is_sure(Facts({}, findings=Findings(visitors, {})))
    if any(each.ended for each in visits):
        sentence = sentence.replace(" is ", " was ").replace(" are ", " were ")
    if len(zones := {each.zone for each in visits}) == 1 and None not in zones:
        sentence = sentence.replace("in view", f"at the {zones.pop()}")
    scene, text = compose(sentence, weather)
    return Caption(
        text,
        method,
        weather.visibility,
        confidence=max(each["score"] for each in things),
        scene=scene,
        weather=weather.weather if weather.tags else None,
        tags={**weather.tags, **{kind: Findings(things, {}).chance_of(kind) for kind in THINGS}},
        objects=things,
    )


def drawn(sample: Sample, boxes: Iterable[Box]) -> bytes:
    """Its frame as a JPEG, with a line around each box."""
    photo = sample.photo
    pen, width = ImageDraw.Draw(photo), max(2, photo.height // 240)
    for box in boxes:
        around = np.multiply(box, photo.size * 2) + np.multiply(2 * width, [-1, -1, 1, 1])
        pen.rectangle(around.tolist(), outline="yellow", width=width)
    photo.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
