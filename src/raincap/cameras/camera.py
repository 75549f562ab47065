"""One camera's reports: what the model says of its frames, what is new in that, and which rules it fires."""

import logging
import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from PIL import Image

from raincap.cameras.config import CameraSettings
from raincap.cameras.rules import OFFLINE, Trigger
from raincap.cameras.sources.samples import Event, Marks, Sample
from raincap.cameras.visits import Visit
from raincap.captioner import Captioner
from raincap.facts import THRESHOLD, Object, named_in
from raincap.model.request import Request
from raincap.model.result import Caption
from raincap.outputs.rows import Row, rounded, row_of
from raincap.video.selection import same_words

GRACE = 30.0  # seconds for which a camera may be away before the rule "offline" is true

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    """One step of the loop, with all that delivery needs of it."""

    row: Row
    news: bool  # It says something that the row before it did not.
    state: dict[str, Any]  # of the camera after it, for a restart
    marks: Marks | None
    sample: Sample | None = None  # These two are None for an event.
    caption: Caption | None = None
    visit: Visit | None = None  # It is reported when it begins, with each alert for it, and when it has ended.
    picture: bytes | None = None  # a JPEG with the boxes drawn, for an alert or a visit
    scores: Mapping[str, float | None] = field(default_factory=dict)  # by rule; None for one that cannot be told
    holding: frozenset[str] = frozenset()  # the rules that are true
    counts: Mapping[str, int] = field(default_factory=dict)  # of the people, vehicles and animals on a visit, by tag


@dataclass(frozen=True)
class View:
    """A camera's latest frame, and what is known of it."""

    time: datetime
    photo: Image.Image
    settings: CameraSettings
    objects: list[Object] = field(default_factory=list)  # all that are followed, visitors or not
    visits: list[Visit] = field(default_factory=list)  # that are going on, each with its latest box
    scores: Mapping[str, float | None] = field(default_factory=dict)  # These two are as in a report.
    holding: frozenset[str] = frozenset()
    states: Mapping[str, str | None] = field(default_factory=dict)
    lessons: Mapping[str, str] = field(default_factory=dict)  # how well each state's examples tell it, in words


class Camera:
    """`state` is that of an earlier run's last report, if there was one."""

    def __init__(self, name: str, settings: CameraSettings, state: Mapping[str, Any]) -> None:
        self.name, self.settings = name, settings
        self._said: str | None = None
        self._away_since: float | None = state.get("away_since")
        kept = {(name, condition): rest for name, condition, *rest in state.get("rules", [])}
        self._triggers = [Trigger(rule, *kept.get((rule.name, rule.condition), ())) for rule in settings.rules]
        self._warned = False
        self._scores: dict[str, float | None] = {rule.name: None for rule in settings.rules}

    def view(self, sample: Sample) -> View:
        return View(sample.time, sample.photo, self.settings, **self._standing())

    def _standing(self) -> dict[str, Any]:
        holding = frozenset(each.rule.name for each in self._triggers if each.true)
        return {"scores": dict(self._scores), "holding": holding}

    def state(self) -> dict[str, Any]:
        rules = [[each.rule.name, each.rule.condition, each.true, each.told, each.fired] for each in self._triggers]
        return {"away_since": self._away_since, "rules": rules}

    @property
    def due(self) -> float:
        """When a rule that waits for its cool-down needs another look."""
        times = (each.due for each in self._triggers if each.rule.condition != OFFLINE)
        return min((time for time in times if time is not None), default=math.inf)

    def caption(self, sample: Sample, captioner: Captioner) -> Report:
        questions = self.settings.asked
        prompts: list[Request | str] = [Request(self.settings.prompt, self.settings.detail), *questions]
        result, *replies = map(rounded, captioner.ask(sample.photo, prompts, method=self.settings.method))
        answers = dict(zip(questions, replies, strict=True))
        row = row_of(result, time=_stamp(sample.time), source=sample.source) | {"camera": self.name}
        if sample.start is not None:
            row["start"] = round(sample.start, 3)
        if answers:
            row["answers"] = {
                question: {"answer": each.text, "probability": each.probability} for question, each in answers.items()
            }
        if not result.blank:  # A dead picture says neither that the flood is over nor that it is not.
            self._judge(row, self._probabilities(result, answers), sample.seconds, result.text)
        holding = [tag for tag, probability in result.tags.items() if probability >= THRESHOLD]
        said = " ".join([result.text, *holding, *(each.text for each in replies)])
        news = sample.upload or "alerts" in row or self._said is None or not same_words(self._said, said)
        self._said = said
        return Report(row, news, self.state(), sample.marks, sample, result, **self._standing())

    def note(self, event: Event, *, lasting: bool = False) -> Report:
        """`lasting` says that the camera will not be back soon."""
        row: Row = {"time": _stamp(event.time), "source": event.source, "camera": self.name, "event": event.kind}
        row |= event.details
        news = event.kind is not None
        if event.kind in ("offline", "online"):
            now, was_away, away = event.time.timestamp(), self._away_since is not None, event.kind == "offline"
            since = self._away_since = (self._away_since or now) if away else None
            gone = since is not None and (lasting or now - since >= GRACE)
            self._judge(row, {OFFLINE: float(gone)}, now, str(row.get("cause", "")))
            news = away != was_away or "alerts" in row
        return Report(row, news, self.state(), event.marks, **self._standing())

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
        self._scores |= {each.rule.name: probabilities[each.rule.condition] for each in judged}
        if fired := [each.rule.name for each in judged if each.fires(probabilities[each.rule.condition], now)]:
            row |= {"alerts": fired, "message": f"{self.name} ({', '.join(fired)}): {seen}", "id": secrets.token_hex(6)}


def _stamp(time: datetime) -> str:
    return time.isoformat(timespec="milliseconds")
