"""The photos and clips under a folder, kept up to date at little cost however many there are."""

import os
import stat
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from heapq import nlargest
from typing import NamedTuple

from raincap.media import file_types
from raincap.media.paths import is_hidden

SWEEP = 0.01  # seconds of each update in which old files are asked, in turn, whether they have been overwritten

_MOST_LIVELY = 100  # The files that changed last are asked at every update.
_SUFFIXES = file_types.SUFFIXES | file_types.VIDEO_SUFFIXES


class Status(NamedTuple):
    changed: int  # nanoseconds
    size: int
    inode: int

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> "Status":
        status = os.stat(path)  # noqa: PTH116  Many times as fast.
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for a writer forever.
            raise OSError(0, "is not a regular file")
        return cls(status.st_mtime_ns, status.st_size, status.st_ino)

    @property
    def time(self) -> datetime:
        return datetime.fromtimestamp(self.changed / 1e9).astimezone()


class Contents(NamedTuple):
    inode: int
    entries: list[str]  # as the system lists them
    is_mount: bool
    subfolders: list[str]
    files: list[str]


class Listing:
    """Names count from the top. That of a folder ends in a separator, but the top's own is empty."""

    def __init__(self, top: os.PathLike[str]) -> None:
        self._top = os.path.join(top, "")  # noqa: PTH118
        self.files: dict[str, Status] = {}
        self.folders: dict[str, Contents] = {}
        self.faults: dict[str, str] = {}  # why each other folder cannot be read
        self._names: set[str] = set()
        self._lively: list[str] = []
        self._turns: deque[str] = deque()

    def update(self, closely: Iterable[str]) -> dict[str, Status | None]:
        """The files that are new or have changed, with how they were before. It misses no change of those `closely`."""
        before, asked = self.folders, {*closely, *self._lively}
        self._walk()
        if self.folders != before:
            names = {name for contents in self.folders.values() for name in contents.files}
            for name in self._names - names:
                self.files.pop(name, None)
            self._names, asked = names, asked | (names - self._names)
        changes: dict[str, Status | None] = {}
        for name in asked:
            self._ask(name, changes)
        self._turns, deadline = self._turns or deque(self._names), time.monotonic() + SWEEP
        while self._turns and time.monotonic() < deadline:
            if (name := self._turns.popleft()) not in asked:
                self._ask(name, changes)
        latest = nlargest(_MOST_LIVELY, changes, key=self.files.__getitem__)
        self._lively = list(dict.fromkeys(latest + self._lively))[:_MOST_LIVELY]
        return changes

    def _ask(self, name: str, changes: dict[str, Status | None]) -> None:
        before = self.files.pop(name, None)
        with suppress(OSError):  # Cameras delete their old files.
            if name in self._names:
                self.files[name] = status = Status.of(self._top + name)
                if status != before:
                    changes[name] = before

    def _walk(self) -> None:
        before, remaining = self.folders, [""]
        self.folders, self.faults = {}, {}
        while remaining:
            folder = remaining.pop()
            try:
                self.folders[folder] = self._read(folder, before.get(folder))
            except OSError as error:
                if not (folder and isinstance(error, FileNotFoundError)):
                    self.faults[folder] = f"the folder cannot be read ({error.strerror})"
            else:
                remaining += self.folders[folder].subfolders

    def _read(self, folder: str, before: Contents | None) -> Contents:
        path = self._top + folder + os.curdir  # This fails, too, for a folder that may be listed but not entered.
        status, entries = os.stat(path), os.listdir(path)  # noqa: PTH116, PTH208
        if before and before[:2] == (status.st_ino, entries):
            return before
        subfolders, files = [], []
        with os.scandir(path) as found:
            for entry in (entry for entry in found if not is_hidden(entry.name)):
                if entry.is_dir(follow_symlinks=False):
                    subfolders.append(folder + entry.name + os.sep)
                elif entry.name[entry.name.rfind(".") :].lower() in _SUFFIXES:
                    files.append(folder + entry.name)
        return Contents(status.st_ino, entries, os.path.ismount(path), subfolders, files)
