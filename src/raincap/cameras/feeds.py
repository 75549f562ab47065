"""A thread for each camera looks for changes, and the cameras take turns at the one model."""

import logging
import math
import threading
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image

from raincap.cameras.config import CameraSettings
from raincap.cameras.folders import Folder
from raincap.cameras.sources import Glimpse, Mark, Notice
from raincap.cameras.streams import Stream
from raincap.cameras.watching import find_source, is_device
from raincap.video.scenes import Map

SECOND_CHANCE = 900.0  # seconds before a camera that refused us is tried again
MOST_WAITING = 3  # frames of one stream: enough for before, during and after a visit

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ChosenFrame:
    """A frame that is worth a caption."""

    glimpse: Glimpse  # without its burst
    photo: Image.Image
    outline: Map
    done: threading.Event = field(default_factory=threading.Event)


Item = ChosenFrame | Notice | Exception  # An exception says that the feed has given up.


class Turns:
    """A queue for each camera. The camera that has gone longest without the model is served first."""

    def __init__(self) -> None:
        self._queues: dict[str, list[Item]] = {}  # in the order of their turns
        self._changed = threading.Condition()
        self._warned: set[str] = set()

    def put(self, camera: str, item: Item) -> None:
        """If too many frames wait, the one most like the next is dropped. So all that is seen of a passer-by stays."""
        with self._changed:
            if camera not in self._queues:
                self._queues = {camera: [], **self._queues}
            queue = self._queues[camera]
            queue.append(item)
            frames = [each for each in queue if isinstance(each, ChosenFrame)]
            if len(frames) > MOST_WAITING:
                alike = min(pairwise(frames), key=lambda pair: np.square(pair[0].outline - pair[1].outline).sum())
                queue.remove(alike[0])
                if camera not in self._warned:
                    self._warned.add(camera)
                    _log.warning("%s: it changes faster than the model captions, so like frames are skipped", camera)
            self._changed.notify()

    def take(self, timeout: float) -> tuple[str, Item] | None:
        with self._changed:
            if not self._changed.wait_for(lambda: any(self._queues.values()), timeout):
                return None
            camera = next(name for name, queue in self._queues.items() if queue)
            item = self._queues[camera].pop(0)
            if isinstance(item, ChosenFrame):
                self._queues[camera] = self._queues.pop(camera)
            return camera, item


class Feed:
    """Puts what one camera shows into `turns`. A folder waits for each of its turns, and so drops nothing."""

    def __init__(self, name: str, settings: CameraSettings, turns: Turns) -> None:
        self.name, self._settings, self._turns = name, settings, turns
        self.source = self._find()
        self.due = math.inf  # A frame from this second of its clock on is captioned even if nothing has changed.
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="raincap-feed", daemon=True)

    def prepare(self, marks: Mapping[str, Mark] | None) -> None:
        """List a folder now, so that what comes while the model loads counts as new."""
        if isinstance(self.source, Folder):
            if marks is not None:
                self.source.resume(marks)
            self.source.look()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self.source.close()

    def join(self, timeout: float) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _find(self) -> Stream | Folder:
        settings, address = self._settings, self._settings.source
        if "://" in address or Path(address).is_file() or (is_device(address) and not Path(address).is_dir()):
            source = find_source(address, verify=not settings.insecure)
        else:  # It need not be there yet: a share may be mounted later.
            source = Folder(Path(address), newest_only=settings.newest_only, backlog=settings.backlog)
        source.listener = lambda notice: self._turns.put(self.name, notice)
        return source

    def _run(self) -> None:
        while not self._stop.is_set():
            try:
                self._follow()
            except Exception as error:  # It costs only this camera.
                self._turns.put(self.name, error)
                if self._settings.retries is not None or self._stop.wait(SECOND_CHANCE):
                    return
                if isinstance(self.source, Stream):
                    self.source = self._find()

    def _follow(self) -> None:
        settings, selector, stale = self._settings, self._settings.selector(), math.inf
        with closing(self.source.glimpses(settings.every, settings.retries)) as glimpses:
            for glimpse in glimpses:
                # Rain, fog and dusk are by design no change of scene, so now and then we start afresh.
                if glimpse.upload or time.monotonic() >= stale or glimpse.seconds >= self.due:
                    selector.forget()
                if photo := selector.choose(glimpse.burst):
                    stale, self.due = time.monotonic() + (settings.refresh or math.inf), math.inf
                    frame = ChosenFrame(replace(glimpse, burst=[]), photo, selector.outline())
                    self._turns.put(self.name, frame)
                    while isinstance(self.source, Folder) and not frame.done.wait(0.2):
                        if self._stop.is_set():
                            return
