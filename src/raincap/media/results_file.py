"""A results file that grows a whole row at a time, belongs to one run at a time, and can be resumed."""

import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from raincap.errors import ImageError, RaincapError, UsageError
from raincap.media.files import place_of
from raincap.media.locks import beside
from raincap.media.names import composed
from raincap.media.results import CaptionLike, Writer
from raincap.media.row_log import START_AFRESH, Row, read_log, whole_rows, write_log
from raincap.storage import atomic_path, write_atomically

OpenWriter = Callable[[TextIO, Sequence[Path]], Writer]


class RowFile:
    """Use it under `locks.locked`. It writes nothing until the first row, and is well formed after each."""

    def __init__(
        self,
        path: Path,
        settings: Mapping[str, object],
        ending: bytes = b"",
        *,
        resume: bool,
        predecessors: Sequence[str] = (),
    ) -> None:
        self.name, self.path, self.settings = path, path.resolve(), settings
        self._log_path = beside(self.path, "raincap")
        self._buffer, self._header, self._ending = io.StringIO(), b"", ending
        self._rows = self._read(predecessors) if resume and self.path.exists() and self.path.stat().st_size else []
        self._retried: set[Row] = set()  # failed rows, which are taken out as their inputs are tried again
        self.pending: list[Path] = []  # the inputs that are not done
        self._files = ExitStack()
        self._started = False

    def finish(self) -> None:
        with self._explaining(), self._files:
            if not self._started and not self.pending:
                self._start()  # There may still be a torn row to cut off.
            if self._started:
                os.fsync(self._file.fileno())

    def _add(self, content: bytes, path: Path, place: str, *, failed: bool) -> None:
        with self._explaining():
            if not self._started:
                self._start()
            self._append(content, Row.of(content, str(path), place, failed))

    def _read(self, predecessors: Sequence[str]) -> list[Row]:
        announced = read_log(self._log_path, self.name, self.settings, predecessors)
        with self.path.open("rb") as file:
            rows = whole_rows(file, announced, self._ending)
        if rows is None:
            raise UsageError(f"{self.name} has been changed since raincap wrote it; {START_AFRESH}")
        return rows

    def _start(self) -> None:
        """The order of these steps lets a run that is killed between any two be resumed."""
        rows = [row for row in self._rows if row not in self._retried] or [Row.of(self._header)]
        self._end = sum(row.size for row in rows)
        if not self._rows:
            self.path.unlink(missing_ok=True)
            write_log(self._log_path, self.settings, rows)
            write_atomically(self.path, self._header + self._ending)
        elif any(row.size for row in self._retried):
            self._drop_retried()
        self._file = self._files.enter_context(self.path.open("r+b", buffering=0))
        self._close_off()
        if self._rows:
            write_log(self._log_path, self.settings, rows)
        self._log = self._files.enter_context(self._log_path.open("ab", buffering=0))
        self._started = True

    def _drop_retried(self) -> None:
        with atomic_path(self.path) as partial, partial.open("wb") as new, self.path.open("rb") as old:
            partial.chmod(self.path.stat().st_mode)
            for row in self._rows:
                content = old.read(row.size)
                if row not in self._retried:
                    new.write(content)
            new.write(self._ending)

    def _append(self, content: bytes, row: Row) -> None:
        _write_all(self._log, row.line())
        os.fsync(self._log.fileno())  # So that even after a power cut the file holds no row that the log lacks.
        try:
            self._file.seek(self._end)
            _write_all(self._file, content + self._ending)
        except BaseException:
            self._close_off()
            raise
        self._end += len(content)

    def _close_off(self) -> None:
        """End the file after its last whole row. This needs no new space on a full disk."""
        self._file.truncate(self._end + len(self._ending))
        self._file.seek(self._end)
        _write_all(self._file, self._ending)

    def _take(self) -> bytes:
        content = self._buffer.getvalue().encode()
        self._buffer.seek(0)
        self._buffer.truncate()
        return content

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RaincapError(
                f"cannot write {self.name}: {error.strerror or error}. Once that is mended, go on with --resume"
            ) from error


class ResultsFile(RowFile):
    """A row for each photo."""

    def __init__(
        self,
        path: Path,
        photos: Sequence[Path],
        writer: OpenWriter,
        settings: Mapping[str, object],
        *,
        resume: bool,
        predecessors: Sequence[str] = (),
    ) -> None:
        super().__init__(
            path, settings, writer(io.StringIO(), photos).ending.encode(), resume=resume, predecessors=predecessors
        )
        find = input_finder(photos)
        found = {row: find(row.path, row.place) for row in self._rows[1:]}
        done = {photo for row, photo in found.items() if not row.failed}
        self.pending = [photo for photo in photos if photo not in done]
        self._retried = {row for row, photo in found.items() if row.failed and photo}

        self._writer = writer(self._buffer, [*(Path(row.path) for row, photo in found.items() if not photo), *photos])
        self._writer.captions = sum(not row.failed for row in found)
        self._header = self._take()
        if any(row.size for row in self._rows):
            with self.path.open("rb") as file:
                self._writer.follow(file.readline().decode())

    def write(self, photo: Path, result: CaptionLike | ImageError) -> bool:
        succeeded = self._writer.write(photo, result)
        self._add(self._take(), photo, place_of(photo), failed=not succeeded)
        return succeeded


def input_finder(inputs: Sequence[Path]) -> Callable[[str, str], Path | None]:
    """The function that says which of `inputs` a row is about, given its path and place."""
    places, spellings = {place_of(each): each for each in inputs}, {str(each): each for each in inputs}
    alike = {composed(name): each for name, each in (spellings | places).items()}

    def find(path: str, place: str) -> Path | None:
        if place in places or os.path.lexists(place):
            return places.get(place)
        # A row whose input has gone from its place may be of an archive that was moved or mounted elsewhere.
        return alike.get(composed(place)) or spellings.get(path) or alike.get(composed(path))

    return find


def _write_all(file: BinaryIO, content: bytes) -> None:
    """A disk that fills up takes part of a write, and raises only at the next."""
    while content:
        content = content[file.write(content) :]
