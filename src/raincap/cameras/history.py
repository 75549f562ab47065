"""What the cameras have seen, for the page: visits, weather, alerts and gaps, with thumbnails, in one SQLite file."""

import io
import logging
import queue
import re
import sqlite3
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from raincap.cameras.reports import Report
from raincap.cameras.visits import Visit
from raincap.facts import THRESHOLD, WEATHERS

FORMAT_VERSION = 1
MOST_BYTES = 200_000_000
LULL = 600.0  # seconds without some weather that do not end its spell

_BEAT = 30.0  # seconds between notes that raincap is running
_SPELLS = (*WEATHERS, "flood")
_TABLES = f"""
    BEGIN;
    CREATE TABLE entries (
        id INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT, camera TEXT, name TEXT, zone TEXT, began REAL, ended REAL,
        lasting INTEGER, caption TEXT DEFAULT '', visit TEXT UNIQUE, words TEXT, thumbnail BLOB
    );
    CREATE INDEX by_start ON entries (began, id, ended, lasting, camera);
    CREATE INDEX spells ON entries (camera, kind, name, ended);
    CREATE TABLE running (first REAL, last REAL);
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""
_BYTES_USED = """
    SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""

_log = logging.getLogger(__name__)


class Entry(NamedTuple):
    id: int
    kind: str  # visit, weather, alert, offline, or pause for a time when raincap was not running
    camera: str
    name: str  # the visitor's tag, the weather's, or the rule's name
    zone: str
    began: float
    ended: float  # not yet, if it is `lasting`
    lasting: bool
    caption: str
    pictured: bool


