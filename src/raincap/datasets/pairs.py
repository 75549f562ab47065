"""Rainy and clean pairs for training, with the rain made on the fly."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from raincap.media.images import load_image, to_float
from raincap.weather.equation import Pixels
from raincap.weather.presets import Preset
from raincap.weather.synthesis import render

Example = dict[str, Pixels]  # "rainy" and "clean", and where known "light", "transmission" and "streaks"


class Pairs(Protocol):
    @property
    def photos(self) -> Sequence[Path]:
        """The clean photos, in the order of the pairs."""

    def example(self, index: int, size: int, rng: np.random.Generator) -> Example:
        """One pair as [size, size, C] arrays."""


@dataclass(frozen=True)
class RainedOn:
    """Clean photos that get new weather, and a new crop, each time that they are drawn."""

    photos: Sequence[Path]
    weather: Preset

    def example(self, index: int, size: int, rng: np.random.Generator) -> Example:
        return pair_of(random_crop(self.photos[index], size, rng), self.weather, rng)


def pair_of(clean: Pixels, weather: Preset, rng: np.random.Generator) -> Example:
    made = render(clean, weather(rng), rng)
    layers = {"light": made.light, "transmission": made.transmission, "streaks": made.streaks}
    return {"rainy": made.rainy, "clean": clean, **layers}


def random_crop(path: Path, size: int, rng: np.random.Generator) -> Pixels:
    """Between half and all of the photo, mirrored or not, as [size, size, 3]."""
    photo = load_image(path, at_least=2 * size)
    share = min(1.0, rng.uniform(0.55, 1.3))
    left, top = rng.uniform(0, 1 - share, 2) * photo.size
    box = (left, top, min(photo.width, left + share * photo.width), min(photo.height, top + share * photo.height))
    photo = photo.resize((size, size), Image.Resampling.BICUBIC, box)
    return to_float(photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else photo)
