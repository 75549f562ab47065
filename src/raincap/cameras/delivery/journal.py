"""The file of rows, and beside it what a restart must know: files done, rules fired, and alerts not yet delivered.

A row first goes into the journal, on one line with all that follows from it, and is then appended to the file.
So after a kill at any moment, either none of that has happened, or the next run can finish it.
"""

import json
import os
import re
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from raincap.errors import RaincapError, UsageError
from raincap.system.storage import Journal, beside
from raincap.system.urls import HIDDEN, public_name, without_secrets

FORMAT_VERSION = 1

_LEAST_LINES = 1000  # The journal is written anew once it has this many lines, and more lines than facts.
_OPENINGS = {"jsonl": rb'\{"time"', "text": rb"\d{4}-\d\d-"}

Facts = Mapping[str, Mapping[str, Any]]  # by owner and key; None deletes one


class Post(NamedTuple):
    key: str
    since: float
    body: str
    sent: bool  # It has left, and no answer has come.


class CameraJournal:
    """With no `output`, it keeps the same in memory. Any thread may use it."""

    def __init__(self, output: Path | None, format: str = "jsonl") -> None:
        self._output, self._lock, self._closed = output, threading.RLock(), False
        self._facts: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        self._lines = 0  # since the journal was last written anew
        if output:
            _check(output, format)
            self._journal = Journal(beside(output.resolve(), "state"))
            if self._journal.path.exists():
                self._read()
            self._rewrite()
            self._write_row()

    def close(self) -> None:
        with self._lock:
            self._closed = True

    def recall(self, owner: str) -> dict[str, Any]:
        with self._lock:
            return dict(self._facts[owner])

    def record(self, facts: Facts, line: str | None = None, post: bytes | None = None) -> None:
        """Keep `facts`, append `line` to the file, and put `post` in the outbox: all of it, or none."""
        facts = dict(facts)
        with self._lock:
            if post:
                facts["outbox"] = {secrets.token_hex(6): (time.time(), post.decode(), False)}
            if line and self._output:
                facts["file"] = {"unwritten": (self._output.stat().st_size if self._output.exists() else 0, line)}
            self._keep(facts)
            self._write_row()

    def next_post(self) -> Post | None:
        with self._lock:
            return next((Post(key, *rest) for key, rest in self._facts["outbox"].items()), None)

    def set_sent(self, post: Post, sent: bool) -> None:
        self._keep({"outbox": {post.key: (post.since, post.body, sent)}})

    def remove(self, post: Post) -> None:
        self._keep({"outbox": {post.key: None}})

    def hide_tokens(self, sources: Mapping[str, str]) -> None:
        """Migrate a journal that calls cameras by URLs with tokens in them. `sources` is by their present names."""
        states, outbox, renamed = self._facts["cameras"], self._facts["outbox"], {}
        for old in [name for name in states if "://" in name and name not in sources]:
            url = re.escape(re.sub(r" #\d+$", "", old)).replace(re.escape(HIDDEN), ".*")
            heirs = (name for name, source in sources.items() if name not in states and re.fullmatch(url, source))
            if heir := next(heirs, None):
                states[heir], renamed[old] = states.pop(old), heir
        for key, (since, body, sent) in outbox.items():
            row = json.loads(body)
            old, source = row["camera"], row["source"]
            if "://" in source and public_name(source) != source:
                row |= {"source": public_name(source), "camera": renamed.get(old) or without_secrets(old)}
                if "message" in row:
                    row["message"] = row["message"].replace(old, row["camera"])
                if row["camera"] != old:
                    row.pop("frame", None)  # Its folder is named after the camera.
                outbox[key] = since, json.dumps(row), sent
        if self._output:
            self._rewrite()

    def _keep(self, facts: Facts) -> None:
        with self._lock:
            if self._closed:  # Another run may have the output by now.
                raise RaincapError("the journal is closed")
            if facts and self._output:
                try:
                    if self._lines >= _LEAST_LINES and self._lines > sum(map(len, self._facts.values())):
                        self._rewrite()
                    self._journal.append(facts)
                except OSError as error:
                    raise RaincapError(f"{self._journal.path}: {error.strerror}") from error
                self._lines += 1
            self._apply(facts)

    def _apply(self, facts: Facts) -> None:
        for owner, values in facts.items():
            for key, value in values.items():
                self._facts[owner][key] = value
                if value is None:
                    del self._facts[owner][key]

    def _read(self) -> None:
        path, lines = self._journal.path, self._journal.read()
        try:
            version = next(lines)["format_version"]
            for facts in lines if version == FORMAT_VERSION else ():
                self._apply(facts)
        except (StopIteration, ValueError, KeyError, TypeError, AttributeError) as error:
            raise RaincapError(f"{path} is damaged. Delete it to start afresh; the rows are kept") from error
        if version != FORMAT_VERSION:
            raise UsageError(f"{path} has format version {version}, but this raincap reads {FORMAT_VERSION}")

    def _rewrite(self) -> None:
        self._journal.rewrite({"format_version": FORMAT_VERSION}, self._facts)
        self._lines = 0

    def _write_row(self) -> None:
        if self._output and (unwritten := self._facts["file"].get("unwritten")):
            place, line = unwritten
            _append(self._output, place, f"{line}\n".encode())
            self._keep({"file": {"unwritten": None}})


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
