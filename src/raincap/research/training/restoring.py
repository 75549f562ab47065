"""The restorer stage (section 4.3), and what it shares with matching: training on pairs."""

import numpy as np
import torch

from raincap.datasets.pairs import Pairs
from raincap.networks.restorer import Restorer, Window
from raincap.research.training.losses import restoration_losses
from raincap.research.training.recipe import PairSchedule, RestorerSchedule
from raincap.research.training.stage import Batch, Losses, Progress, SplitStage


class PairStage(SplitStage):
    schedule: PairSchedule

    def __init__(self, pairs: Pairs, schedule: PairSchedule) -> None:
        super().__init__(len(pairs.photos), schedule)
        self.pairs = pairs

    def example(self, index: int, validation: bool, rng: np.random.Generator) -> Batch:
        arrays = self.pairs.example(self.place(index, validation), self.schedule.size, rng)
        return {name: torch.from_numpy(array).permute(2, 0, 1) for name, array in arrays.items()}

    def window(self, progress: Progress, magnify: int = 1) -> Window:
        """The step's random window. Often it stops at an edge of the photo, so that edges get their share."""
        size = self.schedule.size
        side = self.schedule.window // magnify if self.schedule.window else size
        corner = np.random.default_rng(progress.seed).uniform(-side / 4, size - side * 3 / 4, 2)
        top, left = np.rint(corner).clip(0, size - side).astype(int).tolist()
        return Window(top, left, side)


class RestorerStage(PairStage):
    schedule: RestorerSchedule

    def __init__(self, restorer: Restorer, pairs: Pairs, schedule: RestorerSchedule) -> None:
        super().__init__(pairs, schedule)
        self.trained = restorer

    def forward(self, batch: Batch, progress: Progress) -> Losses:
        window = self.window(progress)
        truth = {name: window.cut(images) for name, images in batch.items()}
        return restoration_losses(self.trained(batch["rainy"], window), truth, self.schedule.losses)
