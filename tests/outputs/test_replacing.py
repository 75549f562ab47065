"""A file that is replaced keeps its owner, its permissions and its links."""

import errno
import os
import stat
from pathlib import Path

import pytest
from fake_model import listing

from raincap.system.storage import write_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs owners and modes")

REPLACING = pytest.mark.parametrize(
    ("command", "file"),
    [
        ("caption in/a.png --format xmp-description", "in/a.png.xmp"),
        ("caption in/a.png --format txt-sidecar", "in/a.txt"),
        ("caption in/a.png --output out.csv", "out.csv"),
        ("derain in/a.png --output .", "a.png"),
    ],
)


def access_to(file):
    status = Path(file).stat()
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


@REPLACING
def test_the_owner_and_the_mode_stay(run, command, file):
    Path(file).touch()
    Path(file).chmod(0o660)
    if os.geteuid() == 0:
        os.chown(file, 1234, 5678)
    before = access_to(file)
    assert run(f"{command} --overwrite")[0] == 0
    assert (access_to(file), Path(file).stat().st_size > 0) == (before, True)


@REPLACING
def test_a_read_only_file_is_refused(run, command, file):
    Path(file).touch(0o444)
    status, _, err = run(f"{command} --overwrite")
    assert (status > 0, "it is read-only" in err, Path(file).read_bytes()) == (True, True, b"")


def test_a_link_stays_a_link(run):
    Path("kept.png").touch()
    Path("a.png").symlink_to("kept.png")
    assert run("derain in/a.png --output . --overwrite")[0] == 0
    assert (Path("a.png").is_symlink(), Path("kept.png").read_bytes()[1:4]) == (True, b"PNG")


@pytest.mark.parametrize("new", ["short", "much longer than it was"])
def test_a_user_who_cannot_give_a_file_away_changes_it_in_place(tmp_path, monkeypatch, new):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    (file := tmp_path / "a.xmp").write_text("another user's")
    before = file.stat().st_ino
    monkeypatch.setattr("shutil.copystat", refuse)
    write_atomically(file, new)
    assert (file.read_text(), file.stat().st_ino, listing(tmp_path)) == (new, before, ["a.xmp"])
