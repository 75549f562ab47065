"""The detr stage: adapters teach DETR to find in a bad picture what it finds in the good one, and what is drawn."""

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional as F

from raincap.errors import import_extra
from raincap.facts import OBJECTS, THINGS
from raincap.model.detector import ANIMALS
from raincap.model.detr import STRIDE, DetrFiles, input_size
from raincap.model.pixels import normalise
from raincap.networks.detr_modules import Detr, new_adapters
from raincap.networks.restorer import Restorer
from raincap.research.training.detecting import CANDIDATE, LEAST_HEIGHT
from raincap.research.training.losses import box_overlap
from raincap.research.training.mixture import Mixture
from raincap.research.training.recipe import DetrSchedule
from raincap.research.training.stage import Batch, Losses, Progress, Stage
from raincap.weather.api import add_rain

_SHAPE = Image.new("1", (3, 2))  # Every photo is squeezed to this, so that a batch can be stacked.
_RESTORED_WITHIN = 512  # pixels, as before SmolVLM's encoder
_MOST_BOXES = 100
_LEAST_LEFT = 0.4  # A drawn box is dropped if the crop leaves less of it.
_L1, _OVERLAP, _UNMATCHED = 5.0, 2.0, 0.25  # The first two are Carion et al.'s (2020).


