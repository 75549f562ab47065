"""The caption: the decoder's sentence about the scene, made to agree with the weather reader, plus the weather."""

import re

from raincap.facts import FAIR, WORDS, Reading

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
        ("in a thick dust storm", "during a thick dust storm"),
    ],
}
_LIGHT_BELOW, _HEAVY_FROM = 1.5, 2.5
_NO_SNOW_BELOW = 0.1  # Snow that lies is part of the scene, so it is struck out only if the reader is this sure.

_NOUNS = r"(rain|dust|sand|snow|thunder) ?storm|rain(fall)?|downpour|drizzle|fog|mist|haze|smog|dust|blizzard|storm"
_KINDS = "rainy|foggy|misty|hazy|dusty|stormy"
_WEATHER = re.compile(
    rf",? (covered |shrouded |surrounded )?(in|during|through|under|into|with|by) (the |an? )?"
    rf"(heavy |thick |dense |light |pouring )?({_NOUNS})\b( falling)?(?=[.,]|$| (at|on|in|with|near|and|as|while)\b)"
    rf"| on an? ({_KINDS}) day|\b({_KINDS}|(rain|fog|mist)[ -](covered|soaked|filled)),? ",
    re.IGNORECASE,
)
_SNOW = re.compile(r" (covered )?(in|with) (the )?snow(?=[.,]|$)|\b(snowy|snow[ -]covered),? ", re.IGNORECASE)
_NIGHT = re.compile(r",? (at|in the|during the) night( ?time)?\b(?! sky)", re.IGNORECASE)
_GROUND = re.compile(
    r"\b(wet )?(?P<ground>(city |town |country |village )?(street|road|highway|intersection|field|parking lot|yard)s?)"
    r"\b(?! (light|lamp|sign))"
)
_WATER = re.compile(r"\b(?<=in |gh )(the )?(?P<kind>(deep |muddy |shallow |brown )*)water\b(?! drop)")


def compose(sentence: str, reading: Reading) -> tuple[str, str]:
    """The scene, with no word of the weather, and the whole caption."""
    scene = _WEATHER.sub("", _NIGHT.sub("", sentence))
    if reading.weather == FAIR and reading.tags["snow"] < _NO_SNOW_BELOW:
        scene = _SNOW.sub("", scene)
    scene = _with_flood(scene) if reading.holds("flood") else _without_flood(scene)
    if scene != sentence:
        scene = _mended(scene)
    scene = scene.rstrip(" .,!")
    night = "at night" if reading.holds("night") and not WORDS["night"].search(scene) else ""
    weather = _phrase(scene, reading)
    if reading.holds("night") and weather.endswith(" day"):
        return _sentence(scene, night), _sentence(scene, weather.removesuffix("day") + "night")
    return _sentence(scene, night), _sentence(scene, weather, night)


def _phrase(scene: str, reading: Reading) -> str:
    if reading.weather == FAIR:
        return ""
    level = (reading.strength >= _LIGHT_BELOW) + (reading.strength >= _HEAVY_FROM)
    if WORDS[reading.weather].search(scene):
        return "in a blizzard" if (reading.weather, level) == ("snow", 2) else ""
    return _PHRASES[reading.weather][level]["in" in scene.split()[-4:]]


def _with_flood(scene: str) -> str:
    if WORDS["flood"].search(scene):
        return scene
    for place, flooded in ((_WATER, r"\g<kind>floodwater"), (_GROUND, r"flooded \g<ground>")):
        if place.search(scene):
            return place.sub(flooded, scene, 1)
    return f"{scene.rstrip('.')} amid floodwater"


def _without_flood(scene: str) -> str:
    for flooded, wet in ((r"\bflooded\b", "wet"), (r"\bflood ?waters?\b", "water")):
        scene = re.sub(flooded, wet, scene, flags=re.IGNORECASE)
    return scene


def _mended(scene: str) -> str:
    """Put right the article before a word that was changed, and the capital."""
    scene = re.sub(r"\b([Aa])n (?=flooded|wet)", r"\1 ", scene)
    scene = re.sub(r"\b([Aa]) (?=[aeio]|u(?!ni|ti|se))(?!one\b)", r"\1n ", scene)
    return scene[:1].upper() + scene[1:]


def _sentence(*parts: str) -> str:
    return " ".join(filter(None, parts)) + "."
