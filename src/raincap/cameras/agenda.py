"""Which of a camera's looks get a caption, and when. A caption is slow, and must not hold up an alert."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from raincap.cameras.feeds import Look
from raincap.cameras.visits import Track
from raincap.video.zones import Box

BEST_OF = 5.0  # seconds at the beginning of a visit, whose best frame is captioned
MOST_PUT_OFF = 15.0  # seconds for which the caption of a new scene waits for visitors to go

_MOST_READY = 4


class Best(NamedTuple):
    """The look in which a visitor has been largest and surest so far."""

    look: Look
    box: Box
    merit: float
    until: float


class Agenda:
    """Times are seconds on the camera's clock."""

    def __init__(self) -> None:
        self.ready: deque[tuple[Look, dict[Track, Box]]] = deque()  # with those it is the best of
        self.urgent: set[Look] = set()  # of those that are ready. An alert may be waiting for one.
        self._taken: tuple[Look, dict[Track, Box]] | None = None
        self._best: dict[Track, Best] = {}
        self._scene: Look | None = None
        self._since, self._until = 0.0, 0.0

    @property
    def pending(self) -> bool:
        """A caption waits for the model, or is with it."""
        return bool(self.ready or self._taken)

    def note_visitors(self, look: Look, visitors: Sequence[Track], changed: Sequence[Track]) -> None:
        now = look.sample.seconds
        for track in visitors:
            left, top, right, bottom = box = track.thing["box"]
            merit, best = track.thing["score"] * (right - left) * (bottom - top), self._best.get(track)
            if track in changed or (best and track.seen == now and merit > best.merit):
                self._best[track] = Best(look, box, merit, best.until if best else now + BEST_OF)

    def note_scene(self, look: Look, wait: float) -> None:
        """A new scene gets its caption once a look is not followed by another within the seconds that it can wait."""
        now = look.sample.seconds
        if look.changed or self._scene:
            self._since = self._since if self._scene else now
            self._scene, self._until = look, min(self._since + MOST_PUT_OFF, now + wait)

    def put_first(self, look: Look) -> None:
        """Its caption cannot wait, and does for the new scene's too."""
        self._scene = None
        self.urgent.add(look)
        self.release(math.inf)
        if not any(each is look for each, _ in self.ready):
            self._add([(look, {})])

    def release(self, now: float) -> None:
        """Make ready those whose time has come. Visitors whose best frame is the same share a caption."""
        ripe: dict[Look, dict[Track, Box]] = {}
        for track, best in list(self._best.items()):
            if now >= best.until or (track.visit and track.visit.ended):
                ripe.setdefault(best.look, {})[track] = self._best.pop(track).box
        if self._scene and not self._best and not self._since <= now < self._until:
            ripe.setdefault(self._scene, {})
            self._scene = None
        self._add(sorted(ripe.items(), key=lambda each: each[0].sample.seconds))

    def _add(self, looks: Sequence[tuple[Look, dict[Track, Box]]]) -> None:
        """If too many wait, the oldest that is not urgent is dropped, or else the oldest."""
        self.ready.extend(looks)
        while len(self.ready) > _MOST_READY:
            self.ready.remove(dropped := min(self.ready, key=lambda each: each[0] in self.urgent))
            self.urgent.discard(dropped[0])

    def take(self) -> Look:
        self._taken = self.ready.popleft()
        self.urgent.discard(self._taken[0])
        return self._taken[0]

    def finish(self) -> tuple[Look, dict[Track, Box]]:
        """The one that was taken. It comes without its marks, which were reported when it was looked at."""
        assert self._taken
        (look, boxes), self._taken = self._taken, None
        return replace(look, sample=replace(look.sample, marks=None)), boxes
