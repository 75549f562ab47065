"""The rules that send alerts: as the owner writes them, and when each fires."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from raincap.errors import UsageError
from raincap.facts import TAGS, THINGS, THRESHOLD
from raincap.model.request import Request

OFFLINE = "offline"  # a rule about the camera itself

_RELEASE = 0.6  # A rule is false again below this share of its threshold.

Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Rule(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    condition: str = Field(alias="if")  # a tag, "offline", a yes-or-no question, or as "gate is open"
    zone: str | None = Field(None, alias="in")
    name: str = ""
    above: float = Field(THRESHOLD, gt=0, le=1)
    below: float = Field(0, gt=0, le=1)
    cooldown: Seconds | None = None  # None for the camera's
    repeat: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return {"if": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.condition = self.condition.strip()
        if self.condition.lower() in (*TAGS, OFFLINE):
            self.condition = self.condition.lower()
        elif not (self.is_question or self.state):
            raise UsageError(
                f"'{self.condition[:80]}' is neither a yes-or-no question, such as \"Is the road wet?\", "
                f'nor a taught state, such as "gate is open", nor one of {", ".join(TAGS)}, {OFFLINE}'
            )
        if self.zone and not (self.is_question or self.condition in ("flood", *THINGS)):
            raise UsageError(f"`in` is for questions, flood, {', '.join(THINGS)}; not for '{self.condition}'")
        self.name = self.name or (f"{self.condition} in {self.zone}" if self.zone else self.condition)
        self.below = self.below or _RELEASE * self.above
        if self.below > self.above:
            raise UsageError(f"below ({self.below:g}) must not be over above ({self.above:g})")
        return self

    @property
    def is_question(self) -> bool:
        return Request(self.condition or None).is_yes_or_no

    @property
    def state(self) -> tuple[str, str] | None:
        """The name of a taught state, and the subfolder of examples that the rule waits for."""
        found = re.fullmatch(r"([^?]+?) is ([^?]+)", self.condition)
        return (found[1], found[2]) if found and not self.is_question else None


@dataclass
class Trigger:
    """A rule turns true at `above`, and false only under `below`, so a probability that wavers does not fire it again.

    It fires once each time that it turns true. If that is within the cool-down, it fires afterwards, if still true.
    """

    rule: Rule
    true: bool = False
    told: bool = False  # It has fired since it turned true.
    fired: float | None = None  # when it last did, by the clock of the frames

    def fires(self, probability: float, now: float) -> bool:
        self.true = self.holds_at(probability)
        self.told &= self.true
        if not (self._owed and self.has_cooled(now)):
            return False
        self.told, self.fired = True, now
        return True

    def holds_at(self, probability: float) -> bool:
        return probability >= (self.rule.below if self.true else self.rule.above)

    def has_cooled(self, now: float) -> bool:
        """Either way round, for the files of a camera whose clock was set back."""
        return self.fired is None or abs(now - self.fired) >= (self.rule.cooldown or 0)

    @property
    def due(self) -> float | None:
        """When it would fire with no change in the scene."""
        return self.fired + (self.rule.cooldown or 0) if self._owed and self.fired is not None else None

    @property
    def _owed(self) -> bool:
        return self.true and (bool(self.rule.repeat) or not self.told)
