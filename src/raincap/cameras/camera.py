"""One camera's rows: what the model says of its frames, what is new in that, and which rules it fires."""

import logging
import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from raincap.cameras.config import OFFLINE, CameraSettings, Rule
from raincap.cameras.feeds import ChosenFrame
from raincap.cameras.sources import Notice
from raincap.captioner import Captioner
from raincap.errors import one_line
from raincap.facts import THRESHOLD, named_in
from raincap.model.result import Caption
from raincap.model.sentences import Request
from raincap.outputs.rows import Row, rounded, row_of
from raincap.video.selection import same_words

GRACE = 30.0  # seconds for which a camera may be away before the rule "offline" is true

_log = logging.getLogger(__name__)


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


class Camera:
    """`state` is what an earlier run's `state()` gave, if there was one."""

    def __init__(self, name: str, settings: CameraSettings, state: Mapping[str, Any]) -> None:
        self.name, self.settings = name, settings
        self._said: str | None = None
        self._away_since: float | None = state.get("away_since")
        kept = {(name, condition): rest for name, condition, *rest in state.get("rules", [])}
        self._triggers = [Trigger(rule, *kept.get((rule.name, rule.condition), ())) for rule in settings.rules]
        self._warned = False

    def state(self) -> dict[str, Any]:
        rules = [[each.rule.name, each.rule.condition, each.true, each.told, each.fired] for each in self._triggers]
        return {"away_since": self._away_since, "rules": rules}

    @property
    def due(self) -> float:
        """When a rule that waits for its cool-down needs another look."""
        times = (each.due for each in self._triggers if each.rule.condition != OFFLINE)
        return min((time for time in times if time is not None), default=math.inf)

    def caption_row(self, frame: ChosenFrame, captioner: Captioner, method: str) -> tuple[Row, bool]:
        """The row for a frame, and whether it is news."""
        glimpse, questions = frame.glimpse, self.settings.asked
        prompts: list[Request | str] = [Request(self.settings.prompt, self.settings.detail), *questions]
        result, *replies = map(rounded, captioner.ask(frame.photo, prompts, method=method))
        answers = dict(zip(questions, replies, strict=True))
        row = row_of(result, time=_stamp(glimpse.time), source=glimpse.origin) | {"camera": self.name}
        if glimpse.start is not None:
            row["start"] = round(glimpse.start, 3)
        if answers:
            row["answers"] = {
                question: {"answer": each.text, "probability": each.probability} for question, each in answers.items()
            }
        if not result.blank:  # A dead picture says neither that the flood is over nor that it is not.
            self._judge(row, self._probabilities(result, answers), glimpse.seconds, result.text)
        holding = [tag for tag, probability in result.tags.items() if probability >= THRESHOLD]
        said = " ".join([result.text, *holding, *(each.text for each in replies)])
        news = glimpse.upload or "alerts" in row or self._said is None or not same_words(self._said, said)
        self._said = said
        return row, news

    def event_row(self, notice: Notice, *, lasting: bool = False) -> tuple[Row, bool]:
        """The row for a notice, and whether it is news. `lasting` says that the camera will not be back soon."""
        row = {"time": _stamp(notice.time), "source": notice.origin, "camera": self.name, "event": notice.event}
        row |= notice.details  # type: ignore[arg-type]
        if notice.event not in ("offline", "online"):
            return row, notice.event is not None
        now, was_away, away = notice.time.timestamp(), self._away_since is not None, notice.event == "offline"
        since = self._away_since = (self._away_since or now) if away else None
        gone = since is not None and (lasting or now - since >= GRACE)
        self._judge(row, {OFFLINE: float(gone)}, now, str(row.get("cause", "")))
        return row, away != was_away or "alerts" in row

    def _probabilities(self, result: Caption, answers: Mapping[str, Caption]) -> dict[str, float]:
        """Of each rule's condition. A model that gives no probability is taken at its word."""
        found = {}
        for rule in (each.rule for each in self._triggers if each.rule.condition != OFFLINE):
            if rule.is_question:
                answer = answers[rule.condition]
                given, stated = answer.probability, answer.text.lower().startswith("yes")
            else:
                given, stated = result.tags.get(rule.condition), rule.condition in named_in(result.text)
            if given is None and not self._warned:
                self._warned = True
                _log.warning("%s: the model gives no probability for '%s', so its words decide", self.name, rule.name)
            found[rule.condition] = float(stated) if given is None else given
        return found

    def _judge(self, row: Row, probabilities: Mapping[str, float], now: float, seen: str) -> None:
        judged = [each for each in self._triggers if each.rule.condition in probabilities]
        if fired := [each.rule.name for each in judged if each.fires(probabilities[each.rule.condition], now)]:
            row |= {"alerts": fired, "message": f"{self.name} ({', '.join(fired)}): {seen}", "id": secrets.token_hex(6)}


def as_text(row: Row, *, named: bool) -> str:
    """The time, the camera if `named`, the caption or the event, each answer, and the rules that fired."""
    if "event" in row:
        detail = row.get("cause") or row.get("error") or row.get("files")
        words = f"[{row['event']}: {detail}]" if detail else f"[{row['event']}]"
    else:
        words = row["caption"]
    columns = [row["time"], *([row["camera"]] if named else []), words]
    columns += [f"{question} {each['answer']}" for question, each in row.get("answers", {}).items()]
    columns += [f"ALERT: {name}" for name in row.get("alerts", [])]
    return "\t".join(map(one_line, columns))


def _stamp(time: datetime) -> str:
    return time.isoformat(timespec="milliseconds")
