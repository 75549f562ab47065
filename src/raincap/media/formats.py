"""The image formats that raincap reads, and how to know them by suffix or by their first bytes."""

import re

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


def identify(header: bytes) -> str | None:
    """Name the format of a file that begins with `header`, if it is one of ours."""
    return next((name for name, start in _SIGNATURES.items() if re.match(start, header, re.DOTALL)), None)
