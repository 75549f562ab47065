"""Captions as text, JSON Lines, CSV, COCO results, imagefolder metadata, WebVTT and SRT."""

import csv
import html
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from raincap.errors import ImageError, UsageError, one_line, report
from raincap.facts import TAGS
from raincap.media.paths import UNFIT_FOR_DATASETS, place_of
from raincap.model.result import Caption
from raincap.outputs.rows import Options, Row, Writer, doubt_about, row_of

_COCO_STEM = re.compile(r"(?:COCO_[a-z]+[0-9]{4}_)?([0-9]{12})")
_METADATA = "metadata.jsonl"
# SRT has no escapes, and players obey <tags>, {\overrides} and \N in it. So those marks become look-alikes.
_SRT_MARKS = str.maketrans("<>{}\\", "‹›｛｝＼")


class TextWriter(Writer):
    def photo(self, path: Path, caption: Caption) -> str:
        _warn(path, caption)
        return f"{self._label(path)}{one_line(caption.text)}\n"

    def timed(self, path: Path, caption: Caption, start: float, end: float) -> str:
        _warn(f"{path} at {_clock(start)}", caption)
        return self._cue(path, _clock(start), _clock(end), one_line(" ".join(caption.text.split())) or "…")

    def _cue(self, path: Path, start: str, end: str, text: str) -> str:
        """`text` is one line, and never empty: in subtitles, an empty line would end the cue."""
        return f"{self._label(path)}{start}\t{end}\t{text}\n"

    def _label(self, path: Path) -> str:
        return f"{one_line(path)}\t" if len(self.paths) > 1 else ""


class VttWriter(TextWriter):
    def _cue(self, path: Path, start: str, end: str, text: str) -> str:
        return ("" if self.captions else "WEBVTT\n\n") + f"{start} --> {end}\n{html.escape(text, quote=False)}\n\n"


class SrtWriter(TextWriter):
    def _cue(self, path: Path, start: str, end: str, text: str) -> str:
        return f"{self.captions + 1}\n{start} --> {end}\n".replace(".", ",") + f"{text.translate(_SRT_MARKS)}\n\n"


class JsonLinesWriter(Writer):
    def photo(self, path: Path, caption: Caption) -> str:
        return self._line(row_of(caption, path=str(path)))

    def timed(self, path: Path, caption: Caption, start: float, end: float) -> str:
        return self._line(row_of(caption, path=str(path), start=round(start, 3), end=round(end, 3)))

    def error(self, path: Path, error: Exception) -> str:
        if self.options.video:  # Its row would be lost among those of its captions.
            report(error)
        return self._line(row_of(error, path=str(path)))

    def _line(self, row: Row) -> str:
        return json.dumps(row) + "\n"


class CsvWriter(JsonLinesWriter):
    # New columns go last, for scripts that count them.
    _columns: Sequence[str] = ("path", "caption", "method", "visibility", "error", "confidence", "blank")
    _columns = (*_columns, "scene", "weather", "probability", *TAGS, "objects", "guess", "count")
    header = ",".join(_columns) + "\n"

    def follow(self, first_line: str) -> None:
        self._columns = next(csv.reader([first_line]))

    def _line(self, row: Row) -> str:
        cells, line = row | row.get("tags", {}), io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(_cell(cells.get(column)) for column in self._columns)
        return line.getvalue()


class CocoWriter(Writer):
    header, ending = "[", "\n]\n"

    def __init__(self, paths: Sequence[Path], options: Options) -> None:
        super().__init__(paths, options)
        self._uses = Counter(map(_image_id, paths))

    def photo(self, path: Path, caption: Caption) -> str:
        _warn(path, caption)
        image_id = _image_id(path)
        if self._uses[image_id] > 1:  # A scorer would take them for one photo.
            image_id = str(path)
        row: Row = {"image_id": image_id, "caption": caption.text, "file_name": path.name}
        row |= {"objects": caption.objects, "guess": caption.guess}
        return (",\n" if self.captions else "\n") + json.dumps(row)


class ImageFolderWriter(Writer):
    """The metadata of a Hugging Face data set. A blank frame or a failed photo gets no row to be trained on."""

    _columns: Iterable[str] = ()

    @classmethod
    def choose_file(cls, named: Sequence[Path], photos: Sequence[Path], output: Path | None) -> Path:
        if output is None and (len(named) > 1 or not named[0].is_dir()):
            raise UsageError("--format imagefolder needs one folder as PATH, or the set's folder as --output")
        output = output or named[0]
        file = output / _METADATA if output.is_dir() else output
        if file.name != _METADATA:
            raise UsageError(
                f"with --format imagefolder, --output is the photos' folder or its {_METADATA}, not {file}"
            )
        for photo in photos:
            _name_within(file.parent, photo)
        return file

    def follow(self, first_line: str) -> None:
        self._columns = json.loads(first_line)

    def photo(self, path: Path, caption: Caption) -> str:
        if caption.blank:
            report(f"{path}: {doubt_about(caption)}; left out")
            return ""
        assert self.options.file
        name = _name_within(self.options.file.parent, path)
        if UNFIT_FOR_DATASETS.search(name):
            raise ImageError(f"{path}: an imagefolder cannot hold a name with '\\', '::' or bytes that are not text")
        row = row_of(caption, file_name=name, text=caption.text)
        # `datasets` takes each column's type from the first rows, and an empty list or a null has none.
        row |= {"objects": json.dumps(row["objects"]), "guess": caption.guess or ""}
        if not self._columns:  # `datasets` wants the same in every row, and Parquet has no type for an empty object.
            facts = ["weather", "tags"] * bool(caption.tags)
            answers = [name for name in ("probability", "count") if row[name] is not None]
            self._columns = ["file_name", "text", "confidence", "scene", *facts, *answers, "objects", "guess"]
        return json.dumps({column: row.get(column) for column in self._columns}) + "\n"


def _warn(where: object, caption: Caption) -> None:
    if doubt := doubt_about(caption):
        report(f"{where}: {doubt}")


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    text = one_line(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # Else it is a formula.


def _image_id(path: Path) -> int | str:
    match = _COCO_STEM.fullmatch(path.stem)
    return int(match[1]) if match else path.name


def _name_within(folder: Path, photo: Path) -> str:
    spelt = Path(os.path.abspath(folder)), Path(os.path.abspath(photo))  # noqa: PTH100  Links keep their names.
    for top, path in (spelt, (folder.resolve(), Path(place_of(photo)))):
        if path.is_relative_to(top):
            return path.relative_to(top).as_posix()
    raise UsageError(f"{photo} is not inside {folder}, and {_METADATA} can only list photos in or below its own folder")
