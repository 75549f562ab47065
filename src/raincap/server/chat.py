"""OpenAI's routes, for its clients and the tools built on them."""

import json
import re
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from raincap.errors import UsageError
from raincap.outputs.rows import row_of
from raincap.server import chat_text
from raincap.server.chat_request import ChatRequest
from raincap.server.problems import DOCUMENTED
from raincap.server.service import Served, Service
from raincap.server.structured import Form, Unanswerable

router = APIRouter(prefix="/v1")

Json = dict[str, Any]

_DEFAULT = "raincap"
_STARTED = int(time.time())
_USAGE = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}  # Not counted, but some clients insist.
_CONTEXT = 4096  # Frigate sends as many frames as fit in this many tokens, and only a few are looked at.


@dataclass(frozen=True)
class _Reply:
    words: list[str]
    fields: Json = field(default_factory=dict)  # of the result, which OpenAI's clients pass over
    kind: str = "content"  # or "refusal"
    finish: str = "stop"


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
    """Caption an image or an event's frames, or answer the text that comes with them. With `stream`, as events."""
    methods = _methods(service)
    name = chat.model if chat.model in methods else _DEFAULT
    schema = chat.wanted_schema()
    if schema is None:
        reply = await _in_words(chat, request, service, methods[name])
    else:
        reply = await _in_json(Form(schema), chat, request, service, methods[name])

    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
    if chat.stream:
        usage = bool(chat.stream_options and chat.stream_options.include_usage)
        return Response(_events(head, reply, usage), media_type="text/event-stream")
    message = {"role": "assistant", "content": None, reply.kind: "".join(reply.words)}
    choice = {"index": 0, "message": message, "finish_reason": reply.finish}
    whole = {**head, "object": "chat.completion", "choices": [choice], "usage": _USAGE, **reply.fields}
    return Response(json.dumps(whole), media_type="application/json")


async def _in_words(chat: ChatRequest, request: Request, service: Service, method: str) -> _Reply:
    if photos := chat.photos():
        prompt, opening = chat_text.understand(chat.question())
        result = (await service.ask(request, photos, method, [prompt]))[prompt]
        text, fields = opening + result.text, row_of(result)
    else:
        text, fields = chat_text.reply_without_image(chat.question()), {}
    words = re.findall(r"\s*\S+", text)
    if 0 < (limit := chat.max_completion_tokens or chat.max_tokens or 0) < len(words):
        return _Reply(words[:limit], fields, finish="length")
    return _Reply(words, fields)


async def _in_json(form: Form, chat: ChatRequest, request: Request, service: Service, method: str) -> _Reply:
    if not (photos := chat.photos()):
        raise UsageError("response_format needs a picture, and the messages have no image.")
    answers = await service.ask(request, photos, method, form.prompts)
    try:
        return _Reply([json.dumps(form.fill(answers))], row_of(answers[None]))
    except Unanswerable as reason:
        return _Reply([str(reason)], row_of(answers[None]), "refusal")


def _events(head: Json, reply: _Reply, usage: bool) -> str:
    """Sent together: a beam search knows its first word only when it knows its last."""
    deltas = [{"role": "assistant", reply.kind: ""}, *({reply.kind: word} for word in reply.words)]
    chunks: list[Json] = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": reply.finish}], **reply.fields})
    if usage:
        chunks.append({"choices": [], "usage": _USAGE})
    lines = [json.dumps({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
    return "".join(f"data: {line}\n\n" for line in (*lines, "[DONE]"))


def _methods(service: Service) -> dict[str, str]:
    """By model name."""
    return {_DEFAULT: service.settings.method} | {f"{_DEFAULT}-{method}": method for method in service.methods}


def _card(name: str) -> Json:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "raincap", "max_model_len": _CONTEXT}
