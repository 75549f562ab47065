"""Low-rank adapters (Hu et al., 2021), kept apart from the frozen layers so that one encoder serves as both."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_ROW_NORM = 3**-0.5  # of a new layer's weights, so that a refitted adapter learns as fast as a new one


class LowRank(nn.Module):
    """A correction to one linear layer. It starts at zero."""

    def __init__(self, inputs: int, outputs: int, rank: int, *, bias: bool = True) -> None:
        super().__init__()
        self.down = nn.Linear(inputs, rank, bias=False)
        self.up = nn.Linear(rank, outputs, bias)
        for parameter in self.up.parameters():
            nn.init.zeros_(parameter)

    def forward(self, inputs: Tensor, scale: float = 1.0) -> Tensor:
        return self.up(self.down(inputs)).mul_(scale)

    def matrix(self) -> Tensor:
        """What it adds to the layer's weight."""
        return (self.up.weight @ self.down.weight).detach()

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


def adapt_in_place(outputs: Tensor, inputs: Tensor, adapters: Sequence[LowRank], scale: float) -> Tensor:
    """Correct the outputs of layers that share `inputs` and lie side by side, in one pass over their memory."""
    hidden = F.linear(inputs, torch.cat([each.down.weight for each in adapters])).to(outputs.dtype)
    biases = torch.cat([each.up.bias for each in adapters])
    up = torch.cat([torch.block_diag(*(each.up.weight for each in adapters)), biases[:, None]], 1)
    rows = outputs.flatten(0, -2).addmm_(F.pad(hidden.flatten(0, -2), (0, 1), value=1), scale * up.T)
    return rows.view_as(outputs)


def carry_over(old: nn.Module, new: nn.Module, scale: float = 1.0) -> None:
    """Refit each of the `new` adapters to the `old` one of its name, if there is one."""
    olds = dict(old.named_modules())
    for name, adapter in new.named_modules():
        if isinstance(adapter, LowRank) and name in olds:
            adapter.refit(olds[name], scale)
