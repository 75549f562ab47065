"""Semantic visual feature matching (SVFMS, sections 4.4 and 4.5)."""

from dataclasses import replace

import numpy as np
import torch

from raincap.datasets.pairs import Pairs
from raincap.networks.backbone import Backbone, MatchedEncoder, View
from raincap.networks.pixels import enlarge
from raincap.research.training.losses import direction_loss, feature_loss, restoration_losses
from raincap.research.training.recipe import MatchSchedule
from raincap.research.training.restoring import PairStage
from raincap.research.training.stage import Batch, Losses, Progress


class MatchStage(PairStage):
    """Trains the restorer and the source encoder together; with no restorer, the paper's NIC_S."""

    schedule: MatchSchedule
    trained: MatchedEncoder

    def __init__(self, encoder: MatchedEncoder, backbone: Backbone, pairs: Pairs, schedule: MatchSchedule) -> None:
        super().__init__(pairs, schedule)
        self.trained, self.backbone = encoder, backbone
        self.side = schedule.window or backbone.input_size  # of what the encoder sees
        for depth in schedule.depths:
            backbone.check_view(self.side, depth)

    def train(self, mode: bool = True) -> "MatchStage":
        super().train(mode)
        self.backbone.eval()
        return self

    def rate_of(self, name: str) -> float:
        return self.schedule.restorer_rate if name.startswith("restorer.") else 1.0

    def forward(self, batch: Batch, progress: Progress) -> Losses:
        schedule, rng = self.schedule, np.random.default_rng([progress.seed, 1])
        window = self.window(progress, int(rng.choice(schedule.magnify)))
        truth = {name: window.cut(images) for name, images in batch.items()}
        losses: Losses = {}
        seen = truth["rainy"]
        if self.trained.restorer:
            estimate = self.trained.restorer(batch["rainy"], window)  # Eq. 9
            losses = restoration_losses(estimate, truth, schedule.losses)
            seen = estimate.restored.clamp(0, 1)

        view = View(schedule.depths[-1], (rng.random(), rng.random()), schedule.keep)
        if self.training:  # Validation stays at the last depth, so that its figures can be compared.
            view = replace(view, depth=schedule.depths[progress.step * len(schedule.depths) // schedule.steps])
        source = self.backbone.encode(enlarge(seen, self.side), self.trained.source, view)  # Eq. 10
        with torch.no_grad():
            target = self.backbone.encode(enlarge(truth["clean"], self.side), None, replace(view, keep=1.0))
        features = feature_loss(source, target)
        loss = schedule.direction * direction_loss(source, target) if schedule.direction else features
        return {**losses, "features": features, "loss": loss + losses.get("loss", 0.0)}
