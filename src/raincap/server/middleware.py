"""The layers around every route: they count answers, admit callers, bound memory, and give each failure one shape."""

import asyncio
import math
import secrets
import time
from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import urlsplit

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raincap.errors import NotInstalledError, UsageError, one_line
from raincap.server.options import Settings, is_loopback
from raincap.server.service import Service
from raincap.server.worker import Metrics

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_PUBLIC = ("/", "/docs", "/openapi.json", "/health")


class Cause(BaseModel):
    message: str
    type: str


class Problem(BaseModel):
    error: Cause


DOCUMENTED: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Problem, "description": "The request is wrong, and `error.message` says how."},
    503: {"model": Problem, "description": "The queue is full. Try again after `Retry-After` seconds."},
}


def problem(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    """In OpenAI's shape, so that their clients show the cause."""
    cause = Cause(message=one_line(message), type="server_error" if status >= 500 else "invalid_request_error")
    return Response(Problem(error=cause).model_dump_json(), status, headers, "application/json")


def explain_failures(app: FastAPI) -> None:
    for kind in (HTTPException, RequestValidationError, ValidationError, UsageError, NotInstalledError, Exception):
        app.add_exception_handler(kind, explain)


async def explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return problem(error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError | ValidationError):
        first = error.errors()[0]  # Never its input, which may be megabytes of image.
        if first["loc"] == ("body",) and "json" not in request.headers.get("content-type", "").lower():
            return problem(400, "Send the body as JSON, with the header 'Content-Type: application/json'.")
        place = ".".join(str(step) for step in first["loc"] if step != "query")
        return problem(400, f"{place[:200] or 'body'}: {first['msg']}")
    if isinstance(error, UsageError):
        return problem(400, str(error))
    if isinstance(error, NotInstalledError):
        return problem(501, str(error))
    # uvicorn logs the error and drops the connection, so the client must not send on it again.
    return problem(500, "The server failed on this request. Its log has the cause.", {"Connection": "close"})


class Outgoing:
    """Counts every answer, and tells browsers to load nothing from elsewhere."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Collection[str]) -> None:
        self.app, self.metrics, self.routes = app, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope["path"] if scope["path"] in self.routes else "other"  # Callers must not invent labels.
        status, started = 500, time.monotonic()

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        try:
            await self.app(scope, receive, sending)
        finally:
            self.metrics.requests.labels(route, status).inc()
            self.metrics.seconds.labels(route).observe(time.monotonic() - started)


class Access:
    """Who may call. Any page that the user has open can send requests to loopback, so that is not enough."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self.app, self.settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self.app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, reading = Headers(scope=scope), scope["method"] in ("GET", "HEAD")
        if self.settings.on_loopback and not self._is_our_name(headers.get("host", "")):
            return problem(403, "This server answers only to localhost. Start it with --allow-host NAME to add a name.")
        if not reading and not self._is_welcome_page(headers):
            return problem(403, "Pages of other sites may not call this server. Start it with --cors ORIGIN for one.")
        public = reading and (scope["path"] in _PUBLIC or scope["path"].startswith("/static/"))
        if not public and not self._has_key(headers):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            return problem(401, message, {"WWW-Authenticate": "Bearer"})
        return None

    def _is_our_name(self, host: str) -> bool:
        """A site can point its own name at 127.0.0.1, and its pages then count as this server's."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        return is_loopback(name) or name in map(str.lower, self.settings.allowed_hosts)

    def _is_welcome_page(self, headers: Headers) -> bool:
        """CORS only hides the answer: a form from another site would still be worked on."""
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if "*" in self.settings.cors or origin in self.settings.cors:
            return True
        if site is not None:
            return site in ("same-origin", "none")
        return origin is None or origin.partition("://")[2] == headers.get("host")

    def _has_key(self, headers: Headers) -> bool:
        if self.settings.api_key is None:
            return True
        scheme, _, key = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(
            key.strip().encode(), self.settings.api_key.encode()
        )


class Admission:
    """So many requests, of so many bytes, checked before a body is read."""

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
