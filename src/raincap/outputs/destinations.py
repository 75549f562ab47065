"""Where rows go: to a stream, or to a file that grows a whole row at a time and can be resumed."""

import json
import os
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

from raincap.errors import ImageError, RaincapError, UsageError, report
from raincap.media.paths import composed, place_of
from raincap.model.result import Caption
from raincap.outputs.formats import OutputFormat
from raincap.outputs.rows import Options, Span, Writer, rounded
from raincap.system.storage import Journal, atomic_path, beside, is_stream, locked, naming, write_all, write_atomically

FORMAT_VERSION = 1  # of the journal beside a results file

_START_AFRESH = "pass --overwrite instead of --resume, or choose another --output"
_OPENING = 8  # bytes
# The journals of version 0.1.0 hold no model's name, only the digest of its manifest. This never grows.
_UNNAMED = {"5d85650a4146": "default", "78ebe9d60526": "default"}


class Destination(ABC):
    """After `finish`, the output is well formed."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.pending: dict[Path, float] = {}  # the inputs to caption; a video, from that second on
        self.done: list[Path] = []  # in an earlier run
        self._holds_older = False  # results, which stay until there is a new one

    def write(self, path: Path, result: Caption | Exception, span: Span | None = None) -> None:
        """A photo's result, a video's error, or the caption for a `span` of a video."""
        if not isinstance(result, Exception):
            try:
                caption = rounded(result)
                text = self.writer.timed(path, caption, *span) if span else self.writer.photo(path, caption)
                self.writer.captions += 1
            except ImageError as error:
                result = error
        if isinstance(result, Exception):
            text = self.writer.error(path, result)
            self.writer.errors += 1
            if text and self._holds_older and not self.writer.options.video:  # The row may never be written.
                report(result)
        self._add(text, path, failed=isinstance(result, Exception), until=float(span[1]) if span else None)

    def complete(self, video: Path) -> None:
        """All its captions are written."""
        self._add("", video, failed=False, until=None)

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def _add(self, text: str, path: Path, *, failed: bool, until: float | None) -> None: ...


class Stream(Destination):
    """It writes nothing until the first result, so that a run that cannot start prints no header."""

    def __init__(self, writer: Writer, stream: TextIO) -> None:
        super().__init__(writer)
        self.stream, self._started = stream, False
        self.pending = dict.fromkeys(writer.pending(), 0.0)

    def finish(self) -> None:
        if self._started:
            print(self.writer.ending, end="", file=self.stream, flush=True)

    def _add(self, text: str, path: Path, *, failed: bool, until: float | None) -> None:
        print(text if self._started else self.writer.header + text, end="", file=self.stream, flush=True)
        self._started = True


class _Entry(NamedTuple):
    """A line of the journal. It announces a row, before that is written. The first stands for the file's header."""

    path: str  # as the user spelt it
    place: str  # the same for every spelling
    failed: bool
    size: int
    checksum: int
    opening: str  # The row's first bytes, in hex. They tell a torn row from another's text.
    until: float | None = None  # the second that a video has reached, if more of it is to come

    @classmethod
    def of(cls, row: bytes, path: str = "", place: str = "", failed: bool = False) -> "_Entry":
        return cls(path, place, failed, len(row), zlib.crc32(row), row[:_OPENING].hex())

    @classmethod
    def parse(cls, values: Sequence[object]) -> "_Entry":
        entry = cls(*values)  # type: ignore[arg-type]
        if list(map(type, values)) != [str, str, bool, int, int, str, float][: len(values)] or entry.size < 0:
            raise ValueError(values)
        return entry

    def stored(self) -> list[object]:
        return [value for value in self if value is not None]

    def is_torn_in(self, row: bytes) -> bool:
        return self.opening.startswith(row[:_OPENING].hex()) and len(row) < self.size and not row.endswith(b"\n")


