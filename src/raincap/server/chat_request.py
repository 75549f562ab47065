"""The requests of OpenAI's two APIs, and the photos and the question that they come down to."""

import base64
import re
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from raincap.errors import UsageError
from raincap.server.service import Photo

_MOST_TEXT = 20_000  # characters of the user's. It is over a prompt's limit, as camera programs write long orders.
_EXAMPLE_URL = "data:image/jpeg;base64,/9j/4AAQ..."
_LABEL = re.compile(r"[^?\n]{1,255}:")
_NUMBERED = re.compile(r"(image|frame) \d+:", re.IGNORECASE)


def _documented(key: str, image: dict[str, Any]) -> ConfigDict:
    """For a request that holds its messages under this key, with an example for the API's reference."""
    example: Any = {"model": "raincap", key: [{"role": "user", "content": [image]}]}
    return ConfigDict(extra="allow", json_schema_extra={"examples": [example]})


class ImageUrl(BaseModel):
    url: str = Field(description="A data URI. The server fetches nothing.")


class Part(BaseModel):
    type: Literal["text", "image_url", "input_text", "input_image", "output_text", "refusal"]
    text: str = ""
    image_url: ImageUrl | None = None

    @field_validator("image_url", mode="before")
    @classmethod
    def _from_bare_url(cls, value: object) -> object:
        return {"url": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_its_image(self) -> Self:
        if "image" in self.type and self.image_url is None:
            raise ValueError("an image needs a data URI in image_url. The server keeps no files.")
        return self


class Message(BaseModel):
    role: str
    content: list[Part] = Field([], description="A list of parts, or a string.")

    @field_validator("content", mode="before")
    @classmethod
    def _from_string(cls, value: object) -> object:
        return [{"type": "text", "text": value or ""}] if isinstance(value, str | None) else value

    def urls(self) -> list[str]:
        return [part.image_url.url for part in self.content if part.image_url]

    def texts(self) -> list[str]:
        """Without the labels, such as "Image 1:" or a camera's name, that a client puts before each image."""
        texts = [part.text.strip() for part in self.content]
        before_images = [place - 1 for place, part in enumerate(self.content) if part.image_url]
        label = _LABEL if texts and texts[-1] else _NUMBERED  # With no text after it, "Read this:" is the question.
        if all(place >= 0 and label.fullmatch(texts[place]) for place in before_images):
            for place in before_images:
                texts[place] = ""
        return [text for text in texts if text]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class JsonSchema(BaseModel):
    shape: dict[str, Any] = Field(alias="schema", description="A flat object of booleans, enums, counts and strings.")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_schema"]
    json_schema: JsonSchema | None = None


class _Request(BaseModel):
    """What the two APIs share."""

    model: str | None = Field(None, description="One of /v1/models. Any other name, or none, means `raincap`.")
    stream: bool | None = Field(None, description="Send the answer as server-sent events.")
    tools: list[Any] | None = Field(None, description="Refused, unless tool_choice is none: raincap calls no tools.")
    tool_choice: Any = None

    @model_validator(mode="after")
    def _asks_only_what_can_be_done(self) -> Self:
        others = self.model_extra or {}
        if (self.tools or others.get("functions")) and "none" not in (self.tool_choice, others.get("function_call")):
            raise ValueError("raincap calls no tools. Leave them out, and give a JSON schema for a structured answer.")
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if others.get(name):
                raise ValueError(f"the server keeps nothing, so {name} cannot work. Send the image each time.")
        return self


class ChatRequest(_Request):
    """Other fields, such as temperature, are accepted and have no effect."""

    model_config = _documented("messages", {"type": "image_url", "image_url": {"url": _EXAMPLE_URL}})

    messages: list[Message]
    stream_options: StreamOptions | None = None
    max_tokens: int | None = Field(None, description="Counted in words.")
    max_completion_tokens: int | None = Field(None, description="The same.")
    n: Literal[1] | None = None
    response_format: ResponseFormat | None = None

    def photos(self) -> list[Photo]:
        """Those of the latest message that has any, so that a later question is still about them."""
        urls = next(filter(None, (message.urls() for message in reversed(self.messages))), None) or []
        return [Photo("image_url", _decode(url)) for url in urls]

    def question(self) -> str | None:
        """What the user has written since the last answer. System messages are meant for larger models."""
        texts: list[str] = []
        latest = next((message for message in reversed(self.messages) if message.urls()), None)
        for message in self.messages:
            if message.role == "assistant" and message.texts():
                texts = []
            elif message.role == "user" and (message is latest or not message.urls()):  # Else it is of other photos.
                texts += message.texts()
        if (length := sum(map(len, texts))) > _MOST_TEXT:
            raise UsageError(f"The user's text has {length:,} characters, and the limit is {_MOST_TEXT:,}.")
        return "\n".join(texts) or None

    def within_limit(self, text: str) -> str:
        """Its first words, as many as the request allows."""
        words, limit = re.findall(r"\s*\S+", text), self.max_completion_tokens or self.max_tokens or 0
        return "".join(words[:limit]) if 0 < limit < len(words) else text

    def wanted_schema(self) -> dict[str, Any] | None:
        if self.response_format is None or self.response_format.type == "text":
            return None
        if self.response_format.json_schema is None:
            raise UsageError("response_format has the type json_schema, but no json_schema.")
        return self.response_format.json_schema.shape


class TextFormat(BaseModel):
    type: Literal["text", "json_schema"] = "text"
    shape: dict[str, Any] = Field(default={}, alias="schema", description="As in a chat's response_format.")


class TextOptions(BaseModel):
    format: TextFormat = TextFormat()


class ResponsesRequest(_Request):
    """Other fields, such as instructions and temperature, are accepted and have no effect."""

    model_config = _documented("input", {"type": "input_image", "image_url": _EXAMPLE_URL})

    input: list[Message] = Field(description="A list of messages, or a string.")
    max_output_tokens: int | None = Field(None, description="Counted in words.")
    text: TextOptions | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _from_string(cls, value: object) -> object:
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    def as_chat(self) -> ChatRequest:
        wanted = (self.text or TextOptions()).format
        shape = {"type": wanted.type, "json_schema": {"schema": wanted.shape}}
        chat = {"messages": self.input, "max_tokens": self.max_output_tokens, "response_format": shape}
        return ChatRequest.model_validate({"model": self.model, "stream": self.stream, **chat})


def _decode(uri: str) -> bytes:
    header, _, content = uri.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise UsageError("image_url must be a data URI, as in data:image/jpeg;base64,... The server fetches nothing.")
    try:
        letters = content.encode().translate(None, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except ValueError as error:
        raise UsageError("image_url is not valid base64.") from error
