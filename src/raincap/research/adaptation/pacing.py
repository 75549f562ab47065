"""How to train a given backbone, and how many steps fit the time."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from raincap.errors import DataError
from raincap.networks.backbone import Backbone
from raincap.research.training.checkpoint import RunState
from raincap.research.training.loop import RunOptions, run
from raincap.research.training.recipe import MatchSchedule, RestorationWeights
from raincap.research.training.stage import Stage

_WINDOWS = (192, 196)  # for patches of 16 and of 14 pixels
_DEPTH = 6
_LAST_LEG = 6  # steps


def choose_schedule(backbone: Backbone, device: torch.device, *, trained_before: bool) -> MatchSchedule:
    """The whole encoder; or on a CPU, if the backbone allows it, windows and the first blocks."""
    schedule = MatchSchedule(
        batch=2 if device.type == "cpu" else 8,
        size=backbone.input_size,
        optimizer="muon",
        learning_rate=4e-4 if trained_before else 1e-3,
        restorer_rate=0.6 if trained_before else 0.3,  # The restorer is trained already in either case.
        warmup=10,
        decay=0.85,
        clip=1.0,
        losses=RestorationWeights(pixels=0.3, structure=0.1, log_transmission=0.04),
        validation_photos=1,  # Only to catch a run that has diverged. The report does the measuring.
        int8=True,
    )
    keep = getattr(backbone.settings, "keep", 1)
    if trained_before and keep < 1:  # It was trained on whole photos, and windows would undo that.
        whole = {"batch": schedule.batch // 2, "size": min(256, schedule.size), "learning_rate": 2e-4, "warmup": 4}
        return schedule.model_copy(update={**whole, "keep": keep, "direction": 0.4, "restorer_rate": 0.4})
    for window in _WINDOWS if device.type == "cpu" else ():
        try:
            backbone.check_view(window, _DEPTH)
        except DataError:
            continue
        return schedule.model_copy(update={"size": 256, "window": window, "magnify": (1, 2), "depths": (_DEPTH,)})
    return schedule


def train_until(
    deadline: float, stage: Stage, state: RunState, checkpoint: Path, seed: int, options: RunOptions, accelerator: Any
) -> None:
    """Train so that the learning rate has run down at `deadline`, a time of `time.monotonic`.

    The loop runs in legs. After each, the total of steps is set anew from that leg's pace, so the end
    holds even if the machine gets busier.
    """

    def leg(steps: int, seconds: float | None) -> float:
        stage.schedule = stage.schedule.model_copy(update={"steps": state.step + steps})
        began, first = time.monotonic(), state.step
        minutes = None if seconds is None else seconds / 60
        run(stage, state, checkpoint, seed, replace(options, minutes=minutes), accelerator)
        return max(time.monotonic() - began, 1e-6) / (state.step - first)

    if state.step:
        pace = state.seconds / state.step
    else:
        unknown = 10 * stage.schedule.warmup + 1000  # So many that the rate does not begin to fall.
        given, options = options, replace(options, on_step=None)
        leg(unknown, 0)  # The first step also sets things up, so it is no measure of the rest.
        pace = leg(unknown, (deadline - time.monotonic()) / 30)
        options = given
    while True:
        left = deadline - time.monotonic()
        steps = max(1, int(left / pace))
        pace = leg(steps, None if steps <= _LAST_LEG else left / 3)
        if state.step == stage.schedule.steps:
            return
