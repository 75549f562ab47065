"""`raincap caption`."""

import math
import os
import re
import sys
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, get_args

import typer

from raincap.cli import common
from raincap.cluster.captioning import caption_on_ray
from raincap.cluster.session import check_ray
from raincap.errors import ImageError, RaincapError, UsageError, report
from raincap.media.file_types import is_photo, is_video
from raincap.media.paths import find_images, output_names
from raincap.model.choices import EngineName, Speed
from raincap.model.result import Caption
from raincap.outputs.caption_job import CaptionJob
from raincap.outputs.destinations import open_destination
from raincap.outputs.formats import FORMATS, OutputFormat, choose_format, formats_for
from raincap.outputs.rows import Options, SidecarName
from raincap.system.storage import is_stream

Format: TypeAlias = Literal[*(each.name for each in FORMATS)]  # type: ignore[valid-type]

_words, _output, _video, _speed = (
    partial(typer.Option, rich_help_panel=panel) for panel in ("What to say", "Output", "Video", "Speed")
)


def _in(panel: Callable[..., Any], shared: Any) -> Any:
    """An option that other commands have too, in one of this command's panels."""
    option = get_args(shared)[1]
    names = [name for name in [option.default] if isinstance(name, str)]
    return panel(*names, metavar=option.metavar, help=option.help)


def _format_help() -> str:
    photos = (f"{name} ({each.note})" if each.note else name for name, each in formats_for(video=False).items())
    return (
        f"{', '.join(photos)}. For video: {', '.join(formats_for(video=True))}. "
        "By default what the suffix of --output implies, or else text; for video, jsonl."
    )


def caption(
    paths: Annotated[
        list[Path],
        # readable=False: an unreadable photo gets its error row instead of stopping the command.
        typer.Argument(metavar="PATH", help="Photos and folders to search for photos; or videos.", readable=False),
    ],
    model: Annotated[str, _in(_words, common.Model)] = "default",
    method: Annotated[common.Method, _in(_words, common.MethodOption)] = "matched",
    format: Annotated[Format | None, _output("--format", metavar="NAME", help=_format_help())] = None,
    output: Annotated[Path | None, _in(_output, common.Output)] = None,
    overwrite: Annotated[bool, _in(_output, common.Overwrite)] = False,
    batch_size: Annotated[
        int | None, _speed(min=1, metavar="N", help="Photos captioned together.", show_default="by device")
    ] = None,
    device: Annotated[str, _in(_speed, common.Device)] = "auto",
    prompt: Annotated[str | None, _in(_words, common.Prompt)] = None,
    detail: Annotated[bool, _in(_words, common.Detail)] = False,
    speed: Annotated[Speed, _in(_speed, common.SpeedOption)] = "balanced",
    resume: Annotated[bool, _output("--resume", help="Add only what --output lacks.")] = False,
    ray: Annotated[str | None, _in(_speed, common.Ray)] = None,
    workers: Annotated[
        int | None, _speed(min=1, metavar="N", help="Ray workers.", show_default="one a GPU, or per 4 cores")
    ] = None,
    every: Annotated[float, _video(metavar="SECONDS", help="Time between the frames looked at.")] = 1.0,
    combine: Annotated[bool, _video(help="On a still camera, combine neighbouring frames to remove streaks.")] = True,
    sidecar_name: Annotated[
        SidecarName | None,
        _output(
            help="stem gives a.xmp for a.jpg, and full gives a.jpg.xmp.",
            show_default="full for xmp-description, else stem",
        ),
    ] = None,
    sensitivity: Annotated[float, _video(metavar="0..1", help="Higher notices smaller changes.")] = 0.5,
    zone: Annotated[
        list[str] | None, _video(metavar="L,T,R,B", help="Look for changes only here, such as 0,0.5,1,1. Repeatable.")
    ] = None,
    ignore: Annotated[
        list[str] | None, _video(metavar="L,T,R,B", help="Do not look for changes here. Repeatable.")
    ] = None,
    engine: Annotated[EngineName, _in(_speed, common.EngineOption)] = "auto",
    attention: Annotated[
        Path | None, _output(metavar="DIR", help="With the paper's model, also draw where each word looked.")
    ] = None,
) -> None:
    """Caption photos or video taken in bad weather."""
    job = CaptionJob(model, device, speed, method, prompt, detail, batch_size, engine)
    output = None if output == Path("-") else output
    if resume and overwrite:
        raise UsageError("pass --resume or --overwrite, not both")
    if workers and ray is None:
        raise UsageError("--workers needs --ray")
    if not 0 < every < math.inf:
        raise UsageError(f"--every takes a number of seconds above 0, not {every:g}")

    if _are_videos(paths):
        from raincap.cli.video import caption_videos
        from raincap.video.selection import VideoOptions

        if sidecar_name:
            raise UsageError("--sidecar-name is for photos, not video")
        if ray is not None or attention:
            raise UsageError(f"{'--attention' if attention else '--ray'} is for photos, not video")
        asked = VideoOptions(
            method=job.method,
            prompt=prompt,
            detail=detail,
            every=every,
            combine=combine,
            sensitivity=sensitivity,
            zones=common.parse_zones(zone),
            ignore=common.parse_zones(ignore),
        )
        caption_videos(
            paths,
            asked,
            load=job.load,
            format=format,
            output=output,
            overwrite=overwrite,
            resume=resume,
            settings=job.settings(),
        )
        return

    if zone or ignore:
        raise UsageError("--zone and --ignore are for video, and these are photos")
    if ray is not None:
        check_ray(ray)
    chosen = choose_format(format, output)
    if chosen.sidecar and output:
        raise UsageError("sidecars go beside their photos; leave out --output")
    if sidecar_name and not chosen.sidecar:
        sidecars = ", ".join(each.name for each in FORMATS if each.sidecar)
        raise UsageError(f"--sidecar-name needs one of these formats: {sidecars}")
    photos = _find_photos(paths)
    file = chosen.writer_class().choose_file(paths, photos, output)
    if attention:
        from raincap.research.attention import write_attention  # It imports torch.

        sheets = {photo: attention / f"{name}.png" for photo, name in output_names(photos, tags=()).items()}
        common.check_outputs(sheets.values(), photos, overwrite=overwrite or resume)
        write_attention(job.load(), sheets, job.method)
    _caption_photos(job, photos, chosen, Options(file, overwrite, resume, sidecar_name, prompt=prompt), ray, workers)


