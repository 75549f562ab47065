"""`raincap serve`, put together from its routes, the guards and the models."""

import signal
import socket
import threading
from contextlib import closing

from fastapi import FastAPI

from raincap.captioner import Captioner
from raincap.derainer import Derainer
from raincap.server import chat, responses, site, uploads
from raincap.server.guards import guarded_app
from raincap.server.listening import WebServer
from raincap.server.options import Settings
from raincap.server.service import Service


def create_app(service: Service) -> FastAPI:
    routers = (uploads.router, chat.router, responses.router, site.router)
    app = guarded_app(routers, service.settings, service.metrics, lambda: service.worker.seconds_a_batch)
    app.state.service = service
    return app


class Server(WebServer):
    def __init__(
        self, captioner: Captioner, derainer: Derainer | None, settings: Settings, listener: socket.socket
    ) -> None:
        self.service = Service(captioner, derainer, settings)
        super().__init__(create_app(self.service), settings, listener)

    def is_working(self) -> bool:
        return self.service.unanswered > 0

    def serve_until_stopped(self) -> None:
        """SIGINT, SIGTERM or `should_exit` closes the port. This returns when the accepted requests are answered."""
        with closing(self.service):
            self.service.warm()
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again at the end, which would kill.
                    signal.signal(number, self.handle_exit)
            self.run()
