"""The file of rows, and beside it, in SQLite, what a restart must know: files done, rules fired, and the outbox.

A row first goes into the journal, in one transaction with all that follows from it, and is then appended to the file.
So after a kill at any moment, either none of that has happened, or the next run can finish it.
What the disk will not take waits in memory, and is written as soon as it can be.
"""

import itertools
import json
import logging
import os
import re
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from raincap.errors import RaincapError, UsageError
from raincap.outputs.rows import Row
from raincap.system.storage import Journal, atomic_path, write_all, write_atomically
from raincap.system.urls import HIDDEN, public_name, without_secrets

FORMAT_VERSION = 2  # Version 1 was JSON Lines.
ROOM = 4_000_000  # bytes that the file takes at once, so that alerts can wait in it when the disk is full
MOST_PICTURES = 300  # that wait in memory alone, or for rows that are no alerts. Further posts go without theirs.

_TABLES = f"""
    PRAGMA user_version = {FORMAT_VERSION};
    CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE outbox (number INTEGER PRIMARY KEY, receiver TEXT NOT NULL, row TEXT NOT NULL, picture BLOB);
    CREATE TABLE room AS SELECT zeroblob({ROOM});
    DROP TABLE room;
"""
_OPENINGS = {"jsonl": rb'\{"time"', "text": rb"\d{4}-\d\d-"}

Facts = Mapping[str, Mapping[str, Any]]  # by owner and key; None deletes one

_log = logging.getLogger(__name__)


class Post(NamedTuple):
    receiver: str
    row: Row
    picture: bytes | None = None


