"""From photos to arrays [1, 3, H, W] in 0..1, and whether a photo has anything in it."""

import numpy as np
from PIL import Image

from raincap.media.images import to_float

_MEAN, _SPREAD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)[..., None, None]
_LEAST_CONTRAST = 0.2  # grey levels
_LEAST_SLOPE = 0.38  # On training photos in heavy weather it stays above 0.45; noise has 0.25 to 0.31.
_STROKE, _LEAST_STROKES = 24, 6  # grey levels, and how many such steps up make a line of writing
_SPOT = 10  # grey levels by which a cell stands out
_MOST_WRITTEN = 0.55  # of the rows
LIGHTING = 15  # values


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


def normalise(pixels: np.ndarray) -> np.ndarray:
    """In the units of a network that was trained on ImageNet."""
    return (pixels - _MEAN) / _SPREAD


def to_patches(images: np.ndarray, size: int) -> np.ndarray:
    """[patches, 3 × size × size] of one square image, row by row. 384 pixels make 27 patches of 14, and 6 go unseen."""
    side = images.shape[-1] // size
    cut = images[0, :, : side * size, : side * size].reshape(3, side, size, side, size)
    return cut.transpose(1, 3, 0, 2, 4).reshape(side * side, -1)


def is_blank(photo: Image.Image) -> bool:
    """True for a frame that is flat, a smooth gradient, or only noise, but for any clock or notice written on it.

    A scene has as much contrast between large cells as between small ones, however thick the veil. Noise
    has a quarter as much between cells four times as wide.
    """
    bands = [photo.getchannel(band).convert("F").resize((64, 64), Image.Resampling.BOX) for band in "RGB"]
    cells = np.stack([np.asarray(band) for band in bands])
    unwritten = np.where(_lettering(photo)[:, None], np.nan, cells)
    has_spots = np.nanmax(np.abs(np.diff(unwritten, 2))) > _SPOT  # Lights in the dark are neither writing nor noise.
    return _is_flat(cells, noise=min(photo.size) >= 64) or (not has_spots and _is_flat(unwritten, noise=True))


def _is_flat(cells: np.ndarray, *, noise: bool) -> bool:
    fine, coarse = _contrast(cells), _contrast(cells.reshape(3, 16, 4, 16, 4).mean((2, 4)))
    return coarse < _LEAST_CONTRAST or (noise and coarse < _LEAST_SLOPE * fine)


def _contrast(cells: np.ndarray) -> float:
    """Of second differences, which a gradient does not have. Cells that are NaN do not count."""
    squares = np.concatenate([np.square(np.diff(cells, 2, axis)).ravel() for axis in (1, 2)])
    return float(np.sqrt(np.nanmean(squares) / 6))


def _lettering(photo: Image.Image) -> np.ndarray:
    """Which of 64 rows of cells hold writing, or lie beside it: many sharp strokes in a line, in a few low bands."""
    grey = np.asarray(photo.resize((640, 256), Image.Resampling.BOX).convert("L"), np.int16)
    steps = grey[:, 2:] - grey[:, :-2]
    rising = steps > max(_STROKE, 8 * np.median(np.abs(steps)))
    strokes = (rising[:, 1:] & ~rising[:, :-1]).sum(1).reshape(64, 4).max(1)
    written = np.convolve(strokes >= _LEAST_STROKES, np.ones(5), "same") > 0
    return written & (written.mean() <= _MOST_WRITTEN)


def lighting(photo: Image.Image) -> np.ndarray:
    """[LIGHTING]: how bright and how coloured the photo and its sky are. DINOv2 was trained to ignore both."""
    cells = to_float(photo.resize((48, 48), Image.Resampling.BOX))
    grey, chroma = cells.mean(2), np.ptp(cells, axis=2)
    levels = [np.quantile(part, (0.1, 0.5, 0.9)) for part in (grey, grey[:12], cells.min(2))]
    colourless = np.exp(-60 * np.quantile(np.ptp(cells - cells.mean((0, 1)), axis=2), 0.9))
    beam, warmth = grey[20:44, 12:36].mean() - grey[:12].mean(), (cells[..., 0] - cells[..., 2]).mean()
    colour = [np.log(chroma.mean() + 0.004), warmth / (grey.mean() + 0.05), colourless]
    return np.hstack([*np.sqrt(levels), colour, beam, colourless * beam, colourless * grey[:12].mean()], dtype="f4")
