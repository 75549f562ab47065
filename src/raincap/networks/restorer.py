"""The initial reconstruction subnetwork (IRS, section 4.3): three U-Nets that estimate A, T and S."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raincap.model.settings import RestorerSettings
from raincap.networks.tensor_filters import GRID, gaussian, resize, split_layers
from raincap.networks.unets import Pix2PixUNet, ResidualUNet
from raincap.weather.equation import invert, unveil

_LEAST_LOG_T = -5.0  # Below this T, the whole scene is less than two grey levels of an 8-bit photo.


@dataclass(frozen=True)
class Window:
    """A square of a photo. Training saves work by restoring only that much."""

    top: int
    left: int
    side: int

    def cut(self, images: Tensor) -> Tensor:
        return images[..., self.top : self.top + self.side, self.left : self.left + self.side]


@dataclass(frozen=True)
class Estimate:
    light: Tensor  # A [B, 3, H, W]
    transmission: Tensor  # T [B, 1, H, W]
    streaks: Tensor  # S [B, 3, H, W]
    restored: Tensor  # Ĵ [B, 3, H, W], not clipped


class Restorer(nn.Module):
    def layers(self, rainy: Tensor, window: Window | None) -> tuple[Tensor, Tensor, Tensor]:
        """A, T and S inside the window."""
        raise NotImplementedError

    def forward(self, rainy: Tensor, window: Window | None = None) -> Estimate:
        """Eq. 9: estimate A, T and S of `rainy` [B, 3, H, W], and invert the rain with them."""
        light, transmission, streaks = self.layers(rainy, window)
        return Estimate(light, transmission, streaks, invert(_cut(rainy, window), streaks, transmission, light))

    def outputs(self, rainy: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Ĵ clipped to 0..1, A, T and S: what an engine gives."""
        estimate = self(rainy)
        return estimate.restored.clamp(0, 1), estimate.light, estimate.transmission, estimate.streaks


class Pix2PixRestorer(Restorer):
    """As the paper has it: three networks that know nothing of each other."""

    def __init__(self, settings: RestorerSettings) -> None:
        super().__init__()
        self.light = Pix2PixUNet(3, 3, settings.light, instance_norm=settings.instance_norm)
        self.transmission = Pix2PixUNet(6, 1, settings.transmission, instance_norm=settings.instance_norm)
        self.streaks = Pix2PixUNet(3, 3, settings.streaks, instance_norm=settings.instance_norm)
        self.multiple = 2 ** max(map(len, (settings.light, settings.transmission, settings.streaks)))

    def layers(self, rainy: Tensor, window: Window | None) -> tuple[Tensor, Tensor, Tensor]:
        rainy = _cut(rainy, window)
        # Eq. 8 multiplies an error in A or T by up to 1/T, so half precision's rounding would drown the scene.
        with torch.autocast(rainy.device.type, enabled=False):
            base, detail = split_layers(_pad(rainy, self.multiple))
            light = self.light(base).sigmoid()
            transmission = F.logsigmoid(self.transmission(torch.cat([base, detail], 1))).clamp(min=_LEAST_LOG_T).exp()
            streaks = self.streaks(detail).tanh()
        return _trim(light, rainy), _trim(transmission, rainy), _trim(streaks, rainy)


