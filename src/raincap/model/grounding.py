"""Holding words to the facts: which sentences a photo's facts do not bear out."""

import re

from raincap.facts import NAMES, OBJECTS, THINGS, WEATHERS, WORDS, Facts, Findings, Object, named_in
from raincap.model.detector import ANIMALS

NUMBERS = ("no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
MAYBE = 0.2  # An object of this score may be there, so it makes a count unsure.

# Details that the decoder gets right less than nine times in ten.
GUESSED = re.compile(
    r"\b(white|black|red|blue|green|yellow|silver|gr[ae]y|brown|purple|pink|dark|parked|headlights?|tail ?lights?"
    r"|(mini)?vans?|suvs?|taxis?|sedans?|jeeps?|hatchbacks?|pickups?)\b",
    re.IGNORECASE,
)
# The scene's words for raindrops. A decoder takes any speckled picture for them.
DROPS = re.compile(r"\b(water drop(let)?s|drop(let)?s of water)\b", re.IGNORECASE)
# What a decoder tends to invent, and DETR knows well enough to rule out.
_CHECKED = re.compile(
    r"\b(umbrella|kite|clock|bench|(?:air)?plane|surfboard|frisbee|skateboard|fire hydrant|stop sign|traffic light"
    r"|train(?! (station|track|platform)))(e?s)?\b",
    re.IGNORECASE,
)
_NOUNS = NAMES | {"vehicle": WORDS["vehicle"]}
_LEAST_SIGN = 0.2  # of one of those
_SURE = 0.9  # A thing that the decoder did not see is added from this score on.
# From this score on, the packaged detector has the species right nine times in ten on MSCOCO, less often on wildlife.
_SURE_SPECIES = 0.85
_KIN = {"puppy": "dog", "kitten": "cat", "cattle": "cow", "pony": "horse", "lamb": "sheep", "plane": "airplane"}
_COUNTED = re.compile(rf"\b({'|'.join(NUMBERS[2:])}|several|many|group of|herd of) ", re.IGNORECASE)
_PLURAL = re.compile(r"([^su]s|people|men|children|cattle)$", re.IGNORECASE)
_EMPTY = re.compile(r"\b(empty|deserted)\b(?! (plate|bowl|glass|cup|bottle|chair|bench|bed|shelf))", re.IGNORECASE)


def contradicts(text: str, facts: Facts) -> bool:
    """Whether the text, or the beginning of one, speaks of what is not there."""
    known = [tag for tag in facts.tags if facts.findings or tag not in THINGS]  # The reader alone misses small things.
    if any(not facts.holds(tag) for tag in named_in(text) if tag in known):
        return True
    return bool(facts.findings and _misnames(text, facts.findings, night=facts.holds("night")))


def unfit_for_scene(text: str, facts: Facts) -> bool:
    """The sentence about the scene also leaves out guessed details, and the air and the hour, which are added later."""
    added_later = named_in(text) & {*WEATHERS, "night"} & set(facts.tags) - {"snow"}  # Snow lies on the scene.
    guessed = facts.findings and GUESSED.search(text)
    return bool(added_later or guessed or contradicts(DROPS.sub("raindrops", text), facts))


def sure_count(findings: Findings, kind: str) -> int | None:
    """How many there are with this name or tag, unless there may be more."""
    count = len(findings.of(kind))
    return count if count == len(findings.of(kind, MAYBE)) else None


def left_out(text: str, facts: Facts) -> list[str]:
    """The kinds of thing that a reader would want to hear of, and the text does not name."""
    if not facts.findings:
        return []
    sizes = {kind: max(map(_area, facts.findings.of(kind, _SURE)), default=0) for kind in THINGS}
    named = named_in(text) & set(THINGS)
    least = max([0.001, *(sizes[kind] / 3 for kind in named)])
    return [kind for kind in THINGS if kind not in named and sizes[kind] >= least]


def _misnames(text: str, findings: Findings, *, night: bool) -> bool:
    checked = (match[1].lower() for match in _CHECKED.finditer(text))
    if any(findings.classes.get(_KIN.get(word, word), 1) < _LEAST_SIGN for word in checked):
        return True
    if _EMPTY.search(text) and any(findings.of(kind) for kind in THINGS):
        return True
    for name, words in _NOUNS.items():
        for match in words.finditer(text):
            word, found = match[0].lower(), findings.of(name)
            if not found or (_PLURAL.search(word) and len(findings.of(OBJECTS.get(name, name), MAYBE)) < 2):
                return True
            if name == "animal" and not word.startswith("animal") and (night or not _is_species(word, findings)):
                return True
    return any(_miscounts(match[1].lower(), text[match.end() :], findings) for match in _COUNTED.finditer(text))


def _is_species(word: str, findings: Findings) -> bool:
    """DETR calls every animal one of the ten that it knows, so only a sure one, by day, is named."""
    species = _KIN.get(word, word.removesuffix("s"))
    return species in ANIMALS and findings.classes.get(species, 0) >= _SURE_SPECIES


def _miscounts(number: str, rest: str, findings: Findings) -> bool:
    counted = " ".join(rest.split()[:2])
    for kind, words in _NOUNS.items():
        if words.search(counted):
            if number not in NUMBERS:
                return len(findings.of(OBJECTS.get(kind, kind), MAYBE)) < 3
            return len(_prominent(findings, kind)) != NUMBERS.index(number)
    return False


def _prominent(findings: Findings, kind: str) -> list[Object]:
    """Those that a person would count: not the ones far behind the nearest."""
    found = findings.of(kind)
    return [each for each in found if _area(each) >= max(map(_area, found)) / 12]


def _area(found: Object) -> float:
    left, top, right, bottom = found["box"]
    return (right - left) * (bottom - top)
