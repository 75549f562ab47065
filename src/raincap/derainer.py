"""Restoring photos. This needs only the packaged weights, and no backbone."""

import math
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from raincap.media.images import ImageSource, from_float, load_image
from raincap.models.folder import ModelFolder
from raincap.models.pixels import find_device, pooling_device, shrink
from raincap.models.restorer import Estimate, build_restorer

_WORKING_AREA = 800 * 600  # Streaks grow with the photo, and the restorer knows them up to about this size.
_WORKING_SIDE = 4096
_NOISE_FLOOR = 0.15  # Fine detail behind a T much lower than this is mostly noise.


@dataclass(frozen=True)
class Restoration:
    """Ĵ of Eq. 8 and, on request, the A, T and S that it came from. All are at the photo's own size."""

    image: Image.Image
    light: Image.Image | None = None
    transmission: Image.Image | None = None
    streaks: Image.Image | None = None


class Derainer:
    """Takes the rain out of photos. Get one from `raincap.load_restorer`."""

    def __init__(self, folder: ModelFolder, device: torch.device) -> None:
        self.device = device = pooling_device(device)
        self.restorer = build_restorer(folder.manifest.restorer)
        folder.load_into(self.restorer, "restorer")
        self.restorer.to(device).eval()

    @torch.no_grad()
    def derain(self, image: ImageSource, *, layers: bool = False) -> Restoration:
        photo = load_image(image)
        scale = min(1.0, math.sqrt(_WORKING_AREA / (photo.width * photo.height)), _WORKING_SIDE / max(photo.size))
        rainy = shrink(photo, *(max(1, round(side * scale)) for side in photo.size))
        estimate = self.restorer(rainy.to(self.device))
        restored = _to_image(estimate.restored) if scale == 1 else _at_full_size(photo, rainy, estimate)
        if not layers:
            return Restoration(restored)
        maps = (estimate.light, estimate.transmission, estimate.streaks)
        return Restoration(restored, *(_to_image(each).resize(photo.size, Image.Resampling.BILINEAR) for each in maps))


def load_restorer(model: str | Path = "default", *, device: str = "auto") -> Derainer:
    """Load the restorer of a packaged model, or of a model folder."""
    return Derainer(ModelFolder.find(model), find_device(device))


def _to_image(maps: Tensor) -> Image.Image:
    return from_float(maps[0].permute(1, 2, 0).squeeze(2).cpu().numpy())


def _at_full_size(photo: Image.Image, rainy: Tensor, estimate: Estimate) -> Image.Image:
    """The small result, enlarged, plus the detail that shrinking lost, over T. A channel at a time, for memory."""
    transmission = estimate.transmission[0, 0].cpu()
    gain = transmission * (1 + _NOISE_FLOOR**2) / (transmission**2 + _NOISE_FLOOR**2)

    def enlarged(small: Tensor) -> np.ndarray:
        return cv2.resize(small.contiguous().numpy(), photo.size, interpolation=cv2.INTER_LINEAR)

    full_gain, bands = enlarged(gain), []
    for band, seen, restored in zip("RGB", rainy[0], estimate.restored[0].cpu(), strict=True):
        plane = np.asarray(photo.getchannel(band)) / np.float32(255)
        plane -= enlarged(seen)
        plane *= full_gain
        plane += enlarged(restored)
        bands.append(from_float(plane))
    return Image.merge("RGB", bands)
