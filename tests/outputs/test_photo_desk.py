"""Sidecars for photo managers, and the metadata of restored photos. exiftool is the independent truth."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from fake_model import listing
from media.test_images import PHOTO, STORED, encode
from PIL import Image, ImageCms
from writing import ODD, exiftool, needs_exiftool

from raincap.media.images import load_image
from raincap.media.location import is_safe_property, is_safe_tag

pytestmark = needs_exiftool

DESCRIBE = "caption in --format xmp-description"
TAGS = {"rain": 0.9, "snow": 0.1, "flood": 0.5, "vehicle": 0.49}
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
BGR = SRGB.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")  # Stores blue first.
SUFFIXES = {"JPEG": "JPG", "PNG": "png", "TIFF": "tiff", "WEBP": "webp", "AVIF": "avif", "HEIC": "heic"}


def read(*arguments):
    return json.loads(exiftool("-json", "-n", *map(str, arguments)))


def write(*arguments):
    exiftool("-overwrite_original", *map(str, arguments))


def words(*files):
    """The description, and the three lists of keywords."""
    fields = ("Description", "Subject", "TagsList", "HierarchicalSubject")
    found = read("-sep", ";", *files)
    assert not any("Warning" in each for each in found)
    return [tuple(each.get(field) for field in fields) for each in found]


def test_a_new_sidecar_has_the_name_and_fields_that_photo_managers_read(run, model):
    model.says = {"a.png": {"text": ODD, "tags": TAGS}}
    assert run(DESCRIBE)[::2] == (0, "")
    assert words("in/a.png.xmp", "in/b.png.xmp") == [(ODD, *["rain;flood"] * 3), ("2 wide", None, None, None)]
    assert (run(DESCRIBE)[0], len(model.loads)) == (0, 1)
    for option, name in [
        ("xmp-sidecar --sidecar-name full", "d.png.xmp"),
        ("xmp-description --sidecar-name stem", "e.xmp"),
    ]:
        Image.new("RGB", (4, 4)).save(f"in/{name[0]}.png")
        assert (run(f"caption in/{name[0]}.png --format {option}")[0], name in listing("in")) == (0, True)


def test_overwrite_replaces_only_what_raincap_wrote(run, model):
    write("-Description=Mine", "-Rating=4", "-HierarchicalSubject=Places|Hull", "-Subject=Rain", "in/a.xmp")
    theirs = Path("in/a.xmp").read_bytes()
    model.says = {name: {"tags": TAGS} for name in listing("in")}
    assert run(DESCRIBE)[0] == 0
    write("-Description=Edited", "-AltTextAccessibility=Edited", "-Subject+=bus", "in/b.png.xmp")
    model.says = {name: {"text": "New.", "tags": {"night": 1}} for name in listing("in")}
    assert run(f"{DESCRIBE} --overwrite")[0] == 0
    files = [f"in/{stem}.png.xmp" for stem in "abc"]
    assert words(*files) == [
        ("Mine", "Rain;night", "Places/Hull;Rain;night", "Places|Hull;night"),
        ("Edited", "bus;night", "night", "night"),
        ("New.", "night", "night", "night"),
    ]
    others = [(each.get("Rating"), each["AltTextAccessibility"]) for each in read(*files)]
    assert (others, Path("in/a.xmp").read_bytes()) == ([(4, "New."), (None, "Edited"), (None, "New.")], theirs)


def test_a_sidecar_does_not_hide_what_a_person_wrote_into_the_photo(run, model):
    fields = [
        ["-XMP:Description=Mine", "-XMP:Subject=bus"],
        ["-EXIF:ImageDescription=Café", "-IPTC:Keywords=bus"],
        ["-IPTC:Caption-Abstract=Café"],
        ["-EXIF:ImageDescription=OLYMPUS DIGITAL CAMERA   "],
        ["-IPTC:CodedCharacterSet=UTF8", "-IPTC:Caption-Abstract=雨"],
    ]
    for number, each in enumerate(fields):
        Image.new("RGB", (4, 4)).save(f"in/{number}.jpg")
        write(*each, f"in/{number}.jpg")
        model.says[f"{number}.jpg"] = {"tags": {"fog": 1}}
    assert run(DESCRIBE)[0] == 0
    expected = [("Mine", "bus;fog"), ("Café", "bus;fog"), ("Café", "fog"), ("4 wide", "fog"), ("雨", "fog")]
    assert words(*(f"in/{n}.jpg.xmp" for n in range(5))) == [(text, *[keywords] * 3) for text, keywords in expected]


@pytest.mark.parametrize("options", ["xmp-sidecar", "xmp-sidecar --overwrite", "xmp-description --overwrite"])
@pytest.mark.parametrize("rated", [False, True], ids=["new", "merged"])
def test_alt_text_inside_the_photo_is_not_hidden(run, options, rated):
    theirs = {"AltTextAccessibility": "Mine", "AltTextAccessibility-de": "Meins", "ExtDescrAccessibility": "More"}
    write(*(f"-{name}={text}" for name, text in theirs.items()), "in/a.png")
    write("-XMP:Description=Mine", "-XMP:Description-de=Meins", "in/b.png")
    if rated:
        write("-Rating=4", "in/a.png.xmp")
    assert run(f"caption in --sidecar-name full --format {options}")[0] == 0
    if options == "xmp-sidecar":
        assert not Path("in/a.png.xmp").exists() or b"Accessibility" not in Path("in/a.png.xmp").read_bytes()
    else:
        assert theirs.items() < read("in/a.png.xmp")[0].items()
    expected = {"Description": "Mine", "Description-de": "Meins", "AltTextAccessibility": "2 wide"}
    assert expected.items() < read("in/b.png.xmp")[0].items()


def test_objects_are_keywords_and_a_guess_is_written_nowhere(run, model):
    objects = [{"name": name, "score": 0.9, "box": [0, 0, 1, 1]} for name in ("car", "animal", "car")]
    model.says = {"a.png": {"tags": {"animal": 0.9}, "objects": objects, "guess": "A horse.", "confidence": 0.1}}
    assert run(DESCRIBE)[::2] == (0, "")
    assert words("in/a.png.xmp") == [("1 wide", *["animal;car"] * 3)]
    assert b"horse" not in Path("in/a.png.xmp").read_bytes()


def test_a_read_only_folder_costs_only_its_photos_and_no_model(run, model, monkeypatch):
    access = os.access  # Permissions do not bind root, who may be running this.
    monkeypatch.setattr(os, "access", lambda path, mode: (path, mode) != (Path("in"), os.W_OK) and access(path, mode))
    status, _, err = run("caption in --format txt-sidecar")
    assert (status, model.loads, "into in: it is read-only" in err) == (1, [], True)
    Image.new("RGB", (4, 4)).save("d.png")
    assert (run("caption . --format txt-sidecar")[0], model.seen) == (1, ["d.png"])


@pytest.fixture(scope="module")
def shot(tmp_path_factory):
    """One photo in each format: on its side, in other colours than sRGB, signed and located."""
    folder = tmp_path_factory.mktemp("shot")
    exif = Image.Exif()
    exif[0x0112] = 6
    image = Image.fromarray(STORED[6][..., ::-1])
    image.info["icc_profile"] = BGR
    for format, suffix in SUFFIXES.items():
        (folder / f"{format}.{suffix}").write_bytes(encode(image, format, exif=exif.tobytes(), icc_profile=BGR))
    tags = [
        "-EXIF:Artist=Zoë",
        "-EXIF:DateTimeOriginal=2024:05:06 07:08:09",
        "-EXIF:GPSLatitude=53.75",
        "-XMP:Title=雨",
    ]
    tags += ["-XMP-tiff:Orientation#=6", "-ExifImageWidth=48", "-XMP:GPSLongitude=1.5", "-XMP:City=Hull"]
    write(*tags, "-LocationShownCity=Hull", folder)
    write("-EXIF:Artist=Zoe", folder / "AVIF.avif")  # Pillow reads only ASCII from the EXIF of a turned AVIF.
    return folder


@pytest.mark.parametrize(
    "options", ["", "--format jpeg", "--format same", "--no-location", "--format same --no-location"]
)
def test_derain_keeps_the_metadata_and_the_colours(run, shot, options):
    assert run(f"derain {shot} --output out --strength 0 {options}") == (0, "", "")
    found = read("-a", "-G0", "out")
    assert len(found) == len(SUFFIXES)
    for tags in found:
        file = Path(tags["SourceFile"])
        usual = (
            (file.stem, SUFFIXES[file.stem])
            if "same" in options
            else ("JPEG", "jpg")
            if "jpeg" in options
            else ("PNG", "png")
        )
        assert (tags["File:FileType"].split()[-1], file.suffix[1:]) == usual
        kept = [tags[name] for name in ("EXIF:Artist", "EXIF:DateTimeOriginal", "XMP:Title", "EXIF:ExifImageWidth")]
        assert kept == ["Zoe" if file.stem == "AVIF" else "Zoë", "2024:05:06 07:08:09", "雨", 64]
        assert (tags.get("EXIF:Orientation", 1), tags.get("XMP:Orientation", 1)) == (1, 1)
        assert "ICC_Profile:ProfileDescription" in tags
        assert np.abs(np.asarray(load_image(file), int) - PHOTO).mean() < 3
        if "--no-location" in options:
            assert not [name for name in tags if "GPS" in name] and b"Hull" not in file.read_bytes()
        else:
            assert (tags["EXIF:GPSLatitude"], tags["XMP:GPSLongitude"], tags["XMP:City"]) == (53.75, 1.5, "Hull")


DRONE = b"""<x:xmpmeta xmlns:x="adobe:ns:meta/"><!-- 53.7512 -->
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description rdf:about="geo:53.7512,1"
 xmlns:drone-dji="http://www.dji.com/drone-dji/1.0/" xmlns:geo="http://www.w3.org/2003/01/geo/wgs84_pos#"
 xmlns:new="urn:new" xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:xmp="http://ns.adobe.com/xap/1.0/"
 drone-dji:LRFTargetLat="53.7512" xmp:Rating="4"><geo:lat>53.7512</geo:lat><new:Spot>gcxb</new:Spot>
