"""Measuring on held-out photos, at the full input size and as `raincap caption` would run the model."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from raincap.engines.methods import Method, Prepared
from raincap.errors import one_line
from raincap.media.images import load_image
from raincap.networks.backbone import Backbone
from raincap.research.adaptation.before_after import ARMS, Measures, Photo
from raincap.research.evaluation.metrics import Scorer
from raincap.research.evaluation.statistics import mean_interval
from raincap.weather.api import add_rain

Result = TypeVar("Result")

STRENGTHS = (0.0, 0.3, 0.6, 1.0)
_LONGEST_SIDE = 720  # The weather presets are made for photos of about this size.


@dataclass(frozen=True)
class Case:
    path: Path
    weather: str
    clean: Image.Image
    rainy: Image.Image


@dataclass(frozen=True)
class HeldOut:
    """Photos that training never sees."""

    photos: Sequence[Path]
    weather: str
    seed: int

    def case(self, number: int) -> Case:
        path = self.photos[number]
        clean = load_image(path, at_least=_LONGEST_SIDE)
        clean.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        return Case(path, self.weather, clean, add_rain(clean, weather=self.weather, seed=self.seed))


@dataclass(frozen=True)
class Bench:
    backbone: Backbone
    held_out: HeldOut
    plain: Method
    before: Method
    after: Method

    @property
    def strengths(self) -> Sequence[float | None]:
        if not hasattr(self.backbone.settings, "strength"):
            return [None]
        return sorted({*STRENGTHS, self.backbone.settings.strength})

    def seconds_a_photo(self) -> float:
        """What `measure` will take for each photo, from a trial of its parts."""
        making, case = _timed(lambda: self.held_out.case(0))
        plain, features = _timed(lambda: self.plain.features(case.rainy), runs=2)
        decoding, _ = _timed(lambda: self._captions([features]), runs=2)
        restoring, prepared = _timed(lambda: self.before.prepare(case.rainy))
        matched, _ = _timed(lambda: self.before.encode([prepared]), runs=2)
        return making + 2 * plain + 4 * restoring + (1 + len(self.strengths)) * matched + 4 * decoding

    def measure(self, count: int) -> Measures:
        """Choose the strength on `count` photos, or else the starting weights if they are no worse."""
        cases = [self.held_out.case(number) for number in range(count)]
        targets = [self.plain.features(case.clean) for case in cases]

        def distances(features: list[np.ndarray]) -> np.ndarray:
            return np.array(
                [np.abs(ours - target).mean(dtype=float) for ours, target in zip(features, targets, strict=True)]
            )

        arms = {"plain": self.plain, "before": self.before}
        features = {arm: [encoder.features(case.rainy) for case in cases] for arm, encoder in arms.items()}
        prepared = [self.after.prepare(case.rainy) for case in cases]
        trained = {strength: [self._after(each, strength) for each in prepared] for strength in self.strengths}
        tried = {strength: distances(each).mean() for strength, each in trained.items()}
        strength = min(tried, key=tried.__getitem__)
        better = tried[strength] < distances(features["before"]).mean()

        captions = {arm: self._captions(each) for arm, each in {"clean": targets, **features}.items()}
        features["after"] = trained[strength] if better else features["before"]
        captions["after"] = self._captions(features["after"]) if better else captions["before"]
        apart = {arm: distances(features[arm]) for arm in ARMS}
        scorer = Scorer([[caption] for caption in captions["clean"]])
        matched = {"before": self.before, "after": self.after if better else self.before}
        return Measures(
            saved="trained" if better else "start",
            strength=strength if better else None,
            tried={f"{1 if each is None else each:g}": distance for each, distance in tried.items()},
            distance={arm: apart[arm].mean() for arm in ARMS},
            change=mean_interval(apart["after"] - apart["before"]),
            agreement={arm: scorer.score(captions[arm]).per_image["ROUGE_L"].mean() for arm in ARMS},
            left_alone={
                arm: sum(not encoder.prepare(case.clean).restored for case in cases) for arm, encoder in matched.items()
            },
            photos=[
                Photo(
                    path=one_line(case.path),
                    weather=case.weather,
                    distances={arm: apart[arm][number] for arm in ARMS},
                    captions={arm: texts[number] for arm, texts in captions.items()},
                )
                for number, case in enumerate(cases)
            ],
        )

    def _after(self, prepared: Prepared, strength: float | None) -> np.ndarray:
        settings = self.backbone.settings
        if strength is not None:
            self.backbone.settings = settings.model_copy(update={"strength": strength})
        try:
            return self.after.encode([prepared])
        finally:
            self.backbone.settings = settings

    def _captions(self, features: list[np.ndarray]) -> list[str]:
        batches = (np.concatenate(features[start : start + 16]) for start in range(0, len(features), 16))
        return [said.text for batch in batches for said in self.plain.engine.caption(batch)]


def _timed(work: Callable[[], Result], runs: int = 1) -> tuple[float, Result]:
    """The last run is the one that counts, as a backbone may read its networks on first use."""
    for _ in range(runs):
        began, result = time.monotonic(), work()
    return time.monotonic() - began, result
