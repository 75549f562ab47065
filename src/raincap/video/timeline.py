"""Timed captions for a video file."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from PIL import Image

from raincap.captioner import Captioner
from raincap.errors import ImageError, UsageError
from raincap.facts import THRESHOLD, Facts, Findings
from raincap.media.filters import Map
from raincap.model.grounding import contradicts
from raincap.model.result import Caption
from raincap.video.frames import VideoError
from raincap.video.recordings import VideoFile, bursts
from raincap.video.scenes import Scene
from raincap.video.selection import Selector, VideoOptions, WeatherLog, same_words, with_its_weather

_BATCH = 8
_SAME_VIEW = 0.8  # the correlation of two layouts
_UNLIKELY_PLACE = 0.1
_LASTING = 2.5  # seconds for which something else must be true of the same view before it gets a cue


@dataclass(frozen=True)
class TimedCaption:
    start: float
    """Seconds from the beginning of the video."""
    end: float
    caption: Caption

    @property
    def text(self) -> str:
        return self.caption.text


class View(NamedTuple):
    """What tells another stretch of the same road from somewhere else."""

    layout: Map
    places: dict[str, float]

    def is_like(self, later: "View") -> bool:
        place = max(self.places, key=self.places.__getitem__, default="")
        return bool(self.layout @ later.layout >= _SAME_VIEW and later.places.get(place, 1) >= _UNLIKELY_PLACE)


def caption_video(
    captioner: Captioner,
    path: str | os.PathLike[str],
    *,
    start: float = 0.0,
    on_progress: Callable[[float], None] | None = None,
    **options: Any,
) -> Iterator[TimedCaption]:
    """Yield captions that cover the video without gaps, one for each stretch of which the same can be said.

    `options` are the fields of `VideoOptions`. It begins at the second `start`, and `on_progress` is told the second
    that it has reached.
    Raises VideoError for a file that cannot be read; for one that is cut off, after the captions of what is there.
    """
    asked = VideoOptions(**options)
    if not 0 <= start < 1e9:
        raise UsageError(f"start must be a number of seconds from 0 on, not {start}.")
    selector, weather = Selector(asked), WeatherLog(captioner)
    starts: deque[tuple[float, View]] = deque()  # of the scenes that wait for their caption
    end, failure = 0.0, None

    def new_scenes(video: VideoFile) -> Iterator[Image.Image]:
        nonlocal end, failure
        try:
            for begins, end, burst in bursts(video.frames(start), asked.every):
                if selector.is_new(scene := Scene(burst)) or weather.turned(burst[0], begins):
                    photo, facts = with_its_weather(captioner, burst[0], selector.picture(burst, scene))
                    weather.told(facts, begins)
                    starts.append((begins, View(scene.layout(), dict(facts.places))))
                    yield photo
                if on_progress:
                    on_progress(end)
        except VideoError as error:  # Raised here, it would cost the batch that is being gathered.
            failure = error

    def captions(video: VideoFile) -> Iterator[tuple[float, View, Caption]]:
        for caption in captioner.stream(
            new_scenes(video), method=asked.method, batch_size=_BATCH, prompt=asked.prompt, detail=asked.detail
        ):
            if isinstance(caption, ImageError):
                raise VideoError(f"{video.name}: {caption}")
            yield *starts.popleft(), caption

    with VideoFile(path) as video:
        yield from cues(captions(video), lambda: end, answers=asked.prompt is not None)
    if failure:
        raise failure


def cues(
    captions: Iterable[tuple[float, View, Caption]], end: Callable[[], float], *, answers: bool = False
) -> Iterator[TimedCaption]:
    """Join the captions that begin at these seconds. A cue stays while it is true of the same view.

    Other words for the same facts are no news, and nor is a moment's doubt. A person or an animal always is.
    """
    cue: tuple[TimedCaption, View] | None = None
    doubt: tuple[TimedCaption, View] | None = None  # the first of the last captions, of which the cue is not true
    for begins, view, caption in captions:
        if cue and doubt and begins - doubt[0].start >= _LASTING:
            yield replace(cue[0], end=doubt[0].start)
            cue, doubt = doubt, None
        new = TimedCaption(begins, begins, caption), view
        if not cue:
            cue = new
            continue
        told = cue[0].caption
        alike = bool(told.tags and caption.tags) and not answers and cue[1].is_like(view)
        if same_words(told.text, caption.text) or (alike and _is_still_true(told, caption)):
            doubt = None
        elif alike and not (_holding(caption) - _holding(told)) & {"person", "animal"}:
            doubt = doubt or new
        else:
            yield replace(cue[0], end=begins)
            cue, doubt = new, None
    if cue and doubt and end() - doubt[0].start >= _LASTING:
        yield replace(cue[0], end=doubt[0].start)
        cue = doubt
    if cue:
        yield replace(cue[0], end=end())


def _is_still_true(told: Caption, now: Caption) -> bool:
    facts = Facts(now.tags, findings=Findings(now.objects, {}) if now.objects else None)
    return _holding(told) == _holding(now) and not contradicts(told.text, facts)


def _holding(caption: Caption) -> set[str]:
    return {tag for tag, probability in caption.tags.items() if probability >= THRESHOLD}
