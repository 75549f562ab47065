"""Resizing, blurring and dilating float32 arrays [H, W] or [H, W, C].

They give what OpenCV's do, which the plain install leaves out for its size. Only synthetic weather needs it.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Map = NDArray[np.float32]

_SUMMABLE = range(1, 258)  # So many bytes add up to no more than 16 bits hold.


def enlarge(plane: Map, size: tuple[int, int]) -> Map:
    """A plane [H, W] at a larger (width, height), by bilinear interpolation."""
    return np.array(Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR))


def bicubic(plane: Map, size: tuple[int, int]) -> Map:
    """A plane [H, W] at another (width, height), as PyTorch's bicubic interpolation gives it. Pillow's differs."""
    for count in reversed(size):
        centres = (np.arange(count)[:, None] + 0.5) * len(plane) / count - 0.5  # of the new rows, among the old
        rows = np.floor(centres).astype(int) + np.arange(-1, 3)
        gap = np.abs(rows - centres).astype(np.float32)
        weights = np.where(gap <= 1, (1.25 * gap - 2.25) * gap**2 + 1, -0.75 * (gap - 1) * (gap - 2) ** 2)
        plane = np.einsum("nk,nkw->nw", weights, plane.take(rows, axis=0, mode="clip")).T.copy()
    return plane


def shrink(image: NDArray[Any], size: tuple[int, int]) -> Map:
    """Each pixel of the new (width, height) is the mean of the area that it covers."""
    (across, down), (tall, wide) = size, np.divide(image.shape[:2], size[::-1])
    if image.dtype == np.uint8 and image.ndim == 3 and tall in _SUMMABLE and wide in _SUMMABLE:
        # The same, in half the time. Most cameras' frames come this way, many a second.
        rows = image.reshape(down, int(tall), -1).sum(1, np.uint16).astype(np.float32)
        means = np.tile(np.eye(image.shape[2], dtype=np.float32), int(wide)) / np.float32(tall * wide)
        return (means @ rows.reshape(down, across, -1).swapaxes(1, 2)).swapaxes(0, 1).copy().transpose(1, 2, 0)
    for count in reversed(size):
        if len(image) % count:
            rows, shares = _covered(len(image), count)
            image = np.einsum("nk,nk...->n...", shares, image[rows])
        else:  # The same, and quicker.
            runs = image.reshape(count, -1, *image.shape[1:])
            image = np.einsum("nk...->n...", runs, dtype=np.float32, casting="same_kind") / runs.shape[1]
        image = np.moveaxis(image, 0, -1).copy()  # NumPy is slow where the channels come last in memory.
    return image if image.ndim == 2 else image.transpose(1, 2, 0)


def blur(image: Map, across: float, down: float | None = None) -> Map:
    """A Gaussian blur with these standard deviations, mirrored at the edges. For small images only."""
    planes = np.ascontiguousarray(np.atleast_3d(image).transpose(2, 0, 1))
    blurred = _gaussian(image.shape[0], down or across) @ planes @ _gaussian(image.shape[1], across).T
    return blurred.transpose(1, 2, 0).reshape(image.shape)


def dilate(image: Map, side: int) -> Map:
    """The highest value in the square of an odd `side` around each pixel."""
    for _ in range(2):
        highest = np.copy(image)
        for step in range(1, side // 2 + 1):
            np.maximum(highest[step:], image[:-step], out=highest[step:])
            np.maximum(highest[:-step], image[step:], out=highest[:-step])
        image = highest.swapaxes(0, 1)
    return image


@cache
def _covered(old: int, new: int) -> tuple[NDArray[np.intp], Map]:
    """For each new row, the old ones that it covers, and how much of it each fills."""
    edges = np.arange(new)[:, None] * old // new + np.arange(old // new + 3)
    filled = (edges * new / old - np.arange(new)[:, None]).clip(0, 1)
    return edges[:, :-1].clip(max=old - 1), np.diff(filled).astype(np.float32)


@cache
def _gaussian(length: int, sigma: float) -> Map:
    """[length, length]: the blur of one line, cut off at four standard deviations."""
    reach = (round(8 * sigma + 1) | 1) // 2
    bell = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
    mirrored = np.pad(np.eye(length), ((reach, reach), (0, 0)), "reflect")
    return np.apply_along_axis(np.convolve, 0, mirrored, bell / bell.sum(), "valid").astype(np.float32)
