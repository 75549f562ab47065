"""`raincap watch --check`: one look at each camera, and a test alert. It leaves the log and its state alone."""

import io
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from raincap.cameras.config import CameraSettings, Settings, slug
from raincap.cameras.delivery import send_test_alert
from raincap.cameras.loop import Watcher
from raincap.cameras.reports import View
from raincap.cameras.rules import OFFLINE
from raincap.captioner import Captioner
from raincap.errors import RaincapError, one_line
from raincap.system.storage import write_atomically
from raincap.video.zones import named

PATIENCE = 20.0  # seconds to wait for a camera's first frame


def check(settings: Settings, captioner: Captioner, show: Callable[[str], None]) -> bool:
    """Whether every camera and every receiver worked."""
    folder, picture, well = settings.save or Path("raincap-check"), None, True
    for name, camera in settings.cameras.items():
        try:
            view, caption = _look(name, camera, captioner)
            path = folder / f"{slug(name)}-{datetime.now():%Y%m%d-%H%M%S}.jpg"
            write_atomically(path, picture := _marked(view))
        except (RaincapError, OSError) as error:
            show(one_line(f"{name}: FAILED: {error}"))
            well = False
        else:
            for line in (f"{name}: saved {path}", f"  {caption}", *_scores(view)):
                show(one_line(line))
    failures = send_test_alert(settings, picture)
    for receiver, failure in failures.items():
        show(one_line(f"test alert to {receiver}: {f'FAILED: {failure}' if failure else 'sent'}"))
    if not failures:
        show("test alert: nowhere to send it. Add --notify, --webhook or --mqtt")
    return well and not any(failures.values())


def _look(name: str, camera: CameraSettings, captioner: Captioner) -> tuple[View, str]:
    """It logs in only once, lest the camera lock the account."""
    with closing(Watcher({name: replace(camera, retries=0, backlog=False)})) as watcher:
        timer = threading.Timer(PATIENCE, lambda: None if watcher.view(name) else watcher.stop())
        timer.start()
        try:
            for report in watcher.reports(captioner):
                if report.caption and (view := watcher.view(name)):
                    return view, report.caption.text
                if cause := report.row.get("cause") or report.row.get("error"):
                    raise RaincapError(cause)
        finally:
            timer.cancel()
    raise RaincapError(f"no picture came in {PATIENCE:g} s")


def _scores(view: View) -> list[str]:
    lines = []
    for rule in (each for each in view.settings.rules if each.condition != OFFLINE):
        score = view.scores.get(rule.name)
        verdict = "true" if rule.name in view.holding else f"alerts from {rule.above:.2f}"
        lines.append(f"  {rule.name}: {'cannot be told' if score is None else f'{score:.2f} ({verdict})'}")
    for state, lesson in view.lessons.items():
        lines.append(f"  {state}: {view.states.get(state) or 'like none of its examples'}. {lesson}")
    return lines


def _marked(view: View) -> bytes:
    """The frame as a JPEG, with the zones and the things that were found."""
    photo: Image.Image = view.photo.copy()
    pen, size = ImageDraw.Draw(photo), max(12, photo.height // 30)

    def outline(name: str, corners: np.ndarray, colour: str) -> None:
        points = [tuple(each) for each in corners * np.subtract(photo.size, 1)]
        pen.line([*points, points[0]], colour, 2)
        pen.text(min(points, key=sum), name, colour, font_size=size, stroke_width=2, stroke_fill="black")

    for name, corners in named(view.settings.zones).items():
        outline(name, np.array(corners), "cyan")
    for zone in view.settings.ignore:
        outline("ignored", np.array(zone.polygon), "silver")
    for thing in view.objects:
        corners = np.array(thing["box"])[[[0, 1], [2, 1], [2, 3], [0, 3]]]
        outline(f"{thing['name']} {thing['score']:.2f}", corners, "gold")
    photo.save(jpeg := io.BytesIO(), "JPEG", quality=90)
    return jpeg.getvalue()
