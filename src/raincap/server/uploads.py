"""The routes that take one uploaded photo."""

import math
from typing import Annotated, Any, TypeVar

import numpy as np
from fastapi import APIRouter, Query, Request, Response
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field

from raincap.errors import UsageError, import_extra
from raincap.facts import OBJECTS
from raincap.media.images import ImageSource, from_float, load_image, to_float
from raincap.model.request import Request as Asked
from raincap.outputs.rows import doubt_about, row_of
from raincap.server.failures import DOCUMENTED
from raincap.server.service import Photo, Served
from raincap.server.worker import Ask

router = APIRouter(responses=DOCUMENTED)

MAX_SIDE = 1600  # of a photo that gets rain. Rendering holds a dozen float copies of it.

_THICKEST = 4.6  # the paper's largest β
_BINARY = {"type": "string", "format": "binary"}
_UPLOAD = {
    "requestBody": {
        "required": True,
        "description": "One photo: the body itself, or a form's file. A form may carry the parameters too.",
        "content": {
            "multipart/form-data": {
                "schema": {"type": "object", "properties": {"file": _BINARY}, "required": ["file"]}
            },
            "application/octet-stream": {"schema": _BINARY},
        },
    }
}
_PNG: dict[int | str, dict[str, Any]] = {200: {"description": "A PNG.", "content": {"image/png": {"schema": _BINARY}}}}


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid")  # A mistyped option must not pass for the default.


class CaptionOptions(Options):
    method: str | None = Field(None, description="matched, derained, source or plain. By default the server's.")
    prompt: str | None = Field(None, description="A question about the photo, to answer instead of captioning it.")
    detail: bool = Field(False, description="Write several sentences instead of one.")


class RainOptions(Options):
    strength: float = Field(0.7, ge=0, le=1, description="0 is no rain, and 1 is the paper's thickest.")
    seed: int = Field(0, ge=0, description="Another seed gives other streaks.")


class Found(BaseModel):
    name: str = Field(description=f"One of {', '.join(OBJECTS)}.")
    score: float
    box: list[float] = Field(description="Left, top, right and bottom, as shares of the upright photo.")


class Captioned(BaseModel):
    caption: str = Field(description="The caption, or the answer to the prompt.", examples=["A car in heavy rain."])
    method: str = Field(examples=["matched"])
    visibility: float | None = Field(description="0 in dense fog to 1 in clear air, or null.", examples=[0.62])
    confidence: float | None = Field(description="0 to 1, higher for captions that tend to be right.", examples=[0.81])
    blank: bool = Field(description="The frame is flat or only noise.", examples=[False])
    scene: str = Field(description="The caption with no word of the weather.", examples=["A car."])
    weather: str | None = Field(description="rain, snow, fog, dust or none. Null if not read.", examples=["rain"])
    tags: dict[str, float] = Field(
        description="The probability of each weather, flood, night, person, vehicle and animal.",
        examples=[{"rain": 0.94, "vehicle": 0.97}],
    )
    probability: float | None = Field(description="Of yes, for a yes-or-no question. 0.5 if raincap cannot tell.")
    objects: list[Found] = Field(
        description="What raincap believes is there, surest first.",
        examples=[[{"name": "car", "score": 0.97, "box": [0.46, 0.53, 0.71, 0.8]}]],
    )
    guess: str | None = Field(description="A sentence that was withheld as doubtful. Never show it as the caption.")
    count: int | None = Field(description="The answer, if the prompt asks how many people, vehicles or animals.")
    doubt: str | None = Field(description="Why the caption should not be relied on, in words, if there is a reason.")


Chosen = TypeVar("Chosen", bound=Options)


@router.post("/caption", openapi_extra=_UPLOAD)
async def caption(request: Request, service: Served, options: Annotated[CaptionOptions, Query()]) -> Captioned:
    """Caption a photo, as `raincap caption` does."""
    photo, options = await _read(request, options)
    ask = Ask(options.method or service.settings.method, Asked(options.prompt, options.detail))
    result = await service.caption(request, photo, ask)
    return Captioned.model_validate(row_of(result, doubt=doubt_about(result)))


@router.post("/derain", openapi_extra=_UPLOAD, response_class=Response, responses=_PNG)
async def derain(request: Request, service: Served, options: Annotated[Options, Query()]) -> Response:
    """Take the rain out of a photo, at its own size, as `raincap derain` does."""
    photo, _ = await _read(request, options)
    derainer = service.derainer
    if derainer is None:
        raise UsageError("This model has no restorer.")
    png = await service.redraw(request, photo, lambda content: derainer.derain(content).image)
    return Response(png, media_type="image/png")


@router.post("/rain", openapi_extra=_UPLOAD, response_class=Response, responses=_PNG)
async def rain(request: Request, service: Served, options: Annotated[RainOptions, Query()]) -> Response:
    """Add rain to a photo. A large photo comes back smaller."""
    photo, options = await _read(request, options)
    strength, seed = options.strength, options.seed
    png = await service.redraw(request, photo, lambda content: add_rain_by_strength(content, strength, seed))
    return Response(png, media_type="image/png")


async def _read(request: Request, options: Chosen) -> tuple[Photo, Chosen]:
    """The photo, and the query's options with the form's laid over them."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return Photo("the request's body", await request.body()), options
    async with request.form(max_files=16, max_fields=16) as form:
        files = [value for _, value in form.multi_items() if not isinstance(value, str)]
        if len(files) != 1:
            raise UsageError(f"The form has {len(files)} files. Send one photo a request, as in -F file=@storm.jpg.")
        fields = {name: value for name, value in form.items() if isinstance(value, str)}
        photo = Photo(files[0].filename or "the upload", await files[0].read())
    return photo, options.model_validate(options.model_dump() | fields)


def add_rain_by_strength(image: ImageSource, strength: float, seed: int = 0) -> Image.Image:
    """From no rain at 0 to the paper's thickest at 1. With one seed, the streaks stay where they are."""
    photo = load_image(image, at_least=MAX_SIDE)
    photo.thumbnail((MAX_SIDE, MAX_SIDE))
    if strength == 0:  # The page shows photos this way, in the plain install too.
        return photo
    import_extra("cv2", "rain", "Adding rain")
    from raincap.weather.streaks import NoiseStreaks
    from raincap.weather.synthesis import Weather, render

    streaks = NoiseStreaks(angle=-7, gain=NoiseStreaks.gain * math.sqrt(strength))
    weather = Weather(beta=_THICKEST * strength, streaks=(streaks,))
    return from_float(render(to_float(photo), weather, np.random.default_rng(seed)).rainy)
