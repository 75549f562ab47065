"""Taught states, such as whether a gate is open: a frame is in the state of the example that it looks most like."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from raincap.cameras.config import CameraSettings
from raincap.captioner import Captioner
from raincap.errors import ImageError, UsageError
from raincap.media.images import load_image
from raincap.media.paths import find_images
from raincap.model.pixels import is_blank
from raincap.video.zones import Box, crop

_REACH = 1.5  # times the examples' own distances. A frame that is further from them all is in no state.
_SHARPNESS = 8  # A state whose example is a tenth further is half as likely.

_log = logging.getLogger(__name__)


class TaughtStates:
    """Those of one camera."""

    def __init__(self, camera: str, captioner: Captioner) -> None:
        self._camera, self._captioner = camera, captioner
        self._settings: CameraSettings | None = None
        self._examples: dict[str, Examples] = {}
        self.lessons: dict[str, str] = {}
        self.chances: dict[str, dict[str, float]] = {}  # in the last frame

    @property
    def likeliest(self) -> dict[str, str | None]:
        return {name: max(each, key=each.__getitem__, default=None) for name, each in self.chances.items()}

    def learn(self, settings: CameraSettings) -> None:
        """Read the examples, unless that has been done for these very settings, and say how well they do."""
        if settings is self._settings:
            return
        self._settings = settings
        self._examples = {
            name: Examples(each.examples, settings.box_of(each.zone), self._captioner.embed)
            for name, each in settings.states.items()
        }
        self.lessons = {name: each.lesson for name, each in self._examples.items()}
        for name, wanted in (rule.state for rule in settings.rules if rule.state):
            if wanted not in self._examples[name].counts:
                self.lessons[name] += f" A rule waits for '{wanted}', which has no examples."
        for name, lesson in self.lessons.items():
            _log.warning("%s: %s: %s", self._camera, name, lesson)

    def tell(self, photo: Image.Image) -> None:
        blank = self._examples and is_blank(photo)
        self.chances = {name: {} if blank else each.tell(photo) for name, each in self._examples.items()}


class Examples:
    """The frames in the subfolders of `folder`, within `box`."""

    def __init__(self, folder: Path, box: Box, embed: Callable[[Image.Image], np.ndarray]) -> None:
        self._look = lambda photo: embed(crop(photo, box))
        paths, labels, looks = [], [], []
        with suppress(UsageError):  # There are none yet.
            paths = [path for path in find_images([folder]) if len(path.relative_to(folder).parts) > 1]
        for path in paths:
            try:
                looks.append(self._look(load_image(path, at_least=720)))
                labels.append(path.relative_to(folder).parts[0])
            except ImageError as error:
                _log.warning("%s", error)
        self.counts, self._labels, self._looks = Counter(labels), np.array(labels), np.array(looks)
        self.lesson = f"It needs examples of two states or more, each in a subfolder of {folder}."
        if len(self.counts) > 1:
            self._examine()

    def _examine(self) -> None:
        """Tell each example by the others."""
        apart = np.array([np.linalg.norm(self._looks - look, axis=1) for look in self._looks])
        np.fill_diagonal(apart, np.inf)
        same = self._labels == self._labels[:, None]
        to_own, to_other = (np.where(each, apart, np.inf).min(1) for each in (same, ~same))
        self._reach = _REACH * max(np.median(to_other), to_own[np.isfinite(to_own)].max(initial=0))
        right, counted = int((to_own < to_other).sum()), ", ".join(f"{n} {label}" for label, n in self.counts.items())
        self.lesson = f"{right} of {len(same)} examples ({counted}) are told right by the others."
        if right < 0.9 * len(same) or min(self.counts.values()) < 3:
            self.lesson += " Add more of each state, by day and by night, or draw its zone closer."

    def tell(self, photo: Image.Image) -> dict[str, float]:
        """The probability of each state. Empty if the frame is like none of the examples."""
        if len(self.counts) < 2:
            return {}
        apart = np.linalg.norm(self._looks - self._look(photo), axis=1)
        weights = {label: float(apart[self._labels == label].min() + 1e-6) ** -_SHARPNESS for label in self.counts}
        total = sum(weights.values())
        return {label: round(each / total, 3) for label, each in weights.items()} if apart.min() <= self._reach else {}
