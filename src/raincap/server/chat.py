"""OpenAI's routes, for its clients and the tools built on them."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from raincap.errors import UsageError
from raincap.outputs.rows import row_of
from raincap.server import chat_text
from raincap.server.chat_request import ChatRequest
from raincap.server.failures import DOCUMENTED, explain
from raincap.server.service import OnText, Served, Service
from raincap.server.structured import Form, Unanswerable

router = APIRouter(prefix="/v1")

Json = dict[str, Any]

_DEFAULT = "raincap"
_STARTED = int(time.time())
_USAGE = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}  # Not counted, but some clients insist.
_CONTEXT = 4096  # Frigate sends as many frames as fit in this many tokens, and only a few are looked at.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Reply:
    text: str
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
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
    answer = partial(_answer, chat, request, service, methods[name])
    if chat.stream:
        return await _stream(chat, request, head, answer)
    reply = await answer(None)
    message = {"role": "assistant", "content": None, reply.kind: reply.text}
    choice = {"index": 0, "message": message, "finish_reason": reply.finish}
    whole = {**head, "object": "chat.completion", "choices": [choice], "usage": _USAGE, **reply.fields}
    return Response(json.dumps(whole), media_type="application/json")


async def _answer(chat: ChatRequest, request: Request, service: Service, method: str, on_text: OnText | None) -> _Reply:
    if (schema := chat.wanted_schema()) is not None:
        return await _in_json(Form(schema), chat, request, service, method)
    if photos := chat.photos():
        prompt, opening = chat_text.understand(chat.question())
        result = (await service.ask(request, photos, method, [prompt], on_text))[prompt]
        text, fields = opening + result.text, row_of(result)
    else:
        text, fields = chat_text.reply_without_image(chat.question()), {}
    allowed = chat.within_limit(text)
    return _Reply(allowed, fields, finish="stop" if allowed == text else "length")


async def _in_json(form: Form, chat: ChatRequest, request: Request, service: Service, method: str) -> _Reply:
    if not (photos := chat.photos()):
        raise UsageError("response_format needs a picture, and the messages have no image.")
    answers = await service.ask(request, photos, method, form.prompts)
    try:
        return _Reply(json.dumps(form.fill(answers)), row_of(answers[None]))
    except Unanswerable as reason:
        return _Reply(str(reason), row_of(answers[None]), "refusal")


async def _stream(
    chat: ChatRequest, request: Request, head: Json, answer: Callable[[OnText], Awaitable[_Reply]]
) -> Response:
    """Each piece of text leaves when the model has it. Until the first, a failure can still set the status."""
    news: asyncio.Queue[str | _Reply | Exception] = asyncio.Queue()

    async def work() -> None:
        loop = asyncio.get_running_loop()
        try:
            news.put_nowait(await answer(lambda piece: loop.call_soon_threadsafe(news.put_nowait, piece)))
        except Exception as error:
            news.put_nowait(error)

    def chunk(delta: Json, finish: str | None = None, **more: Any) -> str:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return f"data: {json.dumps({**head, 'object': 'chat.completion.chunk', 'choices': choices, **more})}\n\n"

    async def events(item: str | _Reply | Exception) -> AsyncIterator[str]:
        yield chunk({"role": "assistant", item.kind if isinstance(item, _Reply) else "content": ""})
        said, sent = "", 0
        while isinstance(item, str):
            if piece := chat.within_limit(said := said + item)[sent:]:
                yield chunk({"content": piece})
            sent, item = sent + len(piece), await news.get()
        await working
        if isinstance(item, Exception):
            if (failure := await explain(request, item)).status_code >= 500:
                _log.error("an answer failed part way", exc_info=item)
            yield f"data: {bytes(failure.body).decode()}\n\n"
            return
        yield chunk({item.kind: item.text[sent:]}) + chunk({}, item.finish, **item.fields)
        if chat.stream_options and chat.stream_options.include_usage:
            yield chunk({}, choices=[], usage=_USAGE)
        yield "data: [DONE]\n\n"

    working = asyncio.create_task(work())
    if isinstance(first := await news.get(), Exception):
        raise first
    return StreamingResponse(events(first), media_type="text/event-stream")


def _methods(service: Service) -> dict[str, str]:
    """By model name."""
    return {_DEFAULT: service.settings.method} | {f"{_DEFAULT}-{method}": method for method in service.methods}


def _card(name: str) -> Json:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "raincap", "max_model_len": _CONTEXT}
