"""SmolVLM's vision encoder (SigLIP) and the connector that turns its patches into features."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from raincap.networks import processor
from raincap.networks.adapters import LowRank, adapt_in_place
from raincap.networks.attention import attend_in_bfloat16
from raincap.networks.backbone import View
from raincap.networks.linear import Linear
from raincap.networks.merging import merge
from raincap.networks.smolvlm.checkpoint import Checkpoint

Adapters = Mapping[str, LowRank]

PATCHES = "model.vision_model.embeddings.patch_embedding"
# The name of each layer's adapter, and the layer's own name within a block.
LAYERS = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.out_proj",
    "widen": "mlp.fc1",
    "narrow": "mlp.fc2",
}


def layer_name(block: int, layer: str) -> str:
    return f"model.vision_model.encoder.layers.{block}.{LAYERS.get(layer, layer)}"


@dataclass(frozen=True)
class _Scaled:
    by_name: Adapters
    strength: float

    def apply(self, outputs: Tensor, inputs: Tensor, *names: str) -> Tensor:
        if names[0] not in self.by_name:
            return outputs
        return adapt_in_place(outputs, inputs, [self.by_name[name] for name in names], self.strength)


class Vision:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self.sizes, self.scale = checkpoint.sizes.vision_config, checkpoint.sizes.scale_factor
        self.patches = checkpoint.linear([PATCHES], torch.float32)
        self.positions = checkpoint["model.vision_model.embeddings.position_embedding.weight"]
        self.blocks = [_Block(checkpoint, number, dtype) for number in range(self.sizes.num_hidden_layers)]
        self.norm = _norm(checkpoint, "model.vision_model.post_layernorm")
        self.connector = checkpoint.linear(["model.connector.modality_projection.proj"], torch.float32)

    def __call__(
        self, images: Tensor, adapters: Adapters, view: View | None = None, keep: float = 1.0, strength: float = 1.0
    ) -> Tensor:
        """With a view, a small image is a window of the input. With none, it is the whole photo at a coarser grid.

        After a third of all the blocks, wherever a view stops, the patches are merged into `keep` times as many tokens.
        """
        scaled = _Scaled(adapters, strength)
        tokens = self._embed(2 * images - 1, scaled, view)  # [B, patches, width]
        blocks = self.blocks[: view.depth or None] if view else self.blocks
        unmerged = len(self.blocks) // 3 if keep < 1 else len(blocks)
        for block in blocks[:unmerged]:
            tokens = block(tokens, scaled, None)
        if blocks[unmerged:]:
            tokens = torch.stack([_run_merged(blocks[unmerged:], one, scaled, keep) for one in tokens])
        if view and view.depth:
            return F.layer_norm(tokens, tokens.shape[-1:])
        side = images.shape[-1] // self.sizes.patch_size
        grid = self.norm(tokens).unflatten(1, (side, side))
        if view is None:
            grid = _resample(grid, self.sizes.image_size // self.sizes.patch_size)
        cells = grid.unflatten(2, (-1, self.scale)).unflatten(1, (-1, self.scale))
        return self.connector(cells.transpose(2, 3).flatten(3).flatten(1, 2))

    def _embed(self, images: Tensor, adapters: _Scaled, view: View | None) -> Tensor:
        patch = self.sizes.patch_size
        grid, side = self.sizes.image_size // patch, images.shape[-1] // patch
        whole = images[..., : side * patch, : side * patch]  # 384 pixels make 27 patches of 14, and 6 go unseen.
        patches = F.pixel_unshuffle(whole, patch).flatten(2).transpose(1, 2)
        tokens = adapters.apply(self.patches(patches), patches, "patches")
        positions = self.positions.view(1, grid, grid, -1)
        if view is None:
            return tokens + _resample(positions, side).flatten(1, 2)
        top, left = (round(share * (grid - side)) for share in view.place)
        return tokens + positions[:, top : top + side, left : left + side].flatten(1, 2)


class _Block:
    def __init__(self, checkpoint: Checkpoint, number: int, dtype: torch.dtype) -> None:
        self.number, self.heads = number, checkpoint.sizes.vision_config.num_attention_heads
        # The model has the tanh form. The exact one is within 0.0005 of it, and twice as fast on a CPU.
        self.gelu = "none" if dtype == torch.int8 else "tanh"
        quick = dtype == torch.int8 and processor.has_bfloat16()
        self.attend: Callable[..., Tensor] = attend_in_bfloat16 if quick else F.scaled_dot_product_attention
        self.norms = [_norm(checkpoint, layer_name(number, name)) for name in ("layer_norm1", "layer_norm2")]
        self.layers: dict[tuple[str, ...], Linear] = {
            names: checkpoint.linear([layer_name(number, name) for name in names], dtype)
            for names in (("query", "key", "value"), ("out",), ("widen",), ("narrow",))
        }

    def __call__(self, tokens: Tensor, adapters: _Scaled, attention_bias: Tensor | None) -> Tensor:
        def linear(inputs: Tensor, *names: str) -> Tensor:
            return adapters.apply(self.layers[names](inputs), inputs, *(f"{name}{self.number}" for name in names))

        projected = linear(self.norms[0](tokens), "query", "key", "value")
        query, key, value = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = self.attend(query, key, value, attention_bias)
        tokens = tokens + linear(attended.transpose(1, 2).flatten(2), "out")
        widened = linear(self.norms[1](tokens), "widen")
        return tokens + linear(F.gelu(widened, approximate=self.gelu), "narrow")


def _run_merged(blocks: list[_Block], patches: Tensor, adapters: _Scaled, keep: float) -> Tensor:
    """A token draws the attention that its patches would have drawn, and they all change as it does."""
    merged, group, sizes = merge(patches, keep)
    tokens, bias = merged[None], sizes.log().view(1, 1, 1, -1)
    for block in blocks:
        tokens = block(tokens, adapters, bias)
    return patches + (tokens[0] - merged)[group]


def _resample(grid: Tensor, side: int) -> Tensor:
    """[B, n, n, D] at another side, by the nearest cell."""
    if grid.shape[1] == side:
        return grid
    nearest = ((torch.arange(side, device=grid.device) + 0.5) * grid.shape[1] / side).long()
    return grid[:, nearest][:, :, nearest]


def _norm(checkpoint: Checkpoint, name: str) -> Callable[[Tensor], Tensor]:
    weight, bias = checkpoint[f"{name}.weight"], checkpoint[f"{name}.bias"]
    epsilon = checkpoint.sizes.vision_config.layer_norm_eps
    return lambda tokens: F.layer_norm(tokens, weight.shape, weight, bias, epsilon)
