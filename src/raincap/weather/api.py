"""Weather on one photo, by preset name and seed."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from raincap.errors import UsageError
from raincap.media.images import ImageSource, load_image, to_float
from raincap.weather.equation import Pixels
from raincap.weather.image_ops import bands
from raincap.weather.presets import find_preset
from raincap.weather.synthesis import Rendering, Sky, draw_sky


def seed_of(photo: Image.Image) -> int:
    return int.from_bytes(hashlib.sha256(photo.tobytes()).digest()[:8])


class Shower:
    """A preset's weather on one photo, made a band of rows at a time, for photos of any size.

    The draw depends on the seed and the photo's pixels alone. So each photo of a set gets its own rain,
    whatever its name, its place in the set or the process that makes it.
    """

    def __init__(
        self, photo: Image.Image, preset: str, seed: int, depth: Pixels | None = None, *, severity: float = 1.0
    ) -> None:
        if seed < 0:
            raise UsageError(f"The seed must not be negative, but is {seed}.")
        if depth is not None:
            depth = np.asarray(depth, np.float32)
            if depth.ndim != 2 or not depth.size or not np.isfinite(depth).all() or depth.min() < 0:
                raise UsageError("depth must be a 2-D array of finite numbers, none of them negative.")
        rng = np.random.default_rng([seed, seed_of(photo)])
        self.photo = photo
        self.sky: Sky = draw_sky(to_float(photo), find_preset(preset)(rng).scaled(severity), rng, depth)
        self.bands = list(bands(photo.height, photo.width))

    def parts(self, rows: slice) -> Rendering:
        """Those rows, before the camera's effects."""
        box = (0, rows.start, self.photo.width, min(rows.stop, self.photo.height))
        return self.sky.over(to_float(self.photo.crop(box)), rows)

    def gather(self, band: Callable[[slice], NDArray[Any]]) -> NDArray[Any]:
        """The whole of an array, from a function that gives its rows."""
        kind = band(slice(0, 1))
        whole = np.empty((self.photo.height, *kind.shape[1:]), kind.dtype)
        for rows in self.bands:
            whole[rows] = band(rows)
        return whole

    def photograph(self) -> Image.Image:
        """The rainy photo. This ends the shower, to make room for the camera's effects."""
        camera, rng = self.sky.weather.camera, self.sky.for_camera
        return Image.fromarray(camera.levels(self._last_scene(), rng))

    def _last_scene(self) -> Pixels:
        scene = self.gather(lambda rows: self.parts(rows).rainy)
        del self.sky
        return scene


def add_rain(
    image: ImageSource, *, weather: str = "paper", seed: int = 0, depth: Pixels | None = None, severity: float = 1.0
) -> Image.Image:
    """A rainy copy of an image. `depth` is a 2-D array of any size, larger where the scene is farther.

    `severity` multiplies the veil's thickness and the streaks' brightness, and leaves the rest as the seed drew it.
    """
    return Shower(load_image(image), weather, seed, depth, severity=severity).photograph()
