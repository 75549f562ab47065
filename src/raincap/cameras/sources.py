"""What a live source hands on, be it a stream or a folder: glimpses of its scene, and notices about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

from raincap.video.frames import Picture


class Mark(NamedTuple):
    """How much of a file has been dealt with. The time and size are set once all of it has."""

    changed: int = -1  # nanoseconds
    size: int = -1
    opening: tuple[int, int] = (0, 0)  # the length and checksum of a clip's first bytes, to know it after it grows
    reached: float = -1.0  # seconds into a clip; 0 for a photo that has been taken


Marks = Mapping[str, Mark | None]  # by the file's name within its folder; None for one that is gone


@dataclass(frozen=True)
class Glimpse:
    """What a live source shows now."""

    time: datetime
    origin: str  # the file, or the camera's name without its password
    burst: list[Picture]  # the frame, then its neighbours
    start: float | None = None  # seconds into a clip
    upload: bool = False  # It opens a new file, and so deserves a row whatever it shows.
    marks: Marks | None = None  # to be kept once it has been dealt with

    @property
    def seconds(self) -> float:
        """Its place on the camera's own clock, by which cool-downs are counted."""
        return self.time.timestamp() + (self.start or 0)


@dataclass(frozen=True)
class Notice:
    """`offline` is repeated for as long as it lasts. With no event, there are only marks to keep."""

    event: Literal["offline", "online", "skipped", "error"] | None
    origin: str
    details: Mapping[str, object] = field(default_factory=dict)
    marks: Marks | None = None
    time: datetime = field(default_factory=lambda: datetime.now().astimezone())


Listener = Callable[[Notice], None]


def unheard(notice: Notice) -> None:
    """The listener of a source that has none."""
