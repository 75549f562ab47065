import errno
import json
import logging
import os
import re
import shutil
import socket
import ssl
import threading
import time
import traceback
from contextlib import closing, nullcontext
from dataclasses import replace
from io import BytesIO
from itertools import repeat
from types import SimpleNamespace
from urllib.parse import quote

import av
import numpy as np
import pytest
from clips import BLUE, GREEN, PASSWORD, RED, YELLOW, camera, jpeg, scene, self_signed, write_clip
from conftest import run_in_process, until
from fake_model import ColourNamer
from PIL import Image
from watchers import captions, read_rows, receiver, watching

import raincap
from raincap.cameras import feeds
from raincap.cameras.sources import certificates, folders, name_among, streams
from raincap.cameras.sources.samples import SourceOptions
from raincap.video import VideoError, watch

LOGIN = f"admin:{quote(PASSWORD, safe='')}"

needs_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl on the PATH")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(streams, "FIRST_RETRY", 0.01)
    monkeypatch.setattr(folders, "POLL", 0.01)
    monkeypatch.delenv("http_proxy", raising=False)
    monkeypatch.setitem(vars(raincap), "load", lambda *_, **__: ColourNamer())


def shows_in_step(shows, go_on):
    """The camera keeps each later viewer waiting until the test has seen the show before."""
    for show in shows:
        yield show
        go_on.acquire(timeout=30)


@pytest.mark.parametrize("scheme, path", [("http", "video"), ("rtsp", "video"), ("http", "snapshot.jpg")])
def test_it_follows_a_camera_and_reconnects(scheme, path, caplog):
    go_on, frames = threading.Semaphore(0), 1 if path.endswith("jpg") else 30
    with camera(shows_in_step([[RED] * frames, [BLUE] * frames, [BLUE] * frames], go_on)) as server:
        url = f"{scheme}://{LOGIN}@{server.host}/{path}"
        with closing(watch(ColourNamer(), url, every=0.01, retries=3)) as live:
            first = next(live)
            go_on.release()
            assert (first.text, next(live).text) == ("red", "blue")
            go_on.release(2)
    assert first.source == f"{scheme}://***@{server.host}/{path}"
    assert ("trying again" in caplog.text) == (frames > 1) and "s3cret" not in caplog.text


def test_a_slow_reader_is_never_far_behind():
    go_on, all_read = threading.Semaphore(0), threading.Event()

    def shows():
        yield from shows_in_step([[RED] * 30], go_on)
        yield [GREEN, YELLOW] * 20 + [BLUE] * 2
        all_read.set()

    with camera(shows()) as server:
        url = f"http://{LOGIN}@{server.host}/video"
        with closing(watch(ColourNamer(), url, every=0.01, retries=3)) as live:
            assert next(live).text == "red"
            go_on.release()
            assert all_read.wait(30)
            assert "blue" in (next(live).text for _ in range(feeds.MOST_WAITING))


def decoded(cost, clock=1.0):
    """The delay of each frame that is decoded, of ten minutes at ten frames a second with a key frame in every ten."""
    pace, now, delays = streams.Pace("gate"), 0.0, []
    for number in range(6000):
        now = max(now, number / 10)
        if not pace.skips(SimpleNamespace(pts=number, time_base=clock / 10, is_keyframe=number % 10 == 0, size=1), now):
            now += cost
            delays.append(now - number / 10)
    return delays


@pytest.mark.parametrize("cost", [0.11, 0.2, 0.4])
def test_a_processor_too_slow_for_a_stream_skips_frames_and_stays_near_the_present(cost, caplog):
    delays = decoded(cost)
    assert max(delays) < streams.MOST_LAG + 10 * cost and len(delays) > 0.9 * 600 / cost
    assert caplog.text.count("gate: decoding falls behind") == 1


@pytest.mark.parametrize("clock, least", [(1, 6000), (1.5, 6000), (0.99, 5980), (0.4, 5000)])
def test_a_cameras_wrong_clock_costs_few_frames(clock, least):
    assert len(decoded(0.01, clock)) >= least


def test_motion_jpeg_whose_times_are_only_guessed_loses_no_frame_and_gets_no_warning(caplog):
    pace, arrivals = streams.Pace("gate"), np.cumsum(np.random.default_rng(0).exponential(0.1, 6000))
    packets = (SimpleNamespace(pts=number, time_base=1 / 25, is_keyframe=True) for number in range(6000))
    assert not any(map(pace.skips, packets, arrivals)) and not caplog.text


