"""Seeded intervals and paired tests over per-image values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

SEED = 0
RESAMPLES = 1_000
PERMUTATIONS = 10_000
_CELLS_AT_ONCE = 1_000_000  # Bounds memory on large sets.

# Turns column means (..., columns) into one or more figures (..., figures).
Statistic = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


def resampled_means(table: np.ndarray) -> np.ndarray:
    """Column means (RESAMPLES, columns) of a table (images, columns) whose rows are drawn with replacement.

    The draws depend only on the number of rows, so tables of the same images are resampled in pairs.
    """
    random = np.random.default_rng(SEED)
    count = len(table)
    means = []
    for size in _batch_sizes(RESAMPLES, count):
        draws = random.integers(count, size=(size, count)) + count * np.arange(size)[:, None]
        times_drawn = np.bincount(draws.ravel(), minlength=size * count).reshape(size, count)
        means.append(times_drawn.astype(float) @ table / count)
    return np.concatenate(means)


def percentile_interval(samples: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(samples, [2.5, 97.5])
    return float(low), float(high)


def mean_interval(x: ArrayLike) -> Estimate:
    table = _paired(x)
    return Estimate(float(table.mean()), *percentile_interval(resampled_means(table)))


def ratio_interval(numerator: ArrayLike, denominator: ArrayLike) -> Estimate:
    """The ratio of two means over the same images. The interval grows wide as the second nears 0."""
    table = _paired(numerator, denominator)
    top, bottom = table.mean(axis=0)
    if bottom == 0:
        raise ValueError("The denominator's mean is zero.")
    tops, bottoms = resampled_means(table).T
    defined = bottoms != 0
    return Estimate(float(top / bottom), *percentile_interval(tops[defined] / bottoms[defined]))


def balanced_interval(truth: ArrayLike, said: ArrayLike) -> Estimate | None:
    """Balanced accuracy: the mean of the accuracies on the true cases and the false. None if it lacks either."""
    holds, right = np.asarray(truth, bool), np.asarray(truth, bool) == np.asarray(said, bool)
    if holds.all() or not holds.any():
        return None
    table = _paired(right & holds, holds, right & ~holds, ~holds)
    means = np.vstack([table.mean(0), resampled_means(table)])
    means = means[(means[:, 1::2] > 0).all(1)]
    value, *samples = (means[:, ::2] / means[:, 1::2]).mean(1)
    return Estimate(float(value), *percentile_interval(np.array(samples)))


def won_back(method: ArrayLike, plain_rain: ArrayLike, plain_clear: ArrayLike) -> Estimate | None:
    """(method − plain in rain) / (plain on clear − plain in rain), or None if rain cost nothing."""
    ours, rain, clear = _paired(method, plain_rain, plain_clear).T
    if (clear - rain).mean() <= 1e-12:
        return None
    return ratio_interval(ours - rain, clear - rain)


def spearman_interval(x: ArrayLike, y: ArrayLike) -> Estimate | None:
    """Spearman's rank correlation, with ties given their mean rank. None if either is constant."""
    levels = np.stack([np.unique(column, return_inverse=True)[1] for column in _paired(x, y).T])
    if (value := _spearman(levels)) is None:
        return None
    random, count = np.random.default_rng(SEED), levels.shape[1]
    samples = [_spearman(levels[:, random.integers(count, size=count)]) for _ in range(RESAMPLES)]
    return Estimate(value, *percentile_interval(np.array([each for each in samples if each is not None])))


def _spearman(levels: np.ndarray) -> float | None:
    """Of two rows of small whole numbers, which counting ranks with no sort."""
    ranks = []
    for row in levels:
        ties = np.bincount(row)
        ranks.append((ties.cumsum() - (ties + len(row)) / 2)[row])  # less their mean
    x, y = ranks
    spread = np.sqrt((x @ x) * (y @ y))
    return float(x @ y / spread) if spread else None


def paired_test(a: ArrayLike, b: ArrayLike) -> float:
    """Two-sided p-value for "a and b have the same mean", from values on the same images."""
    table = _paired(a, b)
    return float(permutation_test(table[:, :1], table[:, 1:], lambda means: means)[0])


def permutation_test(a: np.ndarray, b: np.ndarray, statistic: Statistic) -> np.ndarray:
    """How often swapping the two systems' rows at random gives each figure as large a gap as it has."""
    random = np.random.default_rng(SEED)
    mean_a, mean_b = a.mean(axis=0), b.mean(axis=0)
    observed = np.abs(statistic(mean_a) - statistic(mean_b))
    step = (b - a) / len(a)
    as_large = np.zeros(observed.shape)
    for size in _batch_sizes(PERMUTATIONS, len(a)):
        shift = random.integers(2, size=(size, len(a)), dtype=bool).astype(float) @ step
        gaps = np.abs(statistic(mean_a + shift) - statistic(mean_b - shift))
        as_large += (gaps >= observed - 1e-12).sum(axis=0)  # A tie must not be lost to rounding.
    return (as_large + 1) / (PERMUTATIONS + 1)


def _paired(*columns: ArrayLike) -> np.ndarray:
    arrays = [np.asarray(column, dtype=float) for column in columns]
    shapes = [array.shape for array in arrays]
    if len(set(shapes)) > 1 or arrays[0].ndim != 1 or not arrays[0].size:
        raise ValueError(f"Expected one value for each of the same images, not shapes {shapes}.")
    table = np.stack(arrays, axis=1)
    if not np.isfinite(table).all():
        raise ValueError("Per-image values must be finite.")
    return table


def _batch_sizes(total: int, images: int) -> Iterator[int]:
    size = max(1, _CELLS_AT_ONCE // images)
    for start in range(0, total, size):
        yield min(size, total - start)
