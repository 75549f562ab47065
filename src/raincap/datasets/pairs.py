"""Rainy and clean pairs: rained on as they are drawn, stored by `raincap synth`, or in two folders of twins."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from raincap.datasets.rainy_format import MANIFEST, WHITE, read_layer, read_manifest, read_progress
from raincap.datasets.records import name_some
from raincap.errors import DataError, ImageError, UsageError
from raincap.media.images import load_image, to_float
from raincap.media.paths import composed, find_images
from raincap.system.cores import count_cores
from raincap.weather.equation import Pixels
from raincap.weather.image_ops import resize
from raincap.weather.presets import Preset
from raincap.weather.synthesis import render

Example = dict[str, Pixels]  # "rainy" and "clean", and where known "light", "transmission" and "streaks"

_TWIN_FOLDERS = (("input", "target"), ("rainy", "clean"), ("rain", "norain"))
_PHOTOS = ("rainy", "clean")
_LAYERS = ("light", "transmission", "streaks")
_PROBLEMS_SHOWN = 20
_CHECKERS = 4  # Threads. Each holds one decoded photo.


class Pairs(Protocol):
    @property
    def photos(self) -> Sequence[Path]:
        """The clean photos, in the order of the pairs."""

    def example(self, index: int, size: int, rng: np.random.Generator) -> Example:
        """One pair as [size, size, C] arrays."""


@dataclass(frozen=True)
class RainedOn:
    """Clean photos that get new weather, and a new crop, each time that they are drawn."""

    photos: Sequence[Path]
    weather: Preset

    def example(self, index: int, size: int, rng: np.random.Generator) -> Example:
        return pair_of(random_crop(self.photos[index], size, rng), self.weather, rng)


def pair_of(clean: Pixels, weather: Preset, rng: np.random.Generator) -> Example:
    made = render(clean, weather(rng), rng)
    layers = {"light": made.light, "transmission": made.transmission, "streaks": made.streaks}
    return {"rainy": made.rainy, "clean": clean, **layers}


def random_crop(path: Path, size: int, rng: np.random.Generator) -> Pixels:
    """Between half and all of the photo, mirrored or not, as [size, size, 3]."""
    photo = load_image(path, at_least=2 * size)
    share = min(1.0, rng.uniform(0.55, 1.3))
    left, top = rng.uniform(0, 1 - share, 2) * photo.size
    box = (left, top, min(photo.width, left + share * photo.width), min(photo.height, top + share * photo.height))
    photo = photo.resize((size, size), Image.Resampling.BICUBIC, box)
    return to_float(photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else photo)


@dataclass(frozen=True)
class StoredPair:
    files: Mapping[str, Path]  # by the keys of an Example
    streak_scale: float = 1.0


@dataclass(frozen=True)
class Twin:
    name: str  # the rainy photo's path within its folder
    rainy: Path
    clean: Path


@dataclass(frozen=True)
class StoredPairs:
    """Pairs that get a new crop, and perhaps a flip, each time that they are drawn."""

    pairs: Sequence[StoredPair]
    photos: Sequence[Path]

    def example(self, index: int, size: int, rng: np.random.Generator) -> Example:
        pair = self.pairs[index]
        stored = {
            name: np.asarray(load_image(path)) if name in _PHOTOS else read_layer(path)
            for name, path in pair.files.items()
        }
        share = min(1.0, rng.uniform(0.55, 1.3))
        window = tuple(_span(side, share, rng) for side in stored["clean"].shape[:2])
        step = -1 if rng.random() < 0.5 else 1
        parts = {
            name: levels[window][:, ::step] / np.float32(255 if name in _PHOTOS else WHITE)
            for name, levels in stored.items()
        }
        if "streaks" in parts:
            # The photo shows T·S, so that is what averages. S alone is huge wherever T is small.
            parts["streaks"] *= parts["transmission"] * np.float32(pair.streak_scale)
        example = {
            name: resize(np.asarray(part, np.float32), size, size).reshape(size, size, -1)
            for name, part in parts.items()
        }
        if "streaks" in example:
            example["streaks"] /= example["transmission"].clip(1 / WHITE)
        return example


def _span(side: int, share: float, rng: np.random.Generator) -> slice:
    length = max(1, round(side * share))
    start = int(rng.integers(side - length + 1))
    return slice(start, start + length)


def open_pairs(folder: Path) -> StoredPairs:
    """Open a folder's training pairs, or raise a `DataError` that lists the files that are unfit."""
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder.")
    progress = read_progress(folder)
    if progress and not progress.finished:
        raise DataError(f"{folder} is unfinished. Run the raincap synth command that began it again.")
    if (folder / MANIFEST).exists() and not _twin_folders(folder):
        pairs, problems = _synthesised(folder), list[str]()
    elif twins := _twin_folders(folder) or _twin_folders(folder / "train"):
        pairs, problems = _matched(*twins)
    else:
        layouts = ", ".join(f"{rainy}/ and {clean}/" for rainy, clean in _TWIN_FOLDERS)
        raise DataError(f"{folder} is not a data set from raincap synth --layers, and has none of: {layouts}.")
    with ThreadPoolExecutor(min(_CHECKERS, count_cores())) as pool:
        problems += [problem for found in pool.map(_problems, pairs) for problem in found]
    if problems:
        more = [f"and {len(problems) - _PROBLEMS_SHOWN:,} more"] * (len(problems) > _PROBLEMS_SHOWN)
        raise DataError("\n  ".join([f"{folder} cannot be trained on:", *problems[:_PROBLEMS_SHOWN], *more]))
    return StoredPairs(pairs, [pair.files["clean"] for pair in pairs])


