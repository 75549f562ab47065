"""Captions for a live source, as its scene changes."""

import os
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from raincap.cameras.folders import Folder
from raincap.cameras.streams import Stream
from raincap.captioner import Captioner
from raincap.errors import UsageError
from raincap.model.result import Caption
from raincap.system.urls import public_name
from raincap.video.frames import VideoError
from raincap.video.recordings import check_interval
from raincap.video.scenes import Zone
from raincap.video.selection import Selector, same_words


@dataclass(frozen=True)
class LiveCaption:
    time: datetime
    """When the frame arrived, or its file was written."""
    source: str
    """The file, or the camera's name without its password."""
    caption: Caption
    start: float | None = None
    """Seconds into the file, if that is a clip."""

    @property
    def text(self) -> str:
        return self.caption.text


def is_device(name: str) -> bool:
    return name.isdecimal() or name.startswith(("webcam:", "/dev/video", "/dev/v4l/"))


def find_source(
    source: str | os.PathLike[str], *, verify: bool = True, newest_only: bool = False, backlog: bool = False
) -> Stream | Folder:
    """Work out what `source` names. Nothing is opened yet."""
    name = os.fsdecode(source)
    if "://" in name:
        return Stream.at_url(name, verify=verify)
    if os.path.isdir(name):  # noqa: PTH112  Unlike Path.is_dir, this never raises an error that quotes the name.
        return Folder(Path(name), newest_only=newest_only, backlog=backlog)
    if is_device(name):
        return Stream.of_webcam(name.removeprefix("webcam:"))
    if os.path.isfile(name):  # noqa: PTH113
        raise UsageError(f"{name} is a file; caption it with `raincap caption`, or watch its folder")
    raise VideoError(f"{public_name(name)}: no such folder; nor is it a URL or a webcam's number")


def watch(
    captioner: Captioner,
    source: str | os.PathLike[str],
    *,
    every: float = 1.0,
    combine: bool = True,
    method: str = "matched",
    prompt: str | None = None,
    detail: bool = False,
    retries: int | None = None,
    verify: bool = True,
    sensitivity: float = 0.5,
    zones: Sequence[Zone] = (),
    ignore: Sequence[Zone] = (),
    newest_only: bool = False,
    backlog: bool = False,
) -> Generator[LiveCaption, None, None]:
    """Follow an RTSP or HTTP URL, a webcam or a folder, and yield a caption whenever it says something new.

    Of a stream it looks at the newest frame at most once in `every` seconds, so it never falls behind. Of a folder it
    captions every new file, unless `newest_only` is set, and with `backlog` all that are there already too.
    `sensitivity`, `zones` and `ignore` say which changes count. It raises VideoError if the camera refuses the first
    connection, or after `retries` reconnections in a row have failed; None never gives up. `verify=False` accepts
    any TLS certificate. Close the generator to let go of the camera.
    """
    check_interval(every)
    selector, said = Selector(combine=combine, sensitivity=sensitivity, zones=zones, ignore=ignore), ""
    camera = find_source(source, verify=verify, newest_only=newest_only, backlog=backlog)
    with closing(camera.glimpses(every, retries)) as glimpses:
        for glimpse in glimpses:
            if glimpse.upload:
                selector.forget()
            if photo := selector.choose(glimpse.burst):
                caption = captioner.caption(photo, method=method, prompt=prompt, detail=detail)
                if glimpse.upload or not said or not same_words(said, caption.text):
                    said = caption.text
                    yield LiveCaption(glimpse.time, glimpse.origin, caption, glimpse.start)
