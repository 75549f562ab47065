"""The hidden log by which `raincap caption` knows its own results file, and how much of it is whole.

Its first line holds the settings. Each later line announces one row of the file, before that row is written.
"""

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from raincap.errors import UsageError
from raincap.media.results import report
from raincap.storage import write_atomically

FORMAT_VERSION = 1
START_AFRESH = "pass --overwrite instead of --resume, or choose another --output"

_OPENING = 8  # bytes


class Row(NamedTuple):
    """The first row of a log stands for the file's header, and has no photo."""

    path: str  # as the user spelt it
    place: str  # the same for every spelling
    failed: bool
    size: int
    checksum: int
    opening: str  # Its first bytes, in hex. They tell a torn row from another's text.

    @classmethod
    def of(cls, content: bytes, path: str = "", place: str = "", failed: bool = False) -> "Row":
        return cls(path, place, failed, len(content), zlib.crc32(content), content[:_OPENING].hex())

    @classmethod
    def parse(cls, line: bytes) -> "Row":
        row = cls(*json.loads(line))
        if list(map(type, row)) != list(map(type, cls.of(b""))) or row.size < 0:
            raise ValueError(line)
        return row

    def line(self) -> bytes:
        return json.dumps(self).encode() + b"\n"

    def is_torn_in(self, content: bytes) -> bool:
        ours = self.opening.startswith(content[:_OPENING].hex())
        return ours and len(content) < self.size and not content.endswith(b"\n")


def write_log(log: Path, settings: Mapping[str, object], rows: Iterable[Row]) -> None:
    first = json.dumps({"format_version": FORMAT_VERSION, "settings": settings}).encode() + b"\n"
    write_atomically(log, first + b"".join(row.line() for row in rows))


def read_log(log: Path, output: Path, settings: Mapping[str, object], predecessors: Sequence[str] = ()) -> list[Row]:
    """The rows announced for `output`. Refuses a file that was not made here with these settings.

    Its model may be one of `predecessors` instead.
    """
    try:
        first, *lines, _torn = log.read_bytes().split(b"\n")
        header = json.loads(first)
        version, before = header["format_version"], dict(header["settings"])
        rows = [Row.parse(line) for line in lines] if version == FORMAT_VERSION else []
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{output} is not known to be raincap's own, as {log.name} beside it is missing or damaged; {START_AFRESH}"
        ) from error
    if version != FORMAT_VERSION:
        raise UsageError(f"{log} has format version {version}, but this raincap reads {FORMAT_VERSION}; {START_AFRESH}")
    upgraded = before.get("model") in predecessors and before["model"] != settings["model"]
    if upgraded:
        before["model"] = settings["model"]
    if changes := [
        f"{name} {json.dumps(before.get(name))} (now {json.dumps(now)})"
        for name, now in settings.items()
        if before.get(name) != now
    ]:
        raise UsageError(f"{output} was made with {', '.join(changes)}; {START_AFRESH}")
    if upgraded:
        report(f"{output} was begun by an earlier release's model; its rows are kept, and today's model adds the rest")
    return rows


def whole_rows(file: BinaryIO, announced: Iterable[Row], ending: bytes) -> list[Row] | None:
    """The rows that `file` holds in full. None if it holds anything but those, a torn row and `ending`."""
    whole = []
    for row in announced:
        start = file.tell()
        content = file.read(row.size)
        if len(content) == row.size and zlib.crc32(content) == row.checksum:
            whole.append(row)
        elif row.is_torn_in(content):
            return whole
        else:
            file.seek(start)
            if not row.failed:  # A resumed run takes failed rows out of the file first, and out of the log after.
                break
    return whole if ending.startswith(file.read(len(ending) + 1)) else None