class CameraJournal:
    """With no `output`, only the outbox outlasts the run, and with no `path`, nothing does. Any thread may use it.

    `sources` are the cameras' addresses, by their present names.
    """

    def __init__(
        self, path: Path | None, output: Path | None = None, format: str = "jsonl", sources: Mapping[str, str] = {}
    ) -> None:
        self._path, self._output, self._lock = path, output, threading.RLock()
        self._database: sqlite3.Connection | None = None  # until there is something to keep
        self._facts: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        self._outbox: dict[int, str] = {}  # the receiver of each post, by its number
        self._new_facts: dict[str, Any] = {}  # These two are not on the disk yet. None deletes one.
        self._new_posts: dict[int, Post | None] = {}
        self._numbers, self._failing = itertools.count(), set[Path]()
        if output:
            _check(output, format)
        if path and path.exists():
            self._open(path)
            self.hide_tokens(sources)
            self.record({})

    def close(self) -> None:
        """After this it leaves the disk alone, for another run may have the files."""
        with self._lock:
            self._save()
            if self._database:
                self._database.close()
            if self._path and not self._output and not self._outbox:
                self._path.unlink(missing_ok=True)
                _rollback_file(self._path).unlink(missing_ok=True)
            self._path = self._output = self._database = None
            self._outbox.clear()

    def recall(self, owner: str) -> dict[str, Any]:
        with self._lock:
            return dict(self._facts[owner])

    def record(self, facts: Facts, line: str | None = None, posts: Iterable[Post] = ()) -> None:
        """Keep `facts`, append `line` to the file, and put `posts` in the outbox: all of it, or none."""
        with self._lock:
            self._write_row()
            self._apply(facts)
            for post in posts:
                crowded = sum(bool(each and each.picture) for each in self._new_posts.values()) >= MOST_PICTURES
                crowded |= "alerts" not in post.row and len(self._outbox) >= MOST_PICTURES
                self._add(post._replace(picture=None) if crowded else post)
            if line and self._output:
                self._apply({"file": {"unwritten": (_size(self._output), line)}})
            self._save()
            self._write_row()

    def waiting(self, receiver: str) -> list[int]:
        """The numbers of its posts, oldest first."""
        with self._lock:
            self._save()  # There may be room again.
            return [number for number, each in self._outbox.items() if each == receiver]

    def read(self, number: int) -> Post:
        with self._lock:
            if post := self._new_posts.get(number):
                return post
            if not self._database:
                raise RaincapError("the journal is closed")
            found = self._database.execute("SELECT receiver, row, picture FROM outbox WHERE number = ?", [number])
            receiver, row, picture = found.fetchall()[0]
            return Post(receiver, json.loads(row), picture)

    def remove(self, number: int) -> None:
        with self._lock:
            self._outbox.pop(number, None)
            if not self._new_posts.pop(number, None):
                self._new_posts[number] = None
            self._save()

    def hide_tokens(self, sources: Mapping[str, str]) -> None:
        """Migrate a journal that calls cameras by URLs with tokens in them."""
        states, renamed = self._facts["cameras"], {}
        olds = [name for name in states if "://" in name and name not in sources]
        for old in sorted(olds, key=lambda name: (len(name), name)):  # "URL", "URL #2" and so on, as they were given
            url = re.escape(re.sub(r" #\d+$", "", old)).replace(re.escape(HIDDEN), ".*")
            heirs = (name for name, source in sources.items() if name not in states and re.fullmatch(url, source))
            if heir := next(heirs, None):
                self._apply({"cameras": {heir: states[old], old: None}})
                renamed[old] = heir
        for row in (post.row for post in self._new_posts.values() if post):  # They come from version 1.
            old, source = row["camera"], row["source"]
            if "://" in source and public_name(source) != source:
                row |= {"source": public_name(source), "camera": renamed.get(old) or without_secrets(old)}
                if "message" in row:
                    row["message"] = row["message"].replace(old, row["camera"])
                if row["camera"] != old:
                    row.pop("frame", None)  # Its folder is named after the camera.

    def _apply(self, facts: Facts) -> None:
        for owner, values in facts.items():
            for key, value in values.items():
                self._facts[owner][key] = value
                if value is None:
                    del self._facts[owner][key]
                if self._output:
                    self._new_facts[json.dumps([owner, key])] = value  # A file's name need not be valid text.

    def _add(self, post: Post) -> None:
        number = next(self._numbers)
        self._outbox[number], self._new_posts[number] = post.receiver, post

    def _open(self, path: Path) -> None:
        with path.open("rb") as file:
            is_old = file.read(6) != b"SQLite"
        try:
            (self._read_version_1 if is_old else self._read_database)(path)
        except UsageError:
            raise
        except (sqlite3.Error, StopIteration, ValueError, KeyError, TypeError, AttributeError) as error:
            raise RaincapError(f"{path} is damaged. Delete it to start afresh; the rows are kept") from error

    def _read_database(self, path: Path) -> None:
        self._database = database = _connect(path)
        _check_version(path, database.execute("PRAGMA user_version").fetchone()[0], FORMAT_VERSION)
        for both, value in database.execute("SELECT key, value FROM facts"):
            owner, key = json.loads(both)
            self._facts[owner][key] = json.loads(value)
        self._outbox = dict(database.execute("SELECT number, receiver FROM outbox ORDER BY number"))
        self._numbers = itertools.count(max(self._outbox, default=0) + 1)

    def _read_version_1(self, path: Path) -> None:
        lines, outbox = Journal(path).read(), dict[str, Any]()
        _check_version(path, next(lines)["format_version"], 1)
        for facts in lines:
            outbox |= facts.pop("outbox", {})
            self._apply(facts)
        for _since, body, _sent in filter(None, outbox.values()):
            self._add(Post("webhook", json.loads(body)))

    def _save(self) -> None:
        if not (path := self._path) or not (self._new_facts or self._new_posts):
            return
        try:
            if self._database:
                self._commit(self._database)
            else:  # It appears whole, also in place of version 1.
                write_atomically(_rollback_file(path), bytes(ROOM // 16))
                with atomic_path(path) as partial, closing(sqlite3.connect(partial)) as database:
                    database.executescript(f"PRAGMA journal_mode = MEMORY; {_TABLES}")
                    self._commit(database)
                self._database = _connect(path)
        except (OSError, sqlite3.Error) as error:
            self._warn(path, error, "alerts still go out, but a restart would forget those that wait")
        else:
            self._new_facts, self._new_posts = {}, {}
            self._failing.discard(path)

    def _commit(self, database: sqlite3.Connection) -> None:
        with database:
            for key, value in self._new_facts.items():
                database.execute("DELETE FROM facts WHERE key = ?", [key])
                if value is not None:
                    database.execute("INSERT INTO facts VALUES (?, ?)", [key, json.dumps(value)])
            for number, post in self._new_posts.items():
                database.execute("DELETE FROM outbox WHERE number = ?", [number])
                if post:
                    values = number, post.receiver, json.dumps(post.row), post.picture
                    database.execute("INSERT INTO outbox VALUES (?, ?, ?, ?)", values)

    def _write_row(self) -> None:
        if self._output and (unwritten := self._facts["file"].get("unwritten")):
            place, line = unwritten
            try:
                _append(self._output, place, f"{line}\n".encode())
                self._failing.discard(self._output)
            except OSError as error:
                self._warn(self._output, error, "its rows are left out for now")
            self._apply({"file": {"unwritten": None}})
            self._save()

    def _warn(self, path: Path, error: Exception, outcome: str) -> None:
        if path not in self._failing:
            _log.warning("%s: %s; %s", path, getattr(error, "strerror", error), outcome)
        self._failing.add(path)


def _connect(path: Path) -> sqlite3.Connection:
    """The rollback file is kept, and freed pages are not copied into it, so that a change needs no new room."""
    database = sqlite3.connect(path, check_same_thread=False)
    database.executescript("PRAGMA journal_mode = PERSIST; PRAGMA secure_delete = OFF")
    return database


def _rollback_file(path: Path) -> Path:
    return Path(f"{path}-journal")


def _check_version(path: Path, version: int, expected: int) -> None:
    if version != expected:
        raise UsageError(f"{path} has format version {version}, which this raincap cannot read")


def _size(output: Path) -> int:
    with suppress(OSError):
        return output.stat().st_size
    return 0


def _check(output: Path, format: str) -> None:
    """Find out now if it cannot be written, or is some other file."""
    if output.exists() and not output.is_file():
        raise UsageError(f"{output} is not a regular file. Leave out --output to print the rows")
    with output.open("ab+") as file:
        file.seek(0)
        opening = file.read(16)
    if len(opening) == 16 and not re.match(_OPENINGS[format], opening):
        raise UsageError(f"{output} does not hold {format} rows of raincap watch; choose another --output")


def _append(output: Path, place: int, line: bytes) -> None:
    """Write as much of `line` as is not at `place` already. The file is opened each time, so it can be rotated."""
    with output.open("ab+", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(place)
        there = file.read(len(line))
        if there and line.startswith(there):
            line = line[len(there) :]
        elif size:
            file.seek(size - 1)
            line = line if file.read(1) == b"\n" else b"\n" + line
        try:
            write_all(file, line)
        except OSError:
            file.truncate(size)
            raise
        os.fsync(file.fileno())
