"""Named kinds of weather. Each draws one photo's parameters at random."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from raincap.errors import UsageError
from raincap.weather.camera_effects import Camera
from raincap.weather.streaks import NoiseStreaks, Particles
from raincap.weather.synthesis import Weather

Preset = Callable[[Generator], Weather]


def clear(rng: Generator) -> Weather:
    return Weather()


def paper(rng: Generator) -> Weather:
    """The ranges of Li, Cheong and Tan (CVPR 2019), which the paper's figures match."""
    length, light = rng.uniform(21, 60), rng.uniform(0.3, 0.9)
    streaks = NoiseStreaks(
        angle=rng.uniform(-10, 10),
        length=length,
        mean=rng.uniform(-1, -0.8),
        variance=rng.uniform(0.7, 1),
        gain=0.2 + 0.04 * length,
    )
    return Weather(beta=rng.uniform(2.6, 4.6), light=(light, light, light), streaks=(streaks,))


def storm(rng: Generator) -> Weather:
    """Slanted rain at several depths in tinted, uneven light, through a noisy camera that saves JPEG."""
    wind = rng.uniform(-40, 40)
    far = tuple(_sheet(rng, wind, rng.uniform(0.6, 2)) for _ in range(rng.integers(1, 3)))
    near = _sheet(rng, wind, rng.uniform(0.1, 0.7)) if rng.random() < 0.5 else _drops(rng, wind, 0.4)
    return replace(_veil(rng, 1.2, 3.6), streaks=far, near_streaks=(near,) if rng.random() < 0.6 else ())


def drizzle(rng: Generator) -> Weather:
    wind = rng.normal(0, 15)
    near = (_sheet(rng, wind, rng.uniform(0.2, 1.3)), _drops(rng, wind, 0.5))
    return replace(_distant_veil(rng, 0.1, 1.4), near_streaks=near[: rng.integers(1, 3)])


def downpour(rng: Generator) -> Weather:
    """Bright, dense streaks close to the camera, with little veil."""
    wind = rng.uniform(-35, 35)
    layers = tuple(_drops(rng, wind + rng.normal(0, 12), 1.3) for _ in range(rng.integers(1, 5)))
    sheet = (_sheet(rng, wind, rng.uniform(1, 3)),) if rng.random() < 0.35 else ()
    veil = _veil(rng, 0, rng.choice([0.0, 1.0]))
    if rng.random() < 0.5:
        return replace(veil, streaks=layers + sheet)
    return replace(veil, near_streaks=layers + sheet)


def fog(rng: Generator) -> Weather:
    return _distant_veil(rng, 1, 4.5)


def snow(rng: Generator) -> Weather:
    wind = rng.uniform(-50, 50)
    flakes = tuple(
        Particles(
            angle=wind,
            length=size * rng.uniform(0.3, 3),
            thickness=size,
            cover=rng.uniform(0.02, 0.1),
            brightness=rng.uniform(0.5, 1.1),
            spread=15,
            defocus=size * rng.uniform(0.15, 0.4),
        )
        for size in (2, rng.uniform(3, 6), rng.uniform(6, 11))
    )
    return replace(_distant_veil(rng, 0.2, 2.5), near_streaks=flakes[: rng.integers(1, 4)])


def night(rng: Generator) -> Weather:
    """A dark veil in the colour of street lamps or of dusk."""
    glow = np.array([1.0, 0.75, 0.45] if rng.random() < 0.5 else [0.55, 0.7, 1.0]) * rng.uniform(0.08, 0.3)
    return replace(storm(rng), beta=rng.uniform(1.2, 2.6), light=tuple(glow.tolist()), uneven=0.6)


def lens_drops(rng: Generator) -> Weather:
    weather = drizzle(rng)
    return replace(weather, camera=replace(weather.camera, lens_drops=int(rng.integers(20, 130))))


def mixed(rng: Generator) -> Weather:
    """The training mix: every other preset, one photo in ten left clear."""
    kinds = list(_SHARES)
    return kinds[rng.choice(len(kinds), p=list(_SHARES.values()))](rng)


