"""One camera's reports: who comes and goes, what the model says of its frames, and which rules that fires."""

import logging
import math
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial
from typing import Any

from raincap.cameras.agenda import Agenda
from raincap.cameras.asking import Replies, ask
from raincap.cameras.config import CameraSettings
from raincap.cameras.feeds import Look
from raincap.cameras.reports import Report, View, drawn, in_short
from raincap.cameras.rules import OFFLINE, Rule, Trigger
from raincap.cameras.sources import kind_of
from raincap.cameras.sources.samples import Event, Marks, Sample
from raincap.cameras.states import TaughtStates
from raincap.cameras.visit_rules import Owed, VisitRules
from raincap.cameras.visits import LOST, Track, Tracker, Visit
from raincap.captioner import Captioner
from raincap.facts import THINGS, THRESHOLD, named_in
from raincap.model.pixels import is_blank
from raincap.model.questions import UNKNOWN
from raincap.model.request import Request
from raincap.model.result import Caption
from raincap.outputs.rows import Row, rounded, row_of
from raincap.video.selection import WEATHER_EVERY, WeatherLog, same_words
from raincap.video.zones import Box

GRACE = 30.0  # seconds for which a camera may be away before the rule "offline" is true

_log = logging.getLogger(__name__)


class Camera:
    """`state` is that of an earlier run's last report, if there was one. Times are seconds on the camera's clock.

    If the model has no detector, there are no visits, and a rule such as `person` goes by the caption's tags.
    """

    def __init__(self, name: str, settings: CameraSettings, state: Mapping[str, Any], captioner: Captioner) -> None:
        self.name, self.settings, self.agenda = name, settings, Agenda()
        self._captioner, self.tracking = captioner, captioner.detector is not None
        self._source = kind_of(settings.source).name_of(settings.source)
        kept = {(name, condition): rest for name, condition, *rest in state.get("rules", [])}
        self._triggers = [Trigger(rule, *kept.get((rule.name, rule.condition), ())) for rule in settings.rules]
        for_visits = [each for each in self._triggers if self.tracking and each.rule.condition in THINGS]
        self._for_scenes = [t for t in self._triggers if t not in for_visits and t.rule.condition != OFFLINE]
        self._scores: dict[str, float | None] = {rule.name: None for rule in settings.rules}
        self._tracker, self._visit_rules = Tracker(state), VisitRules(for_visits, state.get("owed", {}))
        self._weather, self._states = WeatherLog(captioner), TaughtStates(name, captioner)
        self._away_since: float | None = state.get("away_since")
        self._clock = time.time(), time.monotonic()  # its own and ours, at the last look
        self._said: str | None = None
        self._tags: Mapping[str, float] = {}  # of the last caption
        self._warned = False
        for rule in settings.rules:
            if (question := Request(rule.condition).question) and any(each.unknowable for each in question.claims):
                advice = "Teach it a state instead, with a few examples: see Taught states in the manual"
                _log.warning("%s: the model can never tell '%s'. %s", name, rule.condition, advice)

    def view(self, sample: Sample) -> View:
        tracks, states = self._tracker.tracks, self._states
        objects = [*(each.thing for each in tracks), *self._tracker.fixtures]
        visits = [replace(each.visit, box=each.thing["box"]) for each in tracks if each.visit]
        about = {"states": states.likeliest, "lessons": states.lessons, **self._standing()}
        return View(sample.time, sample.photo, self.settings, objects, visits, **about)

    @property
    def due(self) -> float:
        """When it needs another look, even if nothing has stirred."""
        if any(each.visit or each.zones for each in self._tracker.tracks):
            return -math.inf
        return min(self._weather.read_at + WEATHER_EVERY, self._rule_due, self._visit_rules.due)

    @property
    def _rule_due(self) -> float:
        """When a rule that waits for its cool-down needs another caption."""
        times = (each.due for each in self._for_scenes if self._scores[each.rule.name] is not None)
        return min((time for time in times if time is not None and not self.agenda.pending), default=math.inf)

    def asking(self, look: Look) -> Callable[[], Replies]:
        """What gets the replies for its caption."""
        return partial(ask, self._captioner, look, self.settings, [each.rule for each in self._for_scenes])

    # The steps that give reports.

    def look(self, look: Look, replies: Callable[[], Replies] | None = None) -> Iterator[Report]:
        """An upload has one row for its caption and its alerts, and so comes with its `replies`."""
        sample, now, changed = look.sample, look.sample.seconds, []
        said = replies() if replies else None
        if sample.upload and abs(now - self._clock[0]) > LOST:  # Such a camera never shows that a visitor has gone.
            for trigger in (each for each in self._for_scenes if each.rule.condition in THINGS):
                trigger.true = trigger.told = False
        self._clock = now, time.monotonic()
        self.agenda.release(now)
        self._states.learn(self.settings)
        if self.tracking and not is_blank(sample.photo):
            changed = self._tracker.follow(look, self.settings, self._captioner)
        visitors = self._tracker.visitors
        self._scores |= self._visit_rules.note(visitors, changed, sample)
        urgent = look.fresh or now >= self._rule_due or self._has_turned(look)
        if sample.upload or (not self.tracking and (urgent or look.changed)):
            boxes = {each: each.thing["box"] for each in visitors if each in changed}
            said = said or self.asking(look)()
            yield from self._captioned(look, said, boxes, changed, *self._visit_rules.fire(now))
            return
        self.agenda.note_visitors(look, visitors, changed)
        busy = visitors or (self._visit_rules.triggers and look.stirred.any())
        self.agenda.note_scene(look, 1.5 * self.settings.every if busy else 0)
        if urgent:
            self.agenda.put_first(look)
        self.agenda.release(now)
        yield from self._in_short(sample, changed, *self._visit_rules.fire(now))

    def caption(self, replies: Callable[[], Replies]) -> Iterator[Report]:
        """Of the look that was last taken from the agenda."""
        look, boxes = self.agenda.finish()
        if look.sample.start is not None:  # A clip has stood still meanwhile.
            self._clock = self._clock[0], time.monotonic()
        yield from self._captioned(look, replies(), boxes, [], [], Owed())

    def tick(self) -> Iterator[Report]:
        """What is due by the clock alone: the end of a cool-down, or of a visit that no more is heard of."""
        now = self._clock[0] + time.monotonic() - self._clock[1]
        if ended := self._tracker.lose(now, self.settings):
            self._scores |= self._visit_rules.note(self._tracker.visitors, ended, None)
        self.agenda.release(now)
        fired, told = self._visit_rules.fire(now)
        if ended or fired:
            yield from self._in_short(None, ended, fired, told)

    def note(self, event: Event, *, lasting: bool = False) -> Report:
        """`lasting` says that the camera will not be back soon."""
        row: Row = {"time": _stamp(event.time), "source": event.source, "camera": self.name, "event": event.kind}
        row |= event.details
        news = event.kind is not None
        if event.kind in ("offline", "online"):
            now, was_away, away = event.time.timestamp(), self._away_since is not None, event.kind == "offline"
            since = self._away_since = (self._away_since or now) if away else None
            gone = float(since is not None and (lasting or now - since >= GRACE))
            fired = self._judge({each.name: gone for each in self.settings.rules if each.condition == OFFLINE}, now)
            row |= self._alert(fired, str(row.get("cause", "")))
            news = away != was_away or bool(fired)
        return self._report(row, news, event.marks)

    # What they say.

    def _in_short(self, sample: Sample | None, changed: list[Track], fired: list[str], told: Owed) -> Iterator[Report]:
        """With no caption by the model."""
        visits, marks = [*told.visits.values()], sample.marks if sample else None
        report = self.note(Event(None, self._source, marks=marks))
        if fired:
            result = in_short(visits, told.things, self._weather.facts, self.settings.method)
            result, self._said = replace(result, tags={**self._tags, **result.tags}), result.text
            row = self._row(result, sample, visits) | self._alert(fired, result.text)
            report = self._report(row, True, marks, sample=sample, caption=result, picture=told.picture)
        yield from self._with_visits(report, visits, changed, sample)

    def _captioned(
        self,
        look: Look,
        replies: Replies,
        boxes: Mapping[Track, Box],
        changed: list[Track],
        fired: list[str],
        told: Owed,
    ) -> Iterator[Report]:
        sample = look.sample
        result, answers, scores = self._take_in(look, replies)
        fired = sorted([*fired, *self._judge(scores, sample.seconds)], key=[*self._scores].index)
        # In the whole frame, a visitor may be too small for the caption.
        named = {kind for kind in THINGS if result.tags.get(kind, 0) >= THRESHOLD}
        shown = {t.visit: box for t, box in boxes.items() if t.visit and (t.kind in named or t in changed)}
        visits = [*(told.visits | {each.id: each for each in shown}).values()]
        words = result.text
        if any(each.ended or each.kind not in named for each in told.visits.values()):
            words = in_short([*told.visits.values()], told.things, self._weather.facts, self.settings.method).text
        row = self._row(result, sample, visits)
        if answers:
            row["answers"] = {key: {"answer": r.text, "probability": r.probability} for key, r in answers.items()}
        holding = [tag for tag, probability in result.tags.items() if probability >= THRESHOLD]
        said = " ".join([result.text, *holding, *(each.text for each in answers.values()), str(row.get("states"))])
        news = sample.upload or bool(fired) or self._said is None or not same_words(self._said, said)
        self._said, self._tags = said, result.tags
        picture = told.picture or (drawn(sample, shown.values()) if fired or shown else None)
        row |= self._alert(fired, words)
        report = self._report(row, news, sample.marks, sample=sample, caption=result, picture=picture)
        yield from self._with_visits(report, visits, changed, sample)

    def _with_visits(
        self, report: Report, visits: Sequence[Visit], changed: Sequence[Track], sample: Sample | None
    ) -> Iterator[Report]:
        """The report, a quiet copy for each further visit in its row, and an event for those that are not in it."""
        row = {key: value for key, value in report.row.items() if key not in ("alerts", "message", "id")}
        yield replace(report, visit=next(iter(visits), None))
        yield from (replace(report, row=row, news=False, marks=None, visit=visit) for visit in visits[1:])
        for visit in (each.visit for each in changed if each.visit and each.visit not in visits):
            at = sample.time if sample else datetime.now().astimezone()
            event = Event("left" if visit.ended else "arrived", self._source, {"visits": [asdict(visit)]}, time=at)
            picture = drawn(sample, [visit.box]) if sample and not visit.ended else None
            yield replace(self.note(event), visit=visit, picture=picture)

    # Judging what the model says.

    def _has_turned(self, look: Look) -> bool:
        """Whether the weather or a taught state is new, or the weather would now turn a rule."""
        before, turned = self._states.likeliest, self._weather.turned(look.frame, look.sample.seconds)
        was_read = self._weather.read_at == look.sample.seconds
        if look.changed or was_read:
            self._states.tell(look.sample.photo)
        tags = {tag: round(each, 3) for tag, each in self._weather.facts.tags.items() if was_read}
        flips = (t.true != t.holds_at(tags[t.rule.condition]) for t in self._for_scenes if t.rule.condition in tags)
        return turned or any(flips) or before != self._states.likeliest

    def _take_in(self, look: Look, replies: Replies) -> tuple[Caption, dict[str, Caption], dict[str, float | None]]:
        """The caption, the answers, and the score of each rule about the scene."""
        weather, result, answers, in_zones = replies
        result, scores = rounded(replace(result, tags={**result.tags, **weather.tags})), {}
        self._weather.told(weather, look.sample.seconds)
        self._states.tell(look.sample.photo)
        for rule in (each.rule for each in self._for_scenes):
            seen = in_zones.get(rule.name) or answers.get(rule.condition, result)
            answers = answers | {rule.name: seen} if rule.zone and rule.is_question else answers
            # A dead picture says neither that the flood is over nor that it is not.
            scores[rule.name] = None if result.blank or seen.blank else self._score(rule, seen)
        return result, answers, scores

    def _score(self, rule: Rule, seen: Caption) -> float | None:
        """None if it cannot be told. A model that gives no probability is taken at its word."""
        if rule.state:
            return self._states.chances.get(rule.state[0], {}).get(rule.state[1])
        if rule.is_question:
            given, stated = seen.probability, seen.text.lower().startswith("yes")
            if given == UNKNOWN or (given is None and not re.match(r"(yes|no)\b", seen.text.lower())):
                return None
        else:
            given, stated = seen.tags.get(rule.condition), rule.condition in named_in(seen.text)
        if given is None and not self._warned:
            self._warned = True
            _log.warning("%s: the model gives no probability for '%s', so its words decide", self.name, rule.name)
        return float(stated) if given is None else given

    def _judge(self, scores: Mapping[str, float | None], now: float) -> list[str]:
        """The rules that these scores fire."""
        self._scores |= scores
        judged = ((each, scores.get(each.rule.name)) for each in self._triggers)
        return [each.rule.name for each, score in judged if score is not None and each.fires(score, now)]

    # Rows and reports.

    def _row(self, result: Caption, sample: Sample | None, visits: Sequence[Visit]) -> Row:
        at, source = (sample.time, sample.source) if sample else (datetime.now().astimezone(), self._source)
        row = row_of(result, time=_stamp(at), source=source) | {"camera": self.name}
        if sample and sample.start is not None:
            row["start"] = round(sample.start, 3)
        more = {"states": self._states.likeliest, "visits": [asdict(each) for each in visits]}
        return row | {key: value for key, value in more.items() if value}

    def _alert(self, fired: list[str], words: str) -> Row:
        """The fields that make a row an alert."""
        message = f"{self.name} ({', '.join(fired)}): {words}"
        return {"alerts": fired, "message": message, "id": secrets.token_hex(6)} if fired else {}

    def _report(self, row: Row, news: bool, marks: Marks | None, **more: Any) -> Report:
        if "alerts" in row and "guess" in row:  # An alert says only what is sure.
            row["guess"] = None
        rules = [[each.rule.name, each.rule.condition, each.true, each.told, each.fired] for each in self._triggers]
        state = {"away_since": self._away_since, "rules": rules, "owed": self._visit_rules.state()}
        kinds = Counter(each.kind for each in self._tracker.visitors)
        counts = {kind: kinds[kind] for kind in THINGS if self.tracking}
        return Report(row, news, state | self._tracker.state(), marks, counts=counts, **self._standing(), **more)

    def _standing(self) -> dict[str, Any]:
        holding = frozenset(t.rule.name for t in self._triggers if t.true and self._scores[t.rule.name] is not None)
        return {"scores": dict(self._scores), "holding": holding}


def _stamp(time: datetime) -> str:
    return time.isoformat(timespec="milliseconds")
