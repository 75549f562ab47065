"""File names as people see them: which are the same name, and which belong to the system."""

import os
import re
import unicodedata
from functools import lru_cache
from pathlib import Path

_HOUSEKEEPING = re.compile(
    r"\..*|__MACOSX|Network Trash Folder|lost\+found"
    r"|@eaDir|@tmp|@sharebin|@sharesnap|#recycle|#snapshot"  # Synology
    r"|@Recycle(\.bin)?|@Recently-Snapshot|@__thumb|@Transcode"  # QNAP
    r"|~snapshot|~snapsht"  # NetApp
    r"|\$RECYCLE\.BIN|(?-i:RECYCLE[RD])|System Volume Information"  # Windows
    r"|.*\.lrdata",  # Lightroom's previews
    re.IGNORECASE | re.DOTALL,
)


def is_hidden(name: str) -> bool:
    """A dot file, or a folder where a system keeps thumbnails, snapshots or deleted files."""
    return _HOUSEKEEPING.fullmatch(name) is not None


def composed(name: object) -> str:
    """One spelling for names that look the same. A Mac writes é as e and an accent, and most systems as one letter."""
    return unicodedata.normalize("NFC", str(name))


def on_disk(path: Path) -> Path:
    """`path` as the disk spells it, if only a name that looks the same exists."""
    if str(path).isascii() or os.path.lexists(path) or path.parent == path:
        return path
    folder = on_disk(path.parent)
    if os.path.lexists(folder / path.name):
        return folder / path.name
    try:
        status = folder.stat()
        spellings = _spellings(folder, (status.st_ino, status.st_mtime_ns))
    except (OSError, ValueError):
        return path
    return folder / spellings.get(composed(path.name), path.name)


@lru_cache(maxsize=16)
def _spellings(folder: Path, state: tuple[int, int]) -> dict[str, str]:
    """Cached until the folder's `state` changes, as a data set asks once for each of its photos."""
    return {composed(path.name): path.name for path in sorted(folder.iterdir())}
