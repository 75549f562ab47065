"""The routes, and the layers that a request passes on its way to them."""

import mimetypes
from importlib.metadata import version

from fastapi import FastAPI
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.staticfiles import StaticFiles

from raincap.server import chat, site, uploads
from raincap.server.access import Access
from raincap.server.admission import Admission
from raincap.server.outgoing import Outgoing
from raincap.server.problems import explain_failures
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
        summary="Says what is in a photo taken in heavy rain.",
        version=version("raincap"),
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
