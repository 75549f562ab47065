"""When a rule fires."""

from dataclasses import dataclass

from raincap.cameras.settings import Rule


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
