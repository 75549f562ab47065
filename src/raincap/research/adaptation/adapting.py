"""One run of `raincap adapt`, from the starting model to the folder and its report."""

import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raincap.datasets.pairs import Pairs, RainedOn
from raincap.engines.methods import Method
from raincap.engines.torch import TorchEngine
from raincap.errors import DataError, ModelError, UsageError, one_line
from raincap.model.folder import MANIFEST, PACKAGED, Manifest, ModelFolder, StageRecord
from raincap.networks.adapters import LowRank
from raincap.networks.backbone import Backbone, MatchedEncoder, load_backbone
from raincap.networks.identify import identify
from raincap.networks.restorer import build_restorer
from raincap.networks.stored_weights import arrays_of, fingerprint, load_stage
from raincap.research.adaptation.before_after import Report
from raincap.research.adaptation.measuring import Bench, HeldOut
from raincap.research.training.checkpoint import digest
from raincap.research.training.driver import Driver, RunOptions
from raincap.research.training.job import copy_stages
from raincap.research.training.pair_stages import MatchStage
from raincap.research.training.recipe import MatchSchedule, RestorationWeights
from raincap.weather.presets import find_preset

_REPORT_SHARE = 0.3  # of the time left after loading, unless that would measure fewer than two photos
_WINDOWS = (192, 196)  # for patches of 16 and of 14 pixels
_DEPTH = 6


@dataclass(frozen=True)
class Task:
    """The last photos are held out, so shuffle them first. There must be at least two."""

    model: str
    output: Path
    photos: Sequence[Path]
    weather: str
    seed: int
    held_out: int  # at most
    minutes: float  # for everything
    steps: int | None  # instead of `minutes`
    began: float  # by `time.monotonic`


def open_model(model: str, revision: str | None) -> ModelFolder:
    """A raincap model; or a Hugging Face one, as a raincap model with no stages."""
    if (PACKAGED / model / MANIFEST).exists() or (Path(model) / MANIFEST).exists():
        if revision:
            raise UsageError(f"--revision is for a Hugging Face name, and {model} is a raincap model.")
        return ModelFolder.find(model)
    if Path(model).is_dir():
        if revision:
            raise UsageError(f"--revision is for a Hugging Face name, and {model} is a folder.")
    elif Path(model).exists() or model.count("/") != 1 or model.startswith((".", "/", "~")):
        raise ModelError(f"{model}: no such model. Give a Hugging Face name (owner/name), a model folder, or default.")
    backbone = identify(model, revision or "main")
    return ModelFolder(
        Path(model), Manifest(backbone=backbone, clear_below=ModelFolder.find("default").manifest.clear_below)
    )


def adapt(model: ModelFolder, task: Task, options: RunOptions, say: Callable[[str], None]) -> Report:
    """Resumes if the output folder has a checkpoint, and removes that once the model is written."""
    driver = Driver(task.output, task.seed, task.weather, options)
    if driver.accelerator.num_processes > 1:
        raise UsageError("adapt runs in one process. Use `raincap train match` to train in several.")
    device = driver.accelerator.device
    backbone = load_backbone(model, "balanced").to(device)
    torch.manual_seed(task.seed)
    start = write_start(model, backbone, task.output / "runs" / "adapt-start")
    frozen, learning = TorchEngine(start, device), TorchEngine(start, device)
    frozen.backbone = learning.backbone = backbone
    trained = MatchedEncoder(learning.restorer("match"), learning.source("match"))

    pairs, held_out = _split(task, backbone.input_size)
    stage = MatchStage(trained, backbone, pairs, choose_schedule(backbone, device, trained_before=model.has("match")))
    if options.restart:
        driver.discard("adapt")
    state = driver.resume("adapt", stage, _identity(task, stage))
    earlier_seconds = state.seconds
    if state.step:
        say(f"resuming at step {state.step}")

    methods = Method(frozen, "plain"), Method(frozen, "matched"), Method(learning, "matched")
    bench, count = Bench(backbone, held_out, *methods), len(held_out.photos)
    if task.steps:
        driver.train(task.steps)
    else:
        end, each = task.began + 60 * task.minutes - earlier_seconds, bench.seconds_a_photo()
        count = min(count, max(2, int(_REPORT_SHARE * (end + earlier_seconds - time.monotonic()) / each)))
        deadline = end - (count + 0.5) * each  # The half is for saving.
        left = max(0.0, deadline - time.monotonic()) / 60
        say(f"training for {left:.1f} minutes" if left else "the budget leaves no time to train; raise --minutes")
        driver.train_until(deadline)
    say(f"measuring on {count} held-out photos")
    stage.eval()
    measures = bench.measure(count)

    if measures.saved == "trained":
        notes = {"start_from": one_line(task.model), "strength": measures.strength}
        record = driver.record(stage.schedule, {"features": measures.distance["after"]}, **notes)
        start = with_match(start, trained, record, measures.strength)
    copy_model(start, task.output)
    report = Report(
        **dict(measures),
        model=one_line(task.model),
        input_size=backbone.input_size,
        steps=state.step,
        training_photos=stage.count(False),
        minutes=(earlier_seconds + time.monotonic() - task.began) / 60,
        budget_minutes=None if task.steps else task.minutes,
    )
    report.save(task.output)
    shutil.rmtree(start.path)
    driver.discard("adapt")
    with suppress(OSError):  # It may hold other stages' checkpoints.
        start.path.parent.rmdir()
    return report


