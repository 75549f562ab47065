"""The facts that a result reports beside its words, and the words that state each of them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

WEATHERS = ("rain", "snow", "fog", "dust")
FAIR = "none"
THINGS = ("person", "vehicle", "animal")
TAGS = (*WEATHERS, "flood", "night", *THINGS)
THRESHOLD = 0.5  # A tag holds, and an object is believed, from this probability on.
# The name of each kind of object, and the tag that it makes true.
OBJECTS = {
    "person": "person",
    **dict.fromkeys(("bicycle", "car", "motorcycle", "bus", "truck"), "vehicle"),
    "boat": "boat",
    "animal": "animal",
}
# Each kind of place, and how a caption says that something is there.
PLACES = {
    "street": "on a street",
    "highway": "on a highway",
    "road": "on a road",
    "parking": "in a parking lot",
    "forest": "among trees",
    "field": "in a field",
    "yard": "in a yard",
    "water": "by the water",
    "beach": "on a beach",
    "mountain": "in the hills",
    "desert": "in a desert",
    "town": "near buildings",
    "sky": "against the sky",
    "indoors": "indoors",
    "other": "in view",
}

_NO_VEHICLE = r"(?! (stop|station|shelter|lane|park|rack|light|signal|sign|cone)s?\b)"
_NOT_ALIVE = r"(?<!hot )(?<!teddy )(?<!stuffed )(?<!toy )"
_NAMES = {
    "person": "persons?|people|(wo)?m[ae]n|child(ren)?|kids?|boys?|girls?|lad(y|ies)|guys?|toddlers?|adults?"
    r"|bab(y|ies)(?! (elephant|giraffe|zebra|bear|cow|sheep|goat|bird|animal))"
    "|pedestrians?|(motor|bi)?cyclists?|bikers?|riders?|workers?|officers?|police(wo)?m[ae]n|couple(?! of)|crowds?"
    "|some(one|body)|figures?|family|students?|players?|skiers?|surfers?|snowboarders?|skateboarders?|soldiers?"
    "|hikers?|farmers?|tourists?|passengers|walkers?|runners?|joggers?|monks?|firefighters?|commuters?|shoppers?"
    "|batters?|catchers?|hunters?|humans?|visitors?|intruders?",
    "bicycle": "bicycles?|(bi)?cyclists?",
    "car": f"(cars?|(mini)?vans?|suvs?|taxis?|cabs?|sedans?|jeeps?|hatchbacks?){_NO_VEHICLE}",
    "motorcycle": "motorcycles?|motorbikes?|scooters?|mopeds?|motorcyclists?",
    "bus": f"(mini)?bus(es)?{_NO_VEHICLE}",
    "truck": "trucks?|lorr(y|ies)|pickups?",
    "boat": "(sail|motor)?boats?|ships?|ferr(y|ies)|yachts?|canoes?|kayaks?",
    "animal": f"{_NOT_ALIVE}(animals?|dogs?|pupp(y|ies)|cats?|kittens?|horses?|pon(y|ies)|cows?|cattle|calf|bulls?"
    "|sheep|lambs?|goats?|elephants?|bears?|zebras?|giraffes?|birds?|(sea)?gulls?|pigeons?|ducks?|geese|goose|swans?"
    "|parrots?|owls?|crows?|deer|fawns?|elk|moose|fox(es)?|raccoons?|coyotes?|wol(f|ves)|rabbits?|squirrels?|o?possums?"
    "|skunks?|bobcats?|badgers?|pigs?|boars?|monkeys?|lions?|tigers?|leopards?|camels?|donkeys?|kangaroos?|rats?)",
}
_WORDS = {
    "rain": "rain(s|y|ing|fall|drops?|storms?)?|downpour|drizzl(e|ing)|pouring down|monsoon|thunderstorms?",
    "snow": "snow(s|y|ing|fall|flakes?|storms?|banks?|drifts?)?|blizzard",
    "fog": "fog(gy)?|mist(y)?|haz[ey]|smog(gy)?",
    "dust": "dust(y|storms?)?|sand ?storms?|(blowing|swirling) sand",
    "flood": "flood(s|ed|ing|waters?)?|submerged",
    "night": "night(time)?|after dark",
    "person": _NAMES["person"],
    "vehicle": "|".join(_NAMES[name] for name, tag in OBJECTS.items() if tag == "vehicle")
    + f"|vehicles?|rickshaws?|tractors?|(snow ?)?plo(w|ugh)s?|ambulances?|(bikes?|traffic){_NO_VEHICLE}",
    "animal": _NAMES["animal"],
}
WORDS, NAMES = (
    {key: re.compile(rf"\b(?:{words})\b", re.IGNORECASE) for key, words in table.items()} for table in (_WORDS, _NAMES)
)


class Object(TypedDict):
    name: str  # one of OBJECTS
    score: float
    box: list[float]  # left, top, right and bottom, as shares of the upright photo


@dataclass(frozen=True)
class Findings:
    """What the detector makes of a photo."""

    candidates: Sequence[Object]  # surest first, the doubtful ones too
    classes: Mapping[str, float]  # the best score of each class that it was pretrained on, such as "dog" and "kite"

    @property
    def objects(self) -> list[Object]:
        return self.of()

    def of(self, kind: str | None = None, least: float = THRESHOLD) -> list[Object]:
        """Those that have this name or tag."""
        named = [each for each in self.candidates if kind in (None, each["name"], OBJECTS[each["name"]])]
        return [each for each in named if each["score"] >= least]

    def chance_of(self, kind: str) -> float:
        return max((each["score"] for each in self.of(kind, 0)), default=0.0)


@dataclass(frozen=True)
class Facts:
    """What is known of a photo before a word is written."""

    tags: Mapping[str, float]  # the probability of each of TAGS that the model can tell
    strength: float = 2.0  # of the weather: 1 is light and 3 is heavy. 0 is snow that lies, with none falling.
    places: Mapping[str, float] = field(default_factory=dict)  # the probability of each of PLACES
    visibility: float | None = None
    evident: Mapping[str, float] = field(default_factory=dict)  # of each of THINGS, from the small whole picture
    graphic: bool = False  # It is a page, a chart, a screen or a drawing.
    findings: Findings | None = None  # if the model has a detector

    @property
    def weather(self) -> str:
        return next((kind for kind in WEATHERS if self.holds(kind)), FAIR)

    def holds(self, tag: str) -> bool:
        return self.tags.get(tag, 0) >= THRESHOLD

    def chance_of(self, fact: str) -> float | None:
        """Of a tag, an object's name, or "snowing". None if the model cannot tell."""
        if fact == "snowing" and "snow" in self.tags:
            return self.tags["snow"] * min(max(self.strength, 0), 1)
        return self.findings.chance_of(fact) if self.findings and fact in OBJECTS else self.tags.get(fact)


def named_in(text: str) -> set[str]:
    """The tags that a caption speaks of."""
    return {tag for tag, words in WORDS.items() if words.search(text)}
