"""Putting weather on a clean photo."""

from dataclasses import dataclass, field, replace

import numpy as np

from raincap.errors import UsageError
from raincap.weather.camera_effects import Camera
from raincap.weather.depth import prior_depth, varied_depth
from raincap.weather.equation import Pixels, compose
from raincap.weather.image_ops import resize, smooth_noise
from raincap.weather.streaks import StreakLayer

MAX_SEVERITY = 10  # Far past anything visible, and T is still a number that float32 can divide by.


@dataclass(frozen=True)
class Weather:
    """The parameters of one photo's weather. The defaults are a clear day."""

    beta: float = 0.0  # T = exp(−β·depth)
    light: tuple[float, float, float] = (0.7, 0.7, 0.7)  # A
    uneven: float = 0.0  # how far A varies over the photo, as a share of itself
    streaks: tuple[StreakLayer, ...] = ()  # behind the veil, as in Eq. 4
    near_streaks: tuple[StreakLayer, ...] = ()  # in front of the veil
    varied_depth: bool = False  # with no depth map, blend many guesses instead of using the prior
    camera: Camera = field(default_factory=Camera)
    foreground: float = 0.0  # This share of the photo, the nearest, is at the camera and has no veil.

    def scaled(self, severity: float) -> "Weather":
        """The same weather with β, and the brightness of every streak, multiplied by `severity`."""
        severity = check_severity(severity)
        return replace(
            self,
            beta=self.beta * severity,
            streaks=tuple(layer.scaled(severity) for layer in self.streaks),
            near_streaks=tuple(layer.scaled(severity) for layer in self.near_streaks),
        )


def check_severity(severity: float) -> float:
    if not 0 <= severity <= MAX_SEVERITY:
        raise UsageError(f"The severity must be from 0 to {MAX_SEVERITY}, not {severity}.")
    return float(severity)


@dataclass(frozen=True)
class Rendering:
    """A rainy photo and its parts. Before the camera's effects, Eq. 4 of the parts is exactly the photo."""

    rainy: Pixels  # I [H, W, 3]
    light: Pixels  # A [H, W, 3]
    transmission: Pixels  # T [H, W, 1]
    streaks: Pixels  # ΣS [H, W, 3]
    depth: Pixels  # [H, W]


@dataclass(frozen=True)
class Sky:
    """The weather over one photo, before it meets the photo's colours. Any rows can be rendered on their own."""

    weather: Weather
    depth: Pixels  # [H, W]
    shading: Pixels  # [H, W], of A
    far: Pixels  # [H, W, 1], the streaks behind the veil
    near: Pixels | None  # [H, W, 1], those in front of it
    for_camera: np.random.Generator

    def transmission(self, rows: slice) -> Pixels:
        return np.exp(-float(self.weather.beta) * self.depth[rows])[..., None]

    def light(self, rows: slice) -> Pixels:
        return (self.shading[rows, :, None] * np.array(self.weather.light, np.float32)).clip(0, 1)

    def over(self, clean: Pixels, rows: slice) -> Rendering:
        """Those rows as they reach the camera. `clean` holds only them."""
        transmission, light = self.transmission(rows), self.light(rows)
        streaks = np.minimum(self.far[rows], 1 - clean)  # J + S stops at white
        scene = compose(clean, [streaks], transmission, light)
        if self.near is not None:
            # The veil does not dim these, so in Eq. 4's terms they are a layer 1/T times as bright.
            near = self.near[rows].clip(0, 1) * (1 - scene)
            scene, streaks = scene + near, streaks + near / transmission
        return Rendering(scene, light, transmission, streaks, self.depth[rows])


def render(clean: Pixels, weather: Weather, rng: np.random.Generator, depth: Pixels | None = None) -> Rendering:
    """Put `weather` on `clean` [H, W, 3]. `depth` is of any size, and larger where the scene is farther."""
    sky = draw_sky(clean, weather, rng, depth)
    parts = sky.over(clean, slice(None))
    return replace(parts, rainy=weather.camera.record(parts.rainy, sky.for_camera))


def draw_sky(clean: Pixels, weather: Weather, rng: np.random.Generator, depth: Pixels | None = None) -> Sky:
    size = (clean.shape[0], clean.shape[1])
    # A stream for each part, so that changing one parameter leaves the rest of the weather as it was.
    for_depth, for_light, for_far, for_near, for_camera = rng.spawn(5)
    if depth is None:
        depth = (varied_depth if weather.varied_depth else prior_depth)(clean, for_depth)
    else:
        depth = resize(depth, *size)
        depth = depth / max(float(depth.max()), 1e-12)
    del clean  # It may be the last reference to a large array.
    if weather.foreground:
        nearest = float(np.quantile(depth, weather.foreground))
        depth = (depth - nearest).clip(0) / max(1 - nearest, 1e-6)
    shading = 1 + float(weather.uneven) * (2 * smooth_noise(*size, 3, for_light) - 1)
    near = _sum_layers(weather.near_streaks, size, for_near) if weather.near_streaks else None
    return Sky(weather, depth, shading, _sum_layers(weather.streaks, size, for_far), near, for_camera)


def _sum_layers(layers: tuple[StreakLayer, ...], size: tuple[int, int], rng: np.random.Generator) -> Pixels:
    return sum((layer.draw(*size, rng) for layer in layers), np.zeros(size, np.float32))[..., None]