def choose_schedule(backbone: Backbone, device: torch.device, *, trained_before: bool) -> MatchSchedule:
    """The whole encoder; or on a CPU, if the backbone allows it, windows and the first blocks."""
    schedule = MatchSchedule(
        batch=2 if device.type == "cpu" else 8,
        size=backbone.input_size,
        optimizer="muon",
        learning_rate=4e-4 if trained_before else 1e-3,
        restorer_rate=0.6 if trained_before else 0.3,  # The restorer is trained already in either case.
        warmup=10,
        decay=0.85,
        clip=1.0,
        losses=RestorationWeights(pixels=0.3, structure=0.1, log_transmission=0.04),
        validation_photos=1,  # Only to catch a run that has diverged. The report does the measuring.
        int8=True,
    )
    keep = getattr(backbone.settings, "keep", 1)
    if trained_before and keep < 1:  # It was trained on whole photos, and windows would undo that.
        whole = {"batch": schedule.batch // 2, "size": min(256, schedule.size), "learning_rate": 2e-4, "warmup": 4}
        return schedule.model_copy(update={**whole, "keep": keep, "direction": 0.4, "restorer_rate": 0.4})
    for window in _WINDOWS if device.type == "cpu" else ():
        try:
            backbone.check_view(window, _DEPTH)
        except DataError:
            continue
        return schedule.model_copy(update={"size": 256, "window": window, "magnify": (1, 2), "depths": (_DEPTH,)})
    return schedule


def write_start(model: ModelFolder, backbone: Backbone, path: Path) -> ModelFolder:
    """A copy of `model` that has `matched`: if need be, from the packaged restorer and adapters that do nothing."""
    start = copy_model(model, path)
    if start.has("match"):
        return start
    if not start.has("restorer"):
        packaged = ModelFolder.find("default")
        manifest = start.manifest.model_copy(update={"restorer": packaged.manifest.restorer})
        start = copy_stages(packaged, ["restorer"], ModelFolder(path, manifest))
    restorer = build_restorer(start.manifest.restorer)
    load_stage(start, "restorer", restorer)
    untrained = StageRecord(steps=0, photos=0, recipe={}, validation={})
    return start.save(arrays_of(MatchedEncoder(restorer, backbone.new_source())), "match", untrained)


def with_match(start: ModelFolder, trained: MatchedEncoder, record: StageRecord, strength: float | None) -> ModelFolder:
    """Replace the match stage. `strength` is None for a backbone that has no such setting."""
    manifest, earlier = start.manifest, getattr(start.manifest.backbone, "strength", None)
    if strength is not None and earlier and start.has("source"):
        # That stage shares the setting and must stay as it is, so the new strength goes into the weights.
        for adapter in trained.source.modules():
            if isinstance(adapter, LowRank):
                for parameter in adapter.up.parameters():
                    parameter.detach().mul_(strength / earlier)
    elif strength is not None:
        manifest = manifest.model_copy(update={"backbone": manifest.backbone.model_copy(update={"strength": strength})})
    return ModelFolder(start.path, manifest).save(arrays_of(trained), "match", record)


def copy_model(model: ModelFolder, path: Path) -> ModelFolder:
    (path / MANIFEST).unlink(missing_ok=True)  # It would name the new weights as another model's.
    return copy_stages(model, list(model.manifest.stages), ModelFolder(path, model.manifest))


def _split(task: Task, side: int) -> tuple[Pairs, HeldOut]:
    """Hold out one photo in five, up to the task's limit."""
    count = max(1, min(task.held_out, len(task.photos) // 5))
    training, held_out = task.photos[:-count], task.photos[-count:]
    pairs = RainedOn([*training, held_out[0]], find_preset(task.weather), side)  # The last validates.
    return pairs, HeldOut(held_out, task.weather, task.seed)


def _identity(task: Task, stage: MatchStage) -> dict[str, Any]:
    """The budget is no part of it, so that a resumed run may be given another."""
    return {
        "the model": [stage.backbone.encoder_id, fingerprint(stage.trained)],
        "seed": task.seed,
        "weather": task.weather,
        "the photos": digest([photo.name for photo in stage.pairs.photos]),
        "the schedule": stage.schedule.model_dump(mode="json", exclude={"steps"}),
    }
