"""What the training loop asks of a stage."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from raincap.errors import TrainingError
from raincap.research.training.recipe import Schedule

Batch = dict[str, Tensor]
Losses = dict[str, Tensor]  # "loss" is minimised. The rest are only reported.


@dataclass(frozen=True)
class Progress:
    step: int  # steps finished
    seed: int  # the same in every process, for choices that a whole batch shares


class Stage(nn.Module):
    """Examples and a loss. All randomness comes from the arguments, so that a run can be replayed."""

    schedule: Schedule
    trained: nn.Module  # the part that learns, and that is saved

    def count(self, validation: bool) -> int:
        """The number of training, or held-out, examples."""
        raise NotImplementedError

    def example(self, index: int, validation: bool, rng: np.random.Generator) -> Batch:
        raise NotImplementedError

    def forward(self, batch: Batch, progress: Progress) -> Losses:
        """Means over the batch."""
        raise NotImplementedError

    def rate_of(self, name: str) -> float:
        """The learning rate of one parameter of `trained`, as a share of the schedule's."""
        return 1.0


class SplitStage(Stage):
    """Holds out its last photos for validation."""

    def __init__(self, photos: int, schedule: Schedule, held_out: int | None = None) -> None:
        super().__init__()
        self.schedule = schedule
        self.held_out = held_out or held_out_of(photos, schedule)
        self.rest = photos - self.held_out

    def count(self, validation: bool) -> int:
        return self.held_out if validation else min(self.rest, self.schedule.photos or self.rest)

    def place(self, index: int, validation: bool) -> int:
        """An example's place among all the photos."""
        return self.rest + index if validation else index


def held_out_of(photos: int, schedule: Schedule) -> int:
    """At most one in five, and at least one."""
    if photos < 2:
        raise TrainingError("Training needs at least two photos: one to learn from and one to validate on.")
    return max(1, min(schedule.validation_photos, photos // 5))
