"""Turning photos into rainy copies or a heavy-rain data set, in parallel and resumably."""

import hashlib
import logging
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, nullcontext, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import cv2
from PIL import Image

from raincap.datasets import rainy_format as stored
from raincap.datasets.caption_layouts import is_file
from raincap.datasets.captions import CaptionedImage
from raincap.datasets.rainy_format import PARTS, Entry, Made, Progress, Settings, to_levels, write_levels
from raincap.datasets.records import name_some, repeated
from raincap.errors import DataError, ImageError, UsageError, enough_memory
from raincap.media.images import count_pixels, load_image, save_png
from raincap.media.paths import UNFIT_FOR_DATASETS, composed, output_names
from raincap.system.storage import Journal
from raincap.weather.api import Shower
from raincap.weather.depth_sources import DepthSource
from raincap.weather.equation import Pixels
from raincap.weather.synthesis import Weather

Orders = dict[str, tuple[Path, dict[str, Path]]]  # By key: a photo, and the files to make from it.
Outcomes = Generator[tuple[str, Made | ImageError], None, None]
Maker = Callable[[Orders], Outcomes]

_INDEX = (stored.MANIFEST, *(f"{split}/{stored.METADATA}" for split in stored.SPLIT_FOLDERS))
_LARGE = 8_000_000  # Pixels. Larger photos take turns, so that memory does not grow with the workers.
_turn = threading.Lock()
_log = logging.getLogger(__name__)


class SynthJob:
    """Plans on creation and writes only in `run`. Between the two, check `touched` and `foreign`."""

    def __init__(
        self, items: Sequence[CaptionedImage], folder: Path, settings: Settings, *, overwrite: bool = False
    ) -> None:
        self.folder, self.settings = folder, settings
        before = stored.read_progress(folder)
        if before and before.settings != settings and not overwrite:
            raise UsageError(
                f"{folder} was made with {_differences(before.settings, settings)}; "
                "pass --overwrite or choose another --output"
            )
        planned = {_files(entry, settings)["rainy"]: entry for entry in _entries(items, settings)}
        earlier = before.entries if before and before.settings == settings else {}
        planned = _as_named_before(planned, earlier)
        self.originals = {key: item.path for key, item in zip(planned, items, strict=True)}
        afresh = overwrite and before is not None and before.finished  # Else even --overwrite resumes.
        self.foreign: list[Path] = []  # Outputs that no earlier run made from the same photo.
        for key, entry in planned.items():
            if key not in earlier or earlier[key].source_sha256 != entry.source_sha256:
                self.foreign += self._paths(entry).values()
            elif not afresh and all(map(is_file, self._paths(entry).values())):
                entry.made = earlier[key].made
        self._index = [folder / name for name in _INDEX] if settings.layers else []
        self.foreign += [] if earlier else self._index

        # Earlier photos stay, unless they now have another name or split: a set must not hold one twice.
        again = {(composed(entry.source_id), entry.source_sha256) for entry in planned.values()}
        kept = {
            key: entry
            for key, entry in earlier.items()
            if key in planned or (composed(entry.source_id), entry.source_sha256) not in again
        }
        # Sorted, so that the index does not depend on how many runs it took.
        self.progress = Progress(settings=settings, entries=dict(sorted((kept | planned).items())))
        self.pending = [key for key, entry in planned.items() if entry.made is None]

        self._stale: list[Path] = []
        if before and before.settings.layers:
            dropped = [entry for key, entry in before.entries.items() if key not in kept]
            names = [*_INDEX, *(entry.file(part) for entry in dropped for part in PARTS)]
            self._stale = [folder / name for name in names]
        outputs = [path for entry in planned.values() for path in self._paths(entry).values()]
        self.touched = [*outputs, *self._index, *self._stale]  # All that may be written or deleted.

    def run(self, depth: DepthSource, workers: int = 1) -> Iterator[ImageError | None]:
        """Yield once for each pending photo: its error, or None when it is written."""
        return self.run_with(partial(self._in_threads, depth, workers))

    def run_with(self, make: Maker) -> Iterator[ImageError | None]:
        """Like `run`, but `make` writes the photos. The journal and the index are always written here."""
        self._clear()
        journal, entries = Journal(self.folder / stored.JOURNAL), self.progress.entries
        journal.rewrite(self.progress.model_dump())
        orders = {key: (self.originals[key], self._paths(entries[key])) for key in self.pending}
        with closing(make(orders)) as outcomes:
            for key, outcome in outcomes:
                if isinstance(outcome, ImageError):
                    del entries[key]
                    yield outcome
                else:
                    entries[key].made = outcome
                    journal.append([key, outcome.model_dump()])
                    yield None
        made = [entry for entry in entries.values() if entry.made]
        if self.settings.layers and made:
            stored.write_index(self.folder, self.settings, made)
        self.progress.finished = True
        journal.rewrite(self.progress.model_dump())

    def _in_threads(self, depth: DepthSource, workers: int, orders: Orders) -> Outcomes:
        # Threads, because NumPy, OpenCV and Pillow release the GIL, and one depth model serves them all.
        pool = ThreadPoolExecutor(workers)
        try:
            tasks = {pool.submit(make_photo, *order, self.settings, depth): key for key, order in orders.items()}
            yield from ((tasks[task], task.result()) for task in as_completed(tasks))
        finally:
            pool.shutdown(cancel_futures=True)

    def _paths(self, entry: Entry) -> dict[str, Path]:
        return {part: self.folder / name for part, name in _files(entry, self.settings).items()}

    def _clear(self) -> None:
        """Delete a replaced set, the index that is about to be wrong, and what a kill left half written."""
        for path in (*self._index, *self._stale):
            path.unlink(missing_ok=True)
        for parent in {path.parent for path in self.touched}:
            for leftover in parent.glob(f".{'[0-9a-f]' * 12}.partial"):
                leftover.unlink(missing_ok=True)


