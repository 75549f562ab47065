"""The layers S of Eq. 4. Angles are degrees from vertical, and lengths are pixels at 720×480."""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np

from raincap.weather.equation import Pixels
from raincap.weather.image_ops import blur, photo_scale, resize, shrunk, smooth_noise

_SUBPIXEL_BITS = 4


@dataclass(frozen=True)
class NoiseStreaks:
    """The paper's streaks (section 4.2): clipped Gaussian noise under a motion filter."""

    angle: float = 0.0
    length: float = 40.0
    mean: float = -0.9
    variance: float = 0.85
    gain: float = 1.8
    grain: float = 1.0  # width of a streak in pixels

    def scaled(self, severity: float) -> "NoiseStreaks":
        return replace(self, gain=self.gain * severity)

    def draw(self, height: int, width: int, rng: np.random.Generator) -> Pixels:
        # A streak cannot be thinner than a pixel, so a small photo keeps the grain and shortens the length.
        rows, columns = shrunk(height, width, self.grain * max(1, photo_scale(height, width)))
        noise = rng.standard_normal((rows, columns), dtype=np.float32) * math.sqrt(self.variance) + self.mean
        kernel = _motion_filter(self.length * photo_scale(rows, columns), self.angle)
        layer = cv2.filter2D(noise.clip(0, 1), -1, kernel).clip(0, None)
        return resize(layer * self.gain, height, width)


@dataclass(frozen=True)
class Particles:
    """Drops or flakes near enough to be seen one by one."""

    angle: float = 0.0
    length: float = 40.0
    thickness: float = 1.5
    cover: float = 0.05  # share of the photo that they would cover if none overlapped
    brightness: float = 0.6
    spread: float = 3.0  # standard deviation of their angles
    defocus: float = 0.5

    def scaled(self, severity: float) -> "Particles":
        return replace(self, brightness=self.brightness * severity)

    def draw(self, height: int, width: int, rng: np.random.Generator) -> Pixels:
        rows, columns = shrunk(height, width, photo_scale(height, width) / 2)
        scale = photo_scale(rows, columns)
        length, thickness = self.length * scale, max(1, round(self.thickness * scale))
        count = math.ceil(self.cover * rows * columns / ((length + thickness) * (thickness + 0.5)))
        centres = rng.random((count, 2)) * (columns, rows)
        angles = np.radians(rng.normal(self.angle, self.spread, count))
        reach = np.stack([np.sin(angles), np.cos(angles)], 1) * length * rng.uniform(0.2, 0.8, (count, 1))
        ends = (np.stack([centres - reach, centres + reach], 1) * 2**_SUBPIXEL_BITS).astype(np.int32)
        canvas = np.zeros((rows, columns), np.uint8)
        for shade, group in zip((60, 110, 175, 255), np.array_split(ends, 4), strict=True):
            cv2.polylines(canvas, list(group), False, shade, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)
        # A falling drop wobbles, so its streak brightens and fades along its length.
        flicker = 0.55 + 0.6 * smooth_noise(rows, columns, 48, rng)
        layer = blur(canvas * flicker * np.float32(self.brightness / 255), self.defocus * scale)
        return resize(layer, height, width)


StreakLayer = NoiseStreaks | Particles


def _motion_filter(length: float, angle: float) -> Pixels:
    """An anti-aliased line through the centre, summing to 1."""
    half = max(length - 1, 0) / 2
    sin, cos = math.sin(math.radians(angle)), math.cos(math.radians(angle))
    down, across = math.ceil(half * abs(cos)) + 1, math.ceil(half * abs(sin)) + 1
    y, x = np.mgrid[-down : down + 1, -across : across + 1]
    distance = np.hypot(x * cos - y * sin, np.maximum(np.abs(x * sin + y * cos) - half, 0))
    line = np.maximum(1 - distance, 0)
    return (line / line.sum()).astype(np.float32)
