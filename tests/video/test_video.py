import gc
import json
import os
import re
import tracemalloc
from dataclasses import asdict, replace
from pathlib import Path

import av
import numpy as np
import pytest
import typer
from clips import BLUE, GREEN, RED, camera, jpeg, scene, timeline, write_clip
from conftest import run_in_process
from fake_model import ColourNamer
from PIL import Image

import raincap
from raincap.cli.video import caption_videos
from raincap.errors import UsageError
from raincap.media.file_types import is_video
from raincap.system.storage import locked
from raincap.video import VideoError, caption_video
from raincap.video.recordings import bursts
from raincap.video.selection import VideoOptions

THREE_SHOTS = [scene(RED)] * 20 + [scene(GREEN)] * 10 + [scene(BLUE)] * 15
TIMELINE = [(0, 2, "red"), (2, 3, "green"), (3, 4.5, "blue")]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "clip.mp4", THREE_SHOTS, options={"movflags": "faststart"})


def command(videos, captioner=None, **changes):
    options = {"format": None, "output": None, "overwrite": False}
    asked = VideoOptions(**{name: changes.pop(name) for name in changes.keys() & asdict(VideoOptions())})
    try:
        caption_videos(videos, asked, load=lambda: captioner or ColourNamer(), **options | changes)
    except typer.Exit as stopped:
        return stopped.exit_code
    return 0


@pytest.mark.parametrize(
    "name, codec",
    [
        ("a.mov", "libx264"),
        ("a.mkv", "libx264"),
        ("a.ts", "libx264"),
        ("a.avi", "mjpeg"),
        ("a.h264", "libx264"),
        ("b.avi", "libx264"),
        ("a.asf", "libx264"),
    ],
)
def test_each_scene_is_captioned_once_with_its_times(tmp_path, name, codec):
    captioner = ColourNamer()
    assert timeline(write_clip(tmp_path / name, THREE_SHOTS, codec=codec), captioner) == TIMELINE
    assert len(captioner.photos) == 3


def test_new_scenes_with_the_same_words_are_merged(tmp_path):
    captioner = ColourNamer()
    path = write_clip(tmp_path / "a.mp4", [scene(RED)] * 10 + [scene(RED + 4)] * 10 + [scene(BLUE)] * 10)
    assert timeline(path, captioner, prompt="Who?") == [(0, 2, "red"), (2, 3, "blue")]
    assert len(captioner.photos) == 3 and captioner.options["prompt"] == "Who?"


def test_a_frame_that_stays_on_screen_is_sampled(tmp_path):
    pictures = [scene(number) for number in (RED, RED, RED, GREEN, BLUE, BLUE, BLUE)]
    path = write_clip(tmp_path / "a.mkv", pictures, [0, 0.02, 1.1, 1.25, 9, 9.03, 9.5])
    assert timeline(path) == [(0, 1.25, "red"), (1.25, 9, "green"), (9, 9.6, "blue")]


@pytest.mark.parametrize("seed", range(10))
def test_samples_are_the_frames_on_screen_at_each_tick(seed):
    class Numbered(int):
        def picture(self):
            return int(self)

    rng = np.random.default_rng(seed)
    times, every = np.r_[0, np.cumsum(rng.exponential(0.3, 100) ** 3 + 0.01)], rng.uniform(0.05, 2)
    samples = list(bursts(zip(times, times[1:], map(Numbered, range(100)), strict=False), every))
    on_screen = np.searchsorted(times, np.arange(0, times[-1], every), side="right") - 1
    assert [burst[0] for _, _, burst in samples] == sorted(set(on_screen))
    assert [end for _, end, _ in samples] == [*(start for start, _, _ in samples[1:]), times[-1]]


def test_recordings_joined_end_to_end_keep_counting(tmp_path):
    parts = [write_clip(tmp_path / f"{number}.ts", [scene(number)] * 20).read_bytes() for number in (RED, BLUE)]
    (tmp_path / "both.ts").write_bytes(b"".join(parts))
    assert timeline(tmp_path / "both.ts") == [(0, 2, "red"), (2, 4, "blue")]


