"""A function for each stage of a recipe: what it starts from, and what learns. The table of them is at the end."""

from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch import nn

from raincap.datasets.captions import Splits
from raincap.datasets.labels import read_labels
from raincap.datasets.pairs import Pairs, RainedOn, StoredPair, StoredPairs
from raincap.errors import ModelError, TrainingError, UsageError
from raincap.model.detr import DetrFiles
from raincap.model.folder import MANIFEST, ModelFolder, StageName
from raincap.model.smolvlm import TextSizes
from raincap.networks.adapters import carry_over
from raincap.networks.backbone import Backbone, MatchedEncoder, load_backbone
from raincap.networks.restorer import build_restorer
from raincap.networks.smolvlm_backbone import SmolVLM
from raincap.networks.stored_weights import fingerprint, load_stage
from raincap.networks.vocabulary import Vocabulary
from raincap.research.training.checkpoint import checkpoint_file, digest, restore_checkpoint
from raincap.research.training.detecting import DetectorStage, DetrStates
from raincap.research.training.detr_stage import DetrStage
from raincap.research.training.driver import Driver, RunOptions
from raincap.research.training.gating import Clues, GateStage
from raincap.research.training.job import Job, written_by
from raincap.research.training.joint import JointStage
from raincap.research.training.mixture import Mixture, Sample
from raincap.research.training.pair_stages import MatchStage, RestorerStage
from raincap.research.training.reading import Embeddings, ReaderStage
from raincap.research.training.recipe import FROM_PAIRS, MixSchedule, Recipe
from raincap.research.training.styling import SceneFeatures, StyleStage, each_once, smolvlm_of
from raincap.weather.depth_sources import open_depth
from raincap.weather.presets import find_preset


def check_recipe(recipe: Recipe) -> None:
    """Refuse now what would otherwise stop the run after its first stages."""
    if not any(section for _, section in recipe.train):
        raise UsageError("The recipe has no [train.STAGE] section, so there is nothing to train.")
    if recipe.train.match and recipe.train.joint and recipe.train.joint.start_from:
        raise UsageError(
            "The recipe has both [train.match] and [train.joint], but the joint stage starts from another model's "
            "match and replaces this one's. Delete [train.match], or set start_from = '' in [train.joint]."
        )


def train_all(recipe: Recipe, splits: Splits, output: Path, options: RunOptions) -> bool:
    """Train each stage that the recipe has, in the minutes that are left. False if the time ran out first."""
    check_recipe(recipe)
    sections, started = {name: section for name, section in recipe.train if section}, monotonic()
    for section in sections.values():  # A part with no photos would stop the run hours from now.
        if isinstance(section, MixSchedule) and section.mix:
            Mixture.mixed(splits, section, recipe.seed)
    if options.restart:
        starts = [recipe.start_from, *(getattr(section, "start_from", None) for section in sections.values())]
        if any(ModelFolder.find(start).path.resolve() == output.resolve() for start in starts if start):
            raise TrainingError(f"{output} is the model to start from, which --restart would discard.")
        _discard(sections, Driver(output, recipe.seed, recipe.weather, options))
    for name in sections:
        minutes = None if options.minutes is None else options.minutes - (monotonic() - started) / 60
        if not train_stage(name, recipe, splits, output, replace(options, minutes=minutes)):
            return False
    return True


def _discard(stages: Collection[str], driver: Driver) -> None:
    """All at once, so that a run which pauses leaves none of the old stages for the next to find."""

    def forget() -> None:
        if (driver.output / MANIFEST).exists():
            old, gone = ModelFolder.open(driver.output), {each for name in stages for each in written_by(name)}
            kept = {name: record for name, record in old.manifest.stages.items() if name not in gone}
            ModelFolder(old.path, old.manifest.model_copy(update={"stages": kept})).write_manifest()

    driver.once(forget)
    for name in stages:
        driver.discard(name)


