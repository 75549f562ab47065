"""Visits, zones, taught states and weather, in drawn scenes whose truth is known."""

import io
import json
import os
import threading
import time
from contextlib import closing
from datetime import datetime
from itertools import islice

import numpy as np
import pytest
from clips import write_clip
from conftest import until
from fake_model import HEIGHT, WIDTH, Spotter, frame
from matplotlib.path import Path as Polygon
from PIL import Image
from watchers import captions, read_rows, watching

from raincap.cameras.agenda import Agenda
from raincap.cameras.config import CameraSettings
from raincap.cameras.feeds import Look
from raincap.cameras.loop import Watcher
from raincap.cameras.sources import folders, streams
from raincap.cameras.sources.samples import Sample
from raincap.cameras.visits import Tracker
from raincap.video import caption_video, watch
from raincap.video.zones import Zone

DRIVE = {"drive": [[0.3, 0.6], [0.7, 0.6], [0.8, 1], [0.2, 1]]}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(folders, "POLL", 0.01)


def walk(name, start, end, seconds):
    return [(name, *place) for place in np.linspace(start, end, seconds)]


def film(path, pictures):
    """One for each second."""
    path.parent.mkdir(exist_ok=True)
    return write_clip(path, pictures, list(range(len(pictures))))


def reports(folder, last, model=None, **settings):
    """Those of a folder, up to the end of its file `last`."""
    found = []
    with closing(Watcher({"yard": CameraSettings(source=str(folder), backlog=True, **settings)})) as watcher:
        for report in watcher.reports(model or Spotter()):
            found.append(report)
            assert json.dumps([report.row, report.state, report.scores])
            if (mark := (report.marks or {}).get(last)) and mark.size > 0:
                return found


def of_clip(tmp_path, seconds, model=None, **settings):
    """`seconds` holds the things of each, or its picture."""
    film(tmp_path / "in/a.mp4", [each if isinstance(each, np.ndarray) else frame(*each) for each in seconds])
    return reports(tmp_path / "in", "a.mp4", model, **{"cooldown": 0, **settings})


def alerts(found):
    return [(round(each.row["start"]), *each.row["alerts"]) for each in found if "alerts" in each.row]


def upload(folder, second, picture):
    folder.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture).save(folder / ".part", "PNG")
    os.utime(folder / ".part", (second, second))
    (folder / ".part").replace(folder / f"{second}.png")


def test_a_point_is_in_a_polygon_where_matplotlib_says_so():
    rng = np.random.default_rng(0)
    for corners in range(3, 12):
        polygon, points = rng.random((corners, 2)), rng.random((200, 2))
        assert (Zone.of(polygon).holds(*points.T) == Polygon(polygon).contains_points(points)).all()
    assert Zone.of([0, 0.5, 1, 1]).holds([0, 1], [1, 1]).all()


def test_a_passer_by_is_no_visit_and_hides_none(tmp_path):
    passer = walk("person", (0.2, 0.55), (0.8, 0.55), 12)
    visitor = walk("person", (0.05, 0.9), (0.5, 0.9), 6)  # Their feet enter at 0.225, in the third second.
    seconds = [[], *([each] for each in passer[:6]), *zip(passer[6:], visitor, strict=True), *[[]] * 6]
    found = of_clip(tmp_path, seconds, model := Spotter(), zones=DRIVE, when="person")
    assert alerts(found) == [(9, "person")]
    alert = next(each for each in found if "alerts" in each.row)
    assert alert.row["message"] == "yard (person): A person is at the drive." and alert.counts["person"] == 1
    assert np.allclose(alert.visit.box, [0.23 - 0.019, 0.75, 0.23 + 0.019, 0.9], atol=0.01)
    red, green, blue = np.asarray(Image.open(io.BytesIO(alert.picture))).transpose(2, 0, 1)
    drawn = np.argwhere((red > 180) & (green > 180) & (blue < 110))
    assert np.allclose((drawn.min(0) + drawn.max(0)) / 2 / (HEIGHT, WIDTH), (0.825, 0.23), atol=0.02)
    (left,) = (each for each in found if each.row.get("event") == "left")
    stay = datetime.fromisoformat(left.visit.ended) - datetime.fromisoformat(left.visit.began)
    assert (left.visit.id, round(stay.total_seconds()), left.holding) == (alert.visit.id, 3, frozenset())
    assert min(width * height for width, height in model.searched) < WIDTH * HEIGHT / 3
    assert len(model.photos) <= 3, "the first frame, the visit's best, and the scene after it"
    assert [each.visit.id for each in found if each.row.get("caption", "").startswith("yard") and each.visit]