class CascadeRestorer(Restorer):
    """Estimates T, then A, then S, each from the photo as the earlier estimates have restored it.

    Eq. 8 divides by T, so with T = 0.02 an error in A grows 50 times. Here every network works in
    units of the restored photo instead, where an error stays its own size.
    """

    def __init__(self, settings: RestorerSettings) -> None:
        super().__init__()
        self.transmission = ResidualUNet(16, 1, settings.transmission, whole_photo=True)
        self.light = ResidualUNet(10, 4, settings.light, whole_photo=True)
        self.streaks = ResidualUNet(4 * 7, 4 * 3, settings.streaks, whole_photo=False)
        self.multiple = 2 ** len(settings.streaks)

    def layers(self, rainy: Tensor, window: Window | None) -> tuple[Tensor, Tensor, Tensor]:
        with torch.autocast(rainy.device.type, enabled=False):  # Half precision cannot see through the veil.
            base, detail = split_layers(rainy)
            coarse = F.adaptive_avg_pool2d(rainy, GRID)
            clues = _contrast_clues(coarse, F.adaptive_avg_pool2d(base, GRID), detail)
        log_t = _LEAST_LOG_T * torch.sigmoid(2 * self.transmission(clues) - 0.7)
        maps = _cut(resize(torch.cat([log_t, *self._veil(coarse, log_t)], 1), rainy.shape[-2:]), window)
        log_t, level, shift = maps.split([1, 3, 3], 1)
        transmission = log_t.exp()
        # This A moves the restored photo by about `shift`, and by nothing where T is 1.
        light = level - shift * transmission / (1.1 - transmission)

        unveiled = unveil(_cut(rainy, window), transmission, light)
        bounded = unveiled.clamp(-0.5, 1.5)
        seen = torch.cat([2 * bounded - 1, (4 * _cut(detail, window) / transmission).clamp(-3, 3), log_t / 2], 1)
        streaks = F.pixel_shuffle(self.streaks(F.pixel_unshuffle(_pad(seen, self.multiple), 2)), 2)
        return light, transmission, 0.25 * _trim(streaks, seen) + unveiled - bounded

    def _veil(self, coarse: Tensor, log_t: Tensor) -> tuple[Tensor, Tensor]:
        """The colour of the haziest parts nearby, which is nearly A, and the A-net's correction to it."""
        with torch.autocast(coarse.device.type, enabled=False):
            haziness = (-2 * log_t.detach()).exp()
            level = gaussian(haziness * coarse, 6) / gaussian(haziness, 6)
            overall = (haziness * coarse).sum((2, 3), keepdim=True) / haziness.sum((2, 3), keepdim=True)
        gain = (-log_t).exp()
        near, far = (gain * (coarse - level)).clamp(-2, 2), (gain * (level - overall)).tanh()
        shift, trust = self.light(torch.cat([2 * near, 2 * far, 4 * level - 2, log_t / 2], 1)).split([3, 1], 1)
        return level, 0.5 * shift + (0.5 + trust) * far


def build_restorer(settings: RestorerSettings) -> Restorer:
    restorer = (CascadeRestorer if settings.design == "cascade" else Pix2PixRestorer)(settings)
    return restorer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _contrast_clues(coarse: Tensor, base: Tensor, detail: Tensor) -> Tensor:
    """T scales contrast and colour, so it shows in their logarithms. 16 channels at the grid's size."""

    def level(amplitude: Tensor) -> Tensor:
        return (amplitude + 1e-3).log() / 1.5 + 2.5

    clues = [4 * base - 2]
    for sigma in (1.5, 6):
        centred = coarse - gaussian(coarse, sigma)
        contrast = gaussian(centred.square().mean(1, keepdim=True), sigma).sqrt()
        clues += [centred / (contrast + 2e-3), level(contrast)]
    grey = detail.mean(1, keepdim=True)
    edges = torch.cat([grey, grey - grey.roll(1, 2), grey - grey.roll(1, 3)], 1).abs()
    colour = coarse - coarse.mean(1, keepdim=True)
    unusual_colour = colour - colour.mean((2, 3), keepdim=True)
    clues += [level(F.adaptive_avg_pool2d(edges, GRID))]
    clues += [level(tint.abs().mean(1, keepdim=True)) for tint in (colour, unusual_colour)]
    return torch.cat(clues, 1)


def _cut(images: Tensor, window: Window | None) -> Tensor:
    return images if window is None else window.cut(images)


def _pad(images: Tensor, multiple: int) -> Tensor:
    down, across = -images.shape[-2] % multiple, -images.shape[-1] % multiple
    return F.pad(images, (0, across, 0, down), mode="replicate") if down or across else images


def _trim(padded: Tensor, like: Tensor) -> Tensor:
    return padded[..., : like.shape[-2], : like.shape[-1]]
