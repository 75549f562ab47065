"""The page's store, and its digest."""

import io
import math
import random
import sqlite3
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from conftest import until
from PIL import Image
from watchers import report

from raincap.cameras import history
from raincap.cameras.digest import digest, last_turn
from raincap.cameras.history import Entry, History

OSLO = ZoneInfo("Europe/Oslo")
MORNING = datetime(2026, 5, 12, 7, 30, tzinfo=OSLO)
NOW = round(time.time())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "history"


@contextmanager
def holding(path, *reports, days=30):
    """A history that has taken in the reports."""
    with closing(History(path, {"yard": "back yard"}, days)) as store:
        for each in reports:
            store._write(each)
        yield store


def listed(store, words="", camera=None, since=0, until=math.inf):
    found = store.search(since, until, camera, words)[::-1]
    return [(each.name, round(each.began - NOW), None if each.lasting else round(each.ended - NOW)) for each in found]


def test_a_visit_is_one_entry_with_its_best_picture_and_outlives_a_restart(path):
    with closing(History(path, {}, 30)) as store:
        store.add(report(NOW - 60, visit="person", colour="red"))
        assert until(lambda: listed(store)) == [("person", -60, None)]
        store.add(report(NOW - 40, visit="person", began=NOW - 60, ended=True, caption="A courier.", colour="blue"))
        late = report(NOW, visit="person", began=NOW - 60, caption="Two people came.", alerts=["person"])
        store.add(replace(late, visit=replace(late.visit, ended=report(NOW - 40).row["time"])))
    with holding(path) as store:
        assert listed(store, "courier") == [("person", -60, -40)]
        thumbnail = Image.open(io.BytesIO(store.thumbnail(1)))
    assert max(thumbnail.size) <= 480 and np.argmax(thumbnail.getpixel((5, 5))) == 2
    assert path.stat().st_mode & 0o077 == 0


def test_weather_lasts_until_a_stream_shows_otherwise_and_a_lull_does_not_split_it(path):
    looks = {-9000: "rain", -8000: "none", -7900: "rain", -5000: "none", -3000: "rain", -2000: "fog"}
    with holding(path, *(report(NOW + at, weather=weather) for at, weather in looks.items())) as store:
        assert listed(store) == [("rain", -9000, -5000), ("rain", -3000, -2000), ("fog", -2000, None)]


def test_uploads_say_nothing_of_the_hours_between_them(path):
    uploads = [report(NOW + at, weather="rain", upload=True) for at in (-9000, -8800, -1000)]
    with holding(path, *uploads) as store:
        assert listed(store) == [("rain", -9000, -8800), ("rain", -1000, -1000)]


def test_a_camera_that_is_away_sees_no_weather(path):
    away = [report(NOW + at, event="offline") for at in (-3000, -2900)]
    with holding(path, report(NOW - 4000, weather="rain"), *away, report(NOW - 100, event="online")) as store:
        assert listed(store) == [("rain", -4000, -3000), ("offline", -3000, -100)]