def _are_videos(paths: list[Path]) -> bool:
    videos = set(filter(is_video, paths))
    for path in paths:
        if re.match(r"\w\w+:/" if path in videos else r"rtsps?:/|\w\w+:/[^/]*@", path.as_posix(), re.IGNORECASE):
            raise UsageError("URLs are not fetched; download the file, or follow a camera with `raincap watch`")
    if not any(os.path.isdir(path) or is_photo(path) for path in paths if path not in videos):  # noqa: PTH112
        return bool(videos) or any(map(_opens_as_video, paths))
    if videos:
        raise UsageError(f"{min(videos)} is a video; caption videos and photos in separate calls")
    return False


def _opens_as_video(path: Path) -> bool:
    """Recorders have many containers and suffixes of their own, so FFmpeg has the last word."""
    from raincap.video.recordings import VideoFile

    with suppress(RaincapError), VideoFile(path):
        return True
    return False


def _find_photos(paths: list[Path]) -> list[Path]:
    try:
        return find_images(paths)
    except UsageError as error:
        if video := next((file for path in paths for file in sorted(path.glob("*")) if is_video(file)), None):
            raise UsageError(f"{error}; videos must be named, as in {video.parent / '*'}{video.suffix}") from error
        raise


def _caption_photos(
    job: CaptionJob, photos: list[Path], format: OutputFormat, options: Options, ray: str | None, workers: int | None
) -> None:
    if options.file and not is_stream(options.file):
        common.check_outputs([options.file], photos, overwrite=True)
    show = options.file is not None or not sys.stdout.isatty()  # Rows on a terminal show the progress themselves.
    with open_destination(format, photos, options, job.settings()) as destination:
        if destination.done:
            report(f"{len(destination.done)} of {len(photos)} photos are already done")
        pending, written = list(destination.pending), 0
        try:
            with (
                closing(_results(job, pending, ray, workers)) as results,
                common.progress("Captioning", len(pending), show=show) as advance,
            ):
                for photo, result in zip(pending, results, strict=True):
                    destination.write(photo, result)
                    written += 1
                    advance()
        except KeyboardInterrupt:
            if not written:
                raise
            report(f"interrupted; kept the results for {written} of {len(pending)} photos")
            raise typer.Exit(common.INTERRUPTED) from None
    common.exit_if_failed(destination.writer.errors, len(photos))


def _results(
    job: CaptionJob, photos: list[Path], ray: str | None, workers: int | None
) -> Generator[Caption | ImageError, None, None]:
    errors = common.errors_if_none_readable(photos)
    if len(errors) == len(photos):
        yield from errors
    elif ray is None:
        yield from job.stream(job.load(), photos)
    else:
        yield from caption_on_ray(job, photos, ray, workers)
