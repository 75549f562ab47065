"""A camera that FFmpeg reads: RTSP, or a webcam. It is decoded without pause, and reconnected when it drops."""

import errno
import logging
import math
import sys
import time
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

from raincap.cameras.sources.certificates import certificate_fault, trusted_file
from raincap.cameras.sources.samples import Event, Listener, Sample, Source, SourceOptions
from raincap.system.urls import check_url, public_name
from raincap.video.frames import Decoder, Frame, VideoError, import_av, open_container
from raincap.video.recordings import BURST_FRAMES, BURST_SECONDS

FIRST_RETRY, LONGEST_RETRY = 0.5, 30.0  # seconds
TIMEOUT = 15.0  # seconds of silence after which the connection counts as lost
MOST_LAG = 3.0  # seconds by which decoding may fall behind the camera
QUICK_START = {"analyzeduration": "1000000"}  # microseconds

_RTSP_ONLY = {
    "protocol_whitelist": "tcp,tls,udp,rtp",
    "format_whitelist": "rtsp,mpegts",
    "rtsp_flags": "prefer_tcp",  # Packets lost over UDP smear the picture.
}
_POLL = 0.01  # seconds
_REFUSALS = ("HTTPUnauthorizedError", "HTTPForbiddenError", "HTTPNotFoundError")

_log = logging.getLogger(__name__)


class Disconnected(Exception):
    """Its cause holds no secret. `refused` says that the same request would fail again."""

    def __init__(self, cause: str, *, refused: bool = False) -> None:
        super().__init__(cause)
        self.refused = refused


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
        while not self.stopped.is_set():
            self._heard = time.monotonic()
            try:
                for sample in self._connect():
                    if failures:
                        _log.warning("%s: connected", self.name)
                    if failures or not has_worked:
                        self._listener(Event("online", self.name))
                    failures, has_worked = 0, True
                    yield sample
                cause, refused = "the stream ended", False
            except Disconnected as error:
                cause, refused = str(error), error.refused
            if self.stopped.is_set():
                return
            # A wrong password will stay wrong, and cameras lock out those who keep trying it.
            if (refused and not has_worked) or (retries is not None and failures >= retries):
                raise VideoError(f"{self.name}: {cause}")
            pause = min(FIRST_RETRY * 2 ** min(failures, 20), LONGEST_RETRY)
            _log.warning("%s: %s; trying again in %g s", self.name, cause, pause)
            self._listener(Event("offline", self.name, {"cause": cause}))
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
        """A sample in each span of `every` seconds, and one of the last frames if they came after it."""
        recent: deque[tuple[float, Frame]] = deque(maxlen=BURST_FRAMES)
        every, span, unseen = self._options.every, None, False
        try:
            with open_container(input, options, timeout=TIMEOUT, **settings) as container:
                live = container.format.name != "hls"  # That comes many seconds at a time, so its own clock counts.
                for moment, frame in self._frames(container, live=live):
                    recent.append((moment, frame))
                    if not (unseen := moment // every == span):
                        yield self._sample(recent)
                        span = (time.monotonic() if live else moment) // every
            if unseen:
                yield self._sample(recent)
        except self._av.FFmpegError as error:
            raise self._disconnected(error, input) from None
        except VideoError as error:
            raise Disconnected(str(error).removeprefix(f"{self.name}: "), refused=True) from None

    def _sample(self, recent: deque[tuple[float, Frame]]) -> Sample:
        neighbours = (frame for moment, frame in reversed(recent) if 0 <= recent[-1][0] - moment <= BURST_SECONDS)
        return Sample(self.name, [frame.picture() for frame in neighbours])

    def _disconnected(self, error: Any, input: object) -> Disconnected:
        """Only the strerror of FFmpeg's error is safe: the rest holds the URL."""
        if time.monotonic() - self._heard >= TIMEOUT:  # For RTSP, FFmpeg calls this "invalid data".
            return Disconnected(f"no picture for {TIMEOUT:g} s")
        # FFmpeg reports a failed handshake as an I/O error, and on Windows as an unknown one.
        handshake = error.errno == errno.EIO or isinstance(error, self._av.error.UnknownError)
        checked = str(input).startswith("rtsps://") and not self._options.insecure
        if handshake and checked and (fault := certificate_fault(str(input), TIMEOUT)):
            return Disconnected(fault, refused=True)
        return Disconnected(error.strerror, refused="://" not in self._address or type(error).__name__ in _REFUSALS)

    def _frames(self, container: Any, *, live: bool) -> Iterator[tuple[float, Frame]]:
        """Each with the second at which it came, or unless `live` at which it is to be shown."""
        decoder, pace = Decoder(container, self.name), Pace(self.name)
        for packet in self._packets(container):
            if self.stopped.is_set():
                return
            ours = packet.stream.index == decoder.stream.index
            for frame in decoder.decode(packet) if ours and not (live and pace.skips(packet, time.monotonic())) else []:
                self._heard = time.monotonic()
                yield self._heard if live or frame.raw.time is None else frame.raw.time, frame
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
