"""`raincap reproduce`."""

from pathlib import Path
from typing import Annotated

import typer

from raincap.cli import common
from raincap.cli.train import Changes, Minutes, RecipeName, Steps, Workers
from raincap.errors import UsageError


def reproduce(
    recipe: RecipeName,
    data: Annotated[Path, typer.Option(metavar="DIR", help="A captioned set: its folder or its caption file.")],
    output: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Gets the model, Table I and the report.", show_default="runs/RECIPE"),
    ] = None,
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The photos, if they are not beside the captions.")
    ] = None,
    changes: Changes = None,
    steps: Steps = None,
    minutes: Minutes = None,
    workers: Workers = 0,
    cache: Annotated[bool, typer.Option(help="Keep the test's features on disk, so that it resumes too.")] = True,
) -> None:
    """Train every stage of the paper, then write its Table I and a report. Run it again to resume."""
    from raincap.cli import training_run as run
    from raincap.research.evaluation.tables import as_text
    from raincap.research.reproduction import report
    from raincap.research.training.recipe import read_recipe
    from raincap.research.training.trainers import check_recipe, train_all

    plan = read_recipe(recipe, changes or (), steps)
    check_recipe(plan)
    output = output or Path("runs") / Path(recipe).stem
    splits, failed = run.readable_splits([data], images, plan, with_test=True)

    # A folder with this command's model in it is a run to resume. Files of these names in any other are not ours.
    results = [output / name for name in report.RESULTS]
    common.check_outputs([*results, output / report.MODEL / "raincap.json"], [], overwrite=True)
    if not (output / report.MODEL).exists() and (taken := [path for path in results if path.exists()]):
        raise UsageError(f"{taken[0]} already exists; choose another --output")
    with run.locked_model(output / report.MODEL):
        with run.run_options(minutes, workers) as options:
            finished = train_all(plan, splits, output / report.MODEL, options)
        if not finished:
            run.say(run.PAUSED)
        elif run.is_first_process():
            with common.progress("Testing", len(splits.test)) as advance:
                print(as_text(report.measure(plan, splits, output, cache, advance)), end="")
            run.say(f"the report is {results[-1]}")
    common.exit_if_failed(failed, failed + len(splits.train) + len(splits.validation) + len(splits.test))
