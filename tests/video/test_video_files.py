"""Recordings as a player shows them: their shape, track and colours, and what is left around damage."""

from contextlib import closing
from fractions import Fraction
from urllib.parse import quote

import av
import numpy as np
import pytest
from clips import BLUE, GREEN, PASSWORD, RED, YELLOW, camera, scene, timeline, write_clip
from fake_model import ColourNamer

from raincap.video import VideoError, watch
from raincap.video.recordings import VideoFile

SHOTS = [scene(RED)] * 20 + [scene(GREEN)] * 40 + [scene(BLUE)] * 10 + [scene(YELLOW)] * 10
TIMELINE = [(0, 2, "red"), (2, 6, "green"), (6, 7, "blue"), (7, 8, "yellow")]
FRAGMENTED = {"movflags": "frag_keyframe+empty_moov"}


def pictures(path):
    with VideoFile(path) as video:
        return [frame.picture() for _, _, frame in video.frames()]


@pytest.mark.parametrize(
    "name, pixel_width, rotation, shape",
    [
        ("a.mp4", 2, None, (96, 256)),
        ("a.mkv", Fraction(3, 4), None, (96, 96)),
        ("a.h264", 2, None, (96, 256)),
        ("a.mp4", 2, (90, False), (256, 96)),
        ("a.mp4", 100, None, (96, 128)),
    ],
)
def test_pixels_that_are_not_square_are_stretched(tmp_path, name, pixel_width, rotation, shape):
    path = write_clip(tmp_path / name, [scene(RED)] * 3, pixel_width=Fraction(pixel_width), rotation=rotation)
    assert pictures(path)[0].shape[:2] == shape


def test_the_container_overrules_the_codec_on_the_shape_of_pixels(tmp_path):
    path = write_clip(tmp_path / "a.mp4", [scene(RED)] * 3, pixel_width=Fraction(2))
    path.write_bytes(path.read_bytes().replace(b"pasp\0\0\0\2", b"pasp\0\0\0\3"))
    assert pictures(path)[0].shape[:2] == (96, 384)


def test_the_shape_of_pixels_may_change_along_the_way(tmp_path):
    parts = [write_clip(tmp_path / f"{n}.ts", [scene(RED)] * 10, pixel_width=Fraction(n)).read_bytes() for n in (1, 2)]
    (tmp_path / "both.ts").write_bytes(b"".join(parts))
    first, *_, last = pictures(tmp_path / "both.ts")
    assert (first.shape[1], last.shape[1]) == (128, 256)


def test_a_live_stream_is_stretched_too(tmp_path, monkeypatch):
    monkeypatch.delenv("http_proxy", raising=False)
    with camera() as server:
        server.files["/a.ts"] = write_clip(tmp_path / "a.ts", [scene(RED)] * 20, pixel_width=Fraction(2)).read_bytes()
        url, namer = f"http://admin:{quote(PASSWORD, safe='')}@{server.host}/a.ts", ColourNamer()
        with closing(watch(namer, url, retries=0)) as captions:
            next(captions)
    assert namer.photos[0].size == (256, 96)


@pytest.mark.parametrize(
    "name, first, second, shown",
    [  # For each track: its scale, its number of frames, and whether it is marked as the default.
        ("a.mkv", (2, 5, False), (1, 5, True), "blue"),
        ("a.mp4", (2, 5, False), (1, 5, True), "blue"),
        ("a.mp4", (2, 1, True), (1, 5, True), "blue"),
        ("a.ts", (1, 5, False), (2, 5, False), "blue"),
        ("a.mp4", (1, 5, True), (1, 5, True), "red"),
    ],
)
def test_of_two_tracks_the_main_one_is_read(tmp_path, name, first, second, shown):
    with av.open(str(tmp_path / name), "w") as clip:
        tracks = [clip.add_stream("libx264", 10, width=128 * scale, height=96 * scale) for scale, *_ in (first, second)]
        for track, (_, _, default) in zip(tracks, (first, second), strict=True):
            track.disposition = av.stream.Disposition.default * default
        for track, colour, (_, count, _) in zip(tracks, (RED, BLUE), (first, second), strict=True):
            frame = av.VideoFrame.from_ndarray(scene(colour), format="rgb24")
            for frame.pts in range(count):
                clip.mux(track.encode(frame))
            clip.mux(track.encode())
    assert timeline(tmp_path / name) == [(0, 0.5, shown)]


