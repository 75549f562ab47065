"""From photos to tensors [1, 3, H, W] in 0..1."""

from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from raincap.media.images import to_float
from raincap.model import pixels


def to_tensor(photo: Image.Image) -> Tensor:
    return torch.from_numpy(to_float(photo)).permute(2, 0, 1)[None]


def to_tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    """[C, H, W] of each [H, W, C]."""
    return {name: torch.from_numpy(array).permute(2, 0, 1) for name, array in arrays.items()}


def to_square(photo: Image.Image, side: int) -> Tensor:
    return torch.from_numpy(pixels.to_square(photo, side))


def within(photo: Image.Image, side: int) -> Tensor:
    return torch.from_numpy(pixels.within(photo, side))


def enlarge(images: Tensor, side: int) -> Tensor:
    if images.shape[-2:] == (side, side):
        return images
    return F.interpolate(images, (side, side), mode="bicubic").clamp(0, 1)
