"""Cameras on the network: refused logins, late starts, loosely formed MJPEG, and live HLS."""

import logging
import random
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from itertools import groupby, islice, pairwise, repeat
from urllib.parse import quote

import pytest
from clips import BLUE, GREEN, PASSWORD, RED, YELLOW, camera, jpeg, scene, write_clip
from conftest import until
from cryptography.hazmat.primitives import ciphers, padding
from fake_model import ColourNamer
from PIL import Image
from watchers import captions, process, watching

from raincap.cameras.sources import open_source, streams
from raincap.cameras.sources.samples import LoginRefused, SourceOptions
from raincap.video import VideoError, watch

LOGIN = f"admin:{quote(PASSWORD, safe='')}"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(streams, "FIRST_RETRY", 0.01)
    monkeypatch.setattr(streams, "LOGIN_PAUSES", (0.01, 0.01))
    monkeypatch.delenv("http_proxy", raising=False)


@contextmanager
def answering(answer):
    """`answer(path)` gives the status, the type, and the pieces of the body, which are sent one by one."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, kind, pieces = answer(self.path)
            with suppress(OSError):
                self.wfile.write(f"HTTP/1.0 {status} X\r\nContent-Type: {kind}\r\n\r\n".encode())
                for piece in pieces:
                    self.wfile.write(piece)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def samples_of(url, **options):
    return closing(open_source(url, SourceOptions(**{"every": 0.001, **options}), lambda _: None).samples())


def colour(sample):
    return ColourNamer().caption(sample.photo, method="matched").text


@pytest.mark.parametrize("scheme", ["http", "rtsp"])
def test_a_service_whose_only_camera_refuses_it_stays_up_and_says_why(scheme):
    with camera() as server, process(f"{scheme}://admin:wrong@{server.host}/video") as running:
        said = running.stderr.readline()
        time.sleep(1)  # Twice the first pause after any other failure.
        assert (running.poll(), server.requests) == (None, 2)  # The first asks how to log in.
    assert "401" in said and "check the password" in said and "15 minutes" in said


@pytest.mark.parametrize("address", ["http://{}/a.jpg", "http://{}/video", "rtsp://{}/video"])
def test_a_password_that_is_changed_while_it_runs_is_soon_left_alone(address, monkeypatch, caplog):
    with camera(repeat([RED] * 30)) as server, watching(address.format(f"{LOGIN}@{server.host}")) as rows:
        until(lambda: captions(rows))
        monkeypatch.setattr("clips.PASSWORD", "another")
        until(lambda: "trying again in 15 minutes" in caplog.text)
    assert caplog.text.count("check the password") == 3


@pytest.mark.parametrize(
    "status, kind, body",
    [
        (403, "text/html", b""),
        (200, "text/plain", b"Invalid Authority!"),
        (200, "image/jpeg", "密码错误".encode()),
        (200, "text/javascript", b'var check="0";\r\n'),
        (200, "text/xml", b"\xef\xbb\xbf<CGI_Result><result>-2</result></CGI_Result>"),
    ],
)
def test_other_ways_to_refuse_a_login_cost_one_try(status, kind, body):
    asked = []
    with (
        answering(lambda path: asked.append(path) or (status, kind, [body])) as host,
        samples_of(f"{host}/snap?pwd=wrong", retries=3) as samples,
        pytest.raises(LoginRefused, match="check the password"),
    ):
        next(samples)
    assert len(asked) == 1


def test_a_camera_that_refuses_now_and_then_is_kept():
    answers = iter([(200, "image/jpeg", [jpeg(RED)]), (200, "text/html", [b"busy"]), (401, "text/html", [])] * 9)
    with answering(lambda _: next(answers)) as host, samples_of(f"{host}/snap?pwd=right") as samples:
        assert [colour(sample) for sample in islice(samples, 4)] == ["red"] * 4


@pytest.mark.parametrize(
    "status, body", [(404, b""), (503, b""), (200, b""), (200, b"<p>Starting"), (200, b"#EXTM3U\n")]
)
def test_a_camera_that_is_still_starting_is_soon_tried_again(status, body, monkeypatch):
    pauses, answers = [], iter([(status, "text/html", [body])] * 9)
    monkeypatch.setattr(streams, "FIRST_RETRY", 0.5)
    with answering(lambda _: next(answers, (200, "image/jpeg", [jpeg(RED)]))) as host:
        source = open_source(f"{host}/live", SourceOptions(), lambda _: None)
        source.stopped.wait = pauses.append
        with closing(source.samples()) as samples:
            assert colour(next(samples)) == "red"
    assert len(pauses) == 9 and max(pauses) < 30


def test_an_rtsp_stream_that_is_not_there_yet_is_soon_tried_again(monkeypatch, caplog):
    with camera(repeat([RED] * 30)) as server:
        monkeypatch.setattr(server.RequestHandlerClass, "on_describe", lambda self, _: self.reply("404 Not Found"))
        with watching(f"rtsp://{LOGIN}@{server.host}/video") as rows:
            until(lambda: "404 Not Found; trying again in 0.02 s" in caplog.text)
            monkeypatch.undo()
            until(lambda: captions(rows))


def encoded(number, format="JPEG", **options):
    Image.fromarray(scene(number)).save(file := BytesIO(), format, **options)
    return file.getvalue()


def with_thumbnail(number):
    thumbnail = b"JFXX\0\x10" + jpeg(YELLOW)
    return b"\xff\xd8\xff\xe0" + (len(thumbnail) + 2).to_bytes(2) + thumbnail + jpeg(number)[2:]


MIXED, HEAD = "multipart/x-mixed-replace; boundary=next", b"--next\r\nContent-Type: image/jpeg\r\n\r\n"
FORMS = {
    "no length": (MIXED, lambda n: HEAD + jpeg(n) + b"\r\n"),
    "short length": (MIXED, lambda n: b"--next\r\nContent-Length: 9\r\n\r\n" + jpeg(n) + b"\r\n"),
    "long length": (MIXED, lambda n: b"--next\r\ncontent-length:999999\r\n\r\n" + jpeg(n) + b"\r\n"),
    "no headers": (MIXED, lambda n: b"--next\r\n\r\n" + jpeg(n) + b"\r\n"),
    "bare line feeds": (MIXED, lambda n: b"--next\nContent-type: image/jpg\n\n" + jpeg(n) + b"\n"),
    "no line before the boundary": (MIXED, lambda n: HEAD + jpeg(n)),
    "boundary last": (MIXED, lambda n: HEAD[8:] + jpeg(n) + b"\r\n--next\r\n"),
    "padding": (MIXED, lambda n: b"\r\n\r\n" + HEAD + jpeg(n) + bytes(999)),
    "other parts": (MIXED, lambda n: b"--next\r\nContent-Type: text/plain\r\n\r\nmotion\r\n" + HEAD + jpeg(n)),
    "dashes in the type": ('Multipart/X-Mixed-Replace;boundary="--next"', lambda n: HEAD + jpeg(n) + b"\r\n"),
    "another boundary": (MIXED, lambda n: b"--other" + HEAD[6:] + jpeg(n) + b"\r\n"),
    "another type": ("image/jpeg", lambda n: HEAD + jpeg(n) + b"\r\n"),
    "thumbnails": (MIXED, lambda n: HEAD + with_thumbnail(n) + b"\r\n"),
    "progressive": (MIXED, lambda n: HEAD + encoded(n, progressive=True) + b"\r\n"),
    "png": (MIXED, lambda n: HEAD.replace(b"jpeg", b"png") + encoded(n, "PNG") + b"\r\n"),
    "cut frames between": (MIXED, lambda n: HEAD + jpeg(YELLOW)[:-300] + b"\r\n" + HEAD + jpeg(n) + b"\r\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_loosely_formed_mjpeg_is_read_wherever_it_is_split(form):
    (kind, part), rng, seen = FORMS[form], random.Random(form), []
    body = b"".join(map(part, (RED, GREEN, BLUE)))

    def pieces():
        for start, end in pairwise([0, *sorted(rng.sample(range(len(body)), 12)), None]):
            yield body[start:end]
            time.sleep(0.002)

    with answering(lambda _: (200, kind, pieces())) as host, pytest.raises(VideoError, match="the stream ended"):
        seen.extend(open_source(host, SourceOptions(every=0.001, retries=0), lambda _: None).samples())
    namer = ColourNamer()
    frames = [Image.fromarray(picture) for sample in seen for picture in reversed(sample.burst)]
    assert list(dict.fromkeys(namer.caption(each, method="").text for each in frames)) == ["red", "green", "blue"]


@pytest.mark.parametrize("line", ["Max-Age : 0", "My camera", "Content-Length: -1", "Transfer-Encoding: identity"])
@pytest.mark.parametrize(
    "kind, body", [(MIXED, HEAD + jpeg(RED)), ("image/jpeg", jpeg(RED))], ids=["mjpeg", "snapshot"]
)
def test_a_header_that_a_browser_puts_up_with_costs_no_picture(line, kind, body):
    with answering(lambda _: (200, f"{kind}\r\n{line}", [body])) as host, samples_of(host, retries=0) as samples:
        assert colour(next(samples)) == "red"


def test_a_camera_cannot_have_a_file_read(tmp_path):
    (tmp_path / "a.jpg").write_bytes(jpeg(RED))
    redirect = 302, f"text/html\r\nLocation: file://localhost{tmp_path.as_posix()}/a.jpg", []
    with answering(lambda _: redirect) as host, samples_of(host, retries=0) as samples, pytest.raises(VideoError):
        next(samples)


def test_a_frame_of_mjpeg_does_not_wait_for_the_next():
    seen = threading.Event()

    def pieces():
        yield HEAD + (photo := with_thumbnail(RED))[: (cut := photo.index(b"\xff\xd9") + 2)]
        time.sleep(0.05)
        yield photo[cut:]
        seen.wait(60)

    with answering(lambda _: (200, MIXED, pieces())) as host, samples_of(host, retries=0) as samples:
        assert colour(next(samples)) == "red"
        seen.set()


@pytest.mark.parametrize("part", [HEAD + b"no signal\r\n", HEAD + jpeg(RED)[:-300]], ids=["text", "cut"])
def test_mjpeg_that_brings_no_whole_frame_counts_as_lost(part, monkeypatch, caplog):
    monkeypatch.setattr(streams, "TIMEOUT", 0.3)
    caplog.set_level(logging.ERROR)
    with (
        answering(lambda _: (200, MIXED, (time.sleep(0.01) or each for each in repeat(part)))) as host,
        samples_of(host, retries=0) as samples,
        pytest.raises(VideoError, match=r"no picture|cut off"),
    ):
        next(samples)


def test_live_hls_is_seen_from_its_newest_segment_on_at_the_pace_of_every(tmp_path):
    pictures = [scene(each) for each in (RED, GREEN, BLUE, *[YELLOW] * 12) for _ in range(3)]
    segment, asked = write_clip(tmp_path / "a.ts", pictures).read_bytes(), []
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:5\n" + b"".join(b"#EXTINF:4.5,\n%d.ts\n" % each for each in range(3))

    def answer(path):
        asked.append(path)
        return 200, "application/octet-stream", [segment if path.endswith(".ts") else playlist]

    with answering(answer) as host, samples_of(f"{host}/live.m3u8", every=0.25, retries=0) as samples:
        seen = list(islice(samples, 4))
    assert [name for name, _ in groupby(map(colour, seen))] == ["red", "green", "blue"]
    assert min(later.seconds - sample.seconds for sample, later in pairwise(seen)) > 0.15
    assert [path for path in asked if path.endswith(".ts")] == ["/2.ts"]


@pytest.mark.parametrize("iv", [None, bytes(range(16))], ids=["counted", "stated"])
def test_hls_with_encrypted_segments_is_read(iv, tmp_path):
    clip = write_clip(tmp_path / "a.ts", [scene(each) for each in (GREEN, RED) for _ in range(10)]).read_bytes()
    key, padder = random.Random(0).randbytes(16), padding.PKCS7(128).padder()
    cipher = ciphers.Cipher(ciphers.algorithms.AES(key), ciphers.modes.CBC(iv or (7).to_bytes(16)))
    tags = ["M3U", "-X-TARGETDURATION:2", "-X-MEDIA-SEQUENCE:7", '-X-KEY:METHOD=AES-128,URI="key"', "INF:2,\n7.ts"]
    tags[3] += f",IV=0x{iv.hex()}" if iv else ""
    with camera() as server:
        server.files["/live.m3u8"] = "".join(f"#EXT{tag}\n" for tag in [*tags, "-X-ENDLIST"]).encode()
        server.files |= {"/key": key, "/7.ts": cipher.encryptor().update(padder.update(clip) + padder.finalize())}
        with closing(watch(ColourNamer(), f"http://{LOGIN}@{server.host}/live.m3u8", retries=0)) as live:
            assert [next(live).text for _ in range(2)] == ["green", "red"]
