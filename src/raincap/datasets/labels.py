"""The facts that a captioned set may give for a photo, beside its captions. See docs/caption-files.md."""

import logging
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from raincap.datasets.captions import CaptionedImage
from raincap.datasets.records import name_some
from raincap.errors import DataError
from raincap.facts import WEATHERS

FORMAT_VERSION = 1

logger = logging.getLogger(__name__)


class Question(BaseModel):
    model_config = ConfigDict(frozen=True)

    question: str = Field(min_length=1, max_length=500)
    answer: bool  # spelt "yes" or "no"


class Labels(BaseModel):
    """None is a fact that was not labelled."""

    model_config = ConfigDict(frozen=True)

    scene: tuple[str, ...] = ()  # captions with no word of the weather
    weather: Literal["none", "rain", "snow", "fog", "dust"] | None = None
    strength: float | None = Field(default=None, ge=0, le=3)
    flood: bool | None = None
    night: bool | None = None
    person: bool | None = None
    vehicle: bool | None = None
    questions: tuple[Question, ...] = ()

    def holds(self, tag: str) -> bool | None:
        if tag in WEATHERS:
            return None if self.weather is None else self.weather == tag
        return getattr(self, tag)


def read_labels(items: Sequence[CaptionedImage]) -> list[Labels]:
    """A set may use these names for something else, so a value that does not fit is left out with a warning."""
    labels: list[Labels] = []
    unfit: dict[str, list[str]] = {}
    for item in items:
        fields = {name: value for name, value in item.extra.items() if value not in (None, "")}
        if fields.get("labels") and fields.get("format_version", FORMAT_VERSION) not in (FORMAT_VERSION, "1"):
            raise DataError(f"{item.id}: its labels have format version {fields['format_version']}. Upgrade raincap.")
        if isinstance(fields.get("weather"), str):
            fields["weather"] = fields["weather"].strip().lower()
        if isinstance(fields.get("scene"), str):  # as `raincap caption --format imagefolder` writes it
            fields["scene"] = [fields["scene"]]
        try:
            labels.append(Labels.model_validate(fields))
        except ValidationError as error:
            for name in dict.fromkeys(str(fault["loc"][0]) for fault in error.errors()):
                unfit.setdefault(name, []).append(item.id)
                del fields[name]
            labels.append(Labels.model_validate(fields))
    for name, photos in unfit.items():
        logger.warning("'%s' is not a label that raincap knows, and is left out, for %s", name, name_some(photos))
    return labels
