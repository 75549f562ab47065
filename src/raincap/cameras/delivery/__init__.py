"""Where reports go: the log, saved pictures, and the outbox with its receivers. It also keeps what a restart needs."""

import io
import json
import logging
import secrets
import shutil
import zlib
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from raincap.cameras.config import Settings, slug
from raincap.cameras.delivery import home_assistant
from raincap.cameras.delivery.courier import Courier, Receiver, cause_of
from raincap.cameras.delivery.journal import CameraJournal, Post
from raincap.cameras.delivery.mqtt import Mqtt
from raincap.cameras.delivery.push import Push
from raincap.cameras.delivery.webhook import Webhook
from raincap.cameras.reports import Report
from raincap.cameras.rules import OFFLINE
from raincap.cameras.sources.samples import Mark
from raincap.errors import UsageError, one_line
from raincap.outputs.rows import Row
from raincap.system.storage import NO_ROOM, beside, locked, state_folder, write_atomically

RESERVE, RESERVE_SHARE = 500_000_000, 0.05  # Saving leaves free these bytes or this share of the disk, if that is less.

_log = logging.getLogger(__name__)


class Delivery:
    """With no output file, `show` gets each line. Rows that hold no caption are written only if `events` is set.

    A `trial` does not know all the cameras, and so withdraws none from Home Assistant.
    """

    def __init__(
        self, settings: Settings, show: Callable[[str], None], *, events: bool = True, trial: bool = False
    ) -> None:
        self._settings, self._show, self._events = settings, show, events
        self._has_rules = any(camera.when for camera in settings.cameras.values())
        self._saving = True
        with ExitStack() as stack:
            if settings.save:
                settings.save.mkdir(parents=True, exist_ok=True)
            sources = {name: camera.source for name, camera in settings.cameras.items()}
            journal = CameraJournal(_lock_state(settings, stack), settings.output, settings.format, sources)
            self._journal = stack.enter_context(closing(journal))
            receivers, self._mqtt = _receivers(settings, journal)
            self._couriers = [Courier(each, journal) for each in receivers]
            if self._mqtt:
                self._mqtt.start(self._couriers[-1].wake, withdraw=not trial)
                stack.callback(self._mqtt.close)
            for courier in self._couriers:
                stack.callback(courier.close)
            self.close = stack.pop_all().close

    def recall(self, camera: str) -> tuple[dict[str, Any], dict[str, Mark] | None]:
        """Its state when the last run ended, and the marks of its files if it was a folder."""
        marks = {file: Mark(*mark) for file, mark in self._journal.recall(f"files of {camera}").items()}
        known = camera in self._journal.recall("folders")
        return self._journal.recall("cameras").get(camera, {}), marks if known else None

    def publish(self, report: Report) -> None:
        row, name = report.row, report.row["camera"]
        told = report.news and ("alerts" in row or not self._has_rules)
        # With no alerts to show, its image in Home Assistant is that of its last caption.
        shown = report.news and all(rule.condition == OFFLINE for rule in self._settings.cameras[name].when)
        picture = _picture(report) if "alerts" in row or (self._couriers and shown) else None
        if "alerts" in row and picture and self._settings.save:
            self._save(picture, self._settings.save, row)
        facts: dict[str, Any] = {}
        if report.state != self._journal.recall("cameras").get(name):
            facts["cameras"] = {name: report.state}
        if report.marks is not None:
            facts |= {"folders": {name: True}, f"files of {name}": report.marks}
        posts = self._posts(row, picture) if told else []
        if self._mqtt:
            self._mqtt.show(name, home_assistant.states(report))
            if picture and shown:
                self._mqtt.show(name, {"image": picture})
        self._record(facts, row if report.news else None, posts)

    def _posts(self, row: Row, picture: bytes | None) -> list[Post]:
        """With no rule, rows are told as alerts would be, but to MQTT, which has them as states."""
        receivers = [each.receiver for each in self._couriers if "alerts" in row or each.receiver is not self._mqtt]
        if receivers and "alerts" not in row:
            row |= {"message": f"{row['camera']}: {_words(row)}", "id": secrets.token_hex(6)}
        return [Post(each.key, row, None if isinstance(each, Webhook) else picture) for each in receivers]

    def _record(self, facts: dict[str, Any], row: Row | None, posts: list[Post]) -> None:
        line = self._line(row) if row and (self._events or "event" not in row or "alerts" in row) else None
        self._journal.record(facts, line, posts)
        for courier in self._couriers if posts else ():
            courier.wake()
        try:
            if line and not self._settings.output:
                self._show(line)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise

    def _save(self, picture: bytes, folder: Path, row: Row) -> None:
        """An alert goes out even if its picture cannot be saved. Another then says so, once."""
        path = folder / slug(row["camera"]) / f"{datetime.fromisoformat(row['time']):%Y%m%d-%H%M%S}-{row['id']}.jpg"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            disk = shutil.disk_usage(folder)
            if disk.free - len(picture) < min(RESERVE, RESERVE_SHARE * disk.total):
                raise OSError(None, f"only {disk.free / 1e6:.0f} MB of the disk are free")
            write_atomically(path, picture)
        except OSError as error:
            if self._saving:
                _log.warning("%s", message := f"Saving pictures in {folder} is paused: {cause_of(error)}")
                alert = _alert(row["camera"], "saving paused", message) | {"event": "error", "error": message}
                self._record({}, alert, self._posts(alert, None))
            self._saving = False
        else:
            row["frame"], self._saving = str(path), True

    def _line(self, row: Row) -> str:
        settings = self._settings
        return json.dumps(row) if settings.format == "jsonl" else _as_text(row, named=len(settings.cameras) > 1)


