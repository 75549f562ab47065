"""How far to trust a caption: the signs that it is wrong."""

import math
import re

from raincap.facts import THINGS, WEATHERS, Facts, named_in
from raincap.model.sentences import Sentence
from raincap.model.settings import ConfidenceSettings

# Words for a place, and the kinds of place that each may be true of.
_ROADS = ("street", "highway", "road", "parking", "town")
_PLACE_WORDS = {
    "street|intersection|sidewalk": ("street", "road", "parking", "town"),
    "highway": ("highway", "road"),
    "road": _ROADS,
    "parking": ("parking", "street"),
    "forest|woods": ("forest", "mountain"),
    "field|park|meadow": ("field", "yard", "forest", "mountain"),
    "yard|garden": ("yard", "field"),
    "bay|sea|ocean|lake|river|harbou?r|beach": ("water", "beach"),
    r"kitchen|\w*room": ("indoors",),
}


def confidence(sentence: Sentence, facts: Facts, fit: ConfidenceSettings | None) -> float | None:
    if fit is None or sentence.certainty is None:
        return sentence.certainty
    found = signs(sentence.text, sentence.certainty, facts)
    return 1 / (1 + math.exp(-fit.bias - sum(weight * found[name] for name, weight in fit.weights.items())))


def signs(text: str, certainty: float, facts: Facts) -> dict[str, float]:
    """Logarithms, each 0 at best: how sure the decoder is, and the facts are of the weather, things and place."""
    named = [places for words, places in _PLACE_WORDS.items() if re.search(rf"\b({words})s?\b", text, re.IGNORECASE)]
    values = {
        "certainty": certainty,
        "reader": _of_weather(facts),
        "agreement": math.prod(facts.tags.get(tag, 1) for tag in named_in(text) & set(THINGS)),
        "place": min((sum(facts.places.get(place, 1) for place in places) for places in named), default=1),
    }
    return {name: math.log(min(max(value, 0.01), 1)) for name, value in values.items()}


def confidence_in_facts(facts: Facts) -> float:
    """Of a caption that is made of the facts alone."""
    return _of_weather(facts) * math.prod(facts.tags[tag] for tag in THINGS if facts.holds(tag))


def _of_weather(facts: Facts) -> float:
    weathers = [facts.tags.get(kind, 0) for kind in WEATHERS]
    flags = [facts.tags.get(tag, 0) for tag in ("flood", "night")]
    return max(1 - sum(weathers), *weathers) * math.prod(max(chance, 1 - chance) for chance in flags)
