"""The file of rows, and beside it what a restart must know: files done, rules fired, and alerts not yet delivered.

A row is first stored in the database, in one transaction with all that follows from it, and then appended to the file.
So after a kill at any moment, either none of that has happened, or the next run can finish it.
"""

import json
import os
import re
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from raincap.errors import RaincapError, UsageError
from raincap.media.locks import beside

FORMAT_VERSION = 1

_TABLES = f"""
    PRAGMA journal_mode = WAL;
    BEGIN;
    CREATE TABLE facts (owner TEXT, key TEXT, value TEXT, PRIMARY KEY (owner, key)) WITHOUT ROWID;
    CREATE TABLE unwritten (place INTEGER, line BLOB);
    CREATE TABLE outbox (number INTEGER PRIMARY KEY AUTOINCREMENT, since REAL, body BLOB, sent INTEGER DEFAULT 0);
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""
_OPENINGS = {"jsonl": rb'\{"time"', "text": rb"\d{4}-\d\d-"}

Facts = Mapping[str, Mapping[str, Any]]  # by owner and key; None deletes one


class Post(NamedTuple):
    number: int
    since: float
    body: bytes
    sent: bool  # It has left, and no answer has come.


class Journal:
    """With no `output`, it keeps the same in memory. Any thread may use it."""

    def __init__(self, output: Path | None, format: str = "jsonl") -> None:
        self._output, self._lock = output, threading.RLock()
        self._place: Path | str = beside(output.resolve(), "state") if output else ":memory:"
        if output:
            _check(output, format)
        with self._explaining():
            self._database = sqlite3.connect(self._place, check_same_thread=False)
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def recall(self, owner: str) -> dict[str, Any]:
        rows = self._run("SELECT key, value FROM facts WHERE owner = ?", json.dumps(owner))
        return {json.loads(key): json.loads(value) for key, value in rows}

    def record(self, facts: Facts, line: str | None = None, post: bytes | None = None) -> None:
        """Keep `facts`, append `line` to the file, and put `post` in the outbox: all of it, or none."""
        with self._lock, self._explaining():
            with self._database as database:
                for owner, values in facts.items():
                    for key, value in values.items():
                        place = json.dumps(owner), json.dumps(key)  # As JSON, a name that is not text is kept too.
                        if value is None:
                            database.execute("DELETE FROM facts WHERE owner = ? AND key = ?", place)
                        else:
                            database.execute("REPLACE INTO facts VALUES (?, ?, ?)", (*place, json.dumps(value)))
                if post:
                    database.execute("INSERT INTO outbox (since, body) VALUES (?, ?)", (time.time(), post))
                if line and self._output:
                    size = self._output.stat().st_size if self._output.exists() else 0
                    database.execute("INSERT INTO unwritten VALUES (?, ?)", (size, f"{line}\n".encode()))
            self._write()

    def next_post(self) -> Post | None:
        rows = self._run("SELECT number, since, body, sent FROM outbox ORDER BY number LIMIT 1")
        return Post(*rows[0]) if rows else None

    def set_sent(self, post: Post, sent: bool) -> None:
        self._run("UPDATE outbox SET sent = ? WHERE number = ?", sent, post.number)

    def remove(self, post: Post) -> None:
        self._run("DELETE FROM outbox WHERE number = ?", post.number)

    def _open(self) -> None:
        [(version,)] = self._run("PRAGMA user_version")
        if version == 0:
            with self._explaining():
                self._database.executescript(_TABLES)
        elif version != FORMAT_VERSION:
            raise UsageError(f"{self._place} has format version {version}, but this raincap reads {FORMAT_VERSION}")
        self._write()

    def _write(self) -> None:
        if self._output:
            for place, line in self._run("SELECT place, line FROM unwritten"):
                _append(self._output, place, line)
                self._run("DELETE FROM unwritten")

    def _run(self, statement: str, *values: object) -> list[Any]:
        with self._lock, self._explaining(), self._database as database:
            return database.execute(statement, values).fetchall()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:  # A full disk, for one.
            raise RaincapError(f"{self._place}: {error}") from error
        except sqlite3.DatabaseError as error:
            raise RaincapError(f"{self._place}: {error}. Delete it to start afresh; the rows are kept") from error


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
    try:
        with output.open("ab+") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(place)
            there = file.read(len(line))
            if there and line.startswith(there):
                line = line[len(there) :]
            elif size:
                file.seek(size - 1)
                line = line if file.read(1) == b"\n" else b"\n" + line
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise RaincapError(f"{output}: {error.strerror}") from error
