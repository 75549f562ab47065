"""The joint stage: restorer, source encoder and style learn together, on whole photos and through every block."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

from raincap.datasets.captions import CaptionedImage
from raincap.datasets.pairs import pair_of
from raincap.media.images import load_image, to_float
from raincap.models.backbone import Backbone, View
from raincap.models.encoders import NewEncoder
from raincap.models.pixels import enlarge, to_square
from raincap.training.losses import agreement_loss, direction_loss, feature_loss, restoration_losses
from raincap.training.recipe import JointSchedule
from raincap.training.stage import Batch, Losses, Progress, SplitStage
from raincap.weather.presets import Preset


class JointStage(SplitStage):
    """Matches the clear photo twice over: in its features, and in the words that the decoder would choose."""

    schedule: JointSchedule

    def __init__(
        self,
        encoder: NewEncoder,
        style: nn.Module,
        backbone: Backbone,
        items: Sequence[CaptionedImage],
        weather: Preset,
        schedule: JointSchedule,
    ) -> None:
        super().__init__(len(items), schedule)
        self.trained = nn.ModuleDict({"match": encoder, "style": style})
        self.backbone, self.items, self.weather = backbone, items, weather

    def rate_of(self, name: str) -> float:
        return self.schedule.restorer_rate if name.startswith("match.restorer.") else 1.0

    def example(self, index: int, validation: bool, rng: np.random.Generator) -> Batch:
        """Examples differ in size and cannot be stacked, so `forward` makes each from its seed."""
        return {"index": torch.tensor(self.place(index, validation)), "seed": torch.tensor(rng.integers(2**62))}

    def forward(self, batch: Batch, progress: Progress) -> Losses:
        each = [
            self._losses(self.items[index], np.random.default_rng(seed), batch["index"].device)
            for index, seed in zip(batch["index"].tolist(), batch["seed"].tolist(), strict=True)
        ]
        return {name: torch.stack([losses[name] for losses in each]).mean() for name in each[0]}

    def _losses(self, item: CaptionedImage, rng: np.random.Generator, device: torch.device) -> Losses:
        schedule, side = self.schedule, self.backbone.input_size
        encoder, style = self.trained.get_submodule("match"), self.trained.get_submodule("style")
        photo, size = load_image(item.path, at_least=side), int(rng.choice(schedule.sizes))
        truth = {name: images.to(device) for name, images in self._rain_on(photo, size, rng).items()}
        # An enlarged photo has no fine detail, and would teach the restorer to blur.
        with torch.set_grad_enabled(torch.is_grad_enabled() and size <= min(photo.size)):
            estimate = encoder.get_submodule("restorer")(truth["rainy"])  # Eq. 9
        losses = restoration_losses(estimate, truth, schedule.losses)

        view = View(keep=float(rng.choice(schedule.keep)))
        restored = enlarge(estimate.restored.clamp(0, 1), side)
        source = self.backbone.encode(restored, encoder.get_submodule("source"), view)  # Eq. 10
        with torch.no_grad():
            target = self.backbone.encode_clear(to_square(photo, side).to(device))
        logits, tokens = self.backbone.predict(source[0], item.captions, style)
        learns_clear = self.training and rng.random() < schedule.clear
        with torch.set_grad_enabled(learns_clear):
            clear_logits, _ = self.backbone.predict(target[0], item.captions, style)
        terms = {
            "direction": direction_loss(source, target),
            "agreement": agreement_loss(logits, clear_logits),
            "captions": F.cross_entropy(logits, tokens),
        }
        clear = F.cross_entropy(clear_logits, tokens)
        total = losses["loss"] + sum(getattr(schedule, name) * term for name, term in terms.items())
        total = total + learns_clear * schedule.captions * clear
        return losses | terms | {"clear_captions": clear, "features": feature_loss(source, target), "loss": total}

    def _rain_on(self, photo: Image.Image, size: int, rng: np.random.Generator) -> Batch:
        clean = to_float(photo.resize((size, size), Image.Resampling.BICUBIC))
        arrays = pair_of(clean, self.weather, rng)
        return {name: torch.from_numpy(array).permute(2, 0, 1)[None] for name, array in arrays.items()}
