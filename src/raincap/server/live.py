"""The page of `raincap watch --serve`, and its routes. They know a camera by its number, and never tell its address."""

import io
import math
import threading
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from fastapi import APIRouter, Body, Depends, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse

from raincap.cameras import editing
from raincap.cameras.config import CameraSettings, Settings, validated
from raincap.cameras.digest import digest, last_turn, place
from raincap.cameras.history import History
from raincap.cameras.loop import Watcher
from raincap.errors import ImageError, RaincapError, UsageError
from raincap.media.images import load_image
from raincap.server.guards import STATIC, BoundedJson, guarded_app
from raincap.server.listening import WebServer, bind
from raincap.server.options import Guards
from raincap.server.prometheus import Metrics
from raincap.system.storage import beside, state_folder
from raincap.video.zones import named

router = APIRouter()
json_router = APIRouter(route_class=BoundedJson)


@dataclass
class Watched:
    watcher: Watcher
    history: History
    cameras: dict[str, CameraSettings]  # as the page has left them
    titles: dict[str, str]
    config: Path | None
    changing: threading.Lock = field(default_factory=threading.Lock)

    def name(self, number: int) -> str:
        if not 0 <= number < len(self.cameras):
            raise HTTPException(404, "There is no such camera. Load the page again.")
        return list(self.cameras)[number]


@contextmanager
def serving_page(
    watcher: Watcher, settings: Settings, config: Path | None, guards: Guards, port: int
) -> Iterator[History]:
    """Serve in a thread, and yield the history, which wants every report."""
    titles = {name: _title(name, f"camera {number}") for number, name in enumerate(settings.cameras, 1)}
    identity = zlib.crc32(ascii(str(config.resolve()) if config else sorted(titles)).encode())
    usual = state_folder() / f"{identity:08x}.history"
    path = settings.history or (beside(settings.output, "history") if settings.output else usual)
    with bind(guards, port) as listener, closing(History(path, titles, settings.history_days)) as history:
        app = guarded_app([router, json_router], guards, Metrics())
        app.state.watched = Watched(watcher, history, dict(settings.cameras), titles, config)
        server = WebServer(app, guards, listener)
        thread = threading.Thread(target=server.run, name="raincap-page", daemon=True)
        thread.start()
        try:
            yield history
        finally:
            server.should_exit = True
            thread.join(2 * guards.stop_seconds)


def _title(name: str, otherwise: str) -> str:
    """A camera from the command line is named after its URL or folder."""
    return otherwise if "/" in name or "\\" in name else name


def _watched(request: Request) -> Watched:
    return request.app.state.watched


def _time_zone(tz: Annotated[str, Query(max_length=64)] = "") -> tzinfo | None:
    """The browser's. None is this machine's."""
    with suppress(ValueError, KeyError, OSError):
        return ZoneInfo(tz)
    return None


async def _body(request: Request) -> bytes:
    return await request.body()


Live = Annotated[Watched, Depends(_watched)]


@router.get("/")
def page() -> Response:
    return FileResponse(STATIC / "watch.html")


@router.get("/cameras")
def cameras(live: Live) -> list[dict[str, Any]]:
    offline = {
        each.camera: each.began for each in live.history.search(math.inf, math.inf, None) if each.kind == "offline"
    }
    described = []
    for name, settings in live.cameras.items():
        view = live.watcher.view(name)
        scores, holding = (view.scores, view.holding) if view else ({}, frozenset())
        rules = [
            {"name": rule.name, "score": scores.get(rule.name), "holds": rule.name in holding}
            for rule in settings.rules
            if rule.condition != "offline"
        ]
        states = [
            {"name": state, "labels": editing.labels_in(each.examples)}
            | ({"now": view.states.get(state), "lesson": view.lessons.get(state)} if view else {})
            for state, each in settings.states.items()
        ]
        described.append(
            {"title": live.titles[name], "offline": offline.get(name), "zones": named(settings.zones)}
            | {"rules": rules, "states": states, "objects": view.objects if view else []}
            | {"time": view and view.time.timestamp()}
        )
    return described


@router.get("/cameras/{number}/frame")
def frame(live: Live, number: int) -> Response:
    jpeg = io.BytesIO()
    if view := live.watcher.view(live.name(number)):
        view.photo.save(jpeg, "JPEG", quality=85)
    return _picture(jpeg.getvalue())


