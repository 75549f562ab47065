"""A folder that a camera writes photos or clips into."""

import logging
import math
import os
import re
import threading
import time
import zlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from raincap.cameras.sources.listing import Listing, Status
from raincap.cameras.sources.samples import Event, Listener, Mark, Marks, Sample, Source, SourceOptions, picture_of
from raincap.errors import ImageError
from raincap.media import file_types
from raincap.media.images import load_image
from raincap.video.frames import Picture, VideoError
from raincap.video.recordings import BURST_FRAMES, BURST_SECONDS, VideoFile, bursts

POLL = 0.25  # seconds
PATIENCE = 10.0  # seconds for which an unchanging file may be unreadable before it is reported
LONG_BACKLOG = 100  # files
MOST_GONE, FORGET_AFTER = 20_000, 3600.0  # Of files that are gone for this many seconds, so many marks are kept.
HUNG = 60.0  # seconds that a listing may take

_OPENING = 65536  # bytes
_MOST_RECENT = 16  # files taken, of which another may be a copy
_FIXED_NAME = re.compile("last|latest|current", re.IGNORECASE)

_log = logging.getLogger(__name__)


class Taken(NamedTuple):
    name: str
    status: Status
    checksum: int
    fixed: bool  # Its name is one that holds picture after picture.
    when: float


