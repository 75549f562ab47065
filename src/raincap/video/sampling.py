"""Which frames are looked at: a short burst of neighbours, every so many seconds."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from raincap.errors import UsageError
from raincap.video.frames import Frame, Picture, VideoError

BURST_FRAMES = 7
BURST_SECONDS = 0.7  # Frames further apart than this are not neighbours.

_ROUNDING = 1e-6


@dataclass
class Sample:
    start: float
    end: float  # where the next sample starts, or the video ends
    burst: list[Picture]  # the sampled frame, then its neighbours from nearest to farthest


def check_interval(every: float) -> None:
    if not 0.001 <= every < math.inf:
        raise UsageError(f"every must be at least 0.001 seconds, not {every}.")


def sample(frames: Iterable[tuple[float, float, Frame]], every: float) -> Iterator[Sample]:
    """Take the frame that is on screen at each multiple of `every`. Frames are not counted: their rate may vary."""
    current, due, failure = None, 0.0, None
    try:
        for start, end, frame in frames:
            if current is None or end > due + _ROUNDING:
                if current:
                    yield current
                current = Sample(start, end, [])
                due = max(1, math.ceil((end - _ROUNDING) / every)) * every
            current.end = end
            if len(current.burst) < BURST_FRAMES and start - current.start <= BURST_SECONDS:
                current.burst.append(frame.picture())
    except VideoError as error:
        failure = error
    if current and current.burst:  # It is empty if its first frame was the failure.
        yield current
    if failure:
        raise failure
