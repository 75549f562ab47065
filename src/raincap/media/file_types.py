"""The formats of photos and video that raincap reads, and how to know them by suffix or by their first bytes."""

import os
import re
from contextlib import suppress
from pathlib import Path

# Pillow reads many more, some by running other programs (EPS runs Ghostscript). JPEG covers MPO.
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")

SUFFIXES_OF = {  # The first is the usual one.
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "TIFF": (".tif", ".tiff"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "AVIF": (".avif",),
    "HEIC": (".heic", ".heif", ".hif"),
    "PPM": (".ppm", ".pnm"),
}
# These are read too, but promise what a single colour picture is not.
SUFFIXES = frozenset({".mpo", ".apng", ".pgm", ".pbm"}.union(*SUFFIXES_OF.values()))

# Most camera raw files begin like a TIFF, but Pillow finds at most a thumbnail in them.
RAW_SUFFIXES = frozenset(
    {".3fr", ".ari", ".arq", ".arw", ".bay", ".cap", ".cr2", ".cr3", ".crw", ".cs1", ".dcr", ".dcs", ".dng", ".drf"}
    | {".eip", ".erf", ".fff", ".gpr", ".iiq", ".k25", ".kc2", ".kdc", ".mdc", ".mef", ".mos", ".mrw", ".nef", ".nrw"}
    | {".orf", ".ori", ".pef", ".ptx", ".pxn", ".qtk", ".raf", ".raw", ".rdc", ".rw2", ".rwl", ".rwz", ".sr2", ".srf"}
    | {".srw", ".sti", ".x3f"}
)

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".3g2", ".lrv", ".mkv", ".webm", ".avi", ".flv", ".wmv", ".asf", ".ogv"}
    | {".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".mxf", ".dav", ".y4m"}
    | {".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"}
    | {".qt", ".f4v", ".insv", ".360", ".mod", ".tod", ".dv", ".m2t", ".m2v", ".m1v", ".mpv", ".mpe", ".wtv"}
    | {".avc", ".h263", ".h266", ".vvc", ".av1", ".obu", ".ivf", ".nut", ".ifv", ".mxg", ".sdr2", ".rm", ".rmvb"}
)
# They count as videos, so that the reader can say why it refuses them.
PLAYLIST_SUFFIXES = frozenset({".m3u", ".m3u8", ".ffconcat", ".mpd", ".sdp"})

HEADER_BYTES = 64

# Strict enough that text which begins "BM" or "P1" is not taken for an image.
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\x00\x00\x00",
    "GIF": rb"GIF8[79]a",
    "AVIF": rb"....ftyp(avi[fs]|m[is]f1(....){1,6}avi[fs])",
    "HEIC": rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)",
    "PPM": rb"P[1-6]\r?\n#|P[1-6]\s+\d+\s+\d+\s",
}
_VIDEO_SIGNATURE = re.compile(
    rb"....ftyp(iso|mp4|avc1|qt  |M4V|3g|XAVC|MSNV)|\x1aE\xdf\xa3|RIFF....AVI |FLV\x01|0&\xb2\x75\x8e\x66\xcf\x11"
    rb"|\0\0\x01\xba|DHAV|DAHUA|IMKH|HXV[ST]",  # MPEG-PS, and what recorders write
    re.DOTALL,
)
_MOTION_JPEG = (".mjpeg", ".mjpg", ".mxg")  # These begin exactly as a photo does.


def identify(header: bytes) -> str | None:
    """Name the format of a file that begins with `header`, if it is one of our photo formats."""
    return next((name for name, start in _SIGNATURES.items() if re.match(start, header, re.DOTALL)), None)


def read_header(path: Path) -> bytes:
    """Empty for what is not a readable file. Whatever reads it later will say what is wrong."""
    with suppress(OSError):
        if path.is_file():  # Opening a pipe would wait for a writer.
            with path.open("rb") as file:
                return file.read(HEADER_BYTES)
    return b""


def is_photo(path: Path) -> bool:
    """By its suffix or its first bytes, whether or not it can be read."""
    return path.suffix.lower() in SUFFIXES | RAW_SUFFIXES or identify(read_header(path)) is not None


def is_video(path: str | os.PathLike[str]) -> bool:
    """Whether to read `path` as a video. Its first bytes decide where they can, and its suffix otherwise."""
    if os.path.isdir(path):  # noqa: PTH112  Unlike Path.is_dir, this never raises.
        return False
    suffix, header = Path(path).suffix.lower(), read_header(Path(path))
    if identify(header):
        return suffix in _MOTION_JPEG
    return bool(_VIDEO_SIGNATURE.match(header)) or suffix in VIDEO_SUFFIXES | PLAYLIST_SUFFIXES
