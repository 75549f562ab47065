"""The rules that send alerts: as the owner writes them, and when each fires."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from raincap.errors import UsageError
from raincap.facts import TAGS, THRESHOLD
from raincap.model.request import Request

OFFLINE = "offline"  # a rule about the camera itself

_RELEASE = 0.6  # A rule is false again below this share of its threshold.

Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Rule(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    condition: str = Field(alias="if")  # a tag, "offline" or a yes-or-no question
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
        elif not Request(self.condition or None).is_yes_or_no:
            raise UsageError(
                f"'{self.condition[:80]}' is neither a yes-or-no question, such as \"Is the gate open?\", "
                f"nor one of {', '.join(TAGS)}, {OFFLINE}"
            )
        self.name, self.below = self.name or self.condition, self.below or _RELEASE * self.above
        if self.below > self.above:
            raise UsageError(f"below ({self.below:g}) must not be over above ({self.above:g})")
        return self

    @property
    def is_question(self) -> bool:
        return self.condition not in (*TAGS, OFFLINE)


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
        self.true = probability >= (self.rule.below if self.true else self.rule.above)
        self.told &= self.true
        # Either way round, for the files of a camera whose clock was set back.
        if not self._owed or (self.fired is not None and abs(now - self.fired) < (self.rule.cooldown or 0)):
            return False
        self.told, self.fired = True, now
        return True

    @property
    def due(self) -> float | None:
        """When it would fire with no change in the scene."""
        return self.fired + (self.rule.cooldown or 0) if self._owed and self.fired is not None else None

    @property
    def _owed(self) -> bool:
        return self.true and (bool(self.rule.repeat) or not self.told)
