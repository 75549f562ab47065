"""How far to trust a result: whether the frame has anything in it, and the signs that its caption is wrong."""

import math

import numpy as np
from PIL import Image

from raincap.facts import WEATHERS, Reading, named_in
from raincap.model.sentences import Sentence
from raincap.model.settings import ConfidenceSettings

_LEAST_CONTRAST = 0.2  # grey levels
_LEAST_SLOPE = 0.38  # On training photos in heavy weather it stays above 0.45; noise has 0.25 to 0.31.


def confidence(sentence: Sentence, reading: Reading, fit: ConfidenceSettings | None) -> float | None:
    if fit is None or sentence.certainty is None:
        return sentence.certainty
    found = signs(sentence.text, sentence.certainty, reading)
    return 1 / (1 + math.exp(-fit.bias - sum(weight * found[name] for name, weight in fit.weights.items())))


def signs(text: str, certainty: float, reading: Reading) -> dict[str, float]:
    """Three logarithms, each 0 at best: how sure the decoder is, how sure the reader is, and how well they agree."""
    chances = [reading.tags[kind] for kind in WEATHERS]
    flags = [max(reading.tags[tag], 1 - reading.tags[tag]) for tag in ("flood", "night")]
    named = [reading.tags[tag] for tag in named_in(text) & {"person", "vehicle"}]
    values = {
        "certainty": certainty,
        "reader": max(1 - sum(chances), *chances) * math.prod(flags),
        "agreement": math.prod(named),
    }
    return {name: math.log(max(value, 0.01)) for name, value in values.items()}


def is_blank(photo: Image.Image) -> bool:
    """True for a frame that is flat, a smooth gradient, or only noise.

    A scene has as much contrast between large cells as between small ones, however thick the veil. Noise
    has a quarter as much between cells four times as wide.
    """
    bands = [photo.getchannel(band).convert("F").resize((64, 64), Image.Resampling.BOX) for band in "RGB"]
    cells = np.stack([np.asarray(band) for band in bands])
    fine, coarse = _contrast(cells), _contrast(cells.reshape(3, 16, 4, 16, 4).mean((2, 4)))
    return coarse < _LEAST_CONTRAST or (min(photo.size) >= 64 and coarse < _LEAST_SLOPE * fine)


def _contrast(cells: np.ndarray) -> float:
    """Of second differences, which a gradient does not have."""
    return float(np.sqrt(np.mean([np.square(np.diff(cells, 2, axis)).mean() for axis in (1, 2)]) / 6))
