"""Rules, and the webhook."""

import base64
import random
import threading
from dataclasses import replace
from itertools import pairwise, repeat
from urllib.parse import parse_qs, quote, urlsplit

import numpy as np
import pytest
from clips import BLUE, GREEN, PASSWORD, RED, camera, scene
from conftest import until
from fake_model import Lookout
from PIL import Image
from watchers import captions, read_rows, receiver, upload, watching

from raincap.cameras import camera as camera_rows
from raincap.cameras.delivery import courier
from raincap.cameras.rules import Rule, Trigger
from raincap.cameras.sources import folders


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(folders, "POLL", 0.01)
    monkeypatch.setattr(courier, "FIRST_RETRY", 0.01)
    monkeypatch.setattr(courier, "LONGEST_RETRY", 0.02)
    monkeypatch.delenv("http_proxy", raising=False)


def folder_of(tmp_path, *colours, first=0):
    """A photo of each colour, 100 seconds apart."""
    for number, colour in enumerate(colours, first):
        upload(tmp_path / "gate", f"{number}.jpg", colour, 1000 + 100 * number)
    return tmp_path / "gate"


def firings(probabilities, **rule):
    trigger = Trigger(Rule.model_validate({"if": "flood", **rule}))
    return [second for second, each in enumerate(probabilities) if trigger.fires(each, second)]


@pytest.mark.parametrize(
    "probabilities, rule, fired",
    [
        ([0.1, 0.5, 0.9, 0.9], {}, [1]),
        ([0.6, 0.45, 0.55, 0.31, 0.6, 0.29, 0.45, 0.6], {}, [0, 7]),
        ([0.7, 0.8, 0.69, 0.8], {"above": 0.8, "below": 0.7}, [1, 3]),
        ([1, 0, 1, 0, 0, 0, 0, 1], {"cooldown": 5}, [0, 7]),
        ([1, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1], {"cooldown": 5}, [0, 5]),
        ([1] * 8, {"cooldown": 3, "repeat": True}, [0, 3, 6]),
    ],
)
def test_when_a_rule_fires(probabilities, rule, fired):
    assert firings(probabilities, **rule) == fired


def test_two_alerts_always_have_a_cool_down_and_a_clear_frame_between_them():
    rng = random.Random(0)
    for cooldown in range(20):
        probabilities = [rng.random() for _ in range(300)]
        fired = firings(probabilities, cooldown=cooldown)
        assert len(fired) > 5
        assert all(b - a >= cooldown and min(probabilities[a:b]) < 0.3 for a, b in pairwise(fired))


def test_rules_fire_once_save_their_frame_and_are_posted(tmp_path):
    gate = folder_of(tmp_path, RED, BLUE, BLUE, GREEN, BLUE)
    with receiver() as server:
        url = f"http://me:p%40ss@{server.host}/topic?tpl=1&m={{{{.message}}}} now"
        with watching(gate, backlog=True, when=["flood", "Is it green?"], save=tmp_path / "kept", webhook=url) as rows:
            until(lambda: len(rows) == 5)
    assert [row.get("alerts") for row in rows] == [None, ["flood"], None, ["Is it green?"], ["flood"]]
    assert server.posts == [row for row in rows if "alerts" in row]
    assert rows[1]["message"] == f"{gate} (flood): blue" and len({row["id"] for row in server.posts}) == 3
    assert np.abs(np.asarray(Image.open(rows[1]["frame"])).astype(int) - scene(BLUE)).mean() < 5
    path, headers = server.last
    assert parse_qs(urlsplit(path).query) == {"tpl": ["1"], "m": ["{{.message}} now"]}
    assert headers["Content-Type"] == "application/json"
    assert base64.b64decode(headers["Authorization"].removeprefix("Basic ")) == b"me:p@ss"


def test_a_rule_that_is_still_true_after_a_restart_or_a_blank_frame_does_not_fire_again(tmp_path):
    class Blinded(Lookout):
        def caption(self, photo, **options):
            caption = super().caption(photo, **options)
            return replace(caption, blank=caption.text == "green")

    output = tmp_path / "rows.jsonl"
    for number, colour in enumerate([BLUE, BLUE, GREEN, BLUE, RED, BLUE]):
        with watching(folder_of(tmp_path, colour, first=number), when="flood", output=output, model=Blinded()):
            until(lambda: len(read_rows(output)) > number)  # noqa: B023
    assert ["alerts" in row for row in read_rows(output)] == [True, False, False, False, False, True]


def test_a_still_scene_is_looked_at_again_when_a_cool_down_ends():
    with camera(repeat([BLUE])) as server:
        url = f"http://admin:{quote(PASSWORD, safe='')}@{server.host}/a.jpg"
        with watching(url, when="flood", repeat=True, cooldown=0.05, refresh=0) as rows:
            until(lambda: len(rows) >= 3)
    assert all(row["alerts"] == ["flood"] for row in rows)


def test_a_model_with_no_probabilities_is_taken_at_its_word(tmp_path, caplog):
    class Plain(Lookout):
        def caption(self, photo, **options):
            caption = super().caption(photo, **options)
            return replace(caption, text="A flooded street." if caption.text == "blue" else "A street.", tags={})

    with watching(folder_of(tmp_path, RED, BLUE), backlog=True, when="flood", model=Plain()) as rows:
        until(lambda: len(rows) == 2)
    assert ["alerts" in row for row in rows] == [False, True] and caplog.text.count("its words decide") == 1


def test_the_rule_offline_fires_once_a_camera_has_stayed_away(tmp_path, monkeypatch):
    (gate := tmp_path / "gate").mkdir()
    with receiver() as server, watching(gate, when="offline", webhook=f"http://{server.host}") as rows:
        gate.rmdir()
        until(lambda: len(rows) == 2)
        monkeypatch.setattr(camera_rows, "GRACE", 0)
        until(lambda: server.posts)
        gate.mkdir()
        until(lambda: len(rows) == 4)
    assert [row["event"] for row in rows] == ["error", "offline", "offline", "online"]
    assert server.posts == [row for row in rows if "alerts" in row] == [rows[2]]


def test_a_dead_receiver_costs_no_row_and_gets_them_all_in_order_after_a_restart(tmp_path, caplog):
    gate, output = folder_of(tmp_path, RED, GREEN, BLUE), tmp_path / "rows.jsonl"
    with receiver(listening=False) as server:
        options = {"backlog": True, "output": output, "webhook": f"http://me:s3cret@{server.host}/s3cret?s3cret"}
        with watching(gate, **options):
            until(lambda: len(read_rows(output)) == 3 and "trying again" in caplog.text)
        server.start()
        with watching(gate, **options):
            until(lambda: len(server.posts) == 3)
    assert server.posts == read_rows(output) and "s3cret" not in caplog.text


def test_a_receiver_that_hangs_stalls_no_caption(tmp_path):
    go_on = threading.Event()
    with (
        receiver(lambda row: go_on.wait(60) and 200) as server,
        watching(folder_of(tmp_path, RED), webhook=f"http://{server.host}") as rows,
    ):
        until(lambda: server.posts)
        folder_of(tmp_path, GREEN, BLUE, first=1)
        until(lambda: len(rows) == 3)
        assert len(server.posts) == 1
        go_on.set()
    assert captions(server.posts) == ["red", "green", "blue"]