@pytest.mark.parametrize("degrees, mirrored", [(90, False), (-90, False), (180, False), (0, True), (90, True)])
def test_phone_video_is_turned_upright(tmp_path, degrees, mirrored):
    captioner = ColourNamer()
    timeline(write_clip(tmp_path / "a.mp4", [scene(RED)] * 3, rotation=(degrees, mirrored)), captioner)
    upright = np.rot90(scene(RED), degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.abs(np.asarray(captioner.photos[0]) - upright.astype(int)).mean() < 6


@pytest.mark.parametrize("name, options", [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})])
def test_a_cut_off_file_gives_what_it_has_and_then_the_cause(tmp_path, name, options):
    path = write_clip(tmp_path / name, THREE_SHOTS, codec="mjpeg", options=options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    texts = []
    with pytest.raises(VideoError, match=rf"{name}: cut off after 2\.\d s of 4\.5 s"):
        texts.extend(each.text for each in caption_video(ColourNamer(), path))
    assert texts == ["red", "green"]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_sound_that_outlasts_the_picture_is_no_cut(clip, tmp_path, name):
    with av.open(str(clip)) as silent, av.open(str(tmp_path / name), "w") as both:
        video, sound = both.add_stream_from_template(silent.streams.video[0]), both.add_stream("aac", 8000)
        for packet in filter(lambda packet: packet.size, silent.demux()):
            packet.stream = video
            both.mux(packet)
        hush = av.AudioFrame.from_ndarray(np.zeros((2, 7 * 8000), np.float32), format="fltp", layout="stereo")
        hush.sample_rate, hush.pts = 8000, 0
        both.mux(sound.encode(hush) + sound.encode())
    assert [text for _, _, text in timeline(tmp_path / name)] == ["red", "green", "blue"]


def test_a_title_that_is_not_utf8_is_no_obstacle(tmp_path):
    path = write_clip(tmp_path / "a.mkv", THREE_SHOTS)
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", "Café".encode("latin-1")))
    assert timeline(path) == TIMELINE


def test_bad_files_are_named_with_their_cause(tmp_path):
    (tmp_path / "index.mp4").write_bytes(write_clip(tmp_path / "whole.mp4", THREE_SHOTS).read_bytes()[:2000])
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "words.mp4").write_text("Not found")
    os.mkfifo(tmp_path / "pipe.mp4")
    causes = {"index": "moov", "empty": "empty", "words": "damaged", "pipe": "regular", "gone": "no such file"}
    for stem, cause in causes.items():
        with pytest.raises(VideoError, match=rf"{stem}\.mp4: .*{cause}"):
            timeline(tmp_path / f"{stem}.mp4")


def test_damage_anywhere_gives_captions_or_a_video_error(clip, tmp_path):
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(25):
        content = np.frombuffer(clip.read_bytes(), np.uint8).copy()
        content[rng.integers(0, len(content), 12)] = rng.integers(0, 256, 12)
        (tmp_path / "a.mp4").write_bytes(content.tobytes())
        try:
            outcomes.add(bool(timeline(tmp_path / "a.mp4", every=3)))
        except VideoError as error:
            assert "a.mp4: " in str(error)
    assert outcomes == {True}


@pytest.mark.parametrize("name", ["list.mp4", "list.m3u8"])
def test_a_playlist_opens_no_other_file_and_no_connection(tmp_path, name):
    write_clip(tmp_path / "other.ts", THREE_SHOTS[:5])
    hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n".format
    with camera() as server:
        for text in ("ffconcat version 1.0\nfile other.ts\n", hls("other.ts"), hls(f"http://{server.host}/a.ts")):
            (tmp_path / name).write_text(text)
            with pytest.raises(VideoError, match="is a playlist"):
                timeline(tmp_path / name)
        with pytest.raises(VideoError, match="raincap watch") as raised:
            timeline(f"http://admin:s3cret@{server.host}/a.mp4")
        assert server.connections == 0 and "s3cret" not in str(raised.value)


