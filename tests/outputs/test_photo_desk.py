"""Sidecars for photo managers, and the metadata of restored photos. exiftool is the independent truth."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from fake_model import listing
from media.test_images import PHOTO, STORED, encode
from PIL import Image, ImageCms
from test_alt_text import ODD, exiftool, needs_exiftool

from raincap.media.images import load_image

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
