"""Captioning a set of photos with each method, clear and in rain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from raincap.captioner import Captioner
from raincap.datasets.captions import CaptionedImage
from raincap.errors import ImageError
from raincap.evaluation.cache import Cache
from raincap.media.images import load_image

_BATCH = 32


@dataclass(frozen=True)
class Arm:
    method: str
    rain: bool  # False means the photo as it was given.


REFERENCE = Arm("plain", rain=False)


@dataclass
class Trial:
    """Every list has one entry for each photo in `items`."""

    items: list[CaptionedImage] = field(default_factory=list)
    captions: dict[Arm, list[str]] = field(default_factory=dict)
    distances: dict[Arm, list[float]] = field(default_factory=dict)  # Eq. 11, to the reference's features
    errors: list[ImageError] = field(default_factory=list)  # of the photos left out


def plan_arms(methods: Sequence[str], *, rain: bool) -> list[Arm]:
    """`plain` is always run, as the baseline. In rain, `matched` is also checked on the clear photos."""
    methods = list(dict.fromkeys(["plain", *methods]))
    if not rain:
        return [Arm(method, False) for method in methods]
    clear = [Arm(method, False) for method in methods if method in ("plain", "matched")]
    return clear + [Arm(method, True) for method in methods]


def run_trial(
    captioner: Captioner,
    items: Sequence[CaptionedImage],
    arms: Sequence[Arm],
    add_rain: Callable[[Image.Image, Path], Image.Image] | None,
    cache_folder: Path | None = None,
    advance: Callable[[], None] = lambda: None,
) -> Trial:
    """Every method sees the same rain on the same photo."""
    cache, trial = Cache(captioner.backbone, cache_folder), Trial()
    encoders = {arm: captioner.encoder(arm.method) for arm in arms}
    for start in range(0, len(items), _BATCH):
        keys: dict[Arm, list[str]] = {arm: [] for arm in arms}
        for item in items[start : start + _BATCH]:
            try:
                photo = load_image(item.path)
                rainy = add_rain(photo, item.path) if add_rain else photo
            except ImageError as error:
                trial.errors.append(error)
            else:
                trial.items.append(item)
                for arm, encoder in encoders.items():
                    keys[arm].append(cache.encode(encoder, encoder.prepare(rainy if arm.rain else photo)))
            advance()
        for arm in arms if keys[REFERENCE] else ():
            difference = cache.features(keys[arm]) - cache.features(keys[REFERENCE])
            trial.distances.setdefault(arm, []).extend(difference.abs().mean((1, 2)).tolist())
            trial.captions.setdefault(arm, []).extend(cache.captions(keys[arm]))
        cache.end_batch()
    return trial