def find_twins(folder: Path, split: str | None = None) -> tuple[list[Twin], list[str]] | None:
    """The twins to evaluate on, unread, and the files that have none. None if the folder has another layout.

    With no `split`, they are the folder's own, or else those in its test/.
    """
    places = [folder / split] if split else [folder, folder / "test"]
    if not (folders := next(filter(None, map(_twin_folders, places)), None)):
        return None
    pairs, problems = _matched(*folders)
    files = [(pair.files["rainy"], pair.files["clean"]) for pair in pairs]
    if not files:
        raise DataError(f"No photo in {folders[0]} has one twin of the same name in {folders[1]}.")
    return [Twin(rainy.relative_to(folders[0]).as_posix(), rainy, clean) for rainy, clean in files], problems


def _synthesised(folder: Path) -> list[StoredPair]:
    entries = read_manifest(folder).photos
    pairs = [
        StoredPair({part: folder / entry.file(part) for part in (*_PHOTOS, *_LAYERS)}, entry.made.streak_scale)
        for entry in entries
        if entry.split == "train" and entry.made
    ]
    if not pairs:
        splits = name_some(sorted({entry.split for entry in entries}))
        raise DataError(f"{folder} has no split 'train'. It has: {splits}.")
    return pairs


def _twin_folders(folder: Path) -> tuple[Path, Path] | None:
    inside = {path.name.lower(): path for path in folder.glob("*") if path.is_dir()}
    return next(((inside[a], inside[b]) for a, b in _TWIN_FOLDERS if a in inside and b in inside), None)


def _matched(rainy_folder: Path, clean_folder: Path) -> tuple[list[StoredPair], list[str]]:
    rainy, clean = _by_stem(rainy_folder), _by_stem(clean_folder)
    pairs, problems = [], []
    for stem in sorted(rainy.keys() | clean.keys()):
        inputs, targets = rainy.get(stem, []), clean.get(stem, [])
        if not inputs or not targets:
            problems.append(f"{(inputs or targets)[0]}: no twin in {clean_folder if inputs else rainy_folder}")
        elif len(inputs) > 1 or len(targets) > 1:
            problems.append(f"{name_some(inputs + targets)}: more than two files share one stem")
        else:
            pairs.append(StoredPair({"rainy": inputs[0], "clean": targets[0]}))
    return pairs, problems


def _by_stem(folder: Path) -> dict[Path, list[Path]]:
    try:
        photos = find_images([folder])
    except UsageError as error:
        raise DataError(f"{folder} holds no images.") from error
    stems = defaultdict(list)
    for photo in photos:
        stems[Path(composed(photo.relative_to(folder).parent / photo.stem))].append(photo)
    return stems


def _problems(pair: StoredPair) -> list[str]:
    sizes, problems = {}, []
    for path in pair.files.values():
        try:
            sizes[path] = _png_size(path) if "streaks" in pair.files else load_image(path).size
        except ImageError as error:
            problems.append(str(error))
    if len(set(sizes.values())) > 1:
        each = ", ".join(f"{path} is {width}×{height}" for path, (width, height) in sizes.items())
        problems.append(f"sizes differ: {each}")
    return problems


def _png_size(path: Path) -> tuple[int, int]:
    """A PNG's checksums show damage without the cost of decoding it."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            image.verify()
            return image.size
    except Exception as error:  # Pillow meets damaged data with almost every exception type.
        if not isinstance(error, OSError | SyntaxError):  # It may be sound, but over one of Pillow's limits.
            return load_image(path).size
        raise ImageError(f"{path}: {getattr(error, 'strerror', None) or 'damaged or cut off'}") from error
