"""Learning from unlabelled rainy photos: their weather is taken off them and put on clean photos."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from raincap.datasets.pairs import Example, Pairs, random_crop
from raincap.media.images import load_image, to_float
from raincap.networks.restorer import GRID, Restorer
from raincap.networks.tensors import within
from raincap.weather.equation import Pixels, compose

REAL_SHARE = 0.5  # of the examples. The rest keep synthetic weather, so that it is not forgotten.


@dataclass(frozen=True)
class Layers:
    """One real photo's weather."""

    veil: Pixels  # A and T [64, 64, 4]
    streaks: np.ndarray  # S [H, W] in half precision
    missed: Pixels  # [h, w]: a sample of the streaks and noise that the restorer left behind


class RealWeather:
    """The weather of rainy photos, as a frozen restorer on the CPU sees them at an input size of `side`."""

    def __init__(self, photos: Sequence[Path], restorer: Restorer, side: int) -> None:
        self.photos, self.restorer, self.side = photos, restorer, side
        self._layers: dict[int, Layers] = {}

    def put_on(self, clean: Pixels, index: int, rng: np.random.Generator) -> Example:
        """Eq. 4 with photo `index`'s layers. They are cut rather than shrunk, so that streaks keep their size."""
        if index not in self._layers:
            self._layers[index] = self._estimate(self.photos[index])
        layers, (height, width) = self._layers[index], clean.shape[:2]
        veil = cv2.resize(layers.veil, layers.streaks.shape[::-1])
        maps = np.dstack([veil, layers.streaks.astype(np.float32)])
        top, left = rng.integers(1 + np.maximum(np.subtract(maps.shape[:2], (height, width)), 0))
        maps = maps[top : top + height, left : left + width]
        light, transmission, streaks = (cv2.resize(part, (width, height)) for part in np.split(maps, [3, 4], 2))
        transmission, streaks = transmission[..., None], np.minimum(streaks[..., None], 1 - clean)

        down, across = rng.integers(layers.missed.shape)
        missed = layers.missed.take(down + np.arange(height), 0, mode="wrap")
        streaks = streaks + missed.take(across + np.arange(width), 1, mode="wrap")[..., None] / transmission
        rainy = np.rint(255 * compose(clean, [streaks], transmission, light).clip(0, 1)) / 255
        return {"rainy": rainy, "clean": clean, "light": light, "transmission": transmission, "streaks": streaks}

    @torch.no_grad()
    def _estimate(self, path: Path) -> Layers:
        photo = load_image(path, at_least=self.side)
        estimate = self.restorer(within(photo, self.side))
        veil = torch.cat([estimate.light.clamp(0, 1), estimate.transmission], 1)
        veil = torch.nn.functional.adaptive_avg_pool2d(veil, GRID)[0].permute(1, 2, 0).contiguous()
        streaks = estimate.streaks[0].mean(0).clamp(min=0)
        without_streaks = compose(estimate.restored, [], estimate.transmission, estimate.light)[0].mean(0)
        return Layers(veil.numpy(), streaks.half().numpy(), _plainest_detail(without_streaks.contiguous().numpy()))


@dataclass(frozen=True)
class WithRealWeather:
    """Pairs of which a share get a real photo's weather instead of their own."""

    pairs: Pairs
    weather: RealWeather

    @property
    def photos(self) -> Sequence[Path]:
        return self.pairs.photos

    def example(self, index: int, size: int, rng: np.random.Generator) -> Example:
        if rng.random() >= REAL_SHARE:
            return self.pairs.example(index, size, rng)
        donor = int(rng.integers(len(self.weather.photos)))
        clean = random_crop((size, size), rng)(load_image(self.photos[index], at_least=2 * size))
        return self.weather.put_on(to_float(clean), donor, rng)


def _plainest_detail(grey: Pixels) -> Pixels:
    """The fine detail of the part with the least scene in it, such as sky or road. What is left there is weather.

    A median keeps edges and drops thin lines. Burnt-out and black parts are plain too, but show no rain.
    """
    scene = cv2.medianBlur(grey, 5)
    shape = tuple(max(1, side // 3) for side in grey.shape)
    busy = np.abs(scene - cv2.blur(scene, (9, 9))) + (np.abs(scene - 0.5) > 0.48)
    stride = max(1, min(shape) // 4)
    costs = sliding_window_view(busy, shape)[::stride, ::stride].mean((2, 3))
    top, left = stride * np.array(np.unravel_index(costs.argmin(), costs.shape))
    return (grey - scene)[top : top + shape[0], left : left + shape[1]].copy()
