"""Following people, vehicles and animals from look to look, and telling a visit from what was there all along.

The detector looks only where something stirred. What it finds is a fixture, such as a parked car or a post that looks
like a person, if that part of the frame looked the same a while ago. Anything else is followed as a track, and is on a
visit while the bottom centre of its box is in a zone.
"""

import math
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from raincap.cameras.config import CameraSettings
from raincap.cameras.feeds import Look
from raincap.cameras.sources import kind_of
from raincap.cameras.sources.folders import Folder
from raincap.captioner import Captioner
from raincap.facts import OBJECTS, THINGS, Object
from raincap.model.detector import overlaps
from raincap.video.zones import WHOLE, Box, Zone, crop

GONE = 3.0  # seconds out of sight, or out of the zones, after which a visit has ended
LOST = 10.0  # seconds with no look, after which whoever is there is someone else
RESTART = 60.0  # the same across a restart
SETTLED = {"vehicle": 60.0, "person": 600.0, "animal": 600.0}  # seconds in one place, after which it is a fixture

_A_WHILE, _SAME_WEATHER = 5.0, 10.0  # seconds
_ALIKE = 0.85  # correlation
_SAME_PLACE = 0.7  # overlap
_SPEEDS = {"person": 1.0, "animal": 2.0, "vehicle": 3.0}  # its own sizes a second, by which a track may stray
_TURNING, _UNSEEN = 0.5, 0.2  # the costs to a track, in its own sizes, of stopping short and of a second unseen
_DOUBTFUL = 0.3  # the cost to a track that has been found only once
_SURE, _SMALL = 0.85, 0.07  # a score, and a share of the frame
_NEAR = 0.03  # of the frame. A visit goes on this far outside its zone, for someone who loiters at the edge.
_INSIDE = 0.4  # of a box
_MARGIN, _LEAST_REGION = 0.1, 0.45  # of the frame's height
_LEAST_SIDE, _FULL_SIDE = 320, 544  # pixels at the detector. With a quarter fewer, it takes people in rain for animals.
_EDGE = 0.015  # of a region


@dataclass(frozen=True)
class Visit:
    """As a row shows it. The times are spelled like the row's own."""

    id: str
    kind: str  # person, vehicle or animal
    name: str  # the detector's, such as car
    zone: str | None  # the first that it entered, if that has a name
    box: list[float] = field(hash=False)  # where it was when it began
    began: str
    ended: str | None = None


@dataclass(eq=False)
class Track:
    thing: Object  # as it was last found
    seen: float  # All times are seconds on the camera's clock.
    grey: Image.Image | None = None  # the frame in which it was last found; None if an earlier run found it
    velocity: Any = 0.0  # of its feet
    rest: tuple[float, Box] = (0.0, WHOLE)  # since when it has stayed where
    zones: list[str] = field(default_factory=list)  # that it is in now
    inside: float = 0.0  # when it last was in one
    sure: bool = True
    visit: Visit | None = None
    told: set[str] = field(default_factory=set)  # the rules that have had its visit

    @property
    def kind(self) -> str:
        return OBJECTS[self.thing["name"]]

    def cost(self, thing: Object, now: float, last_look: float, size: tuple[int, int]) -> float:
        """Of taking the thing for this track: how far it would have strayed, in its own sizes. Infinite if too far."""
        seconds, feet = abs(now - self.seen), _feet(self.thing)
        heading = feet + self.velocity * seconds
        old, new = (np.max(np.subtract(each["box"][2:], each["box"][:2]) * size) + 1 for each in (self.thing, thing))
        going_on, turning = (np.hypot(*(_feet(thing) - each) * size) / max(old, new) for each in (heading, feet))
        strayed = min(going_on, turning + _TURNING) + abs(math.log(old / new)) / 2
        has_left = self.seen != last_look and not 0 <= heading[0] <= 1
        if self.grey and (has_left or strayed > 0.5 + _SPEEDS[self.kind] * min(seconds, GONE)):
            return math.inf
        return float(strayed + _UNSEEN * seconds)

    def move(self, thing: Object, now: float, grey: Image.Image) -> None:
        if now > self.seen:
            self.velocity = (_feet(thing) - _feet(self.thing)) / (now - self.seen)
        if not self.grey or overlaps(np.array([thing["box"]]), np.array([self.rest[1]])).item() < _SAME_PLACE:
            self.rest = now, thing["box"]
        self.thing, self.seen, self.grey = thing, now, grey


