"""What `train`, `reproduce` and `adapt` do around a run: check the photos, lock the model, and show progress."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress

from raincap.cli import common
from raincap.datasets.captions import CaptionedImage, Splits, read_captions, require_images, split_set
from raincap.datasets.pairs import Pairs, checked_pairs, find_rainy_set, open_pairs
from raincap.errors import DataError, one_line, report
from raincap.media.images import read_error
from raincap.media.paths import find_images
from raincap.research.training.checkpoint import RunState
from raincap.research.training.driver import RunOptions
from raincap.research.training.job import written_by
from raincap.research.training.recipe import Recipe
from raincap.research.training.trainers import rained_on
from raincap.system.storage import locked_folder

_LOG_SECONDS = 30


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: object) -> None:
    """Report once, however many processes are training."""
    if is_first_process():
        report(str(message))


def paused(restart: bool) -> str:
    advice = " Leave out --restart, which would discard this run." if restart else ""
    return f"paused, as the time is up. Run the same command again to go on.{advice}"


def locked_model(folder: Path, stage: str = "all") -> AbstractContextManager[None]:
    """Refuse a second run that would write the same weights. The first of several processes holds it for them all."""
    return locked_folder(folder, written_by(stage)) if is_first_process() else nullcontext()


def readable(photos: Sequence[Path], *, at_least: int | None = None) -> list[Path]:
    """Name the photos that cannot be read now, rather than hours into the run, and return the rest."""
    usable = []
    with common.progress("Checking photos", len(photos), show=is_first_process()) as advance:
        for photo in photos:
            if error := read_error(photo, at_least=at_least):
                say(error)
            else:
                usable.append(photo)
            advance()
    return usable


def readable_splits(sets: list[Path], images: Path | None, recipe: Recipe, *, with_test: bool) -> tuple[Splits, int]:
    """The splits of captioned sets, joined and without their unreadable photos, and the number of those."""
    parts: list[list[CaptionedImage]] = [[], [], []]
    for captions in sets:
        splits = split_set(_read_set(captions, images), recipe.evaluate.test_photos)
        for part, more in zip(parts, (splits.train, splits.validation, splits.test if with_test else []), strict=True):
            part += more
    items = [item for part in parts for item in part]
    require_images(items)
    usable = set(readable([item.path for item in items]))
    kept = [[item for item in part if item.path in usable] for part in parts]
    return Splits(*kept), len(items) - sum(map(len, kept))


def _read_set(captions: Path, images: Path | None) -> Sequence[CaptionedImage]:
    """A set from `raincap synth` gives its clean photos, each with its stored rain."""
    if not (stored := find_rainy_set(captions)):
        return read_captions(captions, images=images)
    if not all(pair.captions for pair in stored.pairs):
        raise DataError(f"{captions} has photos with no captions. Make it with `synth --captions`, or use --pairs.")
    return checked_pairs(stored.pairs, captions).pairs


def readable_pairs(images: Path | None, stored: Path | None, recipe: Recipe) -> tuple[Pairs, int]:
    """Stored pairs, or else the readable photos in the recipe's weather; and the number that are unreadable."""
    if stored:
        return open_pairs(stored), 0
    photos = find_images([images] if images else [])
    usable = readable(photos)
    return rained_on(usable, recipe), len(photos) - len(usable)


@contextmanager
def run_options(
    minutes: float | None, workers: int, checkpoint_seconds: float | None = None, restart: bool = False
) -> Iterator[RunOptions]:
    with closing(_Display()) as display:
        yield RunOptions(minutes, workers, checkpoint_seconds, restart, display.on_step, display.on_cache)


class _Display:
    """A bar on a terminal, and a line now and then in a log. Every validation gets a line in both."""

    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self.bar = Progress(BarColumn(), "{task.description}", console=self.console, transient=True)
        self.task = self.bar.add_task("", total=None)
        self.logged = float("-inf")

    def on_step(self, name: str, state: RunState, total: int) -> None:
        line = f"{name}: step {state.step}/{total}"
        if state.pending:
            recent = [losses["loss"] for losses in state.pending[-50:]]
            left = timedelta(seconds=round(state.seconds / state.step * (total - state.step)))
            self._show(f"{line}, loss {sum(recent) / len(recent):.4f}, {left} left", state.step, total)
        else:
            values = ", ".join(f"{key} {value:.4f}" for key, value in state.history[-1].validation.items())
            self.console.print(f"{line}, validation: {values}")
            for caption in state.history[-1].captions:
                self.console.print(f"  {one_line(caption)}")

    def on_cache(self, done: int, total: int) -> None:
        self._show(f"caching features: {done}/{total} photos", done, total)

    def close(self) -> None:
        if self.bar.live.is_started:
            self.bar.stop()

    def _show(self, line: str, done: int, total: int) -> None:
        if self.console.is_terminal:
            self.bar.start()
            self.bar.update(self.task, description=line, completed=done, total=total)
        elif time.monotonic() - self.logged >= _LOG_SECONDS:
            self.console.print(line)
            self.logged = time.monotonic()
