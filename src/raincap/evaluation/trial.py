"""Captioning a set of photos with each method, clear and in rain."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path

import torch
from PIL import Image

from raincap.captioner import Caption, Captioner
from raincap.datasets.captions import CaptionedImage
from raincap.datasets.labels import Labels, read_labels
from raincap.errors import ImageError
from raincap.evaluation.cache import Cache
from raincap.evaluation.conditions import AddRain, Condition
from raincap.media.images import load_image
from raincap.models.encoders import Prepared
from raincap.models.sentences import Request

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
    labels: list[Labels] = field(default_factory=list)
    answers: dict[Arm, list[list[float]]] = field(default_factory=dict)  # the chance of "yes" to each labelled question
    scores_scenes: bool = False  # Added weather is not in a photo's captions, so it is left out of what is scored.

    @property
    def references(self) -> list[tuple[str, ...]]:
        scenes = [labels.scene for labels in self.labels] if self.scores_scenes else []
        return [scene or item.captions for item, scene in zip_longest(self.items, scenes)]


@dataclass(frozen=True)
class _Encoded:
    key: str
    photo: Prepared  # without its pixels, which a batch has no room for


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
    cache, trial = Cache(captioner.backbone, cache_folder, captioner.speed), Trial(scores_scenes=bool(add_rain))
    labels_of = dict(zip(items, read_labels(items), strict=True))
    encoders = {arm: captioner.encoder(arm.method) for arm in arms}
    rains: dict[Condition | None, AddRain] = {}
    if add_rain:
        rains.update(add_rain.items() if isinstance(add_rain, Mapping) else [(None, add_rain)])

    def encode(photo: Image.Image, rain: bool, condition: Condition | None) -> dict[Arm, _Encoded]:
        encoded = {}
        for arm, encoder in encoders.items():
            if (arm.rain, arm.condition) == (rain, condition):
                prepared = encoder.prepare(photo)
                encoded[arm] = _Encoded(cache.encode(encoder, prepared), replace(prepared, pixels=torch.empty(0)))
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
                trial.labels.append(labels_of[item])
            advance()
        for arm in arms if batch else ():
            _record(trial, arm, batch, cache, captioner)
        cache.end_batch()
    return trial


def _record(
    trial: Trial, arm: Arm, batch: Sequence[Mapping[Arm, _Encoded]], cache: Cache, captioner: Captioner
) -> None:
    ours, targets = (cache.features([photo[each].key for photo in batch]) for each in (arm, REFERENCE))
    trial.distances.setdefault(arm, []).extend((ours - targets).abs().mean((1, 2)).tolist())
    sentences = iter(cache.sentences([each[arm].key for each in batch if not each[arm].photo.blank]))
    for each, features, labels in zip(batch, ours, trial.labels[-len(batch) :], strict=True):
        photo = each[arm].photo
        result = captioner.result(None if photo.blank else next(sentences), photo, features, Request(), arm.method)
        trial.results.setdefault(arm, []).append(result)
        trial.captions.setdefault(arm, []).append(result.scene if trial.scores_scenes else result.text)
        if not trial.scores_scenes and captioner.backbone.takes_prompts:
            requests = [Request(f"{asked.question} Answer yes or no.") for asked in labels.questions]
            answers = captioner.answer(photo, features, requests, arm.method)
            trial.answers.setdefault(arm, []).append([answer.probability or 0.0 for answer in answers])
