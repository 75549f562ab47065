"""Raining on one photo and writing its files."""

import threading
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import cv2
from PIL import Image

from raincap.datasets.rainy_format import Made, Settings, write_layer
from raincap.errors import ImageError
from raincap.media.images import from_float, load_image, save_png
from raincap.weather.api import rain_on
from raincap.weather.depth_sources import DepthSource
from raincap.weather.equation import Pixels
from raincap.weather.synthesis import Weather

_LARGE = 8_000_000  # Pixels. Larger photos take turns, so that memory does not grow with the workers.
_turn = threading.Lock()


def make_photo(path: Path, files: Mapping[str, Path], settings: Settings, source: DepthSource) -> Made:
    """Write `files`, which holds a path for "rainy" and, in a data set, for every other part."""
    photo = load_image(path)
    with _turn if photo.width * photo.height > _LARGE else nullcontext():
        try:
            return _write(photo, source(photo, path), files, settings)
        except MemoryError as error:
            raise ImageError(f"{path}: not enough memory to rain on it") from error
        except cv2.error as error:
            raise ImageError(f"{path}: cannot rain on {photo.width}×{photo.height} pixels ({error})") from error


def _write(photo: Image.Image, depth: Pixels | None, files: Mapping[str, Path], settings: Settings) -> Made:
    weather, parts = rain_on(photo, settings.weather, settings.seed, depth)
    scale = max(1.0, float(parts.streaks.max()))
    if settings.layers:
        save_png(photo, files["clean"])
        write_layer(files["light"], parts.light)
        write_layer(files["transmission"], parts.transmission)
        write_layer(files["streaks"], parts.streaks, scale)
        write_layer(files["depth"], parts.depth)
    save_png(from_float(parts.rainy), files["rainy"])
    return Made(width=photo.width, height=photo.height, streak_scale=scale, parameters=_parameters(weather))


def _parameters(weather: Weather) -> dict[str, Any]:
    layers = {
        name: [{"kind": type(layer).__name__, **asdict(layer)} for layer in getattr(weather, name)]
        for name in ("streaks", "near_streaks")
    }
    return asdict(weather) | layers
