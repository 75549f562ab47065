"""A camera over HTTP: snapshots, MJPEG, HLS or any other video.

FFmpeg only decodes what is fetched here. Left to itself, it checks the certificate of its first connection alone.
"""

import io
import logging
import ssl
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from raincap.cameras.sources import streams
from raincap.cameras.sources.certificates import explain, tls_context
from raincap.cameras.sources.samples import Sample, burst_of
from raincap.cameras.sources.streams import QUICK_START, Disconnected, Stream
from raincap.errors import ImageError, import_extra
from raincap.media.file_types import HEADER_BYTES, identify
from raincap.system.urls import check_url, login, without_secrets
from raincap.video.frames import SELF_CONTAINED

LARGEST = 100_000_000  # bytes of a snapshot, a playlist or a segment

_NO_NETWORK = {
    "protocol_whitelist": "none",
    "format_whitelist": f"{SELF_CONTAINED},hls,mpjpeg,aac",
    "http_persistent": "0",  # These two would have HLS use FFmpeg's own connections.
    "http_multiple": "0",
}
_REFUSALS = (401, 403, 404)

_log = logging.getLogger(__name__)


def _hide_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_secrets(record.getMessage()), ()
    return True


logging.getLogger("httpx2").addFilter(_hide_secrets)  # It logs each URL, for a program that turns on INFO.


class HttpStream(Stream):
    def _connect(self) -> Iterator[Sample]:
        """The answer tells what kind of camera it is. One that gives a snapshot is asked again and again."""
        url = check_url(self._address, ("http", "https"), self.name)
        with closing(Session(url, insecure=self._options.insecure)) as session:
            while not self.stopped.is_set():
                due = time.monotonic() + self._options.every
                with session.get(session.url) as body:
                    if not body.is_photo:
                        yield from self._video(body, session)
                        return
                    sample = self._snapshot(body)
                if sample:
                    yield sample
                self.stopped.wait(due - time.monotonic())

    def _snapshot(self, body: "Body") -> Sample | None:
        """A damaged one is passed over, unless no whole one has come for long."""
        try:
            sample = Sample(self.name, burst_of(body.whole()))
        except (ImageError, Disconnected) as error:
            cause = str(error).removeprefix("<bytes>: ")
            if time.monotonic() - self._heard >= max(streams.TIMEOUT, 3 * self._options.every):
                raise Disconnected(cause) from None
            _log.warning("%s: passed over a snapshot: %s", self.name, cause)
            return None
        self._heard = time.monotonic()
        return sample

    def _video(self, body: "Body", session: "Session") -> Iterator[Sample]:
        start = body.start.removeprefix(b"\xef\xbb\xbf").lstrip()
        if start.startswith((b"<", b"{", b"[")):  # Some cameras answer a wrong password so, with status 200.
            raise Disconnected("it answers with text, not a picture; check the password and the path", refused=True)
        format = "hls" if start.startswith(b"#EXTM3U") else "mpjpeg" if "multipart" in body.type else None
        try:
            yield from self._decode(body, _NO_NETWORK | QUICK_START, format=format, io_open=session.open_part)
        except Disconnected as error:
            raise session.failure or error from None
        if session.failure:
            raise session.failure


class Session:
    """The requests of one connection. The login goes only to the camera itself, and only once it asks."""

    def __init__(self, url: str, *, insecure: bool) -> None:
        self._httpx = httpx = import_extra("httpx2", "video", "Watching a camera over HTTP")
        self.failure: Disconnected | None = None  # An exception cannot pass through FFmpeg, so it waits here.
        self._login, self._auth = login(url), None
        with self.guarded():
            self.url = httpx.URL(url).copy_with(username=None, password=None)
            verify = False if insecure else tls_context()
            self._client = httpx.Client(verify=verify, timeout=streams.TIMEOUT, follow_redirects=True)

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def get(self, url: Any, headers: dict[str, str] | None = None) -> Iterator["Body"]:
        with self.guarded():
            request = self._client.build_request("GET", url, headers=headers)
            ours = (request.url.scheme, request.url.netloc) == (self.url.scheme, self.url.netloc)
            response = self._client.send(request, auth=self._auth if ours else None, stream=True)
            if response.status_code == 401 and ours and self._login and not self._auth:
                response.close()
                digest = "digest " in response.headers.get("WWW-Authenticate", "").lower()
                self._auth = (self._httpx.DigestAuth if digest else self._httpx.BasicAuth)(*self._login)
                response = self._client.send(request, auth=self._auth, stream=True)
        with closing(response):
            if not response.is_success:
                status = response.status_code
                raise Disconnected(f"HTTP {status} {response.reason_phrase}".strip(), refused=status in _REFUSALS)
            yield Body(response, self)

    def open_part(self, url: str, _flags: int, options: dict[str, str]) -> io.BytesIO:
        """FFmpeg calls this for each playlist and segment of HLS."""
        wanted = {"Range": f"bytes={options['offset']}-{int(options['end_offset']) - 1}"} if "offset" in options else {}
        try:
            if url.startswith("crypto"):
                raise Disconnected("HLS with encrypted segments is not supported", refused=True)
            if not self.failure:
                with self.get(url, wanted) as body:
                    return io.BytesIO(body.whole())
        except Disconnected as error:
            self.failure = error
        return io.BytesIO()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """The library's messages may quote the URL, so only the system's own are passed on."""
        try:
            yield
        except self._httpx.TimeoutException:
            raise Disconnected(f"no picture for {streams.TIMEOUT:g} s") from None
        except (KeyError, NotImplementedError):
            raise Disconnected("it asks for a kind of digest login that is not supported", refused=True) from None
        except (self._httpx.HTTPError, self._httpx.InvalidURL, ValueError) as error:
            cause: BaseException | None = error
            while cause and not isinstance(cause, OSError):
                cause = cause.__cause__ or cause.__context__
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise Disconnected(explain(cause), refused=True) from None
            raise Disconnected(getattr(cause, "strerror", None) or f"HTTP failed ({type(error).__name__})") from None


class Body:
    """What a request is answered with, as a file that FFmpeg can read."""

    def __init__(self, response: Any, session: Session) -> None:
        self.name, self.type = str(response.url), response.headers.get("Content-Type", "").lower()
        self._session, self._chunks = session, response.iter_bytes()
        self.start = b""
        while len(self.start) < HEADER_BYTES and (chunk := self._next()):
            self.start += chunk
        self._unread = self.start
        is_video = self.type.startswith(("video/", "multipart/")) or response.url.path.endswith((".mjpg", ".mjpeg"))
        self.is_photo = not is_video and (bool(identify(self.start)) or (self.type[:6] == "image/" and not self.start))

    def read(self, size: int) -> bytes:
        try:
            unread = self._unread or self._next()
        except Disconnected as error:
            self._session.failure, unread = error, b""
        self._unread = unread[size:]
        return unread[:size]

    def whole(self) -> bytes:
        content, deadline = bytearray(self.start), time.monotonic() + 2 * streams.TIMEOUT
        while chunk := self._next():
            content += chunk
            if len(content) > LARGEST or time.monotonic() > deadline:
                raise Disconnected(f"its answer does not end within {LARGEST / 1e6:g} MB and {2 * streams.TIMEOUT:g} s")
        return bytes(content)

    def _next(self) -> bytes:
        with self._session.guarded():
            return next(self._chunks, b"")
