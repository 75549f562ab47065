"""A thread for each camera looks for changes, and the cameras take turns at the one model."""

import logging
import math
import threading
import time
from collections.abc import Container, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from raincap.cameras.config import CameraSettings
from raincap.cameras.sources import open_source
from raincap.cameras.sources.folders import Folder
from raincap.cameras.sources.samples import Event, Mark, Sample
from raincap.media.filters import Map
from raincap.video.frames import Picture
from raincap.video.recordings import BURST_FRAMES
from raincap.video.scenes import ChangeDetector, Scene
from raincap.video.selection import Selector
from raincap.video.zones import Cells

SECOND_CHANCE = 900.0  # seconds before a camera that refused us is tried again
MOST_WAITING = 3  # looks at one stream: enough for before, during and after a visit

_BODY = 0.15  # of the frame's height. Whoever stands in a zone reaches above it.

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Look:
    """A sample that the model should see, and why."""

    sample: Sample  # Its burst is one picture, with the streaks taken out.
    frame: Picture  # as it came
    outline: Map  # the colours of its watched cells, by which two looks can be compared
    stirred: Cells  # since the last look
    changed: bool  # The scene is new.
    fresh: bool = False  # It is the first, an upload, or due for a refresh.


Item = Look | Event | Exception  # An exception says that the feed has given up.


class FairQueue:
    """A queue for each camera. The camera that has gone longest without the model is served first."""

    def __init__(self) -> None:
        self._queues: dict[str, list[Item]] = {}  # in the order of their turns
        self._changed, self._woken = threading.Condition(), False
        self._warned: set[str] = set()

    def put(self, camera: str, item: Item) -> None:
        """If too many looks wait, the one whose outline is most like the next's is dropped. So a passer-by stays."""
        with self._changed:
            if camera not in self._queues:
                self._queues = {camera: [], **self._queues}
            queue = self._queues[camera]
            queue.append(item)
            looks = [each for each in queue if isinstance(each, Look)]
            if len(looks) > MOST_WAITING:
                one, other = min(pairwise(looks), key=lambda two: np.square(two[0].outline - two[1].outline).sum())
                both = {why: getattr(one, why) | getattr(other, why) for why in ("stirred", "changed", "fresh")}
                queue[queue.index(other)] = replace(other, **both)
                queue.remove(one)
                if camera not in self._warned:
                    self._warned.add(camera)
                    _log.warning("%s: it changes faster than the model looks, so like frames are skipped", camera)
            self._changed.notify()

    def has(self, camera: str) -> bool:
        return bool(self._queues.get(camera))

    def wake(self) -> None:
        """Make `take` return, now or when it is next called."""
        with self._changed:
            self._woken = True
            self._changed.notify()

    def take(self, timeout: float, but: Container[str] = ()) -> tuple[str, Item] | None:
        def first() -> str | None:
            return next((name for name, queue in self._queues.items() if queue and name not in but), None)

        with self._changed:
            self._changed.wait_for(lambda: self._woken or first() is not None, timeout)
            self._woken = False
            if (camera := first()) is None:
                return None
            item = self._queues[camera].pop(0)
            if isinstance(item, Look):
                self._queues[camera] = self._queues.pop(camera)
            return camera, item


class Feed(threading.Thread):
    """Queues the samples of one camera that are worth a look. A folder waits for each, and so drops nothing."""

    def __init__(
        self, camera: str, settings: CameraSettings, queue: FairQueue, marks: Mapping[str, Mark] | None
    ) -> None:
        super().__init__(name="raincap-feed", daemon=True)
        self.settings, self._put = settings, partial(queue.put, camera)
        self.source = open_source(settings.source, settings, self._put)
        self._due, self._served = math.inf, threading.Event()
        self.tracking = False  # Then whatever stirs is worth a look.
        self.latest: Sample | None = None
        if isinstance(self.source, Folder):
            if marks is not None:
                self.source.resume(marks)
            self.source.look()  # Now, so that what comes while the model loads counts as new.

    def served(self, due: float) -> None:
        """Its look has been dealt with. One from the second `due` on is wanted even if nothing has changed."""
        self._due = due
        self._served.set()

    def run(self) -> None:
        while not self.source.stopped.is_set():
            try:
                self._follow()
            except Exception as error:  # It costs only this camera.
                self._put(error)
                if self.settings.retries is not None:
                    return
                self.source.stopped.wait(SECOND_CHANCE)

    def _follow(self) -> None:
        settings, last, seconds, stale = None, None, -math.inf, math.inf
        with closing(self.source.samples()) as samples:
            for sample in samples:
                self.latest, burst = sample, sample.burst
                if settings is not self.settings:
                    settings, last = self.settings, None
                    selector, near = Selector(settings), _near_zones(settings)
                    # In a small zone, a figure would be taken for a change of exposure. So this is of the whole frame.
                    motion = ChangeDetector(sensitivity=settings.sensitivity, ignore=settings.ignore)
                fresh = last is None or sample.upload or time.monotonic() >= stale
                due, seconds = not seconds <= sample.seconds < self._due, sample.seconds  # A clock may be set back.
                # Most samples show nothing new, which every second frame of a full burst can tell for half the work.
                glance = Scene(burst[::2] if self.tracking and len(burst) >= BURST_FRAMES else burst)
                if last and self.tracking and not (fresh or due or motion.stirred(glance, last[0], near).any()):
                    continue
                scene = glance if len(glance.history) == len(burst) else Scene(burst)
                stirred = motion.stirred(scene, last[1], near) if last and self.tracking else np.zeros_like(near)
                if fresh:
                    selector.forget()
                changed = (fresh or due or stirred.any() or not self.tracking) and selector.is_new(scene)
                if changed:
                    stale = time.monotonic() + (settings.refresh or math.inf)
                if changed or due or stirred.any():
                    last, self._due = (glance, scene), math.inf
                    self._served.clear()
                    picture = replace(sample, burst=[selector.picture(burst, scene)])
                    self._put(Look(picture, burst[0], scene.cells[near], stirred, changed, fresh))
                    while isinstance(self.source, Folder) and not self._served.wait(0.2):
                        if self.source.stopped.is_set():
                            return


def _near_zones(settings: CameraSettings) -> Cells:
    """Where someone whose feet are in a zone may show."""
    inside, counted = ChangeDetector(zones=settings.zones).watched, ChangeDetector(ignore=settings.ignore).watched
    near = inside.copy()
    for up in range(1, math.ceil(_BODY * len(inside)) + 1):
        near[:-up] |= inside[up:]
    return near & counted
