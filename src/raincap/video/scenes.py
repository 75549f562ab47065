"""Telling a change of scene, and movement, from falling rain.

Behind a thick veil a whole scene spans a few grey levels, and a streak in front of it a hundred. So nothing here is
a threshold on brightness. Rain is known by being thin, bright and new in every frame, and a difference is measured
against the contrast around it.
"""

from collections.abc import Sequence
from math import ceil, floor

import cv2
import numpy as np
from numpy.typing import NDArray

from raincap.errors import UsageError
from raincap.video.frames import Picture

Map = NDArray[np.float32]
Zone = Sequence[float]  # left, top, right, bottom, as shares of the upright frame's width and height

_SKETCH, _CELLS = (160, 120), (40, 30)
_CODEC_NOISE = 0.6  # grey levels by which compression alone moves a cell
_LONE_RAIN = 0.8  # the share of a lone frame's thin detail that is taken for rain
_CHANGED_SHARE = 0.03  # of the cells


class Scene:
    """A burst as a coarse grid of colours with the rain taken out, and how much rain still shakes each cell."""

    def __init__(self, burst: Sequence[Picture]) -> None:
        sketches = np.stack([_shrink(picture.astype(np.float32), _SKETCH) for picture in burst])
        solid = np.stack([cv2.morphologyEx(each, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8)) for each in sketches])
        self.history = np.stack([_shrink(each, _CELLS) for each in solid])  # [N, rows, columns, 3]
        self.solid, thin = solid, sketches - solid
        if len(burst) > 1:
            self.rain = _spread(_shrink(_flicker(thin), _CELLS), 1.5)
            # Rain shakes the cells no more than it does the thin detail. More is movement, and must not hide a change.
            self.noise = np.minimum(_spread(_flicker(self.history), 1.5), self.rain)
        else:  # In a lone frame, streaks cannot be told from texture.
            self.rain = self.noise = _LONE_RAIN * _spread(_shrink(np.square(thin[0]).mean(2), _CELLS), 1.5)
        # The median is steadier than the first frame, but may only stray from it as far as rain explains.
        first, reach = self.history[0], 4 * self.noise[..., None]
        self.cells = np.median(self.history, 0).clip(first - reach, first + reach)

    def differs_from(self, earlier: "Scene") -> bool:
        return ChangeDetector().changed(self, earlier)

    def changed_cells(self, earlier: "Scene") -> NDArray[np.bool_]:
        """The cells in which the pattern differs. Exposure and the veil's thickness are no part of it."""
        now, then = _detail(self.cells), _detail(earlier.cells)
        contrast_now, contrast_then = (_spread(np.square(each).mean(2), 3) + 1e-3 for each in (now, then))
        gain = float(np.clip(np.median(contrast_now / contrast_then), 0.5, 2))
        difference = _spread(np.square(now - gain * then).mean(2), 0.8)
        contrast = np.maximum(np.minimum(contrast_now, gain * contrast_then), 0.3 * np.median(contrast_now))
        allowed = np.sqrt((0.6 * contrast) ** 2 + (1.5 * np.maximum(self.noise, earlier.noise)) ** 2 + _CODEC_NOISE**2)
        return difference > allowed

    def moving(self) -> NDArray[np.bool_]:
        """The cells that change during the burst by more than rain explains."""
        strayed = _spread(np.square(self.history - self.cells).mean(3).max(0), 0.7)
        return strayed > 3 * self.rain + 2 * _CODEC_NOISE

    def drift(self) -> float:
        """How much more the burst's ends differ than neighbours do: 1 for rain, and more if the camera moves."""
        ends = np.abs(self.solid[-1] - self.solid[0]).mean()
        return float(ends / (np.abs(np.diff(self.solid, axis=0)).mean() + 0.1))


class ChangeDetector:
    """Says whether two scenes differ within `zones` (by default the whole frame) and outside `ignore`.

    `sensitivity` runs from 0, for large changes only, to 1. Raises UsageError for a setting that makes no sense.
    """

    def __init__(self, *, sensitivity: float = 0.5, zones: Sequence[Zone] = (), ignore: Sequence[Zone] = ()) -> None:
        if not 0 <= sensitivity <= 1:
            raise UsageError(f"sensitivity must be from 0 to 1, not {sensitivity}.")
        self._sensitivity = sensitivity
        self._watched = _covered(zones or [(0, 0, 1, 1)]) & ~_covered(ignore)
        if not self._watched.any():
            raise UsageError("the ignored zones leave nothing to watch.")

    def changed(self, scene: Scene, earlier: Scene) -> bool:
        return bool(
            scene.changed_cells(earlier)[self._watched].mean() >= _CHANGED_SHARE * 16 ** (0.5 - self._sensitivity)
        )


def _covered(zones: Sequence[Zone]) -> NDArray[np.bool_]:
    """The cells that any of the zones touches."""
    (columns, rows), cells = _CELLS, np.zeros(_CELLS[::-1], bool)
    for zone in zones:
        try:
            left, top, right, bottom = zone
            sound = 0 <= left < right <= 1 and 0 <= top < bottom <= 1
        except (TypeError, ValueError):
            sound = False
        if not sound:
            raise UsageError(f"a zone is left, top, right, bottom, from 0 to 1, such as 0,0.5,1,1; not {zone}.")
        cells[floor(top * rows) : ceil(bottom * rows), floor(left * columns) : ceil(right * columns)] = True
    return cells


def _shrink(image: Map, size: tuple[int, int]) -> Map:
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def _detail(cells: Map) -> Map:
    return cells - cv2.GaussianBlur(cells, (0, 0), 3)


def _flicker(frames: Map) -> Map:
    """The variance of each pixel, from one frame to the next."""
    return np.square(np.diff(frames, axis=0)).mean((0, 3)) / 2


def _spread(squares: Map, reach: float) -> Map:
    """The root of a local mean of squares."""
    return np.sqrt(cv2.GaussianBlur(squares, (0, 0), reach))
