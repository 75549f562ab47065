"""`raincap synth`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from raincap.cli import common
from raincap.cluster.session import check_ray
from raincap.errors import UsageError, report
from raincap.media.paths import find_images
from raincap.system.cores import count_cores
from raincap.system.storage import FOLDER_LOCK, locked_folder

if TYPE_CHECKING:
    from raincap.datasets.captions import CaptionedImage
    from raincap.datasets.rainy_set import SynthJob
    from raincap.weather.depth_sources import DepthSource

_CAPTION_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".token")
_MOST_WORKERS = 8  # by default


def synth(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH", help="Photos, folders of photos, or one caption file.", readable=False),
    ],
    output: Annotated[Path, typer.Option(metavar="DIR", help="Folder for the rainy copies or the data set.")],
    weather: Annotated[
        str,
        typer.Option(help="paper, storm, downpour, drizzle, fog, snow, night, lens-drops, mixed or clear."),
    ] = "paper",
    seed: Annotated[int, typer.Option(min=0, help="The same seed and photo give the same rain.")] = 0,
    depth: Annotated[
        str,
        typer.Option(metavar="prior|DIR|NAME", help="A folder of depth maps, or a Hugging Face depth model."),
    ] = "prior",
    bright_is_near: Annotated[
        bool, typer.Option("--bright-is-near", help="The depth maps hold inverse depth.")
    ] = False,
    layers: Annotated[
        bool, typer.Option("--layers", help="Write a data set, with each photo's clean twin, A, T, S and depth.")
    ] = False,
    captions: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Captions of the photos in PATH. Implies --layers.")
    ] = None,
    split: Annotated[str | None, typer.Option(help="Only this split of a captioned set.")] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Photos made at once.", show_default="one a core, up to 8 without Ray")
    ] = None,
    ray: common.Ray = None,
    overwrite: common.Overwrite = False,
    device: Annotated[str, typer.Option(help="Where a depth model runs: cpu, auto, cuda, cuda:N or mps.")] = "cpu",
) -> None:
    """Put rain on photos, or turn a captioned set into a heavy-rain data set. Run it again to resume."""
    from raincap.datasets.rainy_format import Settings
    from raincap.datasets.rainy_set import SynthJob
    from raincap.weather.depth_sources import DepthMaps, open_depth
    from raincap.weather.presets import find_preset

    find_preset(weather)
    if ray is not None:
        check_ray(ray)
    items = _read_items(paths, output, captions, split)
    settings = Settings(
        weather=weather,
        seed=seed,
        depth=os.path.realpath(depth) if depth != "prior" and Path(depth).is_dir() else depth,
        bright_is_near=bright_is_near,
        layers=layers or bool(items[0].captions),
    )
    depth_of = open_depth(depth, bright_is_near=bright_is_near, device=device)
    common.check_outputs([output / FOLDER_LOCK], (), overwrite=True)
    with locked_folder(output):  # Before the plan, which rests on what the folder holds.
        job = SynthJob(items, output, settings, overwrite=overwrite)
        inputs = [*paths, *job.originals.values(), *(depth_of.files if isinstance(depth_of, DepthMaps) else ())]
        common.check_outputs(job.touched, [*inputs, captions] if captions else inputs, overwrite=True)
        common.check_outputs(job.foreign, (), overwrite=overwrite)
        if overwrite:
            common.exit_if_none_readable([item.path for item in items])
        if done := len(items) - len(job.pending):
            report(f"{done} of {len(items)} photos are already done")
        failed = _run(job, depth_of, device, ray, workers)
    common.exit_if_failed(failed, len(items))


def _run(job: "SynthJob", depth_of: "DepthSource", device: str, ray: str | None, workers: int | None) -> int:
    """Returns the number of photos that failed."""
    if ray is None or not job.pending:
        errors = job.run(depth_of, workers or min(count_cores(), _MOST_WORKERS))
    else:
        from raincap.cluster.raining import rain_on_ray

        errors = rain_on_ray(job, device, ray, workers)
    failed = 0
    with common.progress("Raining", len(job.pending)) as advance:
        for error in errors:
            if error:
                report(error)
                failed += 1
            advance()
    return failed


def _read_items(paths: list[Path], output: Path, captions: Path | None, split: str | None) -> "list[CaptionedImage]":
    from raincap.datasets.captions import CaptionedImage, read_captions

    homes = [*paths, captions] if captions else paths
    if os.path.realpath(output) in map(os.path.realpath, homes):
        raise UsageError(f"{output} is an input, and a second run would rain on the results; choose another --output")
    if captions:
        if len(paths) > 1 or not paths[0].is_dir():
            raise UsageError("with --captions, PATH is the one folder that holds the photos")
        return read_captions(captions, images=paths[0], split=split)
    if len(paths) == 1 and paths[0].suffix.lower() in _CAPTION_SUFFIXES and not paths[0].is_dir():
        return read_captions(paths[0], split=split)
    if split:
        raise UsageError("--split needs a captioned set: give its caption file as PATH, or with --captions")
    return [CaptionedImage(photo.name, photo, ()) for photo in find_images(paths, skip=output)]
