"""The target stage: the attend-and-tell decoder on clean captions, and then its encoder with it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from raincap.datasets.captions import CaptionedImage
from raincap.media.images import load_image
from raincap.networks.attend_tell import AttendTell
from raincap.networks.attention_decoder import coverage_penalty
from raincap.networks.pixels import to_square
from raincap.networks.vocabulary import PAD
from raincap.research.training.feature_store import FeatureStore
from raincap.research.training.recipe import CaptionSchedule, TuneSchedule
from raincap.research.training.stage import Batch, Losses, Progress, Stage


class DecoderStage(Stage):
    schedule: CaptionSchedule

    def __init__(
        self,
        backbone: AttendTell,
        training: Sequence[CaptionedImage],
        validation: Sequence[CaptionedImage],
        schedule: CaptionSchedule,
    ) -> None:
        super().__init__()
        self.backbone, self.schedule, self.trained = backbone, schedule, backbone.decoder
        backbone.encoder.requires_grad_(False)
        training = training[: schedule.photos]
        self.items, self.first_held_out = (
            [*training, *validation[: schedule.validation_photos]],
            len(training),
        )
        self.store: FeatureStore | None = None
        # Dividing by the set's mean, not the batch's own count, makes the loss the same however a batch is shared.
        self.mean_words = float(np.mean([len(caption.split()) + 1 for item in training for caption in item.captions]))

    def count(self, validation: bool) -> int:
        return len(self.items) - self.first_held_out if validation else self.first_held_out

    def example(self, index: int, validation: bool, rng: np.random.Generator) -> Batch:
        index += validation * self.first_held_out
        item, settings = self.items[index], self.backbone.settings
        chosen = np.resize(rng.permutation(len(item.captions)), self.schedule.captions)
        words = [self.backbone.vocabulary.encode(item.captions[number], settings.max_words) for number in chosen]
        # Dropout is drawn with the example, so that it does not depend on the process that gets it.
        kept = rng.random((len(words), settings.max_words + 1, settings.hidden), np.float32) >= self.schedule.dropout
        example = {"words": torch.tensor(words), "kept": torch.from_numpy(kept)}
        if self.store:
            return {**example, "maps": self.store[index]}
        return {**example, "images": to_square(load_image(item.path), settings.input_size)[0]}

    def forward(self, batch: Batch, progress: Progress) -> Losses:
        backbone = self.backbone
        features = backbone.pool(batch["maps"]) if "maps" in batch else backbone.encode(batch["images"])
        words = batch["words"][..., : int((batch["words"] != PAD).sum(-1).max())]  # [B, K, T + 1]
        wanted, live = words[..., 1:], words[..., 1:] != PAD
        hidden, attention = backbone.decoder(features, words[..., :-1].masked_fill(~live, PAD))
        hidden = hidden[live]
        if self.training:
            hidden = hidden * batch["kept"][:, :, : live.shape[2]][live] / (1 - self.schedule.dropout)
        surprise = F.cross_entropy(backbone.decoder.head(hidden).float(), wanted[live], reduction="sum")
        terms = {"words": surprise / (self.mean_words * live.shape[0] * live.shape[1])}
        terms["coverage"] = coverage_penalty(attention)
        return {"loss": terms["words"] + self.schedule.coverage * terms["coverage"], **terms}


class TuningStage(DecoderStage):
    schedule: TuneSchedule

    def __init__(
        self,
        backbone: AttendTell,
        training: Sequence[CaptionedImage],
        validation: Sequence[CaptionedImage],
        schedule: TuneSchedule,
    ) -> None:
        super().__init__(backbone, training, validation, schedule)
        tuned = backbone.encoder.stages[-schedule.stages :].requires_grad_(True)
        self.trained = nn.ModuleDict({"encoder": tuned, "decoder": backbone.decoder})

    def train(self, mode: bool = True) -> "TuningStage":
        super().train(mode)
        self.backbone.encoder.eval()  # `trained` holds its stages directly, so they were just switched too.
        return self

    def rate_of(self, name: str) -> float:
        return self.schedule.encoder_rate if name.startswith("encoder.") else 1.0
