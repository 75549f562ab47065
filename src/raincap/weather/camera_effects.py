"""What a camera adds to the weather, in the order that light meets it."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from raincap.weather.equation import Pixels
from raincap.weather.image_ops import bands, blur, photo_scale, resize, shrunk

_JPEG_MAX_SIDE = 65_500


@dataclass(frozen=True)
class Camera:
    lens_drops: int = 0
    blur: float = 0.0  # standard deviation, in pixels at 720×480
    noise: float = 0.0  # standard deviation, where 1 is white
    shrink: float = 1.0  # the photo is made this many times smaller, then enlarged again
    jpeg: int | None = None  # quality

    def record(self, scene: Pixels, rng: np.random.Generator) -> Pixels:
        """The scene as this camera stores it: clipped, and rounded to 8 bits."""
        return np.divide(self.levels(scene, rng), 255, dtype=np.float32)

    def levels(self, scene: Pixels, rng: np.random.Generator) -> NDArray[np.uint8]:
        height, width = scene.shape[:2]
        if self.lens_drops:
            scene = _through_drops(scene, self.lens_drops, rng)
        scene = blur(scene, self.blur * photo_scale(height, width))
        if self.noise:
            scene = scene + self.noise * rng.standard_normal(scene.shape, dtype=np.float32)
        if self.shrink > 1:
            scene = resize(resize(scene, *shrunk(height, width, self.shrink)), height, width)
        stored = np.empty(scene.shape, np.uint8)
        for rows in bands(height, width):
            stored[rows] = np.rint(scene[rows].clip(0, 1) * 255)
        if self.jpeg is not None and max(height, width) <= _JPEG_MAX_SIDE:
            _, encoded = cv2.imencode(".jpg", stored[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, self.jpeg])
            stored = cv2.imdecode(encoded, cv2.IMREAD_COLOR)[..., ::-1]
        return stored


def _through_drops(scene: Pixels, count: int, rng: np.random.Generator) -> Pixels:
    """Each drop is a small lens, out of focus, that shows its surroundings upside down."""
    height, width = scene.shape[:2]
    rows, columns = shrunk(height, width, photo_scale(height, width) * 4)
    small = resize(scene, rows, columns)
    y, x = np.mgrid[:rows, :columns].astype(np.float32)
    seen_y, seen_x, cover = y.copy(), x.copy(), np.zeros_like(y)
    for _ in range(count):
        row, column, radius = rng.uniform(0, rows), rng.uniform(0, columns), rng.uniform(1.5, 7)
        inside = np.hypot((y - row) / 1.2, x - column) < radius
        seen_y[inside], seen_x[inside] = 3 * row - 2 * y[inside], 3 * column - 2 * x[inside]
        cover[inside] = rng.uniform(0.5, 0.95)
    seen = cv2.remap(small, seen_x, seen_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    alpha = resize(blur(cover, 0.7), height, width)[..., None]
    through = resize(blur(seen, 0.9), height, width)
    for band in bands(height, width):
        through[band] = scene[band] + alpha[band] * (through[band] + 0.06 - scene[band])
    return through
