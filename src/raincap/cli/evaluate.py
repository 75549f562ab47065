"""`raincap evaluate`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

import raincap
from raincap.cli import common
from raincap.errors import UsageError, report
from raincap.research.evaluation.columns import TableFormat
from raincap.system.storage import write_atomically


def evaluate(
    captions: Annotated[
        Path,
        typer.Argument(
            metavar="CAPTIONS", help="A caption file, a folder that holds one, or a folder with input/ and target/."
        ),
    ],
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
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A preset to add, or none for photos that have their own. Repeat it for several.",
            show_default="paper",
        ),
    ] = None,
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
    speed: common.SpeedOption = common.DEFAULT_SPEED,
    severity: Annotated[
        list[float] | None,
        typer.Option(metavar="X", help="Multiplies the veil and the streaks. Repeat it for several.", show_default="1"),
    ] = None,
    by: Annotated[
        list[str] | None, typer.Option(metavar="FIELD", help="Also score each value of this metadata field.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw the results: PNG, SVG or PDF.")] = None,
    restored: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=DIR", help="Also caption the photos that another restorer made. Repeat it."),
    ] = None,
    results: Annotated[
        list[str] | None, typer.Option(metavar="NAME=FILE", help="Also score another captioner's results. Repeat it.")
    ] = None,
    engine: common.EngineOption = common.DEFAULT_ENGINE,
) -> None:
    """Measure each method: in added rain, on rainy photos with captions, or on rainy and clean pairs."""
    from raincap.datasets.captions import CaptionedImage
    from raincap.research.evaluation import plan, tables
    from raincap.research.evaluation.plot import check_plot, write_plot
    from raincap.research.evaluation.rivals import read_rivals
    from raincap.weather.depth_sources import open_depth

    twins, unpaired = plan.read_twins(captions, split)
    if twins and (set(weather or ()) - {"none"} or severity or by or images):
        raise UsageError(f"{captions} holds pairs, which take no --weather, --severity, --by or --images.")
    conditions = [] if twins else plan.plan_conditions(weather or ["paper"], severity or [])
    if (restored or results) and len(conditions) > 1:
        raise UsageError("--restored and --results hold one result for a photo, so give one weather and one severity.")
    if twins:
        items = [CaptionedImage(twin.name, twin.rainy, ()) for twin in twins]
    else:
        items, split = plan.read_items(captions, images, split, limit)
    rivals = read_rivals(restored or [], results or [], items)  # Before the limit, so that namesakes are told apart.
    items, twins = items[:limit], twins[:limit]
    plan.check_fields(items, by or [])
    rivals.check(items)
    if plot:
        check_plot(plot)
        if output and output.resolve() == plot.resolve():
            raise UsageError(f"--output and --plot are both {plot}")
    inputs = [captions, *(item.path for item in items), *(twin.clean for twin in twins), *rivals.files]
    common.check_outputs([path for path in (output, plot) if path], inputs, overwrite=overwrite)
    rains = plan.rain_makers(conditions, seed, open_depth(depth))

    # These import torch, so wrong usage is named first.
    from raincap.research.evaluation.comparison import compare_methods
    from raincap.research.evaluation.restorations import open_meter
    from raincap.research.evaluation.trial import plan_arms, run_trial
    from raincap.research.evaluation.twins import compare_on_twins

    captioner = raincap.load(model, device=device, speed=speed.value, engine=engine.value)
    methods = methods or [method for method in ("derained", "matched") if method in captioner.methods]
    settings = {"model": model, **plan.weather_settings(conditions, seed, depth)}
    settings |= ({"split": split} if split else {}) | {"speed": speed.value, "engine": captioner.engine.name}
    with common.progress("Evaluating", len(items)) as advance:
        if twins:
            comparison = compare_on_twins(
                captioner, twins, methods, settings, meteor=meteor, cache_folder=cache, advance=advance, rivals=rivals
            )
        else:
            arms = plan_arms(methods, rain=bool(conditions), conditions=conditions)
            with open_meter(captioner, rivals) if rains and restored else nullcontext() as meter:
                measure = meter.add if meter else None
                trial = run_trial(captioner, items, arms, rains, cache, advance, rivals=rivals, measure=measure)
            comparison = compare_methods(trial, settings, meteor=meteor, by=by or [])
            comparison.fidelity = meter.figures() if meter else {}
    comparison.errors += unpaired
    for error in comparison.errors:
        report(error)
    if output:
        write_atomically(output, tables.as_document(comparison, format))
    else:
        print(tables.as_document(comparison, format), end="")
    if plot:
        write_plot(plot, comparison)
    common.exit_if_failed(len(comparison.errors), len(comparison.photos) + len(comparison.errors))
