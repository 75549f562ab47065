"""`raincap evaluate`."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import raincap
from raincap.cli import common
from raincap.errors import DataError, UsageError, report
from raincap.research.evaluation.columns import TableFormat
from raincap.storage import write_atomically

if TYPE_CHECKING:
    from raincap.datasets.captions import CaptionedImage
    from raincap.research.evaluation.conditions import Condition
    from raincap.research.evaluation.results import Comparison
    from raincap.research.evaluation.rivals import Rivals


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
    from raincap.datasets.caption_layouts import caption_files_under
    from raincap.datasets.captions import CaptionedImage
    from raincap.datasets.pairs import find_twins
    from raincap.research.evaluation.conditions import plan_conditions, rain_makers
    from raincap.research.evaluation.groups import check_fields
    from raincap.research.evaluation.rivals import read_rivals
    from raincap.weather.depth_sources import open_depth

    weather = [weather] if isinstance(weather, str) else weather
    found = find_twins(captions, split) if captions.is_dir() and not caption_files_under(captions) else None
    twins, unpaired = found or ([], [])
    if twins and (set(weather or ()) - {"none"} or severity or by or images):
        raise UsageError(f"{captions} holds pairs, which take no --weather, --severity, --by or --images.")
    conditions = [] if twins else plan_conditions(weather or ["paper"], severity or [])
    if (restored or results) and len(conditions) > 1:
        raise UsageError("--restored and --results hold one result for a photo, so give one weather and one severity.")
    if twins:
        items = [CaptionedImage(twin.name, twin.rainy, ()) for twin in twins]
    else:
        items, split = _read_items(captions, images, split, limit)
    rivals = read_rivals(restored or [], results or [], items)  # Before the limit, so that namesakes are told apart.
    items, twins = items[:limit], twins[:limit]
    check_fields(items, by or [])
    _check_rivals(rivals, items)
    photos = [item.path for item in items] + [twin.clean for twin in twins]
    _check_outputs(output, plot, [captions, *photos, *rivals.files], overwrite)
    rains = rain_makers(conditions, seed, open_depth(depth))

    from raincap.research.evaluation.comparison import compare_methods
    from raincap.research.evaluation.restorations import open_meter
    from raincap.research.evaluation.trial import plan_arms, run_trial
    from raincap.research.evaluation.twins import compare_on_twins

    captioner = raincap.load(model, device=device, speed=speed.value, engine=engine.value)
    methods = methods or [method for method in ("derained", "matched") if method in captioner.methods]
    settings = {"model": model, **_weather_settings(conditions, seed, depth)}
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
    _write(comparison, format, output, plot)
    common.exit_if_failed(len(comparison.errors), len(comparison.photos) + len(comparison.errors))


def _read_items(
    captions: Path, images: Path | None, split: str | None, limit: int | None
) -> tuple[list["CaptionedImage"], str | None]:
    from raincap.datasets.captions import read_captions, require_images

    items = read_captions(captions, images=images, split=split)
    if split is None and (test := [item for item in items if item.split == "test"]):
        items, split = test, "test"
    if not any(item.path.exists() for item in items[:limit]):
        require_images(items[:limit])
    return items, split


def _check_rivals(rivals: "Rivals", items: Sequence["CaptionedImage"]) -> None:
    """Say now what is missing, and not only after the whole evaluation."""
    from raincap.datasets.records import name_some

    for name, source in rivals.sources.items():
        missing = [item.id for item in items if name in rivals.lacking(item)]
        if len(missing) == len(items):
            raise DataError(f"{source} has nothing for these photos, by their names: {name_some(missing, 5)}")
        if missing:
            report(f"{source} lacks {len(missing):,} of the photos, so no row will have them: {name_some(missing)}")


def _check_outputs(output: Path | None, plot: Path | None, inputs: Sequence[Path], overwrite: bool) -> None:
    from raincap.research.evaluation.plot import check_plot

    if plot:
        check_plot(plot)
        if output and output.resolve() == plot.resolve():
            raise UsageError(f"--output and --plot are both {plot}")
    common.check_outputs([path for path in (output, plot) if path], inputs, overwrite=overwrite)


def _weather_settings(conditions: Sequence["Condition"], seed: int, depth: str) -> dict[str, Any]:
    """A setting with several values is a list."""
    if not conditions:
        return {"weather": "none"}
    weathers = list(dict.fromkeys(each.weather for each in conditions))
    severities = list(dict.fromkeys(each.severity for each in conditions))
    weather, severity = (values[0] if len(values) == 1 else values for values in (weathers, severities))
    return {"weather": weather, "seed": seed, "depth": depth, "severity": severity}


def _write(comparison: "Comparison", format: TableFormat, output: Path | None, plot: Path | None) -> None:
    from raincap.research.evaluation import tables
    from raincap.research.evaluation.plot import write_plot

    text = tables.as_document(comparison, format)
    if output:
        write_atomically(output, text)
    else:
        print(text, end="")
    if plot:
        write_plot(plot, comparison)
