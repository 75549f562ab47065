"""The slow part of a camera's caption: what the model is asked. It changes nothing, so another thread may do it."""

import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from PIL import Image

from raincap.cameras.config import CameraSettings
from raincap.cameras.feeds import Look
from raincap.cameras.rules import Rule
from raincap.captioner import Captioner
from raincap.facts import Facts
from raincap.model.request import Request
from raincap.model.result import Caption
from raincap.outputs.rows import rounded
from raincap.video.selection import with_its_weather
from raincap.video.zones import crop

_NICENESS = 3  # Where both want a core, a look gets twice a caption's share.


class Replies(NamedTuple):
    weather: Facts
    caption: Caption
    answers: dict[str, Caption]  # by the question
    in_zones: dict[str, Caption]  # by the name of a rule that has a zone


def ask(captioner: Captioner, look: Look, settings: CameraSettings, rules: Sequence[Rule]) -> Replies:
    def put(photo: Image.Image, *prompts: Request | str | None) -> list[Caption]:
        return [rounded(each) for each in captioner.ask(photo, list(prompts), method=settings.method)]

    photo, weather = with_its_weather(captioner, look.frame, look.sample.burst[0])
    caption, *answers = put(photo, Request(settings.prompt, settings.detail), *settings.asked)
    in_zones = {
        rule.name: put(crop(photo, settings.box_of(rule.zone)), rule.condition if rule.is_question else None)[0]
        for rule in rules
        if rule.zone
    }
    return Replies(weather, caption, dict(zip(settings.asked, answers, strict=True)), in_zones)


def give_way() -> None:
    """Lower the priority of this thread, and of those that it starts. Only Linux has one for each thread."""
    if sys.platform == "linux":
        with suppress(OSError):
            thread = threading.get_native_id()
            os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + _NICENESS)
