"""`raincap caption`, for videos."""

import math
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from raincap.cli import common
from raincap.errors import UsageError
from raincap.media.files import output_names
from raincap.media.locks import locked
from raincap.media.results import report

if TYPE_CHECKING:
    from raincap.captioner import Captioner
    from raincap.video import TimedCaption
    from raincap.video.subtitles import TimedFile, TimedWriter

_SUFFIXES = {"text": ".txt", "jsonl": ".jsonl", "vtt": ".vtt", "srt": ".srt"}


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
    sensitivity: float = 0.5,
    zones: Sequence[Sequence[float]] = (),
    ignore: Sequence[Sequence[float]] = (),
    resume: bool = False,
    settings: Mapping[str, object] | None = None,
) -> None:
    """Write timed captions to `output`: a file, a folder for a file each, or None for standard output.

    `settings` describes the model that `load` gives, so that a file is resumed only with the same one.
    """
    from raincap.video import VideoError, caption_video
    from raincap.video.files import VideoFile, check_interval
    from raincap.video.scenes import ChangeDetector

    check_interval(every)
    ChangeDetector(sensitivity=sensitivity, zones=zones, ignore=ignore)  # Refuses bad ones before anything is written.
    options: dict[str, Any] = {"method": method, "prompt": prompt, "detail": detail, "every": every, "combine": combine}
    options |= {"sensitivity": sensitivity, "zones": list(map(list, zones)), "ignore": list(map(list, ignore))}
    format = _choose_format(format, output)
    plan = _plan_outputs(videos, format, None if output == Path("-") else output)
    files = [path for path in plan if path and not common.is_stream(path)]
    if resume and not files:
        raise UsageError("--resume needs --output FILE")
    common.check_outputs(files, videos, overwrite=True)
    for file in files:
        _check_free(file, overwrite or resume)
    load = cache(load)

    def captions(video: Path, start: float, *, show: bool) -> Generator["TimedCaption", None, None]:
        with VideoFile(video) as opened:  # A bad file never waits for a model.
            seconds = opened.duration
        if start:
            report(f"{video}: going on from {start:.1f} s")
        with _progress(seconds, show=show) as reach:
            yield from caption_video(load(), video, start=start, on_progress=reach, **options)

    failed = 0
    try:
        for path, group in plan.items():
            opened = _open_output(
                path, group, format, {**(settings or {}), **options}, overwrite=overwrite, resume=resume
            )
            with opened as (writer, starts):
                for video, start in starts:
                    try:
                        with closing(captions(video, start, show=bool(path) or not sys.stdout.isatty())) as made:
                            for timed in made:
                                writer.write(video, timed)
                        writer.complete(video)
                    except VideoError as error:
                        writer.fail(video, error)
                        failed += 1
    except KeyboardInterrupt:
        report("interrupted; kept the captions so far" + ". Go on with --resume" * bool(files))
        raise typer.Exit(common.INTERRUPTED) from None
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


def _check_free(file: Path, may_exist: bool) -> None:
    if file.exists() and not may_exist:
        raise UsageError(f"{file} already exists; pass --resume, --overwrite or another --output")


@contextmanager
def _open_output(
    output: Path | None,
    videos: list[Path],
    format: str,
    settings: Mapping[str, object],
    *,
    overwrite: bool,
    resume: bool,
) -> Iterator[tuple["TimedWriter | TimedFile", list[tuple[Path, float]]]]:
    """Yield the writer, and the videos that it still lacks, each with the second from which it does."""
    from raincap.video.subtitles import TimedFile, TimedWriter

    if output is None or common.is_stream(output):
        with output.open("w", encoding="utf-8") if output else nullcontext(common.stdout()) as stream:
            yield TimedWriter(stream, format, named=len(videos) > 1), [(video, 0.0) for video in videos]
        return
    with locked(output):
        _check_free(output, overwrite or resume)  # Another run may have written it since.
        file = TimedFile(output, videos, format, settings, resume=resume)
        for video in videos:
            if video not in file.starts:
                report(f"{video} is already done")
        try:
            yield file, list(file.starts.items())
        finally:
            file.finish()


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
