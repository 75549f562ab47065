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
        """The order of the draws is fixed, so that a paused run goes on as it began."""
        sample, schedule = self.samples[index := self.place(index, validation)], self.schedule
        rng = np.random.default_rng(rng.integers(2**62))
        photo = sample.filmed(load_image(sample.item.path, at_least=self.backbone.input_size), rng)
        if not sample.weather:
            example = {"index": torch.tensor(index), "keep": torch.tensor(rng.choice(schedule.keep))}
            if not validation and sample.mirrors and rng.random() < 0.5:
                photo = ImageOps.mirror(photo)
            return example | {"photo": to_square(photo, self.backbone.seen_at(sample.speed, 1)[0])[0]}
        size = int(rng.choice(schedule.sizes))
        pair = pair_of(to_float(photo.resize((size, size), Image.Resampling.BICUBIC)), find_preset(sample.weather), rng)
        return to_tensors(pair) | {
            "index": torch.tensor(index),
            "keep": torch.tensor(rng.choice(schedule.keep)),
            "learns_clear": torch.tensor(not validation and rng.random() < schedule.clear),
            "twin": to_square(photo, self.backbone.input_size)[0],
            # An enlarged photo has no fine detail, and would teach the restorer to blur.
            "sharp": torch.tensor(size <= min(photo.size)),
        }

    def collate(self, examples: list[Batch]) -> Batch:
        """Only like examples can be stacked. The keys of each stack start with its number. Those with twins lead."""
        alike = defaultdict(list)
        for each in sorted(examples, key=lambda each: "twin" not in each):
            alike[bool(each.get("sharp")), *(tensor.shape for tensor in each.values())].append(each)
        stacks = enumerate(map(default_collate, alike.values()))
        return {f"{number} {name}": tensor for number, stack in stacks for name, tensor in stack.items()}

    def forward(self, batch: Batch, progress: Progress) -> Losses:
        stacks: dict[str, Batch] = defaultdict(dict)
        for key, tensor in batch.items():
            stacks[key.split()[0]][key.split()[1]] = tensor

        def joined(name: str) -> Tensor:
            return torch.cat([stack[name] for stack in stacks.values() if name in stack])

        schedule, samples = self.schedule, [self.samples[at] for at in joined("index").tolist()]
        seen, parts = [], []  # Each part has some of the losses, summed over the photos that have them.
        for stack in stacks.values():
            images, restoring = self._restore(stack)
            seen.append(images)
            parts.append({name: len(images) * loss for name, loss in restoring.items()})
        keeps = zip(samples, joined("keep").tolist(), strict=True)
        source = self._encode(seen, [self.backbone.seen_at(each.speed, keep) for each, keep in keeps])  # Eq. 10
        twinned = [each for each in samples if each.weather]
        with torch.no_grad():
            target = self.backbone.encode_clear(joined("twin")) if twinned else source[:0]

        style, count = self.trained.get_submodule("style"), len(samples)
        words, said = word_losses(self.backbone, style, torch.cat([source, target]), samples + twinned)
        words["loss"] = schedule.captions * words["captions"] + schedule.questions * words["answers"]
        parts.append({name: each[:count].sum() for name, each in words.items()})
        if twinned:
            ours, pairs = source[: len(twinned)], zip(said, said[count:], strict=False)
            terms = {
                "direction": len(twinned) * direction_loss(ours, target),
                "agreement": torch.stack([agreement_loss(rainy.logits, clear.logits) for rainy, clear in pairs]).sum(),
            }
            total = (joined("learns_clear") * words["loss"][count:]).sum()
            terms["loss"] = total + sum(getattr(schedule, name) * term for name, term in terms.items())
            terms["features"] = len(twinned) * feature_loss(ours, target)
            parts.append(terms | {"clear_captions": words["captions"][count:].sum()})
        nothing = source.new_zeros((), dtype=torch.float32)
        return {name: torch.stack([each.get(name, nothing) for each in parts]).sum() / count for name in self._names()}

    def _names(self) -> list[str]:
        """The same for every batch. A photo as it came adds 0 to the losses that need a clear twin."""
        restoring = [name for name, weight in self.schedule.losses if weight or name == "pixels"]
        words = ["captions", "clear_captions", *["answers"] * self.backbone.settings.answers]
        return ["loss", *restoring, "direction", "agreement", "features", *words]

    def _restore(self, stack: Batch) -> tuple[Tensor, Losses]:
        """What the encoder is to see, and the restorer's losses."""
        if "rainy" not in stack:
            return stack["photo"], {}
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
