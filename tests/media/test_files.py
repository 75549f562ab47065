"""Finding photos, and naming their outputs."""

import os
import random
import sys
import unicodedata
from pathlib import Path

import pytest
from PIL import Image

from raincap.errors import UsageError
from raincap.media.paths import find_images, output_names


def photo(path, format="PNG"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (4, 4)).save(path, format)
    return path


def test_a_folder_gives_its_images_sorted_and_nothing_else(tmp_path):
    expected = [photo(tmp_path / name) for name in ["A.JPG", "b c.Png", "sub/deep/雨.webp", "z.jpg/in.gif"]]
    for name in [".hidden.jpg", "._A.JPG", ".cache/x.jpg"]:
        photo(tmp_path / name)
    photo(tmp_path / "A.NEF", "TIFF")
    (tmp_path / "cars.txt").write_text("BMW and other cars, parked in the rain")
    (tmp_path / "notes").write_text("P1 is the first photo")
    (tmp_path / "clip.mp4").write_bytes(b"\0\0\0\x18ftypisom\0\0\0\0isommp41")
    (tmp_path / "empty").touch()
    assert find_images([tmp_path]) == expected


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM"])
def test_an_image_is_found_by_its_first_bytes(tmp_path, format):
    expected = [photo(tmp_path / name, format) for name in ["bare", "wrong.txt"]]
    assert find_images([tmp_path]) == expected


def test_what_deserves_an_error_row_is_kept(tmp_path):
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "lost.png").symlink_to("nowhere")
    (tmp_path / "notes.txt").write_text("rain")
    found = find_images([tmp_path / "typo.jpg", tmp_path, tmp_path / "notes.txt"])
    assert [path.name for path in found] == ["typo.jpg", "empty.jpg", "lost.png", "notes.txt"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs pipes and names that are not UTF-8")
def test_loops_pipes_and_undecodable_names(tmp_path):
    odd = photo(tmp_path / "photos" / "real" / os.fsdecode(b"caf\xe9.jpg"))
    photo(tmp_path / "elsewhere" / "x.jpg")
    top = tmp_path / "photos"
    (top / "real" / "loop").symlink_to(top)
    (top / "alias").symlink_to(top / "real")
    (top / "linked").symlink_to(tmp_path / "elsewhere")
    (top / "self").symlink_to(top / "self")
    os.mkfifo(top / "pipe.jpg")
    os.mkfifo(top / "pipe")
    assert find_images([top]) == [top / "linked" / "x.jpg", odd]


def test_a_file_named_twice_is_listed_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = photo(Path("sub/a.jpg"))
    assert find_images([path, tmp_path, tmp_path / path, Path("sub/../sub/a.jpg")]) == [path]


def test_the_output_folder_is_skipped_unless_it_is_named(tmp_path):
    first, second = photo(tmp_path / "a.jpg"), photo(tmp_path / "out" / "a.png")
    assert find_images([tmp_path], skip=tmp_path / "out") == [first]
    assert find_images([tmp_path], skip=tmp_path) == [first, second]


def test_finding_nothing_is_an_error(tmp_path):
    with pytest.raises(UsageError, match="no images found in"):
        find_images([tmp_path])


@pytest.mark.parametrize(
    "expected",
    [
        {"x/a.jpg": "a", "y/b.c.png": "b.c", "bare": "bare"},
        {"a.jpg": "a_jpg", "a.png": "a_png", "b.png": "b"},
        {"in/mon/a.jpg": "mon_a", "in/tue/a.jpg": "tue_a", "in/a.jpg": "a"},
        {"A.jpg": "A_jpg", "a.jpg": "a_jpg-2"},
        {"a.jpg": "a", "a.T.png": "a.T-2"},
        {"a.jpg": "a_jpg-2", "a.png": "a_png", "a_jpg.png": "a_jpg"},
    ],
)
def test_output_names(expected):
    assert output_names(map(Path, expected)) == {Path(path): stem for path, stem in expected.items()}


@pytest.mark.parametrize("seed", range(30))
def test_outputs_never_collide_whatever_the_order(seed):
    rng = random.Random(seed)
    stems = ["a", "A", "a.T", "a.t", "a-2", "a_jpg", "x_a", "\u00e9", "e\u0301", "雨" * 83, "雨" * 82 + "a"]
    paths = [
        Path(rng.choice([".", "x", "X", "x/y", "x_y"]), rng.choice(stems) + rng.choice([".jpg", ".JPG", ""]))
        for _ in range(rng.randint(2, 40))
    ]
    names = output_names(paths)
    files = [f"{stem}{tag}.png" for stem in names.values() for tag in ("", ".A", ".T", ".S")]
    assert len({unicodedata.normalize("NFD", file).lower() for file in files}) == 4 * len(set(paths))
    assert all(len(file.encode()) <= 255 and "/" not in file for file in files)
    assert output_names(rng.sample(paths, len(paths))) == names


def test_a_share_gives_no_thumbnails_deleted_photos_or_raw_files(tmp_path):
    kept = [photo(tmp_path / name) for name in ["#1/a.jpg", "@home/a.jpg", "Recycled/a.jpg", "a.jpg"]]
    for folder in ["@eaDir/a.jpg", "#recycle", "$RECYCLE.BIN", "$Recycle.Bin/S-1", "#1/@Recycle", "#snapshot"]:
        photo(tmp_path / folder / "x.jpg")
    for suffix in ["3fr", "IIQ", "erf", "mef", "mos", "kdc", "dcr", "fff", "srf", "rwl"]:
        photo(tmp_path / f"b.{suffix}", "TIFF")
    assert find_images([tmp_path]) == kept
    assert find_images([tmp_path / "#recycle"]) == [tmp_path / "#recycle" / "x.jpg"]