class ResultsFile(Destination):
    """Use it under `locked`. It writes nothing until the first row, and is well formed after each.

    A hidden journal tells how much of it is whole. It is resumed only with the same `settings`, but that a model
    goes on with the results of an earlier one of the same name.
    """

    def __init__(
        self, format: OutputFormat, inputs: Sequence[Path], options: Options, settings: Mapping[str, object]
    ) -> None:
        assert options.file
        self._name, self._path, kind = options.file, options.file.resolve(), format.writer_class()
        self._journal, self._ending = Journal(beside(self._path, "raincap")), kind.ending.encode()
        layout = format.name + " of video" * options.video
        if format.name == "text" and len(inputs) == 1:  # Its lines have no path.
            layout = "text of one video" if options.video else "text for one photo"
        self._settings = {"format": layout, **settings}
        filled = self._path.exists() and self._path.stat().st_size > 0
        self._entries = self._whole(self._announced()) if options.resume and filled else []

        find = _input_finder(inputs)
        found = {entry: find(entry.path, entry.place) for entry in self._entries[1:]}
        others = [Path(entry.path) for entry, path in found.items() if not path]
        if others and format.subtitles:
            raise UsageError(f"{self._name} holds the captions of {others[0]}; {_START_AFRESH}")
        super().__init__(kind([*others, *inputs], options))
        self._holds_older = filled and not options.resume
        self.writer.captions = sum(entry.size > 0 and not entry.failed for entry in found)
        if any(entry.size for entry in self._entries):
            with self._path.open("rb") as file:
                self.writer.follow(file.readline().decode())

        reached = dict.fromkeys(inputs, 0.0) | {path: e.until for e, path in found.items() if path and not e.failed}
        self.pending = {path: second for path, second in reached.items() if second is not None}
        self.done = [path for path in inputs if path not in self.pending]
        self._retried = {entry for entry, path in found.items() if path and entry.failed}  # Their rows are taken out.
        self._waiting: list[tuple[bytes, _Entry]] = []
        self._file: BinaryIO | None = None

    def finish(self) -> None:
        with self._explaining():
            # With nothing to add, there may still be a torn row to cut off.
            if file := self._file or (not self.pending and self._start()):
                with file:
                    os.fsync(file.fileno())

    def _add(self, text: str, path: Path, *, failed: bool, until: float | None) -> None:
        row = text.encode()
        self._waiting.append((row, _Entry.of(row, str(path), place_of(path), failed)._replace(until=until)))
        if failed and (self._holds_older or (self.writer.options.video and not (row or self._file or self._entries))):
            return  # Errors alone do not replace an older file, and a video's make no empty one.
        with self._explaining():
            self._file, self._holds_older = self._file or self._start(), False
            while self._waiting:
                self._append(self._file, *self._waiting.pop(0))

    def _announced(self) -> list[_Entry]:
        """The journal's entries. Refuses a file that was not made here with these settings."""
        journal = self._journal.path
        try:
            header, *lines = self._journal.read()
            version, before = header["format_version"], dict(header["settings"])
            entries = [_Entry.parse(line) for line in lines] if version == FORMAT_VERSION else []
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            cause = f"{journal.name} beside it is missing or damaged"
            raise UsageError(f"{self._name} is not known to be raincap's own, as {cause}; {_START_AFRESH}") from error
        if version != FORMAT_VERSION:
            raise UsageError(
                f"{journal} has format version {version}, but this raincap reads {FORMAT_VERSION}; {_START_AFRESH}"
            )
        pairs = {name: (json.dumps(before.get(name)), json.dumps(now)) for name, now in self._settings.items()}
        changes = {name: f"{name} {was} (now {now})" for name, (was, now) in pairs.items() if was != now}
        changes.pop("model_name", None)  # A copy of a model is the same model.
        model = before.get("model_name", _UNNAMED.get(str(before.get("model"))))
        upgraded = model and model == self._settings.get("model_name") and changes.pop("model", None)
        if changes:
            raise UsageError(f"{self._name} was made with {', '.join(changes.values())}; {_START_AFRESH}")
        if upgraded:
            report(f"{self._name} was begun by an earlier '{model}' model; its rows stay, and today's adds the rest")
        return entries

    def _whole(self, announced: Iterable[_Entry]) -> list[_Entry]:
        """The entries whose rows the file holds in full. It may hold nothing else but a torn row, or its ending."""
        whole = []
        with self._path.open("rb") as file:
            for entry in announced:
                start, row = file.tell(), file.read(entry.size)
                if len(row) == entry.size and zlib.crc32(row) == entry.checksum:
                    whole.append(entry)
                elif entry.is_torn_in(row):
                    return whole
                else:
                    file.seek(start)
                    if not entry.failed:  # `_start` takes failed rows out of the file first, and the journal after.
                        break
            if not self._ending.startswith(file.read(len(self._ending) + 1)):
                raise UsageError(f"{self._name} has been changed since raincap wrote it; {_START_AFRESH}")
        return whole

    def _start(self) -> BinaryIO:
        """The order of these steps lets a run that is killed between any two be resumed."""
        header = self.writer.header.encode()
        kept = [entry for entry in self._entries if entry not in self._retried] or [_Entry.of(header)]
        lines = [{"format_version": FORMAT_VERSION, "settings": self._settings}, *(entry.stored() for entry in kept)]
        self._end = sum(entry.size for entry in kept)
        if not self._entries:
            write_atomically(self._path, b"")
            self._journal.rewrite(*lines)
            write_atomically(self._path, header + self._ending)
        else:
            if any(entry.size for entry in self._retried):
                self._drop_retried()
            with self._path.open("r+b", buffering=0) as file:
                self._close_off(file)
            self._journal.rewrite(*lines)
        return self._path.open("r+b", buffering=0)

    def _drop_retried(self) -> None:
        with atomic_path(self._path) as partial, partial.open("wb") as new, self._path.open("rb") as old:
            for entry in self._entries:
                row = old.read(entry.size)
                if entry not in self._retried:
                    new.write(row)
            new.write(self._ending)

    def _append(self, file: BinaryIO, row: bytes, entry: _Entry) -> None:
        self._journal.append(entry.stored())  # First, so that even after a power cut it lacks no row of the file.
        try:
            file.seek(self._end)
            write_all(file, row + self._ending)
        except BaseException:
            self._close_off(file)
            raise
        self._end += len(row)

    def _close_off(self, file: BinaryIO) -> None:
        """End the file after its last whole row. This needs no new space on a full disk."""
        file.truncate(self._end + len(self._ending))
        file.seek(self._end)
        write_all(file, self._ending)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RaincapError(
                f"cannot write {self._name}: {error.strerror or error}. Once that is mended, go on with --resume"
            ) from error


