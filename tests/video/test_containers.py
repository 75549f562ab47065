"""Whatever FFmpeg reads is read, up to the limit, and nothing but that one file."""

import json
import re
import struct
from pathlib import Path

import av
import numpy as np
import pytest
from clips import BLUE, RED, camera, scene, write_clip

from raincap.model.result import Caption
from raincap.video import VideoError, recordings
from raincap.video.recordings import VideoFile

SHOTS = [scene(RED)] * 10 + [scene(BLUE)] * 10


def write(path, format, codec):
    with av.open(str(path), "w", format) as clip:
        stream = clip.add_stream(codec, 25, width=128, height=96, pix_fmt="yuvj420p" if codec == "mjpeg" else "yuv420p")
        stream.options = {"x265-params": "log-level=none:pools=none"}
        for number, picture in enumerate(SHOTS):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            frame.pts = number
            clip.mux(stream.encode(frame))
        clip.mux(stream.encode())
    return path


def assert_whole(path):
    with VideoFile(path) as video:
        starts, _, frames = zip(*video.frames(), strict=True)
    assert np.diff(starts) == pytest.approx([0.04] * 19, abs=0.002)
    assert np.abs(np.array([frame.picture() for frame in frames], int) - SHOTS).mean() < 8


@pytest.mark.parametrize(
    ("format", "codec"),
    [
        *((format, "libx264") for format in ("h264", "asf", "flv", "3gp", "nut", "vob")),
        *(("hevc", "libx265"), ("mxf", "mpeg2video"), ("wtv", "mpeg2video"), ("m4v", "mpeg4")),
        *(("ivf", "libvpx-vp9"), ("rm", "rv20"), ("mpjpeg", "mjpeg"), ("smjpeg", "mjpeg")),
    ],
)
def test_a_container_under_any_name(tmp_path, format, codec):
    assert_whole(write(tmp_path / "clip.rec", format, codec))


def test_a_dahua_recording(tmp_path):
    def chunk(number, packet):
        size, codec = 24 + 8 + packet.size + 8, bytes([0x80, 0, 128 // 8, 96 // 8, 0x81, 0, 8, 25])
        date, kind = 24 << 26 | 1 << 22 | 1 << 17, 0xFD if packet.is_keyframe else 0xFC
        head = struct.pack("<4sB3xIIIHBx", b"DHAV", kind, number, size, date, 40 * number, len(codec))
        return head + codec + bytes(packet) + struct.pack("<4sI", b"dhav", size)

    with av.open(tmp_path / "a.h264", "w") as clip:
        stream = clip.add_stream("libx264", 25, {"bf": "0"}, width=128, height=96)
        packets = [packet for shot in SHOTS for packet in stream.encode(av.VideoFrame.from_ndarray(shot, "rgb24"))]
        packets += stream.encode()
    (tmp_path / "a.dav").write_bytes(b"".join(map(chunk, range(20), packets)))
    assert_whole(tmp_path / "a.dav")


def test_the_command_knows_a_clip_by_what_it_holds(run, model, monkeypatch):
    monkeypatch.setattr(model, "stream", lambda photos, **_: (Caption("A ball.", "") for _ in photos))
    status, out, _ = run(f"caption {write(Path('clip.rec'), 'nut', 'libx264')}")
    assert (status, json.loads(out)["end"]) == (0, 0.8)
    Path("notes.txt").write_text("FFmpeg would show this as a film.\n" * 200)
    assert "not an image" in run("caption notes.txt")[2]


def test_even_a_format_that_names_other_files_cannot_open_them(tmp_path, monkeypatch):
    monkeypatch.setattr(recordings, "_NOT_CLIPS", re.compile("nothing"))
    write_clip(tmp_path / "other.ts", SHOTS)
    hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n".format
    with camera() as server:
        for text in ("ffconcat version 1.0\nfile other.ts\n", hls("other.ts"), hls(f"http://{server.host}/a.ts")):
            (tmp_path / "list.m3u8").write_text(text)
            with pytest.raises(VideoError, match="is a playlist"):
                VideoFile(tmp_path / "list.m3u8")
        assert server.connections == 0


@pytest.mark.parametrize("name", ["a.avi", "a.mkv", "a.mov", "a.mjpeg"])
def test_a_sound_clip_over_the_limit_is_told_the_limit(tmp_path, monkeypatch, name):
    monkeypatch.setattr("raincap.video.frames.MAX_PIXELS", 10_000)
    monkeypatch.setattr("raincap.video.frames.DECODER_OPTIONS", {"max_pixels": "10000"})
    with pytest.raises(VideoError, match=r"128×96 is over the limit of 0\.01 megapixels"):
        VideoFile(write_clip(tmp_path / name, SHOTS[:2], codec="mjpeg"))
