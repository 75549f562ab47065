"""The one loop, of `raincap watch` and of `watch()`: take a camera's turn at the model, and report.

A caption takes ten times as long as a look for visitors, so a second thread asks for those, one at a time.
"""

import logging
import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent import futures
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple

from raincap.cameras.asking import Replies, give_way
from raincap.cameras.camera import Camera
from raincap.cameras.config import CameraSettings, validated
from raincap.cameras.feeds import SECOND_CHANCE, FairQueue, Feed, Item, Look
from raincap.cameras.reports import Report, View
from raincap.cameras.sources import check_source, kind_of
from raincap.cameras.sources.folders import Folder
from raincap.cameras.sources.samples import Event, LoginRefused, Mark, Sample
from raincap.captioner import Captioner
from raincap.errors import ImageError, RaincapError, UsageError
from raincap.model.result import Caption

PATIENCE = 30.0  # seconds for which a visit's caption gives way to looks, and to captions that alerts wait for

Recall = Callable[[str], tuple[Mapping[str, Any], Mapping[str, Mark] | None]]

_log = logging.getLogger(__name__)


class Asked(NamedTuple):
    camera: Camera
    look: Look
    replies: futures.Future[Replies]


class Watcher:
    """Make it before the model loads. `recall` gives what an earlier run kept of a camera: its state and marks."""

    def __init__(self, cameras: Mapping[str, CameraSettings], recall: Recall = lambda _: ({}, None)) -> None:
        self.failures: dict[str, Exception] = {}  # of the cameras that are given up for now
        self._queue, self._stopping = FairQueue(), False
        self._cameras: dict[str, Camera] = {}
        self._feeds: dict[str, Feed] = {}
        self._states: dict[str, Mapping[str, Any]] = {}
        self._captions = 0
        self._uploads: dict[str, Look] = {}  # that wait for their captions
        self._held: set[str] = set()  # Folders drop nothing: each waits until its last look is wholly dealt with.
        self._wanted: dict[str, float] = {}  # since when each camera has waited for a caption
        for name, settings in cameras.items():
            self._states[name], marks = recall(name)
            self._feeds[name] = Feed(name, settings, self._queue, marks)

    def reports(
        self, captioner: Captioner, count: int | None = None, *, wait: bool = True, overlap: bool = True
    ) -> Iterator[Report]:
        """Go on until `stop`, or for `count` captions. If every camera is given up, raise the last one's error.

        A refused login is waited out instead, unless nothing has come yet and there is a `count` or no `wait`.
        Without `overlap`, the captioner is idle whenever a report is yielded.
        """
        for name, feed in self._feeds.items():
            self._cameras[name] = Camera(name, feed.settings, self._states[name], captioner)
            feed.tracking = self._cameras[name].tracking
            feed.start()
        asked, overlap = None, overlap and captioner.detector is not None
        with futures.ThreadPoolExecutor(1, "raincap-captions", give_way if overlap else None) as model:
            while not self._stopping and (count is None or self._captions < count):
                asked = asked or self._ask_next(model)
                if asked and (asked.replies.done() or not overlap):
                    yield from self._finish(asked)
                    asked = None
                elif taken := self._queue.take(0.2, but=self._held):
                    yield from self._serve(*taken, patient=self._captions > 0 or (wait and count is None))
                for name, camera in self._cameras.items():
                    if not (self._queue.has(name) or name in self._held):
                        yield from camera.tick()
            if asked and (count is None or self._captions < count):  # It was stopped, and this may raise an alert.
                yield from self._finish(asked)

    def _serve(self, name: str, item: Item, *, patient: bool) -> Iterator[Report]:
        camera = self._cameras[name]
        match item:
            case Look():
                self.failures.pop(name, None)
                camera.settings = self._feeds[name].settings
                if isinstance(self._feeds[name].source, Folder):
                    self._held.add(name)
                if item.sample.upload:  # Its camera's state changes only with its row, so a kill loses no alert.
                    self._uploads[name] = item
                else:
                    yield from self._attempt(camera, camera.look(item), item.sample)
            case Event():
                if item.kind == "online":
                    self.failures.pop(name, None)
                yield camera.note(item)
            case Exception():
                yield from self._give_up(camera, item, wait=patient)

    def _ask_next(self, model: futures.Executor) -> Asked | None:
        """For the camera that has waited longest. While looks wait too, only if that is long."""
        waiting = [name for name, camera in self._cameras.items() if camera.agenda.ready or name in self._uploads]
        self._wanted = {name: self._wanted.get(name, time.monotonic()) for name in waiting}
        urgent = {name for name in waiting if name in self._uploads or self._cameras[name].agenda.urgent}
        waited = {name: time.monotonic() - self._wanted[name] + PATIENCE * (name in urgent) for name in waiting}
        looks_wait = any(map(self._queue.has, self._cameras.keys() - self._held))
        if not waited or (looks_wait and max(waited.values()) < PATIENCE):
            return None
        name = max(waited, key=waited.__getitem__)
        camera, _ = self._cameras[name], self._wanted.pop(name)
        look = camera.agenda.take() if camera.agenda.ready else self._uploads[name]
        replies = model.submit(camera.asking(look))
        replies.add_done_callback(lambda _: self._queue.wake())
        return Asked(camera, look, replies)

    def _finish(self, asked: Asked) -> Iterator[Report]:
        camera, look, replies = asked
        if self._uploads.get(camera.name) is look:
            del self._uploads[camera.name]
            return self._attempt(camera, camera.look(look, replies.result), look.sample)
        return self._attempt(camera, camera.caption(replies.result), look.sample)

    def view(self, camera: str) -> View | None:
        """The latest frame, changed or not. None until there is one. Any thread may ask."""
        latest = self._feeds[camera].latest
        return self._cameras[camera].view(latest) if latest else None

    def reload(self, camera: str, settings: CameraSettings | None = None) -> None:
        """From the next look on, use the zones and states of `settings`, and read the examples again.

        Any thread may call it.
        """
        self._feeds[camera].settings = replace(settings or self._feeds[camera].settings)

    def stop(self) -> None:
        """End `reports` after the frame that it is busy with. It takes no lock, so a signal handler may call it."""
        self._stopping = True

    def close(self) -> None:
        """Let go of the cameras."""
        for feed in self._feeds.values():
            feed.source.stopped.set()
        deadline = time.monotonic() + 2
        for feed in filter(Feed.is_alive, self._feeds.values()):
            feed.join(max(0.0, deadline - time.monotonic()))

    def _attempt(self, camera: Camera, reports: Iterator[Report], sample: Sample) -> Iterator[Report]:
        try:
            for report in reports:
                self._captions += report.news and report.caption is not None
                yield report
        except ImageError as error:
            _log.warning("%s: %s", sample.source, error)
            yield camera.note(Event("error", sample.source, {"error": str(error)}, sample.marks))
        name, feed = camera.name, self._feeds[camera.name]
        if not isinstance(feed.source, Folder):
            feed.served(camera.due)
        elif name in self._held and not (camera.agenda.pending or name in self._uploads):
            self._held.remove(name)
            feed.served(camera.due)

    def _give_up(self, camera: Camera, error: Exception, *, wait: bool) -> Iterator[Report]:
        source = self._feeds[camera.name].source.name
        # Another library's error may quote the URL.
        cause = str(error).removeprefix(f"{source}: ") if isinstance(error, RaincapError) else type(error).__name__
        self.failures[camera.name] = error
        yield camera.note(Event("offline", source, {"cause": cause}), lasting=True)
        waiting = [
            name
            for name, failure in self.failures.items()
            if isinstance(failure, LoginRefused) and self._cameras[name].settings.retries is None
        ]
        if len(self.failures) == len(self._cameras) and not (wait and waiting):
            raise error
        later = f"trying again in {SECOND_CHANCE / 60:g} minutes" if camera.settings.retries is None else "giving it up"
        _log.warning("%s: %s; %s", source, cause, later)


