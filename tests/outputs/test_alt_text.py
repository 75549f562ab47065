"""Sidecars, imagefolder metadata and the gallery, read back with exiftool, `datasets` and an HTML parser."""

import base64
import io
import json
import random
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from fake_model import listing
from PIL import Image
from writing import ODD, exiftool, needs_exiftool

from raincap.media.descriptions import ALT_TEXT, set_alt_text
from raincap.media.metadata import Metadata
from raincap.media.xmp import Xmp

BLANK = {"text": "Nothing can be made out in this image.", "confidence": 0.0, "blank": True}
CAR = {"name": "car", "score": 0.97, "box": [0.25, 0.5, 0.75, 1.0]}
RDF, IPTC = "http://www.w3.org/1999/02/22-rdf-syntax-ns#", "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/"


def tags(*files):
    found = json.loads(exiftool("-json", "-XMP:all", "-Warning", *files))
    return [{name: value for name, value in each.items() if name != "SourceFile"} for each in found]


def packet(attributes="", body=""):
    return f"""\ufeff<?xpacket begin='\ufeff' id='W5M0MpCehiHzreSzNTczkc9d'?><!-- é </r:RDF> -->
<x:xmpmeta xmlns:x="adobe:ns:meta/"><r:RDF xmlns:r="{RDF}">\r
<r:Description r:about="uuid:1" xmlns:i="{IPTC}" i:Location="a > b&#xA;c" {attributes}>{body}</r:Description>
</r:RDF></x:xmpmeta><?xpacket end='w'?>""".encode()


def canonical(content):
    return ElementTree.canonicalize(content, with_comments=True)


def with_alt_text(content, text):
    set_alt_text(sidecar := Xmp(content), text, Metadata(), overwrite=True)
    return bytes(sidecar)


def alt_texts(content):
    [element] = ElementTree.fromstring(content).iter(f"{{{IPTC}}}AltTextAccessibility")
    return [(*item.attrib.values(), item.text) for item in element.iter(f"{{{RDF}}}li")]


def test_txt_sidecars_keep_what_is_there_unless_asked(run, model):
    photos = {path: path.read_bytes() for path in Path("in").iterdir()}
    Path("in/b.txt").write_text("Mine.")
    model.says = {"a.png": {"text": ODD}}
    status, out, err = run("caption in --format txt-sidecar")
    assert (status, out, model.seen) == (0, f"in/a.png\t{ODD}\nin/c.png\t3 wide\n", ["a.png", "c.png"])
    assert "1 of 3 photos already have a caption" in err
    assert [Path(f"in/{stem}.txt").read_text("utf-8") for stem in "abc"] == [f"{ODD}\n", "Mine.", "3 wide\n"]
    assert (run("caption in --format txt-sidecar")[0], len(model.loads)) == (0, 1)
    assert run("caption in --format txt-sidecar --overwrite")[0] == 0
    assert Path("in/b.txt").read_text() == "2 wide\n"
    assert {path: path.read_bytes() for path in photos} == photos


def test_a_sidecar_with_its_suffix_in_capitals_is_the_sidecar(run):
    Path("in/a.TXT").write_text("Mine.")
    assert "1 of 3 photos already have a caption" in run("caption in --format txt-sidecar")[2]
    assert listing("in") == ["a.TXT", "a.png", "b.png", "b.txt", "c.png", "c.txt"]


def test_namesakes_get_their_own_sidecars_even_in_separate_runs(run):
    Image.new("RGB", (9, 5)).save("in/a.jpg")
    Image.new("RGB", (8, 5)).save("in/a.jpg.png")
    Path("in/b.CR3").write_bytes(b"raw")
    assert "a.jpg.txt" in run("caption in/a.jpg --format txt-sidecar")[2]
    assert run("caption in --format txt-sidecar")[0] == 0
    widths = {path.name: int(path.read_text().split()[0]) for path in Path("in").glob("*.txt")}
    assert widths == {"a.jpg.txt": 9, "a.jpg.png.txt": 8, "a.png.txt": 1, "b.png.txt": 2, "c.txt": 3}


