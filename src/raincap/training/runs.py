"""Training one stage of a model folder: where it starts from, whether it may resume, and what it saves."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from raincap.datasets.captions import CaptionedImage
from raincap.datasets.pairs import Pairs
from raincap.errors import TrainingError
from raincap.models.backbone import load_backbone
from raincap.models.encoders import NewEncoder
from raincap.models.folder import MANIFEST, Manifest, ModelFolder, StageName, StageRecord, fingerprint
from raincap.models.restorer import build_restorer
from raincap.models.settings import ModelSettings
from raincap.training.checkpoint import RunState, checkpoint_file, resume_or_start
from raincap.training.loop import RunOptions, run, start_accelerator
from raincap.training.matching import MatchStage
from raincap.training.recipe import Recipe
from raincap.training.restoring import RestorerStage
from raincap.training.stage import Stage
from raincap.training.styling import SeenInWeather, StyleStage

# The settings that each stage's weights depend on.
_SHAPED_BY: dict[StageName, tuple[str, ...]] = {
    "target": ("backbone",),
    "restorer": ("restorer",),
    "source": ("backbone",),
    "match": ("backbone", "restorer"),
    "style": ("backbone",),
}


def train_restorer(recipe: Recipe, pairs: Pairs, output: Path, options: RunOptions) -> bool:
    """Train the restorer into the model folder `output`. Like the others, False if it paused unfinished."""
    job = _Job("restorer", recipe, output, options)
    restorer = build_restorer(recipe.restorer)
    if job.schedule.start_from:
        ModelFolder.find(job.schedule.start_from).load_into(restorer, "restorer")
    finished = job.run("restorer", RestorerStage(restorer, pairs, job.schedule), pairs.photos)
    job.save(restorer)
    return finished


def train_match(recipe: Recipe, pairs: Pairs, output: Path, options: RunOptions, *, restore: bool = True) -> bool:
    """Train the proposed encoder from the folder's restorer; or, with `restore` off, NIC_S."""
    job = _Job("match" if restore else "source", recipe, output, options)
    restorer = build_restorer(recipe.restorer) if restore else None
    if restorer:
        job.folder.load_into(restorer, "restorer")
    backbone = load_backbone(job.folder, "balanced" if job.schedule.int8 else "accurate")
    torch.manual_seed(recipe.seed)
    encoder = NewEncoder(restorer, backbone.new_source())
    if job.schedule.start_from:
        earlier = NewEncoder(build_restorer(recipe.restorer) if restore else None, encoder.source)
        ModelFolder.find(job.schedule.start_from).load_into(earlier, job.name)
    builds_on = [backbone.encoder_id, fingerprint(restorer) if restorer else ""]
    finished = job.run(job.name, MatchStage(encoder, backbone, pairs, job.schedule), pairs.photos, builds_on)
    job.save(encoder)
    return finished


def train_target(
    recipe: Recipe,
    training: Sequence[CaptionedImage],
    validation: Sequence[CaptionedImage],
    output: Path,
    options: RunOptions,
) -> bool:
    """Train the attend-and-tell decoder on clean photos, then tune the encoder with it."""
    from raincap.models.attend_tell import AttendTell
    from raincap.models.vocabulary import Vocabulary
    from raincap.training.captioning import DecoderStage, TuningStage
    from raincap.training.feature_store import FeatureStore

    settings = recipe.backbone
    if settings.kind != "attend-tell":
        raise TrainingError(f"{settings.name} is trained already. Only an attend-tell backbone has a target stage.")
    job = _Job("target", recipe, output, options)
    training = training[: job.schedule.photos]
    vocabulary = Vocabulary.of((caption for item in training for caption in item.captions), settings.min_count)
    backbone = AttendTell(settings, vocabulary).to(job.accelerator.device)
    stage = DecoderStage(backbone, training, validation, job.schedule)
    photos, builds_on = [item.path for item in stage.items], [_digest([item.captions for item in training])]
    if job.schedule.cache_features and job.state_of("target", stage, photos, builds_on).step < job.schedule.steps:
        stage.store = FeatureStore(output / "runs" / "features", backbone, photos)
        if not stage.store.fill(job.accelerator, job.deadline, options.on_cache):
            return False
    finished = job.run("target", stage, photos, builds_on)
    if finished and job.schedule.tune:
        tuning = TuningStage(backbone, training, validation, job.schedule.tune)
        finished = job.run("target-tune", tuning, photos, [_digest(job.state.identity)])
    job.save(backbone, vocabulary=vocabulary.words)
    return finished