@pytest.mark.parametrize("light", [1, 0.7])
def test_a_parked_car_and_a_post_are_no_visits_and_hide_none(tmp_path, light):
    there = [("car", 0.3, 0.8), ("person", 0.85, 0.7)]
    comers = [*walk("car", (0.7, 0.3), (0.55, 0.8), 4), *[("car", 0.55, 0.8)] * 70]
    seconds = [there] * 2 + [frame(*there, light=light)] * 2 + [frame(*there, each, light=light) for each in comers]
    seconds += [frame(*there, comers[-1], each, light=light) for each in walk("person", (0.95, 0.9), (0.1, 0.9), 9)]
    found = of_clip(tmp_path, seconds, when=["vehicle", "person", "animal"])
    assert alerts(found) == [(4, "vehicle"), (78, "person")]
    assert found[-1].counts == {"person": 1, "vehicle": 0, "animal": 0}, "the car has settled"


def test_someone_who_stands_still_or_on_the_edge_of_a_zone_is_one_visit(tmp_path):
    seconds = [[], *[[("person", 0.5, 0.8)]] * 40, *([("person", 0.5, down)] for down in [0.7, 0.58, 0.63] * 5)]
    assert alerts(of_clip(tmp_path, seconds, zones=DRIVE, when="person")) == [(1, "person")]


def test_someone_who_slows_down_at_the_frame_s_edge_between_rare_looks_is_one_visit(tmp_path):
    seconds = [[], [], *([("person", across, 0.9)] for across in (0.45, 0.2, 0.06) for _ in range(2))]
    assert alerts(of_clip(tmp_path, seconds, every=2, when="person")) == [(2, "person")]


def test_each_rule_goes_by_its_own_zone_and_none_by_an_ignored_one(tmp_path):
    zones = {"path": [0, 0.5, 0.5, 1], "door": [0.5, 0.5, 1, 1]}
    seconds = [[], *([each] for each in walk("person", (0.05, 0.9), (0.85, 0.9), 9))]
    found = of_clip(
        tmp_path, seconds, zones=zones, ignore=[[0, 0, 0.2, 1]], when=["person", {"if": "person", "in": "door"}]
    )
    assert alerts(found) == [(3, "person"), (6, "person in door")]


def test_visits_inside_a_cool_down_are_told_when_it_ends(tmp_path):
    visit = [*([each] for each in walk("person", (0.3, 0.9), (0.5, 0.9), 3)), *[[]] * 5]
    found = of_clip(tmp_path, [[], *visit * 3, *[[]] * 20], when="person", cooldown=30)
    first, second = (each for each in found if "alerts" in each.row)
    assert [len(each.row["visits"]) for each in (first, second)] == [1, 2] and second.picture
    assert "Two people were" in second.row["message"] and all(each["ended"] for each in second.row["visits"])
    assert found.index(second) > max(at for at, each in enumerate(found) if 0 < each.row.get("start", 0) < 31)