def _as_text(row: Row, *, named: bool) -> str:
    """The time, the camera if `named`, the caption or the event, each answer, and the rules that fired."""
    columns = [row["time"], *([row["camera"]] if named else []), _words(row)]
    columns += [f"{question} {each['answer']}" for question, each in row.get("answers", {}).items()]
    columns += [f"ALERT: {name}" for name in row.get("alerts", [])]
    return "\t".join(map(one_line, columns))


def _words(row: Row) -> str:
    if "event" not in row:
        return row["caption"]
    detail = row.get("cause") or row.get("error") or row.get("files")
    detail = detail or ", ".join(visit["name"] for visit in row.get("visits", []))
    return f"[{row['event']}: {detail}]" if detail else f"[{row['event']}]"


def _picture(report: Report) -> bytes | None:
    if report.picture or not report.sample:
        return report.picture
    report.sample.photo.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def _alert(camera: str, name: str, message: str) -> Row:
    """One that comes from raincap itself, and from no rule."""
    time = datetime.now().astimezone().isoformat(timespec="milliseconds")
    about = {"time": time, "source": home_assistant.ITSELF, "camera": camera}
    return about | {"alerts": [name], "message": message, "id": secrets.token_hex(6)}


def _receivers(settings: Settings, journal: CameraJournal) -> tuple[list[Receiver], Mqtt | None]:
    """All of them, and the broker, which is the last."""
    mqtt = Mqtt(settings.mqtt, settings.cameras, journal) if settings.mqtt else None
    pushes = [Push(url, settings.notify[:place]) for place, url in enumerate(settings.notify)]
    return [each for each in (Webhook(settings.webhook) if settings.webhook else None, *pushes, mqtt) if each], mqtt


def _lock_state(settings: Settings, stack: ExitStack) -> Path | None:
    """The journal's file. With no output, the next run that has the same receivers finds it in the user's folder."""
    if settings.output:
        stack.enter_context(locked(settings.output))
        return beside(settings.output.resolve(), "state")
    if not any(urls := [settings.webhook, settings.mqtt, *settings.notify]):
        return None
    folder = state_folder()
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for run in range(100):  # Several may be going at once.
            with suppress(UsageError):
                stack.enter_context(locked(path := folder / f"{zlib.crc32(ascii(urls).encode()):08x}-{run}.state"))
                return path
    _log.warning("%s cannot be written, so a restart forgets the alerts that wait. Pass --output", folder)
    return None


def send_test_alert(settings: Settings, picture: bytes | None = None) -> dict[str, str | None]:
    """Try each receiver once, disturbing no running service. Returns, by their names, None or why it failed."""
    row = _alert(next(iter(settings.cameras)), "test", "This is a test of raincap's alerts.") | {"event": "test"}
    receivers, mqtt = _receivers(settings, CameraJournal(None))
    failures: dict[str, str | None] = {each.name: None for each in receivers}
    with ExitStack() as stack:
        if mqtt:
            stack.enter_context(closing(mqtt)).start(lambda: None, may_host=False)
        for receiver in receivers:
            try:
                receiver.send(Post(receiver.key, row, picture), 0)
            except Exception as error:
                failures[receiver.name] = cause_of(error)
    return failures