@contextmanager
def open_destination(
    format: OutputFormat, inputs: Sequence[Path], options: Options, settings: Mapping[str, object]
) -> Iterator[Destination]:
    """`options.file`, or standard output if there is none. It is finished however the block ends."""
    file = options.file
    with ExitStack() as stack:
        if file and not is_stream(file):
            stack.enter_context(locked(file))
            check_free(file, may_exist=options.overwrite or options.resume)
            destination: Destination = ResultsFile(format, inputs, options, settings)
        elif options.resume and not format.sidecar:
            raise UsageError("--resume needs --output FILE")
        else:
            stack.enter_context(naming(file or "standard output"))
            stream = stack.enter_context(file.open("w", encoding="utf-8")) if file else sys.stdout
            destination = Stream(format.writer_class()(inputs, options), stream)
        stack.callback(destination.finish)
        yield destination


def check_free(file: Path, *, may_exist: bool) -> None:
    if file.exists() and not may_exist:
        raise UsageError(f"{file} already exists; pass --resume, --overwrite or another --output")


def _input_finder(inputs: Sequence[Path]) -> Callable[[str, str], Path | None]:
    """The function that says which of `inputs` an entry is about, given its path and place."""
    places, spellings = {place_of(each): each for each in inputs}, {str(each): each for each in inputs}
    alike = {composed(name): each for name, each in (spellings | places).items()}

    def find(path: str, place: str) -> Path | None:
        if place in places or os.path.lexists(place):
            return places.get(place)
        # An input that has gone from its place may be in an archive that was moved or mounted elsewhere.
        return alike.get(composed(place)) or spellings.get(path) or alike.get(composed(path))

    return find
