"""One stage in a model folder: whether it may start or resume there, and what it saves."""

import hashlib
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from raincap.errors import TrainingError
from raincap.model.folder import MANIFEST, Manifest, ModelFolder, StageName, StageRecord
from raincap.model.settings import ModelSettings
from raincap.research.training.checkpoint import RunState, checkpoint_file, resume_or_start
from raincap.research.training.loop import RunOptions, run, start_accelerator
from raincap.research.training.recipe import Recipe
from raincap.research.training.stage import Stage

# The settings that each stage's weights depend on.
_SHAPED_BY: dict[StageName, tuple[str, ...]] = {
    "target": ("backbone",),
    "restorer": ("restorer",),
    "source": ("backbone",),
    "match": ("backbone", "restorer"),
    "gate": ("restorer",),
    "style": ("backbone",),
    "reader": ("backbone", "reader"),
}
# Settings that can change with no new training, but that were chosen for a stage. Training another leaves them alone.
_DECODING = {"prompt", "opening", "max_tokens", "beam", "length_penalty"}
_CHOSEN_FOR: dict[StageName, set[str]] = {
    "target": _DECODING,
    "match": {"strength", "keep", "clear_below"},
    "style": _DECODING | {"style_rank", "style_blocks", "answers", "confidence"},
}


class Job:
    """One stage's runs of the loop, and the weights file that they end in."""

    def __init__(
        self,
        name: StageName,
        recipe: Recipe,
        output: Path,
        options: RunOptions,
        run_name: str = "",
        also: Sequence[StageName] = (),
        goes_on: bool = False,
    ) -> None:
        """`run_name` is the recipe's section, if not `name`. `also` names the other weights that it replaces.

        With `goes_on`, it starts from the weights that it replaces, so they are not lost.
        """
        self.name, self.recipe, self.options, run_name = name, recipe, options, run_name or name
        self.schedule: Any = getattr(recipe.train, run_name)
        if self.schedule is None:
            raise TrainingError(f"The recipe has no [train.{run_name}] section.")
        self.replaces = {name, *also}
        self.accelerator = start_accelerator()
        if recipe.start_from and self.accelerator.is_main_process and not (output / MANIFEST).exists():
            _inherit(ModelFolder.find(recipe.start_from), recipe, output)
        self.accelerator.wait_for_everyone()
        self.folder = _folder_for(self.replaces, recipe, output)
        for each in () if goes_on else (name, *also):
            if self.folder.has(each) and not checkpoint_file(output, run_name).exists() and not options.restart:
                raise TrainingError(f"{self.folder.weights_file(each)} exists. Pass --restart to replace it.")
        self.deadline = None if options.minutes is None else time.monotonic() + 60 * options.minutes
        self.steps = 0
        if options.restart:
            if self.accelerator.is_main_process:
                for run_part in (run_name, f"{run_name}-tune"):
                    checkpoint_file(output, run_part).unlink(missing_ok=True)
            self.accelerator.wait_for_everyone()
        torch.manual_seed(recipe.seed)

    def state_of(self, run_name: str, stage: Stage, photos: Sequence[Path], builds_on: Sequence[str]) -> RunState:
        identity = {
            "seed": self.recipe.seed,
            "weather": None if self.name == "target" else self.recipe.weather,
            **stage.schedule.model_dump(mode="json", exclude={"tune", "validate_every"}),
            **{part: self.recipe.shape(part) for part in _SHAPED_BY[self.name]},
            "the photos": digest([photo.name for photo in photos]),
            "what it builds on": list(builds_on),
        }
        return resume_or_start(checkpoint_file(self.folder.path, run_name), identity)

    def run(self, run_name: str, stage: Stage, photos: Sequence[Path], builds_on: Sequence[str] = ()) -> bool:
        self.state, self.photos = (
            self.state_of(run_name, stage, photos, builds_on),
            stage.count(validation=False),
        )
        self.accelerator.wait_for_everyone()  # Every process has read the folder before the first writes to it.
        minutes = None if self.deadline is None else (self.deadline - time.monotonic()) / 60
        checkpoint = checkpoint_file(self.folder.path, run_name)
        run(
            stage,
            self.state,
            checkpoint,
            self.recipe.seed,
            replace(self.options, minutes=minutes),
            self.accelerator,
        )
        self.steps += self.state.step
        return self.state.step == stage.schedule.steps

    def save(
        self, weights: nn.Module, name: StageName | None = None, record: StageRecord | None = None, **fields: Any
    ) -> None:
        """By default, as the job's own stage and with the record of its runs. `fields` go into the manifest."""
        if self.accelerator.is_main_process:
            record = record or StageRecord(
                steps=self.steps,
                photos=self.photos,
                recipe={
                    "seed": self.recipe.seed,
                    "weather": self.recipe.weather,
                    **self.schedule.model_dump(mode="json"),
                },
                validation=self.state.history[-1].validation if self.state.history else {},
            )
            # Read again, as another stage may have finished meanwhile.
            manifest = _folder_for(self.replaces, self.recipe, self.folder.path).manifest.model_copy(update=fields)
            ModelFolder(self.folder.path, manifest).save(
                weights, name or self.name, record, getattr(torch, self.recipe.store_as)
            )
        self.accelerator.wait_for_everyone()

    def take(self, other: ModelFolder, name: StageName) -> None:
        """Copy a stage of another model, with the settings that it was trained with."""
        if self.accelerator.is_main_process:
            folder = ModelFolder.open(self.folder.path).with_stage_of(other, name)
            reader = other.manifest.reader if name == "reader" else folder.manifest.reader
            ModelFolder(folder.path, folder.manifest.model_copy(update={"reader": reader})).write_manifest()
        self.accelerator.wait_for_everyone()


