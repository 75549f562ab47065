"""Captioned image sets, from COCO, Karpathy, Flickr token, CSV and imagefolder files, and their splits."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raincap.datasets import caption_layouts as layouts
from raincap.datasets.caption_formats import Entry, parse, split_name
from raincap.datasets.records import name_some, repeated
from raincap.errors import DataError
from raincap.media.paths import on_disk

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CaptionedImage:
    id: str  # The COCO id where there is one, otherwise the file name as the caption file gives it.
    path: Path
    captions: tuple[str, ...]
    split: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def has(self, fields: Mapping[str, Any]) -> bool:
        """Whether each of these fields has that value, or one of that list of values."""
        return all(self.extra.get(key) in (each if isinstance(each, list) else [each]) for key, each in fields.items())


@dataclass(frozen=True)
class Splits:
    """No photo is in two of them."""

    train: list[CaptionedImage]
    validation: list[CaptionedImage]
    test: list[CaptionedImage]


def read_captions(path: Path, *, images: Path | None = None, split: str | None = None) -> list[CaptionedImage]:
    """Read a caption file, or a folder that holds one, in the file's order.

    The images need not exist. Unless `images` names their folder, it is looked for beside the file.
    Empty captions, and images with no other, are left out with a warning. Repeated ids are an error.
    """
    wanted = split_name(split)
    files = layouts.caption_files(Path(path))
    present: set[str | None] = set()
    items: list[CaptionedImage] = []
    for file in files:
        file_split = layouts.split_of_file(file)
        if len(files) > 1 and wanted not in (None, file_split):
            present.add(file_split)
            continue
        entries = parse(file)
        if twice := repeated(entry.id for entry in entries):
            raise DataError(f"{file} repeats these ids: {name_some(twice)}.")
        for entry in entries:
            entry.split = entry.split or file_split
            if len(files) > 1 and entry.id == entry.name:  # train/1.jpg and test/1.jpg are two images.
                entry.id = f"{file_split}/{entry.name}"
        present.update(entry.split for entry in entries)
        entries = _drop_empty(file, [entry for entry in entries if wanted in (None, entry.split)])
        if entries:
            folder = layouts.image_folder(file, [entry.name for entry in entries], images)
            items += [
                CaptionedImage(entry.id, on_disk(folder / entry.name), tuple(entry.captions), entry.split, entry.extra)
                for entry in entries
            ]
    if wanted and present and wanted not in present:
        splits = sorted(filter(None, present))
        hint = f"It has: {name_some(splits)}." if splits else "It is not divided into splits."
        raise DataError(f"{path} has no split '{split}'. {hint}")
    if not items:
        raise DataError(f"{path} holds no captions.")
    if twice := repeated(item.id for item in items):
        raise DataError(f"{path} has these ids in more than one split: {name_some(twice)}.")
    return items


def require_images(items: Iterable[CaptionedImage]) -> None:
    """Raise a `DataError` that lists the images that are not on disk."""
    paths = [item.path for item in items]
    if missing := [path for path in paths if not layouts.is_file(path)]:
        raise DataError(f"{len(missing):,} of {len(paths):,} images are missing: {name_some(missing)}")


def split_set(items: Sequence[CaptionedImage], test_photos: int) -> Splits:
    """Keep the set's own splits, with at most `test_photos` to test on, and make those that it lacks.

    MSCOCO 2014 has no test captions. As in the paper, its validation split then gives `test_photos` to
    testing, as many to validation, and the rest to training. A set with no splits gives a tenth to each.
    """
    train = [item for item in items if item.split not in ("val", "test")]
    validation = [item for item in items if item.split == "val"]
    test = [item for item in items if item.split == "test"]
    if validation and not test:
        count = min(test_photos, len(validation) // (2 if train else 10))
        test, validation, train = (
            validation[:count],
            validation[count : 2 * count],
            train + validation[2 * count :],
        )
    share = min(test_photos, max(1, len(items) // 10))
    if not test:
        test, train = train[:share], train[share:]
    if not validation:
        validation, train = train[:share], train[share:]
    if not train:
        raise DataError(f"The set's {len(items)} photos leave none to train on, after validation and test.")
    return Splits(train, validation, test[:test_photos])


def _drop_empty(file: Path, entries: list[Entry]) -> list[Entry]:
    thinned = []
    for entry in entries:
        captions = [" ".join(caption.split()) for caption in entry.captions]
        entry.captions = [caption for caption in captions if caption]
        if 0 < len(entry.captions) < len(captions):
            thinned.append(entry.id)
    if thinned:
        logger.warning("%s: left out the empty captions of %s", file, name_some(thinned))
    if bare := [entry.id for entry in entries if not entry.captions]:
        logger.warning("%s: left out images whose captions are empty or absent: %s", file, name_some(bare))
    return [entry for entry in entries if entry.captions]
