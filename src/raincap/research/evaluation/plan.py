"""What an evaluation runs on: its photos, their groups, and the weathers. All is checked before a model loads."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from raincap.datasets.caption_layouts import caption_files_under
from raincap.datasets.captions import CaptionedImage, read_captions, require_images
from raincap.datasets.pairs import Twin, find_twins
from raincap.datasets.records import name_some
from raincap.errors import UsageError
from raincap.weather.api import add_rain
from raincap.weather.depth_sources import DepthSource
from raincap.weather.equation import Pixels
from raincap.weather.presets import find_preset
from raincap.weather.synthesis import check_severity

AddRain = Callable[[Image.Image, Path], Image.Image]

MAX_GROUPS = 100
NO_VALUE = "(none)"


def read_items(
    captions: Path, images: Path | None, split: str | None, limit: int | None
) -> tuple[list[CaptionedImage], str | None]:
    """The photos of a split, by default the test split if there is one, and its name."""
    items = read_captions(captions, images=images, split=split)
    if split is None and (test := [item for item in items if item.split == "test"]):
        items, split = test, "test"
    if not any(item.path.exists() for item in items[:limit]):
        require_images(items[:limit])
    return items, split


def read_twins(folder: Path, split: str | None) -> tuple[list[Twin], list[str]]:
    """The pairs of a folder that has no captions, and an error for each photo that lacks its twin."""
    found = find_twins(folder, split) if folder.is_dir() and not caption_files_under(folder) else None
    return found or ([], [])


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


def weather_settings(conditions: Sequence[Condition], seed: int, depth: str) -> dict[str, Any]:
    """A setting with several values is a list."""
    if not conditions:
        return {"weather": "none"}
    weathers = list(dict.fromkeys(each.weather for each in conditions))
    severities = list(dict.fromkeys(each.severity for each in conditions))
    weather, severity = (values[0] if len(values) == 1 else values for values in (weathers, severities))
    return {"weather": weather, "seed": seed, "depth": depth, "severity": severity}


def group_by(items: Sequence[CaptionedImage], name: str) -> dict[str, list[int]]:
    """The places in `items` of the photos with each value of a field. Numbers sort as numbers."""
    rows = [{**item.extra, **({"split": item.split} if item.split else {})} for item in items]
    groups: dict[str, list[int]] = {}
    for number, row in enumerate(rows):
        groups.setdefault(_spelt(row.get(name)), []).append(number)
    if len(groups) > MAX_GROUPS:
        raise UsageError(f"--by {name}: the field has {len(groups):,} values, and the limit is {MAX_GROUPS}.")
    return {value: groups[value] for value in sorted(groups, key=_order)}


def check_fields(items: Sequence[CaptionedImage], names: Sequence[str]) -> None:
    for name in names:
        if list(group_by(items, name)) == [NO_VALUE]:
            known = {key for item in items for key in item.extra} | {"split" for item in items if item.split}
            hint = f"They have: {name_some(sorted(known))}." if known else "They have only names and captions."
            raise UsageError(f"--by {name}: no photo has a value for this field. {hint}")


def _spelt(value: object) -> str:
    if value is None or isinstance(value, str):
        return (value or "").strip() or NO_VALUE
    return json.dumps(value, ensure_ascii=False)


def _order(value: str) -> tuple[bool, float, str]:
    numeric = value.removeprefix("-").replace(".", "", 1).isdecimal()
    return value == NO_VALUE, float(value) if numeric else float("inf"), value
