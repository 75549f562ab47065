"""OpenAI's routes, for its clients and the tools built on them."""

import json
import re
import secrets
import time
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse

from raincap.models import sentences
from raincap.server.chat_request import ChatRequest
from raincap.server.problems import DOCUMENTED
from raincap.server.service import Served, Service
from raincap.server.worker import Ask

router = APIRouter(prefix="/v1")

Json = dict[str, Any]

_DEFAULT = "raincap"
_STARTED = int(time.time())
_USAGE = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}  # Not counted, but some clients insist.


@router.get("/models")
async def models(service: Served) -> Json:
    """List `raincap`, and a `raincap-METHOD` for each method."""
    return {"object": "list", "data": [_card(name) for name in _methods(service)]}


@router.get("/models/{name}", responses={"4XX": DOCUMENTED["4XX"]})
async def model(name: str, service: Served) -> Json:
    """Describe one of the listed models."""
    if name not in _methods(service):
        raise HTTPException(404, f"There is no model '{name}'. Choose from: {', '.join(_methods(service))}.")
    return _card(name)


@router.post("/chat/completions", responses=DOCUMENTED)
async def chat_completions(chat: ChatRequest, request: Request, service: Served) -> Response:
    """Caption an image, or answer the text that comes with it. With `stream`, as server-sent events."""
    methods = _methods(service)
    name = chat.model if chat.model in methods else _DEFAULT
    ask = Ask(methods[name], sentences.Request(chat.question()))
    text = (await service.caption(request, chat.photo(), ask)).text

    words, finish = re.findall(r"\s*\S+", text), "stop"
    if 0 < (limit := chat.max_completion_tokens or chat.max_tokens or 0) < len(words):
        words, finish = words[:limit], "length"
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
    if chat.stream:
        usage = bool(chat.stream_options and chat.stream_options.include_usage)
        return Response(_events(head, words, finish, usage), media_type="text/event-stream")
    choice = {"index": 0, "message": {"role": "assistant", "content": "".join(words)}, "finish_reason": finish}
    return JSONResponse({**head, "object": "chat.completion", "choices": [choice], "usage": _USAGE})


def _events(head: Json, words: list[str], finish: str, usage: bool) -> str:
    """Sent together: a beam search knows its first word only when it knows its last."""
    steps: list[tuple[Json, str | None]] = [({"role": "assistant", "content": ""}, None)]
    steps += [*(({"content": word}, None) for word in words), ({}, finish)]
    chunks: list[Json] = [{"choices": [{"index": 0, "delta": delta, "finish_reason": end}]} for delta, end in steps]
    if usage:
        chunks.append({"choices": [], "usage": _USAGE})
    lines = [json.dumps({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
    return "".join(f"data: {line}\n\n" for line in (*lines, "[DONE]"))


def _methods(service: Service) -> dict[str, str]:
    """By model name."""
    return {_DEFAULT: service.settings.method} | {f"{_DEFAULT}-{method}": method for method in service.methods}


def _card(name: str) -> Json:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "raincap"}
