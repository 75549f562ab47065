"""The target stage: the attend-and-tell decoder on clean captions, and then its encoder with it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raincap.datasets.captions import Splits
from raincap.media.images import load_image
from raincap.networks.attend_tell import AttendTell
from raincap.networks.attention_decoder import coverage_penalty
from raincap.networks.tensors import to_square
from raincap.networks.vocabulary import PAD
from raincap.research.training.checkpoint import digest
from raincap.research.training.feature_store import Shards
from raincap.research.training.recipe import CaptionSchedule, TuneSchedule
from raincap.research.training.stage import Batch, Losses, Progress, Stage

_BATCH = 4


class FeatureStore(Shards):
    """The ResNet's maps [D, h, w] of each clean photo, before pooling."""

    shard = 128

    def __init__(self, model: Path, backbone: AttendTell, photos: Sequence[Path]) -> None:
        self.backbone = backbone
        self.groups = [photos[start : start + self.shard] for start in range(0, len(photos), self.shard)]
        contents = ([(photo.name, photo.stat().st_size) for photo in group] for group in self.groups)
        super().__init__(model, photos, (digest((backbone.encoder_id, each)) for each in contents))

    def compute(self, number: int, device: torch.device) -> Tensor:
        images = torch.cat([to_square(load_image(photo), self.backbone.input_size) for photo in self.groups[number]])
        return torch.cat([self.backbone.encoder(part.to(device)) for part in images.split(_BATCH)])


class DecoderStage(Stage):
    schedule: CaptionSchedule

    def __init__(self, backbone: AttendTell, splits: Splits, schedule: CaptionSchedule) -> None:
        training, validation = splits.train[: schedule.photos], splits.validation[: schedule.validation_photos]
        super().__init__(len(training) + len(validation), schedule, len(validation))
        self.backbone, self.trained, self.items = backbone, backbone.decoder, training + validation
        backbone.encoder.requires_grad_(False)
        self.store: FeatureStore | None = None
        # Dividing by the set's mean, not the batch's own count, makes the loss the same however a batch is shared.
        self.mean_words = float(np.mean([len(caption.split()) + 1 for item in training for caption in item.captions]))

    def example(self, index: int, validation: bool, rng: np.random.Generator) -> Batch:
        index = self.place(index, validation)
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

    def __init__(self, backbone: AttendTell, splits: Splits, schedule: TuneSchedule) -> None:
        super().__init__(backbone, splits, schedule)
        tuned = backbone.encoder.stages[-schedule.stages :].requires_grad_(True)
        self.trained = nn.ModuleDict({"encoder": tuned, "decoder": backbone.decoder})

    def train(self, mode: bool = True) -> "TuningStage":
        super().train(mode)
        self.backbone.encoder.eval()  # `trained` holds its stages directly, so they were just switched too.
        return self

    def rate_of(self, name: str) -> float:
        return self.schedule.encoder_rate if name.startswith("encoder.") else 1.0