def _inherit(start: ModelFolder, recipe: Recipe, output: Path) -> None:
    """Begin a folder with the stages of `start` that the recipe does not train."""
    trained = {name for name, section in recipe.train if section}
    if "joint" in trained:
        return  # That stage refits them to the recipe's ranks as it takes them.
    stages = [stage for stage in start.manifest.stages if stage not in trained]
    _require_fit(start, stages, recipe, "Use the same settings.")
    folder = ModelFolder(output, Manifest(**_settings(recipe), vocabulary=start.manifest.vocabulary))
    for stage in stages:
        folder = folder.with_stage_of(start, stage)
    folder.write_manifest()


def _folder_for(replaced: set[StageName], recipe: Recipe, output: Path) -> ModelFolder:
    """The folder with the recipe's settings, but for those of its other stages, which must still fit."""
    settings = _settings(recipe)
    if not (output / MANIFEST).exists():
        return ModelFolder(output, Manifest(**settings))
    folder = ModelFolder.open(output)
    manifest, others = folder.manifest, folder.manifest.stages.keys() - replaced
    _require_fit(folder, others, recipe, "Use the same settings, or another --output.")
    kept = {key for other in others for key in _CHOSEN_FOR.get(other, ())}
    settings |= {key: value for key, value in manifest if key in kept}
    settings["backbone"] = recipe.backbone.model_copy(update={k: v for k, v in manifest.backbone if k in kept})
    return ModelFolder(output, manifest.model_copy(update=settings))


def _settings(recipe: Recipe) -> dict[str, Any]:
    return {key: getattr(recipe, key) for key in ModelSettings.model_fields}


def _require_fit(folder: ModelFolder, stages: Iterable[StageName], recipe: Recipe, advice: str) -> None:
    for stage in stages:
        for part in _SHAPED_BY[stage]:
            if folder.manifest.shape(part) != recipe.shape(part):
                raise TrainingError(
                    f"{folder.path}: its {stage} stage was trained with other [{part}] settings than this recipe's. "
                    + advice
                )


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