@json_router.post("/cameras/{number}/zones")
def change_zone(
    live: Live,
    number: int,
    name: Annotated[str, Body(pattern=r"^\S(.{0,78}\S)?$")],
    corners: Annotated[list[list[float]] | None, Body(max_length=100)] = None,
) -> dict[str, str]:
    """Add or redraw a zone, or with no corners remove it. If that is not saved, the answer says why, with the TOML."""
    camera = live.name(number)
    with live.changing:
        settings = live.cameras[camera]
        zones = named(settings.zones) | {name: corners}
        if corners is None:
            if name in [rule.zone for rule in settings.rules] + [state.zone for state in settings.states.values()]:
                raise UsageError(f"A rule or a state is `in` “{name}”, so it stays. Draw it again to change it.")
            del zones[name]
        live.cameras[camera] = validated(CameraSettings, vars(settings) | {"zones": zones})
        live.watcher.reload(camera, live.cameras[camera])
        if not live.config:
            return {"why": "raincap was started without --config", "toml": editing.zones_as_toml(zones)}
        try:
            editing.save_zones(live.config, camera, zones, name)
        except (OSError, ValueError, RaincapError) as error:  # A parser's message may quote a password.
            cause = "it is not valid now" if isinstance(error, ValueError) else getattr(error, "strerror", error)
            return {"why": f"{live.config.name} was not changed: {cause}", "toml": editing.zones_as_toml(zones)}
    return {"saved": live.config.name}


@router.post("/cameras/{number}/examples")
def add_example(live: Live, number: int, state: str, label: str, jpeg: Annotated[bytes, Depends(_body)]) -> dict:
    """The body is the frame that the user was looking at, which by now is not the latest."""
    camera = live.name(number)
    if state not in (states := live.cameras[camera].states):
        raise HTTPException(404, "The camera has no such state. Load the page again.")
    try:
        editing.save_example(states[state].examples, label, load_image(jpeg))
    except ImageError as error:
        raise UsageError(str(error)) from error
    except OSError as error:
        raise HTTPException(507, f"The example was not saved: {error.strerror}.") from error
    live.watcher.reload(camera)
    return {"saved": label}


@router.get("/timeline")
def timeline(
    live: Live,
    zone: Annotated[tzinfo | None, Depends(_time_zone)],
    words: Annotated[str, Query(max_length=200)] = "",
    camera: int | None = None,
    since: Annotated[float, Query(ge=0, le=1e10)] = 0,
    until: Annotated[float, Query(ge=0, le=1e10)] = math.inf,
    most: Annotated[int, Query(ge=1, le=100_000)] = 50,
) -> dict[str, Any]:
    """Times are seconds since 1970. The digest is of the camera and the time, whatever the words."""
    if until < since:
        raise UsageError("The time to search ends before it begins.")
    name, now, history = None if camera is None else live.name(camera), datetime.now(zone), live.history

    def search(start: float, *narrowing: Any) -> list[Any]:
        found = history.search(start, until, name, *narrowing)
        return [each._replace(camera=live.titles.get(each.camera) or _title(each.camera, "a camera")) for each in found]

    start = since or last_turn(now if until > now.timestamp() else datetime.fromtimestamp(until, zone)).timestamp()
    told, found = search(start), search(since, words, most + 1)
    start = max(start, min([history.first, *(each.began for each in told)]))
    summary = digest(told, start, until, now, several=len(live.cameras) > 1, counted=history.counts_visits)
    return {
        "digest": summary if start <= min(until, now.timestamp()) else "raincap has no record of that time.",
        "entries": [each._asdict() | {"place": place(each.zone)} for each in found[:most]],
        "more": len(found) > most,
        "trouble": history.trouble,
    }


@router.get("/thumbnails/{entry}")
def thumbnail(live: Live, entry: int) -> Response:
    return _picture(live.history.thumbnail(entry) if entry.bit_length() < 64 else None)


def _picture(jpeg: bytes | None) -> Response:
    if not jpeg:
        raise HTTPException(404, "There is no such picture.")
    return Response(jpeg, media_type="image/jpeg", headers={"Cross-Origin-Resource-Policy": "same-origin"})