def _paper_rescaled(rng: Generator) -> Weather:
    """The paper's rain as it looks in photos of other sizes, with other depth, and sometimes as JPEG."""
    weather = paper(rng)
    streaks = tuple(
        replace(layer, length=layer.length * rng.uniform(1, 2.4), grain=max(1, rng.uniform(0.6, 1.8)))
        for layer in weather.streaks
        if isinstance(layer, NoiseStreaks)
    )
    camera = Camera(jpeg=int(rng.integers(75, 98)) if rng.random() < 0.25 else None)
    return replace(weather, streaks=streaks, varied_depth=rng.random() < 0.8, camera=camera)


def _shower(rng: Generator) -> Weather:
    """Rain as most published photos show it: a thin veil, soft streaks, and strong JPEG."""
    wind, veil = rng.normal(0, 12), _distant_veil(rng, 0.3, 1.8)
    soft = replace(
        _drops(rng, wind, 0.6),
        length=rng.uniform(60, 300),
        thickness=rng.uniform(2, 9),
        defocus=rng.uniform(1, 3.5),
    )
    near = tuple(layer for layer in (_sheet(rng, wind, rng.uniform(0.2, 1.2)), soft) if rng.random() < 0.6)
    return replace(veil, near_streaks=near, camera=replace(veil.camera, jpeg=int(rng.integers(40, 90))))


def _veil(rng: Generator, thinnest: float, thickest: float) -> Weather:
    tint = rng.normal(0, 0.03) * np.array([1, 0, -1]) + rng.normal(0, 0.015, 3)
    camera = Camera(
        blur=rng.uniform(0.4, 1.4) * (rng.random() < 0.3),
        noise=0.02 * rng.random() ** 2,
        shrink=rng.uniform(1, 1.8) if rng.random() < 0.15 else 1.0,
        jpeg=int(rng.integers(55, 96)) if rng.random() < 0.75 else None,
    )
    return Weather(
        beta=rng.uniform(thinnest, thickest),
        light=tuple((rng.uniform(0.3, 0.92) + tint).tolist()),
        uneven=0.25 * rng.random() ** 2,
        varied_depth=True,
        camera=camera,
    )


def _distant_veil(rng: Generator, thinnest: float, thickest: float) -> Weather:
    """In most real photos, what is near keeps its contrast, and the rest fades into a pale sky."""
    veil = _veil(rng, thinnest, thickest)
    if rng.random() < 0.3:
        return veil
    light = np.array(veil.light) - np.mean(veil.light) + rng.uniform(0.55, 0.9)
    return replace(veil, light=tuple(light.tolist()), foreground=rng.uniform(0.05, 0.45))


def _sheet(rng: Generator, wind: float, gain: float) -> NoiseStreaks:
    return NoiseStreaks(
        angle=wind + rng.normal(0, 4),
        length=rng.uniform(15, 110),
        mean=rng.uniform(-1.7, -0.7),
        variance=rng.uniform(0.7, 1),
        gain=gain,
        grain=1 + 2 * rng.random() ** 2,
    )


def _drops(rng: Generator, wind: float, brightest: float) -> Particles:
    return Particles(
        angle=wind,
        length=rng.uniform(3.5, 14) ** 2,
        thickness=1 + 5 * rng.random() ** 2,
        cover=rng.uniform(0.02, 0.2),
        brightness=brightest * rng.uniform(0.3, 1),
        spread=rng.uniform(0, 5),
        defocus=rng.uniform(0.3, 1.8),
    )


_SHARES: dict[Preset, float] = {
    clear: 0.10,
    paper: 0.13,
    _paper_rescaled: 0.18,
    storm: 0.21,
    downpour: 0.13,
    _shower: 0.09,
    drizzle: 0.03,
    fog: 0.07,
    snow: 0.02,
    night: 0.02,
    lens_drops: 0.02,
}
PRESETS: dict[str, Preset] = {
    preset.__name__.replace("_", "-"): preset
    for preset in (paper, storm, downpour, drizzle, fog, snow, night, lens_drops, mixed, clear)
}


def find_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise UsageError(f"There is no weather named '{name}'. Choose from: {', '.join(PRESETS)}.")
    return PRESETS[name]
