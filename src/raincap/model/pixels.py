"""From photos to arrays [1, 3, H, W] in 0..1, and whether a photo has anything in it."""

import numpy as np
from PIL import Image

from raincap.media.images import to_float

_LEAST_CONTRAST = 0.2  # grey levels
_LEAST_SLOPE = 0.38  # On training photos in heavy weather it stays above 0.45; noise has 0.25 to 0.31.


def to_square(photo: Image.Image, side: int) -> np.ndarray:
    """The photo as an encoder takes it: stretched to a square."""
    return to_float(photo.resize((side, side), Image.Resampling.LANCZOS, reducing_gap=3)).transpose(2, 0, 1)[None]


def shrink(photo: Image.Image, width: int, height: int) -> np.ndarray:
    """Resize in floating point: behind a thick veil a scene spans a few grey levels, and rounding loses it."""
    planes = [
        photo.getchannel(band).convert("F").resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)
        for band in "RGB"
    ]
    return (np.dstack([np.asarray(plane) for plane in planes]) / 255).clip(0, 1).transpose(2, 0, 1)[None]


def within(photo: Image.Image, side: int) -> np.ndarray:
    """The photo as the restorer takes it before an encoder: with neither side longer than the encoder's."""
    return shrink(photo, min(photo.width, side), min(photo.height, side))


def to_patches(images: np.ndarray, size: int) -> np.ndarray:
    """[patches, 3 × size × size] of one square image, row by row. 384 pixels make 27 patches of 14, and 6 go unseen."""
    side = images.shape[-1] // size
    cut = images[0, :, : side * size, : side * size].reshape(3, side, size, side, size)
    return cut.transpose(1, 3, 0, 2, 4).reshape(side * side, -1)


def is_blank(photo: Image.Image) -> bool:
    """True for a frame that is flat, a smooth gradient, or only noise.

    A scene has as much contrast between large cells as between small ones, however thick the veil. Noise
    has a quarter as much between cells four times as wide.
    """
    bands = [photo.getchannel(band).convert("F").resize((64, 64), Image.Resampling.BOX) for band in "RGB"]
    cells = np.stack([np.asarray(band) for band in bands])
    fine, coarse = _contrast(cells), _contrast(cells.reshape(3, 16, 4, 16, 4).mean((2, 4)))
    return coarse < _LEAST_CONTRAST or (min(photo.size) >= 64 and coarse < _LEAST_SLOPE * fine)


def _contrast(cells: np.ndarray) -> float:
    """Of second differences, which a gradient does not have."""
    return float(np.sqrt(np.mean([np.square(np.diff(cells, 2, axis)).mean() for axis in (1, 2)]) / 6))
