"""What a live source is, be it a stream or a folder. It hands on samples of its scene, and events about itself."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from raincap.errors import UsageError
from raincap.media.images import ImageSource, load_image
from raincap.video.frames import Picture, VideoError, working_size
from raincap.video.selection import VideoOptions


@dataclass(frozen=True, kw_only=True)
class SourceOptions(VideoOptions):
    newest_only: bool = False
    backlog: bool = False
    retries: int | None = None
    insecure: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.retries is not None and self.retries < 0:
            raise UsageError(f"retries must be 0 or more, not {self.retries}.")


class Mark(NamedTuple):
    """How much of a file has been dealt with. The time and size are set once all of it has."""

    changed: int = -1  # nanoseconds
    size: int = -1
    opening: tuple[int, int] = (0, 0)  # the length and checksum of a clip's first bytes, to know it after it grows
    reached: float = -1.0  # seconds into a clip; 0 for a photo that has been taken


Marks = Mapping[str, Mark | None]  # by the file's name within its folder; None for one that is gone


def _now() -> datetime:
    return datetime.now().astimezone()


@dataclass(frozen=True, eq=False)
class Sample:
    """What a live source shows at one moment."""

    source: str  # the file, or the camera's address without its secrets
    burst: list[Picture]  # the frame, then its neighbours
    time: datetime = field(default_factory=_now)
    start: float | None = None  # seconds into a clip
    upload: bool = False  # It opens a new file, and so deserves a row whatever it shows.
    marks: Marks | None = None  # to be kept once it has been dealt with

    @property
    def photo(self) -> Image.Image:
        return Image.fromarray(self.burst[0])

    @property
    def seconds(self) -> float:
        """Its place on the camera's own clock, by which cool-downs are counted."""
        return self.time.timestamp() + (self.start or 0)


@dataclass(frozen=True)
class Event:
    """`offline` is repeated for as long as it lasts. With no kind, there are only marks to keep."""

    kind: Literal["offline", "online", "skipped", "error", "arrived", "left"] | None
    source: str
    details: Mapping[str, object] = field(default_factory=dict)
    marks: Marks | None = None
    time: datetime = field(default_factory=_now)


Listener = Callable[[Event], None]


class LoginRefused(VideoError):
    """Cameras lock out those who keep trying, so a service must not exit for this, only to be started again."""


class Source(ABC):
    def __init__(self, address: str, options: SourceOptions, listener: Listener) -> None:
        self.name, self._options, self._listener = self.name_of(address), options, listener
        self._address = address
        self.stopped = threading.Event()  # Any thread may set it, to end `samples`.

    @staticmethod
    @abstractmethod
    def name_of(address: str) -> str:
        """What rows and messages call it."""

    @abstractmethod
    def samples(self) -> Generator[Sample, None, None]:
        """Raises VideoError when it gives up, and may then be called again."""


def picture_of(photo: ImageSource) -> Picture:
    """A photo as a frame."""
    image = load_image(photo, at_least=720)
    return np.asarray(image.resize(working_size(*image.size), Image.Resampling.BOX))
