"""A function for each stage of a recipe: what it starts from, and what learns. The table of them is at the end."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch import nn

from raincap.datasets.captions import Splits
from raincap.datasets.labels import read_labels
from raincap.datasets.pairs import Pairs, RainedOn
from raincap.errors import TrainingError, UsageError
from raincap.model.folder import ModelFolder, StageName
from raincap.networks.adapters import carry_over
from raincap.networks.backbone import MatchedEncoder, load_backbone
from raincap.networks.restorer import build_restorer
from raincap.networks.stored_weights import fingerprint, load_stage
from raincap.networks.vocabulary import Vocabulary
from raincap.research.training.blending import Start
from raincap.research.training.checkpoint import digest
from raincap.research.training.driver import RunOptions
from raincap.research.training.gating import Clues, GateStage
from raincap.research.training.job import Job
from raincap.research.training.joint import JointStage
from raincap.research.training.pair_stages import MatchStage, RestorerStage
from raincap.research.training.reading import Looks, ReaderStage
from raincap.research.training.recipe import FROM_PAIRS, Recipe
from raincap.research.training.sightings import Sighting, Sightings
from raincap.research.training.styling import SceneFeatures, StyleStage, each_once, smolvlm_of
from raincap.weather.presets import find_preset


def check_recipe(recipe: Recipe) -> None:
    """Refuse now what would otherwise stop the run after its first stages."""
    if not any(section for _, section in recipe.train):
        raise UsageError("The recipe has no [train.STAGE] section, so there is nothing to train.")
    if recipe.train.match and recipe.train.joint:
        raise UsageError(
            "The recipe has both [train.match] and [train.joint], but the joint stage starts from another model's "
            "match and replaces this one's. Run the recipe without [train.joint], and then one with [train.joint] "
            "and without [train.match], whose start_from is the first run's model."
        )


def train_all(recipe: Recipe, splits: Splits, output: Path, options: RunOptions) -> bool:
    """Train each stage that the recipe has, in turn. False if the time ran out first."""
    check_recipe(recipe)
    names = [name for name, section in recipe.train if section]
    return in_turn([partial(train_stage, name, recipe, splits, output) for name in names], options)


def in_turn(runs: Sequence[Callable[[RunOptions], bool]], options: RunOptions) -> bool:
    """Give each run the minutes that are left, until one pauses."""
    started = monotonic()
    for run in runs:
        minutes = None if options.minutes is None else options.minutes - (monotonic() - started) / 60
        if not run(replace(options, minutes=minutes)):
            return False
    return True


def train_stage(name: str, recipe: Recipe, photos: Splits | Pairs, output: Path, options: RunOptions) -> bool:
    """Train one stage. Given a captioned set, the stages that learn from pairs make rain on its training photos."""
    if name in FROM_PAIRS and isinstance(photos, Splits):
        photos = RainedOn([item.path for item in photos.train], find_preset(recipe.weather))
    return TRAINERS[name](recipe, photos, output, options)


def train_restorer(recipe: Recipe, pairs: Pairs, output: Path, options: RunOptions) -> bool:
    """Train the restorer into the model folder `output`. Like the others, False if it paused unfinished."""
    job = Job("restorer", recipe, output, options)
    restorer = build_restorer(recipe.restorer)
    if job.schedule.start_from:
        load_stage(ModelFolder.find(job.schedule.start_from), "restorer", restorer)
    finished = job.run("restorer", RestorerStage(restorer, pairs, job.schedule), pairs.photos)
    job.save(restorer)
    return finished


def train_match(recipe: Recipe, pairs: Pairs, output: Path, options: RunOptions, *, restore: bool = True) -> bool:
    """Train the proposed encoder from the folder's restorer; or, with `restore` off, NIC_S."""
    job = Job("match" if restore else "source", recipe, output, options)
    restorer = build_restorer(recipe.restorer) if restore else None
    if restorer:
        load_stage(job.folder, "restorer", restorer)
    backbone = load_backbone(job.folder, "balanced" if job.schedule.int8 else "accurate")
    torch.manual_seed(recipe.seed)
    encoder = MatchedEncoder(restorer, backbone.new_source())
    if job.schedule.start_from:
        earlier = MatchedEncoder(build_restorer(recipe.restorer) if restore else None, encoder.source)
        load_stage(ModelFolder.find(job.schedule.start_from), job.written[0], earlier)
    builds_on = [backbone.encoder_id, fingerprint(restorer) if restorer else ""]
    finished = job.run(job.name, MatchStage(encoder, backbone, pairs, job.schedule), pairs.photos, builds_on)
    job.save(encoder)
    return finished


