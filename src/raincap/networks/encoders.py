"""The ways from a photo to features: a restorer or none, then the target encoder or a source encoder."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from PIL import Image
from torch import Tensor, nn

from raincap.errors import UsageError
from raincap.facts import THRESHOLD
from raincap.model.confidence import is_blank
from raincap.model.folder import ModelFolder, StageName, fingerprint
from raincap.networks.backbone import Backbone
from raincap.networks.filters import normalise_contrast
from raincap.networks.gate import load_gate
from raincap.networks.pixels import enlarge, pooling_device, to_square, within
from raincap.networks.reader import Glance
from raincap.networks.restorer import Estimate, Restorer, build_restorer

_GPU_BATCH = 16

# Each method, and the stage that makes its weights. "normalised" is the baseline that learns nothing.
METHODS: dict[str, StageName | None] = {
    "plain": None,
    "normalised": None,
    "source": "source",
    "derained": "restorer",
    "matched": "match",
}


class MatchedEncoder(nn.Module):
    """The weights of the paper's proposed encoder: a restorer and a source encoder. NIC_S has no restorer."""

    def __init__(self, restorer: Restorer | None, source: nn.Module) -> None:
        super().__init__()
        self.restorer, self.source = restorer, source


@dataclass(frozen=True)
class Prepared:
    """A photo ready for the encoder."""

    pixels: Tensor  # [1, 3, side, side] in 0..1
    adapted: bool  # for the source encoder, not the target
    visibility: float | None = None  # the mean of the estimated T
    blank: bool = False  # There is nothing to see.
    restored: bool = False
    look: Tensor | None = None  # for the weather reader, if the model has one


@contextmanager
def _one_thread() -> Iterator[None]:
    """The restorer's last bits depend on the count of threads, and int8 can turn those into another caption."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Encoder:
    """One method of one model."""

    def __init__(
        self, folder: ModelFolder, backbone: Backbone, method: str, device: torch.device, glance: Glance | None = None
    ) -> None:
        stage = METHODS[require_method(folder, method)]
        self.glance = glance
        self.backbone, self.method, self.device = backbone, method, device
        self.clear_below = folder.manifest.clear_below if method == "matched" else 0.0
        self.restorer = build_restorer(folder.manifest.restorer) if stage in ("restorer", "match") else None
        self.source = backbone.new_source() if stage in ("source", "match") else None
        weights = self.restorer if self.source is None else MatchedEncoder(self.restorer, self.source)
        if stage and weights:
            folder.load_into(weights, stage)
            weights.to(device).eval()
        if self.restorer:
            self.restorer.to(pooling_device(device))
        self.gate = load_gate(folder, pooling_device(device)) if method == "matched" else None

    @torch.no_grad()
    @_one_thread()
    def prepare(self, photo: Image.Image, look: Tensor | None = None) -> Prepared:
        """`look` is the weather reader's look at the photo as it came, if that is known already."""
        prepared = self._restore(photo)
        if look is None and self.glance and not prepared.blank:
            look = self.glance(photo)
        return replace(prepared, look=look)

    def _restore(self, photo: Image.Image) -> Prepared:
        side = self.backbone.quick_size if self.source else self.backbone.input_size
        visibility, blank = None, is_blank(photo)
        if self.restorer or self.method == "normalised":
            rainy = within(photo, side).to(pooling_device(self.device))
            if self.restorer is None:
                return Prepared(enlarge(normalise_contrast(rainy), side), adapted=False, blank=blank)
            estimate = self.restorer(rainy)
            restored, visibility = estimate.restored.clamp(0, 1), estimate.transmission.mean().item()
            if self._helps(rainy, estimate):
                return Prepared(enlarge(restored, side), self.source is not None, visibility, blank, restored=True)
        adapted = self.method == "source" or self.gate is not None
        return Prepared(to_square(photo, side).to(self.device), adapted, visibility, blank)

    def _helps(self, rainy: Tensor, estimate: Estimate) -> bool:
        if self.gate:
            return self.gate.chance(rainy, estimate) >= THRESHOLD
        return bool((estimate.restored.clamp(0, 1) - rainy).abs().mean() >= self.clear_below)

    @torch.no_grad()
    def encode(self, prepared: Prepared) -> Tensor:
        """Features [1, L, D]."""
        pixels = prepared.pixels.to(self.device)
        if self.source and not prepared.adapted:
            return self.backbone.encode_clear(pixels)
        return self.backbone.encode(pixels, self.source)

    def encode_all(self, photos: Sequence[Prepared]) -> Tensor:
        """Features [B, L, D]. On a CPU one photo at a time is as fast as a batch, and needs less memory."""
        size = 1 if self.device.type == "cpu" else _GPU_BATCH
        features: dict[int, Tensor] = {}
        for adapted in (False, True):
            alike = [number for number, photo in enumerate(photos) if photo.adapted == adapted]
            for start in range(0, len(alike), size):
                batch = alike[start : start + size]
                pixels = torch.cat([photos[number].pixels for number in batch])
                features.update(zip(batch, self.encode(Prepared(pixels, adapted)), strict=True))
        return torch.stack([features[number] for number in range(len(photos))])

    def key(self, prepared: Prepared) -> str:
        """Equal for two calls of `encode` only if their features are."""
        encoder = self.backbone.encoder_id + (self.backbone.source_id if self.source else "")
        encoder += self._weights_id if prepared.adapted else ""
        return hashlib.sha256(encoder.encode() + prepared.pixels.cpu().numpy().tobytes()).hexdigest()

    @cached_property
    def _weights_id(self) -> str:
        return fingerprint(self.source) if self.source else ""


def available_methods(folder: ModelFolder) -> list[str]:
    return [method for method, stage in METHODS.items() if stage is None or folder.has(stage)]


def require_method(folder: ModelFolder, method: str) -> str:
    if method not in available_methods(folder):
        why = f"Its {METHODS[method]} stage is not trained. " if method in METHODS else ""
        raise UsageError(
            f"{folder.path} has no method '{method}'. {why}Choose from: {', '.join(available_methods(folder))}."
        )
    return method
