"""The two kinds of U-Net that a restorer is built from."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)
        nn.init.zeros_(self.second.weight)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.second(F.relu(self.first(maps), inplace=True))


class ResidualUNet(nn.Module):
    """A small U-Net that starts out predicting zero. Sides must be multiples of 2^(levels − 1)."""

    def __init__(self, inputs: int, outputs: int, widths: Sequence[int], *, whole_photo: bool) -> None:
        super().__init__()
        self.stem = nn.Conv2d(inputs, widths[0], 3, padding=1)
        self.encode = nn.ModuleList(_Residual(width) for width in widths)
        self.down = nn.ModuleList(nn.Conv2d(fine, coarse, 2, 2) for fine, coarse in pairwise(widths))
        self.up = nn.ModuleList(nn.Conv2d(coarse, 4 * fine, 1) for fine, coarse in pairwise(widths))
        self.decode = nn.ModuleList(_Residual(width) for width in widths[:-1])
        self.context = nn.Conv2d(2 * widths[-1], widths[-1], 1) if whole_photo else None
        self.head = nn.Conv2d(widths[0], outputs, 3, padding=1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, maps: Tensor) -> Tensor:
        skips = [self.encode[0](self.stem(maps.contiguous(memory_format=torch.channels_last)))]
        for level, down in enumerate(self.down, 1):
            skips.append(self.encode[level](down(skips[-1])))
        maps = skips.pop()
        if self.context is not None:
            summary = torch.cat([maps.mean((2, 3), keepdim=True), maps.amax((2, 3), keepdim=True)], 1)
            maps = maps + self.context(summary)
        for level in reversed(range(len(skips))):
            maps = self.decode[level](skips[level] + F.pixel_shuffle(self.up[level](maps), 2))
        return self.head(maps).float()


class Pix2PixUNet(nn.Module):
    """The generator of Isola et al., which the paper uses. Sides must be multiples of 2^levels."""

    def __init__(self, inputs: int, outputs: int, widths: Sequence[int], *, instance_norm: bool) -> None:
        super().__init__()
        norm = nn.GroupNorm if instance_norm else nn.Identity
        self.down = nn.ModuleList([nn.Conv2d(inputs, widths[0], 4, 2, 1)])
        self.up = nn.ModuleList([nn.Sequential(nn.ReLU(), nn.ConvTranspose2d(2 * widths[0], outputs, 4, 2, 1))])
        for level, (fine, coarse) in enumerate(pairwise(widths), 2):
            innermost = level == len(widths)
            after = nn.Identity() if innermost else norm(coarse, coarse)
            self.down.append(nn.Sequential(nn.LeakyReLU(0.2), nn.Conv2d(fine, coarse, 4, 2, 1), after))
            grow = nn.ConvTranspose2d(coarse if innermost else 2 * coarse, fine, 4, 2, 1)
            self.up.append(nn.Sequential(nn.ReLU(), grow, norm(fine, fine)))

    def forward(self, maps: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            maps = down(maps)
            skips.append(maps)
        maps = self.up[-1](skips.pop())
        for level in reversed(range(len(skips))):
            maps = self.up[level](torch.cat([maps, skips[level]], 1))
        return maps.float()
