"""Captioning: load a model, then ask it about photos."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, overload

import torch
from PIL import Image

from raincap.errors import ImageError, UsageError
from raincap.media.images import ImageSource, load_image
from raincap.models.backbone import load_backbone
from raincap.models.encoders import Encoder, available_methods
from raincap.models.folder import ModelFolder
from raincap.models.pixels import find_device


@dataclass(frozen=True)
class Caption:
    text: str
    method: str
    visibility: float | None = None
    """The estimated share of the scene's light that reached the camera, 0 to 1. None if no restorer ran."""

    def __str__(self) -> str:
        return self.text


class Captioner:
    """Says what is in photos. Get one from `raincap.load`."""

    def __init__(self, folder: ModelFolder, device: torch.device) -> None:
        self.folder, self.device = folder, device
        self.backbone = load_backbone(folder).to(device)
        self._encoders: dict[str, Encoder] = {}

    @property
    def methods(self) -> list[str]:
        """The methods that this model has weights for."""
        return available_methods(self.folder)

    def encoder(self, method: str) -> Encoder:
        if method not in self._encoders:
            self._encoders[method] = Encoder(self.folder, self.backbone, method, self.device)
        return self._encoders[method]

    @overload
    def caption(self, images: ImageSource, *, method: str = ..., batch_size: int = ...) -> Caption: ...  # type: ignore[overload-overlap]

    @overload
    def caption(self, images: Iterable[ImageSource], *, method: str = ..., batch_size: int = ...) -> list[Caption]: ...

    def caption(self, images: Any, *, method: str = "matched", batch_size: int = 16) -> Caption | list[Caption]:
        """Caption a path, bytes, a PIL image or an array; or many of them, for a list of captions.

        Raises ImageError if one cannot be read. `stream` goes on past it instead.
        """
        captions = []
        for result in self.stream(images, method=method, batch_size=batch_size):
            if isinstance(result, ImageError):
                raise result
            captions.append(result)
        return captions[0] if _is_one(images) else captions

    def stream(
        self, images: Iterable[ImageSource], *, method: str = "matched", batch_size: int = 16
    ) -> Iterator[Caption | ImageError]:
        """Yield a caption, or the reason that there is none, for each image in order. Holds one batch at a time."""
        if batch_size < 1:
            raise UsageError(f"batch_size must be at least 1, not {batch_size}.")
        encoder = self.encoder(method)
        remaining: Iterator[Any] = iter([images] if _is_one(images) else images)
        batches = iter(lambda: self._caption_batch(islice(remaining, batch_size), encoder), [])
        return (result for batch in batches for result in batch)

    def _caption_batch(self, images: Iterable[ImageSource], encoder: Encoder) -> list[Caption | ImageError]:
        features = []
        outcomes: list[float | ImageError | None] = []
        for image in images:
            try:
                prepared = encoder.prepare(load_image(image))
            except ImageError as error:
                outcomes.append(error)
            else:
                features.append(encoder.encode(prepared))
                outcomes.append(prepared.visibility)
        texts = iter(self.backbone.decode(torch.cat(features)) if features else [])
        return [
            outcome if isinstance(outcome, ImageError) else Caption(next(texts), encoder.method, outcome)
            for outcome in outcomes
        ]


def load(model: str | Path = "default", *, device: str = "auto") -> Captioner:
    """Load a packaged model by name, or a model folder. The backbone is downloaded on first use."""
    return Captioner(ModelFolder.find(model), find_device(device))


def _is_one(images: Any) -> bool:
    if hasattr(images, "ndim"):  # A stack of images has four axes, and an array of paths has one.
        return images.ndim not in (1, 4)
    single = isinstance(images, str | bytes | bytearray | memoryview | os.PathLike | Image.Image)
    return single or hasattr(images, "read") or not isinstance(images, Iterable)
