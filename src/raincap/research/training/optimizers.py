"""How the weights move: the optimizers, and the course of the learning rate."""

from collections import defaultdict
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


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring every singular value of each matrix [..., M, N] near to 1 with five Newton–Schulz steps."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalise(matrices.mT).mT
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = 3.4445 * matrices + (-4.7750 * gram + 2.0315 * gram @ gram) @ matrices
    return matrices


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
            alike = defaultdict(list)  # Weights of one shape go together, which spares a GPU thousands of calls.
            for weight in group["params"]:
                if weight.grad is not None:
                    if "velocity" not in self.state[weight]:
                        self.state[weight]["velocity"] = torch.zeros_like(weight)
                    velocity = self.state[weight]["velocity"].lerp_(weight.grad, 1 - group["momentum"])
                    alike[weight.shape].append((weight, weight.grad.lerp(velocity, group["momentum"])))
            for pairs in alike.values():
                weights, directions = zip(*pairs, strict=True)
                updates = orthogonalise(torch.stack(directions).flatten(2))
                # Scaled to the size of Adam's updates, so that one learning rate serves both.
                rate = 0.2 * max(updates.shape[1:]) ** 0.5 * group["lr"]
                for weight, update in zip(weights, updates, strict=True):
                    weight.mul_(1 - self.weight_decay * group["lr"]).sub_(update.reshape_as(weight), alpha=rate)