def test_the_time_between_two_runs_is_noted_and_ends_what_lasted(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(history.time, "time", lambda: NOW - 3600)
        with holding(path, report(NOW - 3700, weather="snow")):
            pass
    with holding(path) as store:
        (snow, pause) = listed(store)
    assert snow == ("snow", -3700, -3600) and pause[:2] == ("not watching", -3600) and pause[2] >= 0


def test_search_by_word_camera_and_time(path):
    reports = [
        report(NOW - 300, visit="person", zone="Straße", ended=True, caption="Two boys with a 100% wet dog."),
        report(NOW - 200, "yard", visit="vehicle", ended=True, caption="A train."),
        report(NOW - 100, "yard", alerts=["gate open"]),
    ]
    with holding(path, *reports) as store:

        def names(*search, **more):
            return [name for name, *_ in listed(store, *search, **more)]

        for words in ("people", "PERSON", "dogs boy", "strasse", "100%", "we"):
            assert names(words) == ["person"], words
        assert names("rain") == names("dog train") == names("' OR 1=1 --") == []
        assert names("back yard") == names(camera="yard") == ["vehicle", "gate open"]
        assert names(since=NOW - 250, until=NOW - 150) == ["vehicle"]


def test_it_is_bounded_in_age_and_in_size(path, monkeypatch):
    with holding(path, *(report(NOW - 86_400 * days, visit="animal", ended=True) for days in (3, 1))):
        pass
    with holding(path, days=2) as store:
        assert listed(store) == [("animal", -86_400, -86_400)]
    monkeypatch.setattr(history, "MOST_BYTES", 100_000)
    with holding(path, *(report(NOW + at, visit="person", ended=True) for at in range(100))) as store:
        kept = [began for _, began, _ in listed(store)]
        assert 10 < len(kept) < 100 and kept == list(range(100 - len(kept), 100))
        assert store.first >= NOW + kept[0] - 1, "a digest would count visits of which some are gone"
    assert path.stat().st_size < 120_000


@pytest.mark.parametrize("kind", ["newer", "another program's", "damaged", "a folder"])
def test_a_file_that_cannot_be_used_is_left_alone(path, caplog, kind):
    if kind == "a folder":
        path.mkdir()
    elif kind == "damaged":
        path.write_bytes(b"no database" * 100)
    else:
        with closing(sqlite3.connect(path)) as base:
            base.executescript(f"CREATE TABLE other (a); PRAGMA user_version = {2 if kind == 'newer' else 0}")
    before = path.is_dir() or path.read_bytes()
    with holding(path, report(NOW, visit="person")) as store:
        assert len(listed(store)) == 1 and "only until raincap stops" in store.trouble
    assert str(path) in caplog.text and before == (path.is_dir() or path.read_bytes())


def test_a_full_or_hung_disk_costs_only_entries(path, caplog):
    with holding(path) as store:
        store._base.execute("PRAGMA max_page_count = 1")
        for at in range(10):
            store.add(report(NOW + at, visit="person"))
        until(lambda: store.trouble)
        with store._lock:  # as if a write never returned
            for at in range(100):
                store.add(report(NOW + at, visit="person"))
    assert caplog.text.count("disk is full") == len(caplog.records) == 1


def at(clock, days=0):
    hour, minute = map(int, clock.split(":"))
    return (MORNING.replace(hour=hour, minute=minute) - timedelta(days=days + (hour > 7))).timestamp()


def entry(kind, name, began="02:00", ended="", camera="road", zone="", days=0):
    return Entry(0, kind, camera, name, zone, at(began, days), at(ended or began), ended is None, "", False)


def told(*entries, several=False):
    return digest(entries, at("22:00"), math.inf, MORNING, several=several).removeprefix("Since 22:00: ")


def test_the_digest_of_a_night():
    night = [entry("visit", "vehicle", "23:00"), *[entry("visit", "person", zone="gate")] * 2]
    night += [entry("weather", "rain", "01:10", "03:00"), entry("weather", "rain", "01:15", "04:30", "yard")]
    for seed in range(5):
        random.Random(seed).shuffle(night)
        assert digest(night, last_turn(MORNING).timestamp(), math.inf, MORNING, several=False) == (
            "Since 22:00: 2 people at the gate, 1 vehicle; rain from 01:10 to 04:30."
        )


def test_the_digest_says_where_and_what_it_could_not_see():
    assert told() == "no visits."
    assert "cannot count visits" in digest([], at("22:00"), math.inf, MORNING, several=False, counted=False)
    visits = [entry("visit", "animal", camera=name) for name in ("back yard", "back yard", "road", "camera 3")]
    assert told(*visits, several=True) == "2 animals in the back yard, 1 animal on the road, 1 animal at camera 3."
    assert told(entry("offline", "", "03:00", None), several=True) == (
        "no visits; the road camera has been offline since 03:00."
    )
    assert told(entry("offline", "", "03:00", "03:20")) == "no visits; the camera was offline from 03:00 to 03:20."
    assert told(entry("pause", "", "13:00", "07:00", "", days=2)) == (
        "no visits; raincap was not watching from 13:00 on 9 May to 07:00."
    )
    floods = [entry("weather", "flood", f"0{hour}:00", f"0{hour}:20") for hour in range(1, 5)]
    assert told(*floods[:2]) == "no visits; flooding from 01:00 to 01:20 and from 02:00 to 02:20."
    assert told(*floods, entry("alert", "gate open")) == (
        "no visits; 1 alert for “gate open”; flooding 4 times from 01:00 to 04:20."
    )


def test_the_digest_begins_six_to_22_hours_ago_by_the_local_clock_even_as_it_is_put_forward():
    for minutes in range(0, 3 * 24 * 60, 37):
        now = datetime(2026, 3, 28, tzinfo=OSLO) + timedelta(minutes=minutes)
        turn = last_turn(now)
        assert f"{turn:%H:%M}" == ("22:00" if 4 <= now.hour < 12 else "06:00")
        assert timedelta(hours=6) <= now - turn < timedelta(hours=22)
