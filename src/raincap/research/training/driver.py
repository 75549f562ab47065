"""The one training loop, and the driver by which `train`, `reproduce` and `adapt` start, resume and pace it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from raincap.errors import TrainingError, import_extra
from raincap.model.folder import StageRecord
from raincap.research.training.checkpoint import (
    Record,
    RunState,
    checkpoint_file,
    restore_checkpoint,
    resume_or_start,
    save_checkpoint,
)
from raincap.research.training.feature_store import Shards
from raincap.research.training.optimizers import descend, optimizers_for, rate_factor
from raincap.research.training.recipe import Schedule
from raincap.research.training.stage import Batch, Progress, Stage, TrainingBatches, validation_batch
from raincap.system.devices import find_device

_LAST_LEG = 6  # steps
_CHECKPOINT_SECONDS = 60.0
_CHECKPOINT_SHARE = 0.005  # of a run's time, at most, goes to writing checkpoints


@dataclass(frozen=True)
class RunOptions:
    """Choices that leave the result as it is."""

    minutes: float | None = None  # Pause after this long. The same call goes on from there.
    workers: int = 0  # threads that make the rain
    checkpoint_seconds: float | None = None  # By default a minute, or longer if a checkpoint is slow to write.
    restart: bool = False  # Discard what this stage has trained so far.
    on_step: Callable[[str, RunState, int], None] | None = None  # given the run's name, state and total of steps
    on_cache: Callable[[int, int], None] | None = None  # given the photos done, and their total


class Driver:
    """Call `resume`, and then one of the `train` methods. Checkpoints go into the folder `output`."""

    def __init__(self, output: Path, seed: int, weather: str, options: RunOptions) -> None:
        self.output, self.seed, self.weather, self.options = output, seed, weather, options
        self.accelerator = start_accelerator()
        self.deadline = None if options.minutes is None else time.monotonic() + 60 * options.minutes
        self._states: list[RunState] = []
        torch.manual_seed(seed)

    def once(self, write: Callable[[], object]) -> None:
        """The first process writes, after every process has read the folder and before any reads it again."""
        self.accelerator.wait_for_everyone()
        if self.accelerator.is_main_process:
            write()
        self.accelerator.wait_for_everyone()

    def discard(self, name: str) -> None:
        for run_name in (name, f"{name}-tune"):
            self.once(partial(checkpoint_file(self.output, run_name).unlink, missing_ok=True))

    def fill(self, *stores: Shards) -> bool:
        """Compute the features that the stores lack. False if the time ran out first."""
        return all(store.fill(self.accelerator, self.deadline, self.options.on_cache) for store in stores)

    def resume(self, name: str, stage: Stage, identity: dict[str, Any]) -> RunState:
        """Take up the run of this name where its checkpoint left it, if it has one. `identity` must be the same."""
        self.stage, self.checkpoint = stage, checkpoint_file(self.output, name)
        self.state = resume_or_start(self.checkpoint, identity)
        self._states.append(self.state)
        self.accelerator.wait_for_everyone()  # Every process has read the checkpoint before the first replaces it.
        return self.state

    def train(self, steps: int | None = None) -> bool:
        """Train to this step, or else to the schedule's last. False if the time ran out first."""
        steps = steps or self.stage.schedule.steps
        if self.state.step > steps:
            raise TrainingError(
                f"{self.checkpoint} is at step {self.state.step} already. Raise --steps, or pass --restart."
            )
        self._run(steps, None if self.deadline is None else self.deadline - time.monotonic(), self.options)
        return self.state.step == steps

    def shrink_checkpoint(self) -> None:
        """Once the last step is taken, Adam's state, which is two thirds of the file, is of no more use."""
        self.once(lambda: save_checkpoint(self.checkpoint, self.state, self.stage.trained, []))

    def train_until(self, deadline: float) -> None:
        """Train so that the learning rate has run down at `deadline`, a time of `time.monotonic`.

        The loop runs in legs. After each, the total of steps is set anew from that leg's pace, so the end
        holds even if the machine gets busier.
        """

        def leg(steps: int, seconds: float | None, options: RunOptions) -> float:
            began, first = time.monotonic(), self.state.step
            self._run(first + steps, seconds, options)
            return max(time.monotonic() - began, 1e-6) / (self.state.step - first)

        if self.state.step:
            pace = self.state.seconds / self.state.step
        else:
            unknown = 10 * self.stage.schedule.warmup + 1000  # So many that the rate does not begin to fall.
            quiet = replace(self.options, on_step=None)
            leg(unknown, 0, quiet)  # The first step also sets things up, so it is no measure of the rest.
            pace = leg(unknown, (deadline - time.monotonic()) / 30, quiet)
        while True:
            left = deadline - time.monotonic()
            steps = max(1, int(left / pace))
            pace = leg(steps, None if steps <= _LAST_LEG else left / 3, self.options)
            if self.state.step == self.stage.schedule.steps:
                return

    def record(self, schedule: Schedule, validation: dict[str, float] | None = None, **more: Any) -> StageRecord:
        """How the weights were made, by all the runs so far. `validation` stands in for the loop's own."""
        return StageRecord(
            steps=sum(state.step for state in self._states),
            photos=self.stage.count(validation=False),
            recipe={"seed": self.seed, "weather": self.weather, **schedule.model_dump(mode="json"), **more},
            validation=validation or (self.state.history[-1].validation if self.state.history else {}),
        )

    def _run(self, steps: int, seconds: float | None, options: RunOptions) -> None:
        self.stage.schedule = self.stage.schedule.model_copy(update={"steps": steps})
        options = replace(options, minutes=None if seconds is None else seconds / 60)
        run(self.stage, self.state, self.checkpoint, self.seed, options, self.accelerator)


