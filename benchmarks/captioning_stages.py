"""Each stage's time and arithmetic, taken while raincap captions a folder.

Operations are the multiplications and additions of convolutions, linear layers and attention: each layer's
sizes, times the pixels or tokens that reach it. So merged tokens and finished captions are not counted.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from raincap.networks.encoders import Encoder
from raincap.networks.linear import Linear
from torch import nn
from torch.nn import functional as F

from raincap import captioner
from raincap.networks.smolvlm import backbone
from raincap.networks.smolvlm.language import Language

STAGES = {
    "reading": (captioner, "load_image"),
    "restorer": (captioner, "_prepare_all"),
    "encoder": (Encoder, "encode_all"),
    "prompt": (Language, "read"),
    "generation": (backbone, "search"),
}
# For each number that a call gives, the products that were summed to make it.
PRODUCTS: dict[tuple[Any, str], Callable[..., int]] = {
    (Linear, "__call__"): lambda layer, *_: layer.inputs,
    (nn.Linear, "forward"): lambda layer, *_: layer.in_features,
    (nn.Conv2d, "forward"): lambda layer, *_: layer.weight.numel() // layer.out_channels,
    (F, "scaled_dot_product_attention"): lambda query, key, *_: 2 * key.shape[-2],  # the scores, then the values
}


@dataclass
class Total:
    seconds: float = 0.0
    operations: int = 0


@contextmanager
def metered() -> Iterator[dict[str, Total]]:
    totals = {name: Total() for name in STAGES}
    counted = Total()

    def timing(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            started, before = time.perf_counter(), counted.operations
            result = function(*arguments, **keywords)
            totals[name].seconds += time.perf_counter() - started
            if name != "reading":  # It runs beside the restorer, whose time includes it.
                totals[name].operations += counted.operations - before
            return result

        return call

    def counting(products: Callable[..., int], function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            result = function(*arguments, **keywords)
            counted.operations += 2 * products(*arguments) * result.numel()
            return result

        return call

    with ExitStack() as patches:
        for name, place in STAGES.items():
            patches.enter_context(patch.object(*place, timing(name, getattr(*place))))
        for place, products in PRODUCTS.items():
            patches.enter_context(patch.object(*place, counting(products, getattr(*place))))
        yield totals


def matrix_speed(side: int = 1536, repeats: int = 6) -> float:
    """Operations a second of the quickest of some float32 products."""
    left, right, product = torch.rand(3, side, side)
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        torch.mm(left, right, out=product)
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds)
