"""One run at a time on an output. The system lets go of a lock however its run ends."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from raincap.errors import UsageError

FOLDER_LOCK = ".raincap.lock"

_LONGEST_NAME = 240  # bytes, to leave room for the hidden files' suffixes


def locked(output: Path) -> AbstractContextManager[None]:
    """Refuse a second run on the file `output`."""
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


@contextmanager
def _holding(file: Path, output: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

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
