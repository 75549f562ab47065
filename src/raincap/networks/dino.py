"""DINOv2 (Oquab et al., 2023), frozen, run from its weight file directly. transformers is the tests' reference."""

from pathlib import Path

import safetensors.torch
import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn import functional as F

_MEAN, _SPREAD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's


class Sizes(BaseModel):
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    patch_size: int
    layer_norm_eps: float = 1e-6


class Dino:
    """For square images of one side."""

    def __init__(self, folder: Path, side: int, device: torch.device) -> None:
        self.sizes = Sizes.model_validate_json((folder / "config.json").read_bytes())
        stored = safetensors.torch.load_file(folder / "model.safetensors")
        self.weights = {name: tensor.to(device, torch.float32) for name, tensor in stored.items()}
        positions = stored["embeddings.position_embeddings"][0].float()
        self.first = self.weights["embeddings.cls_token"] + positions[0].to(device)
        self.positions = _resampled(positions[1:], side // self.sizes.patch_size).to(device)

    def __call__(self, images: Tensor) -> list[Tensor]:
        """The tokens [B, 1 + patches, D] after each block, for images [B, 3, side, side] in 0..1."""
        mean, spread = (images.new_tensor(values).view(3, 1, 1) for values in (_MEAN, _SPREAD))
        patches = F.pixel_unshuffle((images - mean) / spread, self.sizes.patch_size).flatten(2).transpose(1, 2)
        tokens = self._linear("embeddings.patch_embeddings.projection", patches) + self.positions
        states = [torch.cat([self.first.expand(len(images), -1, -1), tokens], 1)]
        for number in range(self.sizes.num_hidden_layers):
            states.append(self._block(f"encoder.layer.{number}", states[-1]))
        return states[1:]

    def _block(self, block: str, tokens: Tensor) -> Tensor:
        normed = self._norm(f"{block}.norm1", tokens)
        query, key, value = (
            self._linear(f"{block}.attention.attention.{part}", normed)
            .unflatten(-1, (self.sizes.num_attention_heads, -1))
            .transpose(1, 2)
            for part in ("query", "key", "value")
        )
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        attended = self._linear(f"{block}.attention.output.dense", attended)
        tokens = tokens + self.weights[f"{block}.layer_scale1.lambda1"] * attended
        hidden = F.gelu(self._linear(f"{block}.mlp.fc1", self._norm(f"{block}.norm2", tokens)))
        return tokens + self.weights[f"{block}.layer_scale2.lambda1"] * self._linear(f"{block}.mlp.fc2", hidden)

    def _linear(self, name: str, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.weights[f"{name}.weight"].flatten(1), self.weights[f"{name}.bias"])

    def _norm(self, name: str, tokens: Tensor) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return F.layer_norm(tokens, weight.shape, weight, bias, self.sizes.layer_norm_eps)


def _resampled(positions: Tensor, side: int) -> Tensor:
    """A square grid of position embeddings [N, D] at another side."""
    grid = positions.T.unflatten(1, (round(len(positions) ** 0.5), -1))
    return F.interpolate(grid[None], (side, side), mode="bicubic")[0].flatten(1).T
