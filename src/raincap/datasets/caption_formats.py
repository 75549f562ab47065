"""One parser for each kind of caption file. None of them looks at the images."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raincap.datasets import records
from raincap.datasets.records import Row
from raincap.errors import DataError
from raincap.media.paths import composed

_TOKEN_LINE = re.compile(r"\s*(?P<name>[^\t]+?)#(?P<number>\d+)(?:\s+(?P<caption>[^\t]*)\s*)?")
_TOKEN_FILE = re.compile(r"\s*[^\t\n,;|]+\.\w+#\d+\s")
_SPLIT_LIST = re.compile(r".*\.(train|dev|test)Images\.txt", re.IGNORECASE)
_SPLIT_NAMES = {"restval": "train", "dev": "val", "valid": "val", "validation": "val"}


@dataclass
class Entry:
    """An image as its caption file describes it. `name` is relative to an image folder not yet known."""

    id: str
    name: str
    captions: list[str] = field(default_factory=list)
    split: str | None = None
    extra: Row = field(default_factory=dict)


def split_name(name: object) -> str | None:
    """One spelling for each split. Karpathy's `restval` is training data."""
    spelt = str(name or "").strip().lower()
    return _SPLIT_NAMES.get(spelt, spelt) or None


def parse(path: Path) -> list[Entry]:
    """Read a caption file of any supported kind, told apart by content."""
    text = records.read_text(path)
    if not records.is_json(path, text):
        if _TOKEN_FILE.match(text):
            return _flickr_tokens(path, text)
        return _rows(records.table_rows(path, text))
    rows = records.json_rows(path, text)
    if len(rows) == 1 and "annotations" in rows[0][1]:
        return _coco(path, rows[0][1])
    if len(rows) == 1 and "images" in rows[0][1]:
        return _karpathy(path, rows[0][1])
    return _rows(rows)


def _coco(path: Path, document: Row) -> list[Entry]:
    entries = [
        Entry(
            records.id_text(_required(image, "id", where)),
            records.file_name(image.get("file_name") or image["id"]),
            split=split_name(image.get("split")),
            extra=_others(image, "id", "file_name", "split"),
        )
        for where, image in _objects(document, "images", str(path))
    ]
    by_id = {entry.id: entry for entry in entries}
    unknown = {}
    for where, annotation in _objects(document, "annotations", str(path)):
        image_id = records.id_text(_required(annotation, "image_id", where))
        if "caption" not in annotation:
            raise DataError(f"{where} has no 'caption'. COCO's captions are in captions_*.json.")
        if image_id in by_id:
            by_id[image_id].captions += _captions(annotation["caption"], where)
        else:
            unknown[image_id] = where
    if unknown:
        raise DataError(f"{path} has captions for ids missing from 'images': {records.name_some(unknown)}.")
    return entries


def _karpathy(path: Path, document: Row) -> list[Entry]:
    entries, of_all = [], {"dataset": document["dataset"]} if "dataset" in document else {}
    for where, image in _objects(document, "images", str(path)):
        if "sentences" not in image:
            raise DataError(f"{where} has no 'sentences' (Karpathy), and the file no 'annotations' (COCO).")
        name = records.file_name(_required(image, "filename", where))
        if image.get("filepath"):
            name = f"{records.file_name(image['filepath']).rstrip('/')}/{name}"
        captions = []
        for _, sentence in _objects(image, "sentences", where):
            captions += _captions(sentence.get("raw") or " ".join(_captions(sentence.get("tokens"), where)), where)
        image_id = name if image.get("cocoid") is None else records.id_text(image["cocoid"])
        extra = _others(image, "filename", "filepath", "sentences", "sentids", "split", "cocoid")
        entries.append(Entry(image_id, name, captions, split_name(image.get("split")), of_all | extra))
    return entries


def _flickr_tokens(path: Path, text: str) -> list[Entry]:
    splits = _flickr_splits(path.parent)
    entries: dict[str, Entry] = {}
    caption_ids = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        if not (found := _TOKEN_LINE.fullmatch(line)):
            raise DataError(f"{path}, line {number}: expected 'photo.jpg#0', a tab and a caption: {line!r:.80}")
        name = records.file_name(found["name"])
        caption_ids.append(f"{name}#{found['number']}")
        entry = entries.setdefault(name, Entry(name, name, split=splits.get(composed(name))))
        entry.captions.append(found["caption"] or "")
    if twice := records.repeated(caption_ids):
        raise DataError(f"{path} repeats these ids: {records.name_some(twice)}.")
    return list(entries.values())


def _flickr_splits(folder: Path) -> dict[str, str | None]:
    splits: dict[str, str | None] = {}
    for path in sorted(folder.iterdir()):
        if (found := _SPLIT_LIST.fullmatch(path.name)) and not path.name.startswith("."):
            split = split_name(found[1])
            for name in filter(None, map(records.file_name, composed(records.read_text(path)).split("\n"))):
                if splits.setdefault(name, split) != split:
                    raise DataError(f"{path} lists {name}, which is also in the split '{splits[name]}'.")
    return splits


def _rows(rows: Iterable[tuple[str, Row]]) -> list[Entry]:
    """Imagefolder metadata and tables: a row holds one caption of an image, or all of them."""
    entries: list[Entry] = []
    by_name: dict[str, Entry] = {}
    for where, row in rows:
        name_field = next((name for name in records.FILE_FIELDS if name in row), "file_name")
        name = records.file_name(_required(row, name_field, where))
        fields = records.caption_fields(row)
        if not fields:
            raise DataError(f"{where}: {name} has no 'text' or 'caption'.")
        values = [records.unpack_list(row[key]) for key in fields]
        if len(values) > 1:  # With a column for each caption, an image that has fewer leaves some blank.
            values = [value for value in values if value]
        captions = [caption for value in values for caption in _captions(value, where)]
        split = split_name(row.get("split"))
        if name in by_name and len(fields) == 1 and not isinstance(values[0], list):
            if split != by_name[name].split:
                raise DataError(f"{where}: {name} is in two splits, '{by_name[name].split}' and '{split}'.")
            by_name[name].captions += captions
        else:
            by_name[name] = Entry(name, name, captions, split, _others(row, name_field, "split", *fields))
            entries.append(by_name[name])
    return entries


def _captions(value: object, where: str) -> list[str]:
    captions = value if isinstance(value, list) else [value]
    for caption in captions:
        if not isinstance(caption, str | None):
            raise DataError(f"{where}: a caption must be text, not {caption!r:.60}.")
    return [str(caption or "") for caption in captions]


def _objects(parent: Row, key: str, where: str) -> list[tuple[str, Row]]:
    values = parent.get(key)
    if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
        raise DataError(f"{where}: '{key}' must be a list of objects.")
    return [(f"{where}, {key}[{index}]", value) for index, value in enumerate(values)]


def _required(row: Row, key: str, where: str) -> Any:
    value = row.get(key)
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise DataError(f"{where} has no '{key}'.")
    return value


def _others(row: Row, *used: str) -> Row:
    return {key: value for key, value in row.items() if key not in used}
