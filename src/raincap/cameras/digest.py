"""The history in words: "Since 22:00: 2 people at the gate, 1 vehicle; rain from 01:10 to 04:30"."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta

from raincap.cameras.history import LULL, Entry

_PREPOSITIONS = {
    "in": "drive driveway yard backyard courtyard garden garage carport park field barn shed hall lane street",
    "on": "road path porch patio terrace lawn pavement sidewalk bridge steps stairs deck roof balcony",
    "at": "gate door entrance front back side fence mailbox pond pool river ford crossing house shop dock",
}
_MOST_SPELLS = 3  # More are counted, and not listed.


def last_turn(now: datetime) -> datetime:
    """Where a digest begins: at 22:00 or at 06:00, whichever was last six hours ago or more."""
    earlier = now - timedelta(hours=6)
    day = earlier - timedelta(days=earlier.hour < 6)
    return day.replace(hour=6 if 6 <= earlier.hour < 22 else 22, minute=0, second=0, microsecond=0)


def digest(
    entries: Iterable[Entry], began: float, ended: float, now: datetime, *, several: bool, counted: bool = True
) -> str:
    """Of the entries of that time, in the time zone of `now`. With `several` cameras, it says which."""
    visits, alerts, spells = Counter[tuple[str, str]](), Counter[str](), defaultdict[str, list[Entry]](list)
    for each in sorted(entries, key=lambda each: each.began):
        if each.kind == "visit":
            visits[each.name, place(each.zone or (each.camera if several else ""))] += 1
        elif each.kind == "alert":
            alerts[each.name] += 1
        elif each.kind == "weather":
            spells["flooding" if each.name == "flood" else each.name].append(each)
        elif each.kind == "offline":
            spells[_camera(each.camera) if several else "the camera"].append(each)
        else:
            spells["raincap was not watching"].append(each)
    people_first = sorted(visits.items(), key=lambda item: (item[0][0] != "person", -item[1]))
    nobody = "no visits" if counted else "this model cannot count visits"
    clauses = [", ".join(_counted(count, name) + where for (name, where), count in people_first) or nobody]
    clauses += [f"{_counted(count, 'alert')} for “{name}”" for name, count in alerts.items()]
    for subject, those in spells.items():
        verb = "has been" if any(each.lasting for each in those) else "was"
        clauses.append(f"{subject}{f' {verb} offline' if those[0].kind == 'offline' else ''} {_times(those, now)}")
    opening = _span(began, ended, now)
    return f"{opening[0].upper()}{opening[1:]}: {'; '.join(clauses)}."


def place(name: str) -> str:
    """Such as " at the gate", " in the drive" or " at cam2"."""
    noun = name.lower().replace("_", " ").rpartition(" ")[2]
    for preposition, nouns in _PREPOSITIONS.items():
        if noun in nouns.split():
            article = "" if name.lower().startswith("the ") or "'s " in name else "the "
            return f" {preposition} {article}{name.replace('_', ' ')}"
    return name and f" at {name}"


def _camera(name: str) -> str:
    return name if "cam" in name.lower() else f"the {name} camera"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun if count == 1 else 'people' if noun == 'person' else noun + 's'}"


def _times(spells: list[Entry], now: datetime) -> str:
    """Weather that several cameras saw at about the same time is one spell."""
    joined: list[list[float]] = []
    for each in spells:
        ended = math.inf if each.lasting else each.ended
        if joined and each.began - joined[-1][1] <= (LULL if each.kind == "weather" else 0):
            joined[-1][1] = max(joined[-1][1], ended)
        else:
            joined.append([each.began, ended])
    if len(joined) > _MOST_SPELLS:
        still = ", and still now" if joined[-1][1] == math.inf else ""
        return f"{len(joined)} times {_span(joined[0][0], joined[-1][1], now)}{still}"
    *earlier, last = (_span(began, ended, now) for began, ended in joined)
    return f"{', '.join(earlier)} and {last}" if earlier else last


def _span(began: float, ended: float, now: datetime) -> str:
    if ended == math.inf:
        return f"since {_clock(began, now)}"
    first, last = _clock(began, now), _clock(ended, now)
    return f"at {first}" if first == last else f"from {first} to {last}"


def _clock(seconds: float, now: datetime) -> str:
    """With the date, unless it is within the last day."""
    time = datetime.fromtimestamp(seconds, now.tzinfo)
    return f"{time:%H:%M}" if 0 <= now.timestamp() - seconds < 86_400 else f"{time:%H:%M} on {time.day} {time:%B}"
