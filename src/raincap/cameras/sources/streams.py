"""A camera that FFmpeg reads: RTSP, or a webcam. It is decoded without pause, and reconnected when it drops."""

import errno
import logging
import math
import random
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any

from raincap.cameras.sources.certificates import certificate_fault, trusted_file
from raincap.cameras.sources.samples import Event, Listener, LoginRefused, Sample, Source, SourceOptions
from raincap.system.urls import check_url, public_name
from raincap.video.frames import Decoder, Picture, VideoError, import_av, open_container
from raincap.video.recordings import BURST_FRAMES, BURST_SECONDS

FIRST_RETRY, LONGEST_RETRY = 0.5, 20.0  # seconds
LOGIN_PAUSES = (1.0, 60.0)  # seconds before a login that used to work is tried again; then it is given up
TIMEOUT = 15.0  # seconds of silence after which the connection counts as lost
MOST_LAG = 3.0  # seconds by which decoding may fall behind the camera
QUICK_START = {"analyzeduration": "1000000"}  # microseconds

_RTSP_ONLY = {
    "protocol_whitelist": "tcp,tls,udp,rtp",
    "format_whitelist": "rtsp,mpegts",
    "rtsp_flags": "prefer_tcp",  # Packets lost over UDP smear the picture.
}
_POLL = 0.01  # seconds
_CATCHING_UP = 0.8  # seconds in which a second of HLS is played, while more of it waits

Arrival = tuple[float, Callable[[], Picture | None]]  # a frame's second, and what decodes it unless it is damaged

_log = logging.getLogger(__name__)


class Disconnected(Exception):
    """Its cause holds no secret. `refused` says that the same request would fail again, as a 404 need not."""

    def __init__(self, cause: str, *, refused: bool = False) -> None:
        super().__init__(cause)
        self.refused = refused


class BadLogin(Disconnected):
    def __init__(self, answer: str) -> None:
        super().__init__(f"{answer}; check the password and the user name", refused=True)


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


