"""Captions as `.txt` or `.xmp` files beside their photos."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from raincap.errors import DataError, ImageError, report
from raincap.facts import THRESHOLD
from raincap.media import descriptions
from raincap.media.descriptions import ALT_TEXT, OUR_CAPTION
from raincap.media.file_types import HEADER_BYTES, identify
from raincap.media.metadata import Metadata
from raincap.media.paths import sidecar_names
from raincap.media.xmp import Xmp
from raincap.model.result import Caption
from raincap.outputs.rows import Options, doubt_about
from raincap.outputs.writers import TextWriter
from raincap.system.storage import NO_ROOM, write_atomically

_LARGEST = 64_000_000  # bytes


class SidecarWriter(TextWriter):
    """Writes each caption into a text file beside its photo, and gives it as a line of text too."""

    suffix, usual_name = ".txt", "stem"

    def __init__(self, paths: Sequence[Path], options: Options) -> None:
        super().__init__(paths, options)
        self._full = (options.sidecar_name or self.usual_name) == "full"
        self._names = sidecar_names(paths, self.suffix, full=self._full)
        self._short_names = sidecar_names(paths, self.suffix) if self._full and self.suffix == ".xmp" else {}

    def pending(self) -> list[Path]:
        bare = [photo for photo in self.paths if not self._is_captioned(photo)]
        if kept := len(self.paths) - len(bare):
            report(f"{kept} of {len(self.paths)} photos already have a caption; --overwrite replaces those in sidecars")
        folders = Counter(photo.parent for photo in bare if os.path.lexists(photo))
        closed = {folder: count for folder, count in folders.items() if not os.access(folder, os.W_OK)}
        for folder, count in closed.items():
            report(f"cannot write sidecars into {folder}: it is read-only; for its {count} photos, use --output FILE")
        writable = [photo for photo in bare if photo.parent not in closed]
        self.errors += len(bare) - len(writable)
        return writable

    def photo(self, path: Path, caption: Caption) -> str:
        if caption.blank:
            report(f"{path}: {doubt_about(caption)}; no sidecar written")
            return ""
        sidecar = self._names[path]
        with self._blaming(path):
            old = _read(sidecar)
            if self._keeps(old, path):
                report(f"{sidecar} got a caption meanwhile, which is kept")
                return ""
            # Immich prefers a.jpg.xmp to a.xmp, so a new one must not hide what the other holds.
            start = _read(self._short_names[path]) if old is None and self._short_names else old
            write_atomically(sidecar, self._with_caption(start or b"", path, caption))
        if old is None and sidecar.stem != path.stem and not self._full:
            report(f"{path} shares its stem with another image, so its caption is in {sidecar.name}")
        return super().photo(path, caption)

    def _with_caption(self, old: bytes, photo: Path, caption: Caption) -> bytes:
        return f"{caption.text}\n".encode(errors="replace")

    def _has_caption(self, old: bytes | None, photo: Path) -> bool:
        return old is not None

    def _keeps(self, old: bytes | None, photo: Path) -> bool:
        return not self.options.overwrite and self._has_caption(old, photo)

    def _is_captioned(self, photo: Path) -> bool:
        """Whether the photo has a caption that must stay. Any trouble is reported when its turn comes."""
        try:
            return photo.is_file() and self._keeps(_read(self._names[photo]), photo)
        except (DataError, ImageError, OSError):
            return False

    @contextmanager
    def _blaming(self, photo: Path) -> Iterator[None]:
        """A bad sidecar costs only its photo, but a full disk stops the run."""
        try:
            yield
        except DataError as error:
            raise ImageError(f"{photo}: {self._names[photo].name} {error}, and was left as it is") from error
        except OSError as error:
            if error.errno in NO_ROOM:
                raise OSError(error.errno, error.strerror, str(self._names[photo])) from error
            raise ImageError(f"{photo}: cannot write {self._names[photo].name}: {error.strerror}") from error


class AltTextWriter(SidecarWriter):
    suffix = ".xmp"

    def _with_caption(self, old: bytes, photo: Path, caption: Caption) -> bytes:
        embedded = Metadata.read(photo)
        sidecar = Xmp(old or bytes(embedded.xmp))  # digiKam reads a sidecar instead of the photo's own XMP.
        self._edit(sidecar, caption, embedded)
        return bytes(sidecar)

    def _edit(self, sidecar: Xmp, caption: Caption, photo: Metadata) -> None:
        descriptions.set_alt_text(sidecar, caption.text, photo, overwrite=self.options.overwrite)

    def _has_caption(self, old: bytes | None, photo: Path) -> bool:
        return bool(Xmp(old or b"").texts(ALT_TEXT) or Metadata.read(photo).xmp.texts(ALT_TEXT))


class DescriptionWriter(AltTextWriter):
    """XMP for photo managers. Even --overwrite replaces only what raincap wrote."""

    usual_name = "full"

    def _edit(self, sidecar: Xmp, caption: Caption, photo: Metadata) -> None:
        keywords = [tag for tag, chance in caption.tags.items() if chance >= THRESHOLD]
        descriptions.describe(sidecar, caption.text, keywords + [each["name"] for each in caption.objects], photo)

    def _has_caption(self, old: bytes | None, photo: Path) -> bool:
        return bool(Xmp(old or b"").texts(OUR_CAPTION))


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
