"""Rain by one number, for the page's slider."""

import math

import numpy as np
from PIL import Image

from raincap.media.images import ImageSource, from_float, load_image, to_float
from raincap.weather.streaks import NoiseStreaks
from raincap.weather.synthesis import Weather, render

MAX_SIDE = 1600  # Rendering holds a dozen float copies of the photo.
_THICKEST = 4.6  # the paper's largest β


def add_rain_by_strength(image: ImageSource, strength: float, seed: int = 0) -> Image.Image:
    """From no rain at 0 to the paper's thickest at 1. With one seed, the streaks stay where they are."""
    photo = load_image(image, at_least=MAX_SIDE)
    photo.thumbnail((MAX_SIDE, MAX_SIDE))
    if strength == 0:
        return photo
    streaks = NoiseStreaks(angle=-7, gain=NoiseStreaks.gain * math.sqrt(strength))
    weather = Weather(beta=_THICKEST * strength, streaks=(streaks,))
    return from_float(render(to_float(photo), weather, np.random.default_rng(seed)).rainy)