def make_photo(path: Path, files: Mapping[str, Path], settings: Settings, depth_of: DepthSource) -> Made | ImageError:
    """Write `files`, which holds a path for "rainy" and, in a data set, for every other part."""
    pixels = count_pixels(path)
    with _turn if pixels is None or pixels > _LARGE else nullcontext():
        try:
            photo = load_image(path)
            with enough_memory(path, "rain on it"):
                return _write(photo, depth_of(photo, path), files, settings)
        except cv2.error as error:
            return ImageError(f"{path}: cannot rain on {photo.width}×{photo.height} pixels ({error})")
        except ImageError as error:
            return error


def _write(photo: Image.Image, depth: Pixels | None, files: Mapping[str, Path], settings: Settings) -> Made:
    shower = Shower(photo, settings.weather, settings.seed, depth)
    parameters = _parameters(shower.sky.weather)
    scale = 1.0
    if shower.sky.near is not None:  # Only streaks in front of the veil take S past white.
        scale = max(scale, *(float(shower.parts(rows).streaks.max()) for rows in shower.bands))
    if settings.layers:
        save_png(photo, files["clean"])
        write_levels(files["light"], shower.gather(lambda rows: to_levels(shower.sky.light(rows))))
        write_levels(files["transmission"], shower.gather(lambda rows: to_levels(shower.sky.transmission(rows))))
        write_levels(files["streaks"], shower.gather(lambda rows: to_levels(shower.parts(rows).streaks, scale)))
        write_levels(files["depth"], shower.gather(lambda rows: to_levels(shower.sky.depth[rows])))
    save_png(shower.photograph(), files["rainy"])
    return Made(width=photo.width, height=photo.height, streak_scale=scale, parameters=parameters)


def _parameters(weather: Weather) -> dict[str, Any]:
    layers = {
        name: [{"kind": type(layer).__name__, **asdict(layer)} for layer in getattr(weather, name)]
        for name in ("streaks", "near_streaks")
    }
    return asdict(weather) | layers


def _files(entry: Entry, settings: Settings) -> dict[str, str]:
    return {part: entry.file(part) for part in PARTS} if settings.layers else {"rainy": f"{entry.name}.png"}


def _as_named_before(planned: dict[str, Entry], earlier: dict[str, Entry]) -> dict[str, Entry]:
    """Photos that another system has respelt keep the outputs that they have."""
    keys = {composed(key): key for key in earlier}
    renamed = {}
    for key, entry in planned.items():
        if key not in earlier and composed(key) in keys:
            key = keys[composed(key)]
            entry.name = earlier[key].name
        renamed[key] = entry
    return renamed


def _entries(items: Sequence[CaptionedImage], settings: Settings) -> list[Entry]:
    paths = [Path(UNFIT_FOR_DATASETS.sub("_", item.path.as_posix())) for item in items]
    if twice := repeated(map(str, paths)):
        raise DataError(f"These photos are listed more than once: {name_some(twice)}.")
    names = output_names(paths, tags=())
    default = "unsplit" if any(item.split for item in items) else "train"
    entries = [
        Entry(
            name=names[path],
            source_id=UNFIT_FOR_DATASETS.sub("_", item.id),
            source_sha256=_digest(item.path),
            split=item.split or default,
            captions=list(item.captions),
            extra=dict(item.extra),
        )
        for item, path in zip(items, paths, strict=True)
    ]
    for split, folder in sorted({(entry.split, entry.folder) for entry in entries}):
        if split != folder:
            _log.warning("photos of the split '%s' go into %s/; their 'split' field tells them apart", split, folder)
    for item, entry in zip(items, entries, strict=True):
        if entry.name != item.path.stem and not settings.layers:
            _log.warning("%s is written as %s.png to keep the outputs apart", item.path, entry.name)
    return entries


def _digest(path: Path) -> str:
    """Empty for a file that cannot be read, which gets its error when its turn comes."""
    if is_file(path):
        with suppress(OSError), path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def _differences(old: Settings, new: Settings) -> str:
    pairs = ((name, value, getattr(new, name)) for name, value in old)
    return ", ".join(f"{name.replace('_', '-')} {was} (now {now})" for name, was, now in pairs if was != now)
