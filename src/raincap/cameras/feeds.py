"""A thread for each camera looks for changes, and the cameras take turns at the one model."""

import logging
import math
import threading
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from raincap.cameras.config import CameraSettings
from raincap.cameras.sources import open_source
from raincap.cameras.sources.folders import Folder
from raincap.cameras.sources.samples import Event, Mark, Sample
from raincap.media.filters import Map
from raincap.video.selection import Selector

SECOND_CHANCE = 900.0  # seconds before a camera that refused us is tried again
MOST_WAITING = 3  # samples of one stream: enough for before, during and after a visit

Item = Sample | Event | Exception  # An exception says that the feed has given up.

_log = logging.getLogger(__name__)


class FairQueue:
    """A queue for each camera. The camera that has gone longest without the model is served first."""

    def __init__(self) -> None:
        self._queues: dict[str, list[tuple[Item, Map | None]]] = {}  # in the order of their turns
        self._changed = threading.Condition()
        self._warned: set[str] = set()

    def put(self, camera: str, item: Item, outline: Map | None = None) -> None:
        """If too many samples wait, the one whose outline is most like the next's is dropped. So a passer-by stays."""
        with self._changed:
            if camera not in self._queues:
                self._queues = {camera: [], **self._queues}
            queue = self._queues[camera]
            queue.append((item, outline))
            outlines = {place: each for place, (_, each) in enumerate(queue) if each is not None}
            if len(outlines) > MOST_WAITING:
                change = {one: np.square(outlines[one] - outlines[other]).sum() for one, other in pairwise(outlines)}
                del queue[min(change, key=change.__getitem__)]
                if camera not in self._warned:
                    self._warned.add(camera)
                    _log.warning("%s: it changes faster than the model captions, so like frames are skipped", camera)
            self._changed.notify()

    def take(self, timeout: float) -> tuple[str, Item] | None:
        with self._changed:
            if not self._changed.wait_for(lambda: any(self._queues.values()), timeout):
                return None
            camera = next(name for name, queue in self._queues.items() if queue)
            item, _ = self._queues[camera].pop(0)
            if isinstance(item, Sample):
                self._queues[camera] = self._queues.pop(camera)
            return camera, item


class Feed(threading.Thread):
    """Queues the samples of one camera that are worth a caption. A folder waits for each, and so drops nothing."""

    def __init__(
        self, camera: str, settings: CameraSettings, queue: FairQueue, marks: Mapping[str, Mark] | None
    ) -> None:
        super().__init__(name="raincap-feed", daemon=True)
        self._settings, self._put = settings, partial(queue.put, camera)
        self.source = open_source(settings.source, settings, self._put)
        self._due, self._served = math.inf, threading.Event()
        self.latest: Sample | None = None
        if isinstance(self.source, Folder):
            if marks is not None:
                self.source.resume(marks)
            self.source.look()  # Now, so that what comes while the model loads counts as new.

    def served(self, due: float) -> None:
        """Its sample has been dealt with. The first from the second `due` on is wanted even if nothing has changed."""
        self._due = due
        self._served.set()

    def run(self) -> None:
        while not self.source.stopped.is_set():
            try:
                self._follow()
            except Exception as error:  # It costs only this camera.
                self._put(error)
                if self._settings.retries is not None:
                    return
                self.source.stopped.wait(SECOND_CHANCE)

    def _follow(self) -> None:
        selector, stale = Selector(self._settings), math.inf
        with closing(self.source.samples()) as samples:
            for sample in samples:
                self.latest = sample
                # Rain, fog and dusk are by design no change of scene, so now and then we start afresh.
                if sample.upload or time.monotonic() >= stale or sample.seconds >= self._due:
                    selector.forget()
                if (picture := selector.choose(sample.burst)) is not None:
                    stale, self._due = time.monotonic() + (self._settings.refresh or math.inf), math.inf
                    self._served.clear()
                    self._put(replace(sample, burst=[picture]), selector.outline())
                    while isinstance(self.source, Folder) and not self._served.wait(0.2):
                        if self.source.stopped.is_set():
                            return
