"""Captioning a set of photos with each method, clear and in rain."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from raincap.captioner import Caption, Captioner
from raincap.datasets.captions import CaptionedImage
from raincap.errors import ImageError
from raincap.evaluation.cache import Cache
from raincap.evaluation.conditions import AddRain, Condition
from raincap.media.images import load_image

_BATCH = 32  # photos
_FEATURES_HELD = 512  # With many arms, a batch has fewer photos.


@dataclass(frozen=True)
class Arm:
    method: str
    rain: bool  # False means the photo as it was given.
    condition: Condition | None = None  # which rain, where a trial names it


REFERENCE = Arm("plain", rain=False)


@dataclass
class Trial:
    """Every list has one entry for each photo in `items`."""

    items: list[CaptionedImage] = field(default_factory=list)
    captions: dict[Arm, list[str]] = field(default_factory=dict)
    distances: dict[Arm, list[float]] = field(default_factory=dict)  # Eq. 11, to the reference's features
    errors: list[ImageError] = field(default_factory=list)  # of the photos left out
    results: dict[Arm, list[Caption]] = field(default_factory=dict)  # `captions`, with how far to trust each


@dataclass(frozen=True)
class _Encoded:
    key: str
    visibility: float | None
    blank: bool


def plan_arms(methods: Sequence[str], *, rain: bool, conditions: Sequence[Condition | None] = (None,)) -> list[Arm]:
    """`plain` is always run, as the baseline. In rain, `matched` is also checked on the clear photos."""
    methods = list(dict.fromkeys(["plain", *methods]))
    if not rain:
        return [Arm(method, False) for method in methods]
    clear = [Arm(method, False) for method in methods if method in ("plain", "matched")]
    return clear + [Arm(method, True, condition) for condition in conditions for method in methods]


def run_trial(
    captioner: Captioner,
    items: Sequence[CaptionedImage],
    arms: Sequence[Arm],
    add_rain: AddRain | Mapping[Condition, AddRain] | None,
    cache_folder: Path | None = None,
    advance: Callable[[], None] = lambda: None,
) -> Trial:
    """Every method sees the same rain on the same photo. Arms with conditions need an `add_rain` for each."""
    cache, trial = Cache(captioner.backbone, cache_folder, captioner.speed), Trial()
    encoders = {arm: captioner.encoder(arm.method) for arm in arms}
    rains: dict[Condition | None, AddRain] = {}
    if add_rain:
        rains.update(add_rain.items() if isinstance(add_rain, Mapping) else [(None, add_rain)])

    def encode(photo: Image.Image, rain: bool, condition: Condition | None) -> dict[Arm, _Encoded]:
        encoded = {}
        for arm, encoder in encoders.items():
            if (arm.rain, arm.condition) == (rain, condition):
                prepared = encoder.prepare(photo)
                encoded[arm] = _Encoded(cache.encode(encoder, prepared), prepared.visibility, prepared.blank)
        return encoded

    def encode_arms(path: Path) -> dict[Arm, _Encoded]:
        encoded: dict[Arm, _Encoded] = {}
        if rains:
            photo = load_image(path)
            for condition, rain_on in rains.items():
                encoded |= encode(rain_on(photo, path), True, condition)
        # As a Captioner reads it: a large JPEG is decoded at a smaller scale.
        return encoded | encode(load_image(path, at_least=captioner.backbone.input_size), False, None)

    size = max(1, min(_BATCH, _FEATURES_HELD // len(arms)))
    for start in range(0, len(items), size):
        batch = []
        for item in items[start : start + size]:
            try:
                batch.append(encode_arms(item.path))
            except ImageError as error:
                trial.errors.append(error)
            else:
                trial.items.append(item)
            advance()
        for arm in arms if batch else ():
            _record(trial, arm, batch, cache)
        cache.end_batch()
    return trial


def _record(trial: Trial, arm: Arm, batch: Sequence[Mapping[Arm, _Encoded]], cache: Cache) -> None:
    ours, targets = (cache.features([photo[each].key for photo in batch]) for each in (arm, REFERENCE))
    trial.distances.setdefault(arm, []).extend((ours - targets).abs().mean((1, 2)).tolist())
    photos = [photo[arm] for photo in batch]
    sentences = iter(cache.sentences([photo.key for photo in photos if not photo.blank]))
    results = [Caption.of(None if photo.blank else next(sentences), arm.method, photo.visibility) for photo in photos]
    trial.results.setdefault(arm, []).extend(results)
    trial.captions.setdefault(arm, []).extend(result.text for result in results)
