"""Token merging (after Bolya et al., 2023): neighbouring patches that look alike go on as one token."""

import math

import numpy as np

_NEIGHBOURS = ((0, 1), (1, -1), (1, 0), (1, 1))  # down and across


def merge(patches: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Group a square grid of patches [N, D] into about `share` as many tokens.

    Gives the number of each patch's token, and each token's count of patches.
    """
    merges = round((1 - share) * len(patches))
    leaders = _lead(_pairs_by_likeness(patches) if merges else [], len(patches), merges)
    _, group, sizes = np.unique(leaders, return_inverse=True, return_counts=True)
    return group, sizes


def _pairs_by_likeness(patches: np.ndarray) -> list[tuple[int, int]]:
    """The patches that touch at an edge or a corner, most alike first."""
    side = math.isqrt(len(patches))
    centred = patches - patches.mean(1, keepdims=True)
    normed = centred / np.sqrt(np.einsum("nd,nd->n", centred, centred) / patches.shape[1] + 1e-5)[:, None]
    columns = np.arange(len(patches)) % side
    pairs: list[tuple[float, int, int]] = []
    for down, across in _NEIGHBOURS:
        step = down * side + across
        likeness = np.einsum("nd,nd->n", normed[: len(normed) - step], normed[step:])
        (firsts,) = np.nonzero(np.isin(columns[: len(likeness)] + across, range(side)))
        pairs += zip((-likeness[firsts]).tolist(), firsts.tolist(), (firsts + step).tolist(), strict=True)
    return [(first, second) for _, first, second in sorted(pairs)]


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
