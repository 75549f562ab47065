"""Made-up clips, and cameras on loopback."""

import base64
import socketserver
import ssl
import struct
import subprocess
import threading
from contextlib import contextmanager, suppress
from fractions import Fraction
from io import BytesIO

import av
import numpy as np
from conftest import draw_scene
from fake_model import ColourNamer
from PIL import Image

from raincap.video import caption_video

RED, GREEN, BLUE, YELLOW = range(4)
PASSWORD = "s3cret@pa:ss"


def scene(number):
    return np.asarray(draw_scene(number)[0].resize((128, 96)))


def jpeg(number):
    Image.fromarray(scene(number)).save(file := BytesIO(), "JPEG")
    return file.getvalue()


def timeline(path, captioner=None, **options):
    captions = caption_video(captioner or ColourNamer(), path, **options)
    return [(round(each.start, 2), round(each.end, 2), each.text) for each in captions]


def write_clip(path, pictures, times=None, *, codec="libx264", rotation=None, pixel_width=None, **options):
    """Ten frames a second, unless `times` gives each frame's."""
    with av.open(str(path), "w", **options) as clip:
        stream = clip.add_stream(codec, 10, options={"preset": "veryfast", "g": "10", "threads": "1"})
        stream.height, stream.width = pictures[0].shape[:2]
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if pixel_width:
            stream.codec_context.sample_aspect_ratio = pixel_width
        if rotation:
            stream.set_display_rotation(*rotation[:1], hflip=rotation[1])
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
            frame.pts, frame.time_base = round(times[number] * 1000) if times else number * 100, Fraction(1, 1000)
            clip.mux(stream.encode(frame))
        clip.mux(stream.encode())
    return path


class _Camera(socketserver.StreamRequestHandler):
    """Speaks enough HTTP and RTSP. Each viewer gets the next of `server.shows`, and is then hung up on."""

    def handle(self):
        self.server.connections += 1
        with suppress(OSError):
            while line := self.rfile.readline().decode():
                self.server.requests += 1
                verb, target, protocol = line.split()
                headers = dict(each.decode().strip().split(": ", 1) for each in iter(self.rfile.readline, b"\r\n"))
                self.head = protocol, headers.get("CSeq", 0)
                if headers.get("Authorization") != "Basic " + base64.b64encode(f"admin:{PASSWORD}".encode()).decode():
                    self.reply("401 Unauthorized", 'WWW-Authenticate: Basic realm="camera"', "Content-Length: 0")
                elif not getattr(self, f"on_{verb.lower()}")(target):
                    return

    def reply(self, status, *headers, body=b""):
        lines = [f"{self.head[0]} {status}", f"CSeq: {self.head[1]}", *headers, "", ""]
        self.wfile.write("\r\n".join(lines).encode() + body)
        return True

    def on_get(self, target):
        if target in self.server.files:
            self.reply("200 OK", f"Content-Length: {len(self.server.files[target])}", body=self.server.files[target])
            return
        show = next(self.server.shows, [])
        if target.endswith(".jpg"):
            photo = jpeg(show[0])
            self.reply("200 OK", "Content-Type: image/jpeg", f"Content-Length: {len(photo)}", body=photo)
            return
        self.reply("200 OK", "Content-Type: multipart/x-mixed-replace; boundary=next")
        for photo in map(jpeg, show):
            self.wfile.write(
                b"--next\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(photo), photo)
            )

    def on_options(self, target):
        return self.reply("200 OK", "Public: DESCRIBE, SETUP, PLAY")

    def on_describe(self, target):
        sdp = b"v=0\r\ns=camera\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=fmtp:96 packetization-mode=1\r\n"
        return self.reply("200 OK", "Content-Type: application/sdp", f"Content-Length: {len(sdp)}", body=sdp)

    def on_setup(self, target):
        return self.reply("200 OK", "Session: 1", "Transport: RTP/AVP/TCP;unicast;interleaved=0-1")

    def on_play(self, target):
        self.reply("200 OK", "Session: 1")
        codec, sequence = av.CodecContext.create("libx264", "w"), 0
        codec.width, codec.height, codec.pix_fmt, codec.time_base = 128, 96, "yuv420p", Fraction(1, 10)
        codec.options = {"preset": "ultrafast", "tune": "zerolatency", "x264-params": "slice-max-size=1200"}
        for step, number in enumerate(next(self.server.shows, [])):
            frame = av.VideoFrame.from_ndarray(scene(number), format="rgb24")
            frame.pts = step
            units = b"".join(map(bytes, codec.encode(frame))).split(b"\0\0\1")[1:]
            for place, unit in enumerate(units, 1):
                sequence += 1
                header = struct.pack(">BBHII", 128, 96 + 128 * (place == len(units)), sequence, step * 9000, 1)
                packet = header + unit.rstrip(b"\0")
                self.wfile.write(b"$\0" + struct.pack(">H", len(packet)) + packet)


def self_signed(stem, name="IP:127.0.0.1"):
    """A new certificate, with its key beside it."""
    options = f"-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN={stem.name}".split()
    files = ["-keyout", stem.with_suffix(".key"), "-out", stem.with_suffix(".pem")]
    command = ["openssl", "req", "-x509", *options, "-addext", f"subjectAltName={name}", *files]
    subprocess.run(command, check=True, capture_output=True)
    return stem.with_suffix(".pem")


@contextmanager
def camera(shows=(), certificate=None):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Camera) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.files, server.requests = {}, 0
        server.daemon_threads, server.shows, server.connections = True, iter(shows), 0
        server.host = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
