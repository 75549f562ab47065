"""Captions as the `metadata.jsonl` of a Hugging Face imagefolder data set."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from raincap.errors import ImageError, UsageError
from raincap.media.files import place_of
from raincap.media.results import Result, Writer, report

METADATA = "metadata.jsonl"

_UNFIT = re.compile(r"[\\\ud800-\udfff]|::")  # `datasets` would fail on the whole set.


class ImageFolderWriter(Writer):
    """A blank frame or a failed photo gets no row, so that nothing is trained on it."""

    def __init__(self, stream: TextIO, paths: Sequence[Path], folder: Path) -> None:
        super().__init__(stream, paths)
        self.folder = folder
        self._columns: list[str] = []

    def follow(self, first_line: str) -> None:
        self._columns = list(json.loads(first_line))

    def _caption(self, path: Path, caption: Result) -> None:
        if caption.blank:
            report(f"{path}: {caption.doubt}; left out")
            return
        name = name_within(self.folder, path)
        if _UNFIT.search(name):
            raise ImageError(f"{path}: an imagefolder cannot hold a name with '\\', '::' or bytes that are not text")
        row: dict[str, object] = {"file_name": name, "text": caption.text, "confidence": caption.confidence}
        row["scene"] = caption.scene
        if caption.tags:  # Parquet has no type for an empty object.
            row |= {"weather": caption.weather, "tags": caption.tags}
        if caption.probability is not None:
            row["probability"] = caption.probability
        self._columns = self._columns or list(row)  # `datasets` wants the same in every row.
        self.stream.write(json.dumps({column: row.get(column) for column in self._columns}) + "\n")


def name_within(folder: Path, photo: Path) -> str:
    spelt = Path(os.path.abspath(folder)), Path(os.path.abspath(photo))  # noqa: PTH100  Links keep their names.
    for top, path in (spelt, (folder.resolve(), Path(place_of(photo)))):
        if path.is_relative_to(top):
            return path.relative_to(top).as_posix()
    raise UsageError(f"{photo} is not inside {folder}, and {METADATA} can only list photos in or below its own folder")
