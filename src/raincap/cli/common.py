"""What the commands share: options, checks on outputs, progress and the exit status."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from raincap.errors import ImageError, UsageError, report
from raincap.model.choices import EngineName, Speed
from raincap.system.storage import is_read_only

INTERRUPTED = 130  # the exit status after Ctrl-C


Method = Literal["matched", "derained", "source", "plain"]
MethodOption = Annotated[Method, typer.Option(help="How to deal with the rain; plain ignores it.")]
SpeedOption = Annotated[Speed, typer.Option(help="fast and fastest give up some accuracy for speed.")]
EngineOption = Annotated[EngineName, typer.Option(help="What runs the model. auto is onnx on a CPU, and else torch.")]
Paths = Annotated[
    list[Path],
    # readable=False: an unreadable photo gets its error row instead of stopping the command.
    typer.Argument(metavar="PATH", help="Photos, or folders to search for photos.", readable=False),
]
Model = Annotated[str, typer.Option(metavar="NAME|DIR", help="default, large, or a model's folder.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")]
Prompt = Annotated[str | None, typer.Option(metavar="TEXT", help="Ask this about each photo, instead of a caption.")]
Detail = Annotated[bool, typer.Option("--detail", help="Write several sentences instead of one.")]
Images = Annotated[Path | None, typer.Option(metavar="DIR", help="The photos, if they are not beside the captions.")]
Output = Annotated[Path | None, typer.Option(metavar="FILE", help="Write here instead of to standard output.")]
Ray = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Share the work out with Ray: local, auto or HOST:PORT.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing outputs, but never an input.")]


def check_outputs(outputs: Iterable[Path], photos: Iterable[Path], *, overwrite: bool) -> None:
    """Refuse, before any work is done, outputs that cannot or must not be written."""
    outputs = list(outputs)
    if any(re.match(r"\w\w+:/", output.as_posix()) for output in outputs):
        raise UsageError("an output must be a file or a folder, not a URL")
    for folder in {output.parent for output in outputs}:
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise UsageError(f"cannot write into {nearest}: it is not a folder")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise UsageError(f"cannot write into {nearest}: permission denied")
    existing = [output for output in outputs if output.exists()]
    inputs = {_identity(photo) for photo in photos} if existing else set()
    for output in existing:
        if output.is_dir():
            raise UsageError(f"cannot write {output}: it is a folder")
        if _identity(output) in inputs:
            raise UsageError(f"{output} is one of the inputs; choose another --output")
        if is_read_only(output):
            raise UsageError(f"cannot write {output}: it is read-only")
    if existing and not overwrite:
        more = f" (and {len(existing) - 1} more)" if len(existing) > 1 else ""
        raise UsageError(f"{existing[0]} already exists{more}; pass --overwrite or choose another --output")


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every name of one file, through links and in any letter case."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def parse_zones(texts: Iterable[str] | None) -> list[list[float]]:
    """The values of --zone or --ignore, as numbers. The change detector checks what they mean."""
    zones = []
    for text in texts or ():
        try:
            zones.append([float(share) for share in text.split(",")])
        except ValueError:
            raise UsageError(f"a zone is left,top,right,bottom, from 0 to 1, such as 0,0.5,1,1; not {text}") from None
    return zones


def errors_if_none_readable(photos: Iterable[Path]) -> list[ImageError]:
    """Return every photo's error if all have one, so that a mistyped path never waits for a model."""
    from raincap.media.images import read_error

    errors = []
    for error in map(read_error, photos):
        if not error:
            return []
        errors.append(error)
    return errors


def exit_if_none_readable(photos: Sequence[Path]) -> None:
    """So that a mistyped path replaces no earlier output."""
    errors = errors_if_none_readable(photos)
    for error in errors:
        report(error)
    exit_if_failed(len(errors), len(photos))


@contextmanager
def progress(description: str, total: int, *, show: bool = True) -> Iterator[Callable[[], None]]:
    """Show a bar on standard error, if that is a terminal. Yields the function that advances it."""
    console = Console(stderr=True)
    with Progress(
        "{task.description}",
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=600,  # Seconds. Results come a batch at a time, far apart on a CPU.
        disable=not (show and console.is_terminal),
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda: bar.advance(task)


def exit_if_failed(failed: int, total: int, inputs: str = "photos") -> None:
    if failed:
        if total > 1:
            report(f"{failed} of {total} {inputs} failed")
        raise typer.Exit(1)
