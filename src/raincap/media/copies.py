"""Saving an edited photo with the original's EXIF, XMP and colour profile."""

import io
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms, PngImagePlugin
from PIL.ExifTags import Base

from raincap.errors import ImageError, import_extra
from raincap.media import jpeg
from raincap.media.file_types import SUFFIXES_OF
from raincap.media.hdr import Cicp
from raincap.media.images import changes_colours, colours_of, normalise, open_image
from raincap.media.metadata import Metadata, parse_exif, writable
from raincap.system.storage import write_atomically

_OPTIONS: dict[str, dict[str, Any]] = {
    "PNG": {"compress_level": 1},
    "JPEG": {"quality": 95, "subsampling": 0},
    "WEBP": {"quality": 95},
    "AVIF": {"quality": 90},
    "HEIC": {"quality": 90},
}
_BARE = ("BMP", "GIF", "PPM")  # Written with no metadata.
_LONGEST_SIDES = {"JPEG": jpeg.LONGEST_SIDE, "WEBP": 16_383}
_JPEG_SEGMENT = 65_504  # bytes of EXIF or of XMP


@dataclass(frozen=True)
class Original:
    path: Path
    srgb: Image.Image  # as `load_image` gives it
    metadata: Metadata
    profile: bytes | None  # only a sound RGB one
    stored: Image.Image | None  # in that profile's colours, if they are not sRGB's

    @classmethod
    def read(cls, path: Path) -> "Original":
        with open_image(path) as image:
            profile, metadata = colours_of(image), Metadata.of(image)
            if isinstance(profile, Cicp):  # The copy is sRGB, and must say so, for its EXIF may not.
                srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
                return cls(path, normalise(image, profile), metadata, srgb_profile, None)
            srgb, back = normalise(image, profile), _from_srgb(profile)
            stored = normalise(image, None) if back and changes_colours(back) else None
            if stored and stored == srgb:  # The profile was not applied, as to grey pixels.
                back = stored = None
        return cls(path, srgb, metadata, profile if back else None, stored)

    def save_copy(self, edited: Image.Image, target: Path, *, location: bool = True) -> list[str]:
        """Write `edited`, which is in sRGB, in the format of `target`'s suffix. Returns what could not be kept."""
        format = next(name for name, suffixes in SUFFIXES_OF.items() if target.suffix.lower() in suffixes)
        if max(edited.size) > (longest := _LONGEST_SIDES.get(format, max(edited.size))):
            raise ImageError(f"{self.path}: is longer than the limit of {longest:,} pixels for {format}")
        metadata = self.metadata.for_copy(edited.size, location=location)
        lost = [f"its {part} is damaged" for part in metadata.damaged]
        blocks = {"exif": metadata.exif, "xmp": bytes(metadata.xmp or b""), "icc_profile": self.profile}
        if format == "JPEG":
            for name in ("exif", "xmp"):
                if len(blocks[name] or b"") > _JPEG_SEGMENT:
                    lost.append(f"its {name.upper()} is over JPEG's limit of 64 kB")
                    del blocks[name]
        file = io.BytesIO()
        try:
            if format in _BARE:
                edited.save(file, format)
            else:
                _encode(
                    self._in_own_colours(edited), file, format, {name: each for name, each in blocks.items() if each}
                )
        except (OSError, ValueError, RuntimeError) as error:
            raise ImageError(f"{self.path}: cannot be written as {format} ({error})") from error
        write_atomically(target, file.getvalue())
        return lost

    def _in_own_colours(self, edited: Image.Image) -> Image.Image:
        """Only the change is converted, so that colours outside sRGB survive."""
        if not self.stored or not (back := _from_srgb(self.profile)):
            return edited
        levels = np.array(self.stored, np.int16)
        levels += np.asarray(back.apply(edited))
        levels -= np.asarray(back.apply(self.srgb))
        return Image.fromarray(levels.clip(0, 255, out=levels).astype(np.uint8))


def _from_srgb(profile: bytes | None) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is absent, damaged, or not for RGB."""
    with suppress(ImageCms.PyCMSError, OSError, TypeError, ValueError):
        embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile or b""))
        return ImageCms.buildTransform(ImageCms.createProfile("sRGB"), embedded, "RGB", "RGB")
    return None


def _encode(image: Image.Image, file: io.BytesIO, format: str, blocks: dict[str, Any]) -> None:
    options = _OPTIONS.get(format, {})
    if format == "HEIC":
        heic = import_extra("pillow_heif", "heic", "Writing HEIC").from_pillow(image)
        heic.info.update(blocks)
        heic.save(file, **options)
        return
    if format == "PNG" and "xmp" in blocks:
        blocks["pnginfo"] = PngImagePlugin.PngInfo()
        blocks["pnginfo"].add(b"iTXt", b"XML:com.adobe.xmp" + bytes(5) + blocks.pop("xmp"))
    if format == "AVIF" and "exif" in blocks:  # Else Pillow takes the orientation out itself, and spoils the text.
        exif = writable(parse_exif(blocks["exif"]))
        exif.pop(Base.Orientation, None)
        blocks["exif"] = exif.tobytes()
    if format == "TIFF":
        blocks["tiffinfo"] = dict(writable(parse_exif(blocks.pop("exif", b""))))
        if "xmp" in blocks:
            blocks["tiffinfo"][Base.XMLPacket] = blocks.pop("xmp")
    image.save(file, format, **options, **blocks)
