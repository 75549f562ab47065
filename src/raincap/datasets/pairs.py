"""Rainy and clean pairs: rained on as they are drawn, stored by `raincap synth`, or in two folders of twins."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image, ImageOps

from raincap.datasets.caption_formats import split_name
from raincap.datasets.caption_layouts import is_file
from raincap.datasets.captions import CaptionedImage
from raincap.datasets.rainy_format import (
    MANIFEST,
    METADATA,
    PARTS,
    SPLIT_FOLDERS,
    WHITE,
    Settings,
    read_layer,
    read_manifest,
    read_progress,
)
from raincap.datasets.records import name_some
from raincap.errors import DataError, ImageError, UsageError
from raincap.media.images import load_image, to_float
from raincap.media.paths import composed, find_images
from raincap.weather.depth_sources import DepthSource
from raincap.weather.equation import Pixels
from raincap.weather.image_ops import photo_scale, resize
from raincap.weather.presets import Preset
from raincap.weather.synthesis import render

Example = dict[str, Pixels]  # "rainy" and "clean", and where known "light", "transmission" and "streaks"

_TWIN_FOLDERS = (("input", "target"), ("rainy", "clean"), ("rain", "norain"))
_PHOTOS = ("rainy", "clean")
_FULL_SIDE = 600  # pixels. A photo decoded at least this large gets the rain that it gets at full size.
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
    # In use, rain falls on the whole photo, which then shrinks to the encoder's input and thins its streaks. Given
    # that input's side, examples shrink as much.
    input_size: int | None = None
    depth: DepthSource | None = None

    def __post_init__(self) -> None:
        refuse_rainy(self.photos)

    def example(self, index: int, size: int, rng: np.random.Generator) -> Example:
        path = self.photos[index]
        photo = load_image(path, at_least=max(2 * size, _FULL_SIDE if self.input_size else 0))
        scale = min(1.0, 1 / photo_scale(photo.height, photo.width))  # Past this size, streaks grow with the photo.
        shrinks = [max(1.0, scale * side / self.input_size) if self.input_size else 1.0 for side in photo.size]
        crop = random_crop((round(size * shrinks[0]), round(size * shrinks[1])), rng)
        depth = self.depth(photo, path) if self.depth else None
        if depth is not None:
            depth = np.asarray(crop(Image.fromarray(depth))).clip(0)
        return _resized(pair_of(to_float(crop(photo)), self.weather, rng, depth), size)


def pair_of(clean: Pixels, weather: Preset, rng: np.random.Generator, depth: Pixels | None = None) -> Example:
    made = render(clean, weather(rng), rng, depth)
    layers = {"light": made.light, "transmission": made.transmission, "streaks": made.streaks}
    return {"rainy": made.rainy, "clean": clean, **layers}


def random_crop(size: tuple[int, int], rng: np.random.Generator) -> Callable[[Image.Image], Image.Image]:
    """Takes between half and all of each side, mirrored or not, and resizes that. It suits a photo and its depth."""
    share = min(1.0, rng.uniform(0.55, 1.3))
    corner, mirrored = rng.uniform(0, 1 - share, 2), rng.random() < 0.5

    def crop(image: Image.Image) -> Image.Image:
        (left, top), (right, bottom) = corner * image.size, np.minimum(corner + share, 1) * image.size
        image = image.resize(size, Image.Resampling.BICUBIC, (left, top, right, bottom))
        return ImageOps.mirror(image) if mirrored else image

    return crop


def _resized(example: Example, size: int) -> Example:
    if example["clean"].shape[:2] == (size, size):
        return example
    if "streaks" in example:  # The photo shows T·(J + S), so that is what averages, and Eq. 4 still holds.
        example["streaks"] = (example["clean"] + example["streaks"]) * example["transmission"]
    example = {name: resize(part, size, size).reshape(size, size, -1) for name, part in example.items()}
    if "streaks" in example:
        example["streaks"] = example["streaks"] / example["transmission"].clip(1 / WHITE) - example["clean"]
    return example


@dataclass(frozen=True)
class StoredPair(CaptionedImage):
    """A clean photo, which is its `path`, and the rainy one that is stored with it. It may have no captions."""

    files: Mapping[str, Path] = field(default_factory=dict, hash=False)  # by the keys of an Example
    streak_scale: float = 1.0


@dataclass(frozen=True)
class StoredPairs:
    """Pairs that get a new crop, and perhaps a flip, each time that they are drawn."""

    pairs: Sequence[StoredPair]

    @cached_property
    def photos(self) -> Sequence[Path]:
        return [pair.path for pair in self.pairs]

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
            parts["streaks"] *= np.float32(pair.streak_scale)
        return _resized({name: np.asarray(part, np.float32) for name, part in parts.items()}, size)


def _span(side: int, share: float, rng: np.random.Generator) -> slice:
    length = max(1, round(side * share))
    start = int(rng.integers(side - length + 1))
    return slice(start, start + length)


def open_pairs(folder: Path) -> StoredPairs:
    """Open a folder's training pairs, or raise a `DataError` that lists the files that are unfit."""
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder.")
    if rainy_set := find_rainy_set(folder, "train"):
        return checked_pairs(rainy_set.pairs, folder)
    if twins := _twin_folders(folder) or _twin_folders(folder / "train"):
        pairs, problems = _matched(*twins)
        return checked_pairs(pairs, folder, problems)
    layouts = ", ".join(f"{rainy}/ and {clean}/" for rainy, clean in _TWIN_FOLDERS)
    raise DataError(f"{folder} is not a data set from raincap synth --layers, and has none of: {layouts}.")


