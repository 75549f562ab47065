"""How far to trust a result: the signs that its caption is wrong."""

import math

from raincap.facts import WEATHERS, Reading, named_in
from raincap.model.sentences import Sentence
from raincap.model.settings import ConfidenceSettings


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
