"""Weather on one photo, by preset name and seed."""

import hashlib

import numpy as np
from PIL import Image

from raincap.errors import UsageError
from raincap.media.images import ImageSource, from_float, load_image, to_float
from raincap.weather.equation import Pixels
from raincap.weather.presets import find_preset
from raincap.weather.synthesis import Rendering, Weather, render


def rain_on(
    photo: Image.Image, preset: str, seed: int, depth: Pixels | None = None, *, severity: float = 1.0
) -> tuple[Weather, Rendering]:
    """Draw weather from a preset and render it.

    The draw depends on the seed and the photo's pixels alone. So each photo of a set gets its own rain,
    whatever its name, its place in the set or the process that makes it.
    """
    if seed < 0:
        raise UsageError(f"The seed must not be negative, but is {seed}.")
    if depth is not None:
        depth = np.asarray(depth, np.float32)
        if depth.ndim != 2 or not depth.size or not np.isfinite(depth).all() or depth.min() < 0:
            raise UsageError("depth must be a 2-D array of finite numbers, none of them negative.")
    rng = np.random.default_rng([seed, int.from_bytes(hashlib.sha256(photo.tobytes()).digest()[:8])])
    weather = find_preset(preset)(rng).scaled(severity)
    return weather, render(to_float(photo), weather, rng, depth)


def add_rain(
    image: ImageSource, *, weather: str = "paper", seed: int = 0, depth: Pixels | None = None, severity: float = 1.0
) -> Image.Image:
    """A rainy copy of an image. `depth` is a 2-D array of any size, larger where the scene is farther.

    `severity` multiplies the veil's thickness and the streaks' brightness, and leaves the rest as the seed drew it.
    """
    return from_float(rain_on(load_image(image), weather, seed, depth, severity=severity)[1].rainy)
