"""`raincap evaluate`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import raincap
from raincap.cli import common
from raincap.media.results import report
from raincap.storage import write_atomically

if TYPE_CHECKING:
    from PIL import Image


class TableFormat(StrEnum):
    TEXT = "text"
    MARKDOWN = "markdown"
    JSON = "json"


def evaluate(
    captions: Annotated[Path, typer.Argument(help="A caption file, or a folder that holds one.")],
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The photos, if they are not beside the captions.")
    ] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="By default test, if there is one.")] = None,
    model: common.Model = "default",
    methods: Annotated[
        list[str] | None,
        typer.Option(
            "--method",
            metavar="NAME",
            help="Compared with plain: normalised, source, derained or matched. Repeat it for several.",
            show_default="derained and matched",
        ),
    ] = None,
    weather: Annotated[
        str, typer.Option(metavar="NAME", help="A preset to add, or none for photos that have their own.")
    ] = "paper",
    seed: Annotated[int, typer.Option(min=0, help="Of the rain.")] = 0,
    depth: Annotated[str, typer.Option(help="prior, a folder of depth maps, or a depth model.")] = "prior",
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Use only the first N photos.")] = None,
    meteor: Annotated[bool, typer.Option("--meteor", help="Also give NLTK's METEOR.")] = False,
    cache: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep features and captions here, to resume or reuse them.")
    ] = None,
    format: Annotated[TableFormat, typer.Option(help="json also has every caption.")] = TableFormat.TEXT,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write here instead of to standard output.")
    ] = None,
    overwrite: common.Overwrite = False,
    device: common.Device = "auto",
) -> None:
    """Add rain to a captioned set, and measure how much of the lost CIDEr each method wins back."""
    from raincap.datasets.captions import read_captions, require_images
    from raincap.weather.depth_sources import open_depth
    from raincap.weather.presets import find_preset

    items = read_captions(captions, images=images, split=split)
    if split is None and (test := [item for item in items if item.split == "test"]):
        items, split = test, "test"
    items = items[:limit]
    if not any(item.path.exists() for item in items):
        require_images(items)
    if output:
        common.check_outputs([output], [captions, *(item.path for item in items)], overwrite=overwrite)
    rain = weather != "none"
    if rain:
        find_preset(weather)
    depth_of = open_depth(depth)

    def add_rain(photo: "Image.Image", path: Path) -> "Image.Image":
        return raincap.add_rain(photo, weather=weather, seed=seed, depth=depth_of(photo, path))

    from raincap.evaluation import tables
    from raincap.evaluation.comparison import compare_methods
    from raincap.evaluation.trial import plan_arms, run_trial

    captioner = raincap.load(model, device=device)
    methods = methods or [method for method in ("derained", "matched") if method in captioner.methods]
    with common.progress("Evaluating", len(items)) as advance:
        trial = run_trial(captioner, items, plan_arms(methods, rain=rain), add_rain if rain else None, cache, advance)
    for error in trial.errors:
        report(error)
    settings = {"model": model, "weather": weather, **({"seed": seed, "depth": depth} if rain else {})}
    comparison = compare_methods(trial, settings | ({"split": split} if split else {}), meteor=meteor)
    if format == TableFormat.JSON:
        text = comparison.model_dump_json(indent=2) + "\n"
    else:
        text = (tables.as_text if format == TableFormat.TEXT else tables.as_markdown)(comparison)
    if output:
        write_atomically(output, text)
    else:
        print(text, end="")
    common.exit_if_failed(len(trial.errors), len(items))
