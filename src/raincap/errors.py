"""Errors that a user can act on. The command prints their message with no traceback."""

import importlib
from types import ModuleType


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


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RaincapError(
            f"{purpose} needs the '{extra}' extra. In raincap's source folder, run: pip install \".[{extra}]\""
        ) from error
