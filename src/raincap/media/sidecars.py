"""Captions as `.txt` or `.xmp` files beside their photos."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from raincap.errors import DataError, ImageError
from raincap.facts import THRESHOLD
from raincap.media import descriptions, xmp
from raincap.media.files import sidecar_names
from raincap.media.formats import HEADER_BYTES, identify
from raincap.media.metadata import Metadata
from raincap.media.results import Result, TextWriter, report
from raincap.storage import NO_ROOM, atomic_path

_LARGEST = 64_000_000  # bytes


class SidecarWriter(TextWriter):
    """Writes each caption beside its photo, and then to `stream` as text."""

    def __init__(
        self, stream: TextIO, paths: Sequence[Path], suffix: str, *, overwrite: bool, full_names: bool = False
    ) -> None:
        super().__init__(stream, paths)
        self.is_xmp, self.overwrite, self.full_names = suffix == ".xmp", overwrite, full_names
        self.names = sidecar_names(paths, suffix, full=full_names)
        self._short_names = sidecar_names(paths, suffix) if full_names and self.is_xmp else {}

    def is_captioned(self, photo: Path) -> bool:
        """Whether the photo has a caption that must stay. Any trouble is left for `write` to report."""
        try:
            with self._blaming(photo):
                return photo.is_file() and self._keeps(_read(self.names[photo]))
        except ImageError:
            return False

    def _caption(self, path: Path, caption: Result) -> None:
        if caption.blank:
            report(f"{path}: {caption.doubt}; no sidecar written")
            return
        sidecar = self.names[path]
        with self._blaming(path):
            old = _read(sidecar)
            if self._keeps(old):
                report(f"{sidecar} got a caption meanwhile, which is kept")
                return
            # Immich prefers a.jpg.xmp to a.xmp, so a new one must not hide what the other holds.
            start = _read(self._short_names[path]) if old is None and self._short_names else old
            content = self._content(path, start, caption)
            with atomic_path(sidecar) as partial:
                partial.write_bytes(content)
                if old is not None:
                    partial.chmod(sidecar.stat().st_mode | 0o600)
        if old is None and sidecar.stem != path.stem and not self.full_names:
            report(f"{path} shares its stem with another image, so its caption is in {sidecar.name}")
        super()._caption(path, caption)

    def _content(self, photo: Path, old: bytes | None, caption: Result) -> bytes:
        if self.is_xmp:
            return xmp.with_alt_text(old or b"", caption.text, overwrite=self.overwrite)
        return f"{caption.text}\n".encode(errors="replace")

    def _keeps(self, old: bytes | None) -> bool:
        return not self.overwrite and old is not None and (not self.is_xmp or xmp.has_alt_text(old))

    @contextmanager
    def _blaming(self, photo: Path) -> Iterator[None]:
        """A bad sidecar costs only its photo, but a full disk stops the run."""
        try:
            yield
        except DataError as error:
            raise ImageError(f"{photo}: {self.names[photo].name} {error}, and was left as it is") from error
        except OSError as error:
            if error.errno in NO_ROOM:
                raise OSError(error.errno, error.strerror, str(self.names[photo])) from error
            raise ImageError(f"{photo}: cannot write {self.names[photo].name}: {error.strerror}") from error


class DescriptionWriter(SidecarWriter):
    """XMP for photo managers. Even `overwrite` replaces only what raincap wrote."""

    def _content(self, photo: Path, old: bytes | None, caption: Result) -> bytes:
        embedded = Metadata.read(photo)
        keywords = [tag for tag, chance in caption.tags.items() if chance >= THRESHOLD]
        # digiKam reads a sidecar instead of the photo's own XMP, so a new one starts from that.
        return descriptions.described(old or embedded.xmp, caption.text, keywords, embedded)

    def _keeps(self, old: bytes | None) -> bool:
        return not self.overwrite and old is not None and descriptions.is_described(old)


def _read(sidecar: Path) -> bytes | None:
    if not os.path.lexists(sidecar):
        return None
    if sidecar.is_symlink() or not sidecar.is_file():
        raise DataError("is a link, a folder or a device")
    if sidecar.stat().st_size > _LARGEST:
        raise DataError(f"is larger than the limit of {_LARGEST // 1_000_000} MB")
    content = sidecar.read_bytes()
    if identify(content[:HEADER_BYTES]):
        raise DataError("is itself an image")
    return content
