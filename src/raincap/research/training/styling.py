"""The style stage: the decoder learns to write one plain sentence about the scene, and to answer yes or no."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raincap.datasets.captions import Splits
from raincap.datasets.labels import read_labels
from raincap.engines import open_engine
from raincap.engines.methods import Method, Prepared
from raincap.errors import TrainingError
from raincap.model.choices import Speed
from raincap.model.folder import ModelFolder
from raincap.model.pixels import to_square
from raincap.model.settings import ModelSettings
from raincap.networks.smolvlm_backbone import Prediction, SmolVLM, Words
from raincap.research.training.feature_store import SampleStore
from raincap.research.training.losses import answer_loss
from raincap.research.training.mixture import Mixture, Sample
from raincap.research.training.recipe import Recipe, StyleSchedule
from raincap.research.training.stage import Batch, Losses, Progress, Stage


def smolvlm_of(model: ModelSettings, speed: Speed = "accurate") -> SmolVLM:
    """The model's backbone as it was pretrained, with no style."""
    if model.backbone.kind != "smolvlm":
        raise TrainingError("Only a SmolVLM backbone has a style stage.")
    return SmolVLM(model.backbone, speed).eval()


class SceneFeatures(SampleStore):
    """`matched`'s features [L, D]. A model with a gate restores only the photos that had weather added."""

    def __init__(self, folder: ModelFolder, samples: Sequence[Sample]) -> None:
        self.folder, self.gate, self.match = folder, folder.digest("gate"), folder.digest("match")
        speeds = {each.speed for each in samples}
        self.methods = {speed: Method(open_engine(folder, "auto", "auto", speed), "matched") for speed in speeds}
        self.encoders = {speed: (each.engine.encoder_id("match"), each.side) for speed, each in self.methods.items()}
        super().__init__(folder.path, samples)

    def depends_on(self, sample: Sample) -> str:
        restoring = None if self._as_it_came(sample) else (self.gate, self.folder.manifest.clear_below)
        return repr((self.match, self.encoders[sample.speed], restoring))

    def compute(self, number: int, device: torch.device) -> Tensor:
        sample = self.samples[number]
        method, photo = self.methods[sample.speed], sample.shown()
        as_it_came = self._as_it_came(sample)
        prepared = Prepared(to_square(photo, method.side), "match") if as_it_came else method.prepare(photo)
        return torch.from_numpy(method.encode([prepared]))

    def _as_it_came(self, sample: Sample) -> bool:
        return bool(self.gate) and sample.weather is None


def each_once(splits: Splits, schedule: StyleSchedule, recipe: Recipe) -> Mixture:
    """For a schedule with no mix: every photo, at each of the speeds in turn, and most of them in weather."""
    items, samples = [*splits.train, *splits.validation], []
    for index, (item, labels) in enumerate(zip(items, read_labels(items), strict=True)):
        clear = np.random.default_rng([recipe.seed, index]).random() < schedule.clear
        speed = schedule.speeds[index % len(schedule.speeds)]
        samples.append(Sample(item, labels, None if clear else recipe.weather, recipe.seed, speed=speed))
    return Mixture.in_order(samples, schedule)


class StyleStage(Stage):
    schedule: StyleSchedule

    def __init__(
        self, backbone: SmolVLM, style: nn.Module, mixture: Mixture, store: SceneFeatures, schedule: StyleSchedule
    ) -> None:
        super().__init__(len(mixture.samples), schedule, mixture.held_out)
        self.backbone, self.trained, self.samples, self.store = backbone, style, mixture.samples, store

    def example(self, index: int, validation: bool, rng: np.random.Generator) -> Batch:
        index = self.place(index, validation)
        return {"features": self.store[index], "index": torch.tensor(index), "draw": torch.tensor(rng.random())}

    def forward(self, batch: Batch, progress: Progress) -> Losses:
        drawn = zip(batch["index"].tolist(), batch["draw"].tolist(), strict=True)
        samples = [self._asking_few(self.samples[at], draw) for at, draw in drawn]
        each, _ = word_losses(self.backbone, self.trained, batch["features"], samples)
        terms = {name: losses.mean() for name, losses in each.items()}
        if not self.backbone.settings.answers:
            return {"loss": terms["captions"]}
        return {"loss": terms["captions"] + self.schedule.questions * terms["answers"], **terms}

    def _asking_few(self, sample: Sample, draw: float) -> Sample:
        if not (most := self.schedule.most_questions):
            return sample
        questions = sample.labels.questions
        first = int(draw * len(questions))
        few = (questions[first:] + questions[:first])[:most]
        return replace(sample, given=sample.given.model_copy(update={"questions": few}))


def word_losses(
    backbone: SmolVLM, style: nn.Module, features: Tensor, samples: Sequence[Sample]
) -> tuple[Losses, list[Prediction]]:
    """Each photo's cross-entropy [B] of captions and of answers, from its features [B, L, D]; and the predictions."""
    asked = [sample.labels.questions if backbone.settings.answers else () for sample in samples]
    words = [
        Words(sample.captions, [each.question for each in own]) for sample, own in zip(samples, asked, strict=True)
    ]
    said = backbone.predict(features, words, style)
    captions = [F.cross_entropy(each.logits, each.tokens) for each in said]
    answers = [answer_loss(own.answers, [each.answer for each in true]) for own, true in zip(said, asked, strict=True)]
    return {"captions": torch.stack(captions), "answers": torch.stack(answers)}, said
