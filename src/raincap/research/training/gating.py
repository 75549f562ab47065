"""The gate stage: learning which photos the restorer helps."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from raincap.engines.methods import require_method
from raincap.engines.torch import TorchEngine
from raincap.model.folder import ModelFolder
from raincap.networks.gate import Gate, clues_of
from raincap.networks.tensors import within
from raincap.research.training.feature_store import SampleStore
from raincap.research.training.losses import squared_weights, structure_loss
from raincap.research.training.mixture import Sample
from raincap.research.training.recipe import GateSchedule
from raincap.research.training.stage import Batch, Losses, Progress, Stage

_WORTH_IT = 0.05  # Restoring helps if it brings the structure loss to the clean photo down by this much.


class Clues(SampleStore):
    """The gate's clues, and last whether restoring helped. It cannot be known to help a photo as it came."""

    def __init__(self, folder: ModelFolder, samples: Sequence[Sample]) -> None:
        require_method(folder, "matched")
        engine = TorchEngine(folder, torch.device("cpu"))
        self.restorers = [engine.restorer(stage) for stage in ("match", "restorer") if folder.has(stage)]
        self.side, self.weights = engine.sides.target, (folder.digest("match"), folder.digest("restorer"))
        super().__init__(folder.path, samples)

    def depends_on(self, sample: Sample) -> str:
        return repr(("clues", self.weights, self.side))

    def compute(self, number: int, device: torch.device) -> Tensor:
        """The restorers of `matched` and of `derain` share the gate, so each sees about half of the photos."""
        sample = self.samples[number]
        rainy = within(sample.shown(), self.side)
        restorer = self.restorers[int(self.files[number].stem, 16) % len(self.restorers)]
        estimate, gain = restorer(rainy), torch.zeros(())
        if sample.weather:
            clean = within(sample.clean(), self.side)
            gain = structure_loss(rainy, clean) - structure_loss(estimate.restored.clamp(0, 1), clean)
        return torch.cat([clues_of(rainy, estimate), (gain >= _WORTH_IT)[None]])[None]


class GateStage(Stage):
    schedule: GateSchedule

    def __init__(self, rows: Tensor, held_out: int, schedule: GateSchedule) -> None:
        super().__init__(len(rows), schedule, held_out)
        self.rows, self.trained = rows, (gate := Gate())
        gate.standardise.fit(rows[:-held_out, :-1])

    def example(self, index: int, validation: bool, rng: np.random.Generator) -> Batch:
        return {"rows": self.rows[self.place(index, validation)]}

    def forward(self, batch: Batch, progress: Progress) -> Losses:
        logits, helps = self.trained(batch["rows"][:, :-1]), batch["rows"][:, -1]
        loss = F.binary_cross_entropy_with_logits(logits, helps, pos_weight=helps.new_tensor(self.schedule.miss))
        loss = loss + self.schedule.penalty * squared_weights(self.trained)
        return {"loss": loss, "right": ((logits > 0) == helps).float().mean()}