def test_a_camera_that_uploads_on_motion_alerts_for_each_visit_in_the_photo_s_own_row(tmp_path):
    parked = ("car", 0.2, 0.5)
    photos = {1000: 0.5, 1002: 0.55, 2000: 0.4, 3000: 0.8}
    for second, across in photos.items():
        upload(tmp_path, second, frame(parked, ("person", across, 0.9)))
    upload(tmp_path, 4000, frame(parked, ("car", 0.7, 0.9)))
    rows = [
        each.row for each in reports(tmp_path, "4000.png", when=["person", "vehicle"]) if each.news and each.caption
    ]
    assert [row.get("alerts") for row in rows] == [["person"], None, ["person"], ["person"], ["vehicle"]]
    assert [row["guess"] for row in rows[:2]] == [None, "A horse."] and rows[0]["caption"] == "yard car person none"


def test_so_it_does_with_no_detector(tmp_path):
    (model := Spotter()).detector = None
    for second in (1000, 1002, 2000):
        upload(tmp_path, second, frame(("person", second / 4000, 0.9), light=second / 2000 + 0.3))
    found = reports(tmp_path, "2000.png", model, when="person", cooldown=0)
    assert ["alerts" in each.row for each in found if each.caption] == [True, False, True]


def test_a_visit_that_waits_for_a_cool_down_outlives_a_restart_with_its_picture(tmp_path):
    gate, output, now = tmp_path / "gate", tmp_path / "rows.jsonl", round(time.time())
    options = {"when": "person", "output": output, "save": tmp_path / "kept", "backlog": True}
    upload(gate, now - 40, frame(("person", 0.2, 0.9)))
    upload(gate, now - 20, frame(("person", 0.8, 0.9)))
    with watching(gate, model=Spotter(), cooldown=3600, **options):
        until(lambda: sum("caption" in row for row in read_rows(output)) == 2)
    with watching(gate, model=Spotter(), cooldown=30, **options):
        until(lambda: sum("alerts" in row for row in read_rows(output)) == 2)
    last = [row for row in read_rows(output) if "alerts" in row][-1]
    assert last["visits"][0]["box"][0] > 0.7 and Image.open(last["frame"]).size == (WIDTH, HEIGHT)


def test_a_dead_picture_loses_no_parked_car(tmp_path):
    parked, dead = [("car", 0.3, 0.8)], np.zeros_like(frame())
    assert not alerts(of_clip(tmp_path, [parked, *[dead] * 12, parked, parked], when="vehicle"))


def test_a_question_is_judged_on_its_zone(tmp_path):
    model = Spotter(lambda photo: 0.9 if Spotter().find(photo) else 0.1)
    rule = {"if": "Is there a box?", "in": "step"}
    seconds = [[], *[[("animal", 0.8, 0.9)]] * 20, *[[("animal", 0.2, 0.9)]] * 20]
    found = of_clip(tmp_path, seconds, model, zones={"step": [0, 0.5, 0.5, 1], "rest": [0.5, 0, 1, 1]}, when=[rule])
    assert alerts(found) == [(21, "Is there a box? in step")]


@pytest.mark.parametrize("chance", [0.5, None])
def test_what_cannot_be_told_fires_nothing(tmp_path, chance, caplog):
    rule = {"if": "Is the gate open?", "above": 0.1}
    found = of_clip(tmp_path, [[]] * 3, Spotter(lambda _: chance), when=[rule])
    assert not alerts(found) and found[-1].scores == {"Is the gate open?": None} and not found[-1].holding
    assert caplog.text.count("Teach it a state") == 1


