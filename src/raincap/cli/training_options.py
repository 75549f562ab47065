"""What `train` and `reproduce` share: options, checks on the photos, and progress."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress

from raincap.cli import common
from raincap.errors import ImageError, report
from raincap.storage import locked_folder

if TYPE_CHECKING:
    from raincap.datasets.captions import Splits
    from raincap.research.training.checkpoint import RunState
    from raincap.research.training.loop import RunOptions
    from raincap.research.training.recipe import Recipe

_RECIPES = ", ".join(sorted(file.stem for file in Path(__file__).parents[1].glob("recipes/*.toml")))

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help=f"A TOML file, or one of: {_RECIPES}.")]
Changes = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a recipe key, such as seed=1.")
]
Steps = Annotated[int | None, typer.Option(min=1, help="At most this many steps a stage, for a trial run.")]
Minutes = Annotated[float | None, typer.Option(min=0, help="Pause training after this long.")]
Workers = Annotated[int, typer.Option(min=0, help="Extra threads that read photos and make the rain.")]

PAUSED = "paused, as the time is up. Run the same command again to go on."
_LOG_SECONDS = 30


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: object) -> None:
    """Report once, however many processes are training."""
    if is_first_process():
        report(str(message))


def locked_model(folder: Path, stage: str = "all") -> AbstractContextManager[None]:
    """Refuse a second run that would write the same weights. The first of several processes holds it for them all."""
    from raincap.model.folder import StageName

    written = {"all": get_args(StageName), "joint": ("match", "style")}.get(stage, (stage,))
    return locked_folder(folder, written) if is_first_process() else nullcontext()


def readable(photos: Sequence[Path], *, at_least: int | None = None) -> list[Path]:
    """Name the photos that cannot be read now, rather than hours into the run, and return the rest."""
    from raincap.media.images import load_image

    usable = []
    with common.progress("Checking photos", len(photos), show=is_first_process()) as advance:
        for photo in photos:
            try:
                load_image(photo, at_least=at_least)
                usable.append(photo)
            except ImageError as error:
                say(error)
            advance()
    return usable


def readable_splits(source: Path, images: Path | None, recipe: "Recipe", *, with_test: bool) -> tuple["Splits", int]:
    """The splits of a captioned set without its unreadable photos, and the number of those."""
    from raincap.datasets.captions import Splits, read_captions, require_images, split_set

    splits = split_set(read_captions(source, images=images), recipe.evaluate.test_photos)
    parts = [splits.train, splits.validation, splits.test if with_test else []]
    items = [item for part in parts for item in part]
    require_images(items)
    usable = set(readable([item.path for item in items]))
    kept = [[item for item in part if item.path in usable] for part in parts]
    return Splits(*kept), len(items) - sum(map(len, kept))


@contextmanager
def run_options(
    minutes: float | None, workers: int, checkpoint_seconds: float = 60, restart: bool = False
) -> Iterator["RunOptions"]:
    from raincap.research.training.loop import RunOptions

    display = _Display()
    try:
        yield RunOptions(minutes, workers, checkpoint_seconds, restart, display.on_step, display.on_cache)
    finally:
        display.close()


class _Display:
    """A bar on a terminal, and a line now and then in a log. Every validation gets a line in both."""

    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self.bar = Progress(BarColumn(), "{task.description}", console=self.console, transient=True)
        self.task = self.bar.add_task("", total=None)
        self.logged = float("-inf")

    def on_step(self, name: str, state: "RunState", total: int) -> None:
        line = f"{name}: step {state.step}/{total}"
        if state.pending:
            recent = [losses["loss"] for losses in state.pending[-50:]]
            left = timedelta(seconds=round(state.seconds / state.step * (total - state.step)))
            self._show(f"{line}, loss {sum(recent) / len(recent):.4f}, {left} left", state.step, total)
        else:
            values = ", ".join(f"{key} {value:.4f}" for key, value in state.history[-1].validation.items())
            self.console.print(f"{line}, validation: {values}")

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
