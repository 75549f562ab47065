"""Depth from inverse depth, or with no download from a guess that follows the photo's edges. 1 is the farthest."""

import cv2
import numpy as np

from raincap.weather.equation import Pixels
from raincap.weather.image_ops import blur, resize, smooth_noise

RECOMMENDED_MODEL = "depth-anything/Depth-Anything-V2-Small-hf"

_GRID = 96
_NEAREST = 0.1  # Inverse depth has no unit, so its nearest point is put at this share of its farthest.


def prior_depth(clean: Pixels, rng: np.random.Generator) -> Pixels:
    """Ground that recedes to a horizon, with each region of like colour standing upright on it."""
    small = resize(clean, _GRID, _GRID)
    return _finish(_standing_regions(small, rng), rng.uniform(0.1, 0.3), small, clean)


def varied_depth(clean: Pixels, rng: np.random.Generator) -> Pixels:
    """A blend of unlike guesses, so that a restorer in training cannot learn any one of them by heart."""
    small = resize(clean, _GRID, _GRID)
    y, x = np.mgrid[-1 : 1 : _GRID * 1j, -1 : 1 : _GRID * 1j].astype(np.float32)
    guesses = [
        _standing_regions(small, rng),
        rng.normal(0, 0.5) * x - rng.normal(1, 0.6) * y,
        smooth_noise(_GRID, _GRID, int(rng.integers(2, 7)), rng),
        np.hypot(x - rng.normal(0, 0.3), y - rng.normal(0, 0.3)) * rng.choice([1, 1, -1]),
        blur(small.min(2), rng.uniform(0.5, 5)),
    ]
    weights = rng.dirichlet([0.8, 0.7, 0.4, 0.2, 0.2])
    blend = np.tensordot(weights, [_stretch(guess) for guess in guesses], 1)
    shaped = _stretch(blend) ** rng.uniform(0.6, 1.8)
    return _finish(shaped.astype(np.float32), rng.uniform(0.15, 1) ** 2, small, clean)


def from_inverse(inverse: Pixels) -> Pixels:
    """Depth from inverse depth of unknown scale and offset."""
    nearness = (inverse - inverse.min()) / max(float(np.ptp(inverse)), 1e-12)
    return (1 / (1 + (1 / _NEAREST - 1) * nearness)).astype(np.float32)


def _standing_regions(small: Pixels, rng: np.random.Generator) -> Pixels:
    y, x = np.mgrid[0 : 1 : _GRID * 1j, 0 : 1 : _GRID * 1j].astype(np.float32)
    ground = np.clip((1 - y) / rng.uniform(0.6, 1.0), 0, 1).ravel()
    points = np.dstack([blur(small, 1.5), 0.6 * x, 0.6 * y]).reshape(-1, 5)
    seeds = points[rng.choice(len(points), 12, replace=False)]
    region = ((seeds**2).sum(1) - 2 * np.einsum("nc,kc->nk", points, seeds)).argmin(1)
    middle = np.bincount(region, ground, len(seeds)) / np.bincount(region, minlength=len(seeds)).clip(1)
    upright = middle * rng.uniform(0.5, 1.1, len(seeds))
    return (0.35 * ground + 0.65 * upright[region]).reshape(_GRID, _GRID).astype(np.float32)


def _stretch(field: np.ndarray) -> np.ndarray:
    return (field - field.min()) / max(np.ptp(field), 1e-6)


def _finish(coarse: Pixels, nearest: float, small: Pixels, clean: Pixels) -> Pixels:
    """Enlarge with a fast guided filter, so that depth changes where the photo does."""

    def mean(field: np.ndarray) -> Pixels:
        return cv2.blur(field, (7, 7))

    guide = cv2.cvtColor(small, cv2.COLOR_RGB2GRAY)
    slope = (mean(guide * coarse) - mean(guide) * mean(coarse)) / (mean(guide**2) - mean(guide) ** 2 + 3e-3)
    offset = mean(coarse) - slope * mean(guide)
    size = clean.shape[:2]
    depth = resize(mean(slope), *size) * cv2.cvtColor(clean, cv2.COLOR_RGB2GRAY) + resize(mean(offset), *size)
    return (1 - (1 - nearest) * _stretch(-depth)).astype(np.float32)
