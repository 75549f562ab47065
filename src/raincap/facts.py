"""The facts that a result reports beside its words, and the words that state each of them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypedDict

WEATHERS = ("rain", "snow", "fog", "dust")
FAIR = "none"
TAGS = (*WEATHERS, "flood", "night", "person", "vehicle")
THRESHOLD = 0.5  # A tag holds from this probability on.
# The name of each kind of object, and the tag that it makes true.
OBJECTS = {
    "person": "person",
    **dict.fromkeys(("bicycle", "car", "motorcycle", "bus", "truck"), "vehicle"),
    "boat": None,
    "animal": "animal",
}

_WORDS = {
    "rain": "rain(s|y|ing|fall|drops?|storms?)?|downpour|drizzl(e|ing)|pouring down|monsoon|thunderstorms?",
    "snow": "snow(s|y|ing|fall|flakes?|storms?|banks?|drifts?)?|blizzard",
    "fog": "fog(gy)?|mist(y)?|haz[ey]|smog(gy)?",
    "dust": "dust(y|storms?)?|sand ?storms?|(blowing|swirling) sand",
    "flood": "flood(s|ed|ing|waters?)?|submerged",
    "night": "night(time)?|after dark",
    "person": "persons?|people|(wo)?m[ae]n|child(ren)?|kids?|boys?|girls?|lad(y|ies)|bab(y|ies)|toddlers?|guys?"
    "|pedestrians?|(motor|bi)?cyclists?|bikers?|riders?|workers?|officers?|police(wo)?m[ae]n|couple(?! of)|crowds?"
    "|someone|figures?|family|students?|players?|skiers?|surfers?|snowboarders?|skateboarders?|soldiers?|hikers?"
    "|farmers?|tourists?|passengers?|walkers?|runners?|joggers?|monks?|firefighters?|commuters?|shoppers?",
    "vehicle": "vehicles?|cars?|trucks?|lorr(y|ies)|bus(es)?|(mini)?vans?|suvs?|taxis?|cabs?|sedans?|jeeps?|pickups?"
    "|hatchbacks?|minibus(es)?|motorcycles?|motorbikes?|scooters?|mopeds?|bicycles?|bikes?|rickshaws?|tractors?"
    "|(motor|bi)?cyclists?|(snow ?)?plo(w|ugh)s?|trams?|trains?|ambulances?|traffic(?! (light|signal|sign|cone))",
}
WORDS = {tag: re.compile(rf"\b(?:{words})\b", re.IGNORECASE) for tag, words in _WORDS.items()}


class Object(TypedDict):
    name: str  # one of OBJECTS
    score: float
    box: list[float]  # left, top, right and bottom, as shares of the upright photo


@dataclass(frozen=True)
class Reading:
    """What the weather reader makes of a photo."""

    tags: Mapping[str, float]  # the probability of each of TAGS
    strength: float = 2.0  # of the weather: 1 is light and 3 is heavy. 0 is snow that lies, with none falling.

    @property
    def weather(self) -> str:
        """The likeliest of the four kinds and fair weather, whose probabilities add up to 1."""
        chances = {FAIR: 1 - sum(self.tags[kind] for kind in WEATHERS)} | {kind: self.tags[kind] for kind in WEATHERS}
        return max(chances, key=chances.__getitem__)

    def chance_of(self, fact: str) -> float:
        """Of a tag, or of "snowing"."""
        return self.tags["snow"] * min(max(self.strength, 0), 1) if fact == "snowing" else self.tags[fact]

    def holds(self, tag: str) -> bool:
        return self.tags[tag] >= THRESHOLD


def named_in(text: str) -> set[str]:
    """The tags that a caption speaks of."""
    return {tag for tag, words in WORDS.items() if words.search(text)}
