"""Upload folders that are renamed, away, unreadable, unmounted or huge, and pictures that come under two names."""

import errno
import os
import shutil
import threading
from contextlib import closing
from pathlib import Path

import pytest
from clips import BLUE, GREEN, RED, jpeg
from conftest import until
from PIL import Image
from watchers import upload, watching

from raincap.cameras.sources import folders, listing
from raincap.cameras.sources.samples import Mark, SourceOptions


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(folders, "POLL", 0.001)


@pytest.fixture
def gate(tmp_path):
    (tmp_path / "gate").mkdir()
    return tmp_path / "gate"


class Run:
    """One run on a folder, which keeps its marks as the journal does."""

    def __init__(self, path, marks=None):
        self.path, self.marks, self.events = path, dict(marks or {}), []
        self.folder = folders.Folder(str(path), SourceOptions(every=0.001), self.hear)
        if marks is not None:
            self.folder.resume(marks)
        self.folder.look()

    def hear(self, item):
        self.marks = {name: mark for name, mark in {**self.marks, **(item.marks or {})}.items() if mark}
        if getattr(item, "kind", None) and (not self.events or self.events[-1].kind != item.kind):
            self.events.append(item)

    @property
    def kinds(self):
        return [event.kind for event in self.events]

    def taken(self):
        """The names of the files that it takes in a few looks. Those that are owed no row are in brackets."""
        looks, names = iter(range(4)), []
        self.folder.stopped.clear()
        self.folder.stopped.wait = lambda _: next(looks, None) is None and self.folder.stopped.set()
        with closing(self.folder.samples()) as samples:
            for sample in samples:
                self.hear(sample)
                name = Path(sample.source).relative_to(self.path).as_posix()
                names.append(name if sample.upload else f"({name})")
        return names


def old_uploads(folder):
    for number in range(3):
        upload(folder, f"{number}.jpg", number, 1000 + number)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("move", [Path.rename, shutil.copytree])
def test_a_subfolder_that_is_renamed_copied_or_away_replays_nothing(gate, tmp_path, move, restart):
    old_uploads(gate / "may")
    run = Run(gate)
    assert run.taken() == ["may/2.jpg"]
    steps = [(gate / "may", tmp_path / "away"), (tmp_path / "away", gate / "back"), (gate / "back", gate / "archive")]
    for number, step in enumerate(steps):
        move(*step)
        upload(gate, f"new{number}.jpg", RED)
        run = Run(gate, run.marks) if restart else run
        assert run.taken() == [f"new{number}.jpg"]


def test_the_marks_of_the_first_release_cover_a_renamed_subfolder(gate):
    old_uploads(gate / "june")
    sizes = [(gate / "june" / f"{number}.jpg").stat().st_size for number in range(2)]
    stored = {"may/0.jpg": [10**12, sizes[0], [0, 0], -1.0], "june/1.jpg": [1001 * 10**9, sizes[1], [0, 0], 0]}
    assert Run(gate, {str(Path(name)): Mark(*mark) for name, mark in stored.items()}).taken() == ["june/2.jpg"]


def test_another_picture_of_the_same_time_and_size_is_taken(gate):
    run = Run(gate)
    for name in ("red", "blue"):
        Image.new("RGB", (64, 48), name).save(gate / f"{name}.bmp")
        os.utime(gate / f"{name}.bmp", (1000, 1000))
        assert run.taken() == [f"{name}.bmp"]


def test_only_the_oldest_marks_of_files_long_gone_are_let_go(gate, monkeypatch):
    monkeypatch.setattr(folders, "MOST_GONE", 1)
    run = Run(gate)
    old_uploads(gate / "may")
    run.taken()
    shutil.rmtree(gate / "may")
    assert not run.taken() and len(run.marks) == 3
    monkeypatch.setattr(folders, "FORGET_AFTER", 0)
    run.taken()
    assert [Path(name) for name in run.marks] == [Path("may/2.jpg")]


@pytest.mark.parametrize("second", [os.link, os.symlink, shutil.copy, shutil.copy2])
@pytest.mark.parametrize("name", ["lastsnap.jpg", "now.jpg"])
def test_a_picture_under_two_names_is_taken_once(gate, second, name):
    run = Run(gate)
    for number in range(3):
        upload(gate, f"{number}.jpg", number)
        (gate / name).unlink(missing_ok=True)
        second(gate / f"{number}.jpg", gate / name)
        assert run.taken() == [f"{number}.jpg"]


@pytest.mark.parametrize("names", [("{}.jpg", "latest.jpg"), ("latest.jpg", "{}.jpg")])
def test_a_picture_whose_second_name_comes_later_is_owed_one_row(gate, names):
    run = Run(gate)
    for number in range(3):
        first, second = (name.format(number) for name in names)
        upload(gate, first, number)
        assert run.taken() == [first]
        shutil.copy(gate / first, gate / second)
        assert run.taken() == []


