"""DETR in PyTorch, up to its decoder's states. It runs from its weight file, as transformers' own class needs timm."""

from collections.abc import Callable
from copy import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raincap.model.detr import Convolution, DetrFiles, adapter_of
from raincap.networks.adapters import LowRank


def new_adapters(model: DetrFiles, rank: int) -> nn.ModuleDict:
    """Untrained, they change nothing."""
    return nn.ModuleDict({adapter_of(name): LowRank(*size, rank) for name, size in model.sites().items()})


class Detr:
    def __init__(self, model: DetrFiles, device: torch.device) -> None:
        self.sizes, self.sites = model.sizes, model.sites()
        self.stem, self.bottlenecks = model.stem(), list(model.bottlenecks())
        arrays = {name: model.checkpoint[name] for name in model.checkpoint.shapes if "backbone" not in name}
        layers = {name: model.linear(name) for name in self.sites if "backbone" not in name}
        convolutions = [self.stem, *(each for branch, side in self.bottlenecks for each in (*branch, side) if each)]
        layers |= {each.name: (each.weight, each.bias) for each in convolutions}
        for name, (weight, bias) in layers.items():
            arrays |= {f"{name}.weight": weight, f"{name}.bias": bias}  # type: ignore[dict-item]
        self.weights = {name.removeprefix("model."): torch.from_numpy(each).to(device) for name, each in arrays.items()}

    def adapted(self, adapters: nn.ModuleDict) -> "Detr":
        """A copy with adapters that are being trained."""
        other = copy(self)
        other.weights = weights = dict(self.weights)
        with torch.autocast(next(adapters.parameters()).device.type, enabled=False):
            for site in self.sites:
                at, (down, up) = site.removeprefix("model."), adapters[adapter_of(site)].children()
                weight = weights[f"{at}.weight"]
                weights[f"{at}.weight"] = weight + (up.weight @ down.weight).view_as(weight)  # type: ignore[operator]
                weights[f"{at}.bias"] = weights[f"{at}.bias"] + up.bias  # type: ignore[operator]
        return other

    def __call__(self, pixels: Tensor, positions: Tensor) -> Tensor:
        """[B, queries, D]."""
        memory = self._linear(self.resnet(pixels).flatten(2).mT, "input_projection")
        for number in range(self.sizes.encoder_layers):
            at, placed = f"encoder.layers.{number}", memory + positions
            memory = self._feed_forward(at, self._attend(f"{at}.self_attn", memory, placed, placed, memory))
        queries = self.weights["query_position_embeddings.weight"]
        states = queries.new_zeros(len(pixels), *queries.shape)
        for number in range(self.sizes.decoder_layers):
            at, placed = f"decoder.layers.{number}", states + queries
            states = self._attend(f"{at}.self_attn", states, placed, placed, states)
            states = self._attend(f"{at}.encoder_attn", states, states + queries, memory + positions, memory)
            states = self._feed_forward(at, states)
        return self._norm(states, "decoder.layernorm")

    def heads(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of DETR's own classes, of which the last is no object; and the boxes' corners."""
        with torch.autocast(states.device.type, enabled=False):
            states = rows = states.float()
            for layer in range(3):
                rows = self._linear(rows.relu() if layer else rows, f"bbox_predictor.layers.{layer}")
            centres, sizes = rows.sigmoid().chunk(2, -1)
            boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], -1)
            return self._linear(states, "class_labels_classifier"), boxes

    def resnet(self, pixels: Tensor, seen: Callable[[Tensor], Tensor] = lambda maps: maps) -> Tensor:
        """Each array that the int8 graph needs a range for passes through `seen`, in that graph's order."""
        maps = F.max_pool2d(seen(self._convolve(pixels, self.stem).relu()), 3, 2, 1)
        for (first, second, third), shortcut in self.bottlenecks:
            change = seen(self._convolve(seen(self._convolve(maps, first).relu()), second).relu())
            change = seen(self._convolve(change, third))
            maps = seen((change + (seen(self._convolve(maps, shortcut)) if shortcut else maps)).relu())
        return maps

    def _convolve(self, maps: Tensor, layer: Convolution) -> Tensor:
        at = layer.name.removeprefix("model.")
        return F.conv2d(maps, self.weights[f"{at}.weight"], self.weights[f"{at}.bias"], layer.stride, layer.padding)

    def _attend(self, at: str, tokens: Tensor, *asked: Tensor) -> Tensor:
        projected = (self._linear(rows, f"{at}.{part}_proj") for part, rows in zip("qkv", asked, strict=True))
        heads = (each.unflatten(2, (self.sizes.encoder_attention_heads, -1)).transpose(1, 2) for each in projected)
        attended = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return self._norm(tokens + self._linear(attended, f"{at}.out_proj"), f"{at}_layer_norm")

    def _feed_forward(self, at: str, tokens: Tensor) -> Tensor:
        change = self._linear(self._linear(tokens, f"{at}.fc1").relu(), f"{at}.fc2")
        return self._norm(tokens + change, f"{at}.final_layer_norm")

    def _linear(self, rows: Tensor, name: str) -> Tensor:
        return F.linear(rows, self.weights[f"{name}.weight"].flatten(1), self.weights[f"{name}.bias"])

    def _norm(self, rows: Tensor, name: str) -> Tensor:
        return F.layer_norm(rows, rows.shape[-1:], self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])
