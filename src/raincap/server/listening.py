"""Taking a port, serving an app on it, and stopping without losing an accepted request."""

import asyncio
import socket
import threading
import time

import uvicorn
from starlette.types import ASGIApp

from raincap.errors import RaincapError, UsageError, report
from raincap.server.options import Guards, is_loopback


def bind(guards: Guards, port: int) -> socket.socket:
    """Take the port without listening on it, so that callers are refused until the model is warm."""
    host = guards.host
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    # Windows needs no help to reuse a port after a restart, and would take SO_REUSEADDR as leave to share it.
    listener.setsockopt(socket.SOL_SOCKET, getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR), 1)
    try:
        listener.bind((host, port))
    except (OSError, TypeError) as error:  # TypeError is for a name that cannot be encoded.
        listener.close()
        cause = getattr(error, "strerror", None) or error
        raise RaincapError(f"cannot listen on {host}, port {port}: {cause}; choose another --port or --host") from error
    if guards.on_loopback and not is_loopback(address := listener.getsockname()[0]):
        listener.close()
        raise UsageError(f"'{host}' stands for {address} here, which other machines can reach. Give --host an address.")
    return listener


class WebServer(uvicorn.Server):
    """`run()` serves until `should_exit` is set, and returns when the accepted requests are answered."""

    def __init__(self, app: ASGIApp, guards: Guards, listener: socket.socket) -> None:
        self.guards, self.listener, self.ready = guards, listener, threading.Event()
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        # The layers of the app know only HTTP. With no access log, prompts in a query are written nowhere.
        super().__init__(uvicorn.Config(app, lifespan="off", ws="none", log_config=None, access_log=False))

    def is_working(self) -> bool:
        """Whether a request waits for the server, and not for its own client."""
        return False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([self.listener])
        report(f"ready at {self.url} (Ctrl+C stops it)")
        self.ready.set()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        report("stopping once the accepted requests are answered")
        dropping = asyncio.create_task(self._drop_slow_clients())
        await super().shutdown([self.listener])
        dropping.cancel()

    async def _drop_slow_clients(self) -> None:
        """uvicorn would wait for an upload that has stalled, and for ever for a client that does not read."""
        idle_since = time.monotonic()
        while True:
            await asyncio.sleep(0.05)
            if self.is_working():
                idle_since = time.monotonic()
            elif time.monotonic() - idle_since > self.guards.stop_seconds:
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
