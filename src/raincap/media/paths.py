"""Which photos the user's paths stand for, which names are the same name, and what their outputs are called."""

import itertools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from raincap.errors import UsageError
from raincap.media.file_types import RAW_SUFFIXES, SUFFIXES, SUFFIXES_OF, identify, read_header

LAYER_TAGS = (".A", ".T", ".S")
UNFIT_FOR_DATASETS = re.compile(r"[\\\ud800-\udfff]|::")  # With one such name, `datasets` fails on the whole set.

_MAX_STEM_BYTES = 240  # File names end at 255 bytes; this leaves room for a number, a tag and ".png".
_HOUSEKEEPING = re.compile(
    r"\..*|__MACOSX|Network Trash Folder|lost\+found"
    r"|@eaDir|@tmp|@sharebin|@sharesnap|#recycle|#snapshot"  # Synology
    r"|@Recycle(\.bin)?|@Recently-Snapshot|@__thumb|@Transcode"  # QNAP
    r"|~snapshot|~snapsht"  # NetApp
    r"|\$RECYCLE\.BIN|(?-i:RECYCLE[RD])|System Volume Information"  # Windows
    r"|.*\.lrdata",  # Lightroom's previews
    re.IGNORECASE | re.DOTALL,
)


def find_images(paths: Iterable[Path], *, skip: Path | None = None) -> list[Path]:
    """List the photos in `paths`, in the order given, with each folder searched to any depth and sorted.

    A path that is not a folder is always kept, so that reading it can say what is wrong with it.
    `skip` is a subfolder to stay out of, such as the one that outputs go to.
    """
    named = [on_disk(Path(path)) for path in paths]
    skipped = set() if skip is None else {os.path.realpath(skip)}
    found: dict[str, Path] = {}
    for path in named:
        for image in sorted(_walk(path, skipped)) if os.path.isdir(path) else [path]:  # noqa: PTH112
            found.setdefault(place_of(image), image)
    if not found:
        raise UsageError(f"no images found in {', '.join(map(str, named)) or 'an empty list of paths'}")
    return list(found.values())


def place_of(photo: Path) -> str:
    """The same for every spelling of a path. A link to a photo counts as a photo of its own."""
    return str(Path(os.path.realpath(photo.parent), photo.name))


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


def _walk(top: Path, skipped: set[str]) -> Iterator[Path]:
    visited = {os.path.realpath(top)} | skipped
    folders = [top]
    links: list[Path] = []
    while folders or links:
        # Links wait, so that a folder reached both ways is listed under its own name.
        folder = folders.pop() if folders else links.pop(0)
        real = os.path.realpath(folder)
        if folder is not top and real in visited:
            continue
        visited.add(real)
        try:
            children = sorted(child for child in folder.iterdir() if not is_hidden(child.name))
        except OSError:
            yield folder  # It may hold photos, so it gets an error row.
            continue
        for child in children:
            if os.path.isdir(child):  # noqa: PTH112  Unlike Path.is_dir, this never raises.
                (links if child.is_symlink() else folders).append(child)
            elif _is_image(child):
                yield child


