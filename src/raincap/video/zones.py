"""Parts of a frame. All places are shares of the upright frame's width and height."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, floor
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from raincap.errors import UsageError

Box = Sequence[float]  # left, top, right, bottom
Cells = NDArray[np.bool_]

WHOLE: Box = (0.0, 0.0, 1.0, 1.0)

_HAIR = 1e-6


@dataclass(frozen=True)
class Zone:
    name: str  # It may be empty.
    polygon: tuple[tuple[float, float], ...]  # its corners, each across and then down

    @classmethod
    def of(cls, shape: Any, name: str = "") -> "Zone":
        """From a box or a list of corners. Raises UsageError if it is neither, or holds nothing."""
        try:
            corners = np.array(shape, float)
        except (TypeError, ValueError):
            corners = np.empty(0)
        if corners.shape == (4,) and (corners[:2] < corners[2:]).all():
            corners = corners[[[0, 1], [2, 1], [2, 3], [0, 3]]]
        within = corners.shape[1:] == (2,) and len(corners) >= 3 and ((corners >= 0) & (corners <= 1)).all()
        if not within or np.linalg.matrix_rank(corners - corners[0]) < 2:
            raise UsageError(
                "a zone is left, top, right, bottom, from 0 to 1, such as 0,0.5,1,1, or in cameras.toml a list of "
                f"corners, such as [[0, 1], [0.5, 0.4], [1, 1]]; not {shape}."
            )
        return cls(name, tuple(map(tuple, corners.tolist())))

    @property
    def box(self) -> Box:
        across, down = zip(*self.polygon, strict=True)
        return min(across), min(down), max(across), max(down)

    def holds(self, across: ArrayLike, down: ArrayLike) -> Cells:
        """Whether each point is inside, by the even-odd rule. One on the frame's edge counts as just within it."""
        x, y = np.broadcast_arrays(*(np.clip(each, _HAIR, 1 - _HAIR) for each in (across, down)))
        inside = np.zeros(x.shape, bool)
        for (x0, y0), (x1, y1) in zip(self.polygon, np.roll(self.polygon, 1, 0), strict=True):
            if y0 != y1:
                inside ^= ((y0 > y) != (y1 > y)) & (x < x0 + (y - y0) * (x1 - x0) / (y1 - y0))
        return inside


def as_zones(given: Any) -> list[Zone]:
    """From a list of shapes or zones, or a table of shapes by their names."""
    if isinstance(given, Mapping):
        return [Zone.of(shape, name) for name, shape in given.items()]
    shapes = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [each if isinstance(each, Zone) else Zone.of(each) for each in shapes]


def covered(zones: Iterable[Zone], size: tuple[int, int]) -> Cells:
    """The cells that any of the zones touches, in a grid of this many columns and rows."""
    cells, within = np.zeros(size[::-1], bool), np.linspace(0.001, 0.999, 4)
    across, down = ((np.arange(count)[:, None] + within) / count for count in size)
    for zone in zones:
        cells |= zone.holds(across, down[..., None, None]).any((1, 3))
        centre = np.mean(zone.polygon, 0) * size  # It may be too small for any of those points.
        cells[int(centre[1]), int(centre[0])] |= not cells.any()
    return cells


def crop(photo: Image.Image, box: Box) -> Image.Image:
    left, top, right, bottom = np.multiply(box, photo.size * 2)
    return photo.crop((floor(left), floor(top), ceil(right), ceil(bottom)))


def named(zones: Sequence[Zone]) -> dict[str, Any]:
    """The corners of each, by its name or else its number."""
    return {zone.name or f"zone {at}": [*map(list, zone.polygon)] for at, zone in enumerate(zones, 1)}
