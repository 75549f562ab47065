"""`raincap caption`, for videos."""

import math
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from raincap.cli import common
from raincap.errors import UsageError, report
from raincap.media.paths import output_names
from raincap.outputs.destinations import check_free, open_destination
from raincap.outputs.formats import OutputFormat, choose_format
from raincap.outputs.rows import Options
from raincap.system.storage import is_stream
from raincap.video import TimedCaption, VideoError, caption_video
from raincap.video.recordings import VideoFile
from raincap.video.selection import VideoOptions

if TYPE_CHECKING:
    from raincap.captioner import Captioner


def caption_videos(
    videos: list[Path],
    asked: VideoOptions,
    *,
    load: Callable[[], "Captioner"],
    format: str | None,
    output: Path | None,
    overwrite: bool,
    resume: bool = False,
    settings: Mapping[str, object] | None = None,
) -> None:
    """Write timed captions to `output`: a file, a folder for a file each, or None for standard output.

    `settings` describes the model that `load` gives, so that a file is resumed only with the same one.
    """
    chosen = choose_format(format, output, video=True)
    plan = _plan_outputs(videos, chosen, None if output == Path("-") else output)
    files = [path for path in plan if path and not is_stream(path)]
    common.check_outputs(files, videos, overwrite=True)
    for file in files:
        check_free(file, may_exist=overwrite or resume)
    load = cache(load)

    def captions(video: Path, start: float) -> Generator[TimedCaption, None, None]:
        with VideoFile(video) as opened:  # A bad file never waits for a model.
            seconds = opened.duration
        if start:
            report(f"{video}: going on from {start:.1f} s")
        with _progress(seconds, show=None not in plan or not sys.stdout.isatty()) as reach:
            yield from caption_video(load(), video, start=start, on_progress=reach, **asdict(asked))

    failed = 0
    try:
        for path, group in plan.items():
            options = Options(path, overwrite, resume, video=True)
            with open_destination(chosen, group, options, {**(settings or {}), **asdict(asked)}) as destination:
                for video in destination.done:
                    report(f"{video} is already done")
                for video, start in destination.pending.items():
                    try:
                        with closing(captions(video, start)) as made:
                            for timed in made:
                                destination.write(video, timed.caption, (timed.start, timed.end))
                        destination.complete(video)
                    except VideoError as error:
                        destination.write(video, error)
                        failed += 1
    except KeyboardInterrupt:
        report("interrupted; kept the captions so far" + ". Go on with --resume" * bool(files))
        raise typer.Exit(common.INTERRUPTED) from None
    common.exit_if_failed(failed, len(videos), "videos")


def _plan_outputs(videos: list[Path], format: OutputFormat, output: Path | None) -> dict[Path | None, list[Path]]:
    """Each output, and the videos that go into it."""
    # However many videos there are, or `*.mp4` would make a folder one day and a file the next.
    if output and (output.is_dir() or (format.subtitles and not output.suffix and not output.exists())):
        return {output / (stem + format.suffixes[0]): [video] for video, stem in output_names(videos, tags=()).items()}
    if format.subtitles and len(videos) > 1:
        raise UsageError(f"one {format.name} file holds one video; for {len(videos)} videos, give --output a folder")
    return {output: videos}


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
