"""DETR in PyTorch, up to its decoder's states. It runs from its weight file, as transformers' own class needs timm."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raincap.model.detr import Convolution, DetrFiles


class Detr:
    def __init__(self, model: DetrFiles, device: torch.device) -> None:
        def module(layer: Convolution) -> nn.Module:
            outputs, inputs, side, _ = layer.weight.shape
            made = nn.Conv2d(inputs, outputs, side, layer.stride, layer.padding, device=device).requires_grad_(False)
            made.load_state_dict({"weight": torch.from_numpy(layer.weight), "bias": torch.from_numpy(layer.bias)})
            return made

        self.sizes, self.stem = model.sizes, module(model.stem())
        self.bottlenecks = [([*map(module, branch)], side and module(side)) for branch, side in model.bottlenecks()]
        names = [name for name in model.checkpoint.shapes if name.startswith("model.") and "backbone" not in name]
        self.weights = {
            name.removeprefix("model."): torch.from_numpy(model.checkpoint[name]).to(device) for name in names
        }

    def __call__(self, pixels: Tensor, positions: Tensor) -> Tensor:
        """[queries, D], of one photo."""
        memory = self._linear(self.resnet(pixels)[0].flatten(1).T, "input_projection")
        for number in range(self.sizes.encoder_layers):
            at, placed = f"encoder.layers.{number}", memory + positions
            memory = self._feed_forward(at, self._attend(f"{at}.self_attn", memory, placed, placed, memory))
        queries = self.weights["query_position_embeddings.weight"]
        states = torch.zeros_like(queries)
        for number in range(self.sizes.decoder_layers):
            at, placed = f"decoder.layers.{number}", states + queries
            states = self._attend(f"{at}.self_attn", states, placed, placed, states)
            states = self._attend(f"{at}.encoder_attn", states, states + queries, memory + positions, memory)
            states = self._feed_forward(at, states)
        return self._norm(states, "decoder.layernorm")

    def resnet(self, pixels: Tensor, seen: Callable[[Tensor], Tensor] = lambda maps: maps) -> Tensor:
        """Each array that the int8 graph needs a range for passes through `seen`, in that graph's order."""
        maps = F.max_pool2d(seen(self.stem(pixels).relu()), 3, 2, 1)
        for (first, second, third), shortcut in self.bottlenecks:
            change = seen(third(seen(second(seen(first(maps).relu())).relu())))
            maps = seen((change + (seen(shortcut(maps)) if shortcut else maps)).relu())
        return maps

    def _attend(self, at: str, tokens: Tensor, *asked: Tensor) -> Tensor:
        projected = (self._linear(rows, f"{at}.{part}_proj") for part, rows in zip("qkv", asked, strict=True))
        heads = (each.unflatten(1, (self.sizes.encoder_attention_heads, -1)).transpose(0, 1) for each in projected)
        attended = F.scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1)
        return self._norm(tokens + self._linear(attended, f"{at}.out_proj"), f"{at}_layer_norm")

    def _feed_forward(self, at: str, tokens: Tensor) -> Tensor:
        change = self._linear(self._linear(tokens, f"{at}.fc1").relu(), f"{at}.fc2")
        return self._norm(tokens + change, f"{at}.final_layer_norm")

    def _linear(self, rows: Tensor, name: str) -> Tensor:
        return F.linear(rows, self.weights[f"{name}.weight"].flatten(1), self.weights[f"{name}.bias"])

    def _norm(self, rows: Tensor, name: str) -> Tensor:
        return F.layer_norm(rows, rows.shape[-1:], self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])
