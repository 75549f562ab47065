"""The detector stage: a correction to DETR's classes, learned from boxes and from the labels of whole photos."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raincap.datasets.labels import Box
from raincap.engines import open_engine
from raincap.engines.methods import Method, Prepared
from raincap.facts import OBJECTS, THINGS
from raincap.model.detector import CLASSES, KINDS, OF_KIND, matches, pretrained_heads
from raincap.model.detr import DetrFiles, to_input
from raincap.model.folder import ModelFolder
from raincap.networks.detr_modules import Detr
from raincap.research.training.feature_store import SampleStore
from raincap.research.training.losses import squared_weights
from raincap.research.training.mixture import Mixture, Sample
from raincap.research.training.recipe import DetectorSchedule
from raincap.research.training.stage import Batch, Losses, Progress, Stage

_CALIBRATION_PHOTOS, _CALIBRATION_SIDE = 24, 320
_UNKNOWN = -100  # the class of a query that the labels say nothing of
LEAST_HEIGHT = 0.04  # People who draw boxes leave out much that is smaller.
CANDIDATE = 0.05  # A query with less of any class matches no box.
_BOXES_WEIGHT, _LOYALTY = 0.15, 0.02  # of the losses that are summed over a photo's queries


class DetrStates(SampleStore):
    """DETR's states for each photo, restored as `matched` would. They come from the engine that will be used."""

    def __init__(self, folder: ModelFolder, samples: Sequence[Sample]) -> None:
        self.engine = open_engine(folder, "auto", "auto", "balanced")
        self.engine.detr_ranges = _ranges(self.engine.detr, samples)
        self.method = Method(self.engine, "matched" if folder.has("match") else "plain")
        self.restoring = folder.digest("match"), folder.digest("gate")
        super().__init__(folder.path, samples)

    def depends_on(self, sample: Sample) -> str:
        return repr(
            (self.engine.detr.settings, self.engine.detr.id, self.engine.name, sample.weather and self.restoring)
        )

    def compute(self, number: int, device: torch.device) -> Tensor:
        photo = self.samples[number].shown()
        prepared = self.method.prepare(photo) if self.samples[number].weather else Prepared(np.empty(0), "target")
        return torch.from_numpy(self.engine.detr_states(self.method.for_detector(photo, prepared)))[None]


def _ranges(model: DetrFiles, samples: Sequence[Sample]) -> np.ndarray:
    """For each array of the ResNet, the median over some photos of its largest value."""
    network, largest = Detr(model, torch.device("cpu")), []

    def seen(maps: Tensor) -> Tensor:
        largest.append(maps.abs().max().item())
        return maps

    for sample in samples[:: max(1, len(samples) // _CALIBRATION_PHOTOS)]:
        network.resnet(torch.from_numpy(to_input(sample.shown(), _CALIBRATION_SIDE)), seen)
    return np.median(np.reshape(largest, (-1, model.count_maps())), 0).clip(1e-2).astype(np.float16).astype(np.float32)


class Correction(nn.Module):
    """`Detector`'s own weights, as they are trained. At first they change nothing."""

    def __init__(self, width: int, ranges: np.ndarray) -> None:
        super().__init__()
        self.trust, self.correction = nn.Parameter(torch.ones(1)), nn.Linear(width, len(CLASSES))
        nn.init.zeros_(self.correction.weight)
        nn.init.zeros_(self.correction.bias)
        self.register_buffer("ranges", torch.from_numpy(ranges))


class DetectorStage(Stage):
    schedule: DetectorSchedule
    trained: Correction

    def __init__(self, mixture: Mixture, store: DetrStates, schedule: DetectorSchedule) -> None:
        super().__init__(len(mixture.samples), schedule, mixture.held_out)
        self.examples = [_example(store.engine.detr, store[at], each) for at, each in enumerate(mixture.samples)]
        self.trained = Correction(store.engine.detr.sizes.d_model, store.engine.detr_ranges)

    def rate_of(self, name: str) -> float:
        return 0.1 if name == "correction.weight" else 1.0

    def example(self, index: int, validation: bool, rng: np.random.Generator) -> Batch:
        return self.examples[self.place(index, validation)]

    def forward(self, batch: Batch, progress: Progress) -> Losses:
        logits = self.trained.trust * batch["logits"] + self.trained.correction(batch["states"])
        log_p, count = logits.log_softmax(-1), len(logits)
        kinds = log_p.exp() @ torch.as_tensor(OF_KIND, device=logits.device)
        tags = kinds.amax(1)[:, [KINDS.index(tag) for tag in THINGS]].clamp(1e-5, 1 - 1e-5)  # The surest query decides.
        of_tags = F.binary_cross_entropy(tags, batch["tags"].nan_to_num(), reduction="none") * ~batch["tags"].isnan()
        terms = {
            "tags": of_tags.sum() / count,
            "boxes": _BOXES_WEIGHT * F.nll_loss(log_p.transpose(1, 2), batch["classes"], reduction="sum") / count,
            # Where the labels are silent, DETR's own opinion stands.
            "loyalty": _LOYALTY * F.kl_div(log_p, batch["logits"].softmax(-1), reduction="batchmean"),
        }
        penalty = self.schedule.penalty * squared_weights(self.trained.correction)
        return {"loss": torch.stack(list(terms.values())).sum() + penalty, **terms}

    @torch.no_grad()
    def add_caution(self) -> None:
        for at, kind in enumerate(OBJECTS.values()):
            self.trained.correction.bias[at] -= self.schedule.caution.get(kind, 0)  # type: ignore[call-overload]


def _example(model: DetrFiles, states: Tensor, sample: Sample) -> Batch:
    _, logits, boxes = pretrained_heads(model, states.numpy())
    labels = sample.labels
    return {
        "states": states,
        "logits": torch.from_numpy(logits).float(),
        "classes": torch.from_numpy(_classes(logits, boxes, labels.objects)),
        "tags": torch.tensor([np.nan if (holds := labels.holds(tag)) is None else float(holds) for tag in THINGS]),
    }


def _classes(logits: np.ndarray, boxes: np.ndarray, drawn: Sequence[Box] | None) -> np.ndarray:
    """Each query's true class. A drawn box goes to the surest query that fits it."""
    if drawn is None:
        return np.full(len(boxes), _UNKNOWN)
    drawn = [each for each in drawn if each.name in OBJECTS]
    classes = np.where(boxes[:, 3] - boxes[:, 1] > LEAST_HEIGHT, CLASSES.index("nothing"), _UNKNOWN)
    order = np.argsort(logits[:, -1])[: (np.exp(logits[:, -1]) < 1 - CANDIDATE).sum()]
    for found, true in matches(boxes[order], np.reshape([each.box for each in drawn], (-1, 4))).items():
        classes[order[found]] = CLASSES.index(drawn[true].name)
    return classes
