"""Token merging (after Bolya et al., 2023): neighbouring patches that look alike go on as one token."""

import math
from functools import cache

import numpy as np

_NEIGHBOURS = ((0, 1), (1, -1), (1, 0), (1, 1))  # down and across


def merge(patches: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Group a square grid of patches [N, D] into about `share` as many tokens.

    Gives the number of each patch's token, and each token's count of patches.
    """
    if share == 1:
        return np.arange(len(patches)), np.ones(len(patches), int)
    side = math.isqrt(len(patches))
    centred = patches - patches.mean(1, keepdims=True)
    normed = centred / np.sqrt(np.einsum("nd,nd->n", centred, centred) / patches.shape[1] + 1e-5)[:, None]
    likeness = [
        np.einsum("nd,nd->n", normed[: len(normed) - step], normed[step:])[firsts] for step, firsts in touching(side)
    ]
    return merge_alike(np.concatenate(likeness), side, share)


def merge_alike(likeness: np.ndarray, side: int, share: float) -> tuple[np.ndarray, np.ndarray]:
    """As `merge`, given how alike each pair of `touching` is."""
    pairs = np.hstack([[firsts, firsts + step] for step, firsts in touching(side)])
    best_first = pairs.T[np.lexsort([*pairs[::-1], -likeness])].tolist()
    leaders = _lead(best_first, side**2, round((1 - share) * side**2))
    _, group, sizes = np.unique(leaders, return_inverse=True, return_counts=True)
    return group, sizes


@cache
def touching(side: int) -> list[tuple[int, np.ndarray]]:
    """For each direction: the step to a neighbour in a square grid, and the patches that have one there."""
    rows, columns = np.divmod(np.arange(side**2), side)
    return [
        (down * side + across, np.flatnonzero((rows + down < side) & np.isin(columns + across, range(side))))
        for down, across in _NEIGHBOURS
    ]


def _lead(pairs: list[list[int]], count: int, merges: int) -> list[int]:
    """The patch that each one joins, best pairs first. Only a lone patch joins, and only a leader: no chains form."""
    leader, leading = list(range(count)), set()
    for pair in pairs:
        if not merges:
            break
        for patch, other in (pair, pair[::-1]):
            if merges and leader[patch] == patch and patch not in leading and leader[other] == other:
                leader[patch] = other
                leading.add(other)
                merges -= 1
    return leader
