"""The photos of a set, parted by a field of its metadata."""

import json
from collections.abc import Sequence

from raincap.datasets.captions import CaptionedImage
from raincap.datasets.records import name_some
from raincap.errors import UsageError

MAX_GROUPS = 100
NO_VALUE = "(none)"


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
