"""The loop of `raincap watch`: take a camera's turn, caption its frame, and tell the log, the webhook and MQTT."""

import json
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from PIL import Image

from raincap.cameras.camera import Camera, Row, as_text
from raincap.cameras.config import Settings, slug
from raincap.cameras.feeds import ChosenFrame, Feed, Turns
from raincap.cameras.folders import Folder
from raincap.cameras.journal import CameraJournal
from raincap.cameras.mqtt import Mqtt
from raincap.cameras.sources import Mark, Marks, Notice
from raincap.cameras.webhook import Webhook
from raincap.captioner import Captioner
from raincap.errors import ImageError, RaincapError, UsageError
from raincap.system.storage import atomic_path, locked

_log = logging.getLogger(__name__)


class Service:
    """Enter it, which finds all that is wrong with the settings; then load a model, and call `run`.

    With no output file, `show` gets each line. Rows that hold no caption are written only if `events` is set.
    """

    def __init__(self, settings: Settings, show: Callable[[str], None], *, events: bool = True) -> None:
        self._settings, self._show, self._events = settings, show, events
        self._turns = Turns()
        self._feeds = {name: Feed(name, camera, self._turns) for name, camera in settings.cameras.items()}
        self._has_rules = any(camera.when for camera in settings.cameras.values())
        self._stopping = False
        self.failures: dict[str, Exception] = {}  # of the cameras that are given up for now
        self._check_folders()

    def __enter__(self) -> Self:
        settings = self._settings
        with ExitStack() as stack:
            if settings.save:
                settings.save.mkdir(parents=True, exist_ok=True)
            if settings.output:
                stack.enter_context(locked(settings.output))
            self._journal = journal = stack.enter_context(closing(CameraJournal(settings.output, settings.format)))
            self._mqtt = stack.enter_context(closing(Mqtt(settings.mqtt, settings.cameras))) if settings.mqtt else None
            self._webhook = (
                stack.enter_context(closing(Webhook(settings.webhook, journal))) if settings.webhook else None
            )
            self._cameras = {
                name: Camera(name, camera, journal.recall("cameras").get(name, {}))
                for name, camera in settings.cameras.items()
            }
            self._kept = {name: camera.state() for name, camera in self._cameras.items()}
            stack.callback(self._stop_feeds)
            for name, feed in self._feeds.items():
                marks = {file: Mark(*mark) for file, mark in journal.recall(f"files of {name}").items()}
                feed.prepare(marks if name in journal.recall("folders") else None)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def stop(self) -> None:
        """Make `run` return after the frame that it is busy with. It takes no lock, so a signal handler may call it."""
        self._stopping = True

    def run(self, captioner: Captioner, count: int | None = None) -> None:
        """Go on until `stop`, or for `count` captions. If every camera is given up, raise the last one's error."""
        for feed in self._feeds.values():
            feed.start()
        captions = 0
        while not self._stopping and captions != count:
            match self._turns.take(0.2):
                case name, ChosenFrame() as frame:
                    captions += self._caption(self._cameras[name], frame, captioner)
                    frame.done.set()
                case name, Notice() as notice:
                    if notice.event == "online":
                        self.failures.pop(name, None)
                    self._publish(*self._cameras[name].event_row(notice), notice.marks)
                case name, Exception() as error:
                    self._give_up(self._cameras[name], error)

    def _caption(self, camera: Camera, frame: ChosenFrame, captioner: Captioner) -> bool:
        glimpse = frame.glimpse
        self.failures.pop(camera.name, None)
        try:
            row, news = camera.caption_row(frame, captioner, self._settings.method)
        except ImageError as error:
            _log.warning("%s: %s", glimpse.origin, error)
            self._publish(*camera.event_row(Notice("error", glimpse.origin, {"error": str(error)})), glimpse.marks)
            return False
        self._feeds[camera.name].due = camera.due
        if "alerts" in row and self._settings.save:
            _save(frame.photo, self._settings.save, row)
        self._publish(row, news, glimpse.marks)
        return news

    def _give_up(self, camera: Camera, error: Exception) -> None:
        origin = self._feeds[camera.name].source.name
        # Another library's error may quote the URL.
        cause = str(error).removeprefix(f"{origin}: ") if isinstance(error, RaincapError) else type(error).__name__
        self.failures[camera.name] = error
        self._publish(*camera.event_row(Notice("offline", origin, {"cause": cause}), lasting=True), None)
        if len(self.failures) == len(self._cameras):
            raise error
        _log.warning("%s: %s; going on with the other cameras", origin, cause)

    def _publish(self, row: Row, news: bool, marks: Marks | None) -> None:
        name = row["camera"]
        facts: dict[str, Any] = {}
        if (state := self._cameras[name].state()) != self._kept[name]:
            facts["cameras"], self._kept[name] = {name: state}, state
        if marks is not None:
            facts |= {"folders": {name: True}, f"files of {name}": marks}
        written = news and (self._events or "event" not in row or "alerts" in row)
        line = self._line(row) if written else None
        posted = self._webhook and news and ("alerts" in row or not self._has_rules)
        self._journal.record(facts, line, json.dumps(row).encode() if posted else None)
        if line and not self._settings.output:
            self._show(line)
        if posted and self._webhook:
            self._webhook.wake()
        if self._mqtt:
            self._mqtt.show(row)

    def _line(self, row: Row) -> str:
        return json.dumps(row) if self._settings.format == "jsonl" else as_text(row, named=len(self._cameras) > 1)

    def _check_folders(self) -> None:
        save = self._settings.save
        for feed in self._feeds.values():
            if save and isinstance(feed.source, Folder) and save.resolve().is_relative_to(feed.source.path.resolve()):
                raise UsageError(f"{save} is inside {feed.source.name}, where each saved frame would be an upload")

    def _stop_feeds(self) -> None:
        for feed in self._feeds.values():
            feed.stop()
        deadline = time.monotonic() + 3
        for feed in self._feeds.values():
            feed.join(max(0.0, deadline - time.monotonic()))


def _save(photo: Image.Image, folder: Path, row: Row) -> None:
    """An alert goes out even if its frame cannot be saved."""
    path = folder / slug(row["camera"]) / f"{datetime.fromisoformat(row['time']):%Y%m%d-%H%M%S}-{row['id']}.jpg"
    try:
        with atomic_path(path) as partial:
            photo.save(partial, "JPEG", quality=90)
    except OSError as error:
        _log.warning("%s: %s", path, error.strerror or error)
    else:
        row["frame"] = str(path)