def train_stage(name: str, recipe: Recipe, photos: Splits | Pairs, output: Path, options: RunOptions) -> bool:
    """Train one stage into the model folder `output`. False if it paused unfinished.

    Given a captioned set that has no stored rain, the stages that learn from pairs make rain on its training photos.
    """
    job = Job(name, recipe, output, options)
    if name in FROM_PAIRS and isinstance(photos, Splits):
        clean = [item for item in photos.train if item.has(job.schedule.where)]
        if not clean:
            raise TrainingError(f"No training photo has {job.schedule.where}, which train.{name}.where asks for.")
        stored = [item for item in clean if isinstance(item, StoredPair)]
        photos = StoredPairs(stored) if stored == clean else rained_on([item.path for item in clean], recipe)
    return _TRAINERS[name](job, photos)


def rained_on(photos: Sequence[Path], recipe: Recipe) -> RainedOn:
    input_size = recipe.backbone.input_size if recipe.backbone.kind == "attend-tell" else None
    return RainedOn(photos, find_preset(recipe.weather), input_size, open_depth(recipe.depth, device="auto"))


def _train_restorer(job: Job, pairs: Pairs) -> bool:
    restorer = build_restorer(job.recipe.restorer)
    if job.schedule.start_from:
        load_stage(ModelFolder.find(job.schedule.start_from), "restorer", restorer)
    finished = job.run("restorer", RestorerStage(restorer, pairs, job.schedule), pairs.photos)
    job.save(restorer)
    return finished


def _train_match(job: Job, pairs: Pairs) -> bool:
    """The proposed encoder, from the folder's restorer; or, as the stage "source", NIC_S."""
    restorer = build_restorer(job.recipe.restorer) if job.name == "match" else None
    if restorer:
        load_stage(job.folder, "restorer", restorer)
    backbone = load_backbone(job.folder, "balanced" if job.schedule.int8 else "accurate")
    torch.manual_seed(job.seed)
    encoder = MatchedEncoder(restorer, backbone.new_source())
    if job.schedule.start_from:
        _start_from(ModelFolder.find(job.schedule.start_from), job, MatchedEncoder(deepcopy(restorer), encoder.source))
    if job.schedule.first_stages:
        if job.recipe.backbone.kind != "attend-tell":
            raise TrainingError("first_stages is for a ResNet. For this backbone, set backbone.blocks.")
        for late in list(encoder.source.get_submodule("stages").children())[job.schedule.first_stages :]:
            late.requires_grad_(False)
    stage = MatchStage(encoder, backbone, pairs, job.schedule, shown=2)
    builds_on = [backbone.encoder_id, fingerprint(restorer) if restorer else ""]
    state = job.resume(job.name, stage, job.identity(stage, pairs.photos, builds_on))
    if restorer and state.step == job.schedule.steps and checkpoint_file(job.output, "joint").exists():
        return True  # The joint stage has gone on from here, and its weights stay.
    finished = job.train()
    job.save(encoder)
    return finished


def _start_from(start: ModelFolder, job: Job, encoder: MatchedEncoder) -> None:
    start.weights(job.written[0])  # If they can be read, any fault is in the recipe.
    try:
        load_stage(start, job.written[0], encoder)
    except ModelError:
        raise TrainingError(
            f"{start.path} does not fit this recipe. Use the [restorer], and the backbone's rank and blocks, of its "
            f"{MANIFEST}."
        ) from None


def _train_target(job: Job, splits: Splits) -> bool:
    """The attend-and-tell decoder on clean photos, and then the encoder with it."""
    from raincap.networks.attend_tell import AttendTell  # Only this stage needs transformers, which is slow to import.
    from raincap.research.training.target_stage import DecoderStage, FeatureStore, TuningStage

    settings = job.recipe.backbone
    if settings.kind != "attend-tell":
        raise TrainingError(f"{settings.name} is trained already. Only an attend-tell backbone has a target stage.")
    splits = replace(splits, train=splits.train[: job.schedule.photos])
    vocabulary = Vocabulary.of((caption for item in splits.train for caption in item.captions), settings.min_count)
    backbone = AttendTell(settings, vocabulary).to(job.accelerator.device)
    stage = DecoderStage(backbone, splits, job.schedule)
    photos, captions = [item.path for item in stage.items], digest([item.captions for item in splits.train])
    state = job.resume("target", stage, job.identity(stage, photos, [captions]))
    if job.schedule.cache_features and state.step < job.schedule.steps:
        stage.store = FeatureStore(job.output, backbone, photos)
        if not job.fill(stage.store):
            return False
    finished = job.train()
    if finished and job.schedule.tune:
        tuning = TuningStage(backbone, splits, job.schedule.tune)
        finished = job.run("target-tune", tuning, photos, [digest(state.identity)])
    job.save(backbone, vocabulary=vocabulary.words)
    return finished


