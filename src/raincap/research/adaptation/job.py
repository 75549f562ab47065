"""One run of `raincap adapt`, from the starting model to the folder and its report."""

import hashlib
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raincap.datasets.pairs import Pairs, RainedOn
from raincap.engines.torch import TorchMethod
from raincap.errors import TrainingError, UsageError
from raincap.model.folder import ModelFolder, StageRecord, fingerprint
from raincap.networks.backbone import MatchedEncoder, load_backbone
from raincap.research.adaptation import folders
from raincap.research.adaptation.measuring import Bench, HeldOut, printable
from raincap.research.adaptation.pacing import choose_schedule, train_until
from raincap.research.adaptation.real_weather import RealWeather, WithRealWeather
from raincap.research.adaptation.report import Report
from raincap.research.training.checkpoint import RunState, checkpoint_file, resume_or_start
from raincap.research.training.loop import RunOptions, run, start_accelerator
from raincap.research.training.matching import MatchStage
from raincap.weather.presets import find_preset

_REPORT_SHARE = 0.3  # of the time left after loading, unless that would measure fewer than two photos


@dataclass(frozen=True)
class Task:
    """The last photos of each list are held out, so shuffle them first. Each list has none, or at least two."""

    model: str
    output: Path
    photos: Sequence[Path]
    rainy: Sequence[Path]
    weather: str
    seed: int
    held_out: int  # at most
    minutes: float  # for everything
    steps: int | None  # instead of `minutes`
    began: float  # by `time.monotonic`


def adapt(model: ModelFolder, task: Task, options: RunOptions, say: Callable[[str], None]) -> Report:
    """Resumes if the output folder has a checkpoint, and removes that once the model is written."""
    accelerator = start_accelerator()
    if accelerator.num_processes > 1:
        raise UsageError("adapt runs in one process. Use `raincap train match` to train in several.")
    device, checkpoint = accelerator.device, checkpoint_file(task.output, "adapt")
    backbone = load_backbone(model, "balanced").to(device)
    torch.manual_seed(task.seed)
    start = folders.write_start(model, backbone, checkpoint.with_name("adapt-start"))
    plain, before, after = (TorchMethod(start, backbone, method, device) for method in ("plain", "matched", "matched"))
    assert after.source is not None
    trained = MatchedEncoder(after.restorer, after.source)

    pairs, held_out = _split(task, TorchMethod(start, backbone, "matched", torch.device("cpu")))
    stage = MatchStage(trained, backbone, pairs, choose_schedule(backbone, device, trained_before=model.has("match")))
    if options.restart:
        checkpoint.unlink(missing_ok=True)
    state = resume_or_start(checkpoint, _identity(task, stage))
    earlier_seconds = state.seconds
    if state.step:
        say(f"resuming at step {state.step}")

    bench, count = Bench(backbone, held_out, plain, before, after), len(held_out.photos)
    if task.steps:
        _train_steps(task.steps, stage, state, checkpoint, task.seed, options, accelerator)
    else:
        end, each = task.began + 60 * task.minutes - earlier_seconds, bench.seconds_a_photo()
        count = min(count, max(2, int(_REPORT_SHARE * (end + earlier_seconds - time.monotonic()) / each)))
        deadline = end - (count + 0.5) * each  # The half is for saving.
        left = max(0.0, deadline - time.monotonic()) / 60
        say(f"training for {left:.1f} minutes" if left else "the budget leaves no time to train; raise --minutes")
        train_until(deadline, stage, state, checkpoint, task.seed, options, accelerator)
    say(f"measuring on {count} held-out photos")
    stage.eval()
    measures = bench.measure(count)

    rainy_photos = len(pairs.weather.photos) if isinstance(pairs, WithRealWeather) else 0
    if measures.saved == "trained":
        recipe = {"seed": task.seed, "weather": task.weather, **stage.schedule.model_dump(mode="json")}
        recipe |= {"start_from": printable(task.model), "rainy_photos": rainy_photos, "strength": measures.strength}
        validation = {"features": measures.distance["after"]}
        record = StageRecord(steps=state.step, photos=stage.count(False), recipe=recipe, validation=validation)
        start = folders.with_match(start, trained, record, measures.strength)
    folders.publish(start, task.output)
    report = Report(
        **dict(measures),
        model=printable(task.model),
        input_size=backbone.input_size,
        steps=state.step,
        training_photos=stage.count(False),
        rainy_training_photos=rainy_photos,
        minutes=(earlier_seconds + time.monotonic() - task.began) / 60,
        budget_minutes=None if task.steps else task.minutes,
    )
    report.save(task.output)
    shutil.rmtree(start.path)
    checkpoint.unlink()
    with suppress(OSError):  # It may hold other stages' checkpoints.
        checkpoint.parent.rmdir()
    return report


def _split(task: Task, frozen: TorchMethod) -> tuple[Pairs, HeldOut]:
    """Hold out one photo in five, up to the task's limit."""

    def parts(photos: Sequence[Path]) -> tuple[Sequence[Path], Sequence[Path]]:
        count = max(1, min(task.held_out, len(photos) // 5))
        return photos[:-count], photos[-count:]

    training, held_out = parts(task.photos)
    pairs: Pairs = RainedOn([*training, held_out[0]], find_preset(task.weather))  # The loop validates on the last.
    if not task.rainy:
        return pairs, HeldOut(held_out, task.weather, None, task.seed)
    assert frozen.restorer is not None
    seen, unseen = (RealWeather(part, frozen.restorer, frozen.backbone.input_size) for part in parts(task.rainy))
    return WithRealWeather(pairs, seen), HeldOut(held_out, task.weather, unseen, task.seed)


def _train_steps(
    steps: int, stage: MatchStage, state: RunState, checkpoint: Path, seed: int, options: RunOptions, accelerator: Any
) -> None:
    if state.step > steps:
        raise TrainingError(f"{checkpoint} is at step {state.step} already. Raise --steps, or pass --restart.")
    stage.schedule = stage.schedule.model_copy(update={"steps": steps})
    run(stage, state, checkpoint, seed, options, accelerator)


def _identity(task: Task, stage: MatchStage) -> dict[str, Any]:
    """The budget is no part of it, so that a resumed run may be given another."""
    return {
        "the model": [stage.backbone.encoder_id, fingerprint(stage.trained)],
        "seed": task.seed,
        "weather": task.weather,
        "the photos": _digest(stage.pairs.photos),
        "the rainy photos": _digest(task.rainy),
        "the schedule": stage.schedule.model_dump(mode="json", exclude={"steps"}),
    }


def _digest(photos: Sequence[Path]) -> str:
    return hashlib.sha256(ascii([photo.name for photo in photos]).encode()).hexdigest()
