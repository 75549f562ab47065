"""A video file as frames with times, and as a burst of them every so many seconds. It opens that file and no other."""

import io
import logging
import math
import os
import re
import struct
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, Self

from raincap.video.frames import Decoder, Frame, Picture, VideoError, check_size, import_av, open_container

Stamped = tuple[float | None, Frame]  # with the seconds on the file's own clock, if it has one

BURST_FRAMES = 7
BURST_SECONDS = 0.7  # Frames further apart than this are not neighbours.

_PLAYLIST = re.compile(rb"(\xef\xbb\xbf)?\s*(#EXTM3U|ffconcat|v=0|\[playlist\]|<\?xml|<MPD)")
# FFmpeg's formats that name other files or addresses, and those that make a video of a text or a still picture.
_NOT_CLIPS = re.compile(r"concat|hls|dash|imf|sdp|rts?p|sap|vobsub|image2.*|tty|x?bin|adf|idf|ico|(?!jpeg_).*_pipe")
_MP4 = re.compile(rb"....(ftyp|mdat|wide)", re.DOTALL)
_STATES_LENGTH = {"mov", "matroska", "flv", "asf"}  # For other containers FFmpeg only estimates it.
_SLACK = 0.5  # Seconds by which a whole file may fall short of its stated length.
_STORED_ORDER_ONLY = {"avi", "asf"}  # They give no times for showing frames, and FFmpeg's guesses are shuffled.
_SEEKS_EXACTLY = {"mov", "matroska"}  # In others the clock may start again, so a time names no one place.
_RUN_UP = 5.0  # seconds before the wanted frame, so that the frames it depends on are decoded
_BY_INDEX = {"fflags": "+genpts+sortdts"}
_HEADERS_ONLY = {"skip_frame": "all", "max_pixels": str(2**31 - 1)}
_LOOK_AHEAD, _MOST_ERRORS = 4, 1000
_USUAL_RATE, _ROUNDING = 25, 1e-6
_BLOCK = 1 << 20  # bytes
_CLOSING_MARK = 80  # bytes, at most. Some demuxers take a whole file's for an error.

_log = logging.getLogger(__name__)


