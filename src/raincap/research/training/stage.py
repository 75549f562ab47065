"""What the training loop asks of a stage, and the batches that it makes of the stage's examples."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from raincap.errors import TrainingError
from raincap.research.training.recipe import Schedule

Batch = dict[str, Tensor]
Losses = dict[str, Tensor]  # "loss" is minimised. The rest are only reported.

_ORDER, _TRAINING, _VALIDATION = range(3)


@dataclass(frozen=True)
class Progress:
    step: int  # steps finished
    seed: int  # the same in every process, for choices that a whole batch shares


class Stage(nn.Module):
    """Examples and a loss. All randomness comes from the arguments, so that a run can be replayed."""

    trained: nn.Module  # the part that learns, and that is saved

    def __init__(self, photos: int, schedule: Schedule, held_out: int | None = None) -> None:
        """The last `held_out` of the photos are for validation."""
        super().__init__()
        self.schedule = schedule
        self.held_out = held_out or held_out_of(photos, schedule)
        self.rest = photos - self.held_out

    def count(self, validation: bool) -> int:
        """The number of training, or held-out, examples."""
        return self.held_out if validation else min(self.rest, self.schedule.photos or self.rest)

    def place(self, index: int, validation: bool) -> int:
        """An example's place among all the photos."""
        return self.rest + index if validation else index

    def example(self, index: int, validation: bool, rng: np.random.Generator) -> Batch:
        raise NotImplementedError

    def collate(self, examples: list[Batch]) -> Batch:
        return default_collate(examples)

    def forward(self, batch: Batch, progress: Progress) -> Losses:
        """Means over the batch."""
        raise NotImplementedError

    def review(self, validation: dict[str, float], device: torch.device) -> list[str]:
        """Raise TrainingError if these means show that the run has failed. Gives any captions to show beside them."""
        return []

    def rate_of(self, name: str) -> float:
        """The learning rate of one parameter of `trained`, as a share of the schedule's."""
        return 1.0


def held_out_of(photos: int, schedule: Schedule) -> int:
    """At most one in five, and at least one."""
    if photos < 2:
        raise TrainingError("Training needs at least two photos: one to learn from and one to validate on.")
    return max(1, min(schedule.validation_photos, photos // 5))


@dataclass
class TrainingBatches:
    """The batch of any step, as a function of the seed alone: not of workers, processes or interruptions."""

    stage: Stage
    seed: int
    process: int
    processes: int

    def __getitem__(self, step: int) -> Batch:
        size, count = self.stage.schedule.batch, self.stage.count(validation=False)
        examples = []
        for number in range(step * size + self.process, (step + 1) * size, self.processes):
            index = int(_shuffled(self.seed, number // count, count)[number % count])
            examples.append(self.stage.example(index, False, _rng(self.seed, _TRAINING, number)))
        return self.stage.collate(examples)

    def of(self, steps: range, workers: int) -> Generator[Batch, None, None]:
        """Yield each step's batch, which `workers` threads make ahead of time.

        A process that is spawned, as on macOS and Windows, would need a copy of the stage with its networks and files.
        """
        if not workers:
            yield from (self[step] for step in steps)
            return
        pool = ThreadPoolExecutor(workers, "raincap-rain")
        try:
            orders = (pool.submit(self.__getitem__, step) for step in steps)
            ahead = deque(islice(orders, 2 * workers))
            while ahead:
                ahead.extend(islice(orders, 1))
                yield ahead.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def validation_batch(stage: Stage, start: int) -> Batch:
    """Held-out examples from `start` on, with the same rain at every validation."""
    indices = range(start, min(start + stage.schedule.batch, stage.count(validation=True)))
    return stage.collate([stage.example(index, True, _rng(0, _VALIDATION, index)) for index in indices])


def _rng(*keys: int) -> np.random.Generator:
    return np.random.default_rng(keys)


@lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return _rng(seed, _ORDER, epoch).permutation(count)
