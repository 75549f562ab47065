"""From a photo to its caption: read, restore, find the objects, read the weather, encode, decode, and compose."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np
from PIL import Image

from raincap.engines import open_engine
from raincap.engines.methods import Method, Prepared, available_methods, embed, embed_for_reader
from raincap.engines.responses import blank, respond, respond_to_batch
from raincap.errors import ImageError, UsageError, enough_memory
from raincap.facts import THINGS, Facts, Findings, Object
from raincap.media.images import ImageSource, describe, load_image
from raincap.model.choices import CPU_BATCH, GPU_BATCH, SPEEDS, Speed, choose
from raincap.model.detector import Detector, with_second_opinion
from raincap.model.folder import ModelFolder
from raincap.model.pixels import is_blank
from raincap.model.reader import WeatherReader
from raincap.model.request import Request
from raincap.model.result import Caption

_MOST_WORKERS = 4  # Each holds a decoded photo, which may be large.
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Seen:
    """What is known of a photo before its encoder runs."""

    photo: Prepared
    embedding: np.ndarray | None  # the weather reader's, if the model has one and the frame is not blank
    findings: Findings | None = None  # the detector's, likewise


def load(
    model: str | Path = "default", *, device: str = "auto", speed: str = "balanced", engine: str = "auto"
) -> "Captioner":
    """Load the packaged model "default" or "large", or a model folder. The backbone is downloaded on first use.

    `speed` is "accurate", "balanced", "fast" or "fastest". `engine` is "onnx", "torch" or "auto".
    """
    return Captioner(ModelFolder.find(model), device, choose("speed", speed, SPEEDS), engine)


class Captioner:
    """Says what is in photos. Get one from `raincap.load`, and use it from one thread at a time.

    Only the parts for a camera, such as `find`, may run beside another thread's caption.
    """

    def __init__(self, folder: ModelFolder, device: str, speed: Speed = "balanced", engine: str = "auto") -> None:
        self.folder, self.speed = folder, speed
        self.engine = open_engine(folder, engine, device, speed)
        self.input_size = self.engine.sides.target
        self.reader = WeatherReader(folder, self.engine.dino.embedding_size) if folder.has("reader") else None
        self.detector = Detector(folder, self.engine.detr) if folder.has("detector") else None

    @property
    def methods(self) -> list[str]:
        """The methods that this model has weights for."""
        return available_methods(self.folder)

    # The path of one photo.

    def ask(
        self,
        image: ImageSource,
        prompts: Sequence[str | Request | None],
        *,
        method: str = "matched",
        on_text: Callable[[str], None] | None = None,
    ) -> list[Caption]:
        """A result for each prompt about one photo, which is encoded only once. None asks for the caption.

        With one prompt, `on_text` is given each piece of a long answer as soon as it is final.
        """
        way = Method(self.engine, method)
        requests = [(each if isinstance(each, Request) else Request(each)).understood() for each in prompts]
        with enough_memory(describe(image), "caption it"):
            seen = self.see(self.read(image), way)
            if seen.photo.blank:
                return [blank(method) for _ in requests]
            (features,) = way.encode([seen.photo])
            facts = self.facts(seen, features)
            return respond(self.engine, features, facts, requests, method, on_text if len(requests) == 1 else None)

    def read(self, image: ImageSource) -> Image.Image:
        """A large JPEG is decoded at a smaller scale."""
        return load_image(image, at_least=self.input_size)

    def see(self, photo: Image.Image, method: Method, embedding: np.ndarray | None = None) -> Seen:
        """Restore the photo for the encoder and the detector. The reader sees it as it came."""
        prepared = method.prepare(photo)
        if prepared.blank:
            return Seen(prepared, None)
        if self.reader and embedding is None:
            embedding = embed_for_reader(self.engine, photo)
        return Seen(prepared, embedding, self._findings(photo, prepared, method))

    def _findings(
        self, photo: Image.Image, prepared: Prepared | None, way: Method, side: int | None = None
    ) -> Findings | None:
        if self.detector is None:
            return None
        return self.detector.find(self.engine.detr_states(way.for_detector(photo, prepared, side)))

    def facts(self, seen: Seen, features: np.ndarray) -> Facts:
        """What the reader and the detector make of a photo. The objects decide the tags of things."""
        facts = self.reader.read(seen.embedding, features) if self.reader and seen.embedding is not None else Facts({})
        if not (self.reader and self.folder.manifest.reader.surroundings):
            facts = replace(facts, visibility=seen.photo.visibility)
        if seen.photo.hidden and facts.holds("rain"):
            facts = replace(facts, strength=3)
        if seen.findings is None:
            return facts
        findings = Findings([], {}) if facts.graphic else seen.findings
        if not seen.photo.restored:  # In heavy rain the reader cannot see things.
            findings = with_second_opinion(findings, facts.evident)
        return replace(
            facts, tags={**facts.tags, **{tag: findings.chance_of(tag) for tag in THINGS}}, findings=findings
        )

    # Parts of that path, for a camera that must look often.

    def find(self, image: ImageSource, *, method: str = "matched", side: int | None = None) -> list[Object]:
        """The detector's objects alone. It sees the photo with the area of a square of this `side`, if given."""
        if self.detector is None:
            raise UsageError(f"{self.folder.path} has no detector. Run `raincap train detector` first.")
        way, photo = Method(self.engine, method), self.read(image)
        prepared = None if method == "plain" else way.prepare(photo)
        findings = None if is_blank(photo) else self._findings(photo, prepared, way, side)
        return findings.objects if findings else []

    def alters(self, image: ImageSource, *, method: str = "matched") -> bool:
        """Whether the method changes this photo for the detector. If not, `plain` finds the same things sooner."""
        way = Method(self.engine, method)
        return way.alters(way.prepare(self.read(image)))

    def read_weather(self, image: ImageSource) -> Facts:
        """The weather, night and the visibility alone. A blank frame, or a model with no reader, gives no tags."""
        photo = self.read(image)
        if self.reader is None or is_blank(photo):
            return Facts({})
        return self.reader.read(embed_for_reader(self.engine, photo), None)

    def embed(self, image: ImageSource) -> np.ndarray:
        """A vector that is alike for pictures that look alike."""
        return embed(self.engine, self.read(image))[0]

    # Many photos, a batch at a time.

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

        Holds one batch at a time: by default 8 photos on a CPU, and 64 on a GPU.
        """
        size = batch_size if batch_size is not None else CPU_BATCH if self.engine.on_cpu else GPU_BATCH
        if size < 1:
            raise UsageError(f"batch_size must be at least 1, not {size}.")
        way, request = Method(self.engine, method), Request(prompt, detail).understood()
        remaining: Iterator[Any] = iter([images] if _is_one(images) else images)
        batches = iter(lambda: self._caption_batch(self._see_all(islice(remaining, size), way), way, request), [])
        return (result for batch in batches for result in batch)

    def _see_all(self, images: Iterable[ImageSource], method: Method) -> list[tuple[str, Seen | ImageError]]:
        """Restore a few photos at a time, each on a thread of its own. Each comes after its name."""

        def see(name: str, photo: Image.Image | ImageError) -> tuple[str, Seen | ImageError]:
            return name, photo if isinstance(photo, ImageError) else _attempt(name, lambda: self.see(photo, method))

        workers, started = min(self.engine.threads, _MOST_WORKERS), []
        with ThreadPoolExecutor(workers) as pool:
            for image in images:  # Read here, as the caller may reuse this array or file for its next image.
                name = describe(image)
                started.append(pool.submit(see, name, _attempt(name, partial(self.read, image))))
                wait(started[:-workers])
        return [each.result() for each in started]

    def _caption_batch(
        self, named: list[tuple[str, Seen | ImageError]], method: Method, request: Request
    ) -> list[Caption | ImageError]:
        """A batch that does not fit in memory is halved, down to single photos."""
        if not named:
            return []
        results = _attempt(named[0][0], lambda: self._caption_all([each for _, each in named], method, request))
        if not isinstance(results, ImageError):
            return results
        if len(named) == 1:
            return [results]
        halves = named[: len(named) // 2], named[len(named) // 2 :]
        return [result for half in halves for result in self._caption_batch(half, method, request)]

    def _caption_all(
        self, outcomes: list[Seen | ImageError], method: Method, request: Request
    ) -> list[Caption | ImageError]:
        seen = [each for each in outcomes if isinstance(each, Seen) and not each.photo.blank]
        features: np.ndarray = method.encode([each.photo for each in seen]) if seen else np.empty(0)
        facts = [self.facts(*each) for each in zip(seen, features, strict=True)]
        results = iter(respond_to_batch(self.engine, features, facts, request, method.name) if seen else [])

        def finish(each: Seen) -> Caption:
            return blank(method.name) if each.photo.blank else next(results)

        return [each if isinstance(each, ImageError) else finish(each) for each in outcomes]


def _attempt(name: str, work: Callable[[], _Result]) -> _Result | ImageError:
    """A photo that cannot be read, or does not fit in memory, costs only itself."""
    try:
        with enough_memory(name, "caption it"):
            return work()
    except ImageError as error:
        return error


def _is_one(images: Any) -> bool:
    if hasattr(images, "ndim"):  # A stack of images has four axes, and an array of paths has one.
        return images.ndim not in (1, 4)
    single = isinstance(images, str | bytes | bytearray | memoryview | os.PathLike | Image.Image)
    return single or hasattr(images, "read") or not isinstance(images, Iterable)