class Folder(Source):
    """It is polled, because file events do not cross the network shares that cameras write to.

    Every file is taken, oldest first. Of what is there at the first look it takes only the present, which is the
    newest photo or the end of the newest clip, unless `backlog` is set. With `newest_only` it always does so.

    Two kinds of folder have marks too: a mount point has a `size` of 1, and one whose first look is still to come
    has as `changed` the time before which its files are old.
    """

    def __init__(self, address: str, options: SourceOptions, listener: Listener) -> None:
        super().__init__(address, options, listener)
        self.path = Path(address)
        self._marks: dict[str, Mark] = {}
        self._names: dict[tuple[int, int], str] = {}  # of the marks, by the time and size, which a renaming keeps
        self._listing = Listing(self.path)
        self._listed = self._listing.files
        self._old: dict[str, Status] = {}  # the newest files of the first look
        self._waiting: dict[str, float] = {}  # files not yet dealt with, and since when
        self._unreadable: dict[str, tuple[Status, float]] = {}  # as it was when it failed, and when that was
        self._rested: dict[str, float] = {}  # when a file that is replaced again and again may next be taken
        self._recent: deque[Taken] = deque(maxlen=_MOST_RECENT)
        self._leader: str | None = None  # the first name of the last picture that came under two
        self._began, self._inode = time.time_ns(), -1
        self._gone: set[str] = set()
        self._faults: dict[str, str] | None = None  # None before the first look
        self._known, self._behind, self._pause, self._forgot = False, False, 0.0, time.monotonic()
        self._listing_since = math.inf

    @staticmethod
    def name_of(address: str) -> str:
        return str(Path(address))

    def resume(self, marks: Mapping[str, Mark]) -> None:
        """Go on from an earlier run: whatever these marks do not cover came since, and is taken."""
        self._marks, self._known = dict(marks), True
        self._names = {mark[:2]: name for name, mark in marks.items()}

    def samples(self) -> Generator[Sample, None, None]:
        """Yield each photo, and a burst for `every` so many seconds of each clip, waiting when there are none."""
        if self._faults == {}:  # Say so again, for a listener that had given this folder up.
            self._listener(Event("online", self.name))
        threading.Thread(target=self._tell_of_hangs, args=(ended := threading.Event(),), daemon=True).start()
        try:
            while not self.stopped.is_set():
                ready = self.look()
                next_look = time.monotonic() + self._pause
                for name in self._from_newest(ready) if self._options.newest_only else ready:
                    for sample in self._take(name):
                        yield sample
                        if self.stopped.is_set():
                            return
                self.stopped.wait(next_look - time.monotonic())
        finally:
            ended.set()

    def look(self) -> list[str]:
        """List the folder, and return the files that seem whole and have not been dealt with, oldest first."""
        self._listing_since, work = time.monotonic(), time.thread_time()
        changes = self._listing.update(self._waiting)
        now, self._listing_since = time.monotonic(), math.inf
        # A large folder must not keep a core busy, but a new file need not wait long to show that it is whole.
        self._pause = POLL if None in changes.values() else max(POLL, 9 * (time.thread_time() - work))
        self._tell(self._listing.faults | self._unmounted())
        self._pass_over_the_old()
        self._follow_renamings([*self._waiting, *changes])
        if now - self._forgot >= FORGET_AFTER and not self._faults:
            self._forget_the_deleted()
        pending = (name for name in (*self._waiting, *changes) if name in self._listed and not self._is_done(name))
        self._waiting = {name: self._waiting.get(name, now) for name in pending}
        self._unreadable = {name: was for name, was in self._unreadable.items() if was[0] == self._listed.get(name)}
        self._rested = {name: when for name, when in self._rested.items() if when > now}
        ready = [name for name in self._waiting if self._is_ready(name, changes.get(name, self._listed[name]), now)]
        was_behind, self._behind = self._behind, len(ready) >= LONG_BACKLOG and not self._options.newest_only
        if self._behind and not was_behind:
            _log.warning("%s: %d files wait for their turn; --newest-only would skip them", self.name, len(ready))
        return self._by_age(ready)

    def _unmounted(self) -> dict[str, str]:
        """Where a share is not mounted, there is an empty folder, which is not the one that was there."""
        faults = {}
        for name, folder in self._listing.folders.items():
            mark = self._marks.get(name, Mark())
            was_mount, was_another = mark.size == 1, not name and self._marks and self._inode not in (-1, folder.inode)
            if (was_mount or was_another) and not (folder.is_mount or folder.subfolders or folder.files):
                faults[name] = "an empty folder has taken its place; is the share mounted?"
                continue
            self._inode = self._inode if name else folder.inode
            if folder.is_mount != was_mount:
                late = self._faults is not None and not any(each.startswith(name) for each in self._marks)
                self._keep({name: Mark(self._began if late else mark.changed, int(folder.is_mount))})
        return faults

    def _pass_over_the_old(self) -> None:
        """At the first look, which for a subfolder that cannot be read, or a share that is mounted late, is later."""
        for folder in self._listing.folders:
            mark = self._marks.get(folder, Mark())
            if self._known and mark.changed < 0:
                continue
            since, self._known = mark.changed if self._known else math.inf, True
            old = [name for name, status in self._listed.items() if name.startswith(folder) and status.changed < since]
            if not self._options.backlog:
                rest = self._from_newest(self._by_age(old), "from before it was watched; see --backlog")
                self._old |= {name: self._listed[name] for name in rest}
            unseen = {name: Mark(self._began) for name in self._listing.faults if name.startswith(folder)}
            self._keep({folder: Mark(size=1) if mark.size == 1 else None, **unseen})

    def _follow_renamings(self, names: list[str]) -> None:
        """A file with the time and size of one that was dealt with, and is no longer there, is that file."""
        marks = {}
        for name in (name for name in names if name in self._listed and not self._is_done(name)):
            changed, size, _ = self._listed[name]
            if (old := self._names.get((changed, size))) and self._listed.get(old, ())[:2] != (changed, size):
                marks[name] = self._marks[old]._replace(changed=changed, size=size)
        if marks:
            self._keep(marks)

    def _is_copy(self, name: str, status: Status) -> bool:
        """Whether its picture has been taken under another name, such as latest.jpg.

        A camera may also send the same bytes twice, as when it is dark. It numbers those, or sends them apart.
        """
        fixed = self._marks.get(name, Mark()).reached >= 0 or bool(_FIXED_NAME.match(Path(name).name))
        this, others = Taken(name, status, _checksum(self.path / name), fixed, time.monotonic()), list(self._recent)
        if (twin := self._names.get(status[:2])) and not (name in self._old or self._options.newest_only):
            others.append(Taken(twin, Status.of(self.path / twin), _checksum(self.path / twin), False, math.inf))
        for other in others:
            if other.name != name and (other.status.size, other.checksum) == (status.size, this.checksum):
                apart = abs(status.changed - other.status.changed) / 1e9
                at_once = apart < PATIENCE if fixed or other.fixed else apart < 1 and self._waiting[name] <= other.when
                if other.status == status or (at_once and not _are_numbered(name, other.name)):
                    self._leader = other.name
                    return True
        self._recent.append(this)
        return False

    def _is_done(self, name: str) -> bool:
        return name in self._marks and self._marks[name][:2] == self._listed[name][:2]

    def _is_ready(self, name: str, before: Status | None, now: float) -> bool:
        status = self._listed[name]
        if before is None or self._waiting[name] == now or name in self._rested:
            return False
        if name in self._unreadable:
            return now - self._unreadable[name][1] >= PATIENCE
        if status == before:
            return True
        # A photo that is replaced faster than we look never stands still, so decoding has to tell if it is whole.
        # It cannot tell while a file that was made at its full size is being filled in.
        filling = status[1:] == before[1:] and now - self._waiting[name] < PATIENCE
        return not filling and Path(name).suffix.lower() not in file_types.VIDEO_SUFFIXES

    def _by_age(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=lambda name: (self._listed[name].changed, name in self._marks, name))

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
            status = Status.of(path)
            if self._is_copy(name, status):
                self._keep({name: Mark(status.changed, status.size, reached=0)})
            elif not file_types.is_video(path):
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
            after = Status.of(self.path / name)
            if after != status and after.inode == status.inode:  # It was written to while we read it.
                return
        new = self._marks.get(name, Mark()).reached < 0  # It may have a mark already, if its upload stalled.
        if name == self._leader:  # It stands in for the new file that will follow it.
            new, self._leader = True, None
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

    def _note(self, marks: Marks) -> Marks:
        for name, mark in marks.items():
            if mark is None:
                self._marks.pop(name, None)
            else:
                self._marks[name], self._names[mark[:2]] = mark, name
        return marks

    def _keep(self, marks: Marks) -> None:
        self._listener(Event(None, self.name, marks=self._note(marks)))

    def _forget_the_deleted(self) -> None:
        """Only late, and only the oldest: a subfolder that is away looks the same."""
        gone = self._marks.keys() - self._listed.keys() - self._listing.folders.keys()
        long_gone = sorted(gone & self._gone, key=lambda name: self._marks[name].changed, reverse=True)
        if forgotten := long_gone[MOST_GONE:]:
            self._keep(dict.fromkeys(forgotten))
        self._names = {mark[:2]: name for name, mark in self._marks.items()}
        self._gone, self._forgot = gone, time.monotonic()

    def _tell(self, faults: dict[str, str]) -> None:
        """Uploads may be going unseen while any folder cannot be read, so then the camera counts as offline."""
        before, self._faults = self._faults, faults
        for name in faults.keys() - (before or {}).keys():
            self._report(self.path / name, f"{self.path / name}: {faults[name]}", None)
        if faults:
            name = min(faults)
            self._listener(Event("offline", self.name, {"cause": f"{name}: {faults[name]}".removeprefix(": ")}))
        elif before != {}:
            self._listener(Event("online", self.name))

    def _tell_of_hangs(self, ended: threading.Event) -> None:
        """Listing a share whose server is gone may never return."""
        while not ended.wait(HUNG / 6):
            if time.monotonic() - self._listing_since > HUNG:
                self._tell({"": f"the folder has not answered for {HUNG:g} s"})


def _checksum(path: Path) -> int:
    with path.open("rb") as file:
        return zlib.crc32(file.read(2**24))


def _are_numbered(one: str, other: str) -> bool:
    """Whether two files' names differ, and only in their digits."""
    names = {Path(one).name, Path(other).name}
    return len({re.sub(r"\d+", "0", name) for name in names}) < len(names)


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