class DetrStage(Stage):
    """The labels overrule the frozen DETR: it finds no kind that they deny, and drawn boxes replace its own."""

    schedule: DetrSchedule
    trained: nn.ModuleDict

    def __init__(
        self, model: DetrFiles, restorer: Restorer, mixture: Mixture, schedule: DetrSchedule, device: torch.device
    ) -> None:
        super().__init__(len(mixture.samples), schedule, mixture.held_out)
        self.model, self.frozen, self.samples = model, Detr(model, device), mixture.samples
        self.trained, self.restorer = new_adapters(model, schedule.rank), restorer.requires_grad_(False)
        self.size = input_size(_SHAPE, model.settings.side)
        self.assign = import_extra("scipy.optimize", "train", "Training").linear_sum_assignment
        count = model.checkpoint.shapes["class_labels_classifier.bias"][0]
        self.names = [model.sizes.id2label.get(number, "") for number in range(count)]
        self.kinds = ["animal" if name in ANIMALS else OBJECTS.get(name) for name in self.names]

    def example(self, index: int, validation: bool, rng: np.random.Generator) -> Batch:
        sample = self.samples[self.place(index, validation)]
        photo, labels = sample.clean(), sample.labels
        share = 1.0 if validation else min(1.0, rng.uniform(0.65, 1.4))
        corner, mirrored = rng.uniform(0, 1 - share, 2), not validation and rng.random() < 0.5
        photo = photo.crop(np.rint(np.r_[corner, corner + share] * (photo.size * 2)).tolist())
        photo = (ImageOps.mirror(photo) if mirrored else photo).resize(self.size, Image.Resampling.BICUBIC)
        shown = add_rain(photo, weather=sample.weather, seed=int(rng.integers(2**31))) if sample.weather else photo

        drawn = np.zeros((_MOST_BOXES, 5), np.float32)  # a box, and then its class
        for row, each in zip(drawn, (each for each in labels.objects or () if each.name in self.names), strict=False):
            box = (np.reshape(each.box, (2, 2)) - corner) / share
            if np.diff(left := box.clip(0, 1), axis=0).prod() >= _LEAST_LEFT * np.diff(box, axis=0).prod():
                left[:, 0] = 1 - left[::-1, 0] if mirrored else left[:, 0]
                row[:] = *left.ravel(), self.names.index(each.name)
        return {
            "clean": torch.from_numpy(np.array(photo)),
            "shown": torch.from_numpy(np.array(sample.filmed(shown, rng))),
            "rained_on": torch.tensor(bool(sample.weather)),
            "drawn": torch.from_numpy(drawn),
            "redrawn": torch.tensor(
                [labels.objects is not None and kind in ("person", "vehicle") for kind in self.kinds]
            ),
            "denied": torch.tensor([kind in THINGS and labels.holds(kind) is False for kind in self.kinds]),
        }

    def forward(self, batch: Batch, progress: Progress) -> Losses:
        clean, shown = (batch[name].permute(0, 3, 1, 2) / 255 for name in ("clean", "shown"))
        with torch.no_grad():
            if batch["rained_on"].any():
                shown[batch["rained_on"]] = self._restored(shown[batch["rained_on"]])
            larger = [STRIDE * round(side * self.schedule.magnify / STRIDE) for side in clean.shape[-2:]]
            chances, true_boxes = self._truth(batch, *self._find(self.frozen, _resized(clean, larger)))
        logits, boxes = self._find(self.frozen.adapted(self.trained), shown)

        with torch.autocast(logits.device.type, enabled=False):
            return self._matched_losses(logits, boxes, chances, true_boxes)

    def _restored(self, rainy: Tensor) -> Tensor:
        small = _resized(rainy, [min(side, _RESTORED_WITHIN) for side in rainy.shape[-2:]])
        return _resized(self.restorer(small).restored.clamp(0, 1), list(rainy.shape[-2:]))

    def _find(self, detr: Detr, images: Tensor) -> tuple[Tensor, Tensor]:
        black, white = (torch.as_tensor(normalise(np.full((1, 3, 1, 1), level, np.float32))) for level in (0, 1))
        pixels = torch.lerp(black.to(images), white.to(images), images).contiguous(memory_format=torch.channels_last)
        positions = torch.as_tensor(self.model.positions(np.empty((0, *images.shape[-2:]))), device=images.device)
        return detr.heads(detr(pixels, positions))

    def _truth(self, batch: Batch, logits: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The chances of each class [B, N, classes] and the boxes: first the frozen DETR's, then those drawn."""
        chances = logits.masked_fill(batch["denied"][:, None], -torch.inf).softmax(-1)
        nothing = F.one_hot(torch.tensor(len(self.names) - 1)).to(chances)
        redrawn = batch["redrawn"].gather(1, chances[..., :-1].argmax(-1)) & _is_tall(boxes)
        drawn, classes = batch["drawn"].split([4, 1], -1)
        certain = torch.where(_is_tall(drawn)[..., None], F.one_hot(classes[..., 0].long(), len(self.names)), nothing)
        return torch.cat([torch.where(redrawn[..., None], nothing, chances), certain], 1), torch.cat([boxes, drawn], 1)

    def _matched_losses(self, logits: Tensor, boxes: Tensor, chances: Tensor, true_boxes: Tensor) -> Losses:
        """DETR's own loss, where a true object counts by how sure it is. Each goes to the query that costs least."""
        log_p, sure = logits.log_softmax(-1), 1 - chances[..., -1]
        pairs = boxes[:, :, None], true_boxes[:, None]
        misplaced = _L1 * (pairs[0] - pairs[1]).abs().sum(-1) + _OVERLAP * (1 - box_overlap(*pairs))  # [B, queries, N]
        costs = (sure[:, None] * misplaced - log_p.exp()[..., :-1] @ chances[..., :-1].mT).numpy(force=True)
        matched = np.zeros_like(costs)
        for number, objects in enumerate((sure >= CANDIDATE).numpy(force=True)):
            queries, found = self.assign(np.nan_to_num(costs[number][:, objects]))
            matched[number, queries, np.flatnonzero(objects)[found]] = 1
        match = torch.as_tensor(matched, device=logits.device)
        unmatched = _UNMATCHED * (1 - match.sum(2)) * log_p[..., -1]
        terms = {
            "classes": -((match @ chances * log_p).sum() + unmatched.sum()) / len(logits),
            "boxes": (match * sure[:, None] * misplaced).sum() / len(logits),
        }
        return {"loss": terms["classes"] + terms["boxes"], **terms}


def _is_tall(boxes: Tensor) -> Tensor:
    return boxes[..., 3] - boxes[..., 1] > LEAST_HEIGHT


def _resized(images: Tensor, size: list[int]) -> Tensor:
    return F.interpolate(images, size, mode="bicubic", antialias=True).clamp(0, 1)
