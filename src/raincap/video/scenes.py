"""Telling a change of scene, and movement, from falling rain.

Behind a thick veil a whole scene spans a few grey levels, and a streak in front of it a hundred. So nothing here is
a threshold on brightness. Rain is known by being thin, bright and new in every frame, and a difference is measured
against the contrast around it.
"""

from collections.abc import Sequence
from math import ceil, floor, log

import cv2
import numpy as np
from numpy.typing import NDArray

from raincap.errors import UsageError
from raincap.video.frames import Picture

Map = NDArray[np.float32]
Cells = NDArray[np.bool_]
Zone = Sequence[float]  # left, top, right, bottom, as shares of the upright frame's width and height

_SKETCH, _FINE, _CELLS = (160, 120), (80, 60), (40, 30)
_CODEC_NOISE = 0.6  # grey levels by which compression alone moves a cell
_LONE_RAIN = 0.8  # the share of a lone frame's thin detail that is taken for rain
_CHANGED_SHARE = 0.03  # of the cells
_PLAIN_FIGURE = 7.0  # times the noise
_BLOB_NOISE = 0.3  # grey levels by which compression alone moves a blob
_STEADY = 0.1  # the share of the contrast around it by which a blob may change with the light or a tremble
_LONE_BLOBS = 0.5  # the share of a lone frame's rain that shows in its blobs
_STRIDE = 7  # fine cells that a far person may cross during a burst
_FEWEST_FRAMES = 3


class Scene:
    """A burst as a coarse grid of colours with the rain taken out, and how much rain still shakes each cell."""

    def __init__(self, burst: Sequence[Picture]) -> None:
        sketches = np.stack([_shrink(picture.astype(np.float32), _SKETCH) for picture in burst])
        solid = np.stack([cv2.morphologyEx(each, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8)) for each in sketches])
        self.history = np.stack([_shrink(each, _CELLS) for each in solid])  # [N, rows, columns, 3]
        self.fine = np.stack([_shrink(each, _FINE) for each in solid])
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

    def changed_cells(self, earlier: "Scene", watched: Cells) -> Cells:
        """The cells in which the pattern differs. Exposure and the veil's thickness are no part of it."""
        now, then, contrast, _ = self._beside(earlier, watched)
        difference = _spread(np.square(now - then).mean(2), 0.8)
        allowed = np.sqrt((0.6 * contrast) ** 2 + (1.5 * np.maximum(self.noise, earlier.noise)) ** 2 + _CODEC_NOISE**2)
        return watched & (difference > allowed)

    def figure(self, earlier: "Scene", watched: Cells) -> float:
        """How far the plainest small figure that has come or gone stands out, in units of the noise around it."""
        _, _, contrast, gain = self._beside(earlier, watched)
        inside = cv2.resize(watched.astype(np.float32), _FINE, interpolation=cv2.INTER_NEAREST) > 0
        now, then = _blobs(self.fine, inside), gain * _blobs(earlier.fine, inside)
        came, went = _size(now - np.median(then, 0)), _size(then - np.median(now, 0))
        usual = np.median(came[:, inside])
        if min(len(now), len(then)) >= _FEWEST_FRAMES:
            # A walker shakes one burst and rain shakes both, so the calmer of the two shows the rain.
            rain = np.minimum(_spread(_flicker(now), 4), _spread(_flicker(then), 4))
        else:
            rain = _LONE_BLOBS * cv2.resize(np.maximum(self.rain, earlier.rain), _FINE)
        light = (_STEADY + 2 * abs(log(gain))) * cv2.resize(contrast, _FINE)  # One gain never fits a whole scene.
        noise = np.sqrt(np.maximum(rain, usual) ** 2 + light**2 + _BLOB_NOISE**2)
        return max(_lasting(each / noise) for each in (came, went))

    def _beside(self, earlier: "Scene", watched: Cells) -> tuple[Map, Map, Map, float]:
        """Both scenes' detail at this one's exposure, the contrast that they share, and the gain from the earlier."""
        now, then = _detail(self.cells, watched, 3), _detail(earlier.cells, watched, 3)
        contrast_now, contrast_then = (_spread(np.square(each).mean(2), 3) + 1e-3 for each in (now, then))
        gain = float(np.clip(np.median((contrast_now / contrast_then)[watched]), 0.5, 2))
        contrast = np.maximum(np.minimum(contrast_now, gain * contrast_then), 0.3 * np.median(contrast_now[watched]))
        return now, gain * then, contrast, gain

    def moving(self) -> Cells:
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
        """Either the pattern of a wide area is new, or a small figure has come or gone."""
        caution = 4 ** (0.5 - self._sensitivity)
        wide = caution**2 * _CHANGED_SHARE * self._watched.size
        if scene.changed_cells(earlier, self._watched).sum() >= min(wide, self._watched.sum() / 2):
            return True
        return scene.figure(earlier, self._watched) >= caution * _PLAIN_FIGURE


def _covered(zones: Sequence[Zone]) -> Cells:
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


def _detail(cells: Map, watched: Cells, reach: float) -> Map:
    """How each watched cell differs from the watched ones around it. Nothing leaks in from the others."""
    weight = watched.astype(np.float32)
    total, weights = (cv2.GaussianBlur(each, (0, 0), reach) for each in (cells * weight[..., None], weight))
    return (cells - total / np.maximum(weights, 1e-6)[..., None]) * weight[..., None]


def _blobs(frames: Map, watched: Cells) -> Map:
    """What each frame holds that is about the size and shape of a far person."""
    return np.stack([cv2.GaussianBlur(_detail(each, watched, 5), (0, 0), sigmaX=1, sigmaY=2) for each in frames])


def _size(colours: Map) -> Map:
    return np.sqrt(np.square(colours).mean(-1))


def _lasting(frames: Map) -> float:
    """The highest value that most frames reach near one place. A person walks on, and a streak is gone."""
    return float(np.median([cv2.dilate(each, np.ones((_STRIDE, _STRIDE), np.uint8)) for each in frames], 0).max())


def _flicker(frames: Map) -> Map:
    """The variance of each pixel, from one frame to the next."""
    return np.square(np.diff(frames, axis=0)).mean((0, 3)) / 2


def _spread(squares: Map, reach: float) -> Map:
    """The root of a local mean of squares."""
    return np.sqrt(cv2.GaussianBlur(squares, (0, 0), reach))
