"""A folder that a camera writes photos or clips into."""

import logging
import os
import time
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from stat import S_ISREG

import numpy as np
from PIL import Image

from raincap.errors import ImageError
from raincap.media import formats, video
from raincap.media.images import load_image
from raincap.media.names import is_hidden
from raincap.video.files import VideoFile
from raincap.video.frames import Picture, VideoError, working_size
from raincap.video.sampling import BURST_FRAMES, BURST_SECONDS
from raincap.video.streams import Glimpse

POLL = 0.25  # seconds
PATIENCE = 10.0  # seconds for which an unchanging file may be unreadable before it is reported

_SUFFIXES = formats.SUFFIXES | video.SUFFIXES

State = tuple[int, int]  # a file's time of change in nanoseconds, and its size

_log = logging.getLogger(__name__)


class Folder:
    """It is polled, because file events do not cross the network shares that cameras write to."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)
        self._listed: dict[str, State] = {}
        self._waiting: dict[str, float | None] = {}  # files not yet taken, and since when each has been unreadable
        self._missing = False

    def glimpses(self, every: float, retries: int | None) -> Generator[Glimpse, None, None]:
        """Yield the newest whole file each time that it is asked, waiting if none has come since the last time."""
        while True:
            started = time.monotonic()
            self._list()
            time.sleep(max(POLL, 4 * (time.monotonic() - started)))  # A large folder must not keep a core busy.
            if glimpse := self.poll():
                yield glimpse

    def poll(self) -> Glimpse | None:
        """Take the newest file that is as it was at the last look and can be read. Older ones are passed over."""
        changed = self._list()
        newest_first = sorted(self._waiting, key=lambda name: (self._listed[name][0], name), reverse=True)
        for place, name in enumerate(newest_first):
            if name not in changed and (burst := self._try(name)):
                for passed in newest_first[place:]:
                    del self._waiting[passed]
                return Glimpse(datetime.fromtimestamp(self._listed[name][0] / 1e9).astimezone(), name, burst)
        return None

    def _try(self, name: str) -> list[Picture] | None:
        try:
            return _read(Path(name))
        except (ImageError, VideoError) as error:
            since = self._waiting[name] = self._waiting[name] or time.monotonic()
            if time.monotonic() - since >= PATIENCE:
                _log.warning("%s", error)
                del self._waiting[name]  # Until it changes.
            return None

    def _list(self) -> set[str]:
        """Look at the folder, and return the files that are new or have changed."""
        was_missing, self._missing = self._missing, not os.access(self.path, os.R_OK | os.X_OK)
        if self._missing and not was_missing:
            _log.warning("%s: the folder is gone or cannot be read; waiting for it", self.name)
        listed = {}
        for parent, folders, names in os.walk(self.path):
            folders[:] = [folder for folder in folders if not is_hidden(folder)]
            for path in (Path(parent, name) for name in names if not name.startswith(".")):
                with suppress(OSError):  # Cameras delete their old files.
                    if path.suffix.lower() in _SUFFIXES and S_ISREG((status := path.stat()).st_mode):
                        listed[str(path)] = status.st_mtime_ns, status.st_size
        changed = {name for name, state in listed.items() if self._listed.get(name) != state}
        self._waiting = {name: since for name, since in self._waiting.items() if name in listed}
        self._waiting |= dict.fromkeys(changed)
        self._listed = listed
        return changed


def _read(path: Path) -> list[Picture]:
    if not video.is_video(path):
        photo = load_image(path, at_least=720)
        return [np.asarray(photo.resize(working_size(*photo.size), Image.Resampling.BOX))]
    with VideoFile(path) as clip:
        last = deque(clip.frames(), maxlen=BURST_FRAMES)
        return [frame.picture() for start, _, frame in reversed(last) if last[-1][0] - start <= BURST_SECONDS]
