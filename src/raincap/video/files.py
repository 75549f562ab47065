"""A video file as frames with times. It opens that one file and nothing else."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from raincap.video.frames import SELF_CONTAINED, Decoder, Frame, VideoError, import_av, open_container

_PLAYLIST = re.compile(rb"(\xef\xbb\xbf)?\s*(#EXTM3U|ffconcat|v=0|\[playlist\]|<\?xml|<MPD)")
_MP4 = re.compile(rb"....(ftyp|mdat|wide)", re.DOTALL)
_STATES_LENGTH = {"mov", "matroska", "flv", "asf"}  # For other containers FFmpeg only estimates it.
_SLACK = 0.5  # Seconds by which a whole file may fall short of its stated length.
_USUAL_RATE = 25

_log = logging.getLogger(__name__)


class VideoFile:
    """Opening one raises VideoError unless it is a video. Use it in a `with` block."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fsdecode(path)
        self._av = import_av()
        self._container = self._open(Path(path))
        try:
            self._decoder = Decoder(self._container, self.name)
        except VideoError:
            self._container.close()
            raise
        self.duration = self._stated_length() or (self._container.duration or 0) / 1e6  # 0 if unknown
        self._reached = 0.0  # by the packets of any stream

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._container.close()

    def frames(self) -> Iterator[tuple[float, float, Frame]]:
        """Yield the seconds at which a player shows each frame and replaces it, and the frame.

        A file that is cut off yields what it has, and then raises VideoError.
        """
        stream = self._decoder.stream
        unit, usual = float(stream.time_base), 1 / float(stream.guessed_rate or _USUAL_RATE)
        shift = -(self._container.start_time or 0) / 1e6
        start, end, held = 0.0, 0.0, None
        for frame in self._decode():
            time = end if frame.raw.pts is None else max(0.0, frame.raw.pts * unit + shift)
            if held and time <= start:
                if time < start - _SLACK:  # The clock starts again, as in recordings joined end to end.
                    shift += end - time
                    time = end
                else:
                    time = start + 0.001
            if held:
                yield start, time, held
            start, end, held = time, time + (frame.raw.duration * unit or usual), frame
        if held is None:
            raise VideoError(f"{self.name}: damaged or cut off: no frame can be decoded")
        yield start, end, held
        if self._reached + max(_SLACK, usual) < self._stated_length():
            raise VideoError(f"{self.name}: cut off after {end:.1f} s of {self._stated_length():.1f} s")
        if self._decoder.damaged:
            _log.warning("%s: passed over %d damaged frames", self.name, self._decoder.damaged)

    def _decode(self) -> Iterator[Frame]:
        failure = None
        try:
            for packet in self._container.demux():
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    self._reached = max(self._reached, float((stamp + (packet.duration or 0)) * packet.time_base))
                if packet.size and packet.stream.index == self._decoder.stream.index:
                    yield from self._decoder.decode(packet)
        except self._av.FFmpegError as error:
            failure = error.strerror
        except IndexError:  # PyAV, at the end of a file in which a new stream began part way.
            pass
        yield from self._decoder.decode(None)
        if failure:
            raise VideoError(f"{self.name}: damaged or cut off after {self._reached:.1f} s ({failure})")

    def _stated_length(self) -> float:
        kind, stream = self._container.format.name.split(",")[0], self._decoder.stream
        if kind == "avi":
            return float(stream.frames * stream.time_base)
        return (self._container.duration or 0) / 1e6 if kind in _STATES_LENGTH else 0.0

    def _open(self, path: Path) -> Any:
        header = self._header(path)
        only_this_file = {"format_whitelist": SELF_CONTAINED, "protocol_whitelist": "file"}
        try:
            # With "file:", a name such as "concat:a|b" stays a name.
            return open_container(f"file:{path.absolute()}", only_this_file)
        except self._av.FFmpegError as error:
            if _PLAYLIST.match(header):
                cause = "is a playlist, not a video; the files and addresses that it names are not opened"
            elif _MP4.match(header):
                cause = "damaged or cut off: its index (the moov box), which a camera writes last, is missing or broken"
            else:
                cause = "not a video in a supported format, or damaged"
            raise VideoError(f"{self.name}: {cause}") from error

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
