"""PSNR and SSIM of a photo against its clean twin."""

import math

import cv2
import numpy as np
from PIL import Image

SSIM_WINDOW = 11  # pixels
BEST_PSNR = 100.0  # dB. Equal photos would have an infinite one, and so would any mean with them.

_LUMA = np.array([65.481, 128.553, 24.966]) / 255  # ITU-R BT.601, which spans 16 to 235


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
