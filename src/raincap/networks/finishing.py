"""A gentle restoration, for the photos that do not fit Eq. 4. Inverting it outright turns real fog into night."""

from torch import Tensor

from raincap.networks.filters import gaussian, resize, split_layers
from raincap.networks.restorer import GRID

_MOST_CONTRAST = 1.3  # The scene's contrast grows by at most this share, where the veil is thickest.
_MOST_COLOUR = 0.1  # Colour grows less: behind a veil, much of it is JPEG's blocks.
_REACH = 10  # Contrast is taken about the mean of this many cells of the grid, so that the exposure stays.


def gently(rainy: Tensor, transmission: Tensor, streaks: Tensor) -> Tensor:
    """The photo with its streaks taken off and its veil thinned."""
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
