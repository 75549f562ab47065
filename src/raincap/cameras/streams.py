"""A network camera or a webcam. A thread decodes it without pause and keeps only the newest frames."""

import errno
import logging
import math
import socket
import ssl
import sys
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any
from urllib.parse import urlsplit

from raincap.cameras.sources import Glimpse, Listener, Notice, unheard
from raincap.errors import import_extra
from raincap.system.urls import check_url, public_name
from raincap.video.frames import SELF_CONTAINED, Decoder, Frame, VideoError, import_av, open_container
from raincap.video.recordings import BURST_FRAMES, BURST_SECONDS

SCHEMES = ("rtsp", "rtsps", "http", "https")
FIRST_RETRY, LONGEST_RETRY = 0.5, 30.0  # seconds
TIMEOUT = 15.0  # seconds of silence after which the connection counts as lost
MOST_LAG = 3.0  # seconds by which decoding may fall behind the camera

_NETWORK_ONLY = {
    "protocol_whitelist": "http,https,httpproxy,tcp,tls,udp,rtp,crypto",
    "format_whitelist": f"{SELF_CONTAINED},rtsp,hls,mpjpeg,image2,png_pipe,aac",
    "rtsp_flags": "prefer_tcp",  # Packets lost over UDP smear the picture.
    "analyzeduration": "1000000",  # microseconds
}
_PORTS = {"https": 443, "rtsps": 322}
_POLL = 0.01  # seconds
_REFUSALS = ("HTTPUnauthorizedError", "HTTPForbiddenError", "HTTPNotFoundError")

_log = logging.getLogger(__name__)


class Pace:
    """While decoding is behind the camera, only key frames are decoded. Or else the delay would grow without end."""

    def __init__(self, name: str) -> None:
        self._name, self._skipped, self._warned = name, False, False
        self._on_time = math.inf  # our clock less the camera's, for the packet that came soonest
        self._lag = 0.0  # at the last key frame

    def skips(self, packet: Any, now: float) -> bool:
        if not packet.is_keyframe or packet.pts is None:
            skipped = self._lag > MOST_LAG and packet.size > 0
            self._skipped |= skipped
            return skipped
        offset = now - float(packet.pts * packet.time_base)
        if MOST_LAG < self._lag <= offset - self._on_time:  # Skipping gained nothing, so the camera's clock is slow.
            self._on_time = offset
        elif self._lag > MOST_LAG and self._skipped and not self._warned:
            self._warned = True
            _log.warning("%s: decoding falls behind, so frames are skipped; try its smaller stream", self._name)
        self._on_time = min(self._on_time, offset)
        self._lag = offset - self._on_time
        return False


