"""The models as the routes see them: ask, and await the answer."""

import asyncio
import io
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from fastapi import Depends, HTTPException, Request
from PIL import Image

from raincap.errors import ImageError, UsageError
from raincap.media.images import load_image
from raincap.server.metrics import Metrics
from raincap.server.settings import Settings
from raincap.server.worker import Ask, Result, Worker

if TYPE_CHECKING:
    from raincap.captioner import Caption, Captioner
    from raincap.derainer import Derainer


@dataclass(frozen=True)
class Photo:
    """The bytes as they were sent. The captioner decodes them itself, as it does a file for the command."""

    name: str
    content: bytes


class Service:
    def __init__(self, captioner: "Captioner", derainer: "Derainer | None", settings: Settings) -> None:
        self.settings, self.derainer, self.methods = settings, derainer, captioner.methods
        self.metrics = Metrics()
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

    async def caption(self, request: Request, photo: Photo, ask: Ask) -> "Caption":
        if ask.method not in self.methods:
            raise UsageError(f"This model has no method '{ask.method}'. Choose from: {', '.join(self.methods)}.")
        return await self._run(request, photo, lambda: self.worker.caption(photo.content, ask))

    async def redraw(self, request: Request, photo: Photo, change: Callable[[bytes], Image.Image]) -> bytes:
        """A PNG of what `change` makes of the photo."""
        return await self._run(request, photo, lambda: self.worker.call(lambda: _png(change(photo.content))))

    async def _run(self, request: Request, photo: Photo, start: Callable[[], Future[Result]]) -> Result:
        # A bad image hears so at once, and takes no place in a batch.
        fault = await _unless_abandoned(request, self._checker.submit(_fault, photo.content))
        if fault is None:
            try:
                return await _unless_abandoned(request, start())
            except ImageError as error:
                fault = str(error)
        raise HTTPException(400, f"{photo.name}: {fault.removeprefix('<bytes>: ')}")


async def _unless_abandoned(request: Request, future: Future[Result]) -> Result:
    answer = asyncio.wrap_future(future)
    # With the body read, a disconnect is all that can come.
    hung_up: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answer, hung_up], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise HTTPException(499, "The client hung up.")
        return answer.result()
    finally:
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
