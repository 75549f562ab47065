"""Captioning a set of photos with each method, clear and in rain."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path

import numpy as np
from PIL import Image

from raincap.captioner import Caption, Captioner, Seen
from raincap.datasets.captions import CaptionedImage
from raincap.datasets.labels import Labels, read_labels
from raincap.engines.methods import Method
from raincap.errors import ImageError
from raincap.media.images import load_image
from raincap.model.sentences import Request
from raincap.research.evaluation.cache import Cache
from raincap.research.evaluation.plan import AddRain, Condition
from raincap.research.evaluation.rivals import Rivals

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
    results: dict[Arm, list[Caption]] = field(default_factory=dict)  # `captions`, with their other fields
    labels: list[Labels] = field(default_factory=list)
    answers: dict[Arm, list[list[float]]] = field(default_factory=dict)  # the chance of "yes" to each labelled question
    scores_scenes: bool = False  # Added weather is not in a photo's captions, so it is left out of what is scored.

    @property
    def references(self) -> list[tuple[str, ...]]:
        scenes = [labels.scene for labels in self.labels] if self.scores_scenes else []
        return [scene or item.captions for item, scene in zip_longest(self.items, scenes)]

    def add(self, arm: Arm, result: Caption) -> None:
        self.results.setdefault(arm, []).append(result)
        self.captions.setdefault(arm, []).append(result.scene if self.scores_scenes else result.text)


@dataclass(frozen=True)
class _Encoded:
    key: str
    seen: Seen  # without its pixels, which a batch has no room for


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
    *,
    rivals: Rivals | None = None,
    measure: Callable[[CaptionedImage, Image.Image, Image.Image], None] | None = None,
) -> Trial:
    """Every method sees the same rain on the same photo. Arms with conditions need an `add_rain` for each.

    `rivals` were run on the last arm's photos, and get arms beside it. `measure` is shown each photo that is scored,
    clean and in the last rain, and may refuse it with an ImageError.
    """
    cache, trial = Cache(captioner.engine, cache_folder), Trial(scores_scenes=bool(add_rain))
    labels_of, rivals = dict(zip(items, read_labels(items), strict=True)), rivals or Rivals()
    methods = {arm: Method(captioner.engine, arm.method) for arm in arms}
    restored = {replace(arms[-1], method=name): files for name, files in rivals.restored.items()}
    rains: dict[Condition | None, AddRain] = {}
    if add_rain:
        rains.update(add_rain.items() if isinstance(add_rain, Mapping) else [(None, add_rain)])

    def encode(method: Method, photo: Image.Image, earlier: _Encoded | None) -> _Encoded:
        """The weather reader looks at a photo as it came, so one look serves all the methods."""
        seen = Seen(method.prepare(photo), earlier.seen.look) if earlier else captioner.see(photo, method)
        return _Encoded(cache.encode(method, seen.photo), Seen(replace(seen.photo, pixels=np.empty(0)), seen.look))

    def encode_photo(photo: Image.Image, rain: bool, condition: Condition | None) -> dict[Arm, _Encoded]:
        first, *others = [arm for arm in arms if (arm.rain, arm.condition) == (rain, condition)]
        seen = encode(methods[first], photo, None)
        return {first: seen} | {arm: encode(methods[arm], photo, seen) for arm in others}

    def encode_arms(item: CaptionedImage) -> dict[Arm, _Encoded]:
        rivals.require(item)
        encoded = encode_photo(captioner.read(item.path), False, None)
        if rains:
            photo = load_image(item.path)
            for condition, rain_on in rains.items():
                encoded |= encode_photo(rainy := rain_on(photo, item.path), True, condition)
        for arm, files in restored.items():
            encoded[arm] = encode(methods[REFERENCE], captioner.read(files[item.id]), encoded[arms[-1]])
        if measure and rains:
            measure(item, photo, rainy)
        return encoded

    size = max(1, min(_BATCH, _FEATURES_HELD // (len(arms) + len(restored))))
    for start in range(0, len(items), size):
        batch = []
        for item in items[start : start + size]:
            try:
                batch.append(encode_arms(item))
            except ImageError as error:
                trial.errors.append(error)
            else:
                trial.items.append(item)
                trial.labels.append(labels_of[item])
            advance()
        for arm in (*arms, *restored) if batch else ():
            _record(trial, arm, batch, cache, captioner)
        cache.end_batch()
    for name, results in rivals.results.items():
        for item in trial.items:
            trial.add(replace(arms[-1], method=name), results[item.id])
    return trial


def _record(
    trial: Trial, arm: Arm, batch: Sequence[Mapping[Arm, _Encoded]], cache: Cache, captioner: Captioner
) -> None:
    ours, targets = (cache.features([photo[each].key for photo in batch]) for each in (arm, REFERENCE))
    trial.distances.setdefault(arm, []).extend(np.abs(ours - targets).mean((1, 2)).tolist())
    sentences = iter(cache.sentences([each[arm].key for each in batch if not each[arm].seen.photo.blank]))
    for each, features, labels in zip(batch, ours, trial.labels[-len(batch) :], strict=True):
        seen = each[arm].seen
        sentence = None if seen.photo.blank else next(sentences)
        trial.add(arm, captioner.result(sentence, seen, features, Request(), arm.method))
        if not trial.scores_scenes and captioner.engine.takes_prompts:
            trial.answers.setdefault(arm, []).append(_chances(labels, each[arm], arm, cache, captioner))


def _chances(labels: Labels, encoded: _Encoded, arm: Arm, cache: Cache, captioner: Captioner) -> list[float]:
    """Of "yes" to each labelled question, as `Captioner.ask` gives it. To a blank frame, every answer is no."""
    if encoded.seen.photo.blank or not labels.questions:
        return [0.0] * len(labels.questions)
    requests = [Request(f"{asked.question} Answer yes or no.") for asked in labels.questions]
    questions = [request.question or asked.question for request, asked in zip(requests, labels.questions, strict=True)]
    features = cache.features([encoded.key])[0]
    return [
        captioner.result(answer, encoded.seen, features, request, arm.method).probability or 0.0
        for answer, request in zip(cache.answers(encoded.key, questions), requests, strict=True)
    ]
