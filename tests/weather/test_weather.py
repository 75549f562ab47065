"""The rain equation, the streaks, the depth prior, the camera and the presets."""

import hashlib
import math
from dataclasses import fields, replace

import numpy as np
import pytest
from PIL import Image

import raincap
from raincap.media.images import to_float
from raincap.weather.api import Shower
from raincap.weather.camera_effects import Camera
from raincap.weather.depth import prior_depth, varied_depth
from raincap.weather.equation import compose, invert
from raincap.weather.presets import PRESETS, paper
from raincap.weather.streaks import NoiseStreaks, Particles
from raincap.weather.synthesis import Weather, render

rng = np.random.default_rng
HALF_LEVEL = 0.5 / 255 + 1e-5


def scene(height=48, width=72, seed=0):
    """Blocks of colour, read-only so that any change to the input fails."""
    blocks = Image.fromarray(rng(seed).integers(0, 256, (4, 6, 3), dtype=np.uint8))
    pixels = np.asarray(blocks.resize((width, height), Image.Resampling.NEAREST)) / np.float32(255)
    pixels.flags.writeable = False
    return pixels


def photo(*args, **options):
    return Image.fromarray(np.rint(scene(*args, **options) * 255).astype(np.uint8))


def test_eq_4_on_numbers_worked_by_hand():
    assert compose(0.2, [0.1, 0.3], 0.25, 0.8) == pytest.approx(0.75)  # 0.25 × 0.6 + 0.75 × 0.8
    assert invert(0.75, 0.4, 0.25, 0.8) == pytest.approx(0.2)


@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_eq_4_pixel_by_pixel_and_eq_8_undoes_it(count):
    random = rng(count)
    clean, light, layers = random.random((4, 5, 3)), random.random((4, 5, 3)), random.random((count, 4, 5, 3))
    transmission, before = random.uniform(0.01, 1, (4, 5, 1)), clean.copy()
    rainy = compose(clean, layers, transmission, light)
    for y, x, c in np.ndindex(rainy.shape):
        t, behind = transmission[y, x, 0], clean[y, x, c] + math.fsum(layers[:, y, x, c])
        assert rainy[y, x, c] == pytest.approx(light[y, x, c] + t * (behind - light[y, x, c]))
    np.testing.assert_allclose(invert(rainy, layers.sum(0), transmission, light), before, atol=1e-12)
    np.testing.assert_array_equal(clean, before)


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("size", [(1, 1), (2, 3), (1, 900), (700, 2), (48, 72)])
def test_every_preset_at_any_size_obeys_eq_4(name, size):
    for seed in range(3):
        clean, weather = scene(*size, seed), PRESETS[name](rng(seed))
        recorded = render(clean, weather, rng(seed)).rainy
        assert recorded.shape == clean.shape and recorded.dtype == np.float32
        assert recorded.min() >= 0 and recorded.max() <= 1
        made = render(clean, replace(weather, camera=Camera()), rng(seed))
        assert made.light.shape == made.streaks.shape == clean.shape and made.depth.shape == size
        np.testing.assert_allclose(made.transmission[..., 0], np.exp(-weather.beta * made.depth), rtol=1e-5)
        expected = made.light + made.transmission * (clean + made.streaks - made.light)
        np.testing.assert_allclose(made.rainy, expected, atol=HALF_LEVEL)


@pytest.mark.parametrize("name", PRESETS)
def test_the_seed_decides_the_rain(name):
    clean = photo()
    first, again, other = (raincap.add_rain(clean, weather=name, seed=seed).tobytes() for seed in (1, 1, 2))
    assert first == again
    assert (first == other == clean.tobytes()) if name == "clear" else (first != other)
    assert clean.tobytes() == photo().tobytes()


def test_each_photo_gets_its_own_weather():
    assert len({Shower(photo(8, 8, seed), "paper", 0).sky.weather for seed in range(10)}) == 10


def test_wrong_arguments_are_usage_errors():
    with pytest.raises(raincap.UsageError, match=r"'hail'.*paper"):
        raincap.add_rain(photo(), weather="hail")
    with pytest.raises(raincap.UsageError, match="negative"):
        raincap.add_rain(photo(), seed=-1)


