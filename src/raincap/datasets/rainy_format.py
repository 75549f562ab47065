"""The files of a heavy-rain data set: its manifest, its metadata, its journal and its 16-bit layers."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from raincap.datasets.records import read_text
from raincap.errors import DataError, ImageError
from raincap.system.storage import Journal, atomic_path, write_atomically
from raincap.weather.equation import Pixels

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
JOURNAL = ".raincap-synth.jsonl"
METADATA = "metadata.jsonl"
SPLIT_FOLDERS = ("train", "val", "test")
PARTS = ("rainy", "clean", "light", "transmission", "streaks", "depth")
WHITE = 65535


class Settings(BaseModel):
    """Everything but the photo that decides the bytes written for it."""

    format_version: int = FORMAT_VERSION
    weather: str = "paper"
    seed: int = 0
    depth: str = "prior"
    bright_is_near: bool = False
    layers: bool = False  # A data set, rather than rainy copies alone.


class Made(BaseModel):
    """What is known of a photo once it has been rained on."""

    width: int
    height: int
    streak_scale: float  # The S that white stands for.
    parameters: dict[str, Any]


class Entry(BaseModel):
    """One photo of the output."""

    name: str = Field(pattern=r"^[^/\\]+$")
    source_id: str
    source_sha256: str
    split: str = "train"
    captions: list[str] = []
    extra: dict[str, Any] = {}
    made: Made | None = None

    @property
    def folder(self) -> str:
        """`datasets` knows a split only by a few folder names."""
        return next((name for name in SPLIT_FOLDERS if self.split.startswith(name)), "train")

    def file(self, part: str) -> str:
        return f"{self.folder}/{part}/{self.name}.png"


class Manifest(Settings):
    photos: list[Entry]


class Progress(BaseModel):
    """The first line of the journal, which claims the outputs before any is written. Each later one is [key, Made]."""

    settings: Settings
    entries: dict[str, Entry]  # by the rainy image's path in the folder
    finished: bool = False


def read_progress(folder: Path) -> Progress | None:
    """None if the journal is absent, empty or damaged: then no file in the folder counts as ours."""
    try:
        lines = Journal(folder / JOURNAL).read()
        progress = Progress.model_validate(next(lines, None))
    except (OSError, ValueError):
        return None
    with suppress(ValueError, KeyError, TypeError):  # The photos from a damaged line on are made again.
        for key, made in lines:
            progress.entries[key].made = Made.model_validate(made)
    return progress if progress.entries else None


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        document = json.loads(read_text(path))
        version = document.get("format_version") if isinstance(document, dict) else None
        if version != FORMAT_VERSION:
            raise DataError(f"{path} has format version {version}, but this raincap reads {FORMAT_VERSION}.")
        return Manifest.model_validate(document)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is damaged. Run the raincap synth command that made it again.") from error


def write_index(folder: Path, settings: Settings, entries: Sequence[Entry]) -> None:
    """Write each split's imagefolder metadata, and last the manifest, which marks the set as whole."""
    captioned = any(entry.captions for entry in entries)
    for split in SPLIT_FOLDERS:
        if rows := [_row(entry, captioned) for entry in entries if entry.folder == split]:
            write_atomically(folder / split / METADATA, "".join(json.dumps(row) + "\n" for row in rows))
    manifest = Manifest(**settings.model_dump(), photos=list(entries))
    manifest.depth = Path(settings.depth).name if Path(settings.depth).is_absolute() else settings.depth
    write_atomically(folder / MANIFEST, json.dumps(manifest.model_dump(), indent=1) + "\n")


def _row(entry: Entry, captioned: bool) -> dict[str, Any]:
    assert entry.made is not None
    return {
        "file_name": f"rainy/{entry.name}.png",
        **{f"{part}_file_name": f"{part}/{entry.name}.png" for part in PARTS[1:]},
        "streak_scale": entry.made.streak_scale,
        "source_id": entry.source_id,
        "split": entry.split,
        **({"captions": entry.captions} if captioned else {}),
    }


def to_levels(layer: Pixels, scale: float = 1.0) -> NDArray[np.uint16]:
    """0..`scale` in 16 bits, with the channels in OpenCV's order."""
    levels = layer * np.float32(WHITE / scale)
    return np.atleast_3d(np.rint(levels.clip(0, WHITE, out=levels), out=levels).astype(np.uint16))[..., ::-1]


def write_levels(path: Path, levels: NDArray[np.uint16]) -> None:
    """OpenCV writes it, because Pillow has no 16-bit colour."""
    written, encoded = cv2.imencode(".png", levels)
    if not written:
        raise ImageError(f"{path}: is too long to be stored as a 16-bit PNG")
    with atomic_path(path) as partial:
        partial.write_bytes(encoded.data)


def read_layer(path: Path) -> NDArray[np.uint16]:
    """The levels of a layer, [H, W, C]."""
    try:
        levels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    except (OSError, cv2.error) as error:
        raise ImageError(f"{path}: missing or unreadable") from error
    if levels is None or levels.dtype != np.uint16:
        raise ImageError(f"{path}: not a whole 16-bit PNG")
    return np.atleast_3d(levels)[..., ::-1]
