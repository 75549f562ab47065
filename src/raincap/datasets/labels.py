"""The facts that a captioned set may give for a photo, beside its captions. See docs/research.md."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

from raincap.datasets.captions import CaptionedImage
from raincap.datasets.records import id_text, read_fitting, unpack_list
from raincap.errors import DataError
from raincap.facts import PLACES, WEATHERS

FORMAT_VERSION = 1

# Three words, or a full stop. Sets also use "scene" for a category, such as "city street".
_SENTENCE = re.compile(r"\S\s+\S+\s+\S|\.\s*$")


def _word(value: Any) -> Any:
    """In any case, and 1.0 for 1, which is how pandas writes a column that has gaps."""
    return value.strip().lower().removesuffix(".0") if isinstance(value, str) else value


def _sentences(value: Any) -> Any:
    value = unpack_list(value)
    return [value] if isinstance(value, str) and _SENTENCE.search(value) else value


def _objects(value: Any) -> Any:
    """A list that was written into one cell, as JSON or as Python prints it."""
    for read in (json.loads, ast.literal_eval) if isinstance(value, str) else ():
        with suppress(SyntaxError, ValueError, TypeError, RecursionError):
            return read(value)
    return value


Weather = Annotated[Literal["none", "rain", "snow", "fog", "dust"], BeforeValidator(_word)]
_Flag = Annotated[bool, BeforeValidator(_word)]
_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Place = Annotated[Literal[*PLACES], BeforeValidator(_word)]  # type: ignore[valid-type]


class Question(BaseModel):
    model_config = ConfigDict(frozen=True)

    question: _Text = Field(max_length=500)
    answer: _Flag  # spelt "yes" or "no"


class Box(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: Annotated[_Text, BeforeValidator(_word)]
    box: tuple[_Share, _Share, _Share, _Share]  # left, top, right and bottom


class Labels(BaseModel):
    """None is a fact that was not labelled."""

    model_config = ConfigDict(frozen=True)

    scene: Annotated[tuple[_Text, ...], BeforeValidator(_sentences)] = ()  # captions with no word of the weather
    plain: Annotated[tuple[_Text, ...], BeforeValidator(_sentences)] = ()  # and no detail that is hard to see
    weather: Weather | None = None
    strength: float | None = Field(default=None, ge=0, le=3)
    flood: _Flag | None = None
    night: _Flag | None = None
    person: _Flag | None = None
    vehicle: _Flag | None = None
    animal: _Flag | None = None
    place: _Place | None = None
    visibility: _Share | None = None
    objects: Annotated[tuple[Box, ...] | None, BeforeValidator(_objects)] = None  # every person and vehicle
    questions: Annotated[tuple[Question, ...], BeforeValidator(_objects)] = ()

    def holds(self, tag: str) -> bool | None:
        if tag in WEATHERS:
            return None if self.weather is None else self.weather == tag
        return getattr(self, tag)


def read_labels(items: Sequence[CaptionedImage]) -> list[Labels]:
    """A set may use these names for something else, so a value that does not fit is left out with a warning."""
    for item in items:
        version = id_text(item.extra.get("format_version") or FORMAT_VERSION)
        if item.extra.get("labels") and _word(version) != str(FORMAT_VERSION):
            raise DataError(f"{item.id}: its labels have format version {version}. Upgrade raincap.")
    return read_fitting(Labels, [(item.id, item.extra) for item in items], "the label")
