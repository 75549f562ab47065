"""The metadata that may stay in a copy that must not tell where it was taken.

Makers keep inventing fields for positions, so this lists what is known to be safe.
"""

import re

from PIL.ExifTags import TAGS

# EXIF's tags, and the XMP properties of the same names.
_SAFE_TAGS = (
    r"Make|Model|Software|Artist|Copyright|ImageDescription|Rating(Percent)?|XP(Title|Author|Keywords|Subject)"
    r"|(Date|Offset|Subsec)Time(Original|Digitized)?|[XY]Resolution|ResolutionUnit|Orientation|YCbCrPositioning"
    r"|Exif(Offset|Version|ImageWidth|ImageHeight)|FlashPixVersion|ComponentsConfiguration|ColorSpace|Gamma"
    r"|Exposure(Time|Program|Mode|BiasValue)|FNumber|ISOSpeed(Ratings)?|SensitivityType|RecommendedExposureIndex"
    r"|(ShutterSpeed|Aperture|MaxAperture|Brightness)Value|MeteringMode|LightSource|Flash|WhiteBalance"
    r"|FocalLength(In35mmFilm)?|FocalPlane([XY]Resolution|ResolutionUnit)|Lens(Make|Model|Specification)?"
    r"|DigitalZoomRatio|SceneCaptureType|Contrast|Saturation|Sharpness"
)
_SAFE_PROPERTIES = re.compile(
    rf"(tiff|exif|aux):({_SAFE_TAGS})|dc:(title|description|subject|creator|contributor|publisher|rights|date)"
    r"|xmp:(Rating|Label|CreatorTool|(Create|Modify|Metadata)Date)|xmpRights:(Marked|Owner|UsageTerms|WebStatement)"
    r"|photoshop:(Headline|Credit|Source|DateCreated|AuthorsPosition|CaptionWriter)|raincap:(Caption|Keywords)"
    r"|Iptc4xmpCore:(AltText|ExtDescr)Accessibility|Iptc4xmpExt:DigitalSourceType"
    r"|lr:hierarchicalSubject|digiKam:TagsList|GPano:(ProjectionType|UsePanoramaViewer|\w+Pixels)"
)
# Dash cameras and Mapillary put them in the description, and Flickr in keywords such as geo:lat=53.75.
_COORDINATES = re.compile(
    r"\bgeo:|(lat(itude)?|lon(g|gitude)?|lng|gps)\W{1,4}[NSEW]?\s?\d"
    r"|(?<![\d:.])\d{1,5}[.,]\d{4}|\d\.\d{2,3}[,;\s/+-]{1,3}\d{1,3}\.\d\d"  # 53.7512, or 53.75, -0.33
    r"|\d\s?(°|º|deg)\s?\d|(?-i:\d\.\d{1,3}\W{0,3}[NSEW]\b|\b[NSEW]\W?\d{1,3}\.\d)",  # 53° 45', 53.75 N or N53.75
    re.IGNORECASE,
)


def is_safe_tag(tag: int, value: object) -> bool:
    if isinstance(value, str):
        value = value.encode("latin-1")  # As it was stored.
    # Windows' tags are in UTF-16, where a degree sign is a byte that UTF-8 does not allow.
    text = value.replace(b"\0", b"").decode(errors="replace").replace("\ufffd", "°") if isinstance(value, bytes) else ""
    return bool(re.fullmatch(_SAFE_TAGS, TAGS.get(tag, ""))) and not _COORDINATES.search(text)


def is_safe_property(name: str, text: str) -> bool:
    return bool(_SAFE_PROPERTIES.fullmatch(name)) and not _COORDINATES.search(text)
