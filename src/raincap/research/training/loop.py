"""The one training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from raincap.errors import TrainingError, import_extra
from raincap.networks.pixels import find_device
from raincap.research.training.batches import TrainingBatches, validation_batch
from raincap.research.training.checkpoint import Record, RunState, restore_checkpoint, save_checkpoint
from raincap.research.training.muon import Muon
from raincap.research.training.recipe import Schedule
from raincap.research.training.stage import Batch, Progress, Stage


@dataclass(frozen=True)
class RunOptions:
    """Choices that leave the result as it is."""

    minutes: float | None = None  # Pause after this long. The same call goes on from there.
    workers: int = 0  # threads that make the rain
    checkpoint_seconds: float = 60.0
    restart: bool = False  # Discard what this stage has trained so far.
    on_step: Callable[[str, RunState, int], None] | None = None  # given the run's name, state and total of steps
    on_cache: Callable[[int, int], None] | None = None  # given the photos done, and their total


def start_accelerator() -> Any:
    """One process, or one of those that `accelerate launch` or `torchrun` started."""
    accelerate = import_extra("accelerate", "train", "Training")
    cuda = torch.cuda.is_available() and find_device("auto").type == "cuda"
    return accelerate.Accelerator(
        cpu=not cuda,
        mixed_precision="bf16" if cuda and torch.cuda.is_bf16_supported(including_emulation=False) else "no",
        kwargs_handlers=[accelerate.DistributedDataParallelKwargs(find_unused_parameters=True)],
    )


def rate_factor(schedule: Schedule, step: int) -> float:
    rising = (step + 1) / (schedule.warmup + 1)
    falling = (schedule.steps - step) / max(schedule.decay * schedule.steps, 1)
    return min(1.0, rising, falling)


def run(stage: Stage, state: RunState, checkpoint: Path, seed: int, options: RunOptions, accelerator: Any) -> None:
    """Train from `state` until the steps or the minutes run out. Updates `stage` and `state` in place."""
    schedule = stage.schedule
    if schedule.batch % accelerator.num_processes:
        raise TrainingError(f"A batch of {schedule.batch} cannot be shared by {accelerator.num_processes} processes.")
    model = accelerator.prepare(stage)
    optimizers = _optimizers(stage)
    if state.step:
        restore_checkpoint(checkpoint, stage.trained, optimizers)
    batches = TrainingBatches(stage, seed, accelerator.process_index, accelerator.num_processes)

    started = saved = time.monotonic()
    earlier_seconds = state.seconds
    for batch in batches.of(range(state.step, schedule.steps), options.workers):
        model.train()
        losses = model(_to(batch, accelerator.device), Progress(state.step, seed * 1_000_003 + state.step))
        accelerator.backward(losses["loss"])
        norm = torch.nn.utils.clip_grad_norm_(stage.trained.parameters(), schedule.clip or math.inf)
        means = {name: accelerator.reduce(loss.detach(), "mean").item() for name, loss in losses.items()}
        _require_finite([norm.item(), *means.values()], state, checkpoint)
        _descend(optimizers, rate_factor(schedule, state.step))
        state.step += 1
        state.pending.append(means)
        finished = state.step == schedule.steps
        if finished or state.step % schedule.validate_every == 0:
            _record(stage, state, accelerator.device)
            _require_finite(list(state.history[-1].validation.values()), state, checkpoint)

        now = time.monotonic()
        state.seconds = earlier_seconds + now - started
        if options.minutes is not None and now - started >= 60 * options.minutes:
            accelerator.set_trigger()
        stopping = accelerator.check_trigger() or finished
        if accelerator.is_main_process:
            if stopping or now - saved >= options.checkpoint_seconds:
                save_checkpoint(checkpoint, state, stage.trained, optimizers)
                saved = now
            if options.on_step:
                options.on_step(checkpoint.stem, state, schedule.steps)
        if stopping:
            break


def _optimizers(stage: Stage) -> list[Optimizer]:
    """Adam for every parameter, or Muon for the matrices and Adam for the rest."""
    groups: dict[tuple[bool, float], list[torch.nn.Parameter]] = {}
    for name, parameter in stage.trained.named_parameters():
        if parameter.requires_grad:
            muon = stage.schedule.optimizer == "muon" and parameter.ndim > 1
            groups.setdefault((muon, stage.schedule.learning_rate * stage.rate_of(name)), []).append(parameter)
    kinds: dict[bool, Callable[[list[dict[str, Any]]], Optimizer]] = {
        False: torch.optim.Adam,
        True: partial(Muon, weight_decay=stage.schedule.weight_decay),
    }
    return [kinds[muon]([{"params": group, "lr": rate, "peak": rate}]) for (muon, rate), group in groups.items()]


def _descend(optimizers: list[Optimizer], factor: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * factor
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def validate(stage: Stage, step: int, device: torch.device) -> dict[str, float]:
    stage.eval()
    count, size = stage.count(validation=True), stage.schedule.batch
    means: dict[str, float] = {}
    for start in range(0, count, size):
        for name, loss in stage(_to(validation_batch(stage, start), device), Progress(step, start)).items():
            means[name] = means.get(name, 0.0) + loss.item() * min(size, count - start) / count
    return means


def _record(stage: Stage, state: RunState, device: torch.device) -> None:
    training = {name: sum(row[name] for row in state.pending) / len(state.pending) for name in state.pending[0]}
    state.history.append(Record(step=state.step, training=training, validation=validate(stage, state.step, device)))
    state.pending = []


def _require_finite(values: list[float], state: RunState, checkpoint: Path) -> None:
    if not all(map(math.isfinite, values)):
        kept = f"The last good checkpoint is {checkpoint}. " if checkpoint.exists() else ""
        raise TrainingError(f"The loss is no longer a number at step {state.step}. {kept}Lower the learning rate.")


def _to(batch: Batch, device: torch.device) -> Batch:
    return {name: tensor.to(device) for name, tensor in batch.items()}
