"""Keeping files safe from a kill, a full disk and a second run: atomic writes, journals and locks."""

import errno
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from raincap.errors import UsageError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
FOLDER_LOCK = ".raincap.lock"

_LONGEST_NAME = 240  # bytes, to leave room for the hidden files' suffixes


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a hidden file to write to, which replaces `path` if the block succeeds.

    As with a plain write, a link is followed, the file keeps its owner and permissions, and a read-only one is refused.
    """
    if is_stream(path):
        yield path
        return
    if is_read_only(path):
        raise PermissionError(errno.EACCES, "it is read-only", str(path))
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        with naming(path, partial):
            partial.touch(0o600 if target.exists() else 0o666)
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            try:
                _pass_on_access(target, partial)
            except PermissionError:  # Only root can give a file away, so another user's is changed in place.
                _overwrite(target, partial.read_bytes())
            else:
                partial.replace(target)
    finally:
        with suppress(OSError):  # On a read-only disk, even deleting what is not there fails.
            partial.unlink()


def is_stream(output: Path) -> bool:
    """A pipe or a device, which is written to and never replaced."""
    return output.is_char_device() or output.is_fifo()


def is_read_only(path: Path) -> bool:
    """Also to root, whom permissions do not bind."""
    return path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK))


def _pass_on_access(old: Path, new: Path) -> None:
    if not old.exists():
        return
    was, now = old.stat(), new.stat()
    if (was.st_uid, was.st_gid) != (now.st_uid, now.st_gid):
        os.chown(new, was.st_uid, was.st_gid)
    shutil.copystat(old, new)  # The mode, and access control lists.
    os.utime(new)


def _overwrite(path: Path, content: bytes) -> None:
    """What makes the file longer is written first, so that a full disk leaves it as it was."""
    with path.open("r+b", buffering=0) as file:
        end = file.seek(0, os.SEEK_END)
        try:
            write_all(file, content[end:])
        except OSError:
            file.truncate(end)
            raise
        file.seek(0)
        write_all(file, content[:end])
        file.truncate(len(content))
        os.fsync(file.fileno())


@contextmanager
def naming(file: object, alias: Path | None = None) -> Iterator[None]:
    """Put `file` in the error of a failed write, which the system gives with no name, or with that of `alias`."""
    try:
        yield
    except OSError as error:
        if str(error.filename) == str(alias) if error.filename else error.errno in NO_ROOM:
            raise OSError(error.errno, error.strerror, str(file)) from error
        raise


def write_atomically(path: Path, content: bytes | str) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def write_all(file: BinaryIO, content: bytes) -> None:
    """To an unbuffered file. A disk that fills up takes part of a write, and raises only at the next."""
    while content:
        content = content[file.write(content) :]


class Journal:
    """What a run has done so far, so that the next can go on from there: a file with a JSON value on each line.

    The first line says what the run is, and each later one adds to that. A line that a kill cut short does not count.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> Iterator[Any]:
        """Raises ValueError on reaching a damaged line, unless that is the last and has no end."""
        *lines, last = self.path.read_bytes().split(b"\n")
        yield from (json.loads(line) for line in lines if line.strip())
        with suppress(ValueError):
            yield json.loads(last)

    def rewrite(self, *values: object) -> None:
        """Each run calls this before `append`, so that nothing is added to a torn line."""
        write_atomically(self.path, "".join(json.dumps(value) + "\n" for value in values))

    def append(self, value: object) -> None:
        """The line is on the disk when this returns, and no part of it is there if this raises."""
        with naming(self.path), self.path.open("ab", buffering=0) as file:
            end = file.tell()
            try:
                write_all(file, json.dumps(value).encode() + b"\n")
                os.fsync(file.fileno())
            except BaseException:
                file.truncate(end)
                raise


def locked(output: Path) -> AbstractContextManager[None]:
    """Refuse a second run on the file `output`. The system lets go of a lock however its run ends."""
    return _holding(beside(output.resolve(), "lock"), output)


@contextmanager
def locked_folder(output: Path, parts: Iterable[str] = ()) -> Iterator[None]:
    """Refuse a second run on the folder `output`; or, given `parts`, one that writes any of the same parts of it.

    If the run writes nothing, no new folder is left behind.
    """
    new = [folder for folder in (output, *output.parents) if not os.path.lexists(folder)]
    try:
        with ExitStack() as locks:
            for name in [f".{part}.lock" for part in parts] or [FOLDER_LOCK]:
                locks.enter_context(_holding(output / name, output))  # The folder above may not be ours to write.
            yield
    finally:
        for folder in new:
            with suppress(OSError):  # It is not empty.
                folder.rmdir()


def beside(output: Path, suffix: str) -> Path:
    """A hidden file that belongs to `output`."""
    name = os.fsencode(output.name)
    stem = output.name if len(name) <= _LONGEST_NAME else hashlib.sha256(name).hexdigest()
    return output.with_name(f".{stem}.{suffix}")


def state_folder() -> Path:
    """Where a run that has no output keeps what the next must know. It may not exist yet."""
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "raincap")  # noqa: PTH111


@contextmanager
def _holding(file: Path, output: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout  # It imports asyncio, which `--help` need not wait for.

    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(file, timeout=0).acquire()
    except Timeout as error:
        raise UsageError(f"another run is writing {output}; wait for it or choose another --output") from error
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file.
                file.unlink()