@pytest.mark.parametrize("scheme", ["http", "rtsp"])
def test_a_wrong_password_stops_it_and_is_never_shown(scheme, caplog, capfd):
    caplog.set_level(logging.DEBUG, logger="libav")
    av.logging.set_level(av.logging.DEBUG)
    with camera() as server:
        url = f"{scheme}://admin:s3cret@{server.host}/video?pwd=s3cret"
        with pytest.raises(VideoError, match="401") as raised:
            next(watch(ColourNamer(), url, retries=1))
    assert "s3cret" not in "".join([*traceback.format_exception(raised.value), caplog.text, *capfd.readouterr()])
    assert "trying again" not in caplog.text


@pytest.mark.parametrize("listening, cause", [(False, "refused"), (True, "no picture for")])
def test_it_gives_up_on_a_dead_or_silent_camera_when_asked(listening, cause, monkeypatch, caplog, capfd):
    monkeypatch.setattr(streams, "TIMEOUT", 0.2 if listening else 15)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        assert run_in_process("watch", f"rtsp://admin:s3cret@127.0.0.1:{port.getsockname()[1]}/", "--retries", 2) == 1
    said = capfd.readouterr().err
    assert cause in said and "s3cret" not in said + caplog.text
    assert caplog.text.count("trying again") == 2


@needs_openssl
@pytest.mark.parametrize("scheme", ["https", "rtsps"])
@pytest.mark.parametrize(
    "name, trusted, options, cause",
    [
        ("IP:127.0.0.1", "camera.pem", [], None),
        ("IP:127.0.0.1", "other.pem", ["--insecure"], None),
        ("IP:127.0.0.1", "other.pem", [], "self.signed.*--insecure"),
        ("IP:127.0.0.1", "missing.pem", [], "self.signed"),
        ("IP:127.0.0.1", "camera.key", [], "camera.key holds no certificate"),
        ("DNS:gate.example", "camera.pem", [], "mismatch"),
    ],
)
def test_certificates_are_checked(scheme, name, trusted, options, cause, tmp_path, monkeypatch, capfd, caplog):
    self_signed(tmp_path / "other")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / trusted))
    with camera([[RED] * 30], self_signed(tmp_path / "camera", name)) as server:
        url = f"{scheme}://{LOGIN}@{server.host}/video"
        status = run_in_process("watch", url, "--count", 1, "--retries", 1, "--every", 0.01, *options)
    out, err = capfd.readouterr()
    if cause:
        assert (status, out, server.requests, caplog.text) == (1, "", 0, "")
        assert re.search(cause, err) and "s3cret" not in err
    else:
        assert (status, json.loads(out)["caption"]) == (0, "red")


@needs_openssl
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_hls_is_seen_within_its_segments(scheme, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate := self_signed(tmp_path / "camera")))
    clip = write_clip(tmp_path / "0.ts", [scene(colour) for colour in (GREEN, RED, BLUE) for _ in range(10)])
    with camera(certificate=certificate if scheme == "https" else None) as server:
        server.files["/live.m3u8"] = b"#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1000\nsmall/live.m3u8\n"
        server.files["/small/live.m3u8"] = b"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n0.ts\n#EXT-X-ENDLIST\n"
        server.files["/small/0.ts"] = clip.read_bytes()
        with closing(watch(ColourNamer(), f"{scheme}://{LOGIN}@{server.host}/live.m3u8", retries=0)) as live:
            assert [next(live).text for _ in range(3)] == ["green", "red", "blue"]


def test_mistyped_sources_keep_their_passwords(capfd):
    with camera() as server:
        rest = f"admin:s3cret@{server.host}/video"
        for arguments in ([f"rtps://{rest}"], [f"rtsp:/{rest}"], [rest], [f"rtsp://{rest}"] * 2):
            assert run_in_process("watch", *arguments) in (1, 2)
            assert "raincap: " in (said := capfd.readouterr().err) and "s3cret" not in said
        assert server.connections == 0


def test_a_missing_webcam_is_an_error(tmp_path, capsys):
    assert run_in_process("watch", f"webcam:{tmp_path}/unplugged") == 1
    assert "unplugged: " in capsys.readouterr().err


