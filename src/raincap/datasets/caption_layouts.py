"""Where a data set keeps its caption files and its images."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from raincap.datasets.caption_formats import split_name
from raincap.datasets.records import name_some
from raincap.errors import DataError
from raincap.media.paths import is_hidden, on_disk

_CAPTION_FILE = re.compile(
    r"metadata\.(jsonl|csv)|dataset_.*\.json|captions.*\.(json|jsonl|csv|tsv|txt)"
    r"|(?!.*\.lemma\.)[^.].*\.token(\.txt)?",
    re.IGNORECASE,
)
_TEXT_FOLDERS = ("annotations", "flickr8k_text")
_SPLIT_TAG = re.compile(r"(?:captions[_-])?(?P<tag>(?P<split>train|validation|valid|val|dev|test)\d*)")
_PROBES = 25  # Names tried in a folder before it is passed over, so that a few missing images do no harm.


def caption_files(place: Path) -> list[Path]:
    """The file itself, a folder's one caption file, or its one file for each split."""
    if not place.exists():
        raise DataError(f"{place} does not exist.")
    if not place.is_dir():
        return [place]
    found = caption_files_under(place)
    if not found:
        raise DataError(
            f"{place} holds no caption file (metadata.jsonl, metadata.csv, dataset_*.json, captions*.json, "
            "*.token.txt or annotations/captions_*.json). Name the file itself."
        )
    splits = {split_of_file(path) for path in found}
    if len(found) > 1 and (None in splits or len(splits) < len(found)):
        raise DataError(f"{place} holds several caption files. Name one of: {name_some(found)}")
    return found


def caption_files_under(place: Path) -> list[Path]:
    """Those in a folder, and in its subfolders for text or for a split."""
    found = _caption_files_in(place)
    for folder in _subfolders(place):
        if folder.name.lower() in _TEXT_FOLDERS or _SPLIT_TAG.fullmatch(folder.name.lower()):
            found += _caption_files_in(folder)
    return found


def split_of_file(path: Path) -> str | None:
    """The split in a name such as captions_val2014.json or train/metadata.jsonl."""
    found = _split_tag(path)
    return split_name(found["split"]) if found else None


def image_folder(caption_file: Path, names: Sequence[str], given: Path | None) -> Path:
    """The folder that `names` are relative to. With no image on disk, the likeliest place for them."""
    home = caption_file.parent
    if given is not None:
        roots = [given]
    elif home.absolute().name.lower() in _TEXT_FOLDERS:
        roots = [home, home.parent if home.name else home.absolute().parent]
    else:
        roots = [home]
    found = _split_tag(caption_file)
    usual = [found["tag"], f"images/{found['tag']}", "", "images"] if found else ["", "images"]
    likely = [root / name for root in roots for name in usual]
    probes = names[:: max(1, len(names) // _PROBES)]

    def holds_images(folder: Path) -> bool:
        return any(is_file(on_disk(folder / name)) for name in probes)

    if folder := next(filter(holds_images, likely), None):
        return folder
    near = [folder for root in roots for folder in _subfolders(root)]
    others = list(filter(holds_images, near))
    if given is not None and not others:  # One --images may serve several sets.
        others = [folder for parent in near for folder in _subfolders(parent) if holds_images(folder)]
    if len(others) > 1:
        raise DataError(f"The images of {caption_file} could be in {name_some(others)}. Name the image folder.")
    return others[0] if others else given or next(filter(Path.is_dir, likely[-len(usual) :]))


def is_file(path: Path) -> bool:
    """Unlike `Path.is_file`, false for a name that is too long or a folder that may not be entered."""
    return os.path.isfile(path)  # noqa: PTH113


def _split_tag(path: Path) -> re.Match[str] | None:
    name = path.absolute().parent.name if path.stem.lower() == "metadata" else path.stem
    return _SPLIT_TAG.fullmatch(name.lower())


def _caption_files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _CAPTION_FILE.fullmatch(path.name) and path.is_file())


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if not is_hidden(path.name) and path.is_dir())