def start_accelerator() -> Any:
    """One process, or one of those that `accelerate launch` or `torchrun` started.

    On a CPU, mixed precision pays only with AMX, so it is left to Accelerate's own setting, which is off by default.
    """
    accelerate = import_extra("accelerate", "train", "Training")
    cuda = torch.cuda.is_available() and find_device("auto").type == "cuda"
    return accelerate.Accelerator(
        cpu=not cuda,
        mixed_precision="bf16" if cuda and torch.cuda.is_bf16_supported(including_emulation=False) else None,
        kwargs_handlers=[accelerate.DistributedDataParallelKwargs(find_unused_parameters=True)],
    )


def run(stage: Stage, state: RunState, checkpoint: Path, seed: int, options: RunOptions, accelerator: Any) -> None:
    """Train from `state` until the steps or the minutes run out. Updates `stage` and `state` in place."""
    schedule = stage.schedule
    if schedule.batch % accelerator.num_processes:
        raise TrainingError(f"A batch of {schedule.batch} cannot be shared by {accelerator.num_processes} processes.")
    model = accelerator.prepare(stage)
    optimizers = optimizers_for(stage)
    if state.step:
        restore_checkpoint(checkpoint, stage.trained, optimizers)
    batches = TrainingBatches(stage, seed, accelerator.process_index, accelerator.num_processes)

    started = saved = time.monotonic()
    earlier_seconds = state.seconds
    interval = _CHECKPOINT_SECONDS if options.checkpoint_seconds is None else options.checkpoint_seconds
    for batch in batches.of(range(state.step, schedule.steps), options.workers):
        model.train()
        losses = model(_to(batch, accelerator.device), Progress(state.step, seed * 1_000_003 + state.step))
        accelerator.backward(losses["loss"])
        norm = torch.nn.utils.clip_grad_norm_(stage.trained.parameters(), schedule.clip or math.inf)
        means = {name: accelerator.reduce(loss.detach(), "mean").item() for name, loss in losses.items()}
        _require_finite([norm.item(), *means.values()], state, checkpoint)
        descend(optimizers, rate_factor(schedule, state.step))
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
            if stopping or now - saved >= interval:
                save_checkpoint(checkpoint, state, stage.trained, optimizers)
                saved = time.monotonic()
                if options.checkpoint_seconds is None:
                    interval = max(_CHECKPOINT_SECONDS, (saved - now) / _CHECKPOINT_SHARE)
            if options.on_step:
                options.on_step(checkpoint.stem, state, schedule.steps)
        if stopping:
            break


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
    validation = validate(stage, state.step, device)
    captions = stage.review(validation, device)
    state.history.append(Record(step=state.step, training=training, validation=validation, captions=captions))
    state.pending = []


def _require_finite(values: list[float], state: RunState, checkpoint: Path) -> None:
    if not all(map(math.isfinite, values)):
        kept = f"The last good checkpoint is {checkpoint}. " if checkpoint.exists() else ""
        raise TrainingError(f"The loss is no longer a number at step {state.step}. {kept}Lower the learning rate.")


def _to(batch: Batch, device: torch.device) -> Batch:
    return {name: tensor.to(device) for name, tensor in batch.items()}
