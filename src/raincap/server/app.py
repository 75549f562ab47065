"""The server put together from its routes and layers, and how it starts and stops."""

import asyncio
import mimetypes
import signal
import socket
import threading
import time
from contextlib import closing

import uvicorn
from fastapi import FastAPI
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.staticfiles import StaticFiles

from raincap import __version__
from raincap.captioner import Captioner
from raincap.derainer import Derainer
from raincap.errors import RaincapError, report
from raincap.server import chat, site, uploads
from raincap.server.middleware import Access, Admission, Outgoing, explain_failures
from raincap.server.options import Settings
from raincap.server.service import Service


def create_app(service: Service) -> FastAPI:
    settings, counted = service.settings, set[str]()
    cors = Middleware(
        CORSMiddleware,
        allow_origins=settings.cors,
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
            Middleware(Outgoing, service.metrics, counted),
            *([cors] if settings.cors else []),
            Middleware(Access, settings),
            Middleware(Admission, service),
        ],
    )
    app.state.service = service
    for router in (uploads.router, chat.router, site.router):
        app.include_router(router)
    mimetypes.add_type("text/javascript", ".js")  # Windows may say text/plain, which browsers refuse for a module.
    app.mount("/static", StaticFiles(directory=site.STATIC))
    explain_failures(app)

    schema = app.openapi()  # FastAPI keeps this object, and serves it.
    counted.update(schema["paths"])
    if settings.api_key is not None:
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"key": []}]
    return app


def bind(host: str, port: int) -> socket.socket:
    """Take the port without listening on it, so that callers are refused until the model is warm."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    # Windows needs no help to reuse a port after a restart, and would take SO_REUSEADDR as leave to share it.
    listener.setsockopt(socket.SOL_SOCKET, getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR), 1)
    try:
        listener.bind((host, port))
    except (OSError, TypeError) as error:  # TypeError is for a name that cannot be encoded.
        listener.close()
        cause = getattr(error, "strerror", None) or error
        raise RaincapError(f"cannot listen on {host}, port {port}: {cause}; choose another --port or --host") from error
    return listener


class Server(uvicorn.Server):
    def __init__(
        self, captioner: Captioner, derainer: Derainer | None, settings: Settings, listener: socket.socket
    ) -> None:
        self.service, self.listener = Service(captioner, derainer, settings), listener
        self.ready = threading.Event()
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        app = create_app(self.service)
        # The layers of the app know only HTTP. With no access log, prompts in a query are written nowhere.
        super().__init__(uvicorn.Config(app, lifespan="off", ws="none", log_config=None, access_log=False))

    def serve_until_stopped(self) -> None:
        """SIGINT, SIGTERM or `should_exit` closes the port. This returns when the accepted requests are answered."""
        with closing(self.service):
            self.service.warm()
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again at the end, which would kill.
                    signal.signal(number, self.handle_exit)
            self.run([self.listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        report(f"ready at {self.url} (Ctrl+C stops it)")
        self.ready.set()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        report("stopping once the accepted requests are answered")
        dropping = asyncio.create_task(self._drop_slow_clients())
        await super().shutdown(sockets)
        dropping.cancel()

    async def _drop_slow_clients(self) -> None:
        """uvicorn would wait for an upload that has stalled, and for ever for a client that does not read."""
        idle_since = time.monotonic()
        while True:
            await asyncio.sleep(0.05)
            if self.service.unanswered:
                idle_since = time.monotonic()
            elif time.monotonic() - idle_since > self.service.settings.stop_seconds:
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