def test_a_taught_state(tmp_path, caplog):
    def gate(shade, light=1.0):
        (picture := frame(light=light))[60:120, 40:120] = shade
        return picture

    for second, (label, shade) in enumerate([("open", 30), ("shut", 200)] * 3):
        upload(tmp_path / "examples" / label, second, gate(shade + 3 * second))
    (tmp_path / "examples/open/broken.jpg").write_text("no photo")
    states = {"gate": {"examples": tmp_path / "examples", "in": "gate"}}
    seconds = [picture for each in (gate(205), gate(35), gate(205, 0.6)) for picture in [each] * 3]
    settings = {
        "zones": {"gate": [0.125, 0.25, 0.375, 0.5]},
        "states": states,
        "when": ["gate is open", "gate is ajar"],
    }
    found = of_clip(tmp_path, seconds, **settings)
    assert alerts(found) == [(3, "gate is open")]
    assert [each.row["states"]["gate"] for each in found if each.news and each.caption] == ["shut", "open", "shut"]
    assert "6 of 6 examples (3 open, 3 shut)" in caplog.text and "'ajar', which has no" in caplog.text


def test_examples_that_are_alike_are_said_to_be_and_a_frame_unlike_them_is_in_no_state(tmp_path, caplog):
    for second, label in enumerate("ababab"):
        upload(tmp_path / "examples" / label, second, frame(light=1 + second / 100))
    found = of_clip(tmp_path, [frame(light=0.5)] * 2, states={"gate": {"examples": tmp_path / "examples"}})
    assert "0 of 6 examples" in caplog.text and "Add more" in caplog.text
    assert [each.row["states"] for each in found if each.caption] == [{"gate": None}]


def test_fog_that_creeps_in_is_noticed_within_a_minute_live_and_in_a_recording(tmp_path):
    pictures = [frame(haze=second / 300) for second in range(230)]
    foggy = next(second for second, each in enumerate(pictures) if each.mean() > 170)
    ((at, _),) = alerts(of_clip(tmp_path, pictures, when="fog", refresh=0, sensitivity=0))
    _, fog = caption_video(Spotter(), tmp_path / "in/a.mp4", sensitivity=0)
    assert foggy - 5 < at < foggy + 60 and foggy - 5 < fog.start < foggy + 60 and fog.text == "yard fog"


def test_a_slow_caption_holds_up_no_alert_of_a_live_camera(monkeypatch):
    shown, captioning, release = [frame()], threading.Event(), threading.Event()

    def samples(source):
        while not source.stopped.wait(0.01):
            yield Sample(source.name, [shown[0]])

    class Slow(Spotter):
        def ask(self, *arguments, **options):
            captioning.set()
            assert release.wait(60)
            return super().ask(*arguments, **options)

    monkeypatch.setattr(streams.Stream, "samples", samples)
    with watching("rtsp://127.0.0.1/yard", model=Slow(), when=["person"]) as rows:
        try:
            assert captioning.wait(60)
            shown[0] = frame(("person", 0.5, 0.9))
            until(lambda: any("alerts" in row for row in rows))
            assert captions(rows) == ["A person is in view."]
        finally:
            release.set()
        until(lambda: "yard none" in captions(rows))


def test_the_captioner_is_free_whenever_watch_yields(tmp_path):
    class Noting(Spotter):
        busy = False

        def ask(self, *arguments, **options):
            self.busy = True
            time.sleep(0.05)
            self.busy = False
            return super().ask(*arguments, **options)

    film(tmp_path / "in/a.mp4", [frame(), *(frame((name, 0.5, 0.9)) for name in ("person", "car") for _ in range(7))])
    with closing(watch(model := Noting(), tmp_path / "in", backlog=True)) as live:
        for _ in islice(live, 3):
            time.sleep(0.02)
            assert not model.busy


class Scripted(Spotter):
    """It finds what it is told to, wherever it is asked to look."""

    def find(self, image, *, method="matched", side=None):
        self.searched.append(method)
        return self.things


