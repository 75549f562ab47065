"""Making an ordinary photo look like a fixed camera's frame. None of this is weather, and training teaches so."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from raincap.media.images import to_float
from raincap.weather.camera_effects import Camera
from raincap.weather.equation import Pixels
from raincap.weather.image_ops import blur


def as_fixed_camera(photo: Image.Image, rng: np.random.Generator, *, infrared: bool) -> Image.Image:
    scene = to_float(photo)
    scene = _under_infrared(scene, rng) if infrared else _washed_out(scene, rng)
    if rng.random() < 0.35:
        scene = scene + rng.uniform(0.3, 1.1) * _spot(scene, rng, rng.uniform(0.04, 0.2))  # glare
    if rng.random() < 0.35:
        cover = _dirt_and_threads(photo.size, rng)
        scene = scene + cover * (rng.uniform(0.6 if infrared else 0.1, 0.9) - scene)
    sensor = Camera(0, rng.uniform(0, 1), rng.uniform(0, 0.05), rng.uniform(1, 1.8), int(rng.integers(25, 80)))
    frame = Image.fromarray(sensor.levels(scene.astype(np.float32), rng))
    frame = frame.convert("L").convert("RGB") if infrared else frame
    return _stamped(frame, rng) if rng.random() < 0.75 else frame


def _under_infrared(scene: Pixels, rng: np.random.Generator) -> Pixels:
    """Leaves are bright, the sky gives no light back, and the lamp's beam fades towards the edges."""
    red, green, blue = scene.transpose(2, 0, 1)
    upper = np.linspace(1.6, -0.6, len(scene)).clip(0, 1)[:, None]
    sky = blur(((blue - 0.45) * 5).clip(0, 1)[..., None].astype(np.float32), 2).reshape(blue.shape) * upper
    grey = (0.5 * red + 0.5 * green + 1.5 * (green - blue).clip(0, 0.2)) * (1 - 0.92 * sky)
    beam = 0.08 + rng.uniform(0.7, 1.5) * _spot(scene, rng, rng.uniform(0.25, 0.55), top=0.55)
    return np.repeat(grey[..., None] * beam, 3, 2)


def _washed_out(scene: Pixels, rng: np.random.Generator) -> Pixels:
    """A cheap lens veils near and far alike, as fog does not."""
    grey = scene.mean(2, keepdims=True)
    tinted = (grey + rng.uniform(0.4, 1) * (scene - grey)) * rng.uniform(0.92, 1.08, 3)
    return tinted + rng.uniform(0, 0.3) * (rng.uniform(0.3, 0.8) - tinted)


def _spot(scene: Pixels, rng: np.random.Generator, radius: float, top: float = 0.0) -> Pixels:
    rows, columns = np.ogrid[0 : 1 : len(scene) * 1j, 0 : 1 : scene.shape[1] * 1j]  # type: ignore[misc]
    distance = np.hypot(rows - rng.uniform(top, top + 0.4), columns - rng.uniform(0.25, 0.75))
    return np.exp(-((distance / radius) ** 2) / 2)[..., None]


def _dirt_and_threads(size: tuple[int, int], rng: np.random.Generator) -> Pixels:
    pen = ImageDraw.Draw(cover := Image.new("L", size))
    for _ in range(rng.integers(1, 5)):
        pen.line((rng.uniform(-0.2, 1.2, (2, 2)) * size).ravel().tolist(), 220, int(rng.integers(1, 4)))
        pen.circle((rng.random(2) * size).tolist(), rng.uniform(0.005, 0.04) * size[0], int(rng.integers(60, 160)))
    return np.asarray(cover.filter(ImageFilter.GaussianBlur(rng.uniform(0.002, 0.008) * size[0])))[..., None] / 255


def _stamped(frame: Image.Image, rng: np.random.Generator) -> Image.Image:
    """With a clock, a name and a logo."""
    pen, (width, height) = ImageDraw.Draw(frame), frame.size
    size = max(6, round(height * rng.uniform(0.03, 0.06)))
    font, row = ImageFont.load_default(size), int(rng.choice([size, height - size]))
    if rng.random() < 0.4:
        pen.rectangle((0, row - size, width, row + size), "black")
    month, day, hour, minute, number = rng.integers(1, (13, 29, 24, 60, 17))
    pen.text((size, row), f"2024-{month:02}-{day:02} {hour:02}:{minute:02}", "white", font, "lm")
    pen.text((width - size, height - row), f"CAM {number}", "white", font, "rm")
    if rng.random() < 0.4:
        pen.regular_polygon((width - 2 * size, row, size), int(rng.integers(3, 8)), fill="white")
    return frame
