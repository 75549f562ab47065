"""Telling a whole JPEG from one that has lost data.

The end marker proves nothing. Some cameras leave it out, and libjpeg paints grey whatever is missing before one.
"""

import re
from collections.abc import Iterator

LONGEST_SIDE = 65_500  # pixels, in libjpeg

_SEQUENTIAL, _PROGRESSIVE, _HUFFMAN_TABLES, _END, _SCAN = (0xC0, 0xC1), 0xC2, 0xC4, 0xD9, 0xDA
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # But not a restart marker, which is part of its scan.
_ONES = b"\xff\x00"  # A byte of ones in a scan. No Huffman code is all ones, so a few of these fill one block at most.
_READ_AHEAD = 10  # bytes
_WIPED = bytes(512)
_END_MARKER = b"\xff\xd9"


def endings(data: bytes, pixels: int) -> list[bytes]:
    """The file, ended in one or two ways. If it is whole, each decodes, and to the same picture."""
    segments = list(_segments(data))
    frames = [(kind, body) for kind, body, _, _ in segments if kind in (*_SEQUENTIAL, _PROGRESSIVE)]
    scans = [(body, start, stop) for kind, body, start, stop in segments if kind == _SCAN]
    if not frames or not scans:
        return [data]
    (coding, frame), (scan, start, stop) = frames[0], scans[0]
    components, ended = frame[6::3], segments[-1][0] == _END

    if coding in _SEQUENTIAL and scan[0] == len(components):
        # All is in one scan. With no marker after it, the decoder stops at the last pixel, or fails for want of data.
        tables = [body for kind, body, _, _ in segments if kind == _HUFFMAN_TABLES]
        if (wiped := data.find(_WIPED, start, stop)) >= 0 and not _zeros_are_flat(tables):
            stop, ended = wiped + _READ_AHEAD, False
        slack = pixels // 1000 if ended else 0  # About 1% of the blocks: some webcams end every frame a little early.
        return [data[:stop].rstrip(b"\xff") + _ONES * (_READ_AHEAD + slack)]

    if not _is_complete(components, [body for body, _, _ in scans], progressive=coding == _PROGRESSIVE):
        raise EOFError("some of its scans are missing")
    if ended:
        return [data]
    # The decoder needs the marker here. If the last scan is whole, what comes between the two is never looked at.
    whole = data[: scans[-1][2]].rstrip(b"\xff")
    return [whole + _END_MARKER, whole + bytes(range(255)) * 4 + _END_MARKER]


def _segments(data: bytes) -> Iterator[tuple[int, bytes, int, int]]:
    """Each marker of the first picture, its header, and where the data that follows starts and stops."""
    marker = _MARKER.search(data, 2)
    while marker:
        kind, at = marker[0][1], marker.end()
        if kind == _END:
            yield kind, b"", at, at
            return
        start = at + int.from_bytes(data[at : at + 2])
        marker = _MARKER.search(data, start)
        yield kind, data[at + 2 : start], start, marker.start() if marker else len(data)


def _zeros_are_flat(segments: list[bytes]) -> bool:
    """Whether a run of zeros can be part of a picture: it is, if the brightness table's first code ends a block."""
    for tables in segments:
        while len(tables) > 17:
            if tables[0] == 0x10:
                return tables[17] == 0
            tables = tables[17 + sum(tables[1:17]) :]
    return False


def _is_complete(components: bytes, scans: list[bytes], *, progressive: bool) -> bool:
    """Whether the scans give every bit of every coefficient, each going on where an earlier one left off."""
    lowest_bit: dict[tuple[int, int], int] = {}
    for scan in scans:
        first, last, bits = scan[-3:] if progressive else (0, 63, 0)
        for key in ((component, index) for component in scan[1:-3:2] for index in range(first, last + 1)):
            if lowest_bit.get(key, 0) != bits >> 4:
                return False
            lowest_bit[key] = bits & 15
    return all(lowest_bit.get((component, index)) == 0 for component in components for index in range(64))
