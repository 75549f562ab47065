"""The caption: a sentence about the scene, with the weather and whatever else it left out. Words are only added."""

import re

from raincap.facts import FAIR, PLACES, THINGS, WORDS, Facts, Findings
from raincap.model.grounding import DROPS, NUMBERS, left_out, sure_count

NOT_A_PHOTO = "This looks like a page, a chart or a drawing, not a photo."

# For light, plain and heavy weather. The second of each is for a sentence that ends with an "in" of its own.
_PHRASES = {
    "rain": [
        ("in the rain", "on a rainy day"),
        ("in the rain", "as rain falls"),
        ("in heavy rain", "during heavy rain"),
    ],
    "snow": [
        ("in the snow", "on a snowy day"),
        ("in falling snow", "as snow falls"),
        ("in heavy snow", "as heavy snow falls"),
    ],
    "fog": [
        ("in light fog", "on a misty day"),
        ("in the fog", "on a foggy day"),
        ("in thick fog", "on a very foggy day"),
    ],
    "dust": [
        ("in dusty air", "on a dusty day"),
        ("in a dust storm", "during a dust storm"),
        ("in thick dust", "during a thick dust storm"),
    ],
}
_LIGHT_BELOW, _HEAVY_FROM = 1.5, 2.5

_GROUNDS = (
    r"((city|town|country|village|mountain|desert|forest|park|dirt|gravel|brick|side|bike|skate|car|soccer) )?"
    r"(street|road|highway|motorway|freeway|avenue|lane|intersection|parking lot|sidewalk|path|field|yard|forest|park)"
)
# A place's noun must end its phrase: it is not the "road" of "a road sign", or the "park" of "a park ranger".
_ENDS = r"$|[.,]| (at|on|in|with|near|and|as|by|past|under|beside|between|behind|toward|through|lined)\b"
_GOES_ON = (
    r" (below|beneath|beyond|from|ahead|next|among|while|where|that|full|of|is|are|\w+ed|(lead|runn|curv|wind)ing"
    r"|(run|lead|curve|wind|bend|lie)s?|(stretch|pass|cross)es)\b"
)
_GROUND = re.compile(rf"\b(?P<ground>{_GROUNDS}s?)(?={_ENDS}|{_GOES_ON})")
_WATER = re.compile(r"\b(?<=in |gh )(?P<kind>(the )?(deep |muddy |shallow |brown )*)water\b(?! drop)")

_BARE_PLACE = re.compile(rf"\b(?:(?<=\b[Aa] )|(?<=\b[Tt]he ))(?={_GROUNDS}({_ENDS}))")

_SURE_PLACE = 0.7
_ROADS = ("street", "highway", "road")
_VIEWS = {
    "forest": "trees",
    "water": "open water",
    "mountain": "hills",
    "town": "buildings",
    "sky": "the sky",
}
_PLURALS = {"person": "people", "bus": "buses"}


def compose(sentence: str, facts: Facts) -> tuple[str, str]:
    """The scene, with no word of the weather, and the whole caption. `sentence` must be fit for a scene."""
    scene = sentence.rstrip(" .,!")
    scene = _with_flood(scene) if facts.holds("flood") else scene
    missing = left_out(scene, facts)
    also = f", with {_listed(facts.findings, missing)} in view" if facts.findings and missing else ""
    night = "at night" if facts.holds("night") else ""
    level = (facts.strength >= _LIGHT_BELOW) + (facts.strength >= _HEAVY_FROM)
    woven = _woven(scene, facts.weather, level)
    weather = _phrase(woven, facts.weather, level)
    if night and weather.endswith(" day"):
        return _sentence(scene, night, also), _sentence(woven, weather.removesuffix("day") + "night", also)
    return _sentence(scene, night, also), _sentence(woven, weather, night, also)


def what_is_sure(facts: Facts) -> str:
    """A sentence about the scene from the facts alone, for when the decoder's is in doubt."""
    place, findings = _place(facts), facts.findings
    if findings and (kinds := [kind for kind in (*THINGS, "boat") if findings.of(kind)]):
        things = _listed(findings, kinds)
        verb = "is" if len(kinds) == 1 and things.startswith(("a ", "an ")) else "are"
        where = "on the water" if (kinds, place) == (["boat"], "water") else PLACES[place]
        return f"{things[0].upper()}{things[1:]} {verb} {where}."
    if place in ("indoors", "other"):
        return "An indoor scene." if place == "indoors" else "Little can be made out for sure."
    return f"A view of {_VIEWS.get(place) or PLACES[place].partition(' ')[2]}."


def _place(facts: Facts) -> str:
    if sure := [place for place, chance in facts.places.items() if chance >= _SURE_PLACE]:
        return sure[0]
    return "road" if sum(facts.places.get(place, 0) for place in _ROADS) >= _SURE_PLACE else "other"


def _listed(findings: Findings, kinds: list[str]) -> str:
    """Such as "two people and a car"."""
    *others, last = (_counted(findings, kind) for kind in kinds)
    return f"{', '.join(others)} and {last}" if others else last


def _counted(findings: Findings, kind: str) -> str:
    found = findings.of(kind)
    names = {each["name"] for each in found}
    noun = names.pop() if len(names) == 1 else kind
    plural = _PLURALS.get(noun, f"{noun}s")
    if len(found) == 1:
        return f"an {noun}" if noun == "animal" else f"a {noun}"
    if len(found) > 3:
        return f"several {plural}"
    return f"{NUMBERS[len(found)]} {plural}" if sure_count(findings, kind) else plural


def _woven(scene: str, weather: str, level: int) -> str:
    """The scene with the weather inside it, where that reads better."""
    if weather == "rain":
        return _mended(DROPS.sub("raindrops", scene, 1))
    if weather == "fog" and level < 2:
        return _mended(_BARE_PLACE.sub("foggy " if level else "misty ", scene, 1))
    return scene


def _phrase(scene: str, weather: str, level: int) -> str:
    if weather == FAIR:
        return ""
    if WORDS[weather].search(scene):
        return _PHRASES[weather][level][1] if weather == "snow" and level else ""
    return _PHRASES[weather][level]["in" in scene.split()[-4:]]


def _with_flood(scene: str) -> str:
    if WORDS["flood"].search(scene):
        return scene
    for place, flooded in ((_WATER, r"\g<kind>floodwater"), (_GROUND, r"flooded \g<ground>")):
        if place.search(scene):
            return _mended(place.sub(flooded, scene, 1))
    return f"{scene} amid floodwater"


def _mended(scene: str) -> str:
    """Put right the article before a word that was added, and the capital."""
    scene = re.sub(r"\b([Aa])n (?=flooded)", r"\1 ", scene)
    return scene[:1].upper() + scene[1:]


def _sentence(*parts: str) -> str:
    return " ".join(filter(None, parts)).replace(" ,", ",") + "."
