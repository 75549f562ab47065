"""Attention over many tokens, on a CPU that multiplies bfloat16."""

import torch
from torch import Tensor


def attend_in_bfloat16(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `scaled_dot_product_attention` on [B, heads, T, size], where `bias` has one number for each key.

    PyTorch's fused kernel is no faster in bfloat16 than in float32. One head at a time, the scores stay in the cache.
    """
    key = key - key.mean(-2, keepdim=True)  # The same attention, from smaller scores that lose less in rounding.
    heads = (each.bfloat16().flatten(0, 1) for each in (query * query.shape[-1] ** -0.5, key, value))
    offset = None if bias is None else bias.flatten().bfloat16()
    attended = [
        torch.nn.functional.linear(queries, keys, offset).softmax(-1) @ values
        for queries, keys, values in zip(*heads, strict=True)
    ]
    return torch.stack(attended).unflatten(0, query.shape[:2]).float()
