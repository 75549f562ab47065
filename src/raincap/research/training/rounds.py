"""A recipe of several rounds, each of which makes a model from those of earlier rounds."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from raincap.datasets.captions import CaptionedImage, Splits
from raincap.errors import RaincapError, TrainingError, UsageError
from raincap.model.folder import MANIFEST, ModelFolder
from raincap.model.settings import Settings
from raincap.networks.stored_weights import arrays_of, load_stage
from raincap.research.training.blending import average_into
from raincap.research.training.driver import Driver, RunOptions
from raincap.research.training.job import copy_stages
from raincap.research.training.recipe import MixSchedule, Round, Schedule, Stages
from raincap.research.training.sightings import Sightings
from raincap.research.training.styling import smolvlm_of
from raincap.research.training.trainers import check_recipe, in_turn, train_all

_STARTS = ("start_from", "average_with")  # the keys that name a model
_Settings = TypeVar("_Settings", bound=Settings)


def train_rounds(
    rounds: Mapping[str, Round], splits: Splits, output: Path, options: RunOptions, begin: Callable[[str], None]
) -> bool:
    """The last round's model is `output`, and the others are kept inside it. False if the time ran out first."""
    kept = output / "runs" / "rounds"
    if options.restart:
        raise UsageError(f"To train a round anew, delete its folder in {kept}, and what the later rounds made.")
    if (output / MANIFEST).exists() and not kept.is_dir():
        raise UsageError(f"{output} holds another model. Choose another --output.")
    folders: dict[str, Path] = {}
    runs = []
    for number, (name, given) in enumerate(rounds.items(), 1):
        try:
            recipe, photos = _placed(given, folders), _photos_for(given, splits)
        except RaincapError as error:
            raise TrainingError(f"round {name}: {error}") from error
        folders[name] = output if number == len(rounds) else kept / name
        runs.append(partial(_run, recipe, photos, folders[name], partial(begin, name)))
    kept.mkdir(parents=True, exist_ok=True)
    return in_turn(runs, options)


def _run(recipe: Round, photos: Splits, output: Path, begin: Callable[[], None], options: RunOptions) -> bool:
    begin()
    if not (recipe.start_from and recipe.average_with):
        return train_all(recipe, photos, output, options)
    start, other = ModelFolder.find(recipe.start_from), ModelFolder.find(recipe.average_with)
    write = partial(_write_mean, start, other, output, getattr(torch, recipe.store_as))
    Driver(output, recipe.seed, recipe.weather, options).once(write)
    return True


def _write_mean(start: ModelFolder, other: ModelFolder, output: Path, dtype: torch.dtype) -> None:
    """The mean of two rounds often captions better than either (Wortsman et al., 2022)."""
    backbone = smolvlm_of(start.manifest)
    style, theirs = backbone.new_style(), backbone.new_style()
    load_stage(start, "style", style)
    load_stage(other, "style", theirs)
    average_into(style, theirs)
    copy = copy_stages(start, start.manifest.stages, ModelFolder(output, start.manifest))
    copy.save(arrays_of(style, dtype), "style", other.manifest.stages["style"])


def _placed(settings: _Settings, folders: Mapping[str, Path]) -> _Settings:
    """With each earlier round's name replaced by its folder. Any other model that it names must exist."""
    changes: dict[str, object] = {}
    for key, value in settings:
        if key in _STARTS and value in folders:
            changes[key] = str(folders[value])
        elif key in _STARTS and value:
            ModelFolder.find(value)
        elif isinstance(value, Stages | Schedule):
            changes[key] = _placed(value, folders)
    return settings.model_copy(update=changes)


def _photos_for(recipe: Round, splits: Splits) -> Splits:
    """Also refuse now what would stop this round, hours into the run."""

    def kept(items: list[CaptionedImage]) -> list[CaptionedImage]:
        return [item for item in items if all(item.extra.get(key) in among for key, among in recipe.only.items())]

    photos = Splits(kept(splits.train), kept(splits.validation), [])
    if not photos.train:
        raise TrainingError(f"No training photo has {recipe.only}.")
    if not recipe.average_with:
        check_recipe(recipe)
    for _, section in recipe.train:
        if isinstance(section, MixSchedule) and section.mix:
            Sightings.mixed(photos, section, recipe.seed)
    return photos
