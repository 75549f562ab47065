"""Token merging (after Bolya et al., 2023): neighbouring patches that look alike go on as one token."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F


def merge(patches: Tensor, share: float) -> tuple[Tensor, Tensor, Tensor]:
    """Reduce a square grid of patches [N, D] to about `share` as many tokens.

    Gives the tokens, the number of each patch's token, and each token's count of patches.
    """
    normed = F.layer_norm(patches, patches.shape[-1:])
    first, second = _neighbours(math.isqrt(len(patches))).to(patches.device)
    order = (normed[first] * normed[second]).sum(1).argsort(descending=True, stable=True)
    pairs = list(zip(first[order].tolist(), second[order].tolist(), strict=True))
    leaders = torch.tensor(_lead(pairs, len(patches), round((1 - share) * len(patches))), device=patches.device)
    _, group, sizes = leaders.unique(return_inverse=True, return_counts=True)
    return patches.new_zeros(len(sizes), patches.shape[1]).index_add_(0, group, patches) / sizes[:, None], group, sizes


def _lead(pairs: list[tuple[int, int]], count: int, merges: int) -> list[int]:
    """The patch that each one joins, best pairs first. Only a lone patch joins, and only a leader: no chains form."""
    leader, leading = list(range(count)), set()
    for pair in pairs:
        for patch, other in (pair, pair[::-1]):
            if merges and leader[patch] == patch and patch not in leading and leader[other] == other:
                leader[patch] = other
                leading.add(other)
                merges -= 1
    return leader


@cache
def _neighbours(side: int) -> Tensor:
    """[2, pairs]: patches that touch at an edge or a corner."""
    places = torch.cartesian_prod(torch.arange(side), torch.arange(side))
    return ((places[:, None] - places).abs().amax(2) == 1).triu().nonzero().T
