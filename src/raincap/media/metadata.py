"""What a photo says about itself, and how that is carried into an edited copy."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image, IptcImagePlugin
from PIL.ExifTags import IFD, Base

from raincap.media.images import open_image
from raincap.media.location import is_safe_property, is_safe_tag
from raincap.media.xmp import Xmp

EXIF_HEADER = b"Exif\0\0"

_IPTC_CAPTION, _IPTC_KEYWORDS, _IPTC_ENCODING = (2, 120), (2, 25), (1, 90)
_IPTC_UTF_8 = b"\x1b%G"
# How a TIFF lays out its pixels, and the blocks of other metadata that it holds.
_LAYOUT = {*range(254, 267), 273, *range(277, 282), 284, *range(317, 348), *range(512, 531), 532}
_BLOCKS = {Base.XMLPacket, Base.IPTCNAA, Base.ImageResources, Base.InterColorProfile, 37724}  # Photoshop's layers
# XMP about the stored pixels, or about a video, depth map or gain map that followed them in the file.
_STALE = re.compile(
    r".+}(Orientation|Image(Width|Length)|Pixel[XY]Dimension|Thumbnails|HasExtendedXMP|M(otionPhoto|icroVideo)\w*)"
    r"|.+/(hdr-gain-map/1\.0|photos/1\.0/(container|depthmap|image))/}\w+"
)
_REGIONS = re.compile(r".+}(Regions|RegionInfo|ImageRegion)")


@dataclass
class Metadata:
    """A damaged part is left empty, and named in `damaged`."""

    exif: bytes = b""
    xmp: Xmp = field(default_factory=Xmp)
    turned: bool = False  # The stored pixels are not upright.
    descriptions: list[str] = field(default_factory=list)  # from outside the XMP, as are the keywords
    keywords: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, image: Image.Image) -> "Metadata":
        """Call it before the pixels are loaded, which closes a TIFF."""
        if image.format == "PNG":
            image.load()  # Its EXIF may follow its pixels, and damage to those must not pass for damaged EXIF.
        found = cls()
        with found._reading("EXIF"):
            exif = image.getexif()
            found.turned = (image.info.get("original_orientation") or exif.get(Base.Orientation, 1)) != 1
            found.descriptions += _texts(_as_stored(exif.get(Base.ImageDescription)))
            found.exif = image.info.get("exif") or _rebuilt(exif)
        with found._reading("XMP"):
            packet = image.info.get("xmp") or image.info.get("XML:com.adobe.xmp", b"")
            found.xmp = Xmp(_as_stored(packet))
        with found._reading("IPTC"):
            iptc = IptcImagePlugin.getiptcinfo(image) or {}  # type: ignore[arg-type]
            encoding = "utf-8" if iptc.get(_IPTC_ENCODING) == _IPTC_UTF_8 else "cp1252"
            found.descriptions += _texts(iptc.get(_IPTC_CAPTION), encoding)
            found.keywords = _texts(iptc.get(_IPTC_KEYWORDS), encoding)
        if description := image.info.get("Description"):  # a PNG's
            found.descriptions.append(description.strip())
        return found

    @classmethod
    def read(cls, photo: Path) -> "Metadata":
        with open_image(photo) as image:
            return cls.of(image)

    def for_copy(self, size: tuple[int, int], *, location: bool) -> "Metadata":
        """The EXIF and XMP of an upright copy of that size."""
        copy = Metadata(damaged=[part for part in self.damaged if part != "IPTC"])
        with copy._reading("EXIF"):
            # Left in place, a maker's notes stay readable. But only a new block is sure to hold no trace of a place.
            exif = self.exif if location else _rebuilt(parse_exif(self.exif), location=False)
            copy.exif = exif and EXIF_HEADER + _upright(exif.removeprefix(EXIF_HEADER), size)
        current = self.xmp.without(lambda name: _STALE.fullmatch(name) or (self.turned and _REGIONS.fullmatch(name)))
        copy.xmp = current if location else current.only(is_safe_property)
        return copy

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception:  # Damaged metadata must not cost the photo.
            self.damaged.append(part)


def parse_exif(block: bytes) -> Image.Exif:
    exif = Image.Exif()
    exif.load(block)
    return exif


def writable(exif: Image.Exif, *, location: bool = True) -> Image.Exif:
    """The tags that still hold in another file. Maker's notes do not: they point into the old one."""
    dropped = {*_LAYOUT, *_BLOCKS, Base.MakerNote, IFD.Interop}

    def kept(tags: Any) -> dict[int, Any]:
        # Pillow would write "?" for each letter of a text that is not ASCII.
        return {
            tag: value if str(value).isascii() else _as_stored(value)
            for tag, value in tags.items()
            if tag not in dropped and (location or is_safe_tag(tag, value))
        }

    new = Image.Exif()
    for tag, value in kept(exif).items():
        new[tag] = kept(exif.get_ifd(tag)) if tag in (IFD.Exif, IFD.GPSInfo) else value
    return new


def _rebuilt(exif: Image.Exif, *, location: bool = True) -> bytes:
    new = writable(exif, location=location)
    return new.tobytes() if new else b""


def _upright(block: bytes, size: tuple[int, int]) -> bytes:
    """Set the orientation and the size where they stand, and unlink the thumbnail, which shows the old pixels."""
    data, order = bytearray(block), {b"II": "<", b"MM": ">"}[block[:2]]
    sides = (Base.ImageWidth, Base.ImageLength, Base.ExifImageWidth, Base.ExifImageHeight)
    lengths = dict(zip(sides, size * 2, strict=True))

    def edit(pointer: int, *, first: bool) -> None:
        [start] = struct.unpack_from(f"{order}I", data, pointer)
        [count] = struct.unpack_from(f"{order}H", data, start)
        end = start + 2 + 12 * count
        for entry in range(start + 2, end, 12):  # tag, type, count, value
            [tag] = struct.unpack_from(f"{order}H", data, entry)
            if tag == Base.Orientation:
                struct.pack_into(f"{order}HIHH", data, entry + 2, 3, 1, 1, 0)
            elif tag in lengths:
                struct.pack_into(f"{order}HII", data, entry + 2, 4, 1, lengths[tag])
            elif tag == IFD.Exif and first:
                edit(entry + 8, first=False)
        if first:
            data[end : end + 4] = bytes(4)

    edit(4, first=True)
    return bytes(data)


def _as_stored(value: Any) -> Any:
    """Pillow reads text as Latin-1, whatever it is. This gives its bytes back."""
    return value.encode("latin-1") if isinstance(value, str) else value


def _texts(stored: Any, encoding: str = "utf-8") -> list[str]:
    values = stored if isinstance(stored, list) else [stored] if stored else []
    return [str(value, encoding, "replace").strip("\0 ") for value in values]
