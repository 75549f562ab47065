"""Captioning: load a model, then ask it about photos."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, overload

import torch
from PIL import Image
from torch import Tensor

from raincap.errors import ImageError, UsageError, enough_memory
from raincap.media.images import ImageSource, describe, load_image
from raincap.model import confidence as trust
from raincap.model.caption import Caption
from raincap.model.folder import ModelFolder
from raincap.model.sentences import Request, Sentence, first_sentence
from raincap.networks.backbone import load_backbone
from raincap.networks.encoders import Encoder, Prepared, available_methods
from raincap.networks.pixels import find_device
from raincap.networks.reader import Glance, Reader, load_reader
from raincap.speeds import SPEEDS, Speed
from raincap.wording import compose

_MOST_WORKERS = 4  # Each holds a decoded photo, which may be large.


class Captioner:
    """Says what is in photos. Get one from `raincap.load`, and use it from one thread at a time."""

    glance: Glance | None
    reader: Reader | None

    def __init__(self, folder: ModelFolder, device: torch.device, speed: Speed = "balanced") -> None:
        self.folder, self.device, self.speed = folder, device, speed
        self.backbone = load_backbone(folder, speed).to(device)
        self.glance, self.reader = load_reader(folder, device)
        self._encoders: dict[str, Encoder] = {}

    @property
    def methods(self) -> list[str]:
        """The methods that this model has weights for."""
        return available_methods(self.folder)

    def encoder(self, method: str) -> Encoder:
        if method not in self._encoders:
            self._encoders[method] = Encoder(self.folder, self.backbone, method, self.device, self.glance)
        return self._encoders[method]

    @overload
    def caption(  # type: ignore[overload-overlap]
        self,
        images: ImageSource,
        *,
        method: str = ...,
        batch_size: int | None = ...,
        prompt: str | None = ...,
        detail: bool = ...,
    ) -> Caption: ...

    @overload
    def caption(
        self,
        images: Iterable[ImageSource],
        *,
        method: str = ...,
        batch_size: int | None = ...,
        prompt: str | None = ...,
        detail: bool = ...,
    ) -> list[Caption]: ...

    def caption(
        self,
        images: Any,
        *,
        method: str = "matched",
        batch_size: int | None = None,
        prompt: str | None = None,
        detail: bool = False,
    ) -> Caption | list[Caption]:
        """Caption a path, bytes, a PIL image or an array; or many of them, for a list of captions.

        `prompt` asks a question about each photo instead, and `detail` asks for several sentences.
        Raises ImageError if a photo cannot be read. `stream` goes on past it instead.
        """
        captions = []
        for result in self.stream(images, method=method, batch_size=batch_size, prompt=prompt, detail=detail):
            if isinstance(result, ImageError):
                raise result
            captions.append(result)
        return captions[0] if _is_one(images) else captions

    def stream(
        self,
        images: Iterable[ImageSource],
        *,
        method: str = "matched",
        batch_size: int | None = None,
        prompt: str | None = None,
        detail: bool = False,
    ) -> Iterator[Caption | ImageError]:
        """Yield a caption, or the reason that there is none, for each image in order.

        Holds one batch at a time: by default 16 photos on a CPU, and 64 on a GPU.
        """
        size = batch_size if batch_size is not None else 16 if self.device.type == "cpu" else 64
        if size < 1:
            raise UsageError(f"batch_size must be at least 1, not {size}.")
        encoder, request = self.encoder(method), Request(prompt, detail).understood()
        remaining: Iterator[Any] = iter([images] if _is_one(images) else images)
        batches = iter(lambda: self._caption_batch(islice(remaining, size), encoder, request), [])
        return (result for batch in batches for result in batch)

    def ask(self, image: ImageSource, prompts: Sequence[str | None], *, method: str = "matched") -> list[Caption]:
        """A result for each prompt about one photo, which is encoded only once. None asks for the caption."""
        encoder, requests = self.encoder(method), [Request(prompt).understood() for prompt in prompts]
        with enough_memory(describe(image), "caption it"):
            prepared = encoder.prepare(load_image(image, at_least=self.backbone.input_size))
            features = torch.empty(0) if prepared.blank else encoder.encode(prepared)[0]
            return self.answer(prepared, features, requests, method)

    def answer(self, photo: Prepared, features: Tensor, requests: Sequence[Request], method: str) -> list[Caption]:
        """`ask`, for a photo whose features [L, D] are known. Its yes-or-no questions share one pass of the decoder."""
        if photo.blank:
            return [Caption.of(None, method, photo.visibility) for _ in requests]
        questions = [request.question for request in requests if request.question]
        answers = iter(self.backbone.answer(features, questions) if questions else [])
        said = (
            next(answers) if each.question else self.backbone.describe(features[None], each)[0] for each in requests
        )
        return [
            self.result(sentence, photo, features, each, method) for sentence, each in zip(said, requests, strict=True)
        ]

    def result(
        self, sentence: Sentence | None, photo: Prepared, features: Tensor, request: Request, method: str
    ) -> Caption:
        """What the decoder said of one photo, with what the weather reader makes of it."""
        caption = Caption.of(sentence, method, photo.visibility)
        if sentence is None or self.reader is None or photo.look is None:
            return caption
        reading = self.reader.read(photo.look, features[None])
        if request.tag:
            caption = Caption.of(Sentence.answer(reading.chance_of(request.tag)), method, photo.visibility)
        elif request.prompt is None:
            first, rest = first_sentence(sentence.text)
            scene, text = compose(first, reading)
            confidence = trust.confidence(sentence, reading, self.folder.manifest.confidence)
            caption = replace(caption, text=text + rest, scene=scene, confidence=confidence)
        return replace(caption, weather=reading.weather, tags=dict(reading.tags))

    def _caption_batch(
        self, images: Iterable[ImageSource], encoder: Encoder, request: Request
    ) -> list[Caption | ImageError]:
        return self._describe_within_memory(_prepare_all(images, encoder), encoder, request)

    def _describe_within_memory(
        self, named: list[tuple[str, Prepared | ImageError]], encoder: Encoder, request: Request
    ) -> list[Caption | ImageError]:
        """A batch that does not fit is halved, down to single photos."""
        if not named:
            return []
        try:
            with enough_memory(named[0][0], "caption it"):
                return self._describe_all([outcome for _, outcome in named], encoder, request)
        except ImageError as error:
            if len(named) == 1:
                return [error]
        halves = named[: len(named) // 2], named[len(named) // 2 :]
        return [result for half in halves for result in self._describe_within_memory(half, encoder, request)]

    def _describe_all(
        self, outcomes: list[Prepared | ImageError], encoder: Encoder, request: Request
    ) -> list[Caption | ImageError]:
        seen = [outcome for outcome in outcomes if isinstance(outcome, Prepared) and not outcome.blank]
        features = encoder.encode_all(seen) if seen else torch.empty(0)
        said = zip(self.backbone.describe(features, request) if seen else [], seen, features, strict=True)
        results = (self.result(*each, request, encoder.method) for each in said)

        def finish(photo: Prepared) -> Caption:
            return Caption.of(None, encoder.method, photo.visibility) if photo.blank else next(results)

        return [each if isinstance(each, ImageError) else finish(each) for each in outcomes]


def load(model: str | Path = "default", *, device: str = "auto", speed: str = "balanced") -> Captioner:
    """Load a packaged model by name, or a model folder. The backbone is downloaded on first use.

    `speed` is "accurate", "balanced", "fast" or "fastest".
    """
    for known in SPEEDS:
        if speed == known:
            return Captioner(ModelFolder.find(model), find_device(device), known)
    raise UsageError(f"There is no speed '{speed}'. Choose from: {', '.join(SPEEDS)}.")


def _prepare_all(images: Iterable[ImageSource], encoder: Encoder) -> list[tuple[str, Prepared | ImageError]]:
    """Read and restore a few photos at a time, each on a thread of its own. Each comes after its name."""

    def read(image: ImageSource) -> Image.Image | ImageError:
        try:
            return load_image(image, at_least=encoder.backbone.input_size)
        except ImageError as error:
            return error

    def prepare(name: str, photo: Image.Image | ImageError) -> tuple[str, Prepared | ImageError]:
        try:
            with enough_memory(name, "caption it"):
                return name, photo if isinstance(photo, ImageError) else encoder.prepare(photo)
        except ImageError as error:
            return name, error

    threads, started = torch.get_num_threads(), []
    workers = min(threads, _MOST_WORKERS)
    try:
        with ThreadPoolExecutor(workers) as pool:
            for image in images:  # Read here, as the caller may reuse this array or file for its next image.
                started.append(pool.submit(prepare, describe(image), read(image)))
                wait(started[:-workers])
    finally:
        torch.set_num_threads(threads)  # A worker may have left its own count as the default for new threads.
    return [each.result() for each in started]


def _is_one(images: Any) -> bool:
    if hasattr(images, "ndim"):  # A stack of images has four axes, and an array of paths has one.
        return images.ndim not in (1, 4)
    single = isinstance(images, str | bytes | bytearray | memoryview | os.PathLike | Image.Image)
    return single or hasattr(images, "read") or not isinstance(images, Iterable)
