"""`raincap train`."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from raincap.cli import common
from raincap.cli import training_options as shared
from raincap.errors import UsageError
from raincap.media.files import find_images

if TYPE_CHECKING:
    from raincap.research.training.loop import RunOptions
    from raincap.research.training.recipe import Recipe


class StageChoice(StrEnum):
    TARGET = "target"
    RESTORER = "restorer"
    SOURCE = "source"
    MATCH = "match"
    STYLE = "style"
    JOINT = "joint"
    GATE = "gate"
    READER = "reader"
    ALL = "all"


_FROM_PAIRS = (StageChoice.RESTORER, StageChoice.MATCH, StageChoice.SOURCE)


def train(
    stage: Annotated[
        StageChoice,
        typer.Argument(
            help="all trains each stage of the recipe in turn: restorer, match, gate, style, reader. "
            "joint trains a finished model's match and style on together. "
            "source matches with no restorer. target trains an attend-and-tell captioner."
        ),
    ],
    recipe: shared.RecipeName = "default",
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
    changes: shared.Changes = None,
    steps: shared.Steps = None,
    minutes: shared.Minutes = None,
    workers: shared.Workers = 0,
    checkpoint_seconds: Annotated[float, typer.Option(min=0, help="Time between checkpoints.")] = 60,
    restart: Annotated[bool, typer.Option("--restart", help="Discard this stage and train it anew.")] = False,
) -> None:
    """Train one stage of a model, or all of them. Run the same command again to resume it."""
    from raincap.research.training.recipe import read_recipe

    if stage not in _FROM_PAIRS and (pairs or not captions):
        raise UsageError(f"The {stage.value} stage learns from captions. Give --captions, and no --pairs.")
    if bool(pairs) == bool(images or captions):
        raise UsageError("Give either clean photos (--images or --captions) or --pairs.")
    plan = read_recipe(recipe, changes or (), steps)
    common.check_outputs([output / "raincap.json"], [], overwrite=True)
    with (
        shared.locked_model(output, stage.value),
        shared.run_options(minutes, workers, checkpoint_seconds, restart) as options,
    ):
        if captions:
            sets = [captions] if isinstance(captions, Path) else captions
            finished, failed, total = _train_on_captions(stage, plan, sets, images, output, options)
        else:
            finished, failed, total = _train_on_pairs(stage, plan, images, pairs, output, options)
    shared.say(f"{stage.value}: trained, in {output}" if finished else shared.PAUSED)
    common.exit_if_failed(failed, total)


def _train_on_captions(
    stage: StageChoice, recipe: "Recipe", sets: list[Path], images: Path | None, output: Path, options: "RunOptions"
) -> tuple[bool, int, int]:
    """Whether it finished, the photos that were unreadable, and the photos in all."""
    from raincap.datasets.captions import Splits
    from raincap.research.training.runs import train_all, train_stage

    splits, failed = Splits([], [], []), 0
    for source in sets:
        more, unreadable = shared.readable_splits(source, images, recipe, with_test=False)
        splits, failed = Splits(splits.train + more.train, splits.validation + more.validation, []), failed + unreadable
    run = train_all if stage == StageChoice.ALL else partial(train_stage, stage.value)
    return run(recipe, splits, output, options), failed, failed + len(splits.train) + len(splits.validation)


def _train_on_pairs(
    stage: StageChoice, recipe: "Recipe", images: Path | None, stored: Path | None, output: Path, options: "RunOptions"
) -> tuple[bool, int, int]:
    from raincap.datasets.pairs import Pairs, RainedOn, open_pairs
    from raincap.research.training.runs import FROM_PAIRS
    from raincap.weather.presets import find_preset

    pairs: Pairs
    if stored:
        pairs, failed = open_pairs(stored), 0
    else:
        photos = find_images([images] if images else [])
        pairs = RainedOn(shared.readable(photos), find_preset(recipe.weather))
        failed = len(photos) - len(pairs.photos)
    return FROM_PAIRS[stage.value](recipe, pairs, output, options), failed, failed + len(pairs.photos)
