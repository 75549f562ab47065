"""`raincap caption`, for videos."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import typer

from raincap.cli import common
from raincap.errors import UsageError
from raincap.media.files import output_names
from raincap.media.results import report
from raincap.storage import atomic_path

if TYPE_CHECKING:
    from raincap.captioner import Captioner

_SUFFIXES = {"text": ".txt", "jsonl": ".jsonl", "vtt": ".vtt", "srt": ".srt"}


class _NothingToKeep(Exception):
    """No caption was made, so the output is not written and an older one stays as it is."""


def caption_videos(
    videos: list[Path],
    *,
    load: Callable[[], "Captioner"],
    format: str | None,
    output: Path | None,
    overwrite: bool,
    method: str,
    prompt: str | None,
    detail: bool,
    every: float,
    combine: bool,
) -> None:
    """Write timed captions to `output`: a file, a folder for a file each, or None for standard output."""
    from raincap.video import VideoError, caption_video
    from raincap.video.files import VideoFile
    from raincap.video.sampling import check_interval
    from raincap.video.subtitles import TimedWriter

    check_interval(every)
    format = _choose_format(format, output)
    plan = _plan_outputs(videos, format, None if output == Path("-") else output)
    common.check_outputs([path for path in plan if path and not common.is_stream(path)], videos, overwrite=overwrite)
    load = cache(load)

    def write(video: Path, writer: TimedWriter) -> None:
        with VideoFile(video) as opened:  # A bad file never waits for a model.
            seconds = opened.duration
        with _progress(seconds, show=not writer.stream.isatty()) as reach:
            for timed in caption_video(
                load(),
                video,
                every=every,
                combine=combine,
                method=method,
                prompt=prompt,
                detail=detail,
                on_progress=reach,
            ):
                writer.write(video, timed)

    failed, interrupted = 0, False
    for path, group in plan.items():
        with suppress(_NothingToKeep), _open_output(path) as stream:
            writer = TimedWriter(stream, format, named=len(group) > 1)
            try:
                for video in group:
                    try:
                        write(video, writer)
                    except VideoError as error:
                        writer.fail(video, error)
                        failed += 1
            except KeyboardInterrupt:
                interrupted = True
            if not writer.captions and (interrupted or format != "jsonl" or (path and path.exists())):
                raise _NothingToKeep
        if interrupted:
            report("interrupted; kept the captions so far")
            raise typer.Exit(common.INTERRUPTED)
    if failed:
        if len(videos) > 1:
            report(f"{failed} of {len(videos)} videos failed")
        raise typer.Exit(1)


def _choose_format(format: str | None, output: Path | None) -> str:
    if format is None:
        suffix = output.suffix.lower() if output else ""
        return next((name for name in _SUFFIXES if _SUFFIXES[name] == suffix), "jsonl")
    if format not in _SUFFIXES:
        raise UsageError(f"a video's captions cannot be written as {format}; choose from: {', '.join(_SUFFIXES)}")
    return format


def _plan_outputs(videos: list[Path], format: str, output: Path | None) -> dict[Path | None, list[Path]]:
    """Each output, and the videos that go into it."""
    subtitles = format in ("vtt", "srt")
    # However many videos there are, or `*.mp4` would make a folder one day and a file the next.
    if output and (output.is_dir() or (subtitles and not output.suffix and not output.exists())):
        return {output / (stem + _SUFFIXES[format]): [video] for video, stem in output_names(videos, tags=()).items()}
    if subtitles and len(videos) > 1:
        raise UsageError(f"one {format} file holds one video; for {len(videos)} videos, give --output a folder")
    return {output: videos}


@contextmanager
def _open_output(output: Path | None) -> Iterator[TextIO]:
    if output is None:
        yield common.stdout()
    elif common.is_stream(output):
        with output.open("w", encoding="utf-8") as stream:
            yield stream
    else:
        with atomic_path(output.resolve()) as partial, partial.open("w", encoding="utf-8") as stream:
            yield stream


@contextmanager
def _progress(seconds: float, *, show: bool) -> Iterator[Callable[[float], None]]:
    """A bar in percent, if the video's length is known. Yields the function that is told the seconds read."""
    with common.progress("Captioning", 100, show=show and seconds > 0) as advance:
        done = 0

        def reach(read: float) -> None:
            nonlocal done
            while seconds > 0 and done < min(100, math.floor(100 * read / seconds)):
                advance()
                done += 1

        yield reach
