"""Where reports go: the log, saved frames, the webhook and MQTT. It also keeps what a restart must know."""

import json
import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path
from typing import Any

from PIL import Image

from raincap.cameras.camera import Report
from raincap.cameras.config import Settings, slug
from raincap.cameras.delivery.journal import CameraJournal
from raincap.cameras.delivery.mqtt import Mqtt
from raincap.cameras.delivery.webhook import Webhook
from raincap.cameras.sources.samples import Mark
from raincap.errors import one_line
from raincap.outputs.rows import Row
from raincap.system.storage import atomic_path, locked

_log = logging.getLogger(__name__)


class Delivery:
    """With no output file, `show` gets each line. Rows that hold no caption are written only if `events` is set."""

    def __init__(self, settings: Settings, show: Callable[[str], None], *, events: bool = True) -> None:
        self._settings, self._show, self._events = settings, show, events
        self._has_rules = any(camera.when for camera in settings.cameras.values())
        with ExitStack() as stack:
            if settings.save:
                settings.save.mkdir(parents=True, exist_ok=True)
            if settings.output:
                stack.enter_context(locked(settings.output))
            self._journal = journal = stack.enter_context(closing(CameraJournal(settings.output, settings.format)))
            journal.hide_tokens({name: camera.source for name, camera in settings.cameras.items()})
            self._mqtt = stack.enter_context(closing(Mqtt(settings.mqtt, settings.cameras))) if settings.mqtt else None
            self._webhook = (
                stack.enter_context(closing(Webhook(settings.webhook, journal))) if settings.webhook else None
            )
            self.close = stack.pop_all().close

    def recall(self, camera: str) -> tuple[dict[str, Any], dict[str, Mark] | None]:
        """Its state when the last run ended, and the marks of its files if it was a folder."""
        marks = {file: Mark(*mark) for file, mark in self._journal.recall(f"files of {camera}").items()}
        known = camera in self._journal.recall("folders")
        return self._journal.recall("cameras").get(camera, {}), marks if known else None

    def publish(self, report: Report) -> None:
        row, name = report.row, report.row["camera"]
        if "alerts" in row and report.sample and self._settings.save:
            _save(report.sample.photo, self._settings.save, row)
        facts: dict[str, Any] = {}
        if report.state != self._journal.recall("cameras").get(name):
            facts["cameras"] = {name: report.state}
        if report.marks is not None:
            facts |= {"folders": {name: True}, f"files of {name}": report.marks}
        written = report.news and (self._events or "event" not in row or "alerts" in row)
        line = self._line(row) if written else None
        posted = self._webhook and report.news and ("alerts" in row or not self._has_rules)
        self._journal.record(facts, line, json.dumps(row).encode() if posted else None)
        if line and not self._settings.output:
            self._show(line)
        if posted and self._webhook:
            self._webhook.wake()
        if self._mqtt:
            self._mqtt.show(row)

    def _line(self, row: Row) -> str:
        settings = self._settings
        return json.dumps(row) if settings.format == "jsonl" else _as_text(row, named=len(settings.cameras) > 1)


def _as_text(row: Row, *, named: bool) -> str:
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
