"""Captions out, one row at a time, as text, JSON Lines, CSV or a COCO results list."""

import csv
import json
import re
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Protocol, TextIO

from raincap.errors import ImageError
from raincap.facts import TAGS

LOW_CONFIDENCE = 0.37  # Below this, an output with no place for the number warns instead.

_COCO_STEM = re.compile(r"(?:COCO_[a-z]+[0-9]{4}_)?([0-9]{12})")
# Control characters, line separators and the stand-ins for bytes of a name that are not text.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class Format(StrEnum):
    TEXT = "text"
    JSONL = "jsonl"
    CSV = "csv"
    COCO = "coco"


class CaptionLike(Protocol):
    @property
    def text(self) -> str: ...
    @property
    def method(self) -> str: ...
    @property
    def visibility(self) -> float | None: ...


@dataclass(frozen=True)
class Result:
    """A caption as it is written out. Unlike `raincap.Caption`, it does not need torch."""

    text: str
    method: str
    visibility: float | None = None
    confidence: float | None = None
    blank: bool = False
    scene: str = ""
    weather: str | None = None
    tags: dict[str, float] = field(default_factory=dict, hash=False)
    probability: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "scene", self.scene or self.text)

    @classmethod
    def of(cls, caption: CaptionLike) -> "Result":
        return cls(
            caption.text,
            caption.method,
            _rounded(caption.visibility),
            _rounded(getattr(caption, "confidence", None)),
            bool(getattr(caption, "blank", False)),
            getattr(caption, "scene", ""),
            getattr(caption, "weather", None),
            {tag: round(float(chance), 3) for tag, chance in getattr(caption, "tags", {}).items()},
            _rounded(getattr(caption, "probability", None)),
        )

    def fields(self) -> dict[str, object]:
        """As they are named in a row of results."""
        fields = asdict(self)
        return {"caption": fields.pop("text"), **fields}

    @property
    def doubt(self) -> str | None:
        """Why a reader should not rely on the text, if there is a reason."""
        if self.blank:
            return "blank frame, with nothing to describe"
        if self.confidence is not None and self.confidence < LOW_CONFIDENCE:
            return f"low confidence ({self.confidence:.2f}), so the caption may be wrong"
        return None


def one_line(text: object) -> str:
    """Spell out, as escapes, the characters that would break a row or drive a terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def report(message: object) -> None:
    """Tell the user something on standard error."""
    print(f"raincap: {one_line(message)}", file=sys.stderr)


def report_doubt(path: Path, caption: Result) -> None:
    if caption.doubt:
        report(f"{path}: {caption.doubt}")


class Writer(ABC):
    """Writes a row for each of `paths` as its result arrives. After `finish`, the output is well formed."""

    ending = ""  # What follows the last row.

    def __init__(self, stream: TextIO, paths: Sequence[Path]) -> None:
        self.stream = stream
        self.paths = paths
        self.captions = 0
        self.errors = 0
        self._start()

    def write(self, path: Path, result: CaptionLike | ImageError) -> bool:
        """False if the photo failed, whether before this call or in it."""
        if not isinstance(result, ImageError):
            try:
                self._caption(path, Result.of(result))
                self.captions += 1
            except ImageError as error:
                result = error
        if isinstance(result, ImageError):
            self._error(path, result)
            self.errors += 1
        self.stream.flush()
        return not isinstance(result, ImageError)

    def follow(self, first_line: str) -> None:  # noqa: B027  Most formats take any row after any other.
        """Keep to the columns of the file that begins with this line, to which the rows will be added."""

    def finish(self) -> None:
        self.stream.write(self.ending)
        self.stream.flush()

    def _start(self) -> None:  # noqa: B027  Most formats have nothing to prepare.
        pass

    @abstractmethod
    def _caption(self, path: Path, caption: Result) -> None: ...

    def _error(self, path: Path, error: ImageError) -> None:
        report(error)


class TextWriter(Writer):
    def _caption(self, path: Path, caption: Result) -> None:
        label = f"{one_line(path)}\t" if len(self.paths) > 1 else ""
        self.stream.write(f"{label}{one_line(caption.text)}\n")
        report_doubt(path, caption)


class _JsonLines(Writer):
    def _caption(self, path: Path, caption: Result) -> None:
        self._row({"path": str(path), **caption.fields()})

    def _error(self, path: Path, error: ImageError) -> None:
        self._row({"path": str(path), "error": str(error)})

    def _row(self, row: dict[str, object]) -> None:
        self.stream.write(json.dumps(row) + "\n")


class _Csv(_JsonLines):
    def _start(self) -> None:
        # New columns go last, for scripts that count them.
        columns = ["path", "caption", "method", "visibility", "error", "confidence", "blank"]
        columns += ["scene", "weather", "probability", *TAGS]
        self._table = csv.DictWriter(self.stream, columns, extrasaction="ignore", lineterminator="\n")
        self._table.writeheader()

    def follow(self, first_line: str) -> None:
        self._table.fieldnames = next(csv.reader([first_line]))

    def _caption(self, path: Path, caption: Result) -> None:
        self._row({"path": str(path), **caption.fields(), **caption.tags})

    def _row(self, row: dict[str, object]) -> None:
        self._table.writerow({column: _cell(value) for column, value in row.items()})


class _Coco(Writer):
    ending = "\n]\n"

    def _start(self) -> None:
        self._uses = Counter(map(_image_id, self.paths))
        self.stream.write("[")

    def _caption(self, path: Path, caption: Result) -> None:
        image_id = _image_id(path)
        if self._uses[image_id] > 1:  # A scorer would take them for one photo.
            image_id = str(path)
        row = {"image_id": image_id, "caption": caption.text, "file_name": path.name}
        self.stream.write((",\n" if self.captions else "\n") + json.dumps(row))
        report_doubt(path, caption)


def open_writer(format: Format | str, stream: TextIO, paths: Sequence[Path]) -> Writer:
    writers: dict[Format, type[Writer]] = {
        Format.TEXT: TextWriter,
        Format.JSONL: _JsonLines,
        Format.CSV: _Csv,
        Format.COCO: _Coco,
    }
    return writers[Format(format)](stream, paths)


def _rounded(share: float | None) -> float | None:
    return None if share is None else round(float(share), 3)


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    text = one_line(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # Else it is a formula.


def _image_id(path: Path) -> int | str:
    match = _COCO_STEM.fullmatch(path.stem)
    return int(match[1]) if match else path.name
