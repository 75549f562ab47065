"""Where `raincap caption` sends its results: a stream, a results file or sidecars."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Protocol

from raincap.cli import common
from raincap.errors import ImageError, UsageError
from raincap.media.imagefolder import METADATA, ImageFolderWriter, name_within
from raincap.media.locks import locked
from raincap.media.results import CaptionLike, open_writer, report
from raincap.media.results_file import OpenWriter, ResultsFile
from raincap.storage import naming


class Format(StrEnum):
    TEXT = "text"
    JSONL = "jsonl"
    CSV = "csv"
    COCO = "coco"
    HTML = "html"
    IMAGEFOLDER = "imagefolder"
    TXT_SIDECAR = "txt-sidecar"
    XMP_SIDECAR = "xmp-sidecar"
    XMP_DESCRIPTION = "xmp-description"
    VTT = "vtt"
    SRT = "srt"


class SidecarName(StrEnum):
    STEM = "stem"  # a.xmp
    FULL = "full"  # a.jpg.xmp


_BY_SUFFIX = {
    ".jsonl": Format.JSONL,
    ".csv": Format.CSV,
    ".json": Format.COCO,
    ".html": Format.HTML,
    ".htm": Format.HTML,
    ".vtt": Format.VTT,
    ".srt": Format.SRT,
}
_SIDECARS = {Format.TXT_SIDECAR: ".txt", Format.XMP_SIDECAR: ".xmp", Format.XMP_DESCRIPTION: ".xmp"}


class Destination(Protocol):
    def write(self, photo: Path, result: CaptionLike | ImageError, /) -> bool: ...
    def finish(self) -> None: ...


class Outputs:
    """Checks the options on creation, and touches files only in `open`."""

    def __init__(
        self,
        paths: Sequence[Path],
        photos: list[Path],
        format: Format | None,
        file: Path | None,
        sidecar_name: SidecarName | None = None,
    ) -> None:
        self.photos, self.sidecar_name = photos, sidecar_name
        self.refused = 0  # photos that `open` found no way to write for
        self.format = format or _BY_SUFFIX.get(file.suffix.lower() if file else "", Format.TEXT)
        if self.format in (Format.VTT, Format.SRT):
            raise UsageError(f"the {self.format} format is for video, and these are photos")
        if self.format in _SIDECARS and file is not None:
            raise UsageError("sidecars go beside their photos; leave out --output")
        if sidecar_name and self.format not in _SIDECARS:
            raise UsageError(f"--sidecar-name needs one of these formats: {', '.join(_SIDECARS)}")
        self.file = _metadata_file(paths, photos, file) if self.format == Format.IMAGEFOLDER else file

    @contextmanager
    def open(
        self, settings: Mapping[str, object], *, overwrite: bool, resume: bool, predecessors: Sequence[str] = ()
    ) -> Iterator[tuple[Destination, list[Path]]]:
        """Yield the destination, and the photos that it still lacks."""
        if self.format in _SIDECARS:
            yield self._sidecars(overwrite)
        elif self.file is None or common.is_stream(self.file):
            if resume:
                raise UsageError("--resume needs --output FILE")
            with (
                naming(self.file or "standard output"),
                self.file.open("w", encoding="utf-8") if self.file else nullcontext(common.stdout()) as stream,
            ):
                yield _Stream(partial(self._writer(), stream, self.photos)), self.photos
        else:
            common.check_outputs([self.file], self.photos, overwrite=True)
            with locked(self.file):
                if self.file.exists() and not (overwrite or resume):
                    raise UsageError(f"{self.file} already exists; pass --resume, --overwrite or another --output")
                bare = self.format == Format.TEXT and len(self.photos) == 1
                settings = {"format": "text for one photo" if bare else self.format.value, **settings}
                results = ResultsFile(
                    self.file, self.photos, self._writer(), settings, resume=resume, predecessors=predecessors
                )
                if done := len(self.photos) - len(results.pending):
                    report(f"{done} of {len(self.photos)} photos are already done")
                yield results, results.pending

    def _writer(self) -> OpenWriter:
        if self.format == Format.HTML:
            from raincap.media.gallery import GalleryWriter  # Imports NumPy.

            return GalleryWriter
        if self.format == Format.IMAGEFOLDER and self.file:
            return partial(ImageFolderWriter, folder=self.file.parent)
        return partial(open_writer, self.format.value)

    def _sidecars(self, overwrite: bool) -> tuple[Destination, list[Path]]:
        from raincap.media.sidecars import DescriptionWriter, SidecarWriter

        describing = self.format == Format.XMP_DESCRIPTION
        full = self.sidecar_name == SidecarName.FULL if self.sidecar_name else describing
        kind = DescriptionWriter if describing else SidecarWriter
        writer = kind(common.stdout(), self.photos, _SIDECARS[self.format], overwrite=overwrite, full_names=full)
        pending = [photo for photo in self.photos if not writer.is_captioned(photo)]
        if kept := len(self.photos) - len(pending):
            report(f"{kept} of {len(self.photos)} photos already have a caption; --overwrite replaces those")
        folders = Counter(photo.parent for photo in pending if os.path.lexists(photo))
        closed = {folder: count for folder, count in folders.items() if not os.access(folder, os.W_OK)}
        for folder, count in closed.items():
            report(f"cannot write sidecars into {folder}: it is read-only; for its {count} photos, use --output FILE")
        writable = [photo for photo in pending if photo.parent not in closed]
        self.refused = len(pending) - len(writable)
        return writer, writable


class _Stream:
    """Opens its writer at the first result, so that a run that cannot start prints no header."""

    def __init__(self, open: Callable[[], Destination]) -> None:
        self._open = open
        self._writer: Destination | None = None

    def write(self, photo: Path, result: CaptionLike | ImageError) -> bool:
        self._writer = self._writer or self._open()
        return self._writer.write(photo, result)

    def finish(self) -> None:
        if self._writer:
            self._writer.finish()


def _metadata_file(paths: Sequence[Path], photos: Sequence[Path], output: Path | None) -> Path:
    if output is None and (len(paths) > 1 or not paths[0].is_dir()):
        raise UsageError("--format imagefolder needs one folder as PATH, or the set's folder as --output")
    output = output or paths[0]
    file = output / METADATA if output.is_dir() else output
    if file.name != METADATA:
        raise UsageError(f"with --format imagefolder, --output is the photos' folder or its {METADATA}, not {output}")
    for photo in photos:
        name_within(file.parent, photo)
    return file
