"""Timed captions out, one at a time, as text, JSON Lines, WebVTT or SRT."""

import html
import json
from pathlib import Path
from typing import TextIO

from raincap.media.results import Result, one_line, report
from raincap.video.frames import VideoError
from raincap.video.timeline import TimedCaption

# SRT has no escapes, and players obey <tags>, {\overrides} and \N in it. So those marks become look-alikes.
_SRT_MARKS = str.maketrans("<>{}\\", "‹›｛｝＼")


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


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