def _is_image(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in SUFFIXES:  # A pipe or a device is passed over, but a dead link is a lost photo.
        return os.path.isfile(path) or not os.path.exists(path)  # noqa: PTH110, PTH113
    return suffix not in RAW_SUFFIXES and identify(read_header(path)) is not None


def own_suffix(photo: Path) -> str:
    """The suffix for a copy in the photo's true format: its own if that fits. PNG's if the format is unknown."""
    suffixes = SUFFIXES_OF[identify(read_header(photo)) or "PNG"]
    return photo.suffix if photo.suffix.lower() in suffixes else suffixes[0]


def output_names(paths: Iterable[Path], *, tags: Sequence[str] = LAYER_TAGS) -> dict[Path, str]:
    """Give each photo its own output stem: its plain stem, unless another photo has a claim to that.

    Stems stay distinct with any of `tags` appended, and on file systems that ignore letter case.
    The order of `paths` makes no difference.
    """
    photos = list(dict.fromkeys(paths))
    groups: defaultdict[str, list[Path]] = defaultdict(list)
    for path in sorted(photos):
        groups[_fold(path.stem)].append(path)
    alone = {group[0]: group[0].stem for _, group in sorted(groups.items()) if len(group) == 1}
    shared = {path: stem for group in groups.values() if len(group) > 1 for path, stem in _qualify(group)}

    taken: set[str] = set()
    names: dict[Path, str] = {}

    def claim(path: Path, stem: str) -> bool:
        outputs = {_fold(stem + tag) for tag in ("", *tags)}
        if not taken.isdisjoint(outputs):
            return False
        taken.update(outputs)
        names[path] = stem
        return True

    # Numbers are handed out last, so that "a-2" never displaces a photo that is really called that.
    wanted = {path: _shorten(stem) for path, stem in (alone | shared).items()}
    refused = [path for path, stem in wanted.items() if not claim(path, stem)]
    for path in refused:
        for number in itertools.count(2):
            if claim(path, f"{wanted[path]}-{number}"):
                break
    return {path: names[path] for path in photos}


def sidecar_names(photos: Iterable[Path], suffix: str, *, full: bool = False) -> dict[Path, Path]:
    """`a.txt` for `a.jpg`; but `a.jpg.txt` if that exists, or if another image could take `a.txt` for its own.

    Every image in the folder counts, not only `photos`, so that separate runs agree on the names.
    With `full`, it is always `a.jpg.txt`.
    """
    folders: defaultdict[Path, list[Path]] = defaultdict(list)
    for photo in photos:
        folders[photo.parent].append(photo)
    names = {}
    for folder, named in folders.items():
        try:
            present = set(folder.iterdir())
        except OSError:
            present = set()
        images = {path for path in present if path.suffix.lower() in SUFFIXES | RAW_SUFFIXES}.union(named)
        claims = Counter(name for image in images for name in {_fold(image.stem), _fold(image.name)})
        # Two photos whose names only look the same must not share a sidecar.
        looks = Counter(map(composed, images))
        alike = {composed(path): path for path in sorted(present) if looks[composed(path.with_suffix(""))] < 2}
        for photo in named:
            long, short = (_as_spelt(folder / (stem + suffix), present, alike) for stem in (photo.name, photo.stem))
            shared = claims[_fold(photo.stem)] > 1 or photo.suffix.lower() == suffix
            names[photo] = long if full or shared or long in present else short
    return names


def _as_spelt(sidecar: Path, present: set[Path], alike: dict[str, Path]) -> Path:
    """`A.XMP` is the sidecar too. A second one would hide it, or replace it on a disk that ignores letter case."""
    for spelling in (sidecar, sidecar.with_suffix(sidecar.suffix.upper())):
        if found := spelling if spelling in present else alike.get(composed(spelling)):
            return found
    return sidecar


def _qualify(group: list[Path]) -> Iterator[tuple[Path, str]]:
    """Tell photos of one stem apart by the folders that differ and, within a folder, by suffix."""
    folders = [Path(os.path.realpath(path.parent)).parts[1:] for path in group]
    common = sum(1 for _ in itertools.takewhile(lambda level: len(set(level)) == 1, zip(*folders, strict=False)))
    per_folder = Counter(folders)
    for path, folder in zip(group, folders, strict=True):
        suffix = [path.suffix[1:]] if path.suffix and per_folder[folder] > 1 else []
        yield path, "_".join([*folder[common:], path.stem, *suffix]).lstrip(".")


def _fold(name: str) -> str:
    return composed(name).casefold()


def _shorten(stem: str) -> str:
    while len(os.fsencode(stem)) > _MAX_STEM_BYTES:
        stem = stem[:-1]
    return stem