class Tracker:
    """`state` is what an earlier run kept, if there was one."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.fixtures: list[Object] = list(state.get("fixtures", []))
        self.tracks = [
            Track(thing, seen, inside=seen, zones=zones, visit=Visit(**visit), told=set(told))
            for thing, seen, zones, visit, told in state.get("visitors", [])
        ]
        self._known, self._started = "fixtures" in state, datetime.now().astimezone()
        self._past: deque[tuple[float, Image.Image]] = deque()  # from a while ago to the last look
        self._checked, self._restoring = -math.inf, True

    @property
    def visitors(self) -> list[Track]:
        return [track for track in self.tracks if track.visit]

    def state(self) -> dict[str, Any]:
        visitors = [
            [each.thing, each.seen, each.zones, asdict(each.visit), sorted(each.told)]
            for each in self.tracks
            if each.visit
        ]
        return {"fixtures": list(self.fixtures), "visitors": visitors} if self._known else {}

    def follow(self, look: Look, settings: CameraSettings, captioner: Captioner) -> list[Track]:
        """Returns the tracks whose visits began or ended."""
        now, photo = look.sample.seconds, look.sample.photo
        grey = photo.convert("L").reduce(max(1, photo.height // 300))
        while len(self._past) > 1 and abs(now - self._past[1][0]) >= _A_WHILE:
            self._past.popleft()
        for track in self.tracks:
            if track.sure and track.grey and _likeness(grey, track.grey, track.thing["box"]) >= _ALIKE:
                track.seen, track.velocity = now, 0.0
        changed = self.lose(now, settings)
        moved = [track.thing["box"] for track in self.tracks if (track.visit or track.zones) and track.seen != now]
        boxes = [*_stirred_box(look), *moved] if self._past else [WHOLE]
        found = _search(photo, boxes, partial(self._find, captioner, settings.method, now))
        only_look = settings.every >= GONE or (look.sample.start is None and kind_of(settings.source) is Folder)
        last = self._past[-1][0] if self._past else now
        new = self._continued(self._not_fixtures(found, grey, look), now, last, grey)
        for thing in new:
            if look.sample.upload or not self._past or _stirs(look, thing["box"]):
                self.tracks.append(track := Track(thing, now))
                track.move(thing, now, grey)
                # Beside a visitor, it may be a part of them, or the same one taken for another kind.
                beside = any(each.cost(thing, now, last, grey.size) < math.inf for each in self.visitors)
                track.sure = only_look or (_is_plain(thing) and not beside)
        self._past.append((now, grey))
        self._known = True
        changed += [track for track in self.tracks if track.seen == now and _enters(track, settings)]
        settled = [track for track in self.tracks if track.grey and now - track.rest[0] >= SETTLED[track.kind]]
        self.fixtures += [track.thing for track in settled]
        gone = [track for track in self.tracks if now - (track.inside if track.visit else track.seen) >= GONE]
        # Where frames were skipped, one look that misses a visitor is not enough.
        gone = [track for track in gone if only_look or not track.visit or track.inside < last]
        return changed + self._end([*settled, *gone])

    def _find(self, captioner: Captioner, method: str, now: float, region: Image.Image, side: int) -> list[Object]:
        """The restorer is a third of a look's cost. Where it was of no use just now, it is left out."""
        if abs(now - self._checked) >= _SAME_WEATHER:
            self._checked, self._restoring = now, captioner.alters(region, method=method)
        method = method if self._restoring else "plain"
        return captioner.find(region, method=method, side=side if side < _FULL_SIDE else None)

    def lose(self, now: float, settings: CameraSettings) -> list[Track]:
        """End the visits that there has been no look at for long, as when a camera uploads no more."""
        most = max(LOST, 3 * settings.every)
        return self._end([each for each in self.tracks if abs(now - each.seen) > max(most, RESTART * (not each.grey))])

    def _end(self, tracks: Sequence[Track]) -> list[Track]:
        ended = [track for track in self.visitors if track in tracks]
        self.tracks = [track for track in self.tracks if track not in tracks]
        for track in ended:
            track.visit = track.visit and replace(track.visit, ended=_stamp(track.inside))
        return ended

    def _not_fixtures(self, found: list[Object], grey: Image.Image, look: Look) -> list[Object]:
        """It also notes the fixtures that are new to us, and forgets those that have gone."""
        before = self._past[0][1] if self._past else None
        new = [thing for thing in found if _overlap(thing, self.fixtures) < _SAME_PLACE]
        if self._past and _likeness(grey, last := self._past[-1][1], WHOLE) >= 0.5:  # Or else the light has changed.
            self.fixtures = [
                each
                for each in self.fixtures
                if _overlap(each, found) >= _SAME_PLACE or _likeness(grey, last, each["box"]) >= 0.5
            ]

        def was_there(thing: Object) -> bool:
            if _overlap(thing, (track.thing for track in self.tracks)) >= 0.5:
                return False
            if before:
                return _likeness(grey, before, thing["box"]) >= _ALIKE
            # With no frame to compare: something set off a photo, and an earlier run knew what belongs here.
            set_off = look.sample.upload and look.sample.start is None
            if OBJECTS[thing["name"]] != "vehicle":
                return not (set_off or self._known)
            only_vehicles = all(OBJECTS[each["name"]] == "vehicle" for each in new)
            return not (set_off and (self._known or (only_vehicles and look.sample.time > self._started)))

        self.fixtures += (still := [*filter(was_there, new)])
        return [thing for thing in new if thing not in still]

    def _continued(self, things: list[Object], now: float, last: float, grey: Image.Image) -> list[Object]:
        """Give each track the thing that is nearest to where it was heading. Returns the rest."""
        costs = {
            (track, at): track.cost(thing, now, last, grey.size) + _DOUBTFUL * (not track.sure)
            for track, (at, thing) in product(self.tracks, enumerate(things))
            if _same_kind(track.thing, thing)
        }
        pairs = sorted((pair for pair in costs if costs[pair] < math.inf), key=costs.__getitem__)
        owners: dict[int, Track] = {}
        for track, at in pairs:
            if at not in owners and track not in owners.values():
                owners[at] = track

        def make_room(visitor: Track, tried: set[int]) -> bool:
            """In a group, the nearest pairs may leave one visitor with nothing, and one of them as a newcomer."""
            for at in (at for track, at in pairs if track is visitor and at not in tried):
                tried.add(at)
                if at not in owners or (owners[at].visit and make_room(owners[at], tried)):
                    owners[at] = visitor
                    return True
            return False

        for visitor in [each for each in self.visitors if each.seen == last and each not in owners.values()]:
            make_room(visitor, set())
        for at, track in owners.items():
            track.sure |= track.seen == last or _is_plain(things[at])
            track.move(things[at], now, grey)
        return [thing for at, thing in enumerate(things) if at not in owners]


