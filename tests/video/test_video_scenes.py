import numpy as np
import pytest
from conftest import draw_scene
from PIL import Image

from raincap.video.scenes import ChangeDetector, Scene
from raincap.video.selection import combine_burst
from raincap.weather.streaks import NoiseStreaks, Particles
from raincap.weather.synthesis import Weather, render

VEIL = Weather(beta=3.9, streaks=(NoiseStreaks(),))  # 2% of the light arrives: five grey levels from black to white.
DOWNPOUR = Weather(beta=0.3, near_streaks=(Particles(length=80, thickness=3, cover=0.15, brightness=0.9),))
SHOWER = Weather(beta=1, near_streaks=(Particles(length=60, thickness=2, cover=0.05, brightness=0.6),))


def picture(number):
    return np.asarray(draw_scene(number)[0].resize((320, 240), Image.Resampling.BICUBIC))


def burst(pictures, weather, seed=0):
    rng, depth = np.random.default_rng(seed), np.ones((2, 2), np.float32)
    rainy = [render(each / np.float32(255), weather, rng, depth).rainy for each in pictures]
    return [np.rint(each * 255).astype(np.uint8) for each in rainy]


def error(one, other):
    return np.abs(one.astype(int) - other).mean()


@pytest.mark.parametrize("weather", [VEIL, DOWNPOUR], ids=["veil", "downpour"])
def test_rain_is_no_change_but_a_cut_is(weather):
    first, later, cut = (burst([picture(number)] * 7, weather, seed) for seed, number in enumerate((0, 0, 6)))
    assert not ChangeDetector().changed(Scene(later), Scene(first))
    assert ChangeDetector().changed(Scene(cut), Scene(first))


def test_exposure_is_no_change_but_an_arrival_is():
    arrival = picture(0).copy()
    arrival[150:220, 230:310] = 10
    first = Scene(burst([picture(0)] * 7, DOWNPOUR))
    assert not ChangeDetector().changed(Scene(burst([picture(0) * 0.8] * 7, DOWNPOUR, 1)), first)
    assert ChangeDetector().changed(Scene(burst([arrival] * 7, DOWNPOUR, 2)), first)


def walking(height, left=270):
    """Seven frames in which a dark figure of that share of the frame's height walks at a person's pace."""
    pictures, tall = [picture(0).copy() for _ in range(7)], round(240 * height)
    for step, each in enumerate(pictures):
        each[230 - tall : 230, left + step * tall // 12 :][:, : tall // 3] = 25
    return pictures


@pytest.mark.parametrize("frames", [7, 1])
def test_a_far_walker_is_reported_coming_and_going(frames):
    empty, again, walker = (
        Scene(burst(pictures[:frames], SHOWER, seed))
        for seed, pictures in enumerate([[picture(0)] * 7, [picture(0)] * 7, walking(1 / 7)])
    )
    assert not ChangeDetector().changed(again, empty)
    assert ChangeDetector().changed(walker, empty) and ChangeDetector().changed(again, walker)


def test_sensitivity_sets_how_small_a_change_counts():
    empty, walkers = Scene([picture(0)] * 3), [Scene(walking(1 / part)[:3]) for part in (4, 8, 16, 24, 32, 48)]
    counts = [sum(ChangeDetector(sensitivity=each).changed(one, empty) for one in walkers) for each in (0, 0.5, 1)]
    assert counts == sorted(counts) and counts[0] < counts[-1]


def test_nothing_outside_the_zones_counts_however_near_or_large():
    lorry = picture(0).copy()
    lorry[:, :240] = 255
    empty, passing, walker = Scene([picture(0)] * 7), Scene([lorry] * 7), Scene(walking(1 / 7))
    for gate in (ChangeDetector(zones=[(0.78, 0.5, 1, 1)]), ChangeDetector(ignore=[(0, 0, 0.77, 1)])):
        assert not gate.changed(passing, empty) and gate.changed(walker, empty)
    assert not ChangeDetector(zones=[(0.5, 0, 1, 1)], ignore=[(0.8, 0.7, 1, 1)]).changed(walker, empty)


def test_a_cut_within_a_burst_is_found_at_the_next():
    frames = burst([picture(0)] * 2 + [picture(6)] * 5, DOWNPOUR)
    assert ChangeDetector().changed(Scene(burst([picture(6)] * 7, DOWNPOUR, 1)), Scene(frames))


def test_combining_takes_out_most_of_the_streaks():
    frames, dry = burst([picture(0)] * 7, DOWNPOUR), burst([picture(0)], Weather(beta=0.3))[0]
    assert error(combine_burst(frames, Scene(frames)), dry) < 0.2 * error(frames[0], dry)


@pytest.mark.parametrize("shades", [(0, 30), (225, 255), (0, 255)], ids=["dark", "bright", "patterned"])
def test_combining_neither_erases_what_moves_nor_leaves_its_ghost(shades):
    pattern = np.random.default_rng(0).integers(*shades, (8, 8, 1)).repeat(5, 0).repeat(5, 1)
    pictures = [picture(1).copy() for _ in range(7)]
    for step, each in enumerate(pictures):
        each[100:140, 20 + 30 * step : 60 + 30 * step] = pattern
    combined = combine_burst(pictures, Scene(pictures))
    assert combined is not pictures[0]
    assert error(combined[100:140, 20:60], pattern) < 3
    assert error(combined[100:140], pictures[0][100:140]) < 2


def test_a_moving_camera_and_a_change_of_size_are_not_combined():
    pan = burst([np.roll(picture(0), 4 * step, 1) for step in range(7)], Weather(beta=1, streaks=VEIL.streaks))
    assert combine_burst(pan, Scene(pan)) is pan[0]
    resized = [picture(0)] * 3 + [picture(0)[::2, ::2]] * 4
    assert combine_burst(resized, Scene(resized)) is resized[0]
