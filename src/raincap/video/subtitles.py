"""Timed captions out, one at a time, as text, JSON Lines, WebVTT or SRT: to a stream, or to a file."""

import html
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TextIO

from raincap.media.files import place_of
from raincap.media.results import Result, one_line, report
from raincap.media.results_file import RowFile, input_finder
from raincap.video.frames import VideoError
from raincap.video.timeline import TimedCaption

# SRT has no escapes, and players obey <tags>, {\overrides} and \N in it. So those marks become look-alikes.
_SRT_MARKS = str.maketrans("<>{}\\", "‹›｛｝＼")
_DONE, _FAILED = "done", "failed"


class TimedWriter:
    """`named` puts the video's path in front of each line of text."""

    def __init__(self, stream: TextIO, format: str, *, named: bool = False) -> None:
        self.stream, self.format, self.named = stream, format, named
        self.captions = 0

    def write(self, path: Path, timed: TimedCaption) -> None:
        if self.format == "vtt" and not self.captions:
            self.stream.write("WEBVTT\n\n")
        self.captions += 1
        print(self._entry(path, timed), file=self.stream, flush=True)
        if self.format != "jsonl" and (doubt := Result.of(timed.caption).doubt):  # No other has a place for it.
            report(f"{path} at {_clock(timed.start)}: {doubt}")

    def fail(self, path: Path, error: VideoError) -> None:
        report(error)
        if self.format == "jsonl":
            print(json.dumps({"path": str(path), "error": str(error)}), file=self.stream, flush=True)

    def complete(self, path: Path) -> None:
        """A stream keeps no record of it."""

    def _entry(self, path: Path, timed: TimedCaption) -> str:
        if self.format == "jsonl":
            times = {"start": round(timed.start, 3), "end": round(timed.end, 3)}
            return json.dumps({"path": str(path), **times, **Result.of(timed.caption).fields()})
        start, end = _clock(timed.start), _clock(timed.end)
        text = one_line(" ".join(timed.text.split())) or "…"  # An empty line would end the cue.
        if self.format == "vtt":
            return f"{start} --> {end}\n{html.escape(text, quote=False)}\n"
        if self.format == "srt":
            return f"{self.captions}\n{start} --> {end}\n".replace(".", ",") + f"{text.translate(_SRT_MARKS)}\n"
        return (f"{one_line(path)}\t" if self.named else "") + f"{start}\t{end}\t{text}"


class TimedFile(RowFile):
    """Timed captions in a file that can be resumed. `starts` gives the second at which each pending video goes on.

    In the log, a row's place begins with the second at which its caption ends, or with how its video ended.
    """

    def __init__(
        self, path: Path, videos: Sequence[Path], format: str, settings: Mapping[str, object], *, resume: bool
    ) -> None:
        named = len(videos) > 1
        kind = "text for one video" if format == "text" and not named else f"timed {format}"
        super().__init__(path, {"format": kind, **settings}, resume=resume)
        self._writer, find = TimedWriter(self._buffer, format, named=named), input_finder(videos)
        self._errors: list[tuple[bytes, Path]] = []
        self.starts = dict.fromkeys(videos, 0.0)
        for row in self._rows[1:]:
            mark, _, place = row.place.partition(" ")
            self._writer.captions += mark not in (_DONE, _FAILED)
            if (video := find(row.path, place)) is None or video not in self.starts:
                continue
            if mark == _FAILED:
                self._retried.add(row)
            elif mark == _DONE:
                del self.starts[video]
            else:
                self.starts[video] = float(mark)
        self.pending = list(self.starts)

    def write(self, path: Path, timed: TimedCaption) -> None:
        self._add_errors()
        self._writer.write(path, timed)
        self._add(self._take(), path, f"{timed.end} {place_of(path)}", failed=False)

    def fail(self, path: Path, error: VideoError) -> None:
        self._writer.fail(path, error)
        self._errors.append((self._take(), path))
        # Errors alone never replace an older file, and only JSON Lines has a place for them.
        if (
            self._writer.captions
            or self._rows
            or (self._writer.format == "jsonl" and (self._started or not self.path.exists()))
        ):
            self._add_errors()

    def complete(self, path: Path) -> None:
        self._add(b"", path, f"{_DONE} {place_of(path)}", failed=False)

    def _add_errors(self) -> None:
        for content, path in self._errors:
            self._add(content, path, f"{_FAILED} {place_of(path)}", failed=True)
        self._errors.clear()


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
