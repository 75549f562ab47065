"""Captioning a set of photos with each method, clear and in rain."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path

import numpy as np
from PIL import Image

from raincap.captioner import Caption, Captioner, Seen
from raincap.datasets.captions import CaptionedImage
from raincap.datasets.labels import Labels, read_labels
from raincap.derainer import Derainer
from raincap.engines.methods import Method
from raincap.engines.responses import blank, caption_from
from raincap.errors import ImageError
from raincap.facts import Facts
from raincap.model.questions import UNKNOWN, Question
from raincap.research.evaluation.cache import Cache
from raincap.research.evaluation.fidelity import Meter
from raincap.research.evaluation.plan import Condition, Plan
from raincap.research.evaluation.predictions import scored_text
from raincap.research.evaluation.rivals import Rivals

_BATCH = 32  # photos
_FEATURES_HELD = 512  # With many arms, a batch has fewer photos.


@dataclass(frozen=True)
class Arm:
    method: str
    condition: Condition | None = None  # which rain. None means the photo as it was given.

    @property
    def rain(self) -> bool:
        return self.condition is not None


REFERENCE = Arm("plain")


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
    scores_scenes: bool = False  # Score the decoder's own sentence, against references that leave out the weather.
    asks: bool = False  # the labelled questions

    @property
    def references(self) -> list[tuple[str, ...]]:
        scenes = [labels.scene for labels in self.labels] if self.scores_scenes else []
        return [scene or item.captions for item, scene in zip_longest(self.items, scenes)]

    def add(self, arm: Arm, result: Caption) -> None:
        self.results.setdefault(arm, []).append(result)
        self.captions.setdefault(arm, []).append(scored_text(result, scenes=self.scores_scenes))


@dataclass(frozen=True)
class _Encoded:
    key: str
    seen: Seen  # without its pixels, which a batch has no room for

    @property
    def blank(self) -> bool:
        return self.seen.photo.blank


def plan_arms(methods: Sequence[str], conditions: Collection[Condition], *, clear_matched: bool) -> list[Arm]:
    """`plain` is always run, as the baseline. `clear_matched` checks in rain that `matched` spoils no clear photo."""
    methods = list(dict.fromkeys(["plain", *methods]))
    clear = [each for each in methods if not conditions or each == "plain" or (clear_matched and each == "matched")]
    return [*map(Arm, clear), *(Arm(method, condition) for condition in conditions for method in methods)]


def run_trial(
    captioner: Captioner,
    plan: Plan,
    arms: Sequence[Arm],
    rivals: Rivals,
    meter: Meter | None,
    *,
    scenes: bool,
    cache_folder: Path | None,
    advance: Callable[[], None],
) -> Trial:
    """Every method sees the same rain on the same photo. `rivals` were run on the last arm's, and get arms by it."""
    items, last = plan.items, arms[-1].condition
    cache = Cache(captioner.engine, cache_folder)
    trial = Trial(scores_scenes=scenes, asks=not plan.rains and captioner.engine.takes_prompts)
    labels_of = dict(zip(items, read_labels(items), strict=True))
    methods = {arm: Method(captioner.engine, arm.method) for arm in arms}
    restored = [Arm(name, last) for name in rivals.restored]
    derainer = Derainer(captioner.engine) if captioner.folder.has("restorer") and (meter or restored) else None
    # Beside other restorers ours gets no favours: it too is captioned from the photo that `raincap derain` writes.
    ours = Arm("derained", last) if restored and Arm("derained", last) in arms else None

    def encode(method: Method, photo: Image.Image, earlier: _Encoded | None) -> _Encoded:
        """The weather reader looks at a photo as it came, so one look serves all the methods."""
        seen = captioner.see(photo, method, earlier.seen.embedding if earlier else None)
        return _Encoded(cache.encode(method, seen.photo), replace(seen, photo=replace(seen.photo, pixels=np.empty(0))))

    def encode_photo(photo: Image.Image | Path, condition: Condition | None) -> dict[Arm, _Encoded]:
        first, *others = [arm for arm in arms if arm.condition == condition and arm != ours]
        seen = encode(methods[first], photo := captioner.read(photo), None)
        return {first: seen} | {arm: encode(methods[arm], photo, seen) for arm in others}

    def encode_arms(item: CaptionedImage) -> dict[Arm, _Encoded]:
        rivals.require(item)
        given: Image.Image | Path = item.path
        encoded = encode_photo(given, None)
        for condition, rain_on in plan.rains.items():
            encoded |= encode_photo(given := rain_on(item), condition)
        photos: dict[str, Image.Image | Path] = {"restored": derainer.derain(given).image} if derainer else {}
        photos |= {name: files[item.id] for name, files in rivals.restored.items()}
        for arm in [*restored, *filter(None, [ours])]:
            photo = captioner.read(photos["restored" if arm == ours else arm.method])
            encoded[arm] = encode(methods[REFERENCE], photo, encoded[Arm("plain", last)])
        if meter:
            meter.add(item.path, {"input": given, **photos})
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
            trial.add(Arm(name, last), results[item.id])
    return trial


def _record(
    trial: Trial, arm: Arm, batch: Sequence[Mapping[Arm, _Encoded]], cache: Cache, captioner: Captioner
) -> None:
    ours, targets = (cache.features([photo[each].key for photo in batch]) for each in (arm, REFERENCE))
    trial.distances.setdefault(arm, []).extend(np.abs(ours - targets).mean((1, 2)).tolist())
    encoded = [each[arm] for each in batch]
    facts = [captioner.facts(each.seen, features) for each, features in zip(encoded, ours, strict=True)]
    sentences = iter(
        cache.sentences([(each.key, known) for each, known in zip(encoded, facts, strict=True) if not each.blank])
    )
    for each, known, labels in zip(encoded, facts, trial.labels[-len(batch) :], strict=True):
        result = blank(arm.method) if each.blank else caption_from(captioner.engine, next(sentences), known, arm.method)
        trial.add(arm, result)
        if trial.asks:
            trial.answers.setdefault(arm, []).append(_chances(labels, each, known, cache))


def _chances(labels: Labels, encoded: _Encoded, facts: Facts, cache: Cache) -> list[float]:
    """Of "yes" to each labelled question, as `Captioner.ask` gives it. To a blank frame, every answer is no."""
    if encoded.blank:
        return [0.0] * len(labels.questions)
    questions = [Question.of(f"{asked.question} Answer yes or no.") or Question() for asked in labels.questions]
    chances = cache.chances(encoded.key, [asked for each in questions for asked in each.for_decoder(facts)])
    answers = [each.answer(facts, chances.__getitem__).probability if each.claims else None for each in questions]
    return [UNKNOWN if chance is None else chance for chance in answers]
