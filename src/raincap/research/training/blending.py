"""Weights part of the way between a start and what it was trained into."""

import torch
from torch import nn


class Start:
    """A module's weights as they are now, before it is trained."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.weights = module, [weight.detach().clone() for weight in module.parameters()]

    @torch.no_grad()
    def blend(self, share: float) -> None:
        """Keep only this share of the change since, and so more of what it knew (Wortsman et al., 2022)."""
        for weight, start in zip(self.module.parameters(), self.weights, strict=True):
            weight.lerp_(start.to(weight.device), 1 - share)
