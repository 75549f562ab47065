"""`raincap watch --check`."""

import itertools
from pathlib import Path

import pytest
from clips import BLUE, PASSWORD, camera
from fake_model import Lookout, runner
from PIL import Image
from watchers import receiver, upload

from raincap.cameras import checkup


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    Lookout.installed(monkeypatch)
    return runner(tmp_path, monkeypatch, capsys)


def test_it_saves_a_frame_with_its_zone_prints_the_scores_and_sends_only_the_test_alert(run):
    upload(Path("yard"), "1.jpg", BLUE)
    with receiver() as phone:
        status, out, _ = run(
            f"watch yard --check --when flood --when fog --zone 0,0.5,1,1 --output rows --webhook http://{phone.host}"
        )
    assert status == 0 and [post["alerts"] for post in phone.posts] == [["test"]]
    (saved,) = Path("raincap-check").iterdir()
    assert out.splitlines() == [
        f"yard: saved {saved}",
        "  blue",
        "  flood: 0.90 (true)",
        "  fog: 0.02 (alerts from 0.50)",
        f"test alert to webhook http://{phone.host}: sent",
    ]
    assert Image.open(saved).getpixel((80, 48))[1] > 150 > Image.open("yard/1.jpg").getpixel((80, 48))[1]
    assert not list(Path().glob("*rows*"))


def test_a_camera_that_fails_costs_only_itself(run, monkeypatch):
    monkeypatch.setattr(checkup, "PATIENCE", 3)
    Path("empty").mkdir()
    with camera(itertools.repeat([BLUE] * 30)) as road:
        sources = f"http://admin:wrong@{road.host}/a empty http://admin:{PASSWORD}@{road.host}/b"
        status, out, errors = run(f"watch {sources} --check")
    refused, empty, working, _, alert = out.splitlines()
    assert status == 1 and "FAILED" in refused and "401" in refused and "saved" in working
    assert empty == "empty: FAILED: no picture came in 3 s" and "nowhere to send it" in alert
    assert "wrong@" not in out + errors and "s3cret" not in out + errors


def test_a_receiver_that_fails_is_named(run):
    with receiver(lambda row: 404) as phone:
        status, out, _ = run(f"watch in --check --webhook http://{phone.host}/secret")
    assert status == 1 and "FAILED" in out and "404" in out and "secret" not in out
