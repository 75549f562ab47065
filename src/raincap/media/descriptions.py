"""The description and keywords that Immich, digiKam and darktable read from an XMP sidecar.

The sidecar also records what raincap wrote. Only text that still matches that record is ever replaced.
"""

import re
from collections.abc import Sequence

from raincap.media import xmp
from raincap.media.metadata import Metadata

_DESCRIPTION, _EXIF_DESCRIPTION = "dc:description", "tiff:ImageDescription"
_OUR_CAPTION, _OUR_KEYWORDS = "raincap:Caption", "raincap:Keywords"
# Each program reads the first of these that it knows and finds, so each must hold every keyword.
_TREES = {"digiKam:TagsList": "/", "lr:hierarchicalSubject": "|"}  # and what parts a keyword from its parent
_FLAT = "dc:subject"
_FROM_A_CAMERA = re.compile(r"(.* DIGITAL (STILL )?CAMERA|SONY DSC|DCIM[\\/].*|(?i:default)|Exif_JPEG\w*)?")


def is_described(content: bytes) -> bool:
    """By raincap, in an earlier run."""
    return bool(xmp.texts(content, _OUR_CAPTION))


def described(content: bytes, caption: str, keywords: Sequence[str], photo: Metadata) -> bytes:
    """Add to a sidecar. What it holds hides what is in the photo, so a person's words there are carried over."""
    ours = xmp.texts(content, _OUR_CAPTION)
    written = [*xmp.texts(content, _DESCRIPTION), *xmp.texts(content, _EXIF_DESCRIPTION)]
    if all(text in ours for text in written):
        embedded = [*xmp.texts(photo.xmp, _DESCRIPTION), *photo.descriptions]
        theirs = next((text for text in embedded if not _FROM_A_CAMERA.fullmatch(text)), None)
        content = xmp.with_text(content, _DESCRIPTION, theirs or caption)
        if photo.descriptions:  # Immich would show the camera's name instead.
            content = xmp.with_text(content, _EXIF_DESCRIPTION, theirs or caption)
    if all(text in map(xmp.as_alt_text, ours) for text in xmp.texts(content, xmp.ALT_TEXT)):
        replace = all(text in ours for text in xmp.texts(content, xmp.EXTENDED))
        content = xmp.without(content, lambda name: replace and name == xmp.full_name(xmp.EXTENDED))
        content = xmp.with_alt_text(content, caption, overwrite=False)
    return xmp.with_text(_with_keywords(content, keywords, photo), _OUR_CAPTION, caption)


def _with_keywords(content: bytes, keywords: Sequence[str], photo: Metadata) -> bytes:
    ours = xmp.texts(content, _OUR_KEYWORDS)
    if not keywords and not ours:
        return content
    known = _keywords(content) or _keywords(photo.xmp, photo.keywords)
    theirs = [path for path in known if len(path) > 1 or path[0] not in ours]
    taken = {part.casefold() for path in theirs for part in path}
    added = [keyword for keyword in keywords if keyword.casefold() not in taken]
    for name in (_FLAT, *_TREES):
        separator = _TREES.get(name)
        there = xmp.texts(content, name) or [separator.join(path) if separator else path[-1] for path in theirs]
        content = xmp.with_list(content, name, [*(each for each in there if each not in ours), *added])
    return xmp.with_list(content, _OUR_KEYWORDS, added)


def _keywords(content: bytes, more: Sequence[str] = ()) -> list[tuple[str, ...]]:
    """Each keyword once, after its parents."""
    paths = [tuple(text.split(separator)) for name, separator in _TREES.items() for text in xmp.texts(content, name)]
    parts = {part for path in paths for part in path}
    return list(
        dict.fromkeys([*paths, *((text,) for text in (*xmp.texts(content, _FLAT), *more) if text not in parts)])
    )