class Stream:
    def __init__(self, address: str, name: str, format: str | None, options: dict[str, str]) -> None:
        self.name = name
        self.listener: Listener = unheard  # It is called from the reading thread.
        self._address, self._format, self._options = address, format, options
        self._av = import_av()
        self._recent: deque[tuple[float, Frame]] = deque(maxlen=BURST_FRAMES)
        self._lock = threading.Lock()
        self._news, self._stop = threading.Event(), threading.Event()
        self._received, self._heard = 0, 0.0  # frames so far, and when the last came or we began to connect
        self._online = False
        self._failure: Exception | None = None

    @classmethod
    def at_url(cls, url: str, *, verify: bool = True) -> "Stream":
        return cls(
            check_url(url, SCHEMES, public_name(url)),
            public_name(url),
            None,
            _NETWORK_ONLY | tls_options(verify=verify),
        )

    @classmethod
    def of_webcam(cls, device: str) -> "Stream":
        """`device` is a number, a path on Linux, or a name on macOS and Windows."""
        name = f"webcam {device}"
        if sys.platform == "darwin":
            return cls(device, name, "avfoundation", {"framerate": "30"})
        if sys.platform == "win32":
            return cls(f"video={device}", name, "dshow", {})
        return cls(f"/dev/video{device}" if device.isdecimal() else device, name, "v4l2", {})

    def close(self) -> None:
        """Make `glimpses` end. Any thread may call it."""
        self._stop.set()

    def glimpses(self, every: float, retries: int | None) -> Generator[Glimpse, None, None]:
        """Yield the newest frames when asked, but at most once in `every` seconds, and never the same ones twice."""
        self._av.logging.set_level(None)  # FFmpeg's own messages quote URLs in full.
        reader = threading.Thread(target=self._read, args=(every, retries), name="raincap-stream", daemon=True)
        reader.start()
        try:
            while not self._stop.is_set():
                if not self._news.wait(0.2):
                    if self._failure and not self._news.is_set():
                        raise self._failure
                    continue
                with self._lock:
                    recent = list(reversed(self._recent))
                    self._news.clear()
                newest, due = recent[0][0], time.monotonic() + every
                burst = [frame.picture() for arrived, frame in recent if 0 <= newest - arrived <= BURST_SECONDS]
                yield Glimpse(datetime.fromtimestamp(newest).astimezone(), self.name, burst)
                self._stop.wait(due - time.monotonic())
        finally:
            self._stop.set()
            reader.join(1)

    def _read(self, every: float, retries: int | None) -> None:
        try:
            self._stay_connected(every, retries)
        except Exception as error:  # It belongs to the thread that waits for frames.
            self._failure = error

    def _stay_connected(self, every: float, retries: int | None) -> None:
        failures, pause = 0, FIRST_RETRY
        while not self._stop.is_set():
            before = self._received
            cause, refused = self._connect(again=failures > 0)
            if self._stop.is_set():
                return
            if self._received > before:
                failures, pause = 0, FIRST_RETRY
            if cause is None and self._received == before + 1:  # The URL gives one snapshot for each request.
                self._stop.wait(every)
                continue
            cause = cause or "the stream ended"
            message = f"{self.name}: {cause}"
            # A wrong password will stay wrong, and cameras lock out those who keep trying it.
            if (refused and not self._received) or (retries is not None and failures >= retries):
                raise VideoError(message)
            _log.warning("%s; trying again in %g s", message, pause)
            self._online = False
            self.listener(Notice("offline", self.name, {"cause": cause}))
            self._stop.wait(pause)
            failures, pause = failures + 1, min(2 * pause, LONGEST_RETRY)

    def _connect(self, *, again: bool) -> tuple[str | None, bool]:
        """Read for as long as one connection lasts. Returns what went wrong, and whether the camera refused us."""
        if self._format and self._format not in ",".join(self._av.formats_available).split(","):
            return f"this build of PyAV cannot read webcams (it lacks {self._format})", True
        self._heard = time.monotonic()
        try:
            with open_container(self._address, self._options, format=self._format, timeout=TIMEOUT) as container:
                if again:
                    _log.warning("%s: connected", self.name)
                return self._receive(container), False
        except self._av.FFmpegError as error:  # Only its strerror is safe: the error itself holds the URL.
            if time.monotonic() - self._heard >= TIMEOUT:  # For RTSP, FFmpeg calls this "invalid data".
                return f"no picture for {TIMEOUT:g} s", False
            # FFmpeg reports a failed handshake as an I/O error, and on Windows as an unknown one.
            handshake = error.errno == errno.EIO or isinstance(error, self._av.error.UnknownError)
            checked = handshake and self._options.get("tls_verify") == "1"
            if checked and (fault := certificate_fault(self._address, TIMEOUT)):
                return fault, True
            return error.strerror, self._format is not None or type(error).__name__ in _REFUSALS
        except VideoError as error:
            return str(error).removeprefix(f"{self.name}: "), True
        except IndexError:  # PyAV, at the end of a connection in which a new stream began part way.
            return None, False

    def _receive(self, container: Any) -> str | None:
        decoder, pace = Decoder(container, self.name), Pace(self.name)
        live = container.format.name != "hls"  # That comes seconds at a time, and so always seems to be behind.
        for packet in self._packets(container):
            if self._stop.is_set():
                break
            ours = packet.stream.index == decoder.stream.index
            for frame in decoder.decode(packet) if ours and not (live and pace.skips(packet, time.monotonic())) else []:
                if not self._online:
                    self._online = True
                    self.listener(Notice("online", self.name))
                with self._lock:
                    self._recent.append((time.time(), frame))
                    self._received += 1
                    self._news.set()
                self._heard = time.monotonic()
            if time.monotonic() - self._heard > 2 * TIMEOUT:  # Sound can keep a dead picture connected.
                return f"no picture for {2 * TIMEOUT:g} s"
        return None

    def _packets(self, container: Any) -> Iterator[Any]:
        """A Mac's webcam does not wait for its next frame: it answers "try again", which ends PyAV's loop."""
        while not self._stop.is_set():
            try:
                yield from container.demux()
                return
            except self._av.error.BlockingIOError:
                if time.monotonic() - self._heard >= TIMEOUT:
                    raise
                self._stop.wait(_POLL)


def tls_options(*, verify: bool) -> dict[str, str]:
    """FFmpeg checks certificates only when asked. These are for every URL, since a plain one may redirect."""
    return {"tls_verify": "1", "ca_file": _trusted()} if verify else {"tls_verify": "0"}


def certificate_fault(url: str, timeout: float) -> str | None:
    """Why the certificate at `url` is not trusted, which FFmpeg does not say. It sends no password."""
    scheme = url.partition("://")[0]
    if scheme not in _PORTS:
        return None
    place, context = urlsplit(url), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if sys.platform == "win32":  # FFmpeg leaves the check to Schannel, which reads no file of certificates.
        remedy = "Add it to Windows' trusted roots with `certutil -user -addstore Root FILE` (not SSL_CERT_FILE)"
        for certificate, _, _ in ssl.enum_certificates("ROOT"):
            with suppress(ssl.SSLError):  # The store holds some that OpenSSL cannot parse.
                context.load_verify_locations(cadata=certificate)
    else:
        remedy = "Set SSL_CERT_FILE to a certificate that you trust"
        try:
            context.load_verify_locations(_trusted())
        except OSError:
            return f"{_trusted()} holds no certificate in PEM format"
    try:
        with socket.create_connection((place.hostname, place.port or _PORTS[scheme]), timeout) as connection:
            context.wrap_socket(connection, server_hostname=place.hostname).close()
    except ssl.SSLCertVerificationError as error:
        return f"its certificate is not trusted ({error.verify_message.rstrip('.')}). {remedy}, or pass --insecure"
    except (OSError, UnicodeError):
        pass  # FFmpeg's own message will do.
    return None


def _trusted() -> str:
    """SSL_CERT_FILE, or the system's list. PyAV's FFmpeg would look only where the system that built it kept one."""
    return ssl.get_default_verify_paths().cafile or import_extra("certifi", "video", "Watching a stream").where()
