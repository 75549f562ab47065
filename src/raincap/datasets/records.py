"""Rows of named fields from JSON, JSON Lines and delimited text, with errors that name the line."""

import ast
import csv
import io
import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Final, TypeVar

from pydantic import BaseModel, ValidationError

from raincap.errors import DataError

Row = dict[str, Any]
_Model = TypeVar("_Model", bound=BaseModel)

FILE_FIELDS = ("file_name", "filename", "path", "image_path", "image_name", "image", "file", "image_id")
_CAPTION_FIELD = re.compile(r"(?:caption|text|comment|sentence)s?_?\d*")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # lines

logger = logging.getLogger(__name__)


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in text:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if not text.strip():
        raise DataError(f"{path} is empty.")
    return text


def is_json(path: Path, text: str) -> bool:
    return path.suffix.lower() in (".json", ".jsonl") or text.lstrip().startswith(("{", "["))


def json_rows(path: Path, text: str) -> list[tuple[str, Row]]:
    """Each object of a JSON list or of JSON Lines, after where it is. A lone object is one row."""
    decoder = json.JSONDecoder()
    content = re.compile(r"\S")
    rows: list[tuple[str, Any]] = []
    line, start, end = 1, 0, 0
    while found := content.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise DataError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error
        except (RecursionError, ValueError) as error:
            raise DataError(f"{path}, line {line}: the JSON is nested too deeply, or has too long a number.") from error
        if isinstance(value, list):
            rows += [(f"{path}, entry {number}", entry) for number, entry in enumerate(value, 1)]
        else:
            rows.append((f"{path}, line {line}", value))
    for where, value in rows:
        if not isinstance(value, dict):
            raise DataError(f"{where}: expected an object with named fields, not {value!r:.60}.")
    return [(where, {_field_name(key): value for key, value in row.items()}) for where, row in rows]


def table_rows(path: Path, text: str) -> list[tuple[str, Row]]:
    """Each row under the header, which is the first line to name both an image and a caption column."""
    lines = text.split("\n")
    for skipped, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in _DELIMITERS:
            header = [_field_name(cell.strip().strip('"')) for cell in line.split(delimiter)]
            if caption_fields(header) and any(name in header for name in FILE_FIELDS):
                return list(_rows_under_header(path, "\n".join(lines[skipped:]), delimiter, skipped))
    raise DataError(
        f"{path} has no header that names an image column (file_name, path or image) and a caption "
        f"column (caption or text). It starts: {text.strip().splitlines()[0]!r:.80}"
    )


def _rows_under_header(path: Path, text: str, delimiter: str, skipped: int) -> Iterator[tuple[str, Row]]:
    # Tab- and bar-separated files are often written with no quoting, so a quote may be just a quote.
    bare = delimiter in "\t|" and not _is_quoted(text, delimiter)
    quoting: Final = csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    start = skipped + 1
    try:
        header = [_field_name(cell) for cell in next(reader)]
        if twice := repeated(filter(None, header)):
            raise DataError(f"{path}, line {start}: the header repeats {name_some(twice)}.")
        start = skipped + reader.line_num + 1
        width = max(index for index, name in enumerate(header, 1) if name)
        for row in reader:
            where, start = f"{path}, line {start}", skipped + reader.line_num + 1
            cells = [cell.strip() for cell in row]
            if any(cells[width:]):
                raise DataError(
                    f"{where}: more cells than the header has columns. "
                    f"Put double quotes around a caption that holds {delimiter!r}."
                )
            cells = (cells + [""] * width)[:width]
            if any(cells) and [_field_name(cell) for cell in cells] != header[:width]:
                yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise DataError(
            f"{path}, line {start}: {error}. A cell that starts with a double quote must end with one, "
            "and quotes inside it are doubled."
        ) from error


def _is_quoted(text: str, delimiter: str) -> bool:
    try:
        list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def _field_name(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def caption_fields(names: Iterable[str]) -> list[str]:
    """The fields that hold captions: `caption`, or `caption_1` and so on, else `text` and its like."""
    found = [name for name in names if _CAPTION_FIELD.fullmatch(name)]
    for stem in ("caption", "text", "sentence", "comment"):
        if fields := [name for name in found if name.startswith(stem)]:
            return fields
    return []


def unpack_list(value: object) -> object:
    """A list of captions that was written into one cell, as pandas and `datasets` do."""
    if not (isinstance(value, str) and value.startswith(("['", '["')) and value.endswith("]")):
        return value
    # NumPy prints no commas, and Python would join the neighbouring strings into one.
    strings = re.findall(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""", value)
    try:
        return [ast.literal_eval(string) for string in strings] or value
    except (SyntaxError, ValueError):
        return value


def read_fitting(model: type[_Model], rows: Iterable[tuple[str, Mapping[str, Any]]], what: str) -> list[_Model]:
    """The optional fields of each named row. A value that does not fit is left out, with a warning for each field."""
    read, unfit = [], defaultdict(list)
    for name, row in rows:
        fields = {key: value for key, value in row.items() if value not in (None, "") and value == value}  # not NaN
        try:
            read.append(model.model_validate(fields))
        except ValidationError as error:
            for key in dict.fromkeys(str(fault["loc"][0]) for fault in error.errors()):
                unfit[key].append(f"{name} ({fields.pop(key)!r:.40})")
            read.append(model.model_validate(fields))
    for key, names in unfit.items():
        logger.warning("left out %s '%s' where raincap does not know its value: %s", what, key, name_some(names, 5))
    return read


def file_name(value: object) -> str:
    """A path as written in a data file, with forward slashes."""
    return str(value).strip().replace("\\", "/").removeprefix("./")


def id_text(value: object) -> str:
    """An id as text, so that 139, 139.0 and "139" are one id."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value).strip()


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def name_some(names: Collection[object], limit: int = 20) -> str:
    """Names for a message: all of a short list, the start of a long one."""
    shown = ", ".join(str(name) for name in list(names)[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"
