"""What is worth a caption, in a file or live: a new scene, with its streaks taken out, and new words for it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raincap.errors import UsageError
from raincap.media.filters import Map, dilate, enlarge
from raincap.video.frames import Picture
from raincap.video.scenes import FEWEST_FRAMES, ChangeDetector, Scene, ranked

_MOST_DRIFT = 1.3
_MOST_MOVING = 0.35  # share of the frame


@dataclass(frozen=True, kw_only=True)
class VideoOptions:
    """Which frames get a caption, and what kind. Raises UsageError for a value that makes no sense."""

    every: float = 1.0  # seconds between samples
    combine: bool = True  # On a still camera, remove streaks with the neighbouring frames.
    sensitivity: float = 0.5  # For these three, see `ChangeDetector`.
    zones: Sequence[Any] = ()  # boxes or polygons
    ignore: Sequence[Any] = ()
    method: str = "matched"  # For these three, see `Captioner.caption`.
    prompt: str | None = None
    detail: bool = False

    def __post_init__(self) -> None:
        if not 0.001 <= self.every < math.inf:
            raise UsageError(f"every must be at least 0.001 seconds, not {self.every}.")
        Selector(self)  # It checks the sensitivity and the zones.


class Selector:
    """Compares each burst with the last one that it chose, so that a slow change adds up."""

    def __init__(self, options: VideoOptions) -> None:
        self._combine = options.combine
        self._detector = ChangeDetector(sensitivity=options.sensitivity, zones=options.zones, ignore=options.ignore)
        self._chosen: Scene | None = None

    def forget(self) -> None:
        """Choose the next burst whatever it shows."""
        self._chosen = None

    def outline(self) -> Map:
        """The colours of the chosen scene's watched cells, by which two of them can be compared later."""
        assert self._chosen
        return self._chosen.cells[self._detector.watched]

    def choose(self, burst: Sequence[Picture]) -> Picture | None:
        """The picture to caption, or None if the scene is as it was."""
        scene = Scene(burst)
        if self._chosen and not self._detector.changed(scene, self._chosen):
            return None
        self._chosen = scene
        return combine_burst(burst, scene) if self._combine else burst[0]


def same_words(one: str, other: str) -> bool:
    return re.findall(r"\w+", one.casefold()) == re.findall(r"\w+", other.casefold())


def combine_burst(burst: Sequence[Picture], scene: Scene) -> Picture:
    """The burst's first frame without its streaks. What moves stays as it is in that frame, and casts no ghost.

    On a still camera a streak covers a pixel in few frames, so the others show what is behind it. If the camera
    moves, this is the first frame itself.
    """
    first = burst[0]
    if len(burst) < FEWEST_FRAMES or any(picture.shape != first.shape for picture in burst):
        return first
    moving = scene.moving()
    if moving.mean() > _MOST_MOVING or scene.drift() > _MOST_DRIFT:
        return first
    keep = enlarge(dilate(moving.astype(np.float32), 3), (first.shape[1], first.shape[0]))[..., None]
    # Streaks only ever add light (Eq. 4), so each pixel's darker values are the true ones. Their mean has less noise.
    behind = np.mean(ranked(burst)[: len(burst) // 2], 0, np.float32)
    return np.rint(keep * first + (1 - keep) * behind).astype(np.uint8)
