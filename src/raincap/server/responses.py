"""OpenAI's Responses API: the same requests and replies as its chat, in another shape."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from itertools import count
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from raincap.server.chat_request import ResponsesRequest
from raincap.server.failures import DOCUMENTED
from raincap.server.guards import BoundedJson
from raincap.server.replies import Json, Pieces, Reply, model_for, reply_in_pieces, reply_to
from raincap.server.service import Served

router = APIRouter(prefix="/v1", route_class=BoundedJson)

_FIXED = {"object": "response", "tools": [], "tool_choice": "none", "parallel_tool_calls": False, "store": False}
_USAGE = {
    "input_tokens": 0,
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens": 0,
    "output_tokens_details": {"reasoning_tokens": 0},
    "total_tokens": 0,
}


@router.post("/responses", responses=DOCUMENTED)
async def responses(asked: ResponsesRequest, request: Request, service: Served) -> Response:
    """Do as /v1/chat/completions does. The text is in `output[0].content[0].text`, and the fields beside `output`."""
    chat = asked.as_chat()
    head = {"id": f"resp_{secrets.token_hex(12)}", "created_at": int(time.time()), "model": model_for(chat, service)}
    if chat.stream:
        refused, pieces = await reply_in_pieces(chat, request, service)
        return StreamingResponse(_events(head, refused, pieces), media_type="text/event-stream")
    return Response(json.dumps(_whole(head, await reply_to(chat, request, service))), media_type="application/json")


async def _events(head: Json, refused: bool, pieces: Pieces) -> AsyncIterator[str]:
    numbers, message = count(), _message(head, "in_progress", [])
    place = {"item_id": message["id"], "output_index": 0, "content_index": 0}
    kind, key = ("refusal", "refusal") if refused else ("output_text", "text")

    def event(name: str, **fields: Any) -> str:
        return f"event: {name}\ndata: {json.dumps({'type': name, 'sequence_number': next(numbers), **fields})}\n\n"

    begun = {**head, **_FIXED, "status": "in_progress", "output": []}
    yield event("response.created", response=begun) + event("response.in_progress", response=begun)
    yield event("response.output_item.added", output_index=0, item=message)
    yield event("response.content_part.added", **place, part=_part("", refused))
    async for item in pieces:
        if isinstance(item, str):
            yield event(f"response.{kind}.delta", **place, delta=item, logprobs=[])
        elif isinstance(item, Reply):
            whole = _whole(head, item)
            yield event(f"response.{kind}.done", **place, **{key: item.text}, logprobs=[])
            yield event("response.content_part.done", **place, part=_part(item.text, refused))
            yield event("response.output_item.done", output_index=0, item=whole["output"][0])
            yield event(f"response.{whole['status']}", response=whole)
        else:  # The API has `message`, but OpenAI's own client raises only at `error`.
            yield event("error", message=item.message, error=item.model_dump())


def _whole(head: Json, reply: Reply) -> Json:
    status, why = ("incomplete", {"reason": "max_output_tokens"}) if reply.cut_short else ("completed", None)
    output = [_message(head, status, [_part(reply.text, reply.refused)])]
    ending = {"status": status, "incomplete_details": why, "error": None, "usage": _USAGE}
    return {**head, **_FIXED, **ending, "output": output, **reply.fields}


def _message(head: Json, status: str, content: list[Json]) -> Json:
    return {"id": f"msg_{head['id']}", "type": "message", "role": "assistant", "status": status, "content": content}


def _part(text: str, refused: bool) -> Json:
    return {"type": "refusal", "refusal": text} if refused else {"type": "output_text", "text": text, "annotations": []}