def test_the_paper_preset_fills_the_published_ranges():
    drawn = [paper(rng(seed)) for seed in range(500)]
    streaks = [layer for weather in drawn for layer in weather.streaks]
    for values, low, high in [
        ([weather.beta for weather in drawn], 2.6, 4.6),
        ([weather.light[0] for weather in drawn], 0.3, 0.9),
        ([layer.angle for layer in streaks], -10, 10),
        ([layer.length for layer in streaks], 21, 60),
        ([layer.mean for layer in streaks], -1, -0.8),
        ([layer.variance for layer in streaks], 0.7, 1),
    ]:
        margin = 0.03 * (high - low)
        assert low <= min(values) < low + margin and high - margin < max(values) <= high
    assert all(layer.gain == pytest.approx(0.2 + 0.04 * layer.length) for layer in streaks)
    assert all(len(set(weather.light)) == 1 and weather.camera == Camera() for weather in drawn)
    for weather in drawn[:10]:
        made = render(scene(), weather, rng(0))
        assert 0.01 <= made.transmission.min() <= 0.075
        assert (scene() + made.streaks).max() <= 1 + 1e-6


@pytest.mark.parametrize("kind", [NoiseStreaks(), Particles(spread=0, length=80, cover=0.2)])
@pytest.mark.parametrize("angle", [-40, -10, 0, 7, 25])
def test_streaks_fall_at_their_angle(kind, angle):
    """The picture is most like itself when it is shifted along the streaks."""
    weather = Weather(streaks=(replace(kind, angle=angle),))
    picture = render(np.zeros((240, 360, 3), np.float32), weather, rng(0), np.ones((1, 1), np.float32)).rainy
    grey, down, shifts = picture[..., 0] - picture.mean(), 10, np.arange(-14, 15)
    likeness = np.array([(grey[:-down] * np.roll(grey[down:], -shift, 1)).mean() for shift in shifts])
    peak = (likeness - likeness.max() / 3).clip(0)
    assert math.degrees(math.atan2(np.average(shifts, weights=peak), down)) == pytest.approx(angle, abs=2.5)


def test_noise_streaks_are_as_bright_as_clipped_gaussian_noise():
    expected = 1.5 * rng(0).normal(-0.9, math.sqrt(0.8), 10**6).clip(0, 1).mean()
    layer = NoiseStreaks(mean=-0.9, variance=0.8, gain=1.5).draw(240, 360, rng(1))
    assert layer.mean() == pytest.approx(expected, rel=0.03)


def test_the_depth_prior_follows_edges():
    hits = 0
    for seed in range(20):
        edge = int(rng(seed).integers(40, 150))
        clean = np.full((128, 192, 3), 0.15, np.float32)
        clean[:, edge:] = 0.85
        depth = prior_depth(clean, rng(seed))
        hits += np.abs(np.diff(depth, axis=1)).mean(0).argmax() == edge - 1
        assert depth[:20].mean() > depth[-20:].mean()
    assert hits >= 18


@pytest.mark.parametrize("guess", [prior_depth, varied_depth])
def test_guessed_depth_is_positive_and_ends_at_one(guess):
    for seed in range(5):
        depth = guess(scene(seed=seed), rng(seed))
        assert depth.min() > 0 and depth.max() == pytest.approx(1)


def test_given_depth_is_stretched_over_the_photo_and_scaled_to_one():
    depth = np.array([[10, 40]], np.float32)
    made = render(scene(), Weather(beta=2), rng(0), depth)
    np.testing.assert_allclose(made.transmission[:, [0, -1], 0], [np.exp([-0.5, -2])] * 48, rtol=1e-5)
    assert depth.tolist() == [[10, 40]]


def test_the_foreground_has_no_veil_and_the_farthest_point_keeps_its_own():
    depth = np.linspace(0.2, 1, 72, dtype=np.float32)[None].repeat(48, 0)
    made = render(scene(), Weather(beta=2, foreground=0.25), rng(0), depth)
    assert (made.transmission == 1).mean() == pytest.approx(0.25)
    assert made.transmission.min() == pytest.approx(math.exp(-2))


def test_the_veil_dims_far_streaks_but_not_near_ones():
    black, flat, veil = np.zeros((48, 72, 3), np.float32), np.ones((1, 1), np.float32), Weather(4, (0, 0, 0))
    far = render(black, replace(veil, streaks=(NoiseStreaks(),)), rng(0), flat)
    near = render(black, replace(veil, near_streaks=(NoiseStreaks(),)), rng(0), flat)
    assert far.rainy.max() <= math.exp(-4) + HALF_LEVEL
    assert near.rainy.max() > 0.3 and near.streaks.max() > 1


BASE = Weather(beta=1, streaks=(NoiseStreaks(),))
CHANGES = {
    Weather: dict(
        beta=2,
        light=(0.7, 0.7, 0.4),
        uneven=0.5,
        streaks=(),
        near_streaks=(Particles(),),
        varied_depth=True,
        camera=Camera(noise=0.05),
        foreground=0.4,
    ),
    Camera: dict(lens_drops=20, blur=4, noise=0.05, shrink=2, jpeg=30),
    NoiseStreaks: dict(angle=30, length=100, mean=-0.5, variance=2, gain=0.5, grain=3),
    Particles: dict(angle=30, length=100, thickness=9, cover=0.2, brightness=0.1, spread=40, defocus=6),
}


