"""A PNG's text and colour profile, read apart from its pixels.

Pillow refuses the whole file if one of these unpacks to over 1 MB, as an editor's XMP history does. Its limit can
be raised only for the whole program.
"""

import struct
import zlib
from contextlib import suppress

from raincap.errors import ImageError

MAX_METADATA = 64_000_000  # bytes, unpacked

_SIGNATURE = 8  # bytes
_WANTED = {
    b"XML:com.adobe.xmp": "xmp",
    b"Raw profile type exif": "Raw profile type exif",
    b"Description": "Description",
}


def split_metadata(data: bytes) -> tuple[bytes, dict[str, bytes | str]]:
    """The file without those chunks, and what is needed of them, as Pillow's `info` would hold it."""
    view = memoryview(data)
    kept, at, room = [view[:_SIGNATURE]], _SIGNATURE, MAX_METADATA
    info: dict[str, bytes | str] = {}
    while at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"IEND":
            break
        chunk, at = view[at : at + length + 12], at + length + 12
        if kind not in (b"iCCP", b"tEXt", b"zTXt", b"iTXt"):
            kept.append(chunk)
            continue
        keyword, _, body = bytes(chunk[8:-4]).partition(b"\0")
        if name := "icc_profile" if kind == b"iCCP" else _WANTED.get(keyword):
            with suppress(zlib.error, IndexError):  # Damaged metadata must not cost the photo.
                value = _unpack(kind, body, room + 1)
                if (room := room - len(value)) < 0:
                    raise ImageError(f"its metadata is larger than the limit of {MAX_METADATA // 1_000_000} MB")
                encoding = "utf-8" if kind == b"iTXt" else "latin-1"
                info[name] = value if name in ("xmp", "icc_profile") else value.decode(encoding, "replace")
    return b"".join([*kept, view[at:]]), info


def _unpack(kind: bytes, body: bytes, most: int) -> bytes:
    if kind == b"iTXt":
        packed, body = bool(body[0]), body[2:].split(b"\0", 2)[2]
    else:
        packed = kind != b"tEXt"
        body = body[packed:]
    return zlib.decompressobj().decompress(body, most) if packed else body
