"""Reading a fragmented MP4 past its damage.

Such a file is a chain of boxes, each of which states its size. FFmpeg takes the first broken link for the end of the
file. So it is shown a view of the file in which each damaged stretch is one `free` box, which every reader skips.
"""

import io
import struct
from pathlib import Path
from typing import Any, BinaryIO

_BLOCK = 1 << 20


def damaged_stretches(path: Path) -> list[range]:
    """The bytes from each broken link to the next fragment. A file that is not fragmented has none."""
    stretches, fragmented = [], False
    with path.open("rb") as file:
        end, place, last, last_kind = file.seek(0, io.SEEK_END), 0, 0, b""
        while place + 16 <= end:
            file.seek(place)
            size, kind, long_size = struct.unpack(">I4sQ", file.read(16))
            size = long_size if size == 1 else size
            if kind.isalnum() and 8 <= size <= end - place:
                fragmented = fragmented or kind == b"moof"
                place, last, last_kind = place + size, place, kind
            elif (fragmented or last_kind == b"moov") and (following := _next_fragment(file, place + 16)):
                stretches.append(range(last if last_kind == b"moof" else place, following))  # Its end may be hit too.
                place, last_kind = following, b""
            else:
                break
    return stretches


def _next_fragment(file: BinaryIO, start: int) -> int | None:
    while True:
        file.seek(start)
        block = file.read(_BLOCK)
        if (found := block.find(b"moof\0\0\0\x10mfhd", 4)) >= 0:
            return start + found - 4
        if len(block) < _BLOCK:
            return None
        start += _BLOCK - 16


class Mended(io.FileIO):
    """The file, opened for reading, as if each of the stretches were a `free` box."""

    def __init__(self, path: Path, stretches: list[range]) -> None:
        super().__init__(path)
        self._headers = {each.start: struct.pack(">I4sQ", 1, b"free", len(each)) for each in stretches}

    def read(self, size: Any = -1, /) -> bytes:
        start, content = self.tell(), bytearray(super().read(size))
        for place, header in self._headers.items():
            low, high = max(place, start), min(place + len(header), start + len(content))
            if low < high:
                content[low - start : high - start] = header[low - place : high - place]
        return bytes(content)