<dc:coverage>gcxb</dc:coverage><dc:title><rdf:Alt><rdf:li xml:lang="x-default" new:at="gcxb">Pier</rdf:li></rdf:Alt>
</dc:title><dc:subject><rdf:Bag><rdf:li>bus</rdf:li><rdf:li>geo:lat=53.7512</rdf:li><rdf:li>sea</rdf:li></rdf:Bag>
</dc:subject></rdf:Description></rdf:RDF></x:xmpmeta>"""


@pytest.mark.parametrize("format", SUFFIXES)
def test_no_location_leaves_only_what_is_known_to_be_safe(run, format):
    photo = Path(f"d.{SUFFIXES[format]}")
    photo.write_bytes(encode(PHOTO, format))
    Path("drone.xmp").write_bytes(DRONE)
    Path("small.jpg").write_bytes(encode(PHOTO, "JPEG", comment="gcxb"))
    places = ["-EXIF:UserComment=gcxb", '-EXIF:ImageDescription={"MAPLatitude": 53.7512}', "-EXIF:GPSLatitude=53.7512"]
    places += ["-XPComment=gcxb", "-XPSubject=53° 45' N", "-Comment=gcxb", "-IPTC:City=gcxb", "-xmp<=drone.xmp"]
    places += ["-ThumbnailImage<=small.jpg"] * (format == "JPEG")
    write(*places, "-EXIF:Model=M30T", "-EXIF:FNumber=2.8", photo)
    assert b"LRFTargetLat" in photo.read_bytes()
    assert run(f"derain {photo} --output out --format same --no-location") == (0, "", "")
    [tags], content = read("-a", "-u", "out"), Path("out", photo).read_bytes()
    assert not re.search(r"53\.75|53°|gcxb|GPS", f"{tags} {content}")
    assert [tags[name] for name in ("Model", "FNumber", "Rating", "Title", "Subject")] == [
        "M30T",
        2.8,
        4,
        "Pier",
        ["bus", "sea"],
    ]


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        *((text, False) for text in ("53.75, -0.33", "N53.75 W0.33", "53 deg 45'", "5345.072,N", "Lat: 53", "53,7512")),
        *(
            (text, True)
            for text in ("Hull in 2024", "2024-05-06T07:08:09.1234", "24.0-70.0 mm f/2.8", "Plate 5", "© Zoë")
        ),
    ],
)
def test_a_caption_stays_unless_it_holds_coordinates(text, safe):
    assert is_safe_property("dc:description", text) == is_safe_tag(0x010E, text.encode()) == safe


def test_the_change_is_made_in_the_photos_own_colours(run, shot):
    assert run(f"derain {shot}/PNG.png --output out --strength 0.25")[0] == 0
    with Image.open("out/PNG.png") as copy:
        assert copy.info["icc_profile"] == BGR
        assert np.abs(np.asarray(copy)[..., ::-1] - (0.75 * PHOTO + 0.25 * (255 - PHOTO))).max() <= 2
    assert [run(f"derain in --output new --strength {value}")[0] for value in ("1.1", "-1", "nan")] == [2, 2, 2]


def test_metadata_that_cannot_be_kept_costs_a_warning(run):
    Path("in/d.jpg").write_bytes(encode(PHOTO, "JPEG", exif=b"Exif\0\0rubbish", xmp=b"<GPS"))
    write(f"-XMP:Description={'long ' * 14_000}", "in/a.png")
    status, _, err = run("derain in --output out --format jpeg")
    assert (status, listing("out")) == (0, ["a.jpg", "b.jpg", "c.jpg", "d.jpg"])
    assert all(cause in err for cause in ("a.png: its XMP is over JPEG's limit", "EXIF is damaged", "XMP is damaged"))


def test_damaged_pixels_do_not_pass_for_damaged_metadata(run):
    data = encode(PHOTO, "PNG")
    at = data.index(b"IDAT") + 6
    Path("in/b.png").write_bytes(data[:at] + b"\xff" * 8 + data[at + 8 :])
    status, _, err = run("derain in --output out")
    assert (status, listing("out"), "b.png: damaged or cut off" in err) == (1, ["a.png", "c.png"], True)