def train_target(recipe: Recipe, splits: Splits, output: Path, options: RunOptions) -> bool:
    """Train the attend-and-tell decoder on clean photos, then tune the encoder with it."""
    from raincap.networks.attend_tell import AttendTell  # Only this stage needs transformers, which is slow to import.
    from raincap.research.training.target_stage import DecoderStage, FeatureStore, TuningStage

    settings = recipe.backbone
    if settings.kind != "attend-tell":
        raise TrainingError(f"{settings.name} is trained already. Only an attend-tell backbone has a target stage.")
    job = Job("target", recipe, output, options)
    splits = replace(splits, train=splits.train[: job.schedule.photos])
    vocabulary = Vocabulary.of((caption for item in splits.train for caption in item.captions), settings.min_count)
    backbone = AttendTell(settings, vocabulary).to(job.accelerator.device)
    stage = DecoderStage(backbone, splits, job.schedule)
    photos, captions = [item.path for item in stage.items], digest([item.captions for item in splits.train])
    state = job.resume("target", stage, job.identity(stage, photos, [captions]))
    if job.schedule.cache_features and state.step < job.schedule.steps:
        stage.store = FeatureStore(output, backbone, photos)
        if not job.fill(stage.store):
            return False
    finished = job.train()
    if finished and job.schedule.tune:
        tuning = TuningStage(backbone, splits, job.schedule.tune)
        finished = job.run("target-tune", tuning, photos, [digest(state.identity)])
    job.save(backbone, vocabulary=vocabulary.words)
    return finished


def train_gate(recipe: Recipe, splits: Splits, output: Path, options: RunOptions) -> bool:
    """Learn which photos the folder's restorers help."""
    job = Job("gate", recipe, output, options)
    sightings = Sightings.mixed(splits, job.schedule, recipe.seed)
    store = Clues(job.folder, sightings.all)
    if not job.fill(store):
        return False
    torch.manual_seed(recipe.seed)
    stage = GateStage(store.stacked(), sightings.held_out, job.schedule)
    finished = job.run("gate", stage, store.photos, [digest([file.name for file in store.files])])
    job.save(stage.trained)
    return finished


def train_style(recipe: Recipe, splits: Splits, output: Path, options: RunOptions) -> bool:
    """Teach the decoder the manner of these captions, from the features that the folder's `matched` gives."""
    job = Job("style", recipe, output, options)
    schedule = job.schedule
    if schedule.mix:
        sightings = Sightings.mixed(splits, schedule, recipe.seed)
    else:
        sightings = each_once([*splits.train, *splits.validation], schedule, recipe.weather, recipe.seed)
    backbone = smolvlm_of(job.folder.manifest, sightings.all[0].speed)
    torch.manual_seed(recipe.seed)
    style = backbone.new_style()
    if recipe.train.joint and job.folder.has("style"):
        load_stage(job.folder, "style", style)
    elif start := schedule.start_from or recipe.start_from:
        carry_over(getattr(load_backbone(ModelFolder.find(start)), "style", None) or nn.Module(), style)
    store = SceneFeatures(job.folder, sightings.all)
    if not job.fill(store):
        return False
    seen = repr((store.match, schedule.speeds, schedule.clear, recipe.weather, recipe.seed)) + store.gate
    builds_on = [seen, digest([each.captions for each in sightings.all]), repr(recipe.backbone)]
    before = Start(style)
    finished = job.run("style", StyleStage(backbone, style, sightings, store, schedule), store.photos, builds_on)
    before.blend(schedule.blend)
    job.save(style)
    return finished


