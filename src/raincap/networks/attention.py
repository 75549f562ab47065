"""Attention, where PyTorch's own is slow or fails."""

import torch
from torch import Tensor


def attend_in_groups(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """As `scaled_dot_product_attention` on [B, heads, T, size], where several heads share their keys and values."""
    if query.is_mps:  # There PyTorch 2.6 ignores `enable_gqa`, and Metal ends the process.
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)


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
