"""Writing files so that a kill or a full disk never leaves half of one."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling to write to, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        with naming(path, partial):
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):  # On a read-only disk, even deleting what is not there fails.
            partial.unlink()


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