def write_planes(path, planes, matrix, full):
    """Losslessly, with H.273's number for the matrix."""
    with av.open(str(path), "w") as clip:
        stream = clip.add_stream("libx264", 10, {"qp": "0"}, width=32, height=32, pix_fmt="yuv444p")
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, 1 + full
        clip.mux(stream.encode(av.VideoFrame.from_ndarray(np.rint(planes).clip(0, 255).astype(np.uint8), "yuv444p")))
        clip.mux(stream.encode())
    return path


@pytest.mark.parametrize("full", [False, True], ids=["limited", "full"])
@pytest.mark.parametrize("matrix", [8, 10], ids=["YCgCo", "BT.2020-CL"])
def test_rare_colour_codings_are_read(tmp_path, matrix, full):
    red, green, blue = rgb = np.random.default_rng(0).uniform(0.25, 1, (3, 32, 32))
    black, span, chroma = (0, 255, 255) if full else (16, 219, 224)
    if matrix == 8:
        luma = green / 2 + (red + blue) / 4
        first, second = span * (green / 2 - (red + blue) / 4), span * (red - blue) / 2
    else:
        luma = 1.099 * np.tensordot([0.2627, 0.678, 0.0593], ((rgb + 0.099) / 1.099) ** (1 / 0.45), 1) ** 0.45 - 0.099
        first = chroma * (blue - luma) / np.where(blue > luma, 1.5816, 1.9404)
        second = chroma * (red - luma) / np.where(red > luma, 0.9936, 1.7184)
    [picture] = pictures(
        write_planes(tmp_path / "a.mkv", [black + span * luma, 128 + first, 128 + second], matrix, full)
    )
    assert np.abs(picture - 255 * np.dstack(rgb)).mean() < 0.7


def test_a_colour_coding_that_cannot_be_read_is_named(tmp_path):
    grey = np.full((3, 32, 32), 128)
    assert abs(pictures(write_planes(tmp_path / "reserved.mkv", grey, 3, True))[0].mean() - 128) < 1
    with pytest.raises(VideoError, match=r"ictcp\.mkv: its colours \(yuv444p, colour matrix 14\)"):
        timeline(write_planes(tmp_path / "ictcp.mkv", grey, 14, False))


def packet_places(path):
    with av.open(str(path)) as clip:
        return [packet.pos for packet in clip.demux() if packet.size]


@pytest.mark.parametrize(
    "name, codec, options",
    [
        ("a.mp4", "libx264", {}),
        ("a.mp4", "libx264", FRAGMENTED),
        ("a.mp4", "mjpeg", FRAGMENTED),
        ("a.mkv", "mjpeg", {}),
        ("a.ts", "libx264", {}),
        ("a.avi", "mjpeg", {}),
    ],
)
def test_damage_in_the_middle_costs_only_that_stretch(tmp_path, name, codec, options):
    path = write_clip(tmp_path / name, SHOTS, codec=codec, options=options)
    content, places = path.read_bytes(), packet_places(path)
    for first, last in ((32, 41), (33, 44), (38, 43)):
        start, stop = places[first] - 4, places[last]
        path.write_bytes(content[:start] + bytes(stop - start) + content[stop:])
        assert timeline(path) == TIMELINE, (first, last)


def test_reading_goes_on_after_an_error_of_the_demuxer(tmp_path, caplog):
    path = write_clip(tmp_path / "a.y4m", SHOTS, codec="rawvideo")
    content, place = path.read_bytes(), packet_places(path)[35] - len("FRAME\n")
    path.write_bytes(content[:place] + b"noise\n" * 3 + content[place:])
    assert timeline(path) == TIMELINE and "passed over 1 damaged" in caplog.text


@pytest.mark.parametrize("jump", [3600, -5])
def test_one_garbled_time_moves_no_other_frame(tmp_path, jump):
    path = write_clip(tmp_path / "a.ts", SHOTS, [10 + number / 10 for number in range(80)])
    content = bytearray(path.read_bytes())
    header = content.index(b"\0\0\1\xe0", packet_places(path)[35])
    place = slice(header + 10, header + 12)  # Bits 29 to 15 of the time, in ticks of 90 kHz, and then a marker.
    content[place] = (int.from_bytes(content[place]) + 2 * (jump * 90_000 >> 15)).to_bytes(2)
    path.write_bytes(content)
    assert timeline(path) == TIMELINE
