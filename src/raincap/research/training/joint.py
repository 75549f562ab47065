"""The joint stage: restorer, source encoder and style learn together, on whole photos and through every block."""

from collections import defaultdict

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.utils.data import default_collate

from raincap.datasets.pairs import pair_of
from raincap.media.images import load_image, to_float
from raincap.networks.backbone import MatchedEncoder, View
from raincap.networks.smolvlm_backbone import SmolVLM
from raincap.networks.tensors import enlarge, to_square, to_tensors
from raincap.research.training.losses import agreement_loss, direction_loss, feature_loss, restoration_losses
from raincap.research.training.mixture import Mixture
from raincap.research.training.recipe import JointSchedule
from raincap.research.training.stage import Batch, Losses, Progress, Stage
from raincap.research.training.styling import word_losses
from raincap.weather.presets import find_preset


class JointStage(Stage):
    """It matches the frozen encoder on the clear photo, in its features and in the words that the decoder would choose.

    A photo with no weather added is its own clear twin. Half of the photos are mirrored, lest they be learned by heart.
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
        sample = self.samples[index := self.place(index, validation)]
        photo = load_image(sample.item.path, at_least=self.backbone.input_size)
        if not validation and sample.mirrors and rng.random() < 0.5:
            photo = ImageOps.mirror(photo)
        photo, side = sample.filmed(photo, rng), self.backbone.seen_at(sample.speed, 1)[0]
        example = {
            "index": torch.tensor(index),
            "twin": to_square(photo, self.backbone.input_size)[0],
            "learns_clear": torch.tensor(not validation and rng.random() < self.schedule.clear),
        }
        if not sample.weather:
            return example if side == self.backbone.input_size else example | {"small": to_square(photo, side)[0]}
        size = int(rng.choice(self.schedule.sizes))
        pair = pair_of(to_float(photo.resize((size, size), Image.Resampling.BICUBIC)), find_preset(sample.weather), rng)
        # An enlarged photo has no fine detail, and would teach the restorer to blur.
        return example | to_tensors(pair) | {"sharp": torch.tensor(size <= min(photo.size))}

    def collate(self, examples: list[Batch]) -> Batch:
        """Only like examples can be stacked. The keys of each stack start with its number."""
        alike = defaultdict(list)
        for each in examples:
            shapes = [tensor.shape for tensor in each.values()]
            alike[self.samples[each["index"]].speed == "fastest", bool(each.get("sharp")), *shapes].append(each)
        stacks = enumerate(map(default_collate, alike.values()))
        return {f"{number} {name}": tensor for number, stack in stacks for name, tensor in stack.items()}

    def forward(self, batch: Batch, progress: Progress) -> Losses:
        stacks: dict[str, Batch] = defaultdict(dict)
        for key, tensor in batch.items():
            stacks[key.split()[0]][key.split()[1]] = tensor
        index, twins, learns_clear = (
            torch.cat([stack[name] for stack in stacks.values()]) for name in ("index", "twin", "learns_clear")
        )
        schedule, samples = self.schedule, [self.samples[at] for at in index.tolist()]
        # The names are the same for every batch. A photo with no weather added counts as 0.
        losses = {name: twins.new_zeros(()) for name, weight in [("loss", 1), *schedule.losses] if weight}
        losses["pixels"], seen = twins.new_zeros(()), []
        for stack in stacks.values():
            images, restoring = self._restore(stack)
            losses |= {name: losses[name] + len(images) / len(index) * loss for name, loss in restoring.items()}
            seen += [images]
        keep = float(np.random.default_rng(progress.seed).choice(schedule.keep))
        source = self._encode(seen, [self.backbone.seen_at(each.speed, keep) for each in samples])  # Eq. 10
        with torch.no_grad():
            target = self.backbone.encode_clear(twins)

        words, said = word_losses(
            self.backbone, self.trained.get_submodule("style"), torch.cat([source, target]), samples * 2
        )
        (captions, clear_captions), (answers, _) = words["captions"].chunk(2), words["answers"].chunk(2)
        of_seen, of_clear = (schedule.captions * words["captions"] + schedule.questions * words["answers"]).chunk(2)
        twinned = zip(said[: len(samples)], said[len(samples) :], strict=True)
        terms = {
            "direction": direction_loss(source, target),
            "agreement": torch.stack([agreement_loss(ours.logits, clear.logits) for ours, clear in twinned]).mean(),
        }
        total = losses["loss"] + sum(getattr(schedule, name) * term for name, term in terms.items())
        reported = {"features": feature_loss(source, target), "captions": captions, "clear_captions": clear_captions}
        reported |= {"answers": answers} if self.backbone.settings.answers else {}
        reported["loss"] = total + of_seen + learns_clear * of_clear
        return losses | terms | {name: each.mean() for name, each in reported.items()}

    def _restore(self, stack: Batch) -> tuple[Tensor, Losses]:
        """What the encoder is to see, and the restorer's losses."""
        if "rainy" not in stack:
            return stack.get("small", stack["twin"]), {}
        learns = self.schedule.restorer_rate > 0 and bool(stack["sharp"][0])
        with torch.set_grad_enabled(torch.is_grad_enabled() and learns):
            estimate = self.trained.get_submodule("match.restorer")(stack["rainy"])  # Eq. 9
        return estimate.restored.clamp(0, 1), restoration_losses(estimate, stack, self.schedule.losses)

    def _encode(self, stacks: list[Tensor], ways: list[tuple[int, View]]) -> Tensor:
        """Each photo at its side and with its view, in one pass for each of these."""
        photos = [photo for stack in stacks for photo in stack.split(1)]
        features: dict[int, Tensor] = {}
        for side, view in dict.fromkeys(ways):
            alike = [number for number, way in enumerate(ways) if way == (side, view)]
            images = torch.cat([enlarge(photos[number], side) for number in alike])
            encoded = self.backbone.encode(images, self.trained.get_submodule("match.source"), view)
            features.update(zip(alike, encoded, strict=True))
        return torch.stack([features[number] for number in range(len(photos))])