def test_a_webcam_that_has_no_frame_yet_is_asked_again(tmp_path, monkeypatch):
    class Impatient:
        """Answers EAGAIN before every packet, as FFmpeg's AVFoundation device does between frames."""

        def __init__(self, container):
            self.format, self.streams, self.packets = container.format, container.streams, container.demux()

        def demux(self):
            if packet := next(self.packets, None):
                yield packet
            raise av.error.BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")

    monkeypatch.setattr(streams, "TIMEOUT", 1)
    monkeypatch.setattr(streams, "_webcam", lambda device: (device, "avi", {}))
    with av.open(str(write_clip(tmp_path / "a.avi", [scene(RED)] * 3 + [scene(BLUE)], codec="mjpeg"))) as clip:
        monkeypatch.setattr(streams, "open_container", lambda *_, **__: nullcontext(Impatient(clip)))
        namer, seen = ColourNamer(), []
        with pytest.raises(VideoError, match="no picture for 1 s"):
            seen.extend(streams.Stream("0", SourceOptions(every=0.001, retries=0), lambda _: None).samples())
    assert namer.caption(seen[-1].photo, method="matched").text == "blue"


@needs_openssl
def test_on_windows_a_certificate_is_judged_by_the_systems_store(tmp_path, monkeypatch):
    certificate, store = self_signed(tmp_path / "camera"), [(b"unreadable", "x509_asn", True)]
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setattr(certificates, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(ssl, "enum_certificates", lambda _: store, raising=False)
    with camera(certificate=certificate) as server:
        assert "certutil" in certificates.certificate_fault(f"rtsps://{server.host}/", 5)
        store.append((ssl.PEM_cert_to_DER_cert(certificate.read_text()), "x509_asn", True))
        assert certificates.certificate_fault(f"rtsps://{server.host}/", 5) is None


def put(path, content, second):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    os.utime(path, (second, second))


def test_a_folder_gives_each_whole_file_once(tmp_path):
    put(tmp_path / "z.jpg", jpeg(RED), 1000)
    put(tmp_path / "today" / "a.jpg", jpeg(GREEN), 2000)
    put(tmp_path / "half.jpg", jpeg(BLUE)[:1200], 3000)
    put(tmp_path / "upload.jpg.part", jpeg(RED), 5000)
    with closing(watch(ColourNamer(), tmp_path, every=0.01)) as live:
        assert next(live).source == str(tmp_path / "today" / "a.jpg")
        put(tmp_path / "half.jpg", jpeg(BLUE), 3001)
        assert next(live).text == "blue"
        put(tmp_path / "half.jpg", jpeg(RED), 10)  # The same name again, from a camera whose clock was reset.
        assert next(live).text == "red"


def test_a_file_that_stays_broken_is_reported_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(folders, "PATIENCE", 0)
    put(tmp_path / "broken.jpg", jpeg(RED)[:1200], 1000)
    with watching(tmp_path) as rows:
        until(lambda: rows)
        put(tmp_path / "good.jpg", jpeg(RED), 2000)
        until(lambda: captions(rows))
    assert caplog.text.count("broken.jpg: ") == 1


def test_python_notices_rain_setting_in_on_a_still_scene():
    class Wetter(ColourNamer):
        def caption(self, photo, **options):
            return replace(super().caption(photo, **options), text="rain" if len(self.photos) > 2 else "dry")

    with camera(repeat([RED])) as server:
        url = f"http://{LOGIN}@{server.host}/a.jpg"
        with closing(watch(Wetter(), url, every=0.01, refresh=0.01)) as live:
            assert [next(live).text, next(live).text] == ["dry", "rain"]


@pytest.mark.parametrize("options", [{"when": "flood"}, {"evry": 1}, {"every": 0}, {"retries": -1}])
def test_python_refuses_options_that_it_would_not_heed(options, tmp_path):
    with pytest.raises(raincap.UsageError):
        next(watch(ColourNamer(), tmp_path, **options))


@pytest.mark.parametrize("scheme", ["http", "rtsp"])
@pytest.mark.parametrize("password", ["my s3cret word", "s3cret\t[é]+@ x"])
def test_a_password_with_odd_characters_in_the_variable_works_and_is_not_shown(scheme, password, monkeypatch, capfd):
    monkeypatch.setattr("clips.PASSWORD", password)
    with camera(repeat([RED] * 30)) as server:
        for given, status in ((password, 0), (password + " wrong", 1)):
            monkeypatch.setenv("RAINCAP_SOURCE", f"{scheme}://admin:{given}@{server.host}/video\n")
            assert run_in_process("watch", "--count", 1) == status
            said = "".join(capfd.readouterr())
            assert f"{scheme}://***@{server.host}/video" in said and "s3cret" not in said


def test_a_token_in_the_path_is_shown_nowhere_and_the_state_kept_under_it_goes_on(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    token, output = "5nPr7RCmueGTKMP7", tmp_path / "rows.jsonl"
    with camera(repeat([BLUE])) as server, receiver() as phone:
        old = f"http://***@{server.host}/{token}/a.jpg"
        post = json.dumps({"time": "noon", "source": old, "camera": old, "message": f"{old} (flood): blue"})
        state = {
            "cameras": {old: {"away_since": None, "rules": [["flood", "flood", True, True, 1.0]]}},
            "outbox": {"a1": [time.time(), post, False]},
        }
        (tmp_path / ".rows.jsonl.state").write_text(f'{{"format_version": 1}}\n{json.dumps(state)}\n')
        url, other = old.replace("***", LOGIN), f"http://{LOGIN}@{server.host}/{token[::-1]}/a.jpg"
        with watching(other, url, when="flood", output=output, save=tmp_path, webhook=f"http://{phone.host}"):
            until(lambda: len(captions(read_rows(output))) == 2 and len(phone.posts) == 2)
    names = [name_among(each, [url, other]) for each in (url, other)]
    assert [post["message"] for post in phone.posts] == [f"{name} (flood): blue" for name in names]
    kept = [f"{file} {file.read_bytes()}" for file in tmp_path.rglob("*") if file.is_file()]
    said = f"{kept} {phone.posts} {caplog.text}".lower()
    assert token.lower() not in said and token[::-1].lower() not in said


@needs_openssl
@pytest.mark.parametrize("path", ["/a.jpg?size=1", "/a.cgi?name=a.jpg", "/a*.jpg", "/a%40d.jpg"])
@pytest.mark.parametrize("trusted", ["camera.pem", "other.pem"])
def test_a_snapshot_s_certificate_is_checked_whatever_its_name(path, trusted, tmp_path, monkeypatch):
    self_signed(tmp_path / "other")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / trusted))
    with camera(certificate=self_signed(tmp_path / "camera")) as server:
        server.files[path] = jpeg(RED)
        status = run_in_process("watch", f"https://{LOGIN}@{server.host}{path}", "--count", 1)
    assert (status, bool(server.requests)) == ((0, True) if trusted == "camera.pem" else (1, False))


