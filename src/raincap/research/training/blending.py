"""Weights that lie between two models': a start and what it was trained into, or two rounds."""

import torch
from torch import nn

from raincap.networks.adapters import LowRank


class Start:
    """A module's weights as they are now, before it is trained."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.weights = module, [weight.detach().clone() for weight in module.parameters()]

    @torch.no_grad()
    def blend(self, share: float) -> None:
        """Keep only this share of the change since, and so more of what it knew (Wortsman et al., 2022)."""
        for weight, start in zip(self.module.parameters(), self.weights, strict=True):
            weight.lerp_(start.to(weight.device), 1 - share)


@torch.no_grad()
def average_into(style: nn.Module, other: nn.Module) -> None:
    """Refit each adapter of `style` to the mean of its correction and that of `other`'s adapter of the same name.

    Each round factors its adapters anew, so the mean of two rounds' weights would mean nothing.
    """
    for name, ours in style.named_children():
        theirs = other.get_submodule(name)
        assert isinstance(ours, LowRank) and isinstance(theirs, LowRank)
        down, up = torch.cat([ours.down.weight, theirs.down.weight]), torch.cat([ours.up.weight, theirs.up.weight], 1)
        both = LowRank(down.shape[1], len(up), len(down), bias=False).to(up.device)
        both.load_state_dict({"down.weight": down, "up.weight": up})
        ours.refit(both, 0.5)
