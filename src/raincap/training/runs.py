"""Training one stage of a model folder: what it starts from, and what learns."""

from collections.abc import Sequence
from pathlib import Path

import torch

from raincap.datasets.captions import CaptionedImage
from raincap.datasets.pairs import Pairs
from raincap.errors import TrainingError
from raincap.models.adapters import carry_over
from raincap.models.backbone import load_backbone
from raincap.models.encoders import NewEncoder
from raincap.models.folder import ModelFolder, StageName, fingerprint
from raincap.models.restorer import build_restorer
from raincap.training.job import Job, digest
from raincap.training.joint import JointStage
from raincap.training.loop import RunOptions
from raincap.training.matching import MatchStage
from raincap.training.recipe import Recipe
from raincap.training.restoring import RestorerStage
from raincap.training.styling import SeenInWeather, StyleStage
from raincap.weather.presets import find_preset


def train_restorer(recipe: Recipe, pairs: Pairs, output: Path, options: RunOptions) -> bool:
    """Train the restorer into the model folder `output`. Like the others, False if it paused unfinished."""
    job = Job("restorer", recipe, output, options)
    restorer = build_restorer(recipe.restorer)
    if job.schedule.start_from:
        ModelFolder.find(job.schedule.start_from).load_into(restorer, "restorer")
    finished = job.run("restorer", RestorerStage(restorer, pairs, job.schedule), pairs.photos)
    job.save(restorer)
    return finished


def train_match(recipe: Recipe, pairs: Pairs, output: Path, options: RunOptions, *, restore: bool = True) -> bool:
    """Train the proposed encoder from the folder's restorer; or, with `restore` off, NIC_S."""
    job = Job("match" if restore else "source", recipe, output, options)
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
    job = Job("target", recipe, output, options)
    training = training[: job.schedule.photos]
    vocabulary = Vocabulary.of((caption for item in training for caption in item.captions), settings.min_count)
    backbone = AttendTell(settings, vocabulary).to(job.accelerator.device)
    stage = DecoderStage(backbone, training, validation, job.schedule)
    photos, builds_on = [item.path for item in stage.items], [digest([item.captions for item in training])]
    if job.schedule.cache_features and job.state_of("target", stage, photos, builds_on).step < job.schedule.steps:
        stage.store = FeatureStore(output / "runs" / "features", backbone, photos)
        if not stage.store.fill(job.accelerator, job.deadline, options.on_cache):
            return False
    finished = job.run("target", stage, photos, builds_on)
    if finished and job.schedule.tune:
        tuning = TuningStage(backbone, training, validation, job.schedule.tune)
        finished = job.run("target-tune", tuning, photos, [digest(job.state.identity)])
    job.save(backbone, vocabulary=vocabulary.words)
    return finished


def train_style(recipe: Recipe, items: Sequence[CaptionedImage], output: Path, options: RunOptions) -> bool:
    """Teach the decoder the manner of these captions, from the features that the folder's `matched` gives."""
    job = Job("style", recipe, output, options)
    store = SeenInWeather(job.folder, [item.path for item in items], job.schedule, recipe.weather, recipe.seed)
    if not store.fill(job.accelerator, job.deadline, options.on_cache):
        return False
    backbone = load_backbone(job.folder, job.schedule.speeds[0])
    torch.manual_seed(recipe.seed)
    stage = StyleStage(backbone, [item.captions for item in items], store, job.schedule)
    builds_on = [store.identity, digest([item.captions for item in items]), repr(recipe.backbone)]
    finished = job.run("style", stage, [item.path for item in items], builds_on)
    job.save(stage.trained)
    return finished


def train_joint(recipe: Recipe, items: Sequence[CaptionedImage], output: Path, options: RunOptions) -> bool:
    """Train another model's `matched` and style on together, into `output`. Its other stages come along."""
    section = recipe.train.joint
    if section and ModelFolder.find(section.start_from).path.resolve() == output.resolve():
        raise TrainingError(f"{output} is the model to start from, which must stay as it is. Use another --output.")
    job = Job("match", recipe, output, options, run_name="joint", also=("style",))
    start = ModelFolder.find(job.schedule.start_from)
    earlier, backbone = load_backbone(start), load_backbone(job.folder, "balanced")
    torch.manual_seed(recipe.seed)
    encoder, style = NewEncoder(build_restorer(recipe.restorer), backbone.new_source()), backbone.new_style()
    if earlier.encoder_id != backbone.encoder_id or start.manifest.restorer != recipe.restorer:
        raise TrainingError(f"{start.path} has another backbone or restorer than this recipe.")
    if backbone.settings.strength != 1:
        raise TrainingError("The joint stage trains the adapters as they are used. Set backbone.strength to 1.")

    def inherit(weights: NewEncoder, name: StageName) -> NewEncoder:
        stored = NewEncoder(weights.restorer, earlier.new_source())
        start.load_into(stored, name)
        carry_over(stored.source, weights.source, earlier.settings.strength)
        return stored

    builds_on = [backbone.encoder_id, fingerprint(inherit(encoder, "match")), digest([item.captions for item in items])]
    if start.has("style"):
        carry_over(earlier.get_submodule("style"), style)
    stage = JointStage(encoder, style, backbone, items, find_preset(recipe.weather), job.schedule)
    finished = job.run("joint", stage, [item.path for item in items], builds_on)
    job.save(encoder)
    job.save(style, "style")
    if start.has("restorer") and not job.folder.has("restorer"):
        start.load_into(restorer := build_restorer(recipe.restorer), "restorer")
        job.save(restorer, "restorer", start.manifest.stages["restorer"])
    if start.has("source") and not job.folder.has("source"):
        inherit(source := NewEncoder(None, backbone.new_source()), "source")
        job.save(source, "source", start.manifest.stages["source"])
    return finished
