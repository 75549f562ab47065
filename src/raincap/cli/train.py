"""`raincap train`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from raincap.cli import common
from raincap.cli import training_options as shared
from raincap.errors import UsageError
from raincap.media.files import find_images

if TYPE_CHECKING:
    from raincap.training.loop import RunOptions
    from raincap.training.recipe import Recipe


class StageChoice(StrEnum):
    TARGET = "target"
    RESTORER = "restorer"
    SOURCE = "source"
    MATCH = "match"
    STYLE = "style"
    JOINT = "joint"


_FROM_CAPTIONS = (StageChoice.TARGET, StageChoice.STYLE, StageChoice.JOINT)


def train(
    stage: Annotated[
        StageChoice,
        typer.Argument(
            help="restorer, then match, then style. joint trains those of a finished model on together. "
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
        Path | None,
        typer.Option(metavar="FILE|DIR", help="A captioned set, of which the training split is used."),
    ] = None,
    changes: shared.Changes = None,
    steps: shared.Steps = None,
    minutes: shared.Minutes = None,
    workers: shared.Workers = 0,
    checkpoint_seconds: Annotated[float, typer.Option(min=0, help="Time between checkpoints.")] = 60,
    restart: Annotated[bool, typer.Option("--restart", help="Discard this stage and train it anew.")] = False,
) -> None:
    """Train one stage of a model. Run the same command again to resume it."""
    from raincap.training.recipe import read_recipe

    if stage in _FROM_CAPTIONS and (pairs or not captions):
        raise UsageError(f"The {stage.value} stage learns from captions. Give --captions, and no --pairs.")
    if bool(pairs) == bool(images or captions):
        raise UsageError("Give either clean photos (--images or --captions) or --pairs.")
    plan = read_recipe(recipe, changes or (), steps)
    common.check_outputs([output / "raincap.json"], [], overwrite=True)
    with shared.run_options(minutes, workers, checkpoint_seconds, restart) as options:
        if captions and stage in _FROM_CAPTIONS:
            finished, failed, total = _train_on_captions(stage, plan, captions, images, output, options)
        else:
            finished, failed, total = _train_on_pairs(stage, plan, images, pairs, captions, output, options)
    shared.say(f"{stage.value}: trained, in {output}" if finished else shared.PAUSED)
    common.exit_if_failed(failed, total)


def _train_on_captions(
    stage: StageChoice, recipe: "Recipe", captions: Path, images: Path | None, output: Path, options: "RunOptions"
) -> tuple[bool, int, int]:
    """Whether it finished, the photos that were unreadable, and the photos in all."""
    from raincap.training.runs import train_joint, train_style, train_target

    splits, failed = shared.readable_splits(captions, images, recipe, with_test=False)
    if stage == StageChoice.TARGET:
        finished = train_target(recipe, splits.train, splits.validation, output, options)
    else:
        run = train_style if stage == StageChoice.STYLE else train_joint
        finished = run(recipe, [*splits.train, *splits.validation], output, options)
    return finished, failed, failed + len(splits.train) + len(splits.validation)


def _train_on_pairs(
    stage: StageChoice,
    recipe: "Recipe",
    images: Path | None,
    stored: Path | None,
    captions: Path | None,
    output: Path,
    options: "RunOptions",
) -> tuple[bool, int, int]:
    from raincap.datasets.pairs import Pairs, RainedOn
    from raincap.training.runs import train_match, train_restorer
    from raincap.weather.presets import find_preset

    pairs: Pairs
    if stored:
        from raincap.datasets.stored_pairs import open_pairs

        pairs, failed = open_pairs(stored), 0
    elif captions:
        splits, failed = shared.readable_splits(captions, images, recipe, with_test=False)
        pairs = RainedOn([item.path for item in splits.train], find_preset(recipe.weather))
    else:
        photos = find_images([images] if images else [])
        pairs = RainedOn(shared.readable(photos), find_preset(recipe.weather))
        failed = len(photos) - len(pairs.photos)
    if stage == StageChoice.RESTORER:
        finished = train_restorer(recipe, pairs, output, options)
    else:
        finished = train_match(recipe, pairs, output, options, restore=stage == StageChoice.MATCH)
    return finished, failed, failed + len(pairs.photos)
