"""Frozen layers, and low-rank adapters (Hu et al., 2021), kept apart so that one encoder serves as both."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raincap.model.weight_files import Layer

Adapters = Mapping[str, Callable[[Tensor], Tensor]]

_ROW_NORM = 3**-0.5  # of a new layer's weights, so that a refitted adapter learns as fast as a new one


def quickest_type(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float16


class Frozen:
    """A linear layer that takes and gives float32, whatever it multiplies in. Gradients reach only its input.

    In mixed precision it gives that precision's type, and keeps its weights in it, which PyTorch would cast anew.
    """

    def __init__(self, layer: Layer, device: torch.device, dtype: torch.dtype = torch.float32, name: str = "") -> None:
        self.name = name  # of its adapter
        weight, bias = layer
        self.weight = torch.as_tensor(weight, dtype=dtype, device=device)
        self.bias = None if bias is None else torch.as_tensor(bias, dtype=dtype, device=device)
        self._cast: dict[torch.dtype, Tensor] = {}

    def __call__(self, inputs: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(device := inputs.device.type):
            return F.linear(inputs.to(self.weight.dtype), self.weight, self.bias).float()
        if (mixed := torch.get_autocast_dtype(device)) not in self._cast:
            self._cast[mixed] = self.weight.to(mixed)
        return F.linear(inputs, self._cast[mixed], self.bias)

    def adapted(self, inputs: Tensor, adapters: Adapters) -> Tensor:
        return self(inputs) + adapters[self.name](inputs) if self.name in adapters else self(inputs)


class LowRank(nn.Module):
    """A correction to one linear layer. It starts at zero."""

    def __init__(self, inputs: int, outputs: int, rank: int, *, bias: bool = True) -> None:
        super().__init__()
        self.down = nn.Linear(inputs, rank, bias=False)
        self.up = nn.Linear(rank, outputs, bias)
        for parameter in self.up.parameters():
            nn.init.zeros_(parameter)

    def forward(self, inputs: Tensor, scale: float = 1.0) -> Tensor:
        return self.up(self.down(inputs)) if scale == 1 else self.up(self.down(inputs)).mul_(scale)

    @torch.no_grad()
    def refit(self, other: "LowRank", scale: float) -> None:
        """Become the nearest that this rank allows to `scale` times `other` (Eckart and Young, 1936)."""
        basis, triangle = torch.linalg.qr(other.up.weight)
        left, values, right = torch.linalg.svd(triangle @ other.down.weight, full_matrices=False)
        rank = min(self.down.out_features, len(values))
        self.down.weight[:rank] = _ROW_NORM * right[:rank]
        self.up.weight.zero_()[:, :rank] = (basis @ left * values)[:, :rank] * scale / _ROW_NORM
        if self.up.bias is not None:
            self.up.bias.copy_(scale * other.up.bias)


def carry_over(old: nn.Module, new: nn.Module, scale: float = 1.0) -> None:
    """Refit each of the `new` adapters to the `old` one of its name, if there is one."""
    olds = dict(old.named_modules())
    for name, adapter in new.named_modules():
        if isinstance(adapter, LowRank) and name in olds:
            adapter.refit(olds[name], scale)
