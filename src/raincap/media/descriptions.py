"""The alt text, description and keywords in an XMP sidecar, as Immich, digiKam and darktable read them.

What a sidecar holds hides what is in the photo, so a person's words there are carried over.
With a description, the sidecar also records what raincap wrote. Only text that still matches that record is replaced.
"""

import re
import textwrap
from collections.abc import Sequence

from raincap.media.metadata import Metadata
from raincap.media.xmp import Xmp, as_xml_text

ALT_TEXT, OUR_CAPTION = "Iptc4xmpCore:AltTextAccessibility", "raincap:Caption"

_EXTENDED, _OUR_KEYWORDS = "Iptc4xmpCore:ExtDescrAccessibility", "raincap:Keywords"
_LONGEST_ALT_TEXT = 250  # characters, by the IPTC standard
_DESCRIPTION, _EXIF_DESCRIPTION = "dc:description", "tiff:ImageDescription"
# Each program reads the first of these that it knows and finds, so each must hold every keyword.
_TREES = {"digiKam:TagsList": "/", "lr:hierarchicalSubject": "|"}  # and what parts a keyword from its parent
_FLAT = "dc:subject"
_FROM_A_CAMERA = re.compile(r"(.* DIGITAL (STILL )?CAMERA|SONY DSC|DCIM[\\/].*|(?i:default)|Exif_JPEG\w*)?")


def set_alt_text(sidecar: Xmp, text: str, photo: Metadata, *, overwrite: bool) -> None:
    """A longer text than IPTC allows is cut, and stored whole as the extended description."""
    if overwrite or not sidecar.texts(_EXTENDED):
        if photo.xmp.texts(_EXTENDED):
            sidecar.adopt(photo.xmp, _EXTENDED)
        elif len(text) > _LONGEST_ALT_TEXT and not photo.xmp.texts(ALT_TEXT):
            sidecar.set_text(_EXTENDED, text)
    if photo.xmp.texts(ALT_TEXT):
        sidecar.adopt(photo.xmp, ALT_TEXT)
    else:
        sidecar.set_text(ALT_TEXT, _shortened(text))


def describe(sidecar: Xmp, caption: str, keywords: Sequence[str], photo: Metadata) -> None:
    ours = sidecar.texts(OUR_CAPTION)
    if not _by_a_person([text for text in _descriptions(sidecar) if text not in ours]):
        theirs = _by_a_person([*_descriptions(photo.xmp), *photo.descriptions])
        if theirs in photo.xmp.texts(_DESCRIPTION):
            sidecar.adopt(photo.xmp, _DESCRIPTION)
        else:
            sidecar.set_text(_DESCRIPTION, theirs or caption)
        if photo.descriptions or sidecar.texts(_EXIF_DESCRIPTION):  # Immich would show the camera's name instead.
            sidecar.set_text(_EXIF_DESCRIPTION, theirs or caption)
    if all(text in map(_shortened, ours) for text in sidecar.texts(ALT_TEXT)):
        if all(text in ours for text in sidecar.texts(_EXTENDED)):
            sidecar.remove(_EXTENDED)
        set_alt_text(sidecar, caption, photo, overwrite=False)
    _set_keywords(sidecar, keywords, photo)
    sidecar.set_text(OUR_CAPTION, caption)


def _descriptions(xmp: Xmp) -> list[str]:
    return [*xmp.texts(_DESCRIPTION), *xmp.texts(_EXIF_DESCRIPTION)]


def _by_a_person(texts: Sequence[str]) -> str | None:
    return next((text for text in texts if not _FROM_A_CAMERA.fullmatch(text)), None)


def _shortened(text: str) -> str:
    text = as_xml_text(text)
    if len(text) <= _LONGEST_ALT_TEXT:
        return text
    sentences = re.match(r".*[.!?](?= )", text[: _LONGEST_ALT_TEXT + 1])
    return sentences[0] if sentences else textwrap.wrap(text, _LONGEST_ALT_TEXT - 1)[0] + "…"


def _set_keywords(sidecar: Xmp, keywords: Sequence[str], photo: Metadata) -> None:
    ours = sidecar.texts(_OUR_KEYWORDS)
    if not keywords and not ours:
        return
    known = _keywords(sidecar) or _keywords(photo.xmp, photo.keywords)
    theirs = [path for path in known if len(path) > 1 or path[0] not in ours]
    taken = {part.casefold() for path in theirs for part in path}
    added = [keyword for keyword in keywords if keyword.casefold() not in taken]
    for name in (_FLAT, *_TREES):
        separator = _TREES.get(name)
        there = sidecar.texts(name) or [separator.join(path) if separator else path[-1] for path in theirs]
        sidecar.set_list(name, [*(each for each in there if each not in ours), *added])
    sidecar.set_list(_OUR_KEYWORDS, added)


def _keywords(xmp: Xmp, more: Sequence[str] = ()) -> list[tuple[str, ...]]:
    """Each keyword once, after its parents."""
    paths = [tuple(text.split(separator)) for name, separator in _TREES.items() for text in xmp.texts(name)]
    parts = {part for path in paths for part in path}
    return list(dict.fromkeys([*paths, *((text,) for text in (*xmp.texts(_FLAT), *more) if text not in parts)]))
