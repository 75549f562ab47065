"""`raincap train`, and the options that `reproduce` and `adapt` share with it."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from raincap.cli import common
from raincap.errors import UsageError

_RECIPES = ", ".join(sorted(file.stem for file in Path(__file__).parents[1].glob("recipes/*.toml")))

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help=f"A TOML file, or one of: {_RECIPES}.")]
Changes = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a recipe key, such as seed=1.")
]
Steps = Annotated[int | None, typer.Option(min=1, help="At most this many steps a stage, for a trial run.")]
Minutes = Annotated[float | None, typer.Option(min=0, help="Pause training after this long.")]
Workers = Annotated[int, typer.Option(min=0, help="Extra threads that read photos and make the rain.")]


StageChoice = Literal[
    "target", "restorer", "source", "match", "style", "joint", "gate", "detr", "detector", "reader", "all"
]


def train(
    stage: Annotated[
        StageChoice,
        typer.Argument(
            help="all trains each stage of the recipe in turn. "
            "joint trains match and style on together. "
            "source matches with no restorer. target trains an attend-and-tell captioner."
        ),
    ],
    recipe: RecipeName = "scratch",
    *,
    output: Annotated[Path, typer.Option(metavar="DIR", help="The model folder, shared by all stages.")],
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Clean photos. The rain is made on the fly.")
    ] = None,
    pairs: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Instead: a set from `synth`, or input/ and target/.")
    ] = None,
    captions: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE|DIR", help="A captioned set, whose training split is used. Repeat it for several."),
    ] = None,
    changes: Changes = None,
    steps: Steps = None,
    minutes: Minutes = None,
    workers: Workers = 0,
    checkpoint_seconds: Annotated[
        float | None, typer.Option(min=0, help="Time between checkpoints.", show_default="60, or more for large ones")
    ] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Discard this stage and train it anew.")] = False,
) -> None:
    """Train one stage of a model, or all of them. Run the same command again to resume it."""
    from raincap.research.training.recipe import FROM_PAIRS, read_recipe

    if stage not in FROM_PAIRS and (pairs or not captions):
        raise UsageError(f"The {stage} stage learns from captions. Give --captions, and no --pairs.")
    if bool(pairs) == bool(images or captions):
        raise UsageError("Give either clean photos (--images or --captions) or --pairs.")
    plan = read_recipe(recipe, changes or (), steps)
    common.check_outputs([output / "raincap.json"], [], overwrite=True)
    from raincap.cli import training_run as run  # These import torch, so a fault in the recipe is named first.
    from raincap.research.training.trainers import train_all, train_stage

    with (
        run.locked_model(output, stage),
        run.run_options(minutes, workers, checkpoint_seconds, restart) as options,
    ):
        if captions:
            splits, failed = run.readable_splits(captions, images, plan, with_test=False)
            train_on = train_all if stage == "all" else partial(train_stage, stage)
            usable, finished = len(splits.train) + len(splits.validation), train_on(plan, splits, output, options)
        else:
            photos, failed = run.readable_pairs(images, pairs, plan)
            usable, finished = len(photos.photos), train_stage(stage, plan, photos, output, options)
    run.say(f"{stage}: trained, in {output}" if finished else run.paused(restart))
    common.exit_if_failed(failed, failed + usable)
