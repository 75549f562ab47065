"""An HDR photo or video gives what its ordinary twin gives. The twins are made by BT.2100's forward equations."""

import io
import struct
import zlib
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from raincap.media.hdr import Cicp, as_srgb
from raincap.media.images import load_image
from raincap.video.recordings import VideoFile

Y, X = np.mgrid[:48, :64]
PHOTO = np.stack([60 + 3 * X, 60 + 4 * Y, 220 - X - 2 * Y], axis=-1).astype(np.uint8)
PQ, HLG, SRGB = 16, 18, 13
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])


def coded(nits, transfer):
    if transfer == PQ:
        power = (nits / 10_000) ** (2610 / 16384)
        return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    if transfer == SRGB:
        return 1.055 * (nits / 203) ** (1 / 2.4) - 0.055
    scene = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000)[..., None] ** (-0.2 / 1.2)
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), 0.17883 * np.log((12 * scene - 0.28467).clip(1e-9)) + 0.55991)


def twin(transfer, dtype=np.uint8):
    nits = 203 * ((PHOTO / 255 + 0.055) / 1.055) ** 2.4 @ TO_BT2020.T
    return np.rint(np.iinfo(dtype).max * coded(nits, transfer)).astype(dtype)


def saved(pixels, format, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), format, quality=98, **options)
    return file.getvalue()


def heic(transfer):
    photo = pytest.importorskip("pillow_heif").from_bytes("RGB;16", (64, 48), twin(transfer, np.uint16).tobytes())
    colours = {"color_primaries": 9, "transfer_characteristics": transfer, "matrix_coefficients": 9}
    photo.save(file := io.BytesIO(), quality=98, chroma=444, save_nclx_profile=True, full_range_flag=1, **colours)
    return file.getvalue()


def avif(transfer):
    data = saved(twin(transfer), "AVIF", subsampling="4:4:4")
    at = data.index(b"colrnclx") + 8
    return data[:at] + struct.pack(">HH", 9, transfer) + data[at + 4 :]


def png(transfer):
    data, chunk = saved(twin(transfer), "PNG"), b"cICP" + bytes([9, transfer, 0, 1])
    return data[:33] + struct.pack(">I8sI", 4, chunk, zlib.crc32(chunk)) + data[33:]


def profile_with(name, tag):
    return bytes(128) + struct.pack(">I4sII", 1, name, 144, len(tag)) + tag


def jpeg(transfer):
    profile = profile_with(b"cicp", b"cicp" + bytes([0, 0, 0, 0, 9, transfer, 0, 1]))
    return saved(twin(transfer), "JPEG", subsampling=0, icc_profile=profile)


def tiff(transfer):
    name = {PQ: "Rec. 2100 PQ", HLG: "Rec. 2100 HLG"}[transfer].encode("utf-16-be")
    return saved(twin(transfer), "TIFF", compression="jpeg", icc_profile=profile_with(b"desc", b"mluc" + name))


def gap(picture):
    return np.abs(np.asarray(picture, int) - PHOTO).mean()


@pytest.mark.parametrize("transfer", [PQ, HLG])
@pytest.mark.parametrize("make", [heic, avif, png, jpeg, tiff])
def test_a_photo_and_its_restored_copy(run, make, transfer):
    assert gap(twin(transfer)) > 20
    Path("hdr").write_bytes(make(transfer))
    rounding = 4 if make is avif else 2.5  # Pillow writes AVIF in 8-bit YUV, and a step of PQ is about three of sRGB.
    assert gap(load_image("hdr")) < rounding
    assert run("derain hdr --output out --format same --strength 0") == (0, "", "")
    [copy] = Path("out").iterdir()
    assert gap(load_image(copy)) < rounding + 0.5
    if make is not heic:
        with Image.open(copy) as stored:
            profile = ImageCms.ImageCmsProfile(io.BytesIO(stored.info["icc_profile"]))
            assert (gap(stored) < rounding + 0.5, "sRGB" in ImageCms.getProfileDescription(profile)) == (True, True)


@pytest.mark.parametrize("make", [avif, png])
def test_wide_colours_and_a_photo_that_the_caller_opened(make):
    assert gap(load_image(Image.open(io.BytesIO(make(SRGB))))) < 1.5


def test_highlights_keep_their_order_and_the_rest_stays():
    nits = np.geomspace(5, 1000, 40)[None, :, None].repeat(3, 2)
    levels = as_srgb(np.rint(65535 * coded(nits, PQ)).astype(np.uint16), Cicp(9, PQ))[0, :, 1].astype(int)
    assert (np.diff(levels) > 0)[:-3].all()
    assert levels[-1] == 255
    assert np.abs(levels - 255 * coded(nits, SRGB)[0, :, 1])[:25].max() < 1


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_a_video(tmp_path, transfer):
    red, green, blue = np.moveaxis(twin(transfer, np.uint16) / 65535, 2, 0)
    luma = 0.2627 * red + 0.678 * green + 0.0593 * blue
    planes = np.rint([64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746])
    with av.open(tmp_path / "a.mp4", "w") as clip:
        stream = clip.add_stream("libx264", 10, {"qp": "0"}, width=64, height=48, pix_fmt="yuv444p10le")
        codec, frame = stream.codec_context, av.VideoFrame(64, 48, "yuv444p10le")
        codec.color_primaries, codec.color_trc, codec.colorspace = 9, transfer, 9
        for plane, values in zip(frame.planes, planes, strict=True):
            plane.update(values.astype("<u2").tobytes())
        clip.mux(stream.encode(frame) + stream.encode())
    with VideoFile(tmp_path / "a.mp4") as video:
        assert gap(next(video.frames())[2].picture()) < 1