@dataclass(frozen=True)
class LiveCaption:
    time: datetime
    """When the frame arrived, or its file was written."""
    source: str
    """The file, or the camera's address without its secrets."""
    caption: Caption
    start: float | None = None
    """Seconds into the file, if that is a clip."""

    @property
    def text(self) -> str:
        return self.caption.text


def watch(
    captioner: Captioner, source: str | os.PathLike[str], *, verify: bool = True, **options: Any
) -> Generator[LiveCaption, None, None]:
    """Follow an RTSP or HTTP URL, a webcam or a folder, and yield a caption whenever it says something new.

    `options` are the fields of `VideoOptions`, and `refresh`, `retries`, `backlog` and `newest_only` as in
    cameras.toml. `verify=False` accepts any TLS certificate. It raises VideoError if the camera refuses the first
    connection, or after `retries` reconnections in a row have failed. Close the generator to let go of the camera.
    """
    if options.keys() & {"when", "questions", "cooldown", "repeat"}:
        raise UsageError("rules and questions are for `raincap watch`")
    address = os.fsdecode(source)
    check_source(address)
    settings = validated(CameraSettings, {"insecure": not verify, **options, "source": address})
    with closing(Watcher({kind_of(address).name_of(address): settings})) as watcher:
        for report in watcher.reports(captioner, wait=False, overlap=False):
            if report.news and report.sample and report.caption:
                yield LiveCaption(report.sample.time, report.sample.source, report.caption, report.sample.start)
