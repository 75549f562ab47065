"""The weathers of a trial, each at a severity."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PIL import Image

from raincap.errors import UsageError
from raincap.weather.api import add_rain
from raincap.weather.depth_sources import DepthSource
from raincap.weather.equation import Pixels
from raincap.weather.presets import find_preset
from raincap.weather.synthesis import check_severity

AddRain = Callable[[Image.Image, Path], Image.Image]


@dataclass(frozen=True)
class Condition:
    weather: str
    severity: float = 1.0


def plan_conditions(weathers: Sequence[str], severities: Sequence[float]) -> list[Condition]:
    """Each weather at each severity, mildest first. The weather "none" gives no condition."""
    if "none" in weathers:
        if set(weathers) != {"none"} or severities:
            raise UsageError("--weather none adds nothing, so it goes with no other weather and no --severity.")
        return []
    for weather in weathers:
        find_preset(weather)
    levels = sorted({check_severity(severity) for severity in severities}) or [1.0]
    return [Condition(weather, severity) for weather in dict.fromkeys(weathers) for severity in levels]


def rain_makers(conditions: Sequence[Condition], seed: int, depth_of: DepthSource) -> dict[Condition, AddRain]:
    depths: dict[Path, Pixels | None] = {}  # Of the latest photo, so that a depth model runs once for each.

    def rain_on(condition: Condition, photo: Image.Image, path: Path) -> Image.Image:
        if path not in depths:
            depths.clear()
            depths[path] = depth_of(photo, path)
        return add_rain(photo, weather=condition.weather, seed=seed, depth=depths[path], severity=condition.severity)

    return {condition: partial(rain_on, condition) for condition in conditions}
