"""What the page changes in the user's files: the zones in cameras.toml, and the examples of a state."""

import re
import secrets
import tomllib
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import tomlkit
from PIL import Image

from raincap.errors import RaincapError, UsageError
from raincap.system.storage import atomic_path, write_atomically
from raincap.video.zones import as_zones, named

_FOLDER_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)$)\w([\w -]{0,38}\w)?", re.IGNORECASE)


def zones_as_toml(zones: Mapping[str, Any]) -> str:
    return f"zones = {_inline(zones).as_string()}\n"


def save_zones(config: Path, camera: str, zones: Mapping[str, Any], changed: str) -> None:
    """Write or remove the one that has `changed`. All else in the file stays, even if it is newer than `zones`."""
    text = config.read_bytes().decode()
    mark, newline = "\ufeff" * text.startswith("\ufeff"), "\r\n" if "\r\n" in text else "\n"
    text = text.removeprefix(mark).replace("\r\n", "\n")
    expected, document = tomllib.loads(text), tomlkit.parse(text)
    if camera not in expected.get("cameras", {}):
        raise RaincapError("this camera is not in it")
    table: Any = document["cameras"][camera]  # type: ignore[index]
    settings = expected["cameras"][camera]
    if not isinstance(old := settings.get("zones"), dict):
        comments = [] if old is None else re.findall(r"#.*", table["zones"].as_string() + table["zones"].trivia.comment)
        settings["zones"] = dict(zones) if old is None else named(as_zones(old))
        table["zones"] = _inline(settings["zones"])
        if comments:  # A table of names has only one line for them.
            table["zones"].comment("  ".join(comments))
    for each in (table["zones"], settings["zones"]):
        if changed in zones:
            each[changed] = zones[changed]
        elif changed in each:
            del each[changed]
    if tomllib.loads(text := document.as_string()) != expected:
        raise RaincapError("its other settings would change")
    write_atomically(config, mark + text.replace("\n", newline))


def save_example(examples: Path, label: str, photo: Image.Image) -> None:
    """In the subfolder `label`, which is made if it is new."""
    known = {each.casefold(): each for each in labels_in(examples)}
    if label.casefold() not in known and not _FOLDER_NAME.fullmatch(label):
        raise UsageError("Name it with up to 40 letters, digits, spaces and hyphens, such as open.")
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(6)}.jpg"
    with atomic_path(examples / known.get(label.casefold(), label) / name) as partial:
        photo.save(partial, "JPEG", quality=95)


def labels_in(examples: Path) -> list[str]:
    return sorted(each.name for each in examples.glob("[!.]*/"))


def _inline(zones: Mapping[str, Any]) -> tomlkit.items.InlineTable:
    table = tomlkit.inline_table()
    table.update(zones)
    return table
