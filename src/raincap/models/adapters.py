"""Low-rank adapters (Hu et al., 2021), kept apart from the frozen layers so that one encoder serves as both."""

from torch import Tensor, nn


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