class VideoFile:
    """Opening one raises VideoError unless it is a video. Use it in a `with` block."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fsdecode(path)
        self._av = import_av()
        self._stretches = 0  # of the container, that were passed over
        self._failure: str | None = None  # the error after which no packet has come
        with ExitStack() as opened:
            self._container = self._open(Path(path), opened)
            self._decoder = Decoder(self._container, self.name)
            self._opened = opened.pop_all()
        self._size = Path(path).stat().st_size
        self._kind = self._container.format.name.split(",")[0]
        self.duration = self._stated_length() or (self._container.duration or 0) / 1e6  # 0 if unknown
        self._reached = 0.0  # by the packets of any stream

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    def frames(self, start: float = 0.0) -> Iterator[tuple[float, float, Frame]]:
        """Yield the seconds at which a player shows each frame from `start` on and replaces it, and the frame.

        Damage costs the frames that it touches. A file that is cut off yields what it has, and then raises VideoError.
        """
        stream = self._decoder.stream
        unit, usual = float(stream.time_base), 1 / float(stream.guessed_rate or _USUAL_RATE)
        shift = -(self._container.start_time or 0) / 1e6
        if (place := min(start, self.duration) - _RUN_UP) > 0 and self._kind in _SEEKS_EXACTLY:
            with suppress(self._av.FFmpegError):  # Then it is read from the beginning.
                self._container.seek(int((place - shift) / unit), stream=stream)
        shown, end, held = 0.0, 0.0, None
        for stamp, frame in _without_strays(self._stamped(unit)):
            time = end if stamp is None else max(0.0, stamp + shift)
            if held is None and self._kind in _STORED_ORDER_ONLY and time <= _SLACK:  # the decoder's delay
                shift, time = shift - time, 0.0
            if held and time <= shown:
                if time < shown - _SLACK:  # The clock starts again, as in recordings joined end to end.
                    shift += end - time
                    time = end
                else:
                    time = shown + 0.001
            if held and shown >= start - _ROUNDING:
                yield shown, time, held
            shown, end, held = time, time + (frame.raw.duration * unit or usual), frame
        if held and shown >= start - _ROUNDING:
            yield shown, end, held
        if held is None:
            raise VideoError(f"{self.name}: damaged or cut off: no frame can be decoded")
        if self._failure:
            raise VideoError(f"{self.name}: damaged or cut off after {self._reached:.1f} s ({self._failure})")
        if self._reached + max(_SLACK, usual) < self._stated_length():
            raise VideoError(f"{self.name}: cut off after {end:.1f} s of {self._stated_length():.1f} s")
        for count, what in ((self._stretches, "stretches"), (self._decoder.damaged, "frames")):
            if count:
                _log.warning("%s: passed over %d damaged %s", self.name, count, what)

    def _stamped(self, unit: float) -> Iterator[Stamped]:
        for packet in chain(self._packets(), [None]):
            for frame in self._decoder.decode(packet):
                stamp = frame.raw.dts if self._kind in _STORED_ORDER_ONLY else frame.raw.pts
                yield None if stamp is None else stamp * unit, frame

    def _packets(self) -> Iterator[Any]:
        """Those of the picture. After an error the demuxer is asked again, since most find their way back."""
        errors, unread = 0, self._size  # in a row; bytes
        while errors < _MOST_ERRORS:
            try:
                for packet in self._container.demux():
                    if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                        self._reached = max(self._reached, float((stamp + (packet.duration or 0)) * packet.time_base))
                    unread = self._size - (packet.pos or 0) - packet.size
                    if packet.size and packet.stream.index == self._decoder.stream.index:
                        self._stretches, self._failure, errors = self._stretches + bool(errors), None, 0
                        yield packet
                return
            except (self._av.FFmpegError, OSError) as error:
                if unread < _CLOSING_MARK:
                    return
                self._failure, errors = error.strerror, errors + 1
            except IndexError:  # PyAV, at the end of a file in which a new stream began part way.
                return

    def _stated_length(self) -> float:
        stream = self._decoder.stream
        if self._kind == "avi":
            return float(stream.frames * stream.time_base)
        return (self._container.duration or 0) / 1e6 if self._kind in _STATES_LENGTH else 0.0

    def _open(self, path: Path, opened: ExitStack) -> Any:
        header = self._header(path)
        # FFmpeg is handed the open file, and no protocol with which to open anything else.
        formats = ",".join(name for name in self._av.formats_available if not _NOT_CLIPS.fullmatch(name))
        only_this_file = {"format_whitelist": formats, "protocol_whitelist": "none"}

        def container_with(options: dict[str, str]) -> Any:
            file = opened.enter_context(Mended(path, stretches) if stretches else path.open("rb", buffering=0))
            return opened.enter_context(open_container(file, only_this_file | options))

        try:
            stretches = damaged_stretches(path) if _MP4.match(header) else []
            self._stretches, container = len(stretches), container_with({})
            if any(stream.codec_context and not stream.codec_context.width for stream in container.streams.video):
                for stream in container_with(_HEADERS_ONLY).streams.video:  # A size over the limit is told as 0.
                    if stream.codec_context:
                        check_size(stream.codec_context, self.name)
            # An AVI's frames hold no times, so only its index tells how many damage took.
            return container_with(_BY_INDEX) if _is_indexed_avi(container) else container
        except self._av.FFmpegError as error:
            if _PLAYLIST.match(header):
                cause = "is a playlist, not a video; the files and addresses that it names are not opened"
            elif _MP4.match(header):
                cause = "damaged or cut off: its index (the moov box), which a camera writes last, is missing or broken"
            else:
                cause = "not a video in a supported format, or damaged"
            raise VideoError(f"{self.name}: {cause}") from error
        except OSError as error:
            raise VideoError(f"{self.name}: {error.strerror}") from error

    def _header(self, path: Path) -> bytes:
        try:
            if not path.exists():
                if re.match(r"\w\w+:/", self.name):  # Not repeated, for it may hold a password.
                    raise VideoError("a URL is not a video file; follow a stream with `raincap watch`")
                raise VideoError(f"{self.name}: no such file")
            if not path.is_file():  # Opening a pipe would wait for a writer forever.
                raise VideoError(f"{self.name}: is not a regular file")
            with path.open("rb") as file:
                header = file.read(64)
        except OSError as error:
            raise VideoError(f"{self.name}: {error.strerror}") from error
        if not header:
            raise VideoError(f"{self.name}: the file is empty")
        return header


def _is_indexed_avi(container: Any) -> bool:
    return container.format.name == "avi" and all(
        len(stream.index_entries) and stream.index_entries[-1].timestamp + 1 >= stream.frames > 0
        for stream in container.streams.video
    )


def _without_strays(frames: Iterator[Stamped]) -> Iterator[Stamped]:
    """Drop a frame whose time does not lie between its neighbours'. Damage garbles times, and lets frames out late."""
    window, before = deque(islice(frames, _LOOK_AHEAD)), None
    while window:
        window.extend(islice(frames, 1))
        after, (time, frame) = window[-1][0], window.popleft()
        if (
            before is None
            or time is None
            or after is None
            or after < before
            or before - _SLACK <= time <= after + _SLACK
        ):
            yield time, frame
            before = time


