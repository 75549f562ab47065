"""What an evaluation runs on: its photos, their groups, and the weathers. All is checked before a model loads."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from PIL import Image

from raincap.datasets.caption_layouts import caption_files_under, is_file
from raincap.datasets.captions import CaptionedImage, read_captions, require_images
from raincap.datasets.pairs import StoredPair, find_rainy_set, find_twins, refuse_rainy
from raincap.datasets.rainy_format import Settings
from raincap.datasets.records import name_some
from raincap.errors import UsageError
from raincap.media.images import load_image
from raincap.weather.api import add_rain
from raincap.weather.depth_sources import open_depth
from raincap.weather.equation import Pixels
from raincap.weather.presets import find_preset
from raincap.weather.synthesis import check_severity

Rain = Callable[[CaptionedImage], Image.Image | Path]  # gives the rainy version of a clean photo

MAX_GROUPS = 100
NO_VALUE = "(none)"


@dataclass(frozen=True)
class Condition:
    weather: str | None  # None is the rain of pairs from elsewhere.
    severity: float | None = 1.0


@dataclass(frozen=True)
class Plan:
    items: Sequence[CaptionedImage]  # as they are given to the reference arm: clean, if there is any rain
    rains: Mapping[Condition, Rain]
    settings: dict[str, Any]  # for the table's notes
    unpaired: Sequence[str] = ()  # an error for each photo that lacks its twin

    @property
    def twins(self) -> bool:
        """With no captions, the caption of each clean photo stands in for them."""
        return not self.items[0].captions

    @property
    def as_others_see(self) -> list[CaptionedImage]:
        """Another method is run on a pair's rainy photo, so its results go by that one's name."""
        return [replace(item, path=_rainy_file(item)) if isinstance(item, StoredPair) else item for item in self.items]


def plan_run(
    path: Path,
    images: Path | None,
    split: str | None,
    weathers: Sequence[str],
    severities: Sequence[float],
    seed: int,
    depth: str,
) -> Plan:
    """On a split of the set at `path`, by default its test split if it has one."""
    as_given, stored = set(weathers) == {"none"}, find_rainy_set(path, split)
    if stored and not (as_given and stored.pairs[0].captions):
        made = stored.settings
        if set(weathers) - {"none", made.weather} or severities or images:
            raise UsageError(f"{path} has its rain already, so it takes no other --weather, --severity or --images.")
        pairs, named = _test_split(stored.pairs, split)
        plan = stored_rain(pairs, made)
        return replace(plan, settings=plan.settings | named)
    if not stored and path.is_dir() and not caption_files_under(path) and (twins := find_twins(path, split)):
        if set(weathers) - {"none"} or severities or images:
            raise UsageError(f"{path} holds pairs, which take no --weather, --severity or --images.")
        named = {"split": split} if split else {}
        return Plan(twins[0], {Condition(None, None): _rainy_file}, {"weather": "none", **named}, twins[1])
    conditions = plan_conditions(weathers or ["paper"], severities)
    items, named = _test_split(read_captions(path, images=images, split=split), split)
    if not any(is_file(item.path) for item in items):
        require_images(items)
    plan = added_rain(items, conditions, seed, depth)
    return replace(plan, settings=plan.settings | named)


def _test_split(items: Sequence[CaptionedImage], split: str | None) -> tuple[Sequence[CaptionedImage], dict[str, str]]:
    if split is None and (test := [item for item in items if item.split == "test"]):
        items, split = test, "test"
    return items, {"split": split} if split else {}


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


def added_rain(items: Sequence[CaptionedImage], conditions: Sequence[Condition], seed: int, depth: str) -> Plan:
    if not conditions:
        return Plan(items, {}, {"weather": "none"})
    refuse_rainy(item.path for item in items)
    depth_of = open_depth(depth)

    @lru_cache(maxsize=1)  # So a depth model runs once for each photo.
    def read(path: Path) -> tuple[Image.Image, Pixels | None]:
        return (photo := load_image(path)), depth_of(photo, path)

    def rain_on(weather: str, severity: float, item: CaptionedImage) -> Image.Image:
        photo, depth_map = read(item.path)
        return add_rain(photo, weather=weather, seed=seed, depth=depth_map, severity=severity)

    rains: dict[Condition, Rain] = {each: partial(rain_on, *astuple(each)) for each in conditions}
    weathers, severities = (list(dict.fromkeys(values)) for values in zip(*map(astuple, conditions), strict=True))
    weather, severity = (values[0] if len(values) == 1 else values for values in (weathers, severities))
    return Plan(items, rains, {"weather": weather, "seed": seed, "depth": depth, "severity": severity})


def stored_rain(pairs: Sequence[CaptionedImage], made: Settings) -> Plan:
    settings = {"weather": made.weather, "seed": made.seed, "depth": made.depth, "severity": 1.0}
    return Plan(pairs, {Condition(made.weather): _rainy_file}, settings)


def _rainy_file(pair: CaptionedImage) -> Path:
    assert isinstance(pair, StoredPair)
    return pair.files["rainy"]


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
