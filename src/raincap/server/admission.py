"""The bounds on memory: so many requests, of so many bytes, checked before a body is read."""

import asyncio
import math

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raincap.server.problems import problem
from raincap.server.service import Service


class Admission:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self.app, self.service, self.settings = app, service, service.settings
        self._held = 0
        service.metrics.held.set_function(lambda: self._held)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":  # No other route reads a body, and health must answer under any load.
            await self.app(scope, receive, send)
        elif int(Headers(scope=scope).get("content-length", 0)) > self.settings.max_body:
            await self._too_large()(scope, receive, send)
        elif self._held >= self.settings.queue:
            wait = min(max(math.ceil(self.service.worker.seconds_a_batch), 1), 30)
            busy = problem(503, f"The server is busy. Try again in {wait} s.", {"Retry-After": str(wait)})
            await busy(scope, receive, send)
        else:
            self._held += 1
            try:
                await self._admit(scope, receive, send)
            finally:
                self._held -= 1

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        messages: list[Message] = []

        async def replay() -> Message:
            return messages.pop() if messages else await receive()

        await (await self._read(receive, messages) or self.app)(scope, replay, send)

    async def _read(self, receive: Receive, messages: list[Message]) -> Response | None:
        """Put the whole body in `messages`, or return why not. A chunked body has announced no length."""
        body, more = bytearray(), True
        try:
            async with asyncio.timeout(self.settings.upload_seconds):  # Or a stalled upload keeps its place forever.
                while more:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return problem(499, "The client hung up.")
                    body += message.get("body", b"")
                    more = message.get("more_body", False)
                    if len(body) > self.settings.max_body:
                        return self._too_large()
        except TimeoutError:
            return problem(408, f"The upload took over {self.settings.upload_seconds:g} s.", {"Connection": "close"})
        messages.append({"type": "http.request", "body": bytes(body)})
        return None

    def _too_large(self) -> Response:
        return problem(413, f"The request is larger than this server's limit of {self.settings.max_body / 1e6:g} MB.")
