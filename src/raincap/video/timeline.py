"""Timed captions for a video file."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from raincap.captioner import Captioner
from raincap.errors import ImageError, UsageError
from raincap.model.result import Caption
from raincap.video.frames import VideoError
from raincap.video.recordings import VideoFile, bursts
from raincap.video.scenes import Scene
from raincap.video.selection import Selector, VideoOptions, WeatherLog, same_words

_BATCH = 8


@dataclass(frozen=True)
class TimedCaption:
    start: float
    """Seconds from the beginning of the video."""
    end: float
    caption: Caption

    @property
    def text(self) -> str:
        return self.caption.text


def caption_video(
    captioner: Captioner,
    path: str | os.PathLike[str],
    *,
    start: float = 0.0,
    on_progress: Callable[[float], None] | None = None,
    **options: Any,
) -> Iterator[TimedCaption]:
    """Yield captions that cover the video without gaps, one for each stretch that gets the same words.

    `options` are the fields of `VideoOptions`. It begins at the second `start`, and `on_progress` is told the second
    that it has reached.
    Raises VideoError for a file that cannot be read; for one that is cut off, after the captions of what is there.
    """
    asked = VideoOptions(**options)
    if not 0 <= start < 1e9:
        raise UsageError(f"start must be a number of seconds from 0 on, not {start}.")
    selector, weather = Selector(asked), WeatherLog(captioner)
    starts: deque[float] = deque()  # of the scenes that wait for their caption
    end, failure = 0.0, None

    def new_scenes(video: VideoFile) -> Iterator[Image.Image]:
        nonlocal end, failure
        try:
            for begins, end, burst in bursts(video.frames(start), asked.every):
                if selector.is_new(scene := Scene(burst)) or weather.turned(burst[0], begins):
                    starts.append(begins)
                    yield weather.to_tell(burst[0], selector.picture(burst, scene), begins)
                if on_progress:
                    on_progress(end)
        except VideoError as error:  # Raised here, it would cost the batch that is being gathered.
            failure = error

    current = None
    with VideoFile(path) as video:
        for caption in captioner.stream(
            new_scenes(video), method=asked.method, batch_size=_BATCH, prompt=asked.prompt, detail=asked.detail
        ):
            if isinstance(caption, ImageError):
                raise VideoError(f"{video.name}: {caption}")
            begins = starts.popleft()
            if current and same_words(current.text, caption.text):
                continue
            if current:
                yield replace(current, end=begins)
            current = TimedCaption(begins, begins, caption)
    if current:
        yield replace(current, end=end)
    if failure:
        raise failure
