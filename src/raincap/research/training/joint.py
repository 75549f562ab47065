"""The joint stage: restorer, source encoder and style learn together, on whole photos and through every block."""

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from raincap.datasets.pairs import pair_of
from raincap.media.images import load_image, to_float
from raincap.networks.backbone import MatchedEncoder
from raincap.networks.smolvlm_backbone import Prediction, SmolVLM
from raincap.networks.tensors import enlarge, to_square, to_tensors
from raincap.research.training.losses import agreement_loss, direction_loss, feature_loss, restoration_losses
from raincap.research.training.mixture import Mixture, Sample
from raincap.research.training.recipe import JointSchedule
from raincap.research.training.stage import Batch, Losses, Progress, Stage
from raincap.research.training.styling import word_losses
from raincap.weather.presets import Preset, find_preset


class JointStage(Stage):
    """In added weather it matches the clear photo, in its features and in the words that the decoder would choose.

    A photo as it came has no clear twin, so it teaches through its captions and questions alone. Half of
    these are mirrored, as the decoder may have learned them by heart.
    """

    schedule: JointSchedule

    def __init__(
        self, encoder: MatchedEncoder, style: nn.Module, backbone: SmolVLM, mixture: Mixture, schedule: JointSchedule
    ) -> None:
        super().__init__(len(mixture.samples), schedule, mixture.held_out)
        self.trained = nn.ModuleDict({"match": encoder, "style": style})
        self.backbone, self.samples = backbone, mixture.samples
        if schedule.frozen_blocks:
            backbone.freeze_first(encoder.source, schedule.frozen_blocks)

    def rate_of(self, name: str) -> float:
        return self.schedule.restorer_rate if name.startswith("match.restorer.") else 1.0

    def example(self, index: int, validation: bool, rng: np.random.Generator) -> Batch:
        """Examples differ in size and cannot be stacked, so `forward` makes each from its seed."""
        return {"index": torch.tensor(self.place(index, validation)), "seed": torch.tensor(rng.integers(2**62))}

    def forward(self, batch: Batch, progress: Progress) -> Losses:
        each = [
            self._losses(self.samples[index], np.random.default_rng(seed), batch["index"].device)
            for index, seed in zip(batch["index"].tolist(), batch["seed"].tolist(), strict=True)
        ]
        names, nothing = self._names(), torch.zeros((), device=batch["index"].device)
        return {name: torch.stack([losses.get(name, nothing) for losses in each]).mean() for name in names}

    def _names(self) -> list[str]:
        """The same for every batch. A photo as it came adds 0 to the losses that need a clear twin."""
        restoring = [name for name, weight in self.schedule.losses if weight or name == "pixels"]
        words = ["captions", "clear_captions", *["answers"] * self.backbone.settings.answers]
        return ["loss", *restoring, "direction", "agreement", "features", *words]

    def _losses(self, sample: Sample, rng: np.random.Generator, device: torch.device) -> Losses:
        photo = load_image(sample.item.path, at_least=self.backbone.input_size)
        if sample.weather:
            return self._in_added_weather(photo, sample, find_preset(sample.weather), rng, device)
        side, view = self.backbone.seen_at(sample.speed, float(rng.choice(self.schedule.keep)))
        if self.training and sample.mirrors and rng.random() < 0.5:
            photo = ImageOps.mirror(photo)
        source = self.trained.get_submodule("match.source")
        return self._words(self.backbone.encode(to_square(photo, side).to(device), source, view), sample)[0]

    def _words(self, features: Tensor, sample: Sample) -> tuple[Losses, Prediction]:
        terms, said = word_losses(self.backbone, self.trained.get_submodule("style"), features[0], sample)
        total = self.schedule.captions * terms["captions"] + self.schedule.questions * terms["answers"]
        return {"loss": total, **terms}, said

    def _in_added_weather(
        self, photo: Image.Image, sample: Sample, weather: Preset, rng: np.random.Generator, device: torch.device
    ) -> Losses:
        schedule, encoder = self.schedule, self.trained.get_submodule("match")
        size = int(rng.choice(schedule.sizes))
        pair = pair_of(to_float(photo.resize((size, size), Image.Resampling.BICUBIC)), weather, rng)
        truth = {name: image[None].to(device) for name, image in to_tensors(pair).items()}
        # An enlarged photo has no fine detail, and would teach the restorer to blur.
        with torch.set_grad_enabled(torch.is_grad_enabled() and schedule.restorer_rate > 0 and size <= min(photo.size)):
            estimate = encoder.get_submodule("restorer")(truth["rainy"])  # Eq. 9
        losses = restoration_losses(estimate, truth, schedule.losses)

        side, view = self.backbone.seen_at(sample.speed, float(rng.choice(schedule.keep)))
        restored = enlarge(estimate.restored.clamp(0, 1), side)
        source = self.backbone.encode(restored, encoder.get_submodule("source"), view)  # Eq. 10
        with torch.no_grad():
            target = self.backbone.encode_clear(to_square(photo, self.backbone.input_size).to(device))
        words, said = self._words(source, sample)
        learns_clear = self.training and rng.random() < schedule.clear
        with torch.set_grad_enabled(learns_clear):
            clear, said_of_clear = self._words(target, sample)
        terms = {
            "direction": direction_loss(source, target),
            "agreement": agreement_loss(said.logits, said_of_clear.logits),
        }
        total = losses["loss"] + sum(getattr(schedule, name) * term for name, term in terms.items())
        total = total + words["loss"] + learns_clear * clear["loss"]
        others = {"clear_captions": clear["captions"], "features": feature_loss(source, target), "loss": total}
        return losses | words | terms | others
