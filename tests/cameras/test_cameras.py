"""Many cameras on one model, folders, the log, and stopping."""

import json
import os
import random
import shutil
import signal
import socket
import sqlite3
import threading
import time
from collections import Counter
from contextlib import closing
from functools import partial
from itertools import islice, repeat
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from clips import BLUE, GREEN, PASSWORD, RED, YELLOW, camera, jpeg, scene, write_clip
from conftest import run_in_process, until
from fake_model import Lookout
from PIL import Image
from watchers import captions, process, read_rows, receiver, upload, watching

import raincap
from raincap.cameras import feeds
from raincap.cameras.delivery import journal
from raincap.cameras.sources import folders, streams
from raincap.cameras.sources.samples import Sample
from raincap.video import watch
from raincap.video.selection import Selector

LOGIN = f"admin:{quote(PASSWORD, safe='')}"
NAMES = ["red", "green", "blue", "yellow"]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(streams, "FIRST_RETRY", 0.01)
    monkeypatch.setattr(folders, "POLL", 0.01)
    monkeypatch.delenv("http_proxy", raising=False)
    monkeypatch.setitem(vars(raincap), "load", lambda *_, **__: Lookout())


@pytest.fixture
def gate(tmp_path):
    (tmp_path / "gate").mkdir()
    return tmp_path / "gate"


def events(rows):
    return [row["event"] for row in list(rows) if "event" in row]


def files(rows):
    return [Path(row["source"]).name for row in list(rows) if "caption" in row]


def test_photos_that_come_at_once_get_a_row_each_even_if_alike(gate, tmp_path):
    for second, name in enumerate("cab"):
        upload(tmp_path / "today", f"{name}.jpg", RED, 1000 + second)
    with watching(gate) as rows:
        (tmp_path / "today").rename(gate / "today")
        until(lambda: len(rows) == 3)
    assert files(rows) == ["c.jpg", "a.jpg", "b.jpg"]


@pytest.mark.parametrize("backlog, taken, skipped", [(False, ["2.jpg"], [2]), (True, ["0.jpg", "1.jpg", "2.jpg"], [])])
def test_old_files_are_worked_off_or_their_skipping_is_said(gate, backlog, taken, skipped, caplog):
    for number in range(3):
        upload(gate, f"{number}.jpg", number, 1000 + number)
    with watching(gate, backlog=backlog) as rows:
        until(lambda: "2.jpg" in files(rows))
    assert (files(rows), [row["files"] for row in rows if "files" in row]) == (taken, skipped)
    assert ("skipped 2 files" in caplog.text) == bool(skipped)


def test_newest_only_skips_and_says_so(gate, tmp_path):
    for number in range(3):
        upload(tmp_path / "today", f"{number}.jpg", number, 1000 + number)
    with watching(gate, newest_only=True) as rows:
        (tmp_path / "today").rename(gate / "today")
        until(lambda: files(rows))
    assert (rows[0]["files"], files(rows)) == (2, ["2.jpg"])


def test_an_uploaded_clip_is_captioned_whole(gate, tmp_path):
    clip = write_clip(tmp_path / "clip.mp4", [scene(colour) for colour in (RED, GREEN, BLUE) for _ in range(10)])
    with watching(gate, every=1) as rows:
        clip.rename(gate / "clip.mp4")
        until(lambda: len(rows) == 3)
    assert [(row["start"], row["caption"]) for row in rows] == [(0, "red"), (1, "green"), (2, "blue")]
    with closing(watch(Lookout(), gate, backlog=True)) as live:
        assert [(each.start, each.text) for each in islice(live, 3)] == [(0, "red"), (1, "green"), (2, "blue")]


