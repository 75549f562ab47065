"""The routes that need no model: the page, the API's reference, health and metrics."""

from typing import Any

import jinja2
from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field

from raincap.server.guards import STATIC
from raincap.server.service import Served

router = APIRouter()


class Health(BaseModel):
    status: str = Field(examples=["ok"])
    method: str = Field(description="The method used when a request names none.", examples=["matched"])
    methods: list[str] = Field(examples=[["plain", "matched"]])
    restorer: bool = Field(description="Whether /derain works with this model.", examples=[True])
    needs_key: bool = Field(examples=[False])
    max_body: int = Field(description="In bytes.", examples=[32_000_000])


@router.get("/health")
async def health(service: Served) -> Health:
    """Answer once the model is loaded and warm, however full the queue is. Needs no key."""
    return Health(
        status="ok",
        method=service.settings.method,
        methods=service.methods,
        restorer=service.derainer is not None,
        needs_key=service.settings.api_key is not None,
        max_body=service.settings.max_body,
    )


@router.get("/metrics", response_class=Response)
async def metrics(service: Served) -> Response:
    """Report requests, times, batches and memory in Prometheus's text format."""
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/", include_in_schema=False)
async def page() -> Response:
    return FileResponse(STATIC / "index.html")


@router.get("/docs", include_in_schema=False)
async def docs(request: Request) -> Response:
    """FastAPI's own page would load Swagger UI from a CDN."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader("raincap.server"), autoescape=True)
    templates.policies["json.dumps_kwargs"] = {}  # An example keeps the order of its fields.
    address = str(request.base_url).rstrip("/")
    reference = templates.get_template("docs.html").render(api=request.app.openapi(), address=address, type_of=_type_of)
    return HTMLResponse(reference)


def _type_of(schema: dict[str, Any]) -> str:
    """A JSON schema in a few words."""
    if "$ref" in schema:
        return schema["$ref"].rpartition("/")[2]
    if "anyOf" in schema:
        return " or ".join(map(_type_of, schema["anyOf"]))
    if "items" in schema:
        return f"list of {_type_of(schema['items'])}"
    if "const" in schema or "enum" in schema:
        return " or ".join(map(repr, schema.get("enum") or [schema["const"]]))
    return schema.get("type", "")