def _is_plain(thing: Object) -> bool:
    """Anything else must be found in two looks running, where there is a second look to be had."""
    left, top, right, bottom = thing["box"]
    return thing["score"] >= _SURE and max(right - left, bottom - top) >= _SMALL


def _enters(track: Track, settings: CameraSettings) -> bool:
    """Note which zones it is in, and whether that begins its visit."""
    thing, feet = track.thing, _feet(track.thing)
    zones = [] if any(zone.holds(*feet) for zone in settings.ignore) else settings.zones or [Zone.of(WHOLE)]
    track.zones = [zone.name for zone in zones if zone.holds(*feet)]
    around = feet[:, None] + _NEAR * np.array([[0, -1, 1, 0, 0], [0, 0, 0, -1, 1]])
    track.inside = track.seen if any(zone.holds(*around).any() for zone in zones) else track.inside
    if track.visit or not (track.zones and track.sure):
        return False
    zone = next(filter(None, track.zones), None)
    track.visit = Visit(secrets.token_hex(6), track.kind, thing["name"], zone, thing["box"], _stamp(track.seen))
    return True


def _search(photo: Image.Image, boxes: Sequence[Box], find: Callable[..., list[Object]]) -> list[Object]:
    """The things that are whole in a region around the boxes. It grows once, for one that it cuts."""
    if not boxes:
        return []
    wanted, shape = _around(boxes), np.array([photo.height / photo.width, 1])
    for _ in range(2):
        size = np.maximum(np.subtract(wanted[2:], wanted[:2]) + 2 * _MARGIN * shape, _LEAST_REGION * shape).clip(max=1)
        corner = (np.add(wanted[:2], wanted[2:]) / 2 - size / 2).clip(0, 1 - size)
        region = (*corner, *(corner + size))
        side = max(_LEAST_SIDE, round(_FULL_SIDE * size.prod() ** 0.5))
        whole: list[Object] = []
        cut: list[Object] = []
        for thing in find(crop(photo, region), side):
            box = np.reshape(thing["box"], (2, 2))
            is_cut = ((box[0] < _EDGE) & (corner > _EDGE) | (box[1] > 1 - _EDGE) & (corner + size < 1 - _EDGE)).any()
            placed = Object(
                name=thing["name"], score=thing["score"], box=(corner + box * size).round(3).ravel().tolist()
            )
            if OBJECTS[thing["name"]] in THINGS:
                (cut if is_cut else whole).append(placed)
        stirred = [each["box"] for each in cut if overlaps(np.array([each["box"]]), np.array([wanted])).any()]
        if not stirred:
            break
        wanted = _around([region, *stirred])
    return [each for at, each in enumerate(whole) if not any(_is_part(each, surer) for surer in whole[:at])]