def test_a_clip_whose_upload_stalls_goes_on_where_it_was_and_another_of_its_name_starts_anew(gate, tmp_path):
    pictures = [scene(colour) for colour in (RED, GREEN, BLUE, YELLOW) for _ in range(10)]
    whole = write_clip(tmp_path / "a.ts", pictures).read_bytes()
    with watching(gate, every=1) as rows:
        (gate / "clip.ts").write_bytes(whole[: len(whole) // 376 * 188])
        until(lambda: "green" in captions(rows))
        (gate / "clip.ts").write_bytes(whole)
        until(lambda: "yellow" in captions(rows))
        write_clip(tmp_path / "b.ts", pictures[::-1][:20]).replace(gate / "clip.ts")
        until(lambda: len(captions(rows)) == 6)
    assert captions(rows) == [*NAMES, "yellow", "blue"]


@pytest.mark.parametrize("atomic", [True, False])
def test_a_photo_that_is_replaced_before_every_look_is_still_seen(gate, atomic, monkeypatch):
    colour, listing, second = [RED], folders.Folder.look, iter(range(1000, 10**6))

    def replace_then_list(folder):
        if atomic:
            upload(gate, "latest.jpg", colour[0], next(second))
        else:
            (gate / "latest.jpg").write_bytes(jpeg(colour[0]) + bytes((now := next(second)) % 2))
            os.utime(gate / "latest.jpg", (now, now))
        return listing(folder)

    monkeypatch.setattr(folders.Folder, "look", replace_then_list)
    with watching(gate, model=(model := Lookout())) as rows:
        until(lambda: captions(rows) and next(second) > 1030)
        colour[0] = BLUE
        until(lambda: "blue" in captions(rows))
    assert (captions(rows), len(model.photos)) == (["red", "blue"], 2)


def test_a_broken_upload_gets_an_error_row_and_holds_up_no_other(gate, monkeypatch):
    monkeypatch.setattr(folders, "PATIENCE", 0.2)
    with watching(gate) as rows:
        (gate / "broken.jpg").write_bytes(jpeg(RED)[:1200])
        upload(gate, "good.jpg", GREEN)
        until(lambda: len(rows) == 2)
    assert (files(rows), events(rows)) == (["good.jpg"], ["error"])
    assert "broken.jpg: " in next(row["error"] for row in rows if "error" in row)


def test_a_share_that_goes_and_returns_gets_rows_and_is_not_captioned_again(gate, tmp_path):
    with watching(gate) as rows:
        upload(gate, "a.jpg", RED)
        until(lambda: files(rows))
        gate.rename(tmp_path / "away")
        gate.mkdir()  # the empty place where it is mounted
        until(lambda: events(rows) == ["error", "offline"])
        upload(tmp_path / "away", "b.jpg", BLUE)
        (tmp_path / "away").replace(gate)
        until(lambda: "b.jpg" in files(rows))
    assert (files(rows), events(rows)) == (["a.jpg", "b.jpg"], ["error", "offline", "online"])


def test_a_busy_camera_and_dead_ones_hold_up_no_other(gate, tmp_path, caplog):
    yard, seen = tmp_path / "yard", []
    yard.mkdir()
    for number in range(40):
        upload(gate, f"{number}.jpg", RED, 1000 + number)

    class Slow(Lookout):
        def caption(self, photo, **options):
            seen.append((caption := super().caption(photo, **options)).text)
            if len(seen) == 2:
                upload(yard, "a.jpg", BLUE)
                until(queued.is_set)
            return caption

    queued, put = threading.Event(), feeds.FairQueue.put

    def noting(turns, name, item):
        put(turns, name, item)
        if name == str(yard) and isinstance(item, feeds.Look):
            queued.set()

    with socket.socket() as silent, camera() as refusing, pytest.MonkeyPatch.context() as patch:
        patch.setattr(feeds.FairQueue, "put", noting)
        silent.bind(("127.0.0.1", 0))
        silent.listen()
        dead = [f"rtsp://admin:s3cret@127.0.0.1:{silent.getsockname()[1]}/", f"http://admin:s3cret@{refusing.host}/a"]
        with watching(gate, yard, *dead, backlog=True, model=Slow()) as rows:
            until(lambda: len(seen) == 41 and events(rows))
            silent.close()
    assert seen.index("blue") == 2
    assert "401" in rows[[row.get("event") for row in rows].index("offline")]["cause"]
    assert "s3cret" not in json.dumps(rows) + caplog.text and all(row["source"] for row in rows)


def test_a_visit_is_not_lost_among_other_changes_while_the_model_is_busy(caplog):
    rng = random.Random(0)
    for _ in range(200):
        turns, shown = feeds.FairQueue(), [level for level in (0, 50, 0) for _ in range(rng.randint(1, 5))]
        for number, level in enumerate(shown):
            outline, stirred = np.array([level + rng.gauss(0, 3)]), np.arange(len(shown)) == number
            turns.put("gate", feeds.Look(Sample("gate", [], start=number), None, outline, stirred, True))
        looks = [look for _, look in iter(partial(turns.take, 0), None)]
        kept = [look.sample.start for look in looks]
        assert (sum(look.stirred for look in looks) == 1).all()
        assert [shown[number] for number in kept] == [0, 50, 0] and kept[-1] == len(shown) - 1
    assert "gate: it changes faster" in caplog.text


def test_visitors_to_every_camera_during_one_slow_caption_are_each_alerted_once(monkeypatch):
    go_on, queued, put = threading.Event(), Counter(), feeds.FairQueue.put

    class Slow(Lookout):
        def caption(self, photo, **options):
            assert go_on.wait(60)
            return super().caption(photo, **options)

    def counting(turns, name, item):
        put(turns, name, item)
        queued[name] += isinstance(item, feeds.Look)

    monkeypatch.setattr(feeds.FairQueue, "put", counting)
    with camera(repeat([GREEN])) as server:
        urls = [f"http://{LOGIN}@{server.host}/{name}.jpg" for name in "abc"]
        with watching(*urls, when="person", cooldown=0, every=0.05, model=Slow()) as rows:
            for step, colour in enumerate([GREEN, RED, BLUE], 1):
                server.shows = repeat([colour])
                until(lambda: sum(count >= step for count in list(queued.values())) == 3)  # noqa: B023
            go_on.set()
            until(lambda: captions(rows).count("blue") == 3)
    alerted = Counter((row["camera"], row["caption"]) for row in rows if "alerts" in row)
    assert alerted == {(name, "red"): 1 for name in queued}


def test_an_upload_that_stalls_for_long_gets_its_row_in_the_end_though_the_scene_is_the_same(gate, monkeypatch):
    monkeypatch.setattr(folders, "PATIENCE", 0.05)
    with watching(gate) as rows:
        upload(gate, "a.jpg", RED)
        (gate / "b.jpg").write_bytes(jpeg(RED)[:1200])
        until(lambda: len(rows) == 2)
        upload(gate, "b.jpg", RED)
        upload(gate, "c.jpg", BLUE)
        until(lambda: "c.jpg" in files(rows))
    assert (events(rows), files(rows)) == (["error"], ["a.jpg", "b.jpg", "c.jpg"])


@pytest.mark.parametrize("age", [0, 3600])
def test_cool_downs_in_a_clip_go_by_its_own_clock_and_cost_one_caption_each(gate, tmp_path, age):
    os.utime(clip := write_clip(tmp_path / "a.mp4", [scene(RED)] * 70), (time.time() - age,) * 2)
    clip.rename(gate / "a.mp4")
    upload(gate, "b.jpg", BLUE, time.time() + 1)
    with watching(
        gate, backlog=True, every=1, when="person", repeat=True, cooldown=2.5, model=(model := Lookout())
    ) as rows:
        until(lambda: "blue" in captions(rows))
    assert [row["start"] for row in rows if "alerts" in row] == [0, 3, 6] and len(model.photos) == 4


def test_a_camera_that_drops_and_returns_gets_one_row_for_each():
    with camera([[RED] * 30, [], [], [BLUE] * 30]) as server, watching(f"http://{LOGIN}@{server.host}/video") as rows:
        until(lambda: len(events(rows)) == 3 and "blue" in captions(rows))
    assert events(rows) == ["offline", "online", "offline"]


def test_a_camera_that_refused_us_gets_a_second_chance(gate, monkeypatch):
    monkeypatch.setattr(feeds, "SECOND_CHANCE", 0.01)
    with camera(repeat([RED])) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr("clips.PASSWORD", "another")
        with watching(gate, f"http://{LOGIN}@{server.host}/a.jpg") as rows:
            until(lambda: events(rows))
            patch.undo()
            until(lambda: captions(rows))
    assert events(rows) == ["offline", "online"]


def test_a_fault_in_one_folder_costs_one_file_and_it_comes_back(gate, tmp_path, monkeypatch):
    monkeypatch.setattr(feeds, "SECOND_CHANCE", 0.01)
    (tmp_path / "yard").mkdir()
    with watching(gate, tmp_path / "yard") as rows:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Selector, "is_new", lambda *_: 1 / 0)
            upload(gate, "a.jpg", RED)
            until(lambda: events(rows))
        upload(gate, "b.jpg", BLUE)
        until(lambda: files(rows))
    assert (events(rows), rows[0]["cause"], files(rows)) == (["offline", "online"], "ZeroDivisionError", ["b.jpg"])


@pytest.mark.parametrize("options, with_events", [([], False), (["--events"], True)])
def test_one_camera_in_a_pipe_gives_only_captions_unless_asked(options, with_events, capsys):
    with camera([[], [RED] * 30]) as server:
        assert run_in_process("watch", f"http://{LOGIN}@{server.host}/video", "--count", 1, *options) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert (events(rows)[:2], captions(rows)) == (["offline", "online"] if with_events else [], ["red"])


def test_a_still_scene_is_captioned_again_only_at_each_refresh():
    for refresh, again in ((0, False), (0.01, True)):
        with camera(repeat([RED])) as server:
            url, model = f"http://{LOGIN}@{server.host}/a.jpg", Lookout()
            with watching(url, refresh=refresh, model=model) as rows:
                until(lambda: server.connections > 20 and rows and len(model.photos) > again)  # noqa: B023
        assert (len(model.photos) > 1, captions(rows)) == (again, ["red"])


@pytest.mark.parametrize("zones, looks", [({}, 3), ({"zones": [[0, 0, 0.5, 1]]}, 2), ({"ignore": [[0.5, 0, 1, 1]]}, 2)])
def test_zones_say_where_a_change_counts(gate, zones, looks, monkeypatch):
    looked, choose = [], Selector.is_new
    monkeypatch.setattr(Selector, "is_new", lambda *given: (choose(*given), looked.append(1))[0])
    with watching(gate, model=(model := Lookout()), **zones) as rows:
        picture = scene(GREEN).copy()
        for step, (columns, colour) in enumerate([(slice(0), 0), (slice(96, 120), 255), (slice(20, 66), (0, 0, 255))]):
            picture[20:70, columns] = colour
            Image.fromarray(picture).save(gate / ".part", "PNG")
            (gate / ".part").replace(gate / "latest.png")
            until(lambda: len(looked) > step)  # noqa: B023
        until(lambda: "blue" in captions(rows))
    assert len(model.photos) == looks


def test_the_text_format_names_cameras_answers_and_alerts(gate, tmp_path, capsys):
    (tmp_path / "yard").mkdir()
    upload(gate, "a.jpg", BLUE)
    options = ["--format", "text", "--count", 1, "--when", "flood", "--question", "Is it red?", "--zone", "0,0,1,1"]
    assert run_in_process("watch", gate, tmp_path / "yard", *options) == 0
    assert capsys.readouterr().out.split("\t")[1:] == [str(gate), "blue", "Is it red? No.", "ALERT: flood\n"]


def test_a_restart_takes_what_came_meanwhile_and_nothing_twice(gate, tmp_path):
    output = tmp_path / "logs" / "rows.jsonl"
    with watching(gate, output=output):
        until(lambda: remembered(output, "folders"))
    for step, colour in enumerate((RED, GREEN)):
        for name in "ab":
            upload(gate, f"{name}{step}.jpg", colour, 1000 - step)
        with watching(gate, output=output):
            until(lambda: f"b{step}.jpg" in files(read_rows(output)))  # noqa: B023
    assert files(read_rows(output)) == ["a0.jpg", "b0.jpg", "a1.jpg", "b1.jpg"]


def remembered(output, owner):
    """The keys that the journal on the disk has for `owner`."""
    if not (state := output.with_name(f".{output.name}.state")).exists():
        return []
    with closing(sqlite3.connect(state)) as database:
        keys = [json.loads(key) for (key,) in database.execute("SELECT key FROM facts")]
    return [key for whose, key in keys if whose == owner]


def test_a_restart_goes_on_in_the_middle_of_a_clip(gate, tmp_path):
    write_clip(gate / "clip.mp4", [scene(colour) for colour in range(4) for _ in range(10)])
    for _ in range(2):
        assert run_in_process("watch", gate, "--backlog", "--output", tmp_path / "rows.jsonl", "--count", 2) == 0
    assert captions(read_rows(tmp_path / "rows.jsonl")) == NAMES


def test_a_kill_after_any_byte_of_a_row_loses_and_repeats_nothing(tmp_path, monkeypatch):
    output, rng = tmp_path / "rows.jsonl", random.Random(0)
    lines = [json.dumps({"time": number, "caption": "é" * rng.randrange(9)}) for number in range(24)]

    def killed(output, place, line):
        with output.open("ab") as file:
            file.write(line[: rng.choice([0, len(line), len(line) - 1, rng.randrange(len(line))])])
        raise KeyboardInterrupt

    for line in lines:
        with (
            closing(journal.CameraJournal(tmp_path / "state", output)) as log,
            monkeypatch.context() as patch,
            pytest.raises(KeyboardInterrupt),
        ):
            patch.setattr(journal, "_append", killed)
            log.record({"done": {line: True}}, line)
    with closing(journal.CameraJournal(tmp_path / "state", output)) as log:
        assert output.read_text().splitlines() == lines and set(log.recall("done")) == set(lines)


def test_the_log_can_be_rotated_and_a_torn_line_in_it_costs_no_other(tmp_path):
    output = tmp_path / "rows.jsonl"
    output.write_text('{"time": "2026-01-01T00:0')
    with closing(journal.CameraJournal(tmp_path / "state", output)) as log:
        log.record({}, '{"time": 1}')
        output.rename(tmp_path / "rows.1")
        log.record({}, '{"time": 2}')
    assert (tmp_path / "rows.1").read_text() == '{"time": "2026-01-01T00:0\n{"time": 1}\n'
    assert output.read_text() == '{"time": 2}\n'


def test_outputs_that_are_not_ours_or_are_in_use_are_refused(gate, tmp_path, capsys):
    output, state = tmp_path / "rows.jsonl", tmp_path / ".rows.jsonl.state"

    def refusal(*options, status=2):
        assert run_in_process("watch", gate, *options) == status
        return capsys.readouterr().err

    upload(tmp_path, "photo.jpg", RED)
    assert "does not hold jsonl rows" in refusal("--output", tmp_path / "photo.jpg")
    assert (tmp_path / "photo.jpg").read_bytes() == jpeg(RED) + b"photo.jpg"
    assert "not a regular file" in refusal("--output", gate)
    assert "would be an upload" in refusal("--save", gate / "alerts")
    with watching(gate, output=output):
        assert "another run" in refusal("--output", output)
    with closing(sqlite3.connect(state)) as database:
        database.execute("PRAGMA user_version = 3")
    assert "format version 3" in refusal("--output", output)
    shutil.copy(tmp_path / "photo.jpg", state)
    assert "Delete it to start afresh" in refusal("--output", output, status=1)


def test_the_real_process_survives_a_kill_and_stops_cleanly_on_sigterm(gate, tmp_path):
    output, names = tmp_path / "rows.jsonl", [f"{number:02}.jpg" for number in range(60)]
    for number, name in enumerate(names):
        upload(gate, name, BLUE if number else GREEN, 1000 + number)
    with receiver() as server:
        options = [gate, "--backlog", "--output", output, "--when", "flood", "--webhook", f"http://{server.host}/"]
        with process(*options, "--cooldown", 0) as running:
            until(lambda: server.posts)
            running.kill()
        upload(gate, "last.jpg", BLUE)
        with process(*options, "--cooldown", 0) as running:
            until(lambda: "last.jpg" in files(read_rows(output)))
            running.send_signal(signal.SIGTERM)
            assert running.wait(30) == 0 and "Traceback" not in running.stderr.read()
    assert files(read_rows(output)) == [*names, "last.jpg"]
    assert set(files(server.posts)) == {"01.jpg"} and len({post["id"] for post in server.posts}) == 1
    assert not (tmp_path / ".rows.jsonl.lock").exists()
