"""What is worth a caption, in a file or live: a new scene, and new words for it."""

import re
from collections.abc import Sequence

from PIL import Image

from raincap.video.combining import combine_burst
from raincap.video.frames import Picture
from raincap.video.scenes import ChangeDetector, Scene, Zone


class Selector:
    """Compares each burst with the last one that it chose, so that a slow change adds up."""

    def __init__(
        self, *, combine: bool, sensitivity: float = 0.5, zones: Sequence[Zone] = (), ignore: Sequence[Zone] = ()
    ) -> None:
        self._combine = combine
        self._detector = ChangeDetector(sensitivity=sensitivity, zones=zones, ignore=ignore)
        self._chosen: Scene | None = None

    def choose(self, burst: Sequence[Picture]) -> Image.Image | None:
        """The photo to caption, or None if the scene is as it was."""
        scene = Scene(burst)
        if self._chosen and not self._detector.changed(scene, self._chosen):
            return None
        self._chosen = scene
        return Image.fromarray(combine_burst(burst, scene) if self._combine else burst[0])


def same_words(one: str, other: str) -> bool:
    return re.findall(r"\w+", one.casefold()) == re.findall(r"\w+", other.casefold())
