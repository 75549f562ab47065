"""The restorer stage (section 4.3), and what it shares with matching: training on pairs."""

import numpy as np
import torch

from raincap.datasets.pairs import Pairs
from raincap.errors import TrainingError
from raincap.models.restorer import Restorer, Window
from raincap.training.losses import restoration_losses
from raincap.training.recipe import PairSchedule, RestorerSchedule
from raincap.training.stage import Batch, Losses, Progress, Stage


class PairStage(Stage):
    """Holds out the last pairs for validation: at most one in five, and at least one."""

    schedule: PairSchedule

    def __init__(self, pairs: Pairs, schedule: PairSchedule) -> None:
        super().__init__()
        if len(pairs.photos) < 2:
            raise TrainingError("Training needs at least two photos: one to learn from and one to validate on.")
        self.pairs, self.schedule = pairs, schedule
        self.held_out = max(1, min(schedule.validation_photos, len(pairs.photos) // 5))

    def count(self, validation: bool) -> int:
        rest = len(self.pairs.photos) - self.held_out
        return self.held_out if validation else min(rest, self.schedule.photos or rest)

    def example(self, index: int, validation: bool, rng: np.random.Generator) -> Batch:
        first = len(self.pairs.photos) - self.held_out if validation else 0
        arrays = self.pairs.example(first + index, self.schedule.size, rng)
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
