"""`raincap reproduce`."""

from pathlib import Path
from typing import Annotated

import typer

from raincap.cli import common
from raincap.cli import training_options as shared
from raincap.errors import UsageError


def reproduce(
    recipe: shared.RecipeName,
    data: Annotated[Path, typer.Option(metavar="DIR", help="A captioned set: its folder or its caption file.")],
    output: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Gets the model, Table I and the report.", show_default="runs/RECIPE"),
    ] = None,
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The photos, if they are not beside the captions.")
    ] = None,
    changes: shared.Changes = None,
    steps: shared.Steps = None,
    minutes: shared.Minutes = None,
    workers: shared.Workers = 0,
    cache: Annotated[bool, typer.Option(help="Keep the test's features on disk, so that it resumes too.")] = True,
) -> None:
    """Train every stage of the paper, then write its Table I and a report. Run it again to resume."""
    from raincap.research.evaluation.tables import as_text
    from raincap.research.reproduction import pipeline
    from raincap.research.training.recipe import read_recipe
    from raincap.research.training.runs import check_recipe, train_all

    plan = read_recipe(recipe, changes or (), steps)
    check_recipe(plan)
    output = output or Path("runs") / Path(recipe).stem
    splits, failed = shared.readable_splits(data, images, plan, with_test=True)

    # A folder with this command's model in it is a run to resume. Files of these names in any other are not ours.
    results = [output / name for name in pipeline.RESULTS]
    common.check_outputs([*results, output / pipeline.MODEL / "raincap.json"], [], overwrite=True)
    if not (output / pipeline.MODEL).exists() and (taken := [path for path in results if path.exists()]):
        raise UsageError(f"{taken[0]} already exists; choose another --output")
    with shared.locked_model(output / pipeline.MODEL):
        with shared.run_options(minutes, workers) as options:
            finished = train_all(plan, splits, output / pipeline.MODEL, options)
        if not finished:
            shared.say(shared.PAUSED)
        elif shared.is_first_process():
            with common.progress("Testing", len(splits.test)) as advance:
                print(as_text(pipeline.measure(plan, splits, output, cache, advance)), end="")
            shared.say(f"the report is {results[-1]}")
    common.exit_if_failed(failed, failed + len(splits.train) + len(splits.validation) + len(splits.test))
