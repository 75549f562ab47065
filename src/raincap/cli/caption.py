"""`raincap caption`."""

import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, TextIO

import typer

import raincap
from raincap.cli import common
from raincap.errors import ImageError
from raincap.media.files import find_images
from raincap.media.results import CaptionLike, Format, open_writer, report
from raincap.storage import atomic_path

_FORMAT_BY_SUFFIX = {".jsonl": Format.JSONL, ".csv": Format.CSV, ".json": Format.COCO}
_INTERRUPTED = 130


class Method(StrEnum):
    MATCHED = "matched"
    DERAINED = "derained"
    SOURCE = "source"
    PLAIN = "plain"


def caption(
    paths: common.Paths,
    model: common.Model = "default",
    method: Annotated[Method, typer.Option(help="How to deal with the rain; plain ignores it.")] = Method.MATCHED,
    format: Annotated[
        Format | None, typer.Option(help="By default text, or what the suffix of --output implies.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write here instead of to standard output.")
    ] = None,
    overwrite: common.Overwrite = False,
    batch_size: Annotated[int, typer.Option(min=1, metavar="N", help="Photos captioned together.")] = 16,
    device: common.Device = "auto",
) -> None:
    """Caption photos taken in heavy rain."""
    photos = find_images(paths)
    if output == Path("-"):
        output = None
    if output is not None and not _is_stream(output):
        common.check_outputs([output], photos, overwrite=overwrite)
    format = format or _FORMAT_BY_SUFFIX.get(output.suffix.lower() if output else "", Format.TEXT)

    results: Iterable[CaptionLike | ImageError] = common.errors_if_none_readable(photos)
    if not results:
        results = raincap.load(model, device=device).stream(photos, method=method.value, batch_size=batch_size)

    interrupted = False
    with _open_output(output) as stream:
        writer = open_writer(format, stream, photos)
        try:
            # Rows that arrive on a terminal show the progress themselves.
            with common.progress("Captioning", len(photos), show=not stream.isatty()) as advance:
                for photo, result in zip(photos, results, strict=True):
                    writer.write(photo, result)
                    advance()
        except KeyboardInterrupt:
            if not writer.captions:  # Nothing to keep, so an older file stays as it is.
                raise
            interrupted = True
        writer.finish()
    if interrupted:
        report(f"interrupted; kept the results for {writer.captions + writer.errors} of {len(photos)} photos")
        raise typer.Exit(_INTERRUPTED)
    common.exit_if_failed(writer.errors, len(photos))


def _is_stream(output: Path) -> bool:
    """A device or a pipe, such as /dev/null, is written to and never replaced."""
    return output.is_char_device() or output.is_fifo()


@contextmanager
def _open_output(output: Path | None) -> Iterator[TextIO]:
    if output is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        yield sys.stdout
    elif _is_stream(output):
        with output.open("w", encoding="utf-8") as stream:
            yield stream
    else:
        with atomic_path(output.resolve()) as partial, partial.open("w", encoding="utf-8") as stream:
            yield stream