def train_reader(recipe: Recipe, splits: Splits, output: Path, options: RunOptions) -> bool:
    """Learn the weather and the tags from the photos' labels."""
    job = Job("reader", recipe, output, options)
    sightings = Sightings.mixed(splits, job.schedule, recipe.seed)
    looks = Looks(job.folder, sightings.all)
    scenes = SceneFeatures(job.folder, [each for each in sightings.all if each.encoded])
    if not scenes.files:
        raise TrainingError("The reader needs a part of its mix that is encoded.")
    if not job.fill(looks, scenes):
        return False
    if (size := scenes[0].shape[1]) != recipe.reader.feature_size:
        raise TrainingError(f"This backbone's features have {size} values. Set reader.feature_size to that.")
    torch.manual_seed(recipe.seed)
    stage = ReaderStage(sightings, looks.stacked(), scenes.stacked(), job.schedule)
    builds_on = [digest([file.name for file in looks.files + scenes.files]), digest(stage.truth.tolist())]
    finished = job.run("reader", stage, looks.photos, builds_on)
    stage.calibrate()
    job.save(stage.trained)
    return finished


def train_joint(recipe: Recipe, splits: Splits, output: Path, options: RunOptions) -> bool:
    """Train another model's `matched` and style on together, into `output`. Its other stages come along."""
    section = recipe.train.joint
    if section and ModelFolder.find(section.start_from).path.resolve() == output.resolve():
        raise TrainingError(f"{output} is the model to start from, which must stay as it is. Use another --output.")
    job = Job("joint", recipe, output, options)
    start = ModelFolder.find(job.schedule.start_from)
    earlier, backbone = load_backbone(start), smolvlm_of(job.folder.manifest, "balanced")
    torch.manual_seed(recipe.seed)
    encoder, style = MatchedEncoder(build_restorer(recipe.restorer), backbone.new_source()), backbone.new_style()
    if earlier.encoder_id != backbone.encoder_id or start.manifest.restorer != recipe.restorer:
        raise TrainingError(f"{start.path} has another backbone or restorer than this recipe.")
    if backbone.settings.strength != 1:
        raise TrainingError("The joint stage trains the adapters as they are used. Set backbone.strength to 1.")

    def refit(weights: MatchedEncoder, name: StageName) -> MatchedEncoder:
        """Set `weights` to the start's, at this recipe's ranks. Returns them as they were stored."""
        stored = MatchedEncoder(weights.restorer, earlier.new_source())
        load_stage(start, name, stored)
        carry_over(stored.source, weights.source, earlier.settings.strength)
        return stored

    if job.schedule.mix:
        sightings = Sightings.mixed(splits, job.schedule, recipe.seed)
    else:
        items = [*splits.train, *splits.validation]
        rained_on = [Sighting(*each, recipe.weather) for each in zip(items, read_labels(items), strict=True)]
        sightings = Sightings.in_order(rained_on, job.schedule)
    captions = digest([each.captions for each in sightings.all])
    builds_on = [backbone.encoder_id, fingerprint(refit(encoder, "match")), captions]
    if start.has("style"):
        carry_over(earlier.get_submodule("style"), style)
    stage = JointStage(encoder, style, backbone, sightings, job.schedule)
    starts = {"match": Start(encoder), "style": Start(style)}
    finished = job.run("joint", stage, [each.item.path for each in sightings.all], builds_on)
    for part, share in job.schedule.blend.items():
        starts[part].blend(share)
    job.save(encoder)
    job.save(style, "style")
    refitted: dict[StageName, nn.Module] = {}
    if start.has("source"):
        refit(source := MatchedEncoder(None, backbone.new_source()), "source")
        refitted["source"] = source
    # A gate and a reader still work after a joint round, but are better trained again if the recipe says how.
    optional: list[StageName] = ["gate", "reader"]
    job.take(start, ["restorer", "source", *(name for name in optional if not getattr(recipe.train, name))], refitted)
    return finished


TRAINERS: dict[str, Callable[[Recipe, Any, Path, RunOptions], bool]] = {
    "target": train_target,
    "restorer": train_restorer,
    "match": train_match,
    "source": partial(train_match, restore=False),
    "joint": train_joint,
    "gate": train_gate,
    "style": train_style,
    "reader": train_reader,
}