def visits_begun(looks, model=None):
    """Each look is its second, and the name, left edge and height of each thing that the detector then finds."""
    tracker, model, begun, rng = Tracker({}), model or Scripted(), {}, np.random.default_rng(0)
    for second, things in [(0, []), *looks]:
        model.things = [
            {"name": name, "score": 0.95, "box": [x, 0.5, x + tall / 3, 0.5 + tall]} for name, x, tall in things
        ]
        picture = rng.integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
        sample, everywhere = Sample("", [picture], datetime.fromtimestamp(1e9 + second)), np.ones((30, 40), bool)
        look = Look(sample, picture, everywhere, everywhere, changed=False)
        for track in tracker.follow(look, CameraSettings(source="rtsp://127.0.0.1/yard"), model):
            begun.setdefault(track.visit.id, (second, track.kind))
    return [*begun.values()]


def test_a_visitor_who_is_once_taken_for_an_animal_or_found_twice_is_one_visit():
    looks = [(1, [("person", 0.3, 0.2)]), (2, [("animal", 0.35, 0.2)]), (3, [("person", 0.4, 0.2)])]
    looks += [(4, [("person", 0.45, 0.2), ("person", 0.5, 0.2)]), (5, [("person", 0.5, 0.2)])]
    assert visits_begun(looks) == [(1, "person")]


def test_a_dog_beside_a_visitor_and_a_far_car_are_visits_at_their_second_look():
    there = [("person", 0.3, 0.2), ("animal", 0.34, 0.16), ("car", 0.8, 0.04)]
    assert visits_begun([(1, there[:1]), (2, there), (3, there)]) == [(1, "person"), (3, "animal"), (3, "vehicle")]
    assert visits_begun([(1, there[2:]), (2, []), (3, there[2:])]) == []


def test_people_in_single_file_who_step_into_each_other_s_places_are_no_new_visits():
    line = [[("person", 0.2 + 0.09 * (place + step), 0.1) for place in range(3)] for step in range(3)]
    assert visits_begun([*enumerate(line, 1), (4, line[-1])]) == [(1, "person")] * 3


def test_one_miss_among_skipped_frames_ends_no_visit_but_two_do():
    person = [("person", 0.3, 0.2)]
    assert visits_begun([(1, person), (4.5, []), (5.5, person)]) == [(1, "person")]
    assert visits_begun([(1, person), (4.5, []), (5.5, []), (6.5, person)]) == [(1, "person"), (6.5, "person")]


def test_the_restorer_is_used_only_while_it_helps():
    model, helps = Scripted(), iter([False, True])
    model.alters = lambda *_, **__: next(helps)
    visits_begun([(5, []), (10, []), (15, [])], model)
    assert model.searched == ["plain", "plain", "matched", "matched"]


def test_a_passer_by_beside_a_slanted_zone_costs_no_search(tmp_path):
    seconds = [[], *([each] for each in walk("person", (0.6, 0.3), (0.9, 0.4), 5))]
    of_clip(tmp_path, seconds, model := Spotter(), zones=[[[0, 0.2], [1, 1], [0, 1]]], when="person")
    assert model.searched == [(WIDTH, HEIGHT)]


def test_a_caption_that_an_alert_may_wait_for_is_not_pushed_out_by_later_ones():
    agenda = Agenda()
    looks = [Look(Sample("", [], datetime.fromtimestamp(1e9 + at)), None, None, None, changed=True) for at in range(7)]
    agenda.put_first(looks[0])
    for look in looks[1:]:
        agenda.note_scene(look, 0)
        agenda.release(look.sample.seconds)
    assert [agenda.take() for _ in range(len(agenda.ready))] == [looks[0], *looks[4:]]
    assert not agenda.urgent


def test_an_upload_that_is_being_captioned_at_a_stop_still_alerts(tmp_path):
    class Stopping(Spotter):
        def ask(self, *arguments, **options):
            watcher.stop()
            time.sleep(0.5)
            return super().ask(*arguments, **options)

    upload(tmp_path, 1000, frame(("person", 0.5, 0.9)))
    with closing(Watcher({"yard": CameraSettings(source=str(tmp_path), backlog=True, when="person")})) as watcher:
        assert [each.row["alerts"] for each in watcher.reports(Stopping()) if "alerts" in each.row] == [["person"]]
