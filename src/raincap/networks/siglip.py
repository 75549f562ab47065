"""SmolVLM's vision encoder (SigLIP) and the connector that turns its patches into features."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from raincap.model import smolvlm
from raincap.model.merging import merge_alike, touching
from raincap.model.smolvlm import Site, SmolVLMFiles
from raincap.networks.adapters import Adapters, Frozen
from raincap.networks.backbone import View


class Vision:
    def __init__(self, model: SmolVLMFiles, device: torch.device, dtype: torch.dtype) -> None:
        self.model, self.sizes = model, model.vision
        self.patches = _layer(model, smolvlm.PATCH_SITE, device, torch.float32)
        self.positions = torch.as_tensor(model.checkpoint[smolvlm.POSITIONS], device=device)
        self.blocks = [_Block(model, number, device, dtype) for number in range(self.sizes.num_hidden_layers)]
        self.norm = _norm(model, "post_layernorm", device)
        self.connector = Frozen(model.checkpoint.linear(smolvlm.CONNECTOR), device)

    def __call__(self, images: Tensor, adapters: Adapters, view: View | None = None, keep: float = 1.0) -> Tensor:
        """With a view, a small image is a window of the input. With none, it is the whole photo at a coarser grid.

        After a third of all the blocks, wherever a view stops, the patches are merged into `keep` times as many tokens.
        """
        patch = self.sizes.patch_size
        grid, side = self.sizes.image_size // patch, images.shape[-1] // patch
        patches = F.pixel_unshuffle(2 * images[..., : side * patch, : side * patch] - 1, patch).flatten(2).mT
        if view is None:
            places = smolvlm.nearest_cells(grid, side)
        else:
            top, left = (round(share * (grid - side)) for share in view.place)
            places = smolvlm.nearest_cells(grid, grid)[top : top + side, left : left + side]
        tokens = self.patches.adapted(patches, adapters) + self.positions[places.flatten().tolist()]  # [B, L, D]

        blocks = self.blocks[: view.depth or None] if view else self.blocks
        unmerged = self.model.merges_after if keep < 1 else len(blocks)
        for block in blocks[:unmerged]:
            tokens = block(tokens, adapters, None)
        if blocks[unmerged:]:
            tokens = _run_merged(blocks[unmerged:], tokens, side, adapters, keep)
        if view and view.depth:
            return F.layer_norm(tokens, tokens.shape[-1:])
        cells = smolvlm.feature_cells(side, side if view else grid, self.model.scale)
        return self.connector(self.norm(tokens)[:, torch.as_tensor(cells)].flatten(2))


class _Block:
    def __init__(self, model: SmolVLMFiles, number: int, device: torch.device, dtype: torch.dtype) -> None:
        self.heads = model.vision.num_attention_heads
        self.norms = [_norm(model, f"encoder.layers.{number}.layer_norm{which}", device) for which in (1, 2)]
        self.layers = {
            part: _layer(model, smolvlm.vision_site(number, part), device, dtype) for part in smolvlm.VISION_PARTS
        }

    def __call__(self, tokens: Tensor, adapters: Adapters, attention_bias: Tensor | None) -> Tensor:
        normed = self.norms[0](tokens)
        query, key, value = (
            self.layers[part].adapted(normed, adapters).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in ("query", "key", "value")
        )
        attended = F.scaled_dot_product_attention(query, key, value, attention_bias)
        tokens = tokens + self.layers["out"].adapted(attended.transpose(1, 2).flatten(2), adapters)
        hidden = F.gelu(self.layers["mlp_up"].adapted(self.norms[1](tokens), adapters), approximate="tanh")
        return tokens + self.layers["mlp_down"].adapted(hidden, adapters)


def _run_merged(blocks: list[_Block], patches: Tensor, side: int, adapters: Adapters, keep: float) -> Tensor:
    """A token draws the attention that its patches would have drawn, and they all change as it does.

    A photo with fewer tokens than another is filled up with tokens of no patches, which draw none.
    """
    groups = np.stack([merge_alike(each, side, keep)[0] for each in _likeness(patches.detach(), side)])
    group, count = torch.as_tensor(groups, device=patches.device)[..., None], int(groups.max()) + 1
    sizes = patches.new_zeros(len(patches), count, 1).scatter_add_(1, group, torch.ones_like(patches[..., :1]))
    group = group.expand_as(patches)
    merged = patches.new_zeros(len(patches), count, patches.shape[2]).scatter_add_(1, group, patches)
    tokens = merged = merged / sizes.clamp(min=1)
    bias = sizes.log().view(len(patches), 1, 1, count)
    for block in blocks:
        tokens = block(tokens, adapters, bias)
    return patches + (tokens - merged).gather(1, group)


def _likeness(patches: Tensor, side: int) -> np.ndarray:
    """[B, pairs], as `merging.merge` has it. It is worked out here, so that the patches stay on their device."""
    normed = F.layer_norm(patches, patches.shape[-1:])
    each = [(normed * normed.roll(-step, 1)).sum(2).numpy(force=True)[:, firsts] for step, firsts in touching(side)]
    return np.hstack(each)


def _layer(model: SmolVLMFiles, site: Site, device: torch.device, dtype: torch.dtype) -> Frozen:
    return Frozen(model.checkpoint.linear(*site.layers), device, dtype, site.adapter)


def _norm(model: SmolVLMFiles, name: str, device: torch.device) -> Callable[[Tensor], Tensor]:
    weight, bias = (torch.as_tensor(each, device=device) for each in model.checkpoint.norm(f"{smolvlm.VISION}.{name}"))
    return lambda tokens: F.layer_norm(tokens, weight.shape, weight, bias, model.vision.layer_norm_eps)
