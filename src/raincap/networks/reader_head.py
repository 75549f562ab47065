"""The small network of the weather reader, which is trained on a frozen DINOv2's tokens."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raincap.model.reader import FLAGS, HIDDEN, OUTPUTS, SOUGHT, SURROUNDINGS
from raincap.networks.gate import Standardise


class Reader(nn.Module):
    """`WeatherReader`, as it is trained."""

    sharpness: Tensor

    def __init__(self, embedding_size: int, feature_size: int, *, surroundings: bool = False) -> None:
        super().__init__()
        # These two standardise the embedding and each feature. Model folders hold them under these names.
        self.look, self.cell = Standardise(embedding_size), Standardise(feature_size)
        self.overall = nn.Linear(embedding_size, sum(OUTPUTS))
        self.finder = nn.Sequential(nn.Linear(feature_size, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, len(SOUGHT)))
        self.register_buffer("sharpness", torch.ones(1 + len(FLAGS)))  # Calibration scales the logits by these.
        nn.init.zeros_(self.overall.weight)
        self.surroundings = nn.Linear(embedding_size, sum(SURROUNDINGS)) if surroundings else None
        if self.surroundings:
            nn.init.zeros_(self.surroundings.weight)

    def forward(self, embeddings: Tensor, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits of fair and each weather [B, 5] and of the flags [B, 4], and each weather's strength [B, 4]."""
        weather, flags, strength = self.overall(self.look(embeddings)).split(OUTPUTS, 1)
        found = self.finder(self.cell(F.layer_norm(features, features.shape[-1:])))
        found = found.logsumexp(1) - math.log(features.shape[1])  # One feature that is sure decides.
        flags = flags.index_add(1, torch.tensor([FLAGS.index(thing) for thing in SOUGHT], device=flags.device), found)
        return weather * self.sharpness[0], flags * self.sharpness[1:], 2 + strength
