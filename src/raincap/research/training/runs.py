"""Training one stage of a model folder: what it starts from, and what learns."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic

import torch
from torch import nn

from raincap.datasets.captions import Splits
from raincap.datasets.labels import read_labels
from raincap.datasets.pairs import Pairs, RainedOn
from raincap.errors import TrainingError, UsageError
from raincap.model.folder import ModelFolder, StageName, fingerprint
from raincap.networks.adapters import carry_over
from raincap.networks.backbone import MatchedEncoder, load_backbone
from raincap.networks.restorer import build_restorer
from raincap.research.training.gating import Clues, GateStage
from raincap.research.training.job import Job, digest
from raincap.research.training.joint import JointStage
from raincap.research.training.loop import RunOptions
from raincap.research.training.matching import MatchStage
from raincap.research.training.reading import Looks, ReaderStage
from raincap.research.training.recipe import Recipe
from raincap.research.training.restoring import RestorerStage
from raincap.research.training.sightings import Sighting, Sightings
from raincap.research.training.styling import SceneFeatures, StyleStage, each_once
from raincap.weather.presets import find_preset

# These still work after a joint round, but are better trained again for its weights.
_TAKEN_ALONG: tuple[StageName, ...] = ("gate", "reader")


def check_recipe(recipe: Recipe) -> None:
    """Refuse now what would otherwise stop the run after its first stages."""
    if recipe.train.match and recipe.train.joint:
        raise UsageError(
            "The recipe has both [train.match] and [train.joint], but the joint stage starts from another model's "
            "match and replaces this one's. Run the recipe without [train.joint], and then one with [train.joint] "
            "and without [train.match], whose start_from is the first run's model."
        )


def train_all(recipe: Recipe, splits: Splits, output: Path, options: RunOptions) -> bool:
    """Train each stage that the recipe has, in turn. False if the time ran out first."""
    check_recipe(recipe)
    started = monotonic()
    for name in (name for name, section in recipe.train if section):
        minutes = None if options.minutes is None else options.minutes - (monotonic() - started) / 60
        if not train_stage(name, recipe, splits, output, replace(options, minutes=minutes)):
            return False
    return True


def train_stage(name: str, recipe: Recipe, splits: Splits, output: Path, options: RunOptions) -> bool:
    """Train one stage on a captioned set. The stages that need no captions make rain on its training photos."""
    if name in FROM_PAIRS:
        pairs = RainedOn([item.path for item in splits.train], find_preset(recipe.weather))
        return FROM_PAIRS[name](recipe, pairs, output, options)
    return _FROM_CAPTIONS[name](recipe, splits, output, options)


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
    encoder = MatchedEncoder(restorer, backbone.new_source())
    if job.schedule.start_from:
        earlier = MatchedEncoder(build_restorer(recipe.restorer) if restore else None, encoder.source)
        ModelFolder.find(job.schedule.start_from).load_into(earlier, job.name)
    builds_on = [backbone.encoder_id, fingerprint(restorer) if restorer else ""]
    finished = job.run(job.name, MatchStage(encoder, backbone, pairs, job.schedule), pairs.photos, builds_on)
    job.save(encoder)
    return finished


def train_target(recipe: Recipe, splits: Splits, output: Path, options: RunOptions) -> bool:
    """Train the attend-and-tell decoder on clean photos, then tune the encoder with it."""
    from raincap.networks.attend_tell import AttendTell
    from raincap.networks.vocabulary import Vocabulary
    from raincap.research.training.captioning import DecoderStage, TuningStage
    from raincap.research.training.feature_store import FeatureStore

    settings = recipe.backbone
    if settings.kind != "attend-tell":
        raise TrainingError(f"{settings.name} is trained already. Only an attend-tell backbone has a target stage.")
    job = Job("target", recipe, output, options)
    training, validation = splits.train[: job.schedule.photos], splits.validation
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


def train_gate(recipe: Recipe, splits: Splits, output: Path, options: RunOptions) -> bool:
    """Learn which photos the folder's restorers help."""
    job = Job("gate", recipe, output, options)
    sightings = Sightings.mixed(splits, job.schedule, recipe.seed)
    store = Clues(job.folder, sightings.all)
    if not store.fill(job.accelerator, job.deadline, options.on_cache):
        return False
    torch.manual_seed(recipe.seed)
    stage = GateStage(store.stacked(), sightings.held_out, job.schedule)
    finished = job.run("gate", stage, store.photos, [digest([file.name for file in store.files])])
    job.save(stage.trained)
    return finished


