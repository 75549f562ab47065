"""The one shape in which every failure is told."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException

from raincap.errors import NotInstalledError, UsageError, one_line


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
        return problem(400, f"{place[:200] or 'body'}: {first['msg'].removeprefix('Value error, ')}")
    if isinstance(error, UsageError):
        return problem(400, str(error))
    if isinstance(error, NotInstalledError):
        return problem(501, str(error))
    # uvicorn logs the error and drops the connection, so the client must not send on it again.
    return problem(500, "The server failed on this request. Its log has the cause.", {"Connection": "close"})
