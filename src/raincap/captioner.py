"""From a photo to its caption: read, restore, encode, decode, read the weather, and compose."""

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
from raincap.engines.methods import Method, Prepared, available_methods, look_at
from raincap.errors import ImageError, UsageError, enough_memory
from raincap.media.images import ImageSource, describe, load_image
from raincap.model.choices import CPU_BATCH, GPU_BATCH, SPEEDS, Speed, choose
from raincap.model.confidence import confidence
from raincap.model.folder import ModelFolder
from raincap.model.reader import WeatherReader
from raincap.model.result import Caption
from raincap.model.sentences import Request, Sentence, first_sentence
from raincap.model.wording import compose

_MOST_WORKERS = 4  # Each holds a decoded photo, which may be large.
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Seen:
    """What is known of a photo before its encoder runs."""

    photo: Prepared
    look: np.ndarray | None  # the weather reader's, if the model has one and the frame is not blank


def load(
    model: str | Path = "default", *, device: str = "auto", speed: str = "balanced", engine: str = "auto"
) -> "Captioner":
    """Load a packaged model by name, or a model folder. The backbone is downloaded on first use.

    `speed` is "accurate", "balanced", "fast" or "fastest". `engine` is "onnx", "torch" or "auto".
    """
    return Captioner(ModelFolder.find(model), device, choose("speed", speed, SPEEDS), engine)


class Captioner:
    """Says what is in photos. Get one from `raincap.load`, and use it from one thread at a time."""

    def __init__(self, folder: ModelFolder, device: str, speed: Speed = "balanced", engine: str = "auto") -> None:
        self.folder, self.speed = folder, speed
        self.engine = open_engine(folder, engine, device, speed)
        self.input_size = self.engine.sides.target
        self.reader = WeatherReader(folder, self.engine.dino.look_size) if folder.has("reader") else None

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
                return [Caption.of(None, method, seen.photo.visibility) for _ in requests]
            (features,) = way.encode([seen.photo])
            questions = [request.question for request in requests if request.question]
            answers = iter(self.engine.answer(features, questions) if questions else [])  # These share one pass.
            results = []
            for request in requests:
                relay = self._relay(on_text, seen, features, request) if on_text and len(requests) == 1 else None
                said = next(answers) if request.question else self.engine.describe(features[None], request, relay)[0]
                results.append(self.result(said, seen, features, request, method))
            return results

    def read(self, image: ImageSource) -> Image.Image:
        """A large JPEG is decoded at a smaller scale."""
        return load_image(image, at_least=self.input_size)

    def see(self, photo: Image.Image, method: Method) -> Seen:
        """Restore the photo for the encoder. The weather reader looks at it as it came."""
        prepared = method.prepare(photo)
        return Seen(prepared, look_at(self.engine, photo) if self.reader and not prepared.blank else None)

    def result(self, said: Sentence | None, seen: Seen, features: np.ndarray, request: Request, method: str) -> Caption:
        """What the decoder said of one photo, with what the weather reader makes of it."""
        caption = Caption.of(said, method, seen.photo.visibility)
        if said is None or self.reader is None or seen.look is None:
            return caption
        reading = self.reader.read(seen.look, features)
        if request.tag:
            caption = Caption.of(Sentence.answer(reading.chance_of(request.tag)), method, seen.photo.visibility)
        elif request.prompt is None:
            first, rest = first_sentence(said.text)
            scene, text = compose(first, reading)
            sureness = confidence(said, reading, self.folder.manifest.confidence)
            caption = replace(caption, text=text + rest, scene=scene, confidence=sureness)
        return replace(caption, weather=reading.weather, tags=dict(reading.tags))

    def _relay(
        self, on_text: Callable[[str], None], seen: Seen, features: np.ndarray, request: Request
    ) -> Callable[[str], None]:
        """Turns the decoder's text so far into new pieces of the result's."""
        sent = 0

        def relay(so_far: str) -> None:
            nonlocal sent
            if request.prompt is None:  # The weather goes into the first sentence, so that must be whole.
                whole = first_sentence(so_far)[1] or so_far.endswith((".", "!", "?"))
                so_far = self.result(Sentence(so_far), seen, features, request, "").text if whole else ""
            if len(so_far) > sent:
                on_text(so_far[sent:])
                sent = len(so_far)

        return relay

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
        said = zip(self.engine.describe(features, request) if seen else [], seen, features, strict=True)
        results = (self.result(*each, request, method.name) for each in said)

        def finish(each: Seen) -> Caption:
            return Caption.of(None, method.name, each.photo.visibility) if each.photo.blank else next(results)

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
