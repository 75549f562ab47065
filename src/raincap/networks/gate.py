"""Whether restoring helps a photo, judged from the photo and from what the restorer makes of it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raincap.networks.restorer import GRID, Estimate
from raincap.weather.equation import invert

CLUES = 57
_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)


class Standardise(nn.Module):
    """Gives each input a mean of 0 and a spread of 1 over the training set."""

    mean: Tensor
    spread: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("spread", torch.ones(size))

    def fit(self, rows: Tensor) -> None:
        self.mean.copy_(rows.mean(0))
        self.spread.copy_(rows.std(0, correction=0) + 1e-2)

    def forward(self, rows: Tensor) -> Tensor:
        return ((rows - self.mean) / self.spread).clamp(-5, 5)


class Gate(nn.Module):
    """The restorer inverts Eq. 4. That rescues a photo which fits it, and only darkens most real ones."""

    def __init__(self) -> None:
        super().__init__()
        self.standardise = Standardise(CLUES)
        self.layers = nn.Sequential(nn.Linear(CLUES, 48), nn.GELU(), nn.Linear(48, 1))

    def forward(self, clues: Tensor) -> Tensor:
        """Logits [B] of clues [B, CLUES]."""
        return self.layers(self.standardise(clues))[:, 0]

    def judge(self, rainy: Tensor, light: Tensor, transmission: Tensor, streaks: Tensor) -> tuple[Tensor, Tensor]:
        """The chance [1] that restoring helps one photo, and the same as log-odds, which hide no error near 0 or 1."""
        estimate = Estimate(light, transmission, streaks, invert(rainy, streaks, transmission, light))
        log_odds = self(clues_of(rainy, estimate)[None])
        return log_odds.sigmoid(), log_odds


def clues_of(rainy: Tensor, estimate: Estimate) -> Tensor:
    """[CLUES] for one photo: how thick and even the veil is, how much is streaks, and what restoring changes."""
    restored, transmission = estimate.restored.clamp(0, 1), estimate.transmission
    streaks = estimate.streaks.mean(1, keepdim=True).abs()
    clues = [_quantiles(_log(each)) for each in (transmission, streaks, streaks * transmission)]
    light = F.adaptive_avg_pool2d(estimate.light, GRID)
    sizes = [(restored - rainy).abs().mean(), (restored - estimate.restored).abs().mean()]
    sizes += [light.mean(1).std(), light.std(1).mean()]
    clues += [_log(torch.stack(sizes)), light.mean((0, 2, 3))[::2]]
    for image in (rainy, restored):
        grey = image.mean(1, keepdim=True)
        clues += [_quantiles(grey), _quantiles(_log(image.std(1, keepdim=True)))[::2]]
        clues += [_grain(F.avg_pool2d(grey, scale, ceil_mode=True)) for scale in (1, 3)]
    return torch.cat(clues)


def _grain(grey: Tensor) -> Tensor:
    """The mean step between neighbours, and how much larger it is in each of four directions. Streaks have one."""
    steps = _log(torch.stack([(grey - grey.roll(by, (2, 3))).abs().mean() for by in ((0, 1), (1, 0), (1, 1), (1, -1))]))
    return torch.cat([steps.mean()[None], steps - steps.mean()])


def _quantiles(maps: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(maps, GRID).quantile(maps.new_tensor(_QUANTILES))


def _log(amplitude: Tensor) -> Tensor:
    return (amplitude + 1e-3).log()
