"""The reader stage: the weather and the tags, learned from labelled photos and calibrated on held-out ones."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from raincap.datasets.labels import Labels
from raincap.engines import open_engine
from raincap.engines.methods import embed_for_reader
from raincap.errors import TrainingError
from raincap.facts import FAIR, PLACES, THINGS, WEATHERS
from raincap.model.folder import ModelFolder
from raincap.model.reader import FLAGS, SOUGHT, SURROUNDINGS
from raincap.networks.reader_head import Reader
from raincap.research.training.feature_store import SampleStore
from raincap.research.training.losses import squared_weights
from raincap.research.training.mixture import Mixture, Sample
from raincap.research.training.recipe import ReaderSchedule
from raincap.research.training.stage import Batch, Losses, Progress, Stage

# Shares of the learning rate. The embedding has thousands of inputs, and the bias of a rare tag has far to go.
_RATES = {"overall.weight": 0.08, "overall.bias": 15.0, "surroundings.weight": 0.08, "surroundings.bias": 15.0}
_GRAPHIC_WEIGHT, _VISIBILITY_WEIGHT = 3.0, 8.0  # of their losses, which are small beside the others
_SHARPNESSES = torch.logspace(-0.3, 0.3, 25)


class Embeddings(SampleStore):
    def __init__(self, folder: ModelFolder, samples: Sequence[Sample]) -> None:
        self.settings = folder.manifest.reader
        self.engine = open_engine(folder, "auto", "auto", "balanced")
        super().__init__(folder.path, samples)

    def depends_on(self, sample: Sample) -> str:
        return repr(self.settings)

    def compute(self, number: int, device: torch.device) -> Tensor:
        return torch.from_numpy(embed_for_reader(self.engine, self.samples[number].shown()))


class ReaderStage(Stage):
    """A label that a photo lacks is NaN, and adds nothing to the loss."""

    schedule: ReaderSchedule
    trained: Reader

    def __init__(
        self, mixture: Mixture, embeddings: Tensor, features: Tensor, schedule: ReaderSchedule, *, surroundings: bool
    ) -> None:
        """`features` are those of the samples that are encoded, in order."""
        super().__init__(len(embeddings), schedule, mixture.held_out)
        encoded = torch.tensor([each.encoded for each in mixture.samples])
        self.embeddings, self.features, self.feature_of = embeddings, features, (encoded.cumsum(0) - 1).clamp(min=0)
        self.truth = torch.tensor([_truth(each.labels, each.encoded) for each in mixture.samples])
        if self.truth[: self.rest].isnan().all(0)[: 1 + len(FLAGS)].any():
            raise TrainingError(f"The reader needs photos labelled with each of: weather, {', '.join(FLAGS)}.")
        share = self.truth[: self.rest, 1:-1].nanmean(0).clamp(0.01, 0.99)
        self.weights = ((1 - share) / share) ** schedule.balance
        self.trained = Reader(embeddings.shape[1], features.shape[2], surroundings=surroundings)
        self.around = torch.tensor([_surroundings(each) for each in mixture.samples])
        self.trained.look.fit(embeddings[: self.rest])
        self.trained.cell.fit(
            F.layer_norm(features[: int(encoded[: self.rest].sum())], features.shape[2:]).flatten(0, 1)
        )

    def rate_of(self, name: str) -> float:
        return _RATES.get(name, 1.0)

    def example(self, index: int, validation: bool, rng: np.random.Generator) -> Batch:
        return self._rows(self.place(index, validation))

    def forward(self, batch: Batch, progress: Progress) -> Losses:
        weather, flags, strengths = self.trained(batch["embeddings"], batch["features"])
        kind, strength = batch["truth"][:, 0], batch["truth"][:, -1]
        errors = strengths.gather(1, (kind.nan_to_num().long() - 1).clamp(min=0)[:, None])[:, 0] - strength.nan_to_num()
        terms = dict(zip(("weather", *FLAGS), self._surprises(weather, flags, batch["truth"]), strict=True))
        terms["strength"] = (errors.square() * ~strength.isnan()).mean()
        penalty = self.schedule.look_penalty * squared_weights(self.trained.overall)
        penalty = penalty + self.schedule.penalty * squared_weights(self.trained.finder)
        if layer := self.trained.surroundings:
            terms |= _surroundings_losses(layer(self.trained.look(batch["embeddings"])), batch["around"])
            penalty = penalty + self.schedule.look_penalty * squared_weights(layer)
        return {"loss": torch.stack(list(terms.values())).sum() + penalty, **terms}

    @torch.no_grad()
    def calibrate(self) -> None:
        """Temperature scaling (Guo et al., 2017) of the weather and each flag on held-out photos; then the caution."""
        held_out = self._rows(slice(self.rest, None))
        self.trained.cpu().sharpness.fill_(1)
        weather, flags, _ = self.trained(held_out["embeddings"], held_out["features"])
        costs = torch.stack([self._surprises(by * weather, by * flags, held_out["truth"]) for by in _SHARPNESSES])
        self.trained.sharpness.copy_(_SHARPNESSES[costs.argmin(0)].where(costs.amax(0) > 0, 1))
        bias, sharpness, night = self.trained.overall.bias, self.trained.sharpness, FLAGS.index("night")
        bias[0] += self.schedule.caution.get("weather", 0) / sharpness[0]
        bias[1 + len(WEATHERS) + night] -= self.schedule.caution.get("night", 0) / sharpness[1 + night]

    def _rows(self, places: int | slice) -> Batch:
        features = self.features[self.feature_of[places]]
        truths = {"truth": self.truth[places], "around": self.around[places]}
        return {"embeddings": self.embeddings[places], "features": features, **truths}

    def _surprises(self, weather: Tensor, flags: Tensor, truth: Tensor) -> Tensor:
        """The mean cross-entropy of the weather, and of each flag."""
        given = truth[:, :-1].nan_to_num()
        of_weather = F.cross_entropy(weather, given[:, 0].long(), reduction="none")
        weights = self.weights.to(flags.device)
        of_flags = F.binary_cross_entropy_with_logits(flags, given[:, 1:], reduction="none", pos_weight=weights)
        return (torch.cat([of_weather[:, None], of_flags], 1) * ~truth[:, :-1].isnan()).mean(0)


def _truth(labels: Labels, encoded: bool) -> list[float]:
    """The weather's number, the flags, and the weather's strength. Things cannot be found with no features."""
    kind = None if labels.weather is None else (FAIR, *WEATHERS).index(labels.weather)
    flags = [labels.holds(flag) if encoded or flag not in SOUGHT else None for flag in FLAGS]
    return [math.nan if each is None else float(each) for each in (kind, *flags, labels.strength if kind else None)]


def _surroundings(sample: Sample) -> list[float]:
    """The place's number, whether it is a graphic, the visibility, and the things. An unlabelled fair day is clear."""
    labels = sample.labels
    place = labels.place and list(PLACES).index(labels.place)
    clear = labels.visibility is None and labels.weather == FAIR and labels.night is False
    truths = place, sample.shown_as == "graphic", 1 if clear else labels.visibility, *map(labels.holds, THINGS)
    return [math.nan if each is None else float(each) for each in truths]


def _surroundings_losses(outputs: Tensor, truth: Tensor) -> Losses:
    (places, graphic, visibility, things), given = outputs.split(SURROUNDINGS, 1), truth.nan_to_num()
    error = visibility[:, 0] - given[:, 2]
    beyond = (error > 0) & (given[:, 2] == 1) | (error < 0) & (given[:, 2] == 0)  # The output is clipped in use.
    losses = {
        "place": F.cross_entropy(places, given[:, 0].long(), reduction="none"),
        "graphic": _GRAPHIC_WEIGHT * F.binary_cross_entropy_with_logits(graphic[:, 0], given[:, 1], reduction="none"),
        "visibility": _VISIBILITY_WEIGHT * error.square() * ~beyond,
    }
    of_things = F.binary_cross_entropy_with_logits(things, given[:, 3:], reduction="none")
    losses |= {f"evident_{thing}": loss for thing, loss in zip(THINGS, of_things.T, strict=True)}
    return {name: (loss * ~known.isnan()).mean() for (name, loss), known in zip(losses.items(), truth.T, strict=True)}
