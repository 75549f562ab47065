"""No alert is lost: the outbox, through outages, restarts and a full disk."""

import errno
import json
import os
import random
import resource
import shutil
import sqlite3
import threading
import time
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path

import pytest
from clips import BLUE, GREEN, RED
from conftest import until
from watchers import process, read_rows, receiver, upload, watching

from raincap.cameras import delivery
from raincap.cameras.config import gather
from raincap.cameras.delivery import courier, webhook
from raincap.cameras.delivery.journal import CameraJournal, Post
from raincap.cameras.reports import Report
from raincap.cameras.sources import folders


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(folders, "POLL", 0.01)
    monkeypatch.setattr(courier, "FIRST_RETRY", 0.01)
    monkeypatch.setattr(courier, "LONGEST_RETRY", 0.02)


@contextmanager
def posting(server, count, path=""):
    """Yields what tells that all of `count` posts have been taken."""
    with closing(CameraJournal(None)) as journal:
        journal.record({}, posts=[Post("webhook", {"id": number}) for number in range(count)])
        with closing(courier.Courier(webhook.Webhook(f"http://{server.host}{path}"), journal)):
            yield lambda: not journal.waiting("webhook")


@contextmanager
def full_disk():
    """No file of this process can be written."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def ids(rows):
    return [row["id"] for row in rows]


@pytest.mark.parametrize("status", [500, 503, 429, 404, 401, 302, None])
def test_a_receiver_that_fails_for_a_while_gets_everything_in_order(status):
    answers = iter([status] * 8)
    with receiver(lambda row: next(answers, 204)) as server, posting(server, 3) as done:
        until(done)
    assert ids(server.posts) == [0] * 9 + [1, 2]


def test_a_row_that_gets_no_answer_is_sent_again(monkeypatch):
    monkeypatch.setattr(webhook, "TIMEOUT", 0.2)
    go_on = threading.Event()
    with receiver(lambda row: 200 if len(server.posts) > 1 else go_on.wait(60) and None) as server:
        with posting(server, 1) as done:
            until(done)
        go_on.set()
    assert set(ids(server.posts)) == {0} and len(server.posts) > 1


def test_a_row_that_is_refused_lets_the_others_pass_and_is_not_given_up(monkeypatch):
    monkeypatch.setattr(courier, "PATIENCE", 0.02)
    taken = []

    def answer(row):
        return 400 if row["id"] == 0 and len(taken) < 2 else taken.append(row["id"]) or 200

    with receiver(answer) as server, posting(server, 3) as done:
        until(done)
    assert taken == [1, 2, 0]


@pytest.mark.parametrize("takes_get", [False, True])
def test_nothing_is_posted_to_home_assistant_before_its_automation_is_up(takes_get, monkeypatch):
    asked = []

    def get(request):
        asked.append(len(server.posts))
        request.send_response(200 if takes_get or len(asked) < 4 else 405)
        request.send_header("Content-Length", "0")
        request.end_headers()

    monkeypatch.setattr(webhook, "LONGEST_START", 0.2 if takes_get else 600)
    with receiver() as server:
        monkeypatch.setattr(server.RequestHandlerClass, "do_GET", get, raising=False)
        with posting(server, 2, "/api/webhook/secret") as done:
            until(done)
    assert ids(server.posts) == [0, 1] and (set(asked) == {0} if takes_get else asked == [0, 0, 0, 0, 1])


@pytest.mark.parametrize("with_output", [True, False])
def test_alerts_outlast_a_kill_and_a_jump_of_the_clock(with_output, tmp_path, monkeypatch):
    gate, options = tmp_path / "gate", {"output": tmp_path / "rows.jsonl"} if with_output else {}
    upload(gate, "a.jpg", BLUE)
    with receiver(lambda row: 500) as server:
        options |= {"when": "flood", "webhook": f"http://me:s3cret@{server.host}/s3cret"}
        with process(gate, *(f"--{key}={value}" for key, value in options.items())):
            (alert, *_) = until(lambda: server.posts)
        kept = [*tmp_path.glob(".*.state"), *Path(os.environ["XDG_STATE_HOME"]).rglob("*.state")]
        assert len(kept) == 1 and b"s3cret" not in kept[0].read_bytes()
        (gate / "a.jpg").unlink()
        taken, now = [], time.time
        server.answer = lambda row: taken.append(row) or 200
        monkeypatch.setattr(time, "time", lambda: now() + 30 * 86400)
        with watching(gate, **options):
            until(lambda: taken)
    assert alert in taken and kept[0].exists() == with_output


def test_the_outbox_is_a_queue_for_each_receiver_through_restarts_and_full_disks(tmp_path):
    rng, expected = random.Random(0), {"a": [], "b": []}
    for run in range(12):
        with closing(CameraJournal(tmp_path / "state", tmp_path / "rows")) as journal:
            assert journal.recall("files") == ({"\udce9": run - 1} if run else {})
            for step in range(6):
                name = rng.choice("ab")
                with full_disk() if rng.random() < 0.4 else nullcontext():
                    if expected[name] and rng.random() < 0.4:
                        journal.remove(journal.waiting(name)[0])
                        del expected[name][0]
                    else:
                        expected[name].append(Post(name, {"id": [run, step]}, rng.randbytes(5000)))
                        journal.record({}, posts=expected[name][-1:])
                    journal.record({"files": {"\udce9": run}})
                    assert {name: list(map(journal.read, journal.waiting(name))) for name in "ab"} == expected
    with closing(sqlite3.connect(tmp_path / "state")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (2,)


@pytest.mark.parametrize("from_the_start", [False, True])
def test_a_full_disk_costs_rows_of_the_log_and_no_alert(from_the_start, tmp_path, caplog):
    gate, output = tmp_path / "gate", tmp_path / "rows.jsonl"
    upload(tmp_path, "a.jpg", RED)
    gate.mkdir()
    with receiver() as server, ExitStack() as disk:
        disk.enter_context(full_disk() if from_the_start else nullcontext())
        with watching(gate, backlog=True, output=output, webhook=f"http://{server.host}"):
            with disk, full_disk():
                (tmp_path / "a.jpg").rename(gate / "a.jpg")
                until(lambda: server.posts)
            upload(gate, "b.jpg", GREEN)
            until(lambda: len(server.posts) == 2)
    assert [post["message"] for post in server.posts] == [f"{gate}: red", f"{gate}: green"]
    assert read_rows(output) == server.posts[1:] and caplog.text.count("left out") == 1


def test_saving_pauses_with_one_alert_before_the_disk_is_full_and_deletes_nothing(tmp_path, monkeypatch):
    gate, usage, free = tmp_path / "gate", shutil.disk_usage(tmp_path), [600e6]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(total=1e12, free=free[0]))
    gate.mkdir()
    options = {"when": "flood", "repeat": True, "cooldown": 0, "save": tmp_path / "kept", "backlog": True}
    with receiver() as server, watching(gate, webhook=f"http://{server.host}", **options) as rows:
        for number, free[0] in enumerate([600e6, 499e6, 400e6, 600e6]):
            upload(gate, f"{number}.jpg", BLUE, 1000 + number)
            until(lambda: sum("caption" in row for row in rows) > number)  # noqa: B023
    assert [(post["alerts"], "frame" in post) for post in server.posts] == [
        (["flood"], True),
        (["saving paused"], False),
        (["flood"], False),
        (["flood"], False),
        (["flood"], True),
    ]
    assert sorted(map(str, (tmp_path / "kept").rglob("*.jpg"))) == [row["frame"] for row in rows if "frame" in row]


def test_rows_printed_to_a_full_disk_cost_no_alert(tmp_path):
    def no_room(line):
        raise OSError(errno.ENOSPC, "No space left on device")

    row = {"time": "noon", "camera": str(tmp_path), "event": "offline"}
    with receiver() as server:
        settings = gather([str(tmp_path)], {"webhook": f"http://{server.host}"})
        with closing(delivery.Delivery(settings, no_room)) as out:
            for _ in range(2):
                out.publish(Report(dict(row), True, {}, None))
            until(lambda: len(server.posts) == 2)
    assert server.posts[0]["message"] == f"{tmp_path}: [offline]"


def test_version_1_is_migrated_without_its_tokens_even_if_the_disk_is_full_at_first(tmp_path):
    url, state = "rtsps://127.0.0.1:7441/Xk3Token9Qz", tmp_path / "state"
    row = {"camera": url, "source": url, "message": f"{url} (flood): blue", "id": "1"}
    lines = [
        {"format_version": 1},
        {"cameras": {url: {"rules": []}}, "outbox": {"a": [0, "{}", False], "b": [0, json.dumps(row), True]}},
        {"outbox": {"a": None}},
    ]
    state.write_text("".join(json.dumps(line) + "\n" for line in lines))
    name = "rtsps://127.0.0.1:7441/***"
    for disk in (full_disk, nullcontext, nullcontext):
        with disk(), closing(CameraJournal(state, tmp_path / "rows", sources={name: url})) as journal:
            (post,) = map(journal.read, journal.waiting("webhook"))
            assert post.row == {"camera": name, "source": name, "message": f"{name} (flood): blue", "id": "1"}
            assert journal.recall("cameras") == {name: {"rules": []}}
    assert state.read_bytes().startswith(b"SQLite") and b"Token" not in state.read_bytes()


def test_a_test_alert_tells_how_each_receiver_took_it(tmp_path):
    with receiver() as good, receiver(lambda row: 403) as bad:
        flags = {"webhook": f"http://{bad.host}/s3cret", "notify": [f"json://{good.host}", f"json://{bad.host}/s3cret"]}
        outcome = delivery.send_test_alert(gather([str(tmp_path)], flags), b"picture")
    assert outcome == {
        f"webhook http://{bad.host}": "HTTP 403",
        "notify JSON": None,
        "notify JSON #2": "not sent (403)",
    }
    assert "This is a test" in good.posts[0]["message"] and len(good.posts[0]["attachments"]) == 1
