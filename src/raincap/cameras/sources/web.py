"""A camera over HTTP: snapshots, MJPEG, HLS or any other video.

FFmpeg only decodes what is fetched here. Left to itself, it checks the certificate of its first connection alone.
"""

import io
import logging
import re
import ssl
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache, partial
from http.client import HTTPException
from typing import Any

from raincap.cameras.sources import streams
from raincap.cameras.sources.certificates import explain, tls_context
from raincap.cameras.sources.samples import Sample, picture_of
from raincap.cameras.sources.streams import QUICK_START, Arrival, BadLogin, Disconnected, Stream
from raincap.errors import ImageError, import_extra
from raincap.media.file_types import HEADER_BYTES, identify
from raincap.system.urls import check_url, login, public_name, without_secrets
from raincap.video.frames import SELF_CONTAINED, Picture

LARGEST = 100_000_000  # bytes of a snapshot, a playlist or a segment

_NO_NETWORK = {
    "protocol_whitelist": "none",
    "format_whitelist": f"{SELF_CONTAINED},hls,aac",
    "http_persistent": "0",  # These two would have HLS use FFmpeg's own connections.
    "http_multiple": "0",
}
_NEWEST_SEGMENT = {"live_start_index": "-1"}
_BINARY = re.compile(rb"[\0-\x08\x0e-\x1a]")
_END_OF_JPEG = re.compile(rb"\xff\xd9")
_NEXT_PHOTO = re.compile(rb"\n\r?\n(?=\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP)", re.DOTALL)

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
                        yield from self._sampled(self._parts(body)) if body.has_parts else self._video(body, session)
                        if session.failure:
                            raise session.failure
                        return
                    picture = self._whole(body)
                if picture is not None:
                    yield Sample(self.name, [picture])
                self.stopped.wait(due - time.monotonic())

    def _parts(self, body: "Body") -> Iterator[Arrival]:
        """Of MJPEG, only the frames that are looked at are decoded."""
        for photo in body.photos():
            if self.stopped.is_set():
                return
            yield time.monotonic(), cache(partial(self._whole, photo))

    def _whole(self, photo: "Body | bytes") -> Picture | None:
        """A damaged one is passed over, unless no whole one has come for long."""
        try:
            picture = picture_of(photo.whole() if isinstance(photo, Body) else photo)
        except (ImageError, Disconnected) as error:
            cause = str(error).removeprefix("<bytes>: ")
            if time.monotonic() - self._heard >= max(streams.TIMEOUT, 3 * self._options.every):
                raise Disconnected(cause) from None
            _log.warning("%s: passed over a snapshot: %s", self.name, cause)
            return None
        self._heard = time.monotonic()
        return picture

    def _video(self, body: "Body", session: "Session") -> Iterator[Sample]:
        is_hls = body.start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"#EXTM3U")
        if body.start and not is_hls and not _BINARY.search(body.start):
            has_secret = public_name(self._address) != self._address  # Some cameras refuse it so, with status 200.
            raise (BadLogin if has_secret else Disconnected)("this path answers with text, not a picture")
        options = _NO_NETWORK | QUICK_START | _NEWEST_SEGMENT
        try:
            yield from self._decode(body, options, format="hls" if is_hls else None, io_open=session.open_part)
        except Disconnected as error:
            raise session.failure or error from None


class Session:
    """The requests of one connection. The login goes only to the camera itself, and only once it asks."""

    def __init__(self, url: str, *, insecure: bool) -> None:
        self._httpx = httpx = import_extra("httpx2", "video", "Watching a camera over HTTP")
        from raincap.cameras.sources.transport import Transport

        context = tls_context()
        if insecure:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        self.failure: Disconnected | None = None  # An exception cannot pass through FFmpeg, so it waits here.
        self._login, self._auth = login(url), None
        with self.guarded():
            self.url = httpx.URL(url).copy_with(username=None, password=None)
            self._client = httpx.Client(transport=Transport(context, streams.TIMEOUT), follow_redirects=True)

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
                kind = BadLogin if response.status_code in (401, 403) else Disconnected
                raise kind(f"HTTP {response.status_code} {response.reason_phrase}".strip())
            yield Body(response, self)

    def open_part(self, url: str, _flags: int, options: dict[str, str]) -> io.BytesIO:
        """FFmpeg calls this for each playlist, key and segment of HLS."""
        wanted = {"Range": f"bytes={options['offset']}-{int(options['end_offset']) - 1}"} if "offset" in options else {}
        try:
            if not self.failure:
                with self.get(url.removeprefix("crypto+"), wanted) as body:
                    return io.BytesIO(_decrypted(body.whole(), options) if url.startswith("crypto+") else body.whole())
        except Disconnected as error:
            self.failure = error
        return io.BytesIO()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """The library's messages may quote the URL, so only the system's own are passed on."""
        try:
            yield
        except (KeyError, NotImplementedError):
            raise Disconnected("it asks for a kind of digest login that is not supported", refused=True) from None
        except (OSError, HTTPException, self._httpx.HTTPError, self._httpx.InvalidURL, ValueError) as error:
            cause = getattr(error, "reason", error)
            if isinstance(cause, TimeoutError):
                raise Disconnected(f"no picture for {streams.TIMEOUT:g} s") from None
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
        self.has_parts = "multipart" in self.type or self.start.lstrip().startswith(b"--")
        is_video = self.has_parts or self.type.startswith("video/") or response.url.path.endswith((".mjpg", ".mjpeg"))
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

    def photos(self) -> Iterator[bytes]:
        """The parts of MJPEG. Cameras get boundaries, lengths and types wrong, so none of them is read.

        A part runs to the next empty line that a photo follows. Decoders pass over what comes after their photo.
        """
        pending, began = bytearray(b"\n\n"), time.monotonic()
        for chunk in iter(partial(self.read, LARGEST), b""):
            searched = max(0, len(pending) - HEADER_BYTES)
            pending += chunk
            while end := _NEXT_PHOTO.search(pending, searched) or _ended(pending):
                part, searched, began = bytes(pending[: end.end()]), 0, time.monotonic()
                pending = pending[len(part) :]
                if identify(part[:HEADER_BYTES]):
                    yield part
            if len(pending) > LARGEST or time.monotonic() - began > streams.TIMEOUT:
                raise Disconnected(f"no picture within {LARGEST / 1e6:g} MB and {streams.TIMEOUT:g} s")
        if identify(bytes(pending[:HEADER_BYTES])):
            yield bytes(pending)

    def _next(self) -> bytes:
        with self._session.guarded():
            return next(self._chunks, b"")


def _ended(part: bytearray) -> re.Match[bytes] | None:
    """The end of a JPEG, and not of its thumbnail, so that it need not wait for the next one."""
    end = _END_OF_JPEG.search(part, max(0, len(part) - 256)) if part.startswith(b"\xff\xd8") else None
    return end if end and part.count(b"\xff\xd8\xff") <= part.count(b"\xff\xd9", 0, end.end()) else None


def _decrypted(segment: bytes, options: dict[str, str]) -> bytes:
    """HLS's AES-128 is CBC with PKCS #7 padding (RFC 8216, 4.3.2.4). FFmpeg has fetched the key."""
    ciphers = import_extra("cryptography.hazmat.primitives.ciphers", "video", "HLS with encrypted segments")
    key, iv = bytes.fromhex(options["key"]), bytes.fromhex(options["iv"])
    plain = ciphers.Cipher(ciphers.algorithms.AES(key), ciphers.modes.CBC(iv)).decryptor().update(segment)
    return plain[: -plain[-1]] if plain else plain