def train_style(recipe: Recipe, items: Sequence[CaptionedImage], output: Path, options: RunOptions) -> bool:
    """Teach the decoder the manner of these captions, from the features that the folder's `matched` gives."""
    job = _Job("style", recipe, output, options)
    store = SeenInWeather(job.folder, [item.path for item in items], job.schedule, recipe.weather, recipe.seed)
    if not store.fill(job.accelerator, job.deadline, options.on_cache):
        return False
    backbone = load_backbone(job.folder, job.schedule.speeds[0])
    torch.manual_seed(recipe.seed)
    stage = StyleStage(backbone, [item.captions for item in items], store, job.schedule)
    builds_on = [store.identity, _digest([item.captions for item in items]), repr(recipe.backbone)]
    finished = job.run("style", stage, [item.path for item in items], builds_on)
    job.save(stage.trained)
    return finished


class _Job:
    """One stage's runs of the loop, and the weights file that they end in."""

    def __init__(self, name: StageName, recipe: Recipe, output: Path, options: RunOptions) -> None:
        self.name, self.recipe, self.options = name, recipe, options
        self.schedule: Any = getattr(recipe.train, name)
        if self.schedule is None:
            raise TrainingError(f"The recipe has no [train.{name}] section.")
        self.folder = _folder_for(name, recipe, output)
        if self.folder.has(name) and not checkpoint_file(output, name).exists() and not options.restart:
            raise TrainingError(f"{self.folder.weights_file(name)} exists. Pass --restart to replace it.")
        self.deadline = None if options.minutes is None else time.monotonic() + 60 * options.minutes
        self.accelerator = start_accelerator()
        self.steps = 0
        if options.restart:
            if self.accelerator.is_main_process:
                for run_name in (name, f"{name}-tune"):
                    checkpoint_file(output, run_name).unlink(missing_ok=True)
            self.accelerator.wait_for_everyone()
        torch.manual_seed(recipe.seed)

    def state_of(self, run_name: str, stage: Stage, photos: Sequence[Path], builds_on: Sequence[str]) -> RunState:
        identity = {
            "seed": self.recipe.seed,
            "weather": None if self.name == "target" else self.recipe.weather,
            **stage.schedule.model_dump(mode="json", exclude={"tune", "validate_every"}),
            **{part: self.recipe.shape(part) for part in _SHAPED_BY[self.name]},
            "the photos": _digest([photo.name for photo in photos]),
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

    def save(self, weights: nn.Module, **fields: Any) -> None:
        if self.accelerator.is_main_process:
            record = StageRecord(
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
            manifest = _folder_for(self.name, self.recipe, self.folder.path).manifest.model_copy(update=fields)
            ModelFolder(self.folder.path, manifest).save(
                weights, self.name, record, getattr(torch, self.recipe.store_as)
            )
        self.accelerator.wait_for_everyone()


def _folder_for(name: StageName, recipe: Recipe, output: Path) -> ModelFolder:
    """The folder with the recipe's settings, provided that its other stages still fit them."""
    settings = {key: getattr(recipe, key) for key in ModelSettings.model_fields}
    if not (output / MANIFEST).exists():
        return ModelFolder(output, Manifest(**settings))
    manifest = ModelFolder.open(output).manifest
    for other in manifest.stages.keys() - {name}:
        for part in _SHAPED_BY[other]:
            if manifest.shape(part) != recipe.shape(part):
                raise TrainingError(
                    f"{output}: its {other} stage was trained with other [{part}] settings than this recipe's. "
                    "Use the same settings, or another --output."
                )
    return ModelFolder(output, manifest.model_copy(update=settings))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