def bursts(frames: Iterable[tuple[float, float, Frame]], every: float) -> Iterator[tuple[float, float, list[Picture]]]:
    """The frame that is on screen at each multiple of `every`, and its neighbours. The frame rate may vary.

    Before each burst come the seconds at which it starts, and at which the next one does or the video ends.
    """
    burst: list[Picture] = []
    first, last, due, failure = 0.0, 0.0, 0.0, None
    try:
        for start, end, frame in frames:
            if not burst or end > due + _ROUNDING:
                if burst:
                    yield first, last, burst
                first, burst = start, []
                due = max(1, math.ceil((end - _ROUNDING) / every)) * every
            last = end
            if len(burst) < BURST_FRAMES and start - first <= BURST_SECONDS:
                burst.append(frame.picture())
    except VideoError as error:
        failure = error
    if burst:
        yield first, last, burst
    if failure:
        raise failure


def damaged_stretches(path: Path) -> list[range]:
    """Of a fragmented MP4, the bytes from each broken link to the next fragment. Any other file has none.

    Such a file is a chain of boxes, each of which states its size. FFmpeg takes the first broken link for its end.
    """
    stretches, fragmented = [], False
    with path.open("rb") as file:
        end, place, last, last_kind = file.seek(0, io.SEEK_END), 0, 0, b""
        while place + 16 <= end:
            file.seek(place)
            size, kind, long_size = struct.unpack(">I4sQ", file.read(16))
            size = long_size if size == 1 else size
            if kind.isalnum() and 8 <= size <= end - place:
                fragmented = fragmented or kind == b"moof"
                place, last, last_kind = place + size, place, kind
            elif (fragmented or last_kind == b"moov") and (following := _next_fragment(file, place + 16)):
                stretches.append(range(last if last_kind == b"moof" else place, following))  # Its end may be hit too.
                place, last_kind = following, b""
            else:
                break
    return stretches


def _next_fragment(file: BinaryIO, start: int) -> int | None:
    while True:
        file.seek(start)
        block = file.read(_BLOCK)
        if (found := block.find(b"moof\0\0\0\x10mfhd", 4)) >= 0:
            return start + found - 4
        if len(block) < _BLOCK:
            return None
        start += _BLOCK - 16


class Mended(io.FileIO):
    """The file, opened for reading, as if each of the stretches were a `free` box, which every reader skips."""

    def __init__(self, path: Path, stretches: list[range]) -> None:
        super().__init__(path)
        self._headers = {each.start: struct.pack(">I4sQ", 1, b"free", len(each)) for each in stretches}

    def read(self, size: Any = -1, /) -> bytes:
        start, content = self.tell(), bytearray(super().read(size))
        for place, header in self._headers.items():
            low, high = max(place, start), min(place + len(header), start + len(content))
            if low < high:
                content[low - start : high - start] = header[low - place : high - place]
        return bytes(content)