def test_a_picture_that_is_renamed_once_it_has_been_taken_is_not_taken_again(gate):
    run = Run(gate)
    upload(gate, "upload.jpg", RED)
    assert run.taken() == ["upload.jpg"]
    (gate / "upload.jpg").rename(gate / "1200.jpg")
    upload(gate, "upload.jpg", BLUE)
    assert run.taken() == ["(upload.jpg)"]


def test_equal_photos_that_are_numbered_or_sent_apart_are_each_taken(gate):
    run = Run(gate)
    for names in (["cam_09.jpg", "cam_10.jpg"], ["other.jpg"]):
        for name in names:
            (gate / name).write_bytes(jpeg(RED))
        assert run.taken() == names


def forbid(patch, folder):
    """Root may read any folder, so its mode will not do."""

    def listdir(path, real=os.listdir):
        if Path(path) == folder:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path)

    patch.setattr(os, "listdir", listdir)


def test_a_subfolder_that_cannot_be_read_is_an_error_and_offline_and_holds_up_no_other(gate, monkeypatch):
    old_uploads(gate / "may")
    with watching(gate) as rows:
        until(lambda: any("caption" in row for row in rows))
        forbid(monkeypatch, gate / "may")
        upload(gate, "new.jpg", GREEN)
        until(lambda: "green" in (row.get("caption") for row in rows))
        monkeypatch.undo()
        until(lambda: "online" in (row.get("event") for row in rows))
    error, offline, _ = [row for row in rows if "event" in row and "files" not in row]
    assert (error["source"], offline["event"]) == (str(gate / "may"), "offline")
    assert "Permission denied" in error["error"] and "may" in offline["cause"]


@pytest.mark.parametrize("restart", [False, True])
def test_a_subfolder_that_could_not_be_read_at_first_gives_only_its_newest_and_what_came_since(gate, restart):
    old_uploads(gate / "may")
    with pytest.MonkeyPatch.context() as patch:
        forbid(patch, gate / "may")
        run = Run(gate)
        assert run.taken() == []
    upload(gate / "may", "new.jpg", RED, 2**32)
    assert (Run(gate, run.marks) if restart else run).taken() == ["may/2.jpg", "may/new.jpg"]


@pytest.mark.parametrize("place", ["", "share"])
def test_a_share_is_offline_while_it_is_not_mounted_and_replays_nothing(gate, tmp_path, place, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path, ".mounted").exists())
    old_uploads(away := tmp_path / "away")
    (away / ".mounted").touch()
    (point := gate / place).mkdir(exist_ok=True)
    run = Run(gate)
    away.replace(point)
    assert run.taken() == [Path(place, "2.jpg").as_posix()]
    point.rename(away)
    point.mkdir()
    for each in (run, restarted := Run(gate, run.marks)):
        assert each.taken() == [] and each.kinds[-2:] == ["error", "offline"]
    upload(away, "3.jpg", RED)
    away.replace(point)
    assert restarted.taken() == [Path(place, "3.jpg").as_posix()] and restarted.kinds[-1] == "online"


def test_a_folder_that_is_only_emptied_stays_online(gate):
    upload(gate, "a.jpg", RED)
    (run := Run(gate)).taken()
    (gate / "a.jpg").unlink()
    assert (run.taken(), run.kinds, Run(gate, run.marks).kinds) == ([], ["online"], ["online"])


def test_a_share_that_hangs_is_offline(gate, monkeypatch):
    monkeypatch.setattr(folders, "HUNG", 0.3)
    back, real = threading.Event(), os.listdir
    with watching(gate) as rows:
        monkeypatch.setattr(os, "listdir", lambda path: back.wait(60) and real(path))
        until(lambda: len(rows) == 2)
        back.set()
        until(lambda: len(rows) == 3)
    assert [row["event"] for row in rows] == ["error", "offline", "online"]


def test_a_new_upload_is_found_without_asking_after_each_old_file(gate, monkeypatch):
    upload(gate, "0.jpg", RED, 1000)
    for number in range(1, 3000):
        os.link(gate / "0.jpg", gate / f"{number}.jpg")
    (run := Run(gate)).taken()
    asked, real = [], os.stat
    with monkeypatch.context() as patch:
        patch.setattr(listing, "SWEEP", 0)
        patch.setattr(os, "stat", lambda path, **options: asked.append(path) or real(path, **options))
        upload(gate, "new.jpg", BLUE)
        assert run.taken() == ["new.jpg"] and len(asked) < 1000
    (gate / "5.jpg").unlink()
    upload(gate, "5.jpg", GREEN)  # An old name comes round again.
    assert until(run.taken) == ["5.jpg"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_what_only_has_a_photo_s_name_is_passed_over(gate):
    run = Run(gate)
    os.mkfifo(gate / "pipe.jpg")
    (gate / "loop.jpg").symlink_to("loop.jpg")
    upload(gate, "a.jpg", RED)
    assert (run.taken(), run.kinds) == (["a.jpg"], ["online"])