def _train_gate(job: Job, splits: Splits) -> bool:
    """Learn which photos the folder's restorers help."""
    mixture = Mixture.mixed(splits, job.schedule, job.seed)
    store = Clues(job.folder, mixture.samples)
    if not job.fill(store):
        return False
    torch.manual_seed(job.seed)
    stage = GateStage(store.stacked(), mixture.held_out, job.schedule)
    finished = job.run("gate", stage, store.photos, [digest([file.name for file in store.files])])
    job.save(stage.trained)
    return finished


def _train_detr(job: Job, splits: Splits) -> bool:
    """Adapt DETR to pictures like these, and to what the folder's restorer leaves of rain."""
    mixture, restorer = Mixture.mixed(splits, job.schedule, job.seed), build_restorer(job.recipe.restorer)
    if any(each.weather for each in mixture.samples):
        load_stage(job.folder, "restorer", restorer)
    torch.manual_seed(job.seed)
    stage = DetrStage(DetrFiles(job.recipe.detector), restorer, mixture, job.schedule, job.accelerator.device)
    builds_on = [job.folder.digest("restorer"), digest([repr(each.labels) for each in mixture.samples])]
    finished = job.run("detr", stage, [each.item.path for each in mixture.samples], builds_on)
    job.save(stage.trained)
    return finished


def _train_detector(job: Job, splits: Splits) -> bool:
    """Correct DETR's classes for pictures like these."""
    mixture = Mixture.mixed(splits, job.schedule, job.seed)
    store = DetrStates(job.folder, mixture.samples)
    if not job.fill(store):
        return False
    stage = DetectorStage(mixture, store, job.schedule)
    finished = job.run("detector", stage, store.photos, [digest([file.name for file in store.files])])
    stage.add_caution()
    job.save(stage.trained)
    return finished


def _train_style(job: Job, splits: Splits) -> bool:
    """Teach the decoder the manner of these captions, from the features that the folder's `matched` gives."""
    recipe, schedule = job.recipe, job.schedule
    mixture = Mixture.mixed(splits, schedule, job.seed) if schedule.mix else each_once(splits, schedule, recipe)
    backbone = smolvlm_of(job.folder.manifest, mixture.samples[0].speed)
    torch.manual_seed(job.seed)
    style = backbone.new_style()
    if recipe.train.joint and job.folder.has("style"):
        load_stage(job.folder, "style", style)
    elif start := recipe.start_from if schedule.start_from is None else schedule.start_from:
        earlier = load_backbone(ModelFolder.find(start))
        if _decoder_of(earlier) == _decoder_of(backbone):
            carry_over(getattr(earlier, "style", None) or nn.Module(), style)
        elif schedule.start_from:  # The recipe's own start may be there only for its restorer.
            raise TrainingError(f"{start} has another captioner than this recipe, so its style cannot be the start.")
    store = SceneFeatures(job.folder, mixture.samples)
    if not job.fill(store):
        return False
    seen = repr((store.match, schedule.speeds, schedule.clear, recipe.weather, recipe.seed)) + store.gate
    builds_on = [seen, digest([each.captions for each in mixture.samples]), repr(recipe.backbone)]
    finished = job.run("style", StyleStage(backbone, style, mixture, store, schedule), store.photos, builds_on)
    job.save(style)
    return finished


def _decoder_of(backbone: Backbone) -> TextSizes | None:
    return backbone.model.text if isinstance(backbone, SmolVLM) else None


