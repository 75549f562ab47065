"""The batch of any step, as a function of the seed alone: not of workers, processes or interruptions."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

import numpy as np
from torch.utils.data import default_collate

from raincap.research.training.stage import Batch, Stage

_ORDER, _TRAINING, _VALIDATION = range(3)


@dataclass
class TrainingBatches:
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
        return default_collate(examples)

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
    return default_collate([stage.example(index, True, _rng(0, _VALIDATION, index)) for index in indices])


def _rng(*keys: int) -> np.random.Generator:
    return np.random.default_rng(keys)


@lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return _rng(seed, _ORDER, epoch).permutation(count)