def _stirred_box(look: Look) -> list[Box]:
    if not look.stirred.any():
        return [WHOLE] if look.sample.upload else []
    cells = np.argwhere(look.stirred)[:, ::-1]
    return [tuple((np.array([cells.min(0), cells.max(0) + 1]) / look.stirred.shape[::-1]).ravel())]


def _stirs(look: Look, box: Box) -> bool:
    return bool(np.asarray(crop(Image.fromarray(look.stirred), box)).any())


def _likeness(one: Image.Image, other: Image.Image, box: Box) -> float:
    """Of two frames within a box, whatever the exposure. Of a wide thing, one end may be hidden by a passer-by."""
    if one.size != other.size or 0 in crop(one, box).size:
        return 0.0
    first, second = (np.asarray(crop(each, box).resize((16, 16), Image.Resampling.BOX), float) for each in (one, other))
    width, height = crop(one, box).size
    best = 0.0
    for part in (slice(16), slice(8), slice(8, 16))[: 3 if width > height else 1]:
        a, b = (each[:, part] - each[:, part].mean() for each in (first, second))
        best = max(best, (a * b).sum() / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-6))
    return best


def _overlap(thing: Object, others: Iterable[Object]) -> float:
    """The most with any of its kind."""
    boxes = np.reshape([each["box"] for each in others if _same_kind(each, thing)], (-1, 4))
    return float(overlaps(np.array([thing["box"]]), boxes).max(initial=0))


def _is_part(thing: Object, other: Object) -> bool:
    """As when the detector finds someone's legs beside their whole self. But a car may well be in front of a bus."""
    boxes = np.reshape([thing["box"], other["box"]], (2, 2, 2))
    shared = (boxes[:, 1].min(0) - boxes[:, 0].max(0)).clip(0).prod()
    alive = _same_kind(thing, other) and OBJECTS[thing["name"]] != "vehicle"
    return alive and shared > _INSIDE * np.diff(boxes, axis=1).prod(2).min()


def _same_kind(one: Object, other: Object) -> bool:
    return OBJECTS[one["name"]] == OBJECTS[other["name"]]


def _around(boxes: Sequence[Box]) -> Box:
    return (*np.min(boxes, 0)[:2], *np.max(boxes, 0)[2:])


def _feet(thing: Object) -> Any:
    left, _, right, bottom = thing["box"]
    return np.array([(left + right) / 2, bottom])


def _stamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="milliseconds")
