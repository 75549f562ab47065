"""Restoring photos. This needs only the packaged weights, and no backbone."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from raincap.engines import open_engine
from raincap.engines.interface import Engine, Layers
from raincap.errors import UsageError
from raincap.media.filters import enlarge
from raincap.media.images import ImageSource, from_float, load_image
from raincap.model.folder import ModelFolder
from raincap.model.pixels import shrink

_WORKING_AREA = 800 * 600  # Streaks grow with the photo, and the restorer knows them up to about this size.
_WORKING_SIDE = 4096
_NOISE_FLOOR = 0.15  # Fine detail behind a T much lower than this is mostly noise.
_DOUBT_TO_SURE = (0.6, 0.85)  # Between these chances that it helps, the restoration goes from gentle to whole.


@dataclass(frozen=True)
class Restoration:
    """The restored photo and, on request, the A, T and S that it came from. All are at the photo's own size."""

    image: Image.Image
    light: Image.Image | None = None
    transmission: Image.Image | None = None
    streaks: Image.Image | None = None


class Derainer:
    """Takes the rain out of photos. Get one from `raincap.load_restorer`."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.engine.restorer("restorer")  # A damaged model is refused at once.

    def derain(self, image: ImageSource, *, layers: bool = False, strength: float = 1.0) -> Restoration:
        """`strength` is how far to go from the photo as it came, 0, to the restored one, 1."""
        if not 0 <= strength <= 1:
            raise UsageError(f"The strength must be from 0 to 1, not {strength}.")
        photo = load_image(image)
        scale = min(1.0, math.sqrt(_WORKING_AREA / (photo.width * photo.height)), _WORKING_SIDE / max(photo.size))
        rainy = shrink(photo, *(max(1, round(side * scale)) for side in photo.size))
        estimate = self.engine.restore("restorer", rainy)
        share, small = self._share(rainy, estimate), estimate.restored
        if share < 1:
            small = _between(self.engine.restore_gently(rainy, estimate), small, share)
        if strength < 1:
            small = _between(rainy, small.clip(0, 1), strength)
        if scale == 1:
            restored = _to_image(small)
        else:
            gain = 1 + strength * share * (_gain_of_detail(estimate.transmission) - 1)
            restored = _at_full_size(photo, rainy, small, gain)
        if not layers:
            return Restoration(restored)
        maps = (estimate.light, estimate.transmission, estimate.streaks)
        return Restoration(restored, *(_to_image(each).resize(photo.size, Image.Resampling.BILINEAR) for each in maps))

    def _share(self, rainy: np.ndarray, estimate: Layers) -> float:
        """How much of Eq. 8's result to take. The rest is the gentle one. With no gate, all of it."""
        chance = self.engine.gate(rainy, estimate) if self.engine.folder.has("gate") else 1.0
        return float(np.interp(chance, _DOUBT_TO_SURE, (0, 1)))


def load_restorer(model: str | Path = "default", *, device: str = "auto", engine: str = "auto") -> Derainer:
    """Load the restorer of a packaged model, or of a model folder."""
    return Derainer(open_engine(ModelFolder.find(model), engine, device, "balanced", captions=False))


def _between(start: np.ndarray, end: np.ndarray, share: float) -> np.ndarray:
    return start + share * (end - start)


def _to_image(maps: np.ndarray) -> Image.Image:
    return from_float(maps[0].transpose(1, 2, 0) if maps.shape[1] == 3 else maps[0, 0])


def _gain_of_detail(transmission: np.ndarray) -> np.ndarray:
    """1/T, as in Eq. 8, but for where that would only bring up noise."""
    return transmission * (1 + _NOISE_FLOOR**2) / (transmission**2 + _NOISE_FLOOR**2)


def _at_full_size(photo: Image.Image, rainy: np.ndarray, result: np.ndarray, gain: np.ndarray) -> Image.Image:
    """The small result, enlarged, plus the detail that shrinking lost times `gain`. A channel at a time, for memory."""
    full_gain, bands = enlarge(gain[0, 0], photo.size), []
    for band, seen, restored in zip("RGB", rainy[0], result[0], strict=True):
        plane = np.asarray(photo.getchannel(band)) / np.float32(255)
        plane -= enlarge(seen, photo.size)
        plane *= full_gain
        plane += enlarge(restored, photo.size)
        bands.append(from_float(plane))
    return Image.merge("RGB", bands)
