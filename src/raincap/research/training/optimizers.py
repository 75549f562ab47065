"""How the weights move: the optimizers, and the course of the learning rate."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from raincap.research.training.recipe import Schedule
from raincap.research.training.stage import Stage


def rate_factor(schedule: Schedule, step: int) -> float:
    rising = (step + 1) / (schedule.warmup + 1)
    falling = (schedule.steps - step) / max(schedule.decay * schedule.steps, 1)
    return min(1.0, rising, falling)


def optimizers_for(stage: Stage) -> list[Optimizer]:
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


def descend(optimizers: list[Optimizer], factor: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * factor
        optimizer.step()
        optimizer.zero_grad()


def orthogonalise(matrix: Tensor) -> Tensor:
    """Bring every singular value near to 1 with five Newton–Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.7750 * gram + 2.0315 * gram @ gram) @ matrix
    return matrix


class Muon(Optimizer):
    """Momentum made orthogonal (Jordan et al., 2024), which learns more from each photo than Adam.

    PyTorch's own takes no convolutions, and works in bfloat16, which most CPUs only emulate.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float = 0.9, weight_decay: float = 0.0) -> None:
        super().__init__(groups, {"momentum": momentum})
        self.weight_decay = weight_decay

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                velocity.lerp_(weight.grad, 1 - group["momentum"])
                update = orthogonalise(weight.grad.lerp(velocity, group["momentum"]).flatten(1))
                weight.mul_(1 - self.weight_decay * group["lr"])
                # Scaled to the size of Adam's updates, so that one learning rate serves both.
                weight.sub_(update.reshape_as(weight), alpha=0.2 * max(update.shape) ** 0.5 * group["lr"])
