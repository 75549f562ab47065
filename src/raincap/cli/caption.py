"""`raincap caption`."""

import math
import re
import sys
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from raincap.caption_job import CaptionJob
from raincap.cli import common
from raincap.cli.caption_outputs import Format, Outputs, SidecarName
from raincap.cli.common import Method, Speed
from raincap.cluster.session import check_ray
from raincap.errors import ImageError, UsageError
from raincap.media.files import find_images
from raincap.media.results import CaptionLike, report
from raincap.media.video import is_video

__all__ = ["Format", "Method", "caption"]

_VIDEO_FORMATS = (Format.TEXT, Format.JSONL, Format.VTT, Format.SRT)
_WORDS, _OUTPUT, _VIDEO, _SPEED = "What to say", "Output", "Video", "Speed"


def _in(panel: str, shared: Any) -> Any:
    """An option that other commands have too, in one of this command's panels."""
    option = get_args(shared)[1]
    names = [name for name in [option.default] if isinstance(name, str)]
    return typer.Option(*names, metavar=option.metavar, help=option.help, rich_help_panel=panel)


def caption(
    paths: Annotated[
        list[Path],
        # readable=False: an unreadable photo gets its error row instead of stopping the command.
        typer.Argument(metavar="PATH", help="Photos and folders to search for photos; or videos.", readable=False),
    ],
    model: Annotated[str, _in(_WORDS, common.Model)] = "default",
    method: Annotated[Method, _in(_WORDS, common.MethodOption)] = Method.MATCHED,
    format: Annotated[
        Format | None,
        typer.Option(
            "--format",
            metavar="NAME",
            help="text, jsonl, csv, coco, html, imagefolder, txt-sidecar, xmp-sidecar (alt text) or xmp-description "
            "(for photo managers). For video: text, jsonl, vtt or srt. "
            "By default what the suffix of --output implies, or else text; for video, jsonl.",
            rich_help_panel=_OUTPUT,
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write here instead of to standard output.", rich_help_panel=_OUTPUT),
    ] = None,
    overwrite: Annotated[bool, _in(_OUTPUT, common.Overwrite)] = False,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Photos captioned together.", show_default="by device", rich_help_panel=_SPEED
        ),
    ] = None,
    device: Annotated[str, _in(_SPEED, common.Device)] = "auto",
    prompt: Annotated[str | None, _in(_WORDS, common.Prompt)] = None,
    detail: Annotated[bool, _in(_WORDS, common.Detail)] = False,
    speed: Annotated[Speed, _in(_SPEED, common.SpeedOption)] = common.DEFAULT_SPEED,
    resume: Annotated[
        bool, typer.Option("--resume", help="Add only what --output lacks.", rich_help_panel=_OUTPUT)
    ] = False,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Share the work out with Ray: local, auto or HOST:PORT.", rich_help_panel=_SPEED
        ),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Ray workers.", show_default="one a GPU, or per 4 cores", rich_help_panel=_SPEED
        ),
    ] = None,
    every: Annotated[
        float, typer.Option(metavar="SECONDS", help="Time between the frames looked at.", rich_help_panel=_VIDEO)
    ] = 1.0,
    combine: Annotated[
        bool,
        typer.Option(help="On a still camera, combine neighbouring frames to remove streaks.", rich_help_panel=_VIDEO),
    ] = True,
    sidecar_name: Annotated[
        SidecarName | None,
        typer.Option(
            help="stem gives a.xmp for a.jpg, and full gives a.jpg.xmp.",
            show_default="full for xmp-description, else stem",
            rich_help_panel=_OUTPUT,
        ),
    ] = None,
    sensitivity: Annotated[
        float, typer.Option(metavar="0..1", help="Higher notices smaller changes.", rich_help_panel=_VIDEO)
    ] = 0.5,
    zone: Annotated[
        list[str] | None,
        typer.Option(
            metavar="L,T,R,B", help="Look for changes only here, such as 0,0.5,1,1. Repeatable.", rich_help_panel=_VIDEO
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="L,T,R,B", help="Do not look for changes here. Repeatable.", rich_help_panel=_VIDEO),
    ] = None,
) -> None:
    """Caption photos or video taken in heavy rain."""
    job = CaptionJob(model, device, Speed(speed).value, Method(method).value, prompt, detail, batch_size)
    output = None if output == Path("-") else output
    if resume and overwrite:
        raise UsageError("pass --resume or --overwrite, not both")
    if workers and ray is None:
        raise UsageError("--workers needs --ray")
    if not 0 < every < math.inf:
        raise UsageError(f"--every takes a number of seconds above 0, not {every:g}")

    if _are_videos(paths):
        from raincap.cli.video import caption_videos

        if sidecar_name:
            raise UsageError("--sidecar-name is for photos, not video")
        if ray is not None:
            raise UsageError("--ray is for photos, not video")
        if format and format not in _VIDEO_FORMATS:
            raise UsageError(f"the {format} format is for photos; for video choose from: {', '.join(_VIDEO_FORMATS)}")
        caption_videos(
            paths,
            load=job.load,
            format=format.value if format else None,
            output=output,
            overwrite=overwrite,
            method=job.method,
            prompt=prompt,
            detail=detail,
            every=every,
            combine=combine,
            sensitivity=sensitivity,
            zones=common.parse_zones(zone),
            ignore=common.parse_zones(ignore),
            resume=resume,
            settings=job.settings(),
        )
        return

    if zone or ignore:
        raise UsageError("--zone and --ignore are for video, and these are photos")
    if ray is not None:
        check_ray(ray)
    outputs = Outputs(paths, _find_photos(paths), format, output, sidecar_name)
    _caption_photos(job, outputs, overwrite=overwrite, resume=resume, ray=ray, workers=workers)


