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
        ("in thick dust", "during a thick dust storm"),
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
_GROUND = re.compile(rf"\b(wet )?(?P<ground>{_GROUNDS}s?)(?={_ENDS}|{_GOES_ON})")
_WATER = re.compile(r"\b(?<=in |gh )(the )?(?P<kind>(deep |muddy |shallow |brown )*)water\b(?! drop)")

_SKY = re.compile(r" (under|beneath|against) an? (\w+ ){0,2}sky$")
_PLACE = rf"{_GROUNDS}(?={_ENDS})"
_AFTER_ARTICLE = r"\b(?:(?<=\b[Aa] )|(?<=\b[Tt]he ))"
_WET_PLACE = re.compile(rf"{_AFTER_ARTICLE}wet (?={_PLACE})")
_BARE_PLACE = re.compile(rf"{_AFTER_ARTICLE}(?={_PLACE})")
_DROPS = re.compile(r"\b(water drop(let)?s|drop(let)?s of water)\b", re.IGNORECASE)
_SPLASHES = re.compile(r"^Water(?= splashes (on|across)\b)")
_SNOWY_PLACE = re.compile(rf"\b(snowy|snow[ -]covered) (?={_PLACE})")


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
    level = (reading.strength >= _LIGHT_BELOW) + (reading.strength >= _HEAVY_FROM)
    woven = _woven(scene, reading.weather, level)
    weather = _phrase(woven, reading.weather, level)
    if reading.holds("night") and weather.endswith(" day"):
        return _sentence(scene, night), _sentence(woven, weather.removesuffix("day") + "night")
    return _sentence(scene, night), _sentence(woven, weather, night)


def _woven(scene: str, weather: str, level: int) -> str:
    """The scene with the weather inside it, where that reads better, and without what the weather makes needless."""
    if weather == FAIR or (weather, level) == ("snow", 0):
        return scene
    text = _SKY.sub("", scene)
    if weather == "rain":
        text = _SPLASHES.sub("heavy rain" if level == 2 else "rain", _DROPS.sub("raindrops", text, 1))
        if not WORDS["rain"].search(text):
            text = _WET_PLACE.sub("" if level else "rainy ", text, 1)
    elif weather == "fog" and level < 2 and not WORDS["fog"].search(text):
        text = _BARE_PLACE.sub("foggy " if level else "misty ", text, 1)
    elif weather == "snow" and not WORDS["snow"].search(bare := _SNOWY_PLACE.sub("", text)):
        text = bare  # "A snowy road" would leave no room to say that snow is falling.
    return scene if text == scene else _mended(text)


def _phrase(scene: str, weather: str, level: int) -> str:
    if weather == FAIR:
        return ""
    if WORDS[weather].search(scene):
        return "in a blizzard" if (weather, level) == ("snow", 2) else ""
    return _PHRASES[weather][level]["in" in scene.split()[-4:]]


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
