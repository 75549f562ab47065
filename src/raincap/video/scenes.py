"""Telling a change of scene, and movement, from falling rain.

Behind a thick veil a whole scene spans a few grey levels, and a streak in front of it a hundred. So nothing here is
a threshold on brightness. Rain is known by being thin, bright and new in every frame, and a difference is measured
against the contrast around it.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import combinations
from math import log
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raincap.errors import UsageError
from raincap.media.filters import Map, blur, dilate, enlarge, shrink
from raincap.video.frames import Picture
from raincap.video.zones import WHOLE, Cells, as_zones, covered

FEWEST_FRAMES = 3  # in which rain can be told from what stays

_SKETCH, _FINE, _CELLS = (160, 120), (80, 60), (40, 30)
_CODEC_NOISE = 0.6  # grey levels by which compression alone moves a cell
_LONE_RAIN = 0.8  # the share of a lone frame's thin detail that is taken for rain
_CHANGED_SHARE = 0.03  # of the cells
_PLAIN_FIGURE, _FAINT_FIGURE = 7.0, 5.0  # times the noise
_FEW_CELLS = 6
_BLOB_NOISE = 0.3  # grey levels by which compression alone moves a blob
_STEADY = 0.1  # the share of the contrast around it by which a blob may change with the light or a tremble
_LONE_BLOBS = 0.5  # the share of a lone frame's rain that shows in its blobs
_STRIDE = 7  # fine cells that a far person may cross during a burst


class Scene:
    """A burst as a coarse grid of colours with the rain taken out, and how much rain still shakes each cell."""

    def __init__(self, burst: Sequence[Picture]) -> None:
        sketches = np.stack([shrink(picture, _SKETCH) for picture in burst])
        solid = np.stack([dilate(-dilate(-each, 3), 3) for each in sketches])  # An opening drops what is thin.
        self.fine = np.stack([shrink(each, _FINE) for each in solid])
        self.history = np.stack([shrink(each, _CELLS) for each in self.fine])  # [N, rows, columns, 3]
        self.solid, thin = solid, sketches - solid
        if len(burst) > 1:
            self.rain = _spread(shrink(_flicker(thin), _CELLS), 1.5)
            # Rain shakes the cells no more than it does the thin detail. More is movement, and must not hide a change.
            self.noise = np.minimum(_spread(_flicker(self.history), 1.5), self.rain)
        else:  # In a lone frame, streaks cannot be told from texture.
            self.rain = self.noise = _LONE_RAIN * _spread(shrink(_power(thin[0]), _CELLS), 1.5)
        # The median is steadier than the first frame, but may only stray from it as far as rain explains.
        first, reach = self.history[0], 4 * self.noise[..., None]
        self.cells = _median(self.history).clip(first - reach, first + reach)

    def moving(self) -> Cells:
        """The cells that change during the burst by more than rain explains."""
        strayed = _spread(_power(self.history - self.cells).max(0), 0.7)
        return strayed > 3 * self.rain + 2 * _CODEC_NOISE

    def layout(self) -> Map:
        """Its broad shapes and colours, of unit length, so that the product of two is their correlation."""
        broad = shrink(self.cells, (8, 6)).ravel()
        return (broad - broad.mean()) / (np.linalg.norm(broad - broad.mean()) + 1e-6)

    def drift(self) -> float:
        """How much more the burst's ends differ than neighbours do: 1 for rain, and more if the camera moves."""
        ends = np.abs(self.solid[-1] - self.solid[0]).mean()
        return float(ends / (np.abs(np.diff(self.solid, axis=0)).mean() + 0.1))