def _are_videos(paths: list[Path]) -> bool:
    videos = [path for path in paths if is_video(path)]
    for path in paths:  # Refused here, because a row of results would repeat the URL, password and all.
        if re.match(r"rtsps?:/|https?:/[^/]*@" if path not in videos else r"\w\w+:/", path.as_posix(), re.IGNORECASE):
            raise UsageError("URLs are not fetched; download the file, or follow a camera with `raincap watch`")
    if videos and len(videos) < len(paths):
        raise UsageError(f"{videos[0]} is a video; caption videos and photos in separate calls")
    return bool(videos)


def _find_photos(paths: list[Path]) -> list[Path]:
    try:
        return find_images(paths)
    except UsageError as error:
        if video := next((file for path in paths for file in sorted(path.glob("*")) if is_video(file)), None):
            raise UsageError(f"{error}; videos must be named, as in {video.parent / '*'}{video.suffix}") from error
        raise


def _caption_photos(
    job: CaptionJob, outputs: Outputs, *, overwrite: bool, resume: bool, ray: str | None, workers: int | None
) -> None:
    done = failed = 0
    show = outputs.file is not None or not sys.stdout.isatty()  # Rows on a terminal show the progress themselves.
    opened = outputs.open(job.settings(), overwrite=overwrite, resume=resume, predecessors=job.predecessors)
    with opened as (destination, photos):
        try:
            with (
                closing(_results(job, photos, ray, workers)) as results,
                common.progress("Captioning", len(photos), show=show) as advance,
            ):
                for photo, result in zip(photos, results, strict=True):
                    failed += not destination.write(photo, result)
                    done += 1
                    advance()
        except KeyboardInterrupt:
            if not done:
                raise
            report(f"interrupted; kept the results for {done} of {len(photos)} photos")
            raise typer.Exit(common.INTERRUPTED) from None
        finally:
            destination.finish()
    common.exit_if_failed(failed + outputs.refused, len(outputs.photos))


def _results(
    job: CaptionJob, photos: list[Path], ray: str | None, workers: int | None
) -> Generator[CaptionLike | ImageError, None, None]:
    errors = common.errors_if_none_readable(photos)
    if len(errors) == len(photos):
        yield from errors
    elif ray is None:
        yield from job.stream(job.load(), photos)
    else:
        from raincap.cluster.captioning import caption_on_ray

        yield from caption_on_ray(job, photos, ray, workers)