class Stream(Source):
    def __init__(self, address: str, options: SourceOptions, listener: Listener) -> None:
        super().__init__(address, options, listener)
        self._av = import_av()
        self._heard = 0.0  # when the last frame came, or we began to connect

    @staticmethod
    def name_of(address: str) -> str:
        return public_name(address) if "://" in address else f"webcam {address.removeprefix('webcam:')}"

    def samples(self) -> Generator[Sample, None, None]:
        self._av.logging.set_level(None)  # FFmpeg's own messages quote URLs in full.
        failures, has_worked, retries = 0, False, self._options.retries
        login_pauses: list[float] = []
        while not self.stopped.is_set():
            self._heard, error = time.monotonic(), Disconnected("the stream ended")
            try:
                for sample in self._connect():
                    if failures:
                        _log.warning("%s: connected", self.name)
                    if failures or not has_worked:
                        self._listener(Event("online", self.name))
                    failures, has_worked, login_pauses = 0, True, list(LOGIN_PAUSES)
                    yield sample
            except Disconnected as caught:
                error = caught
            if self.stopped.is_set():
                return
            pause = min(FIRST_RETRY * 2 ** min(failures, 20), LONGEST_RETRY)
            if isinstance(error, BadLogin):
                if not login_pauses:
                    raise LoginRefused(f"{self.name}: {error}")
                pause = login_pauses.pop(0)
            if (error.refused and not has_worked) or (retries is not None and failures >= retries):
                raise VideoError(f"{self.name}: {error}")
            _log.warning("%s: %s; trying again in %g s", self.name, error, pause)
            self._listener(Event("offline", self.name, {"cause": str(error)}))
            self.stopped.wait(pause)
            failures += 1

    def _connect(self) -> Iterator[Sample]:
        """Read for as long as one connection lasts."""
        if "://" in self._address:
            tls = {"tls_verify": "0"} if self._options.insecure else {"tls_verify": "1", "ca_file": trusted_file()}
            url = check_url(self._address, ("rtsp", "rtsps"), self.name)
            return self._decode(url, _RTSP_ONLY | QUICK_START | tls)  # Also for rtsp://, which may redirect.
        device, format, options = _webcam(self._address.removeprefix("webcam:"))
        if format not in ",".join(self._av.formats_available).split(","):
            raise Disconnected(f"this build of PyAV cannot read webcams (it lacks {format})", refused=True)
        return self._decode(device, options, format=format)

    def _decode(self, input: Any, options: dict[str, str], **settings: Any) -> Iterator[Sample]:
        try:
            with open_container(input, options, timeout=TIMEOUT, **settings) as container:
                live = container.format.name != "hls"  # That comes many seconds at a time, so its own clock counts.
                for sample in self._sampled(self._frames(container, live=live), live=live):
                    shown = time.monotonic()
                    yield sample
                    if not live:  # All at once, most of a segment's samples would find no one ready for them.
                        self.stopped.wait(shown + _CATCHING_UP * min(self._options.every, 1) - time.monotonic())
        except self._av.FFmpegError as error:
            raise self._disconnected(error, input) from None
        except VideoError as error:
            raise Disconnected(str(error).removeprefix(f"{self.name}: ")) from None

    def _sampled(self, frames: Iterator[Arrival], *, live: bool = True) -> Iterator[Sample]:
        """A sample in each span of `every` seconds, and one of the last frames if they came after it."""
        recent: deque[Arrival] = deque(maxlen=BURST_FRAMES)
        every, span, unseen = self._options.every, None, False
        phase = random.random() * every * live  # So that cameras do not all want the model at the same instant.
        for moment, frame in frames:
            recent.append((moment, frame))
            if not (unseen := (moment + phase) // every == span):
                yield from self._sample(recent)
                span = ((time.monotonic() if live else moment) + phase) // every
        if unseen:
            yield from self._sample(recent)

    def _sample(self, recent: deque[Arrival]) -> Iterator[Sample]:
        neighbours = (frame() for moment, frame in reversed(recent) if 0 <= recent[-1][0] - moment <= BURST_SECONDS)
        if burst := [picture for picture in neighbours if picture is not None]:
            yield Sample(self.name, burst)

    def _disconnected(self, error: Any, input: object) -> Disconnected:
        """Only the strerror of FFmpeg's error is safe: the rest holds the URL."""
        if time.monotonic() - self._heard >= TIMEOUT:  # For RTSP, FFmpeg calls this "invalid data".
            return Disconnected(f"no picture for {TIMEOUT:g} s")
        # FFmpeg reports a failed handshake as an I/O error, and on Windows as an unknown one.
        handshake = error.errno == errno.EIO or isinstance(error, self._av.error.UnknownError)
        checked = str(input).startswith("rtsps://") and not self._options.insecure
        if handshake and checked and (fault := certificate_fault(str(input), TIMEOUT)):
            return Disconnected(fault, refused=True)
        if isinstance(error, self._av.error.HTTPUnauthorizedError | self._av.error.HTTPForbiddenError):
            return BadLogin(error.strerror)
        return Disconnected(error.strerror, refused="://" not in self._address)

    def _frames(self, container: Any, *, live: bool) -> Iterator[Arrival]:
        """Each with the second at which it came, or unless `live` at which it is to be shown."""
        decoder, pace = Decoder(container, self.name), Pace(self.name)
        for stream in [] if live else container.streams:  # Or else HLS fetches the sound and every other size too.
            if stream.index != decoder.stream.index:
                stream.discard = self._av.stream.Discard.all
        for packet in self._packets(container):
            if self.stopped.is_set():
                return
            ours = packet.stream.index == decoder.stream.index
            for frame in decoder.decode(packet) if ours and not (live and pace.skips(packet, time.monotonic())) else []:
                self._heard = time.monotonic()
                yield self._heard if live or frame.raw.time is None else frame.raw.time, frame.picture
            if time.monotonic() - self._heard > 2 * TIMEOUT:  # Sound can keep a dead picture connected.
                raise Disconnected(f"no picture for {2 * TIMEOUT:g} s")

    def _packets(self, container: Any) -> Iterator[Any]:
        """A Mac's webcam does not wait for its next frame: it answers "try again", which ends PyAV's loop."""
        while not self.stopped.is_set():
            try:
                yield from container.demux()
                return
            except self._av.error.BlockingIOError:
                if time.monotonic() - self._heard >= TIMEOUT:
                    raise
                self.stopped.wait(_POLL)
            except IndexError:  # PyAV, at the end of a connection in which a new stream began part way.
                return


def _webcam(device: str) -> tuple[str, str, dict[str, str]]:
    """FFmpeg's input, format and options for a number, a path on Linux, or a name on macOS and Windows."""
    if sys.platform == "darwin":
        return device, "avfoundation", {"framerate": "30"}
    if sys.platform == "win32":
        return f"video={device}", "dshow", {}
    return f"/dev/video{device}" if device.isdecimal() else device, "v4l2", {}
