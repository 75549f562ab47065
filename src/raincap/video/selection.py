"""What is worth a caption, in a file or live: a new scene, with its streaks taken out, and new words for it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from raincap.captioner import Captioner
from raincap.errors import UsageError
from raincap.facts import FAIR, THRESHOLD, Facts
from raincap.media.filters import dilate, enlarge
from raincap.video.frames import Picture
from raincap.video.scenes import FEWEST_FRAMES, ChangeDetector, Scene, ranked

WEATHER_EVERY = 40.0  # seconds

_WAVERING = 0.1  # A probability that crosses the threshold by a smaller step is no news.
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

    def is_new(self, scene: Scene) -> bool:
        if new := not self._chosen or self._detector.changed(scene, self._chosen):
            self._chosen = scene
        return new

    def picture(self, burst: Sequence[Picture], scene: Scene) -> Picture:
        return combine_burst(burst, scene) if self._combine else burst[0]


class WeatherLog:
    """Rain, fog and dusk are by design no change of scene, so the weather is read by the clock."""

    def __init__(self, captioner: Captioner) -> None:
        self._captioner, self._told = captioner, Facts({})
        self.facts, self.read_at = self._told, -math.inf

    def turned(self, frame: Picture, seconds: float) -> bool:
        """Whether it is time to read it again, and it is not as it was last told."""
        if abs(seconds - self.read_at) < WEATHER_EVERY:
            return False
        self.facts, self.read_at, told = self._captioner.read_weather(Image.fromarray(frame)), seconds, self._told.tags
        pairs = [(now, told[tag]) for tag, now in self.facts.tags.items() if tag in told]
        return any((now >= THRESHOLD) != (then >= THRESHOLD) and abs(now - then) >= _WAVERING for now, then in pairs)

    def told(self, facts: Facts, seconds: float) -> None:
        """A caption has told this weather. It may be of an earlier frame than the last that was read."""
        self._told = facts
        if not seconds < self.read_at <= seconds + WEATHER_EVERY:
            self.facts, self.read_at = facts, seconds


def with_its_weather(captioner: Captioner, frame: Picture, combined: Picture) -> tuple[Image.Image, Facts]:
    """The picture to caption, and its weather. That is the frame as it came, if the weather went with the streaks."""
    photo, clean = Image.fromarray(frame), Image.fromarray(combined)
    facts = captioner.read_weather(photo)
    stays = combined is frame or facts.weather == FAIR or captioner.read_weather(clean).weather == facts.weather
    return clean if stays else photo, facts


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
