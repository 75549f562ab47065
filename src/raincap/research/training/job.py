"""One stage of a recipe in a model folder: whether it may start there, what it takes over, and what it saves."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, cast, get_args

import torch
from torch import nn

from raincap.errors import TrainingError
from raincap.model.folder import MANIFEST, Manifest, ModelFolder, StageName, StageRecord
from raincap.model.settings import ModelSettings
from raincap.networks.stored_weights import arrays_of
from raincap.research.training.checkpoint import checkpoint_file, digest, read_state
from raincap.research.training.driver import Driver, RunOptions
from raincap.research.training.recipe import FROM_PAIRS, Recipe
from raincap.research.training.stage import Stage
from raincap.system import hub

# The settings that each stage's weights depend on.
_SHAPED_BY: dict[StageName, tuple[str, ...]] = {
    "target": ("backbone",),
    "restorer": ("restorer",),
    "source": ("backbone",),
    "match": ("backbone", "restorer"),
    "detr": ("detector",),
    "gate": ("restorer",),
    "style": ("backbone",),
    "reader": ("backbone", "reader"),
    "detector": ("detector",),
}
# The settings that belong to one stage. They are copied with it, and training another leaves them alone.
_DECODING = {"prompt", "opening", "max_tokens", "beam", "length_penalty", "avoid"}
_CHOSEN_FOR: dict[StageName, set[str]] = {
    "target": _DECODING | {"vocabulary"},
    "match": {"strength", "keep", "clear_below"},
    "style": _DECODING | {"style_rank", "style_blocks", "answers", "confidence"},
    "reader": {"reader"},
    "detector": {"detector"},
}


def written_by(name: str) -> tuple[StageName, ...]:
    """The weights files that `raincap train NAME` writes."""
    several: dict[str, tuple[StageName, ...]] = {"all": get_args(StageName), "joint": ("match", "style")}
    return several.get(name, (cast(StageName, name),))


class Job(Driver):
    """The runs of the recipe's section `[train.NAME]`, and the weights that they end in."""

    def __init__(self, name: str, recipe: Recipe, output: Path, options: RunOptions) -> None:
        self.name, self.recipe, self.written = name, recipe, written_by(name)
        self.schedule: Any = getattr(recipe.train, name)
        if self.schedule is None:
            raise TrainingError(f"The recipe has no [train.{name}] section.")
        origin = name == "joint" and self.schedule.start_from
        if origin and ModelFolder.find(origin).path.resolve() == output.resolve():
            raise TrainingError(f"{output} is the model to start from, which must stay as it is. Use another --output.")
        super().__init__(output, recipe.seed, recipe.weather, options)
        self.recipe = recipe = self._pinned(recipe)
        self.dtype = getattr(torch, recipe.store_as)
        joint = recipe.train.joint
        # The joint stage takes from a start of its own, and refits as it does so.
        if recipe.start_from and not (joint and joint.start_from) and not (output / MANIFEST).exists():
            start = ModelFolder.find(recipe.start_from)
            stages = [stage for stage in start.manifest.stages if not getattr(recipe.train, stage)]
            _require_fit(start, stages, recipe, "Use the same settings.")
            self.take(start, stages)
        self.folder = self._open()
        trained = [stage for stage in self.written if self.folder.has(stage)]
        # These go on from the weights that they replace, so those are not lost.
        goes_on = joint and (name == "style" or (name == "joint" and not joint.start_from and trained == ["match"]))
        if options.restart:
            self.discard(name)
        elif trained and not goes_on and not checkpoint_file(output, name).exists():
            raise TrainingError(f"{self.folder.weights_file(trained[0])} exists. Pass --restart to replace it.")

    def identity(self, stage: Stage, photos: Sequence[Path], builds_on: Sequence[str]) -> dict[str, Any]:
        return {
            "seed": self.seed,
            "weather": None if self.name == "target" else self.weather,
            "depth": self.recipe.depth if self.name in FROM_PAIRS else None,
            **stage.schedule.model_dump(mode="json", exclude={"tune", "validate_every"}),
            **{part: self.recipe.shape(part) for part in _SHAPED_BY[self.written[0]]},
            "the photos": digest([photo.name for photo in photos]),
            "what it builds on": list(builds_on),
        }

    def run(self, run_name: str, stage: Stage, photos: Sequence[Path], builds_on: Sequence[str] = ()) -> bool:
        """Start or resume a run, and train. False if the time ran out first."""
        self.resume(run_name, stage, self.identity(stage, photos, builds_on))
        return self.train()

    def train(self, steps: int | None = None) -> bool:
        first, finished = self.state.step, super().train(steps)
        if finished and self.state.step > first:
            self.shrink_checkpoint()
        return finished

    def save(
        self, weights: nn.Module, name: StageName | None = None, record: StageRecord | None = None, **fields: Any
    ) -> None:
        """By default, as the job's own stage and with its record. `fields` go into the manifest."""
        arrays, record = arrays_of(weights, self.dtype), record or self.record(self.schedule)
        self.once(lambda: self._open(**fields).save(arrays, name or self.written[0], record))

    def take(self, start: ModelFolder, stages: Sequence[StageName]) -> None:
        """Those of `stages` that `start` has and the folder lacks."""

        def write() -> None:
            folder = self._open()
            copy_stages(start, [stage for stage in stages if start.has(stage) and not folder.has(stage)], folder)

        self.once(write)

    def _pinned(self, recipe: Recipe) -> Recipe:
        """The branch "main" moves. It becomes the revision that earlier work rests on, or else its commit."""
        earlier, checkpoint = [], checkpoint_file(self.output, self.name)
        if checkpoint.exists() and not self.options.restart:
            earlier.append(read_state(checkpoint).identity)
        if model := self.output if (self.output / MANIFEST).exists() else recipe.start_from:
            manifest = ModelFolder.find(model).manifest
            kept = [stage for stage in manifest.stages if not (self.options.restart and stage == self.name)]
            earlier.append({part: manifest.shape(part) for stage in kept for part in _SHAPED_BY[stage]})
        for part in ("backbone", "reader", "detector"):
            settings = getattr(recipe, part)
            used = [each[part]["revision"] for each in earlier if each.get(part, {}).get("name") == settings.name]
            if settings.revision == "main" and (used or part in _SHAPED_BY[self.written[0]]):
                tokenizer = getattr(settings, "kind", None) == "transformers"
                revision = used[0] if used else hub.commit_of_main(settings.name, tokenizer=tokenizer)
                recipe = recipe.model_copy(update={part: settings.model_copy(update={"revision": revision})})
        return recipe

    def _open(self, **fields: Any) -> ModelFolder:
        """The folder with the recipe's settings. It is read anew, as another stage may have finished meanwhile."""
        settings = {key: getattr(self.recipe, key) for key in ModelSettings.model_fields} | fields
        if not (self.output / MANIFEST).exists():
            return ModelFolder(self.output, Manifest(**settings))
        folder = ModelFolder.open(self.output)
        others = [stage for stage in folder.manifest.stages if stage not in self.written]
        _require_fit(folder, others, self.recipe, "Use the same settings, or another --output.")
        return ModelFolder(self.output, _with_chosen(folder.manifest.model_copy(update=settings), folder, others))