@pytest.mark.parametrize("suffix", ["txt", "xmp"])
def test_a_blank_frame_gets_no_sidecar_and_a_photo_is_never_one(run, model, suffix):
    model.says = {"a.png": BLANK}
    photo = Path("in/b.png").read_bytes()
    Path(f"in/b.{suffix}").write_bytes(photo)
    Path(f"in/c.{suffix}").symlink_to("c.png")
    before = listing("in")
    status, out, err = run(f"caption in/a.png in/b.png in/c.png --format {suffix}-sidecar --overwrite")
    assert (status, out, listing("in"), Path(f"in/b.{suffix}").read_bytes()) == (1, "", before, photo)
    assert all(cause in err for cause in ("a.png: blank frame", "is itself an image", "is a link"))


@needs_exiftool
def test_exiftool_reads_the_alt_text_and_all_that_was_there(run, model):
    long = "A bus stands in the rain. " * 12 + "It is red."
    model.says = {"a.png": {"text": ODD}, "c.png": {"text": long}}
    theirs = ["-Rating=4", "-Subject=rain", "-Subject=bus", "-Description=Mine", "-XMP-iptcCore:Location=Hull"]
    exiftool(*theirs, "in/b.png.xmp")
    [before] = tags("in/b.png.xmp")
    assert run("caption in --format xmp-sidecar")[0] == 0
    assert tags("in/a.xmp", "in/b.png.xmp", "in/c.xmp") == [
        {"AltTextAccessibility": ODD},
        before | {"AltTextAccessibility": "2 wide"},
        {"AltTextAccessibility": long[: 26 * 9 - 1], "ExtDescrAccessibility": long},
    ]

    exiftool("-overwrite_original", "-AltTextAccessibility=Mine", "-AltTextAccessibility-de=Meins", "in/b.png.xmp")
    [before], content = tags("in/b.png.xmp"), Path("in/b.png.xmp").read_bytes()
    assert (run("caption in --format xmp-sidecar")[0], Path("in/b.png.xmp").read_bytes()) == (0, content)
    assert run("caption in --format xmp-sidecar --overwrite")[0] == 0
    assert tags("in/b.png.xmp") == [before | {"AltTextAccessibility": "2 wide"}]
    assert before["AltTextAccessibility-de"] == "Meins"


@pytest.mark.parametrize("seed", range(5))
def test_xmp_gains_any_text_and_loses_nothing(seed):
    first, second = ("".join(random.Random(seed + n).choices("a雨☔<>&\"' ]%\\;", k=30)) for n in (0, 9))
    new = with_alt_text(packet(), first)
    rest = re.sub(rb"<(\w+):AltTextAccessibility.*</\1:AltTextAccessibility>", b"", new)
    assert canonical(rest) == canonical(packet())
    assert alt_texts(new) == [("x-default", first)]
    assert alt_texts(with_alt_text(new, second)) == [("x-default", second)]


def test_a_raw_developer_s_long_mask_is_kept():
    mask = "0a" * 6_000_000
    assert mask.encode() in with_alt_text(packet(f'i:Mask="{mask}"'), "New")


@pytest.mark.parametrize(
    ("old", "captioned"),
    [
        (b"", False),
        (f'<r:RDF xmlns:r="{RDF}"/>'.encode(), False),
        (packet(body="<i:AltTextAccessibility/>"), False),
        (packet(body="<i:AltTextAccessibility><r:Alt/></i:AltTextAccessibility>"), False),
        (packet(body="<i:AltTextAccessibility>Old</i:AltTextAccessibility >"), True),
        (packet(attributes="i:AltTextAccessibility='Old'"), True),
        (
            packet(
                body='<i:AltTextAccessibility><r:Alt><r:li xml:lang="x-default">Old</r:li>'
                '<r:li xml:lang="en-GB">Old</r:li></r:Alt></i:AltTextAccessibility>'
            ),
            True,
        ),
    ],
)
def test_each_spelling_of_xmp_ends_with_one_alt_text(old, captioned):
    new = with_alt_text(old, "New")
    assert (bool(Xmp(old).texts(ALT_TEXT)), alt_texts(new), b"Old" in new) == (captioned, [("x-default", "New")], False)
    assert (b"a &gt; b&#10;c" in new) == (b"Location" in old)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (packet()[:-60], "not well-formed"),
        (b"<notes/>", "not XMP"),
        pytest.param(packet(body="<a>" * 3000 + "</a>" * 3000), "Excessive depth", id="deep"),
        (b'<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "DOCTYPE"),
        (b'<!DOCTYPE a [<!ENTITY b SYSTEM "in/a.png">]><a>&b;</a>', "DOCTYPE"),
    ],
)
def test_a_sidecar_that_cannot_be_edited_costs_only_itself(run, content, cause):
    Path("in/b.xmp").write_bytes(content)
    status, out, err = run("caption in --format xmp-sidecar --overwrite")
    assert (status, len(out.splitlines()), Path("in/b.xmp").read_bytes()) == (1, 2, content)
    assert cause in err