def train_style(recipe: Recipe, splits: Splits, output: Path, options: RunOptions) -> bool:
    """Teach the decoder the manner of these captions, from the features that the folder's `matched` gives."""
    job = Job("style", recipe, output, options, goes_on=recipe.train.joint is not None)
    schedule = job.schedule
    if schedule.mix:
        sightings = Sightings.mixed(splits, schedule, recipe.seed)
    else:
        sightings = each_once([*splits.train, *splits.validation], schedule, recipe.weather, recipe.seed)
    store = SceneFeatures(job.folder, sightings.all)
    if not store.fill(job.accelerator, job.deadline, options.on_cache):
        return False
    backbone = load_backbone(job.folder, sightings.all[0].speed, styled=False)
    torch.manual_seed(recipe.seed)
    style = backbone.new_style()
    if recipe.train.joint and job.folder.has("style"):
        job.folder.load_into(style, "style")
    elif start := schedule.start_from or recipe.start_from:
        carry_over(load_backbone(ModelFolder.find(start)).style or nn.Module(), style)
    seen = repr((store.match, schedule.speeds, schedule.clear, recipe.weather, recipe.seed)) + store.gate
    builds_on = [seen, digest([each.captions for each in sightings.all]), repr(recipe.backbone)]
    finished = job.run("style", StyleStage(backbone, style, sightings, store, schedule), store.photos, builds_on)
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
    if not all(store.fill(job.accelerator, job.deadline, options.on_cache) for store in (looks, scenes)):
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
    job = Job("match", recipe, output, options, run_name="joint", also=("style",))
    start = ModelFolder.find(job.schedule.start_from)
    earlier, backbone = load_backbone(start), load_backbone(job.folder, "balanced")
    torch.manual_seed(recipe.seed)
    encoder, style = MatchedEncoder(build_restorer(recipe.restorer), backbone.new_source()), backbone.new_style()
    if earlier.encoder_id != backbone.encoder_id or start.manifest.restorer != recipe.restorer:
        raise TrainingError(f"{start.path} has another backbone or restorer than this recipe.")
    if backbone.settings.strength != 1:
        raise TrainingError("The joint stage trains the adapters as they are used. Set backbone.strength to 1.")

    def inherit(weights: MatchedEncoder, name: StageName) -> MatchedEncoder:
        stored = MatchedEncoder(weights.restorer, earlier.new_source())
        start.load_into(stored, name)
        carry_over(stored.source, weights.source, earlier.settings.strength)
        return stored

    if job.schedule.mix:
        sightings = Sightings.mixed(splits, job.schedule, recipe.seed)
    else:
        items = [*splits.train, *splits.validation]
        rained_on = [Sighting(*each, recipe.weather) for each in zip(items, read_labels(items), strict=True)]
        sightings = Sightings.in_order(rained_on, job.schedule)
    captions = digest([each.captions for each in sightings.all])
    builds_on = [backbone.encoder_id, fingerprint(inherit(encoder, "match")), captions]
    if start.has("style"):
        carry_over(earlier.get_submodule("style"), style)
    stage = JointStage(encoder, style, backbone, sightings, job.schedule)
    finished = job.run("joint", stage, [each.item.path for each in sightings.all], builds_on)
    job.save(encoder)
    job.save(style, "style")
    if start.has("restorer") and not job.folder.has("restorer"):
        start.load_into(restorer := build_restorer(recipe.restorer), "restorer")
        job.save(restorer, "restorer", start.manifest.stages["restorer"])
    if start.has("source") and not job.folder.has("source"):
        inherit(source := MatchedEncoder(None, backbone.new_source()), "source")
        job.save(source, "source", start.manifest.stages["source"])
    for name in _TAKEN_ALONG:
        if start.has(name) and not job.folder.has(name) and not getattr(recipe.train, name):
            job.take(start, name)
    return finished


FROM_PAIRS: dict[str, Callable[[Recipe, Pairs, Path, RunOptions], bool]] = {
    "restorer": train_restorer,
    "match": train_match,
    "source": partial(train_match, restore=False),
}
_FROM_CAPTIONS = {
    "target": train_target,
    "joint": train_joint,
    "gate": train_gate,
    "style": train_style,
    "reader": train_reader,
}