def copy_stages(start: ModelFolder, stages: Collection[StageName], folder: ModelFolder) -> ModelFolder:
    """Copy stages and their settings into `folder`. The manifest goes last, so it never names missing weights."""
    for stage in stages:
        folder = folder.with_stage_of(start, stage)
    return ModelFolder(folder.path, _with_chosen(folder.manifest, start, stages)).write_manifest()


def _with_chosen(manifest: Manifest, folder: ModelFolder, stages: Collection[StageName]) -> Manifest:
    """`manifest`, with the settings that belong to these stages of `folder`."""
    keys = {key for stage in stages for key in _CHOSEN_FOR.get(stage, ())}
    backbone = manifest.backbone.model_copy(update={k: v for k, v in folder.manifest.backbone if k in keys})
    return manifest.model_copy(update={"backbone": backbone, **{k: v for k, v in folder.manifest if k in keys}})


def _require_fit(folder: ModelFolder, stages: Collection[StageName], recipe: Recipe, advice: str) -> None:
    for stage in stages:
        for part in _SHAPED_BY[stage]:
            if part not in _CHOSEN_FOR.get(stage, ()) and folder.manifest.shape(part) != recipe.shape(part):
                raise TrainingError(
                    f"{folder.path}: its {stage} stage was trained with other [{part}] settings than this recipe's. "
                    + advice
                )
