"""Fixed image filters on [B, C, H, W] tensors."""

import torch
from torch import Tensor
from torch.nn import functional as F

GRID = (64, 64)  # Smooth maps, such as A and T, are worked out at this size whatever the photo's.
_MOST_CONTRAST = 1.3  # The scene's contrast grows by at most this share, where the veil is thickest.
_MOST_COLOUR = 0.1  # Colour grows less: behind a veil, much of it is JPEG's blocks.
_REACH = 10  # Contrast is taken about the mean of this many cells of the grid, so that the exposure stays.


def resize(images: Tensor, size: tuple[int, ...]) -> Tensor:
    if images.shape[-2:] == size:
        return images
    shrinking = size[0] < images.shape[-2] or size[1] < images.shape[-1]
    return F.interpolate(images, size, mode="bilinear", antialias=shrinking)


def gaussian(images: Tensor, sigma: float) -> Tensor:
    """A Gaussian mean over the pixels that exist. Two matrix products, so meant for small maps."""

    def weights(length: int) -> Tensor:
        position = torch.arange(length, device=images.device, dtype=images.dtype)
        # The floor keeps denormal numbers, which are very slow on a CPU, out of the product.
        return (-(((position[:, None] - position) / sigma) ** 2) / 2).clamp(min=-30).softmax(1)

    return weights(images.shape[-2]) @ images @ weights(images.shape[-1]).T


def guided_filter(images: Tensor, radius: int = 8, epsilon: float = 0.01, subsample: int = 4) -> Tensor:
    """He, Sun and Tang's edge-preserving filter, with each channel as its own guide."""
    reach = radius // subsample

    def mean(maps: Tensor) -> Tensor:
        return F.avg_pool2d(maps, 2 * reach + 1, 1, reach, count_include_pad=False)

    def window_mean(maps: Tensor) -> Tensor:
        return mean(F.avg_pool2d(maps, subsample, ceil_mode=True))

    level = window_mean(images)
    variance = (window_mean(images**2) - level**2).clamp(min=0)
    slope = variance / (variance + epsilon)
    size = images.shape[-2:]
    return resize(mean(slope), size) * images + resize(mean(level * (1 - slope)), size)


def split_layers(images: Tensor) -> tuple[Tensor, Tensor]:
    """The base and detail layers of section 4.3."""
    base = guided_filter(images)
    return base, images - base


def normalise_contrast(images: Tensor) -> Tensor:
    """Local contrast normalisation: the baseline, with nothing learned, that a restorer has to beat."""
    size = images.shape[-2:]
    centred = images - resize(gaussian(resize(images, GRID), 4), size)
    variance = gaussian(resize(centred.square().mean(1, keepdim=True), GRID), 4)
    return (0.5 + 0.2 * centred / (resize(variance.sqrt(), size) + 0.004)).clamp(0, 1)


def gently(rainy: Tensor, transmission: Tensor, streaks: Tensor) -> Tensor:
    """The photo with its streaks taken off and its veil thinned. Eq. 8 outright would turn real fog into night."""
    size = rainy.shape[-2:]

    def surroundings(maps: Tensor, sigma: float) -> Tensor:
        return resize(gaussian(resize(maps, GRID), sigma), size)

    # Only S's fine, bright, colourless part is streaks. The rest is the restorer's guess at levels and colours.
    streaks = (streaks * transmission).mean(1, keepdim=True)
    streaks = streaks - surroundings(streaks, 1)
    grey = rainy.mean(1, keepdim=True)
    colour, grey = rainy - grey, grey - streaks

    veil = surroundings(1 - transmission, 4)
    base, detail = split_layers(grey)
    change = _MOST_CONTRAST * veil * (base - surroundings(grey, _REACH) + detail / 2)
    # The nearer a pixel is to black or white, the less it moves that way, so nothing is clipped.
    room = (2 * (1 - grey).where(change > 0, grey)).clamp(0, 1)
    return grey + room * change + (1 + _MOST_COLOUR * veil) * colour
