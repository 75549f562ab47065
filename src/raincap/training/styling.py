"""The style stage: the decoder learns to write one plain sentence, and to ignore what restoring leaves behind."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from raincap.media.images import load_image
from raincap.models.backbone import Backbone, load_backbone
from raincap.models.encoders import Encoder, require_method
from raincap.models.folder import ModelFolder
from raincap.training.feature_store import Shards
from raincap.training.recipe import StyleSchedule
from raincap.training.stage import Batch, Losses, Progress, SplitStage
from raincap.weather.api import add_rain


class SeenInWeather(Shards):
    """`matched`'s features [L, D] of each photo, in one draw of the weather."""

    shard = 16

    def __init__(
        self, folder: ModelFolder, photos: Sequence[Path], schedule: StyleSchedule, weather: str, seed: int
    ) -> None:
        require_method(folder, "matched")
        weights = hashlib.sha256(folder.weights_file("match").read_bytes()).hexdigest()
        identity = repr((weights, schedule.speeds, schedule.clear, weather, seed))
        super().__init__(folder.path / "runs" / "features", identity, photos)
        self.folder, self.schedule, self.weather, self.seed = folder, schedule, weather, seed
        self.encoders: dict[str, Encoder] = {}

    def compute(self, number: int, device: torch.device) -> Tensor:
        features = []
        for index, path in enumerate(self.groups[number], number * self.shard):
            speed = self.schedule.speeds[index % len(self.schedule.speeds)]
            if speed not in self.encoders:
                self.encoders[speed] = Encoder(
                    self.folder, load_backbone(self.folder, speed).to(device), "matched", device
                )
            photo = load_image(path)
            if np.random.default_rng([self.seed, index]).random() >= self.schedule.clear:
                photo = add_rain(photo, weather=self.weather, seed=self.seed)
            features.append(self.encoders[speed].encode(self.encoders[speed].prepare(photo)))
        return torch.cat(features)


class StyleStage(SplitStage):
    def __init__(
        self, backbone: Backbone, captions: Sequence[Sequence[str]], store: Shards, schedule: StyleSchedule
    ) -> None:
        super().__init__(len(captions), schedule)
        self.backbone, self.captions, self.store = backbone, captions, store
        self.trained = backbone.new_style()

    def example(self, index: int, validation: bool, rng: np.random.Generator) -> Batch:
        index = self.place(index, validation)
        return {"features": self.store[index], "index": torch.tensor(index)}

    def forward(self, batch: Batch, progress: Progress) -> Losses:
        losses = [
            self.backbone.caption_loss(features, self.captions[index], self.trained)
            for features, index in zip(batch["features"], batch["index"].tolist(), strict=True)
        ]
        return {"loss": torch.stack(losses).mean()}
