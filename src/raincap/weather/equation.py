"""The heavy-rain model and its inverse. Both work on NumPy arrays and on tensors."""

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.float32]  # [H, W, 3] or [H, W], where 1 is white
Map = TypeVar("Map", bound=Any)


def compose(clean: Map, streaks: Iterable[Map], transmission: Map, light: Map) -> Map:
    """Eq. 4: I = T·(J + ΣS) + (1 − T)·A."""
    return transmission * sum(streaks, clean) + (1 - transmission) * light


def unveil(rainy: Map, transmission: Map, light: Map) -> Map:
    """Eq. 6 solved for R, the scene with its streaks but with no veil."""
    return (rainy - (1 - transmission) * light) / transmission


def invert(rainy: Map, streaks: Map, transmission: Map, light: Map) -> Map:
    """Eq. 8: Ĵ = (I − (1 − T)·A) / T − S."""
    return unveil(rainy, transmission, light) - streaks
