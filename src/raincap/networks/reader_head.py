"""The weather reader's networks: the frozen DINOv2, and the small one that is trained on its look."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raincap.model.reader import FLAGS, HIDDEN, OUTPUTS, THINGS, DinoFiles
from raincap.networks.adapters import Frozen
from raincap.networks.gate import Standardise


class Dino:
    """Run from its weight file directly. transformers is the tests' reference."""

    def __init__(self, model: DinoFiles, device: torch.device) -> None:
        self.sizes, weights, side = model.sizes, model.checkpoint, model.settings.side // model.sizes.patch_size
        positions = torch.from_numpy(weights["embeddings.position_embeddings"][0])
        grid = positions[1:].T.unflatten(1, (math.isqrt(len(positions) - 1), -1))
        self.positions = F.interpolate(grid[None], (side, side), mode="bicubic")[0].flatten(1).T.to(device)
        self.first = (torch.from_numpy(weights["embeddings.cls_token"][0]) + positions[0]).to(device)
        self.embed = Frozen(weights.linear("embeddings.patch_embeddings.projection"), device)
        self.blocks = [
            (
                [[torch.from_numpy(each).to(device) for each in norm] for norm in norms],
                [Frozen(x, device) for x in layers],
            )
            for norms, layers in map(model.block, range(self.sizes.num_hidden_layers))
        ]

    def __call__(self, patches: Tensor) -> list[Tensor]:
        """The tokens [1 + patches, D] after each block."""
        tokens, states = torch.cat([self.first, self.embed(patches) + self.positions]), []
        for norms, (*projections, out, mlp_up, mlp_down) in self.blocks:
            normed = self._norm(tokens, *norms[0])
            heads = (each(normed).unflatten(-1, (self.sizes.num_attention_heads, -1)) for each in projections)
            query, key, value = (each.transpose(0, 1)[None] for each in heads)
            tokens = tokens + out(F.scaled_dot_product_attention(query, key, value)[0].transpose(0, 1).flatten(1))
            tokens = tokens + mlp_down(F.gelu(mlp_up(self._norm(tokens, *norms[1]))))
            states.append(tokens)
        return states

    def _norm(self, tokens: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(tokens, weight.shape, weight, bias, self.sizes.layer_norm_eps)


class Reader(nn.Module):
    """`WeatherReader`, as it is trained."""

    sharpness: Tensor

    def __init__(self, look_size: int, feature_size: int) -> None:
        super().__init__()
        self.look, self.cell = Standardise(look_size), Standardise(feature_size)
        self.overall = nn.Linear(look_size, sum(OUTPUTS))
        self.finder = nn.Sequential(nn.Linear(feature_size, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, len(THINGS)))
        self.register_buffer("sharpness", torch.ones(1 + len(FLAGS)))  # Calibration scales the logits by these.
        nn.init.zeros_(self.overall.weight)

    def forward(self, looks: Tensor, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits of fair and each weather [B, 5] and of the flags [B, 4], and each weather's strength [B, 4]."""
        weather, flags, strength = self.overall(self.look(looks)).split(OUTPUTS, 1)
        found = self.finder(self.cell(F.layer_norm(features, features.shape[-1:])))
        found = found.logsumexp(1) - math.log(features.shape[1])  # One feature that is sure decides.
        flags = flags.index_add(1, torch.tensor([FLAGS.index(thing) for thing in THINGS], device=flags.device), found)
        return weather * self.sharpness[0], flags * self.sharpness[1:], 2 + strength
