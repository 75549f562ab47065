"""Every form of a photo must give what its clean form gives."""

import io
import os
import struct
import sys
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from raincap.errors import ImageError
from raincap.media import images
from raincap.media.images import MAX_PIXELS, from_float, load_image, save_png, to_float

Y, X = np.mgrid[:48, :64]
PHOTO = np.stack([40 + 3 * X, 30 + 4 * Y, 220 - X - 2 * Y], axis=-1).astype(np.uint8)
GREY = PHOTO[..., 0]
GREY_RGB = np.stack([GREY] * 3, axis=-1)
NOISE = np.random.default_rng(0).integers(0, 256, PHOTO.shape, dtype=np.uint8)
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "HEIC"]


def encode(image, format, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    buffer = io.BytesIO()
    if format == "HEIC":
        pytest.importorskip("pillow_heif").from_pillow(image).save(buffer, quality=95, **options)
    else:
        image.save(buffer, format, **{"quality": 95} if format in ("JPEG", "WEBP", "AVIF") else {}, **options)
    return buffer.getvalue()


def difference(source, expected):
    image = load_image(source)
    assert (image.mode, image.size) == ("RGB", expected.shape[1::-1])
    return np.abs(np.asarray(image).astype(int) - expected).mean()


def png_header(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    size = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + size) + chunk(b"IDAT")


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_under_a_wrong_suffix(tmp_path, format):
    path = tmp_path / "비 오는 날.TXT"
    path.write_bytes(encode(PHOTO, format))
    assert difference(path, PHOTO) <= (0 if format in ("PNG", "TIFF", "BMP", "PPM") else 4)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("share", [0.01, 0.5, 0.9])
def test_a_cut_off_file_is_an_error_that_names_it(tmp_path, format, share):
    data = encode(NOISE, format)
    path = tmp_path / "cut.jpg"
    path.write_bytes(data[: int(len(data) * share)])
    with pytest.raises(ImageError, match=r"cut\.jpg: .*cut off"):
        load_image(path)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"])
def test_damaged_bytes_give_a_photo_or_an_image_error(format, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 100_000)
    rng = np.random.default_rng(1)
    clean = np.frombuffer(encode(NOISE, format), np.uint8)
    outcomes = set()
    for _ in range(40):
        data = clean.copy()
        data[rng.integers(0, 120, 3)] = rng.integers(0, 256, 3)
        try:
            outcomes.add(load_image(data.tobytes()).mode)
        except ImageError:
            outcomes.add("error")
    assert {"error"} <= outcomes <= {"error", "RGB"}


@pytest.mark.parametrize("format", ["GIF", "TIFF", "MPO", "PNG"])
def test_the_first_frame_is_taken(format):
    data = encode(GREY, format, save_all=True, append_images=[Image.fromarray(255 - GREY)])
    assert difference(data, GREY_RGB) < 2


STORED = {  # How a camera stores an upright scene under each EXIF orientation.
    1: PHOTO,
    2: PHOTO[:, ::-1],
    3: PHOTO[::-1, ::-1],
    4: PHOTO[::-1],
    5: PHOTO.swapaxes(0, 1),
    6: np.rot90(PHOTO),
    7: PHOTO[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PHOTO, -1),
}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation_is_applied_exactly_once(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(STORED[orientation])
    data = encode(stored, format, exif=exif.tobytes()) if format == "HEIC" else encode(stored, format, exif=exif)
    assert difference(data, PHOTO) < 4
    assert difference(load_image(data), PHOTO) < 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"Exif\0\0rubbish", b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01"])
def test_damaged_exif_does_not_cost_the_photo(format, exif):
    assert difference(encode(PHOTO, format, exif=exif), PHOTO) < 4


@pytest.mark.parametrize(
    ("values", "format"),
    [
        (GREY, "PNG"),
        (GREY.astype("<u2") * 257, "PNG"),
        (GREY.astype("<u2") * 257, "TIFF"),
        ((GREY.astype("u2") * 256 + 128).astype(">u2"), "TIFF"),
        (GREY.astype("i4") * 257, "PPM"),
        (GREY.astype("i4") * 257, "TIFF"),
        (GREY.astype("i4"), "TIFF"),
        (GREY.astype("f4") / 255, "TIFF"),
        (GREY.astype("f4"), "TIFF"),
    ],
    ids=lambda value: str(getattr(value, "dtype", value)),
)
def test_grey_of_any_depth(values, format):
    assert difference(encode(values, format), GREY_RGB) == 0
    assert difference(Image.fromarray(values), GREY_RGB) == 0


def test_a_16_bit_tiff_in_which_zero_is_white():
    data = encode(65535 - GREY.astype("<u2") * 257, "TIFF")
    black_is_zero, white_is_zero = (struct.pack("<HHII", 262, 3, 1, value) for value in (1, 0))
    assert difference(data.replace(black_is_zero, white_is_zero), GREY_RGB) == 0


def test_one_bit_palette_and_cmyk():
    assert difference(encode(GREY > 128, "PNG"), (GREY_RGB > 128) * 255) == 0
    palette = Image.fromarray(X.astype(np.uint8))
    palette.putpalette(NOISE[0].tobytes())
    assert difference(encode(palette, "PNG"), NOISE[0][X]) == 0
    cmyk = Image.frombytes("CMYK", (64, 48), np.dstack([255 - PHOTO, 0 * GREY]).tobytes())
    assert difference(encode(cmyk, "TIFF"), PHOTO) == 0
    assert difference(encode(cmyk, "JPEG"), PHOTO) < 2


@pytest.mark.parametrize(("colour", "rgb"), [(PHOTO, PHOTO), (GREY, GREY_RGB)])
def test_alpha_is_laid_over_white(colour, rgb):
    alpha = NOISE[..., :1] / 255
    assert difference(encode(np.dstack([colour, NOISE[..., 0]]), "PNG"), rgb * alpha + 255 * (1 - alpha)) < 0.5


@pytest.mark.parametrize(
    ("image", "key"),
    [
        (GREY, 40),
        (GREY_RGB, (40, 40, 40)),
        (GREY.astype("u2") * 257, 40 * 257),
        (Image.fromarray(GREY).convert("P"), 40),
    ],
    ids=["grey", "rgb", "16-bit", "palette"],
)
def test_a_transparent_colour_becomes_white(image, key):
    assert difference(encode(image, "PNG", transparency=key), np.where(GREY_RGB == 40, 255, GREY_RGB)) == 0


def test_an_embedded_profile_is_converted_to_srgb():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # Swapping two primaries makes a colour space that stores blue first. Its name still says sRGB.
    bgr = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    assert difference(encode(PHOTO[..., ::-1], "PNG", icc_profile=bgr), PHOTO) < 0.5
    assert difference(encode(PHOTO, "PNG", icc_profile=srgb), PHOTO) == 0
    assert difference(encode(PHOTO, "PNG", icc_profile=b"not a profile"), PHOTO) == 0
    assert difference(encode(GREY, "PNG", icc_profile=bgr), GREY_RGB) == 0


class Tensor:
    def __array__(self, dtype=None, copy=None):
        return PHOTO.transpose(2, 0, 1) / 255


def test_every_kind_of_source(tmp_path):
    data = encode(PHOTO, "PNG")
    path = tmp_path / "a.png"
    path.write_bytes(data)
    with path.open("rb") as file, Image.open(path) as lazy:
        for source in (path, str(path), data, bytearray(data), io.BytesIO(data), file, lazy, Tensor()):
            assert difference(source, PHOTO) == 0
        assert not file.closed


@pytest.mark.parametrize("seed", range(10))
def test_arrays_of_any_type_and_layout(seed):
    rng = np.random.default_rng(seed)
    rgb = rng.integers(0, 256, (*rng.integers(5, 20, 2), 3), dtype=np.uint8)
    grey = rgb[..., [0, 0, 0]]
    opaque = np.dstack([rgb, np.full(rgb.shape[:2], 255, np.uint8)])
    for array, expected in [(rgb, rgb), (opaque, rgb), (rgb[..., :1], grey), (rgb[..., 0], grey)]:
        forms = [array.astype(kind) for kind in ("u1", "i2", "i8", "u4")]
        forms += [(array / 255).astype(kind) for kind in ("f2", "f4", "f8")]
        forms += [(array.astype(int) * 257).astype(kind) for kind in ("<u2", ">u2")]
        for form in forms:
            before = form.copy()
            assert difference(form, expected) == 0
            assert difference(np.moveaxis(form, -1, 0) if form.ndim == 3 else form, expected) == 0
            assert np.array_equal(form, before)
    assert difference(rgb > 99, (rgb > 99) * 255) == 0


@pytest.mark.parametrize("shape", [(1, 1, 3), (3, 3, 3), (1, 9000, 3), (9000, 1, 3)])
def test_extreme_shapes(shape):
    array = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    assert difference(array, array) == difference(encode(array, "PNG"), array) == 0


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (PHOTO.astype(float), "0..1.*divide by 255"),
        (PHOTO / 127.5 - 1, "0..1"),
        (PHOTO.astype(int) * 257, "0..255.*uint16"),
        (np.full((5, 5), np.nan), "NaN"),
        (np.zeros((5, 5, 2)), "shape"),
        (np.zeros((2, 5, 5, 3)), "shape"),
        (np.zeros((0, 5, 3)), "no pixels"),
        (np.zeros((5, 5), complex), "not pixels"),
        (b"", "empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (io.StringIO("text"), "'rb'"),
        (None, "expected a path"),
        ("missing.jpg", "missing.jpg: no such file"),
        (".", "folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_cause(source, cause):
    with pytest.raises(ImageError, match=cause):
        load_image(source)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(ImageError, match="not a regular file"):
        load_image(tmp_path / "pipe.jpg")


def test_heic_without_the_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match=r"pip install .*\[heic\]"):
        load_image(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")


@pytest.mark.filterwarnings("error")
def test_the_pixel_limit_is_read_from_the_header():
    for height in (MAX_PIXELS // 10_000 + 1, 100_000):
        with pytest.raises(ImageError, match="limit of 120 megapixels"):
            load_image(png_header(10_000, height))
    with pytest.raises(ImageError, match="truncated"):  # At the limit, decoding starts.
        load_image(png_header(10_000, MAX_PIXELS // 10_000))


def test_the_host_program_is_left_as_it_was():
    before = (list(warnings.filters), Image.MAX_IMAGE_PIXELS, 1 << 20)
    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(load_image, [encode(NOISE, "PNG")] * 40))) == 40
    assert (warnings.filters, Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK) == before


def test_the_result_shares_nothing_with_the_input():
    image = Image.fromarray(PHOTO)
    image.info["comment"] = "mine"
    load_image(image).paste(0, (0, 0, 9, 9))
    assert np.array_equal(image, PHOTO)
    assert image.info == {"comment": "mine"}


def test_floats_round_trip_through_a_png(tmp_path):
    values = to_float(Image.fromarray(NOISE))
    assert values.dtype == np.float32
    assert np.allclose(values, NOISE / 255)
    save_png(from_float(values), tmp_path / "new" / "a.png")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["a.png"]
    assert difference(tmp_path / "new" / "a.png", NOISE) == 0
    assert np.asarray(from_float(np.array([[-1, 0.0019, 0.002, 0.999, 7]]))).tolist() == [[0, 0, 1, 255, 255]]


JPEGS = [{}, {"optimize": True}, {"progressive": True}, {"restart_marker_blocks": 2}, {"subsampling": 0}]


@pytest.mark.parametrize("options", JPEGS, ids=str)
@pytest.mark.parametrize("pixels", [PHOTO, NOISE, GREY, NOISE[:1, :1], np.zeros((640, 640), np.uint8)], ids=np.shape)
def test_a_whole_jpeg_is_read_however_it_ends(pixels, options):
    data = encode(pixels, "JPEG", **options)
    expected = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    for ending in (b"\xff\xd9", b"", b"\xff", bytes(2000), bytes(2000) + b"\xff\xd9", b"\xff\xd9" + data):
        assert difference(data[:-2] + ending, expected) == 0


@pytest.mark.parametrize("options", JPEGS, ids=str)
@pytest.mark.parametrize("at_least", [None, 8])
def test_a_jpeg_that_lost_data_is_an_error_however_it_ends(options, at_least):
    data = encode(np.tile(NOISE, (3, 3, 1)), "JPEG", **options)
    third = len(data) // 3
    kept, wiped = data[:third], bytes(2 * third)
    hole = data[: third // 2] + data[-third // 2 :]
    for damaged in (kept + data[-2:], hole, kept + wiped + data[-2:], kept + wiped, data[:-300]):
        with pytest.raises(ImageError, match="damaged or cut off"):
            load_image(damaged, at_least=at_least)


@pytest.mark.parametrize("kind", ["xmp", "text", "profile"])
def test_a_png_with_megabytes_of_packed_metadata(kind):
    info, padding = PngImagePlugin.PngInfo(), " " * 1_400_000
    turned = '<x:xmpmeta tiff:Orientation="6"/>'
    info.add_itxt("XML:com.adobe.xmp", turned + padding * (kind == "xmp"), zip=True)
    info.add_text("workflow", padding * (kind == "text"), zip=True)
    profile = padding.encode() * (kind == "profile")
    assert difference(encode(STORED[6], "PNG", pnginfo=info, icc_profile=profile), PHOTO) == 0


def test_a_sound_file_over_a_limit_is_told_the_limit(monkeypatch):
    monkeypatch.setattr("PIL.PngImagePlugin.MAX_TEXT_MEMORY", 2 << 20)
    jpeg, avif, heic = (encode(PHOTO, format) for format in ("JPEG", "AVIF", "HEIC"))

    def stating(data, width, height):
        at = data.index(b"ispe") + 8
        return data[:at] + struct.pack(">II", width, height) + data[at + 8 :]

    for data, limit in [
        (encode(PHOTO, "PNG", icc_profile=bytes(2_200_000)), "2 MB"),
        (jpeg.replace(struct.pack(">BHH", 8, 48, 64), struct.pack(">BHH", 8, 48, 65_535)), "65,500 pixels"),
        (stating(avif, 40_000, 48), "32,768 pixels"),
        (stating(avif, 20_000, 20_000), "120 megapixels"),
        (stating(heic, 40_000, 40_000), "120 megapixels"),
    ]:
        with pytest.raises(ImageError, match=f"than the limit of {limit}"):
            load_image(data)


def test_a_raw_file_that_is_named_is_called_raw(tmp_path):
    (tmp_path / "a.IIQ").write_bytes(b"II*\0" + bytes(99))
    with pytest.raises(ImageError, match="camera raw files are not supported"):
        load_image(tmp_path / "a.IIQ")