class History:
    """It writes in a thread of its own, and raises nothing there, so no alert waits for it or is lost to it.

    `titles` has what to call each camera. A file that cannot be used is left as it is, and memory stands in for it.
    """

    def __init__(self, path: Path, titles: Mapping[str, str], days: float) -> None:
        self.trouble = ""  # in words, if something is missing from it
        self.counts_visits = True  # A model with no detector does not.
        self._path, self._titles, self._days = path, titles, days
        self._lock, self._waiting = threading.Lock(), queue.Queue[Report | None](32)
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.touch(0o600)
            self._base = _connect(path)
        except (OSError, sqlite3.Error) as error:
            self._complain("the timeline is kept only until raincap stops", getattr(error, "strerror", error))
            self._base = _connect(":memory:")
        self._write(None, starting=True)
        self._writer = threading.Thread(target=self._follow, name="raincap-history", daemon=True)
        self._writer.start()

    def add(self, report: Report) -> None:
        try:
            self._waiting.put_nowait(report)
        except queue.Full:
            self._complain("the timeline is missing entries", "its disk is too slow")

    def close(self) -> None:
        with suppress(queue.Full):
            self._waiting.put(None, timeout=2)
            self._writer.join(5)

    def search(self, since: float, until: float, camera: str | None, words: str = "", most: int = -1) -> list[Entry]:
        """The entries that overlap that time and have all the words, or words that begin so. The latest is first."""
        wanted = [f" {word}" for word in _words(words).split()]
        rows = self._read(
            "SELECT id, kind, camera, name, zone, began, ended, lasting, caption, length(thumbnail) > 0 FROM entries"
            " WHERE (ended >= ? OR lasting) AND began <= ? AND (? IS NULL OR camera IN (?, ''))"
            f"{' AND instr(words, ?)' * len(wanted)} ORDER BY began DESC, id DESC LIMIT ?",
            *(since, until, camera, camera, *wanted, most),
        )
        return [Entry(*row) for row in rows]

    def thumbnail(self, entry: int) -> bytes | None:
        return next((each for (each,) in self._read("SELECT thumbnail FROM entries WHERE id = ?", entry)), None)

    @property
    def first(self) -> float:
        """From when on it knows what happened."""
        return next((each for (each,) in self._read("SELECT first FROM running")), time.time())

    def _read(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._base.execute(query, values).fetchall()

    def _follow(self) -> None:
        while True:
            try:
                if (report := self._waiting.get(timeout=_BEAT)) is None:
                    break
            except queue.Empty:
                report = None
            self._write(report)
        with self._lock:
            self._base.close()

    def _write(self, report: Report | None, *, starting: bool = False) -> None:
        try:
            with self._lock, self._base:
                self._beat(time.time(), starting)
                if report:
                    self._note(report)
                    self._make_room()
        except Exception as error:
            self._complain("the timeline is missing entries", error)

    def _complain(self, trouble: str, cause: object) -> None:
        if not self.trouble:
            self.trouble = trouble
            _log.warning("%s: %s, so %s", self._path, cause, trouble)

    def _beat(self, now: float, starting: bool) -> None:
        """A long silence means that raincap was stopped, or the machine asleep. What lasted then has ended."""
        run = self._base.execute
        first, last = run("SELECT first, last FROM running").fetchone() or (now, now)
        paused = now - last > 3 * _BEAT
        if starting or paused:
            run("UPDATE entries SET lasting = 0, ended = max(ended, ?) WHERE lasting", (last,))
        if paused:
            self._insert("pause", "", "not watching", last, now)
        if starting or abs(now - last) >= _BEAT:
            oldest = now - 86_400 * self._days
            run("DELETE FROM entries WHERE ended < ? AND NOT lasting", (oldest,))
            run("REPLACE INTO running (rowid, first, last) VALUES (1, ?, ?)", (max(first, oldest), now))

    def _make_room(self) -> None:
        run = self._base.execute
        while run(_BYTES_USED).fetchone()[0] > MOST_BYTES:
            entry, began = run("SELECT id, began FROM entries ORDER BY began LIMIT 1").fetchone()
            run("DELETE FROM entries WHERE id = ?", (entry,))
            run("UPDATE running SET first = max(first, ?)", (began,))

    def _note(self, report: Report) -> None:
        row, visit = report.row, report.visit
        self.counts_visits = bool(report.counts)
        event, now = row.get("event"), _seconds(row["time"]) + row.get("start", 0)
        if event in ("offline", "online") or report.sample:
            self._spell(report, "offline", "offline", now, holds=event == "offline")
        if event == "offline" or (row.get("weather") and not row.get("blank")):
            seen = {row.get("weather"), "flood" if row.get("tags", {}).get("flood", 0) >= THRESHOLD else None}
            for name in _SPELLS:
                self._spell(report, "weather", name, now, holds=name in seen)
        if visit:
            self._visit(report, visit, now)
        elif report.sample:
            for rule in (name for name in row.get("alerts", ()) if name not in _SPELLS):
                self._illustrate(self._insert("alert", row["camera"], rule, now, now), report)

    def _visit(self, report: Report, visit: Visit, now: float) -> None:
        """Later reports bring its end and its best frame. One from after its end may show another visitor."""
        began, ended = _seconds(visit.began), _seconds(visit.ended) if visit.ended else now
        known = self._base.execute("SELECT id, lasting FROM entries WHERE visit = ?", (visit.id,)).fetchone()
        entry, lasting = known or (self._insert("visit", report.row["camera"], visit.kind, began, began, visit), True)
        self._extend(entry, ended, lasting=lasting and not visit.ended)
        if not known or (report.row.get("caption") and now <= ended):
            self._illustrate(entry, report)

    def _spell(self, report: Report, kind: str, name: str, now: float, *, holds: bool) -> None:
        """It lasts until a stream shows otherwise. An upload speaks only of its own moment."""
        camera, lasts = report.row["camera"], not _is_upload(report)
        latest = "SELECT id, ended, lasting FROM entries WHERE (camera, kind, name) = (?, ?, ?) ORDER BY ended DESC"
        entry, ended, lasting = self._base.execute(f"{latest} LIMIT 1", (camera, kind, name)).fetchone() or (
            0,
            0,
            False,
        )
        if holds and not lasting and abs(now - ended) > (LULL if kind == "weather" else 0):
            entry = self._insert(kind, camera, name, now, now)
            self._illustrate(entry, report)
        if (holds and not lasting) or (lasting and not holds and now >= ended):  # A slow caption may be out of date.
            self._extend(entry, now, lasting=holds and lasts)

    def _insert(self, kind: str, camera: str, name: str, began: float, ended: float, visit: Visit | None = None) -> Any:
        zone, key, thing = (visit.zone or "", visit.id, visit.name) if visit else ("", None, "")
        words = _words(kind, self._titles.get(camera, ""), name, zone, thing, "people" if name == "person" else "")
        return self._base.execute(
            "INSERT INTO entries (kind, camera, name, zone, began, ended, lasting, visit, words)"
            " VALUES (?, ?, ?, ?, ?, ?, 0, ?, ?)",
            (kind, camera, name, zone, began, ended, key, words),
        ).lastrowid

    def _extend(self, entry: int, ended: float, *, lasting: bool) -> None:
        self._base.execute(
            "UPDATE entries SET ended = max(ended, ?), lasting = ? WHERE id = ?", (ended, lasting, entry)
        )

    def _illustrate(self, entry: int, report: Report) -> None:
        run = self._base.execute
        if caption := report.row.get("caption"):
            run("UPDATE entries SET caption = ?, words = words || ? WHERE id = ?", (caption, _words(caption), entry))
        if photo := Image.open(io.BytesIO(report.picture)) if report.picture else report.sample and report.sample.photo:
            photo.thumbnail((480, 480))
            photo.save(jpeg := io.BytesIO(), "JPEG", quality=70)
            run("UPDATE entries SET thumbnail = ? WHERE id = ?", (jpeg.getvalue(), entry))


def _connect(path: Path | str) -> sqlite3.Connection:
    base = sqlite3.connect(path, check_same_thread=False)
    version = base.execute("PRAGMA user_version").fetchone()[0]
    if not base.execute("SELECT * FROM sqlite_master").fetchone():
        base.executescript(_TABLES)
    elif version != FORMAT_VERSION:
        base.close()
        raise sqlite3.DatabaseError(f"it has format version {version}, but this raincap reads {FORMAT_VERSION}")
    base.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")  # Few writes wait for the disk.
    return base


def _words(*texts: str) -> str:
    """Each with a space before it, and in the singular as far as that takes only an s."""
    return "".join(f" {word.removesuffix('s') or word}" for word in re.findall(r"[^\W_]+", " ".join(texts).casefold()))


def _seconds(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def _is_upload(report: Report) -> bool:
    return bool(report.sample and (report.sample.upload or report.sample.start is not None))