@needs_openssl
@pytest.mark.parametrize("part", ["0.ts", "inner.m3u8"])
def test_the_certificate_of_every_part_of_hls_is_checked(part, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(trusted := self_signed(tmp_path / "camera")))
    entry = "#EXT-X-TARGETDURATION:2\n#EXTINF:2," if part == "0.ts" else "#EXT-X-STREAM-INF:BANDWIDTH=1000"
    with camera(certificate=trusted) as server, camera(certificate=self_signed(tmp_path / "other")) as other:
        server.files["/live"] = f"#EXTM3U\n{entry}\nhttps://{other.host}/{part}\n".encode()
        with pytest.raises(VideoError, match="not trusted"):
            next(watch(ColourNamer(), f"https://{LOGIN}@{server.host}/live", retries=0))
    assert other.requests == 0


def test_a_snapshot_is_read_as_a_photo_and_a_cut_one_is_passed_over(caplog):
    Image.fromarray(scene(BLUE)).save(webp := BytesIO(), "WEBP")
    with camera() as server:
        server.files["/picture"] = jpeg(RED)[:-300]
        with watching(f"http://{LOGIN}@{server.host}/picture") as rows:
            until(lambda: "passed over a snapshot: damaged or cut off" in caplog.text)
            server.files["/picture"] = webp.getvalue()
            until(lambda: rows)
    assert [row.get("caption") for row in rows] == ["blue"]


def test_a_login_that_is_refused_in_words_is_not_tried_again():
    with camera() as server, pytest.raises(VideoError, match="check the password"):
        server.files["/api"] = b'[{"error": "login failed"}]'
        next(watch(ColourNamer(), f"http://{LOGIN}@{server.host}/api"))
    assert server.requests == 2  # The first asks how to log in.


def test_the_command_captions_the_end_of_a_folders_newest_clip(tmp_path, monkeypatch, capsys):
    put(tmp_path / "older.jpg", jpeg(GREEN), 1000)
    clip = write_clip(tmp_path / "clip.mp4", [scene(RED)] * 10 + [scene(BLUE)] * 3)
    monkeypatch.setenv("RAINCAP_SOURCE", str(tmp_path))
    assert run_in_process("watch", "--count", 1) == 0
    row = json.loads(capsys.readouterr().out)
    assert (row["source"], row["caption"]) == (str(clip), "blue")