def checked_pairs(pairs: Sequence[StoredPair], name: object, problems: Sequence[str] = ()) -> StoredPairs:
    with ThreadPoolExecutor(_CHECKERS) as pool:
        problems = [*problems, *(problem for found in pool.map(_problems, pairs) for problem in found)]
    if problems:
        more = [f"and {len(problems) - _PROBLEMS_SHOWN:,} more"] * (len(problems) > _PROBLEMS_SHOWN)
        raise DataError("\n  ".join([f"{name} cannot be trained on:", *problems[:_PROBLEMS_SHOWN], *more]))
    return StoredPairs(pairs)


def find_twins(folder: Path, split: str | None = None) -> tuple[list[StoredPair], list[str]] | None:
    """The pairs to evaluate on, unread, and the files that have no twin. None if the folder has another layout.

    With no `split`, they are the folder's own, or else those in its test/.
    """
    places = [folder / split] if split else [folder, folder / "test"]
    if not (folders := next(filter(None, map(_twin_folders, places)), None)):
        return None
    pairs, problems = _matched(*folders)
    if not pairs:
        raise DataError(f"No photo in {folders[0]} has one twin of the same name in {folders[1]}.")
    return pairs, problems


class RainySet(NamedTuple):
    settings: Settings
    pairs: list[StoredPair]


def find_rainy_set(path: Path, split: str | None = None) -> RainySet | None:
    """The data set from `raincap synth` that `path` is, or that it is a split of. None if it is neither."""
    folder = path.absolute().parent if path.name in (METADATA, MANIFEST) else path
    part = folder.absolute().name if folder.absolute().name in SPLIT_FOLDERS and not _is_rainy_set(folder) else None
    folder = folder.absolute().parent if part else folder
    if not _is_rainy_set(folder):
        return None
    if (progress := read_progress(folder)) and not progress.finished:
        raise DataError(f"{folder} is unfinished. Run the raincap synth command that began it again.")
    manifest, pairs = read_manifest(folder), []
    for entry in manifest.photos:
        if entry.made and part in (None, entry.folder) and split_name(split) in (None, entry.split):
            files = {name: folder / entry.file(name) for name in PARTS if name != "depth"}
            name = entry.source_id if entry.captions else f"{entry.name}.png"  # Loose photos may be namesakes.
            about = name, files["clean"], tuple(entry.captions), entry.split, entry.extra
            pairs.append(StoredPair(*about, files, entry.made.streak_scale))
    if not pairs:
        splits = name_some(sorted({entry.split for entry in manifest.photos}))
        raise DataError(f"{path} has no split '{split or part}'. It has: {splits}.")
    return RainySet(manifest, pairs)


def refuse_rainy(photos: Iterable[Path]) -> None:
    """Raise if `raincap synth` made one of these. They would be taken for clear, and rained on twice."""

    @cache
    def made_in(folder: Path) -> Container[str]:
        progress = read_progress(folder)
        return progress.entries if progress and progress.settings.weather != "clear" else ()

    for photo in photos:
        folder = photo.absolute().parent
        if photo.name in made_in(folder) or (folder.name == "rainy" and _is_rainy_set(folder.parent.parent)):
            raise DataError(
                f"{photo} has rain from `raincap synth` on it already. Give the clean photos, or the whole of a "
                "data set from `synth --layers`. To score rainy photos as they are, use `evaluate --weather none`."
            )


def _is_rainy_set(folder: Path) -> bool:
    if is_file(folder / MANIFEST) and any((folder / split / "transmission").is_dir() for split in SPLIT_FOLDERS):
        return True
    return bool((progress := read_progress(folder)) and progress.settings.layers)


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
            name = inputs[0].relative_to(rainy_folder).as_posix()
            pairs.append(StoredPair(name, targets[0], (), files={"rainy": inputs[0], "clean": targets[0]}))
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
