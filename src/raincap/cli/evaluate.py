"""`raincap evaluate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import raincap
from raincap.cli import common
from raincap.cli.score import TEXT_HELP, Text
from raincap.errors import UsageError, report
from raincap.research.evaluation.columns import TableFormat
from raincap.system.storage import write_atomically


def evaluate(
    captions: Annotated[
        Path,
        typer.Argument(
            metavar="CAPTIONS", help="A caption file or its folder, a set from `synth`, or input/ and target/."
        ),
    ],
    images: common.Images = None,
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
    format: Annotated[TableFormat, typer.Option(help="json also has every caption.")] = "text",
    output: common.Output = None,
    overwrite: common.Overwrite = False,
    device: common.Device = "auto",
    speed: common.SpeedOption = "balanced",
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
    engine: common.EngineOption = "auto",
    text: Annotated[
        Text | None, typer.Option(help=TEXT_HELP, show_default="scene in added rain with no --results, else caption")
    ] = None,
) -> None:
    """Measure each method: in added rain, on rainy photos with captions, or on rainy and clean pairs."""
    from raincap.research.evaluation import tables
    from raincap.research.evaluation.comparison import compare_methods
    from raincap.research.evaluation.plan import check_fields, plan_run
    from raincap.research.evaluation.plot import check_plot, write_plot
    from raincap.research.evaluation.rivals import read_rivals
    from raincap.research.evaluation.trial import plan_arms

    plan = plan_run(captions, images, split, weather or [], severity or [], seed, depth)
    if (restored or results) and len(plan.rains) > 1:
        raise UsageError("--restored and --results hold one result for a photo, so give one weather and one severity.")
    rivals = read_rivals(restored or [], results or [], plan.as_others_see)  # All, so that namesakes are told apart.
    plan = replace(plan, items=plan.items[:limit])
    check_fields(plan.items, by or [])
    rivals.check(plan.items)
    if plot:
        check_plot(plot)
        if output and output.resolve() == plot.resolve():
            raise UsageError(f"--output and --plot are both {plot}")
    inputs = [captions, *(item.path for item in (*plan.items, *plan.as_others_see)), *rivals.files]
    common.check_outputs([path for path in (output, plot) if path], inputs, overwrite=overwrite)

    captioner = raincap.load(model, device=device, speed=speed, engine=engine)
    methods = methods or [method for method in ("derained", "matched") if method in captioner.methods]
    arms = plan_arms(methods, plan.rains, clear_matched=not plan.twins)
    scenes = None if text is None else text == "scene"
    with common.progress("Evaluating", len(plan.items)) as advance:
        comparison = compare_methods(
            captioner,
            plan,
            arms,
            rivals=rivals,
            scenes=scenes,
            meteor=meteor,
            by=by or [],
            cache_folder=cache,
            advance=advance,
        )
    comparison.settings["model"] = model
    for error in comparison.errors:
        report(error)
    if output:
        write_atomically(output, tables.as_document(comparison, format))
    else:
        print(tables.as_document(comparison, format), end="")
    if plot:
        write_plot(plot, comparison)
    common.exit_if_failed(len(comparison.errors), len(comparison.photos) + len(comparison.errors))
