"""OpenAI's chat request, and the one photo and question that it comes down to."""

import base64
from typing import Literal
from urllib.parse import unquote_to_bytes

from pydantic import BaseModel, Field, field_validator

from raincap.errors import UsageError
from raincap.server.service import Photo


class ImageUrl(BaseModel):
    url: str = Field(description="A data URI. The server fetches nothing.")


class Part(BaseModel):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageUrl | None = None

    @field_validator("image_url", mode="before")
    @classmethod
    def _from_bare_url(cls, value: object) -> object:
        return {"url": value} if isinstance(value, str) else value


class Message(BaseModel):
    role: str
    content: list[Part] = Field([], description="A list of parts, or a string.")

    @field_validator("content", mode="before")
    @classmethod
    def _from_string(cls, value: object) -> object:
        return [{"type": "text", "text": value or ""}] if isinstance(value, str | None) else value


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ResponseFormat(BaseModel):
    type: Literal["text"]


class ChatRequest(BaseModel):
    """Other fields, such as temperature, are accepted and have no effect."""

    messages: list[Message]
    model: str | None = Field(None, description="One of /v1/models. Any other name, or none, means `raincap`.")
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = Field(None, description="Counted in words.")
    max_completion_tokens: int | None = Field(None, description="The same.")
    n: Literal[1] | None = None
    response_format: ResponseFormat | None = None

    def photo(self) -> Photo:
        """The latest one, so that a later question in a conversation is still about it."""
        for message in reversed(self.messages):
            urls = [part.image_url.url for part in message.content if part.image_url]
            if len(urls) > 1:
                raise UsageError(f"The message has {len(urls)} images. raincap looks at one image a request.")
            if urls:
                return Photo("image_url", _decode(urls[0]))
        raise UsageError("The messages have no image. Add an image_url part with a data URI.")

    def question(self) -> str | None:
        """What the user has written since the last answer. System messages are meant for larger models."""
        texts: list[str] = []
        for message in self.messages:
            if message.role == "user":
                texts += [part.text.strip() for part in message.content]
            elif message.role == "assistant" and any(part.text for part in message.content):
                texts = []
        return "\n".join(filter(None, texts)) or None


def _decode(uri: str) -> bytes:
    header, _, content = uri.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise UsageError("image_url must be a data URI, as in data:image/jpeg;base64,... The server fetches nothing.")
    try:
        letters = b"".join(unquote_to_bytes(content).split()).rstrip(b"=")
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except ValueError as error:
        raise UsageError(f"image_url is not valid base64 ({error}).") from error