@pytest.mark.parametrize(("kind", "name"), [(kind, field.name) for kind in CHANGES for field in fields(kind)])
def test_each_parameter_acts(kind, name):
    def picture(**change):
        if kind is not Weather:
            change = {"camera": Camera(**change)} if kind is Camera else {"streaks": (kind(**change),)}
        return render(scene(96, 144), replace(BASE, **change), rng(0)).rainy

    assert np.abs(picture(**{name: CHANGES[kind][name]}) - picture()).max() > 8 / 255


def test_camera_noise_has_the_stated_deviation():
    recorded = Camera(noise=0.05).record(np.full((100, 100, 3), 0.5, np.float32), rng(0))
    assert recorded.std() == pytest.approx(0.05, rel=0.03)


@pytest.mark.parametrize("depth", [np.full((4, 4), np.nan), -np.ones((4, 4)), np.ones((4, 4, 3)), np.ones((0, 4))])
def test_add_rain_refuses_a_depth_that_is_not_a_map(depth):
    with pytest.raises(raincap.UsageError, match="depth"):
        raincap.add_rain(np.zeros((8, 8, 3), np.uint8), depth=depth)


def test_add_rain_takes_depth_of_any_number_type():
    photo, depth = np.full((8, 8, 3), 90, np.uint8), np.arange(16).reshape(4, 4)
    assert raincap.add_rain(photo, depth=depth) == raincap.add_rain(photo, depth=depth / 1.0)


@pytest.mark.parametrize("name", PRESETS)
def test_severity_one_is_the_preset_as_drawn(name):
    for seed in range(3):
        weather = PRESETS[name](rng(seed))
        scaled, drawn = (render(scene(), each, rng(seed)).rainy for each in (weather.scaled(np.float64(1)), weather))
        assert scaled.tobytes() == drawn.tobytes()
    assert raincap.add_rain(photo(), weather=name, severity=1) == raincap.add_rain(photo(), weather=name)


def test_the_presets_of_the_published_figures_draw_what_they_did():
    first, second = (PRESETS[name](rng(0)) for name in ("paper", "storm"))
    assert (first.beta, first.streaks[0].gain) == pytest.approx((4.425511154555443, 2.033660232221469))
    assert (second.beta, second.streaks[1].gain) == pytest.approx((2.852272153370256, 1.361074988051592))


@pytest.mark.parametrize("name", ["paper", "storm", "snow"])
@pytest.mark.parametrize("severity", [0, 0.5, 10])
def test_severity_is_a_power_of_the_transmission(name, severity):
    usual, scaled = (Shower(photo(), name, 0, severity=each).parts(slice(0, photo().height)) for each in (1, severity))
    np.testing.assert_allclose(scaled.transmission, usual.transmission**severity, rtol=1e-4)
    np.testing.assert_array_equal(scaled.light, usual.light)
    assert np.isfinite(scaled.streaks).all() and scaled.streaks.any() == bool(severity)


@pytest.mark.parametrize("place", ["streaks", "near_streaks"])
@pytest.mark.parametrize("layer", [NoiseStreaks(gain=1), Particles()])
def test_severity_multiplies_the_same_streaks(place, layer):
    weather, black = Weather(**{place: (layer,)}), np.zeros((48, 72, 3), np.float32)
    usual, half = (render(black, weather.scaled(each), rng(0)).streaks for each in (1, 0.5))
    assert usual.max() > 0.1
    np.testing.assert_allclose(half, usual / 2, atol=1e-6)


@pytest.mark.parametrize("severity", [-0.1, 11, math.nan, math.inf])
def test_add_rain_refuses_a_severity_out_of_range(severity):
    with pytest.raises(raincap.UsageError, match="severity"):
        raincap.add_rain(photo(), severity=severity)


@pytest.mark.parametrize("name", PRESETS)
def test_a_photo_made_in_bands_is_the_photo_made_at_once(name, monkeypatch):
    draws = np.random.default_rng([3, int.from_bytes(hashlib.sha256(photo().tobytes()).digest()[:8])])
    whole = render(to_float(photo()), PRESETS[name](draws), draws).rainy
    monkeypatch.setattr("raincap.weather.image_ops._BAND", 7 * photo().width)
    np.testing.assert_array_equal(raincap.add_rain(photo(), weather=name, seed=3), np.rint(whole * 255))
