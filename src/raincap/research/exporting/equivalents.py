"""Operators that ONNX lacks, or that its runtimes disagree on, written with ones that they all have."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class Equivalents(TorchFunctionMode):
    """Inside it, each of those operators is replaced."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.avg_pool2d and len(args) == 2 and kwargs == {"ceil_mode": True}:
            return block_mean(*args)
        if func is F.interpolate and kwargs.get("mode") == "bilinear":
            return bilinear(args[0], kwargs["size"])
        return _REPLACEMENTS.get(func, func)(*args, **kwargs)


def adaptive_mean(maps: Tensor, size: int | tuple[int, int]) -> Tensor:
    """`adaptive_avg_pool2d` as two matrix products."""

    def cells(length: int, count: int) -> Tensor:
        cell, pixel = torch.arange(count)[:, None], torch.arange(length)
        return ((pixel + 1) * count > cell * length) & (pixel * count < (cell + 1) * length)

    rows, columns = (size, size) if isinstance(size, int) else size
    return _means(maps, cells(maps.shape[-2], rows), cells(maps.shape[-1], columns))


def block_mean(maps: Tensor, side: int) -> Tensor:
    """`avg_pool2d` with `ceil_mode`. Runtimes differ on what to divide a block at the edge by."""

    def cells(length: int) -> Tensor:
        return torch.arange(length) // side == torch.arange((length + side - 1) // side)[:, None]

    return maps if side == 1 else _means(maps, cells(maps.shape[-2]), cells(maps.shape[-1]))


def bilinear(maps: Tensor, size: tuple[int, int]) -> Tensor:
    """`interpolate`, with antialiasing where it shrinks."""

    def cells(length: int, count: int) -> Tensor:
        step = torch.full((), length) / torch.full((), count)
        away = torch.arange(length) + 0.5 - (torch.arange(count)[:, None] + 0.5) * step
        return (1 - away.abs() / step.clamp(min=1)).clamp(min=0)

    return _means(maps, cells(maps.shape[-2], size[0]), cells(maps.shape[-1], size[1]))


def quantiles(values: Tensor, shares: Tensor) -> Tensor:
    """`quantile` of all the values, by sorting them."""
    ranked, places = values.flatten().sort().values, shares * (values.numel() - 1)
    below, above = ranked[places.floor().long()], ranked[places.ceil().long()]
    return below + (above - below) * (places - places.floor())


def _means(maps: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`rows` and `columns` [cells, pixels] say how much each pixel counts in each cell."""
    down, across = (each.float() / each.float().sum(1, keepdim=True) for each in (rows, columns))
    return down @ maps @ across.T


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    F.adaptive_avg_pool2d: adaptive_mean,
    Tensor.quantile: quantiles,
}
