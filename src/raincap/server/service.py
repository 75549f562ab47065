"""The models as the routes see them: ask, and await the answer."""

import asyncio
import io
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
from fastapi import Depends, HTTPException, Request
from PIL import Image

from raincap.captioner import Captioner
from raincap.derainer import Derainer
from raincap.errors import ImageError, UsageError
from raincap.media.images import load_image
from raincap.model.request import Request as Asked
from raincap.model.result import Caption
from raincap.outputs.rows import rounded
from raincap.server import events
from raincap.server.options import Settings
from raincap.server.prometheus import Metrics
from raincap.server.worker import Ask, Outcome, Worker

OnText = Callable[[str], Any]

# A library's own words, which mean nothing to whoever sent the photo.
_DECODER_WORDS = re.compile(r"(?:(?<=cut off)|(?<=decoder)) \(.*\)$", re.DOTALL)


@dataclass(frozen=True)
class Photo:
    """The bytes as they were sent. The captioner decodes them itself, as it does a file for the command."""

    name: str
    content: bytes


class Service:
    def __init__(self, captioner: Captioner, derainer: Derainer | None, settings: Settings) -> None:
        self.settings, self.derainer, self.methods = settings, derainer, captioner.methods
        self.metrics = Metrics()
        self.unanswered = 0  # requests that wait for the checker or the worker
        self._captioner = captioner
        self.worker = Worker(captioner, settings.batch_size, self.metrics)
        self.metrics.waiting.set_function(lambda: self.worker.waiting)
        self._checker = ThreadPoolExecutor(1, "raincap-checker")  # One, because a decoded photo can be 360 MB.

    def warm(self) -> None:
        """Caption a made-up photo. Networks are read on first use, and a blank frame would not reach them."""
        patches = Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8))
        photo = _png(patches.resize((128, 128), Image.Resampling.BICUBIC))
        self.worker.caption(photo, Ask(self.settings.method)).result()

    def close(self) -> None:
        self._checker.shutdown()
        self.worker.close()

    async def caption(self, request: Request, photo: Photo, ask: Ask) -> Caption:
        if ask.method not in self.methods:
            raise UsageError(f"This model has no method '{ask.method}'. Choose from: {', '.join(self.methods)}.")
        return rounded(await self._run(request, photo, lambda: self.worker.caption(photo.content, ask)))

    async def ask(
        self,
        request: Request,
        photos: Sequence[Photo],
        method: str,
        prompts: Sequence[str | None],
        on_text: OnText | None = None,
    ) -> dict[str | None, Caption]:
        """A result for each prompt, about one photo or the frames of one event. None asks for the caption.

        `on_text` gets the pieces of an open answer about one photo as they come, on the worker's thread.
        """
        asked = [Asked(prompt) for prompt in prompts]  # A bad prompt is refused before it waits its turn.
        if len(photos) == len(prompts) == 1:
            # A beam search knows a caption's first word only with its last, so that may as well share a batch.
            if not on_text or asked[0].is_yes_or_no or asked[0].understood() == Asked():
                return {prompts[0]: await self.caption(request, photos[0], Ask(method, asked[0]))}
            alone = partial(self._captioner.ask, photos[0].content, prompts, method=method, on_text=on_text)
            return {prompts[0]: rounded((await self._run(request, photos[0], lambda: self.worker.call(alone)))[0])}
        deadline, contents = time.monotonic() + self.settings.frames_seconds, [photo.content for photo in photos]
        chosen = await self._wait(request, self._checker.submit(events.choose, contents))

        def look() -> dict[str | None, Caption]:
            seen = {}
            for place in chosen:
                seen[place] = [rounded(each) for each in self._captioner.ask(contents[place], prompts, method=method)]
                if time.monotonic() >= deadline:
                    break
            by_prompt = zip(*(seen[place] for place in sorted(seen)), strict=True)
            return {prompt: events.join(prompt, results) for prompt, results in zip(prompts, by_prompt, strict=True)}

        return await self._run(request, photos[chosen[0]], lambda: self.worker.call(look))

    async def redraw(self, request: Request, photo: Photo, change: Callable[[bytes], Image.Image]) -> bytes:
        """A PNG of what `change` makes of the photo."""
        return await self._run(request, photo, lambda: self.worker.call(lambda: _png(change(photo.content))))

    async def _run(self, request: Request, photo: Photo, start: Callable[[], Future[Outcome]]) -> Outcome:
        # A bad image hears so at once, and takes no place in a batch.
        fault = await self._wait(request, self._checker.submit(_fault, photo.content))
        if fault is None:
            try:
                return await self._wait(request, start())
            except ImageError as error:
                fault = str(error)
        raise HTTPException(400, f"{photo.name}: {_DECODER_WORDS.sub('', fault.removeprefix('<bytes>: '))}")

    async def _wait(self, request: Request, future: Future[Outcome]) -> Outcome:
        """The work is cancelled if the client hangs up first."""
        answer = asyncio.wrap_future(future)
        # With the body read, a disconnect is all that can come.
        hung_up: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        self.unanswered += 1
        try:
            await asyncio.wait([answer, hung_up], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise HTTPException(499, "The client hung up.")
            return answer.result()
        finally:
            self.unanswered -= 1
            answer.cancel()
            hung_up.cancel()


def _fault(content: bytes) -> str | None:
    """Returned as text: an exception in a future makes a cycle, which keeps the upload until a full collection."""
    try:
        load_image(content, at_least=1)
    except ImageError as error:
        return str(error)
    return None


def _png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


async def _service_of(request: Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service_of)]
