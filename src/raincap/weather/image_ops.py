"""Small image operations that the parts of the weather share."""

import math
from collections.abc import Iterator

import cv2
import numpy as np

from raincap.weather.equation import Pixels

REFERENCE_AREA = 720 * 480  # Lengths are in pixels of a photo this large, and scale with the photo.
_BAND = 1 << 20  # pixels


def photo_scale(height: int, width: int) -> float:
    return math.sqrt(height * width / REFERENCE_AREA)


def bands(height: int, width: int) -> Iterator[slice]:
    """A photo's rows, a few at a time, so that arithmetic on a large one takes little memory."""
    step = max(1, _BAND // width)
    return (slice(top, top + step) for top in range(0, height, step))


def resize(image: Pixels, height: int, width: int) -> Pixels:
    shrinking = height * width < image.shape[0] * image.shape[1]
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR)


def shrunk(height: int, width: int, factor: float) -> tuple[int, int]:
    """The size divided by `factor`, never larger than it was and never empty."""
    factor = max(factor, 1)
    return max(1, round(height / factor)), max(1, round(width / factor))


def blur(image: Pixels, sigma: float) -> Pixels:
    return cv2.GaussianBlur(image, (0, 0), sigma) if sigma > 0 else image


def smooth_noise(height: int, width: int, cells: int, rng: np.random.Generator) -> Pixels:
    """A smooth random field, about 0 to 1, with `cells` bumps along each side."""
    coarse = rng.random((cells, cells), dtype=np.float32)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)
