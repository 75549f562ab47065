"""How to know a video by its name or its first bytes. `raincap.video` reads it."""

import os
import re
from pathlib import Path

from raincap.media import formats

SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".lrv", ".mkv", ".webm", ".avi", ".flv", ".wmv", ".asf", ".ogv"}
    | {".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".mxf", ".dav", ".y4m"}
    | {".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"}
)

# They count as videos, so that the reader can say why it refuses them.
PLAYLIST_SUFFIXES = frozenset({".m3u", ".m3u8", ".ffconcat", ".mpd", ".sdp"})

_SIGNATURE = re.compile(rb"....ftyp(iso|mp4|avc1|qt  |M4V|3g)|\x1aE\xdf\xa3|RIFF....AVI |FLV\x01", re.DOTALL)
_MOTION_JPEG = (".mjpeg", ".mjpg")  # These begin exactly as a photo does.


def is_video(path: str | os.PathLike[str]) -> bool:
    """Whether to read `path` as a video. Its first bytes decide where they can, and its suffix otherwise."""
    path = Path(path)
    suffix, header = path.suffix.lower(), b""
    try:
        if path.is_dir():
            return False
        if path.is_file():
            with path.open("rb") as file:
                header = file.read(formats.HEADER_BYTES)
    except OSError:
        pass  # Reading it will say what is wrong.
    if formats.identify(header):
        return suffix in _MOTION_JPEG
    return bool(_SIGNATURE.match(header)) or suffix in SUFFIXES or suffix in PLAYLIST_SUFFIXES
