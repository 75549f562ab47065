"""Errors that a user can act on, and how the command tells them: on one line, with no traceback."""

import errno
import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from types import ModuleType

# torch, OpenCV, ONNX Runtime and the image decoders have no MemoryError, and say it in words.
_NO_MEMORY = re.compile(
    r"out of memory|(not enough|insufficient|can't allocate|cannot allocate) memory|failed to allocate|bad.alloc"
    r"|memory allocation|decoder error -9",
    re.IGNORECASE,
)
# Control characters, line separators and the stand-ins for bytes of a name that are not text.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class RaincapError(Exception):
    """Something outside the program is wrong: a file, a setting or the network."""


class UsageError(RaincapError, ValueError):
    """An option or argument is wrong."""


class ImageError(RaincapError):
    """One image cannot be read."""


class DataError(RaincapError):
    """A caption file, data set or recipe cannot be used."""


class ModelError(RaincapError):
    """A model cannot be found, downloaded or read."""


class TrainingError(RaincapError):
    """A training run cannot start or go on."""


class NotInstalledError(RaincapError):
    """An optional part is missing."""


def one_line(text: object) -> str:
    """Spell out, as escapes, the characters that would break a row or drive a terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def report(message: object) -> None:
    """Tell the user something on standard error."""
    print(f"raincap: {one_line(message)}", file=sys.stderr)


def is_out_of_memory(error: BaseException) -> bool:
    """Whichever library ran out, and on whichever device."""
    if isinstance(error, OSError) and error.errno:
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or (
        not isinstance(error, RaincapError) and bool(_NO_MEMORY.search(str(error)))
    )


@contextmanager
def enough_memory(photo: object, task: str) -> Iterator[None]:
    """Make running out of memory the error of one photo, so that the others go on."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        error.__traceback__ = None  # Its frames hold the arrays that filled the memory.
        raise ImageError(f"{photo}: not enough memory to {task}") from error


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(extra, purpose) from error


def missing_extra(extra: str, purpose: str) -> NotInstalledError:
    """The advice names this Python, whose installer keeps the raincap that it has, wherever that came from."""
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    install = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    return NotInstalledError(f"{purpose} needs the '{extra}' extra. Run: {install} \"raincap[{extra}]\"")
