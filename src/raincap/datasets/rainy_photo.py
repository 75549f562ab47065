"""Raining on one photo and writing its files."""

import threading
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import cv2
from PIL import Image

from raincap.datasets.rainy_format import Made, Settings, to_levels, write_levels
from raincap.errors import ImageError, enough_memory
from raincap.media.images import count_pixels, load_image, save_png
from raincap.weather.api import Shower
from raincap.weather.depth_sources import DepthSource
from raincap.weather.equation import Pixels
from raincap.weather.synthesis import Weather

_LARGE = 8_000_000  # Pixels. Larger photos take turns, so that memory does not grow with the workers.
_turn = threading.Lock()


def make_photo(path: Path, files: Mapping[str, Path], settings: Settings, source: DepthSource) -> Made:
    """Write `files`, which holds a path for "rainy" and, in a data set, for every other part."""
    pixels = count_pixels(path)
    with _turn if pixels is None or pixels > _LARGE else nullcontext():
        photo = load_image(path)
        try:
            with enough_memory(path, "rain on it"):
                return _write(photo, source(photo, path), files, settings)
        except cv2.error as error:
            raise ImageError(f"{path}: cannot rain on {photo.width}×{photo.height} pixels ({error})") from error


def _write(photo: Image.Image, depth: Pixels | None, files: Mapping[str, Path], settings: Settings) -> Made:
    shower = Shower(photo, settings.weather, settings.seed, depth)
    parameters = _parameters(shower.sky.weather)
    scale = 1.0
    if shower.sky.near is not None:  # Only streaks in front of the veil take S past white.
        scale = max(scale, *(float(shower.parts(rows).streaks.max()) for rows in shower.bands))
    if settings.layers:
        save_png(photo, files["clean"])
        write_levels(files["light"], shower.gather(lambda rows: to_levels(shower.sky.light(rows))))
        write_levels(files["transmission"], shower.gather(lambda rows: to_levels(shower.sky.transmission(rows))))
        write_levels(files["streaks"], shower.gather(lambda rows: to_levels(shower.parts(rows).streaks, scale)))
        write_levels(files["depth"], shower.gather(lambda rows: to_levels(shower.sky.depth[rows])))
    save_png(shower.photograph(), files["rainy"])
    return Made(width=photo.width, height=photo.height, streak_scale=scale, parameters=parameters)


def _parameters(weather: Weather) -> dict[str, Any]:
    layers = {
        name: [{"kind": type(layer).__name__, **asdict(layer)} for layer in getattr(weather, name)]
        for name in ("streaks", "near_streaks")
    }
    return asdict(weather) | layers
