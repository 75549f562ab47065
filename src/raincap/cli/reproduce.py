"""`raincap reproduce`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from raincap.cli import common
from raincap.cli.train import Changes, Minutes, RecipeName, Steps, Workers
from raincap.errors import UsageError, import_extra
from raincap.media.paths import find_images


def reproduce(
    recipe: RecipeName,
    data: Annotated[
        Path, typer.Option(metavar="DIR", help="A captioned set: its folder, its caption file, or a set from `synth`.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Gets the model, Table I, figures and report.", show_default="runs/RECIPE"),
    ] = None,
    images: common.Images = None,
    changes: Changes = None,
    steps: Steps = None,
    minutes: Minutes = None,
    workers: Workers = 0,
    cache: Annotated[bool, typer.Option(help="Keep the test's features on disk, so that it resumes too.")] = True,
    depth: Annotated[
        str | None, typer.Option(help="A folder of depth maps, or a depth model.", show_default="the recipe's")
    ] = None,
    real: Annotated[Path | None, typer.Option(metavar="DIR", help="Photos of real rain, for Fig. 9.")] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Discard every stage and train anew.")] = False,
) -> None:
    """Train every stage of the paper, then write its Table I, figures and a report. Run it again to resume."""
    import_extra("matplotlib", "train", "Reproducing the paper")
    from raincap.cli import training_run as run
    from raincap.datasets.pairs import find_rainy_set
    from raincap.research.evaluation.plan import Condition, added_rain, stored_rain
    from raincap.research.evaluation.tables import as_document
    from raincap.research.reproduction import report
    from raincap.research.training.recipe import read_recipe
    from raincap.research.training.trainers import check_recipe, train_all

    plan = read_recipe(recipe, changes or (), steps)
    check_recipe(plan)
    output = output or Path("runs") / Path(recipe).stem
    if (stored := find_rainy_set(data)) and (depth or images):
        raise UsageError(f"{data} has its rain already, so it takes no --depth or --images.")
    plan = plan.model_copy(update={"weather": stored.settings.weather} if stored else {"depth": depth or plan.depth})
    real_photos = run.readable(find_images([real])) if real else []
    splits, failed = run.readable_splits([data], images, plan, with_test=True)
    if stored:
        test = stored_rain(splits.test, stored.settings)
    else:
        test = added_rain(splits.test, [Condition(plan.evaluate.weather)], plan.seed, plan.depth)
    altered = [*(changes or ()), *([f"at most {steps} steps"] if steps else [])]
    about = {"recipe": Path(recipe).stem + "-altered" * bool(altered), "data": data.resolve().name}
    test = replace(test, settings=about | ({"changes": altered} if altered else {}) | test.settings)

    # A folder with this command's model in it is a run to resume. Files of these names in any other are not ours.
    results = [output / name for name in report.RESULTS]
    common.check_outputs([output / report.RESULTS[-1], output / report.MODEL / "raincap.json"], [], overwrite=True)
    if not (output / report.MODEL).exists() and (taken := [path for path in results if path.exists()]):
        raise UsageError(f"{taken[0]} already exists; choose another --output")
    with run.locked_model(output / report.MODEL):
        with run.run_options(minutes, workers, restart=restart) as options:
            finished = train_all(plan, splits, output / report.MODEL, options)
        if not finished:
            run.say(run.paused(restart))
        elif run.is_first_process():
            with common.progress("Testing", len(splits.test)) as advance:
                comparison = report.write_results(test, real_photos, output, cache, advance)
            print(as_document(comparison, "text"), end="")
            run.say(f"the report is {results[-1]}")
    common.exit_if_failed(failed, failed + len(splits.train) + len(splits.validation) + len(splits.test))