class ChangeDetector:
    """Says whether two scenes differ within `zones` (by default the whole frame) and outside `ignore`.

    `sensitivity` runs from 0, for large changes only, to 1. Raises UsageError for a setting that makes no sense.
    """

    def __init__(self, *, sensitivity: float = 0.5, zones: Any = (), ignore: Any = ()) -> None:
        if not 0 <= sensitivity <= 1:
            raise UsageError(f"sensitivity must be from 0 to 1, not {sensitivity}.")
        self._caution = 4 ** (0.5 - sensitivity)
        self.watched = covered(as_zones(zones or [WHOLE]), _CELLS) & ~covered(as_zones(ignore), _CELLS)
        if not self.watched.any():
            raise UsageError("the ignored zones leave nothing to watch.")
        self._inside = inside = self.watched.repeat(2, 0).repeat(2, 1)  # the same in fine cells
        self._blobs = lru_cache(4)(lambda scene: _blobs(scene.fine, inside))  # The earlier scene is seldom a new one.

    def changed(self, scene: Scene, earlier: Scene) -> bool:
        """Either the pattern of a wide area is new, or a small figure has come or gone."""
        differing, figures = self._compare(scene, earlier)
        wide = min(self._caution**2 * _CHANGED_SHARE * differing.size, self.watched.sum() / 2)
        return bool(differing.sum() >= wide or figures.max() >= self._caution * _PLAIN_FIGURE)

    def stirred(self, scene: Scene, earlier: Scene, within: Cells) -> Cells:
        """Where anything may have come or gone. It takes less than `changed`, since a detector has the last word."""
        differing, figures = self._compare(scene, earlier)
        differing, faint = differing & within, (shrink(figures, _CELLS) >= self._caution * _FAINT_FIGURE) & within
        return faint | differing if differing.sum() >= self._caution**2 * _FEW_CELLS else faint

    def _compare(self, scene: Scene, earlier: Scene) -> tuple[Cells, Map]:
        """The cells whose pattern is new, and how far small figures stand out.

        Exposure and the veil's thickness are no part of the pattern: `gain` brings the earlier scene to this one's.
        """
        watched = self.watched
        now, then = _details([scene.cells, earlier.cells], watched, 3)
        contrast_now, contrast_then = (_spread(_power(each), 3) + 1e-3 for each in (now, then))
        gain = float(np.clip(np.median((contrast_now / contrast_then)[watched]), 0.5, 2))
        contrast = np.maximum(np.minimum(contrast_now, gain * contrast_then), 0.3 * np.median(contrast_now[watched]))
        allowed = np.sqrt((0.6 * contrast) ** 2 + (1.5 * np.maximum(scene.noise, earlier.noise)) ** 2 + _CODEC_NOISE**2)
        differing = watched & (_spread(_power(now - gain * then), 0.8) > allowed)
        return differing, self._figures(scene, earlier, contrast, gain)

    def _figures(self, scene: Scene, earlier: Scene, contrast: Map, gain: float) -> Map:
        """How far a small figure that has come or gone stands out at each place, in units of the noise around it."""
        then, now = gain * self._blobs(earlier), self._blobs(scene)
        came, went = np.sqrt(_power(now - _median(then))), np.sqrt(_power(then - _median(now)))
        usual = np.median(came[:, self._inside])
        if min(len(now), len(then)) >= FEWEST_FRAMES:
            # A walker shakes one burst and rain shakes both, so the calmer of the two shows the rain.
            rain = np.minimum(_spread(_flicker(now), 4), _spread(_flicker(then), 4))
        else:
            rain = _LONE_BLOBS * enlarge(np.maximum(scene.rain, earlier.rain), _FINE)
        light = (_STEADY + 2 * abs(log(gain))) * enlarge(contrast, _FINE)  # One gain never fits a whole scene.
        noise = np.sqrt(np.maximum(rain, usual) ** 2 + light**2 + _BLOB_NOISE**2)
        return np.maximum(_lasting(came / noise), _lasting(went / noise))


def ranked(frames: Iterable[NDArray[Any]]) -> list[NDArray[Any]]:
    """Each pixel's values from lowest to highest. Swapping whole frames is far faster than np.sort across them."""
    ranks = list(frames)
    for low, high in combinations(range(len(ranks)), 2):
        ranks[low], ranks[high] = np.minimum(ranks[low], ranks[high]), np.maximum(ranks[low], ranks[high])
    return ranks


def _details(frames: Iterable[Map], watched: Cells, reach: float) -> list[Map]:
    """In each frame, how each watched cell differs from the watched ones around it. Nothing leaks in from others."""
    weight = np.dstack([watched] * 3).astype(np.float32)
    around: Map = np.maximum(blur(weight, reach), 1e-6)
    return [(each - blur(each * weight, reach) / around) * weight for each in frames]


def _blobs(frames: Map, watched: Cells) -> Map:
    """What each frame holds that is about the size and shape of a far person."""
    return np.stack([blur(each, across=1, down=2) for each in _details(frames, watched, 5)])


def _power(colours: Map) -> Map:
    """The mean square of the three channels. NumPy's own mean is slow over so short an axis."""
    squares = np.square(colours)
    return (squares[..., 0] + squares[..., 1] + squares[..., 2]) / 3


def _median(frames: Iterable[NDArray[Any]]) -> Map:
    ranks = ranked(frames)
    return (ranks[(len(ranks) - 1) // 2] + ranks[len(ranks) // 2]) / 2


def _lasting(frames: Map) -> Map:
    """The highest value that most frames reach near each place. A person walks on, and a streak is gone."""
    return _median(dilate(each, _STRIDE) for each in frames)


def _flicker(frames: Map) -> Map:
    """The variance of each pixel, from one frame to the next."""
    return _power(np.diff(frames, axis=0)).mean(0) / 2


def _spread(squares: Map, reach: float) -> Map:
    """The root of a local mean of squares."""
    return np.sqrt(blur(squares, reach))
