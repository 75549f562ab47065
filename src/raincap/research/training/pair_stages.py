"""The stages that learn from rainy and clean pairs: the restorer (section 4.3), and matching (SVFMS, 4.4 and 4.5)."""

from dataclasses import replace

import numpy as np
import torch

from raincap.datasets.pairs import Pairs
from raincap.errors import TrainingError
from raincap.networks.backbone import Backbone, MatchedEncoder, View
from raincap.networks.restorer import Restorer, Window
from raincap.networks.tensors import enlarge, to_tensors
from raincap.research.training.losses import direction_loss, feature_loss, restoration_losses, squared_loss
from raincap.research.training.recipe import MatchSchedule, PairSchedule, RestorerSchedule
from raincap.research.training.stage import Batch, Losses, Progress, Stage, validation_batch

_LEAST_SIZE = 0.25  # Features this much smaller than the target's, and no nearer to them than zero is, have collapsed.


class PairStage(Stage):
    schedule: PairSchedule

    def __init__(self, pairs: Pairs, schedule: PairSchedule) -> None:
        super().__init__(len(pairs.photos), schedule)
        self.pairs = pairs

    def example(self, index: int, validation: bool, rng: np.random.Generator) -> Batch:
        return to_tensors(self.pairs.example(self.place(index, validation), self.schedule.size, rng))

    def window(self, progress: Progress, magnify: int = 1) -> Window:
        """The step's random window. Often it stops at an edge of the photo, so that edges get their share."""
        size = self.schedule.size
        side = self.schedule.window // magnify if self.schedule.window else size
        corner = np.random.default_rng(progress.seed).uniform(-side / 4, size - side * 3 / 4, 2)
        top, left = np.rint(corner).clip(0, size - side).astype(int).tolist()
        return Window(top, left, side)


class RestorerStage(PairStage):
    schedule: RestorerSchedule

    def __init__(self, restorer: Restorer, pairs: Pairs, schedule: RestorerSchedule) -> None:
        super().__init__(pairs, schedule)
        self.trained = restorer

    def forward(self, batch: Batch, progress: Progress) -> Losses:
        window = self.window(progress)
        truth = {name: window.cut(images) for name, images in batch.items()}
        return restoration_losses(self.trained(batch["rainy"], window), truth, self.schedule.losses)


class MatchStage(PairStage):
    """Trains the restorer and the source encoder together; with no restorer, the paper's NIC_S."""

    schedule: MatchSchedule
    trained: MatchedEncoder

    def __init__(
        self, encoder: MatchedEncoder, backbone: Backbone, pairs: Pairs, schedule: MatchSchedule, shown: int = 0
    ) -> None:
        """Each validation captions `shown` of its photos."""
        super().__init__(pairs, schedule)
        self.trained, self.backbone, self.shown = encoder, backbone, shown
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
        loss = squared_loss(source, target) if schedule.squared else features
        loss = schedule.direction * direction_loss(source, target) if schedule.direction else loss
        losses |= {"features": features, "loss": loss + losses.get("loss", 0.0)}
        if not self.training:  # Eq. 11 for an encoder that answers zero, and the size of F_S as a share of F_T's
            losses["zero"] = feature_loss(torch.zeros_like(target), target)
            losses["size"] = source.float().abs().mean() / losses["zero"].clamp(min=1e-12)
        return losses

    @torch.no_grad()
    def review(self, validation: dict[str, float], device: torch.device) -> list[str]:
        size, loss, zero = (validation[name] for name in ("size", "features", "zero"))
        if size < _LEAST_SIZE and loss > 0.95 * zero:
            raise TrainingError(
                f"Matching has collapsed: the features have shrunk to {size:.0%} of their proper size, and their loss "
                f"of {loss:.3g} is about that of answering zero, {zero:.3g}. Start again with a lower learning_rate, "
                "a longer warmup or a better restorer, or set squared = true in the recipe."
            )
        if not self.shown:
            return []
        batch = {name: images[: self.shown].to(device) for name, images in validation_batch(self, 0).items()}
        restorer, backbone = self.trained.restorer, self.backbone
        seen = restorer(batch["rainy"]).restored.clamp(0, 1) if restorer else batch["rainy"]
        rainy = backbone.caption(backbone.encode(enlarge(seen, backbone.input_size), self.trained.source))
        clear = backbone.caption(backbone.encode(enlarge(batch["clean"], backbone.input_size)))
        return [f"{ours.text} (clear: {theirs.text})" for ours, theirs in zip(rainy, clear, strict=True)]
