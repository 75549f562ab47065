"""The batch of any step, as a function of the seed alone: not of workers, processes or interruptions."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from torch.utils.data import Dataset, default_collate

from raincap.errors import ImageError
from raincap.training.stage import Batch, Stage

_ORDER, _TRAINING, _VALIDATION = range(3)


@dataclass
class TrainingBatches(Dataset[Batch | ImageError]):
    stage: Stage
    seed: int
    process: int
    processes: int

    def __getitem__(self, step: int) -> Batch | ImageError:
        size, count = self.stage.schedule.batch, self.stage.count(validation=False)
        examples = []
        for number in range(step * size + self.process, (step + 1) * size, self.processes):
            index = int(_shuffled(self.seed, number // count, count)[number % count])
            try:
                examples.append(self.stage.example(index, False, _rng(self.seed, _TRAINING, number)))
            except ImageError as error:
                return error  # Raised in a worker, it would arrive wrapped in a traceback.
        return default_collate(examples)


def validation_batch(stage: Stage, start: int) -> Batch:
    """Held-out examples from `start` on, with the same rain at every validation."""
    indices = range(start, min(start + stage.schedule.batch, stage.count(validation=True)))
    return default_collate([stage.example(index, True, _rng(0, _VALIDATION, index)) for index in indices])


def _rng(*keys: int) -> np.random.Generator:
    return np.random.default_rng(keys)


@lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return _rng(seed, _ORDER, epoch).permutation(count)
