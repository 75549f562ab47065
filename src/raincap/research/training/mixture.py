"""A stage's captioned photos, each shown as it came, with weather added, or as a fixed camera would see it."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from raincap.datasets.captions import CaptionedImage, Splits
from raincap.datasets.graphics import draw_graphic
from raincap.datasets.labels import Labels, Question, read_labels
from raincap.errors import TrainingError
from raincap.facts import WEATHERS, named_in
from raincap.media.images import load_image
from raincap.model.choices import Speed
from raincap.model.grounding import GUESSED
from raincap.research.training.recipe import MixSchedule, Part, ShownAs
from raincap.research.training.stage import held_out_of
from raincap.weather.api import add_rain
from raincap.weather.fixed_camera import as_fixed_camera

# The weather that a preset shows, its strength, and the visibility. What is not here varies too much to say.
_SHOWS: dict[str, tuple[str, float, float | None]] = {
    "paper": ("rain", 3, 0.0),
    "storm": ("rain", 3, 0.25),
    "downpour": ("rain", 3, None),
    "drizzle": ("rain", 1.5, None),
    "lens-drops": ("rain", 1.5, None),
    "fog": ("fog", 2, None),
    "snow": ("snow", 2, None),
}
_ABOUT_THE_AIR = re.compile(r"\b(sky|sun\w*|cloud\w*|clear|wet|dry|dark|weather|overcast)\b", re.IGNORECASE)
_SIDED = re.compile(r"\b(left|right|read(s|ing)?|say(s|ing)|words?|letters?|numbers?|clocks?)\b|\"", re.IGNORECASE)


@dataclass(frozen=True)
class Sample:
    item: CaptionedImage
    given: Labels  # of the photo as it came
    weather: str | None = None  # the preset that is added
    seed: int = 0
    side: int | None = None
    speed: Speed = "balanced"
    encoded: bool = True
    shown_as: ShownAs | None = None

    @property
    def captions(self) -> Sequence[str]:
        return self.given.plain or self.given.scene or self.item.captions

    @property
    def labels(self) -> Labels:
        """Those that are true of what is shown."""
        if self.shown_as == "graphic":
            return Labels()
        changes: dict[str, Any] = {}
        if self.weather:
            weather, strength, visibility = _SHOWS.get(self.weather, (None, None, None))
            night = self.given.night if weather else None
            changes = {"weather": weather, "strength": strength, "night": night, "visibility": visibility}
        if self.shown_as == "infrared":
            changes |= {"night": True, "visibility": None}
        if changes:
            changes["questions"] = tuple(filter(_outlasts_weather, self.given.questions))
        return self.given.model_copy(update=changes)

    @property
    def mirrors(self) -> bool:
        """Whether its captions and answers are true of its mirror image too."""
        return not any(map(_SIDED.search, [*self.captions, *(each.question for each in self.given.questions)]))

    def says(self, words: str) -> bool:
        """Whether a caption has these whole words, in any case. True if there are none."""
        pattern = re.compile(rf"(?<!\w){re.escape(words)}(?!\w)", re.IGNORECASE)
        return not words or any(map(pattern.search, self.captions))

    def clean(self) -> Image.Image:
        photo = load_image(self.item.path)
        if self.side is None:
            return photo
        width, height = (max(1, round(side * self.side / max(photo.size))) for side in photo.size)
        return photo.resize((width, height), Image.Resampling.BICUBIC)

    def shown(self) -> Image.Image:
        photo = add_rain(self.clean(), weather=self.weather, seed=self.seed) if self.weather else self.clean()
        if self.shown_as is None:  # The seed below reads and hashes the file.
            return photo
        return self.filmed(photo, np.random.default_rng(int.from_bytes(hashlib.sha256(self.key().encode()).digest())))

    def filmed(self, photo: Image.Image, rng: np.random.Generator) -> Image.Image:
        """The photo as `shown_as` has it."""
        if self.shown_as is None:
            return photo
        if self.shown_as == "graphic":
            return draw_graphic(rng)
        return as_fixed_camera(photo, rng, infrared=self.shown_as == "infrared")

    def key(self) -> str:
        """Equal for two samples only if they show the same pixels."""
        content = hashlib.sha256(self.item.path.read_bytes()).hexdigest()
        key = repr((content, self.side, self.weather and (self.weather, self.seed)))
        return f"{key}{self.shown_as}{self.seed}" if self.shown_as else key


@dataclass(frozen=True)
class Mixture:
    samples: list[Sample]
    held_out: int  # The last so many are for validation.

    @classmethod
    def mixed(cls, splits: Splits, schedule: MixSchedule, seed: int) -> "Mixture":
        learned, held_out = (
            list(zip(each, read_labels(each), strict=True)) for each in (splits.train, splits.validation)
        )
        first, last = [], []
        for part in schedule.mix:
            if not (drawn := _draw(learned, part, seed)):
                wanted = f"{part.where} and a caption that says {part.says!r}" if part.says else part.where
                raise TrainingError(f"No training photo has {wanted}, which a part of the recipe's mix asks for.")
            first += drawn
            last += _draw(held_out, part, seed)[: min(schedule.validation_photos, max(2, len(drawn) // 7))]
        if not last:
            raise TrainingError("No photo of the validation split is in the recipe's mix.")
        return cls(first[: schedule.photos] + last, len(last))

    @classmethod
    def in_order(cls, samples: list[Sample], schedule: MixSchedule) -> "Mixture":
        """For a schedule with no mix, which holds out its last photos."""
        return cls(samples, held_out_of(len(samples), schedule))


def _draw(labelled: Sequence[tuple[CaptionedImage, Labels]], part: Part, seed: int) -> list[Sample]:
    """The draw does not depend on the count, so stages with like parts share what is stored of them."""
    shown = (Sample(*each, part.weather, seed, part.side, part.speed, part.encode, part.shown_as) for each in labelled)
    fitting = [each for each in shown if each.item.has(part.where) and each.says(part.says)]
    if part.plain:
        fitting = [each for each in map(_plainly, fitting) if each.given.plain]
    kind = (part.side, part.weather, part.shown_as or part.speed)
    fitting.sort(key=lambda each: hashlib.sha256(ascii((seed, kind, each.item.id)).encode()).digest())
    return fitting[: part.photos]


def _plainly(sample: Sample) -> Sample:
    """With its plain captions, each closed by a full stop: Flickr8k's have a space before theirs, or have none."""
    kept = (each.rstrip(" .") for each in sample.captions if not GUESSED.search(each))
    plain = tuple(f"{each[:1].upper()}{each[1:]}." for each in kept)
    return replace(sample, given=sample.given.model_copy(update={"plain": plain}))


def _outlasts_weather(question: Question) -> bool:
    return named_in(question.question).isdisjoint((*WEATHERS, "night")) and not _ABOUT_THE_AIR.search(question.question)
