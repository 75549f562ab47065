"""The layers around every route of any server: they count answers, admit callers and bound memory."""

import asyncio
import math
import mimetypes
import secrets
import time
from collections.abc import Callable, Collection, Coroutine, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raincap import __version__
from raincap.server.failures import explain_failures, problem
from raincap.server.options import Guards, is_loopback
from raincap.server.prometheus import Metrics

STATIC = Path(__file__).with_name("static")

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_MOST_VALUES = 20_000
_PUBLIC = ("/", "/docs", "/openapi.json", "/health")


def guarded_app(
    routers: Iterable[APIRouter], guards: Guards, metrics: Metrics, retry_after: Callable[[], float] = lambda: 1
) -> FastAPI:
    """These routes and the pages' files. `retry_after` gives the seconds in which a full queue should have room."""
    counted = set[str]()
    cors = Middleware(
        CORSMiddleware,
        allow_origins=guards.cors,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["Retry-After"],
    )
    app = FastAPI(
        title="raincap",
        summary="Says what is in a photo taken in bad weather.",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        # Newer FastAPIs export to OpenTelemetry if the environment says so. Older ones ignore this.
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
        middleware=[
            Middleware(Outgoing, metrics, counted),
            *([cors] if guards.cors else []),
            Middleware(Access, guards),
            Middleware(Admission, guards, metrics, retry_after),
        ],
    )
    for router in routers:
        app.include_router(router)
    mimetypes.add_type("text/javascript", ".js")  # Windows may say text/plain, which browsers refuse for a module.
    app.mount("/static", StaticFiles(directory=STATIC))
    explain_failures(app)

    schema = app.openapi()  # FastAPI keeps this object, and serves it.
    counted.update(schema["paths"])
    if guards.api_key is not None:
        schema.setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"key": []}]
    return app


class BoundedJson(APIRoute):
    """A route that counts a body's values before it parses them: two bytes of JSON can take a hundred as objects."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def counting(request: Request) -> Response:
            if sum(map((await request.body()).count, b",[{")) > _MOST_VALUES:
                return problem(413, f"The JSON has over {_MOST_VALUES:,} values, counting the commas in its text.")
            return await handle(request)

        return counting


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

    def __init__(self, app: ASGIApp, guards: Guards) -> None:
        self.app, self.guards = app, guards

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self.app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, reading = Headers(scope=scope), scope["method"] in ("GET", "HEAD")
        if self.guards.on_loopback and not self._is_our_name(headers.get("host", "")):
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
        return is_loopback(name) or name in map(str.lower, self.guards.allowed_hosts)

    def _is_welcome_page(self, headers: Headers) -> bool:
        """CORS only hides the answer: a form from another site would still be worked on."""
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if "*" in self.guards.cors or origin in self.guards.cors:
            return True
        if site is not None:
            return site in ("same-origin", "none")
        return origin is None or origin.partition("://")[2] == headers.get("host")

    def _has_key(self, headers: Headers) -> bool:
        if self.guards.api_key is None:
            return True
        scheme, _, key = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(key.strip().encode(), self.guards.api_key.encode())


class Admission:
    """So many requests, of so many bytes, checked before a body is read."""

    def __init__(self, app: ASGIApp, guards: Guards, metrics: Metrics, retry_after: Callable[[], float]) -> None:
        self.app, self.guards, self.retry_after = app, guards, retry_after
        self._held = 0
        metrics.held.set_function(lambda: self._held)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":  # No other route reads a body, and health must answer under any load.
            await self.app(scope, receive, send)
        elif int(Headers(scope=scope).get("content-length", 0)) > self.guards.max_body:
            await self._too_large()(scope, receive, send)
        elif self._held >= self.guards.queue:
            wait = min(max(math.ceil(self.retry_after()), 1), 30)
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
            async with asyncio.timeout(self.guards.upload_seconds):  # Or a stalled upload keeps its place forever.
                while more:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return problem(499, "The client hung up.")
                    body += message.get("body", b"")
                    more = message.get("more_body", False)
                    if len(body) > self.guards.max_body:
                        return self._too_large()
        except TimeoutError:
            return problem(408, f"The upload took over {self.guards.upload_seconds:g} s.", {"Connection": "close"})
        messages.append({"type": "http.request", "body": bytes(body)})
        return None

    def _too_large(self) -> Response:
        return problem(413, f"The request is larger than this server's limit of {self.guards.max_body / 1e6:g} MB.")
