"""The reply to a chat request, whole or in pieces, before either of OpenAI's APIs gives it its shape."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request

from raincap.errors import UsageError
from raincap.outputs.rows import row_of
from raincap.server import chat_text
from raincap.server.chat_request import ChatRequest
from raincap.server.failures import Cause, Problem, explain
from raincap.server.service import OnText, Service
from raincap.server.structured import Form, Unanswerable

Json = dict[str, Any]

_DEFAULT_MODEL = "raincap"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reply:
    text: str
    fields: Json = field(default_factory=dict)  # of the result, which OpenAI's clients pass over
    refused: bool = False
    cut_short: bool = False


Pieces = AsyncIterator[str | Reply | Cause]  # the pieces of the text, and then the whole reply or why there is none


def methods_by_model(service: Service) -> dict[str, str]:
    named = {f"{_DEFAULT_MODEL}-{method}": method for method in service.methods}
    return {_DEFAULT_MODEL: service.settings.method} | named


def model_for(chat: ChatRequest, service: Service) -> str:
    return chat.model if chat.model and chat.model in methods_by_model(service) else _DEFAULT_MODEL


async def reply_to(chat: ChatRequest, request: Request, service: Service, on_text: OnText | None = None) -> Reply:
    method = methods_by_model(service)[model_for(chat, service)]
    photos = await asyncio.to_thread(chat.photos)
    if (schema := chat.wanted_schema()) is not None:
        form = await asyncio.to_thread(Form, schema)
        if not photos:
            raise UsageError("A JSON schema needs a picture, and the messages have no image.")
        answers = await service.ask(request, photos, method, form.prompts)
        try:
            return Reply(json.dumps(form.fill(answers)), row_of(answers[None]))
        except Unanswerable as reason:
            return Reply(str(reason), row_of(answers[None]), refused=True)
    if photos:
        prompt, opening = chat_text.understand(chat.question())
        result = (await service.ask(request, photos, method, [prompt], on_text))[prompt]
        text, fields = opening + result.text, row_of(result)
    else:
        text, fields = chat_text.reply_without_image(chat.question()), {}
    allowed = chat.within_limit(text)
    return Reply(allowed, fields, cut_short=allowed != text)


async def reply_in_pieces(chat: ChatRequest, request: Request, service: Service) -> tuple[bool, Pieces]:
    """Whether the reply is a refusal, and its pieces. Until the first, a failure can still set the status."""
    news: asyncio.Queue[str | Reply | Exception] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def on_text(piece: str) -> None:
        loop.call_soon_threadsafe(news.put_nowait, piece)

    async def work() -> None:
        try:
            news.put_nowait(await reply_to(chat, request, service, on_text))
        except Exception as error:
            news.put_nowait(error)

    async def pieces(item: str | Reply | Exception) -> Pieces:
        said, sent = "", 0
        while isinstance(item, str):
            if piece := chat.within_limit(said := said + item)[sent:]:
                yield piece
            sent, item = sent + len(piece), await news.get()
        await working
        if isinstance(item, Reply):
            yield item.text[sent:]
            yield item
            return
        if (failure := await explain(request, item)).status_code >= 500:
            _log.error("an answer failed part way", exc_info=item)
        yield Problem.model_validate_json(bytes(failure.body)).error

    working = asyncio.create_task(work())
    if isinstance(first := await news.get(), Exception):
        raise first
    return isinstance(first, Reply) and first.refused, pieces(first)
