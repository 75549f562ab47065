"""Intervals and tests against textbook results."""

import itertools

import numpy as np
import pytest

from raincap.research.evaluation.statistics import Estimate, mean_interval, paired_test, ratio_interval, won_back


def test_mean_interval_is_near_the_normal_one():
    x = np.random.default_rng(1).normal(3, 2, 2500)
    half = 1.96 * x.std() / 50
    found = mean_interval(x)
    assert found.value == pytest.approx(x.mean())
    assert (found.low, found.high) == pytest.approx((x.mean() - half, x.mean() + half), abs=0.15 * half)
    assert mean_interval(x) == found


def test_intervals_cover_the_true_mean_about_95_times_in_100():
    samples = np.random.default_rng(2).normal(size=(300, 60))
    assert 0.90 <= np.mean([found.low < 0 < found.high for found in map(mean_interval, samples)]) <= 0.98


def test_ratio_is_resampled_in_pairs():
    x = np.random.default_rng(3).uniform(1, 9, 40)
    assert ratio_interval(2 * x, x) == Estimate(2, 2, 2)


def test_won_back_gives_the_papers_figure():
    noise = np.tile([0.1, -0.1], 20)
    found = won_back(0.84 + noise, np.full(40, 0.27), 1.04 - noise)
    assert found.value == pytest.approx(0.74, abs=0.005)
    assert found.low < found.value < found.high


@pytest.mark.parametrize("clear", [[0.5, 0.3], [0.1, 0.2]])
def test_nothing_is_won_back_when_rain_cost_nothing(clear):
    assert won_back([0.9, 0.9], [0.3, 0.5], clear) is None


def test_won_back_stays_finite_when_rain_hurt_one_image():
    assert won_back([1, 1, 0.5], [1, 1, 0], [1, 1, 1]) == Estimate(0.5, 0.5, 0.5)


@pytest.mark.parametrize("seed", range(4))
def test_paired_test_is_near_the_exact_one(seed):
    a, b = np.random.default_rng(seed).normal([[0.5], [0]], size=(2, 10))
    signs = np.array(list(itertools.product([1, -1], repeat=10)))
    exact = np.mean(np.abs(signs @ (a - b)) >= abs((a - b).sum()) - 1e-9)
    assert paired_test(a, b) == pytest.approx(exact, abs=0.02)
    assert paired_test(b, a) == paired_test(a, b)


def test_paired_test_at_its_extremes():
    x = np.random.default_rng(4).normal(size=100)
    assert paired_test(x, x) == 1
    assert 0 < paired_test(x + 0.01, x) < 0.001


@pytest.mark.parametrize(("a", "b"), [([], []), ([1, 2], [1]), ([1, np.nan], [1, 2]), ([1, 2], [1, -1])])
def test_unusable_values_are_refused(a, b):
    with pytest.raises(ValueError):
        ratio_interval(a, b)
