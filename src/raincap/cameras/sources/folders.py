"""A folder that a camera writes photos or clips into."""

import logging
import os
import time
import zlib
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from raincap.cameras.sources.samples import Event, Listener, Mark, Marks, Sample, Source, SourceOptions, picture_of
from raincap.errors import ImageError
from raincap.media import file_types
from raincap.media.images import load_image
from raincap.media.paths import is_hidden
from raincap.video.frames import Picture, VideoError
from raincap.video.recordings import BURST_FRAMES, BURST_SECONDS, VideoFile, bursts

POLL = 0.25  # seconds
PATIENCE = 10.0  # seconds for which an unchanging file may be unreadable before it is reported
LONG_BACKLOG = 100  # files

_SUFFIXES = file_types.SUFFIXES | file_types.VIDEO_SUFFIXES
_OPENING = 65536  # bytes

_log = logging.getLogger(__name__)


class Status(NamedTuple):
    changed: int  # nanoseconds
    size: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Status":
        return cls(status.st_mtime_ns, status.st_size, status.st_ino)

    @property
    def time(self) -> datetime:
        return datetime.fromtimestamp(self.changed / 1e9).astimezone()


class Folder(Source):
    """It is polled, because file events do not cross the network shares that cameras write to.

    Every file is taken, oldest first. Of what is there at the first look it takes only the present, which is the
    newest photo or the end of the newest clip, unless `backlog` is set. With `newest_only` it always does so.
    """

    def __init__(self, address: str, options: SourceOptions, listener: Listener) -> None:
        super().__init__(address, options, listener)
        self.path = Path(address)
        self._marks: dict[str, Mark] = {}
        self._listed: dict[str, Status] = {}
        self._old: dict[str, Status] = {}  # the newest files of the first look
        self._waiting: dict[str, float] = {}  # files not yet dealt with, and since when
        self._unreadable: dict[str, tuple[Status, float]] = {}  # as it was when it failed, and when that was
        self._rested: dict[str, float] = {}  # when a file that is replaced again and again may next be taken
        self._known, self._behind, self._cost = False, False, 0.0
        self._present: bool | None = None

    @staticmethod
    def name_of(address: str) -> str:
        return str(Path(address))

    def resume(self, marks: Mapping[str, Mark]) -> None:
        """Go on from an earlier run: whatever these marks do not cover came since, and is taken."""
        self._marks, self._known = dict(marks), True

    def samples(self) -> Generator[Sample, None, None]:
        """Yield each photo, and a burst for `every` so many seconds of each clip, waiting when there are none."""
        if self._present:  # Say so again, for a listener that had given this folder up.
            self._listener(Event("online", self.name))
        while not self.stopped.is_set():
            ready = self.look()
            next_look = time.monotonic() + max(POLL, 9 * self._cost)  # A large folder must not keep a core busy.
            for name in self._from_newest(ready) if self._options.newest_only else ready:
                for sample in self._take(name):
                    yield sample
                    if self.stopped.is_set():
                        return
            self.stopped.wait(next_look - time.monotonic())

    def look(self) -> list[str]:
        """List the folder, and return the files that seem whole and have not been dealt with, oldest first."""
        before, started = self._listed, time.monotonic()
        self._listed, complete = self._list()
        self._cost, now = time.monotonic() - started, time.monotonic()
        if self._present and not self._known:
            self._known = True
            self._keep({})
            if not self._options.backlog:
                rest = self._from_newest(self._by_age(self._listed), "from before it was watched; see --backlog")
                self._old = {name: self._listed[name] for name in rest}
        if complete and self._listed:  # A share that is not mounted looks like an empty folder.
            self._forget_the_deleted()
        self._waiting = {name: self._waiting.get(name, now) for name in self._listed if not self._is_done(name)}
        self._unreadable = {name: was for name, was in self._unreadable.items() if was[0] == self._listed.get(name)}
        self._rested = {name: when for name, when in self._rested.items() if when > now}
        ready = [name for name in self._waiting if self._is_ready(name, before.get(name), now)]
        was_behind, self._behind = self._behind, len(ready) >= LONG_BACKLOG and not self._options.newest_only
        if self._behind and not was_behind:
            _log.warning("%s: %d files wait for their turn; --newest-only would skip them", self.name, len(ready))
        return self._by_age(ready)

    def _is_done(self, name: str) -> bool:
        return name in self._marks and self._marks[name][:2] == self._listed[name][:2]

    def _is_ready(self, name: str, before: Status | None, now: float) -> bool:
        status = self._listed[name]
        if before is None or name in self._rested:
            return False
        if name in self._unreadable:
            return now - self._unreadable[name][1] >= PATIENCE
        if status == before:
            return True
        # A photo that is replaced faster than we look never stands still, so decoding has to tell if it is whole.
        # It cannot tell while a file that was made at its full size is being filled in.
        filling = status[1:] == before[1:] and now - self._waiting[name] < PATIENCE
        return not filling and Path(name).suffix.lower() not in file_types.VIDEO_SUFFIXES

    def _by_age(self, names: Mapping[str, Status] | list[str]) -> list[str]:
        return sorted(names, key=lambda name: (self._listed[name].changed, name))

    def _from_newest(self, names: list[str], why: str = "for a newer one") -> list[str]:
        """Pass over the files before the newest one that opens, and return the rest."""
        place = next((place for place in range(len(names) - 1, 0, -1) if _opens(self.path / names[place])), 0)
        if place:
            _log.warning("%s: skipped %d %s %s", self.name, place, "file" if place == 1 else "files", why)
            marks = {name: Mark(*self._listed[name][:2]) for name in names[:place]}
            self._listener(Event("skipped", self.name, {"files": place}, self._note(marks)))
        return names[place:]

    def _take(self, name: str) -> Iterator[Sample]:
        path, status = self.path / name, self._listed[name]
        try:
            status = Status.of(path.stat())
            if not file_types.is_video(path):
                yield from self._whole(name, status, [picture_of(path)])
            elif status != self._listed[name]:  # It has grown while it waited.
                return
            elif self._options.newest_only or self._old.get(name) == status:
                burst = _end_of_clip(path)
                if not self._options.newest_only:
                    _log.warning("%s: taking only the end of a clip from before it was watched; see --backlog", path)
                yield from self._whole(name, status, burst)
            else:
                yield from self._clip(name, status)
        except (ImageError, VideoError, OSError) as error:
            if not os.path.lexists(path):
                self._report(path, f"{path}: deleted or renamed before its turn came", None)
            elif self._unreadable.pop(name, (None,))[0] == status:
                mark = self._marks.get(name, Mark())._replace(changed=status.changed, size=status.size)
                message = f"{path}: {error.strerror}" if isinstance(error, OSError) else str(error)
                self._report(path, message, self._note({name: mark}))  # Until it changes.
            else:
                self._unreadable[name] = status, time.monotonic()

    def _whole(self, name: str, status: Status, burst: list[Picture]) -> Iterator[Sample]:
        with suppress(FileNotFoundError):
            after = Status.of((self.path / name).stat())
            if after != status and after.inode == status.inode:  # It was written to while we read it.
                return
        new = self._marks.get(name, Mark()).reached < 0  # It may have a mark already, if its upload stalled.
        self._rested[name] = time.monotonic() + self._options.every
        marks = self._note({name: Mark(status.changed, status.size, reached=0)})
        yield Sample(str(self.path / name), burst, status.time, upload=new, marks=marks)

    def _clip(self, name: str, status: Status) -> Iterator[Sample]:
        """A clip whose upload stalled, or whose captioning was stopped, goes on from where it had got to."""
        path, mark = self.path / name, self._marks.get(name, Mark())
        with path.open("rb") as file:
            opening = file.read(_OPENING)
        length, checksum = mark.opening
        reached = mark.reached if length and zlib.crc32(opening[:length]) == checksum else -1.0
        mark = Mark(opening=(len(opening), zlib.crc32(opening)), reached=reached)
        with VideoFile(path) as clip:
            for start, _, burst in bursts(clip.frames(), self._options.every):
                if start > mark.reached:
                    first, mark = mark.reached < 0, mark._replace(reached=start)
                    yield Sample(str(path), burst, status.time, start, first, self._note({name: mark}))
        self._keep({name: mark._replace(changed=status.changed, size=status.size)})

    def _report(self, path: Path, message: str, marks: Marks | None) -> None:
        _log.warning("%s", message)
        self._listener(Event("error", str(path), {"error": message}, marks))

    def _note(self, marks: Mapping[str, Mark]) -> Marks:
        self._marks |= marks
        return marks

    def _keep(self, marks: Mapping[str, Mark]) -> None:
        self._listener(Event(None, self.name, marks=self._note(marks)))

    def _forget_the_deleted(self) -> None:
        if gone := self._marks.keys() - self._listed.keys():
            for name in gone:
                del self._marks[name]
            self._listener(Event(None, self.name, marks=dict.fromkeys(gone)))

    def _list(self) -> tuple[dict[str, Status], bool]:
        """The photos and clips by their names within the folder, and whether every subfolder could be read."""
        listed, failed, remaining = {}, set(), [""]
        while remaining:
            parent = remaining.pop()
            try:
                entries = [entry for entry in os.scandir(self.path / parent) if not is_hidden(entry.name)]
            except OSError:
                failed.add(parent)
                continue
            for entry in entries:
                with suppress(OSError):  # Cameras delete their old files.
                    if entry.is_dir(follow_symlinks=False):
                        remaining.append(parent + entry.name + os.sep)
                    elif entry.name[entry.name.rfind(".") :].lower() in _SUFFIXES and entry.is_file():
                        listed[parent + entry.name] = Status.of(os.stat(entry))  # noqa: PTH116  Many times as fast.
        self._tell_presence("" not in failed)
        return listed, not failed

    def _tell_presence(self, present: bool) -> None:
        was, self._present = self._present, present
        if not present:
            cause = "the folder is gone or cannot be read"
            if was is not False:
                _log.warning("%s: %s; waiting for it", self.name, cause)
            self._listener(Event("offline", self.name, {"cause": cause}))
        elif not was:
            self._listener(Event("online", self.name))


def _opens(path: Path) -> bool:
    try:
        if file_types.is_video(path):
            with VideoFile(path):
                return True
        load_image(path, at_least=64)
    except (ImageError, VideoError):
        return False
    return True


def _end_of_clip(path: Path) -> list[Picture]:
    with VideoFile(path) as clip:
        last = deque(clip.frames(), maxlen=BURST_FRAMES)
        return [frame.picture() for start, _, frame in reversed(last) if last[-1][0] - start <= BURST_SECONDS]
