"""What the training loop asks of a stage."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from raincap.training.recipe import Schedule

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