def test_an_imagefolder_has_the_facts_and_they_are_read_back_as_labels(run, model):
    from raincap.datasets.captions import read_captions
    from raincap.datasets.labels import read_labels

    facts = {"scene": "A bus.", "weather": "rain", "tags": {"rain": 0.9}}
    model.says = dict.fromkeys(["a.png", "b.png", "c.png"], facts)
    assert run("caption in --format imagefolder")[0] == 0
    items = read_captions(Path("in"))
    assert [{name: item.extra[name] for name in facts} for item in items] == [facts] * 3
    assert {(labels.scene, labels.weather) for labels in read_labels(items)} == {(("A bus.",), "rain")}


def test_hugging_face_datasets_opens_the_folder(run, model, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    model.says = {"b.png": BLANK, "c.png": {"objects": [CAR], "guess": "A horse."}}
    Path("in/empty.png").write_bytes(b"")
    Image.new("RGB", (7, 5)).save("in/a.jpg")
    assert run("caption in --format imagefolder")[0] == 1
    assert run("caption in --format imagefolder")[0] == 2
    Path("in/雨 day").mkdir()
    Image.new("RGB", (4, 5)).save("in/雨 day/a.png")
    assert (run("caption in --format imagefolder --resume")[0], model.seen) == (1, ["empty.png", "a.png"])
    rows = datasets.load_dataset("imagefolder", data_dir="in", cache_dir="cache", split="train")
    assert [(row["image"].width, row["text"]) for row in rows] == [(n, f"{n} wide") for n in (7, 1, 3, 4)]
    assert [(json.loads(row["objects"]), row["guess"]) for row in rows][1:3] == [([], ""), ([CAR], "A horse.")]


def test_the_gallery_holds_its_images_and_text_stays_text(run, model):
    exif = Image.Exif()
    exif[0x0112] = 6  # on its side
    Image.new("RGB", (1024, 600)).save("in/d<i>&'.jpg", exif=exif)
    Path("in/e<u>.png").write_bytes(b"")
    model.says = {"a.png": {"text": ODD}, "b.png": BLANK, "c.png": {"confidence": 0.05}}
    assert run("caption in --output page.html")[0] == 1

    elements, words, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: elements.append((tag, dict(attributes)))
    parser.handle_data = words.append
    parser.feed(Path("page.html").read_text("utf-8"))
    assert not {"script", "b", "i", "u", "link", "a"} & {tag for tag, _ in elements}
    images = [attributes for tag, attributes in elements if tag == "img"]
    assert [image["alt"] for image in images] == [ODD, BLANK["text"], "Uncertain: 3 wide", "600 wide"]
    thumbnail = Image.open(io.BytesIO(base64.b64decode(images[3]["src"].removeprefix("data:image/jpeg;base64,"))))
    assert (thumbnail.size, dict(thumbnail.getexif())) == ((300, 512), {})
    for text in (ODD, "in/d<i>&'.jpg", "in/e<u>.png: the file is empty", "Blank frame", "Low confidence"):
        assert text in "".join(words)


def test_the_gallery_shows_the_question_and_draws_the_boxes(run, model):
    Image.new("RGB", (60, 100)).save("d.png")
    model.says = {"d.png": {"text": "Yes.", "objects": [CAR], "guess": "A <horse>.", "visibility": None}}
    assert run("caption d.png --output page.html --prompt Is<b>it?")[0] == 0
    page = Path("page.html").read_text("utf-8")
    assert 'alt="Is&lt;b&gt;it? Yes."' in page
    assert "<strong>Is&lt;b&gt;it?</strong>" in page
    assert "may be wrong</summary>A &lt;horse&gt;." in page
    drawing = ElementTree.fromstring(re.search("<svg.*</svg>", page)[0])
    assert [float(side) for side in drawing.get("viewBox").split()] == [0, 0, 180, 300]
    assert [float(drawing[0].get(name)) for name in ("x", "y", "width", "height")] == [45, 150, 90, 150]
