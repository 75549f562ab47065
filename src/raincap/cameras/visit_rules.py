"""When a rule such as `person` fires: once for each visit, or for those in a cool-down together when it ends."""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from raincap.cameras.reports import drawn
from raincap.cameras.rules import Trigger
from raincap.cameras.sources.samples import Sample
from raincap.cameras.visits import Track, Visit
from raincap.facts import Object


@dataclass
class Owed:
    """Visits that have not been told yet. The things and the picture are of the first."""

    visits: dict[str, Visit] = field(default_factory=dict)  # by id
    things: list[Object] = field(default_factory=list)
    picture: bytes = b""

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> Self:
        visits = {each["id"]: Visit(**each) for each in state["visits"]}
        return cls(visits, state["things"], base64.b64decode(state["picture"]))

    def state(self) -> dict[str, Any]:
        visits = [asdict(each) for each in self.visits.values()]
        return {"visits": visits, "things": self.things, "picture": base64.b64encode(self.picture).decode()}


class VisitRules:
    """`state` is what an earlier run still owed."""

    def __init__(self, triggers: Sequence[Trigger], state: Mapping[str, Any]) -> None:
        self.triggers = {each.rule.name: each for each in triggers}
        self._owed = {name: Owed.of(each) for name, each in state.items() if name in self.triggers}

    def state(self) -> dict[str, Any]:
        return {name: each.state() for name, each in self._owed.items()}

    @property
    def due(self) -> float:
        """When the next cool-down with visits in it ends."""
        waiting = (self.triggers[name] for name in self._owed)
        return min(((each.fired or 0) + (each.rule.cooldown or 0) for each in waiting), default=math.inf)

    def note(self, visitors: Sequence[Track], changed: Sequence[Track], sample: Sample | None) -> dict[str, float]:
        """Take in a look, or with no sample only the visits that have ended. Returns each rule's score."""
        for owed in self._owed.values():
            owed.visits |= {t.visit.id: t.visit for t in changed if t.visit and t.visit.id in owed.visits}
        scores = {}
        for name, trigger in self.triggers.items():
            rule = trigger.rule
            there = [each for each in visitors if each.kind == rule.condition and rule.zone in (None, *each.zones)]
            if sample:
                self._owe(trigger, [each for each in there if each.thing["score"] >= rule.above], sample)
            scores[name] = max((each.thing["score"] for each in there), default=0.0)
            trigger.true = any(name in each.told for each in there)
        return scores

    def _owe(self, trigger: Trigger, tracks: Sequence[Track], sample: Sample) -> None:
        name, again = trigger.rule.name, trigger.rule.repeat and trigger.has_cooled(sample.seconds)
        new = [each for each in tracks if each.seen == sample.seconds and (again or name not in each.told)]
        if new and name not in self._owed:
            things = [each.thing for each in new]
            self._owed[name] = Owed({}, things, drawn(sample, (each["box"] for each in things)))
        for track in new:
            assert track.visit
            track.told.add(name)
            self._owed[name].visits[track.visit.id] = track.visit

    def fire(self, now: float) -> tuple[list[str], Owed]:
        """The rules that fire now, and all that they tell."""
        fired, told = [name for name in self._owed if self.triggers[name].has_cooled(now)], Owed()
        for name in fired:
            self.triggers[name].fired, owed = now, self._owed.pop(name)
            things = [each for each in owed.things if each not in told.things]
            told = Owed(told.visits | owed.visits, told.things + things, told.picture or owed.picture)
        return fired, told