def test_a_name_like_a_protocol_is_only_a_name(clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("concat:12:30 é%d.mp4").write_bytes(clip.read_bytes())
    assert timeline("concat:12:30 é%d.mp4") == TIMELINE


def test_frames_are_let_go_as_the_video_goes_on(tmp_path):
    class Forgetful(ColourNamer):
        def caption(self, photo, **options):
            self.photos.clear()
            return super().caption(photo, **options)

    path, held = write_clip(tmp_path / "a.mp4", ([scene(RED)] * 10 + [scene(BLUE)] * 10) * 12), []
    gc.disable()
    tracemalloc.start()
    try:
        timeline(path, Forgetful(), on_progress=lambda _: held.append(tracemalloc.get_traced_memory()[0]))
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held[-2] - held[3] < 3 * scene(RED).nbytes


def test_videos_are_known_by_content_and_then_by_suffix(clip, tmp_path):
    (tmp_path / "download").write_bytes(clip.read_bytes())
    (tmp_path / "photo.mp4").write_bytes(jpeg(RED))
    (tmp_path / "camera.mjpg").write_bytes(jpeg(RED) * 3)
    (tmp_path / "folder.mp4").mkdir()
    Image.fromarray(scene(RED)).save(tmp_path / "photo.avif")
    names = ["download", "camera.mjpg", "gone.MOV", "photo.mp4", "folder.mp4", "photo.avif", "gone.jpg"]
    assert [name for name in names if is_video(tmp_path / name)] == names[:3]
    assert timeline(tmp_path / "camera.mjpg") == [(0, 0.12, "red")]


def read_subtitles(path):
    with av.open(str(path)) as file:
        cues = [packet for packet in file.demux() if packet.size]
        return [(cue.pts / 1000, (cue.pts + cue.duration) / 1000, bytes(cue).decode()) for cue in cues]


@pytest.mark.parametrize("suffix", [".vtt", ".srt"])
def test_ffmpeg_reads_the_subtitles_back(clip, tmp_path, suffix):
    assert command([clip], output=tmp_path / f"a{suffix}") == 0
    assert read_subtitles(tmp_path / f"a{suffix}") == TIMELINE


@pytest.mark.parametrize(
    "suffix, expected",
    [
        (".vtt", "&lt;i&gt;a&amp;b {\\an8} 9 00:00:09,000 --&gt; 00:00:10,000"),
        (".srt", "‹i›a&b ｛＼an8｝ 9 00:00:09,000 --› 00:00:10,000"),
    ],
)
def test_a_caption_stays_text_in_subtitles(clip, tmp_path, suffix, expected):
    class Unruly(ColourNamer):
        def caption(self, photo, **options):
            caption = super().caption(photo, **options)
            return replace(caption, text="<i>a&b {\\an8}\n\n9\n00:00:09,000 --> 00:00:10,000")

    command([clip], Unruly(), output=tmp_path / f"a{suffix}")
    assert read_subtitles(tmp_path / f"a{suffix}") == [(0, 4.5, expected)]


def test_one_bad_video_costs_only_itself(clip, tmp_path, capsys):
    assert command([tmp_path / "gone.mp4", clip]) == 1
    bad, *rows = map(json.loads, capsys.readouterr().out.splitlines())
    assert "no such file" in bad["error"]
    assert [(row["start"], row["end"], row["caption"]) for row in rows] == TIMELINE
    assert command([clip], format="text") == 0
    assert capsys.readouterr().out.splitlines()[2] == "00:00:03.000\t00:00:04.500\tblue"


def test_several_videos_get_a_subtitle_file_each(clip, tmp_path):
    with pytest.raises(UsageError, match="folder"):
        command([clip, tmp_path / "gone.mp4"], format="srt")
    assert command([tmp_path / "gone.mp4", clip], format="srt", output=tmp_path / "out") == 1
    assert {path.name for path in (tmp_path / "out").iterdir()} == {".clip.srt.raincap", "clip.srt"}


def test_subtitles_warn_of_a_doubtful_caption(clip, capsys):
    class UnsureOfGreen(ColourNamer):
        def caption(self, photo, **options):
            caption = super().caption(photo, **options)
            return replace(caption, confidence=0.1 if caption.text == "green" else 0.9)

    assert command([clip], UnsureOfGreen(), format="vtt") == 0
    [warning] = capsys.readouterr().err.splitlines()
    assert "clip.mp4 at 00:00:02.000: low confidence (0.10)" in warning


def test_one_video_goes_into_a_new_folder_as_several_do(clip, tmp_path):
    assert command([clip], format="srt", output=tmp_path / "out") == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {".clip.srt.raincap", "clip.srt"}


@pytest.mark.parametrize("form", ["rtsp://{}/live", "HTTP://{}/a.mp4", "https://{}/snapshot.jpg", "rtmp://{}/live"])
def test_caption_sends_a_cameras_url_to_watch_without_repeating_it(form, capsys):
    with camera() as server:
        assert run_in_process("caption", form.format(f"admin:s3cret@{server.host}"), "--format", "jsonl") == 2
    out, err = capsys.readouterr()
    assert (out, server.connections) == ("", 0) and "raincap watch" in err and "s3cret" not in err


def test_a_folder_of_videos_says_how_to_name_them(clip, capsys):
    assert run_in_process("caption", clip.parent) == 2
    assert str(clip.parent / "*.mp4") in capsys.readouterr().err


def test_outputs_are_not_lost(clip, tmp_path):
    (older := tmp_path / "a.vtt").write_text("older")
    with pytest.raises(UsageError, match="already exists"):
        command([clip], output=older)
    with pytest.raises(UsageError, match="input"):
        command([clip], output=clip, overwrite=True)
    assert command([tmp_path / "gone.mp4"], output=older, overwrite=True) == 1
    assert older.read_text() == "older"


class Interrupted(ColourNamer):
    def __init__(self, after=2):
        super().__init__()
        self.after = after

    def caption(self, photo, **options):
        if len(self.photos) == self.after:
            raise KeyboardInterrupt
        return super().caption(photo, **options)


def test_an_interruption_keeps_the_finished_captions(clip, tmp_path):
    assert command([clip], Interrupted(), output=tmp_path / "a.srt") == 130
    assert read_subtitles(tmp_path / "a.srt") == TIMELINE[:1]


@pytest.mark.parametrize("name, suffix", [("a.mp4", ".vtt"), ("a.mkv", ".srt"), ("a.ts", ".txt")])
def test_a_resumed_recording_equals_an_unbroken_one(tmp_path, name, suffix):
    shots = [scene(RED)] * 12 + [scene(GREEN)] * 25 + [scene(BLUE)] * 3 + [scene(RED)] * 3
    video = write_clip(tmp_path / name, shots, [number * 0.334 for number in range(len(shots))])
    whole, broken, first, second = (
        tmp_path / f"whole{suffix}",
        tmp_path / f"broken{suffix}",
        ColourNamer(),
        ColourNamer(),
    )
    assert command([video], first, output=whole) == 0
    assert command([video], Interrupted(3), output=broken) == 130
    assert command([video], second, output=broken, resume=True) == 0
    assert broken.read_bytes() == whole.read_bytes()
    assert len(first.photos) == 4 and second.photos == first.photos[2:]
    assert command([video], Interrupted(0), output=broken, resume=True) == 0
    assert broken.read_bytes() == whole.read_bytes()


def test_resuming_mends_a_torn_row_and_tries_failed_videos_again(clip, tmp_path):
    late, output = tmp_path / "late.mp4", tmp_path / "a.jsonl"
    assert command([late, clip], output=output) == 1
    output.write_bytes(output.read_bytes()[:-20])
    late.write_bytes(clip.read_bytes())
    assert command([late, clip], output=output, resume=True) == 0
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    for video in (late, clip):
        assert [(row["start"], row["end"], row["caption"]) for row in rows if row["path"] == str(video)] == TIMELINE
    assert len(rows) == 6


def test_subtitles_are_not_resumed_with_another_video(clip, tmp_path):
    output, other = tmp_path / "a.srt", tmp_path / "other.mp4"
    other.write_bytes(clip.read_bytes())
    assert command([clip], output=output) == 0
    with pytest.raises(UsageError, match=r"holds the captions of .*clip\.mp4"):
        command([other], output=output, resume=True)
    assert read_subtitles(output) == TIMELINE


def test_a_recording_is_resumed_only_as_it_was_begun_and_by_one_run(clip, tmp_path):
    output = tmp_path / "a.vtt"
    command([clip], Interrupted(), output=output)
    before = output.read_bytes()
    for changes, cause in (({"zones": [(0, 0, 1, 0.5)]}, "zones"), ({"settings": {"model": "b"}}, "model")):
        with pytest.raises(UsageError, match=f"was made with {cause}"):
            command([clip], output=output, resume=True, **changes)
    with locked(output), pytest.raises(UsageError, match="another run"):
        command([clip], output=output, overwrite=True)
    with pytest.raises(UsageError, match="needs --output"):
        command([clip], resume=True)
    assert output.read_bytes() == before


@pytest.mark.parametrize(
    "options, count",
    [([], 2), (["--zone", "0.5,0,1,1"], 2), (["--zone", "0,0,0.5,1"], 1), (["--ignore", "0.6,0.3,1,1"], 1)],
)
def test_the_command_looks_for_changes_only_in_its_zones(tmp_path, monkeypatch, options, count):
    namer, arrival = ColourNamer(), scene(RED).copy()
    arrival[50:90, 100:120] = 0
    monkeypatch.setitem(vars(raincap), "load", lambda *_, **__: namer)
    assert run_in_process("caption", write_clip(tmp_path / "a.mp4", [scene(RED)] * 10 + [arrival] * 5), *options) == 0
    assert len(namer.photos) == count


@pytest.mark.parametrize(
    "options",
    ["--zone 0,0,1", "--zone left", "--zone 0,0,640,480", "--zone 1,0,0,1", "--ignore 0,0,1,1", "--sensitivity nan"],
)
def test_zones_and_sensitivity_are_checked(clip, options, capsys):
    assert run_in_process("caption", clip, *options.split()) == 2
    assert re.search("zone|sensitivity must", capsys.readouterr().err)


def test_the_command_captions_a_video_with_a_model(clip, tiny_model, capsys):
    assert run_in_process("caption", clip, "--model", tiny_model) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [0, *(row["end"] for row in rows)] == [*(row["start"] for row in rows), 4.5]