def _train_reader(job: Job, splits: Splits) -> bool:
    """Learn the weather and the tags from the photos' labels."""
    mixture = Mixture.mixed(splits, job.schedule, job.seed)
    embeddings = Embeddings(job.folder, mixture.samples)
    scenes = SceneFeatures(job.folder, [each for each in mixture.samples if each.encoded])
    if not scenes.files:
        raise TrainingError("The reader needs a part of its mix that is encoded.")
    if not job.fill(embeddings, scenes):
        return False
    if (size := scenes[0].shape[1]) != job.recipe.reader.feature_size:
        raise TrainingError(f"This backbone's features have {size} values. Set reader.feature_size to that.")
    torch.manual_seed(job.seed)
    surroundings = job.recipe.reader.surroundings
    stage = ReaderStage(mixture, embeddings.stacked(), scenes.stacked(), job.schedule, surroundings=surroundings)
    builds_on = [digest([file.name for file in embeddings.files + scenes.files]), digest(stage.truth.tolist())]
    finished = job.run("reader", stage, embeddings.photos, builds_on)
    stage.calibrate()
    job.save(stage.trained)
    return finished


def _train_joint(job: Job, splits: Splits) -> bool:
    """Train `matched` and the style together, from this recipe's match stage or from another model."""
    recipe, backbone = job.recipe, smolvlm_of(job.folder.manifest, "balanced")
    if backbone.settings.strength != 1:
        raise TrainingError("The joint stage trains the adapters as they are used. Set backbone.strength to 1.")
    torch.manual_seed(job.seed)
    encoder, style = MatchedEncoder(build_restorer(recipe.restorer), backbone.new_source()), backbone.new_style()
    start = ModelFolder.find(job.schedule.start_from) if job.schedule.start_from else None
    if start:
        earlier = load_backbone(start)
        if earlier.encoder_id != backbone.encoder_id or start.manifest.restorer != recipe.restorer:
            raise TrainingError(f"{start.path} has another backbone or restorer than this recipe.")
        begun_with = _refit(start, "match", earlier, encoder)
        carry_over(getattr(earlier, "style", None) or nn.Module(), style)
    elif (matched := checkpoint_file(job.output, "match")).exists():  # The folder's own file is about to change.
        restore_checkpoint(matched, encoder, [])
        begun_with = fingerprint(encoder)
    else:
        raise TrainingError(f"The joint stage goes on from {matched}. Run `raincap train match` first.")

    if job.schedule.mix:
        mixture = Mixture.mixed(splits, job.schedule, job.seed)
    else:
        items = [*splits.train, *splits.validation]
        samples = [Sample(*each, recipe.weather) for each in zip(items, read_labels(items), strict=True)]
        mixture = Mixture.in_order(samples, job.schedule)
    builds_on = [backbone.encoder_id, begun_with, digest([each.captions for each in mixture.samples])]
    stage = JointStage(encoder, style, backbone, mixture, job.schedule)
    finished = job.run("joint", stage, [each.item.path for each in mixture.samples], builds_on)
    job.save(encoder)
    job.save(style, "style")
    if start:
        if start.has("source") and not job.folder.has("source"):
            _refit(start, "source", earlier, unrestored := MatchedEncoder(None, backbone.new_source()))
            job.save(unrestored, "source", start.manifest.stages["source"])
        # These still work after this stage, but are better trained again if the recipe says how.
        optional: list[StageName] = ["gate", "detector", "reader"]
        if not recipe.train.detector:  # Else the recipe may name another DETR.
            optional.append("detr")
        job.take(start, ["restorer", *(name for name in optional if not getattr(recipe.train, name))])
    return finished


def _refit(start: ModelFolder, stage: StageName, earlier: Backbone, weights: MatchedEncoder) -> str:
    """Set `weights` to a stage of `start`, whose adapters may be of other ranks. Gives that stage's fingerprint."""
    stored = MatchedEncoder(weights.restorer, earlier.new_source())
    load_stage(start, stage, stored)
    carry_over(stored.source, weights.source, earlier.settings.strength)
    return fingerprint(stored)


_TRAINERS: dict[str, Callable[[Job, Any], bool]] = {
    "target": _train_target,
    "restorer": _train_restorer,
    "match": _train_match,
    "source": _train_match,
    "joint": _train_joint,
    "gate": _train_gate,
    "detr": _train_detr,
    "detector": _train_detector,
    "style": _train_style,
    "reader": _train_reader,
}
