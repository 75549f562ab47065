"""OpenAI's Chat Completions API, and its list of models."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from raincap.server.chat_request import ChatRequest
from raincap.server.failures import DOCUMENTED
from raincap.server.guards import BoundedJson
from raincap.server.replies import Json, Pieces, Reply, methods_by_model, model_for, reply_in_pieces, reply_to
from raincap.server.service import Served

router = APIRouter(prefix="/v1", route_class=BoundedJson)

_STARTED = int(time.time())
_USAGE = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}  # Not counted, but some clients insist.
_CONTEXT = 4096  # Frigate sends as many frames as fit in this many tokens, and only a few are looked at.


@router.get("/models")
async def models(service: Served) -> Json:
    """List `raincap`, and a `raincap-METHOD` for each method."""
    return {"object": "list", "data": [_card(name) for name in methods_by_model(service)]}


@router.get("/models/{name}", responses={"4XX": DOCUMENTED["4XX"]})
async def model(name: str, service: Served) -> Json:
    """Describe one of the listed models."""
    if name not in (names := methods_by_model(service)):
        raise HTTPException(404, f"There is no model '{name}'. Choose from: {', '.join(names)}.")
    return _card(name)


@router.post("/chat/completions", responses=DOCUMENTED)
async def chat_completions(chat: ChatRequest, request: Request, service: Served) -> Response:
    """Caption an image or an event's frames, or answer the text that comes with them.

    The text is in `choices[0].message.content`, and the fields of /caption's answer come beside `choices`.
    """
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model_for(chat, service)}
    if chat.stream:
        refused, pieces = await reply_in_pieces(chat, request, service)
        return StreamingResponse(_chunks(chat, head, _kind(refused), pieces), media_type="text/event-stream")
    reply = await reply_to(chat, request, service)
    message = {"role": "assistant", "content": None, _kind(reply.refused): reply.text}
    choice = {"index": 0, "message": message, "finish_reason": _finish(reply)}
    whole = {**head, "object": "chat.completion", "choices": [choice], "usage": _USAGE, **reply.fields}
    return Response(json.dumps(whole), media_type="application/json")


async def _chunks(chat: ChatRequest, head: Json, kind: str, pieces: Pieces) -> AsyncIterator[str]:
    def chunk(delta: Json, finish: str | None = None, **more: Any) -> str:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return f"data: {json.dumps({**head, 'object': 'chat.completion.chunk', 'choices': choices, **more})}\n\n"

    yield chunk({"role": "assistant", kind: ""})
    async for item in pieces:
        if isinstance(item, str):
            yield chunk({kind: item})
        elif isinstance(item, Reply):
            yield chunk({}, _finish(item), **item.fields)
            if chat.stream_options and chat.stream_options.include_usage:
                yield chunk({}, choices=[], usage=_USAGE)
            yield "data: [DONE]\n\n"
        else:
            yield f"data: {json.dumps({'error': item.model_dump()})}\n\n"


def _kind(refused: bool) -> str:
    return "refusal" if refused else "content"


def _finish(reply: Reply) -> str:
    return "length" if reply.cut_short else "stop"


def _card(name: str) -> Json:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "raincap", "max_model_len": _CONTEXT}
