"""PSNR and SSIM: how near each restorer brings rainy photos to their clean twins."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from raincap.errors import ImageError
from raincap.media.images import load_image
from raincap.research.evaluation.results import Fidelity
from raincap.research.evaluation.statistics import mean_interval

SSIM_WINDOW = 11  # pixels
BEST_PSNR = 100.0  # dB. Equal photos would have an infinite one, and so would any mean with them.

_LUMA = np.array([65.481, 128.553, 24.966]) / 255  # ITU-R BT.601, which spans 16 to 235


class Meter:
    """Measures the rainy "input", the model's "restored" photo, and each other restorer's."""

    def __init__(self) -> None:
        self.measured: dict[str, list[tuple[float, float, float, float]]] = {}

    def add(self, clean_path: Path, photos: Mapping[str, Image.Image | Path]) -> None:
        """If any photo is unfit, none is counted."""
        clean, values = load_image(clean_path), {}
        for name, given in photos.items():
            photo = load_image(given)
            about = f"{given if isinstance(given, Path) else clean_path}: is {photo.width}×{photo.height}"
            if photo.size != clean.size:
                raise ImageError(f"{about}, but its twin {clean_path} is {clean.width}×{clean.height}")
            if min(photo.size) < SSIM_WINDOW:
                raise ImageError(f"{about}, and SSIM needs {SSIM_WINDOW} pixels each way")
            values[name] = measure(photo, clean)
        for name, each in values.items():
            self.measured.setdefault(name, []).append(each)

    def figures(self) -> dict[str, Fidelity]:
        def means(values: ArrayLike) -> dict[str, Any]:
            return dict(zip(Fidelity.MEASURES, map(mean_interval, np.transpose(values)), strict=True))

        figures = {name: Fidelity(**means(values)) for name, values in self.measured.items()}
        for name in figures.keys() - {"input", "restored"} if "restored" in figures else ():
            figures[name].minus_restored = means(np.subtract(self.measured[name], self.measured["restored"]))
        return figures


def measure(photo: Image.Image, clean: Image.Image) -> tuple[float, float, float, float]:
    """PSNR and SSIM in RGB, then in luma."""
    ours, truth = np.asarray(photo), np.asarray(clean)
    ours_y, truth_y = (16 + (pixels @ _LUMA)[..., None] for pixels in (ours, truth))
    return psnr(ours, truth), ssim(ours, truth), psnr(ours_y, truth_y), ssim(ours_y, truth_y)


def psnr(a: np.ndarray, b: np.ndarray) -> float:
    """Of arrays [H, W, C] in 0..255."""
    error = cv2.norm(a, b, cv2.NORM_L2SQR) / a.size
    return min(BEST_PSNR, 10 * math.log10(255**2 / error)) if error else BEST_PSNR


def ssim(a: np.ndarray, b: np.ndarray) -> float:
    """Wang et al. (2004), with their Gaussian window, averaged over the channels of arrays [H, W, C] in 0..255."""
    return float(np.mean([_ssim(a[..., c].astype(float), b[..., c].astype(float)) for c in range(a.shape[2])]))


def _ssim(x: np.ndarray, y: np.ndarray) -> float:
    def mean(plane: np.ndarray) -> np.ndarray:
        edge = SSIM_WINDOW // 2
        return cv2.GaussianBlur(plane, (SSIM_WINDOW, SSIM_WINDOW), 1.5)[edge:-edge, edge:-edge]

    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    mean_x, mean_y = mean(x), mean(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance, variances = mean(x * y) - product, mean(x * x + y * y) - squares
    return float(((2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))).mean())
