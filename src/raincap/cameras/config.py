"""What to watch and whom to tell, from the command's flags and from cameras.toml."""

import re
import tomllib
import unicodedata
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from raincap.cameras.streams import SCHEMES
from raincap.cameras.watching import find_source, is_device
from raincap.errors import UsageError
from raincap.facts import TAGS, THRESHOLD
from raincap.model.choices import EngineName, Speed
from raincap.model.sentences import Request
from raincap.system.urls import check_receiver, check_url, public_name
from raincap.video.recordings import check_interval
from raincap.video.selection import Selector

OFFLINE = "offline"  # a rule about the camera itself

_LARGEST_FILE = 1_000_000  # bytes
_RELEASE = 0.6  # A rule is false again below this share of its threshold.
_ADDED = ("when", "questions")  # These lists add up. Any other setting replaces the more general one.


def _as_list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


_Item = TypeVar("_Item")
_Listed = Annotated[list[_Item], BeforeValidator(_as_list)]
_Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)


class Rule(_Table):
    condition: str = Field(alias="if")  # a tag, "offline" or a yes-or-no question
    name: str = ""
    above: float = Field(THRESHOLD, gt=0, le=1)
    below: float = Field(0, gt=0, le=1)
    cooldown: _Seconds | None = None  # None for the camera's
    repeat: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return {"if": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.condition = self.condition.strip()
        if self.condition.lower() in (*TAGS, OFFLINE):
            self.condition = self.condition.lower()
        elif not Request(self.condition or None).is_yes_or_no:
            raise UsageError(
                f"'{self.condition[:80]}' is neither a yes-or-no question, such as \"Is the gate open?\", "
                f"nor one of {', '.join(TAGS)}, {OFFLINE}"
            )
        self.name, self.below = self.name or self.condition, self.below or _RELEASE * self.above
        if self.below > self.above:
            raise UsageError(f"below ({self.below:g}) must not be over above ({self.above:g})")
        return self

    @property
    def is_question(self) -> bool:
        return self.condition not in (*TAGS, OFFLINE)


class CameraOptions(_Table):
    """What may be set for one camera or for all."""

    every: float = 1.0
    refresh: _Seconds = 300.0
    combine: bool = True
    sensitivity: float = 0.5
    zones: list[list[float]] = []
    ignore: list[list[float]] = []
    newest_only: bool = False
    backlog: bool = False
    retries: int | None = Field(None, ge=0)
    insecure: bool = False
    prompt: str | None = None
    detail: bool = False
    questions: _Listed[str] = []
    when: _Listed[Rule] = []
    cooldown: _Seconds = 60.0
    repeat: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_interval(self.every)
        self.selector()
        for prompt in (self.prompt, *self.questions):
            Request(prompt)
        return self

    def selector(self) -> Selector:
        return Selector(combine=self.combine, sensitivity=self.sensitivity, zones=self.zones, ignore=self.ignore)


class CameraSettings(CameraOptions):
    source: str = Field(min_length=1, repr=False)

    @property
    def rules(self) -> list[Rule]:
        """One of each name, so a camera's own rule replaces a general one. Each has its cool-down."""
        usual = {"cooldown": self.cooldown, "repeat": self.repeat}
        return [
            rule.model_copy(update={key: value for key, value in usual.items() if getattr(rule, key) is None})
            for rule in {rule.name: rule for rule in self.when}.values()
        ]

    @property
    def asked(self) -> list[str]:
        """The questions to put about each frame."""
        return list(dict.fromkeys([*self.questions, *(rule.condition for rule in self.rules if rule.is_question)]))


class Settings(CameraOptions):
    cameras: dict[str, CameraSettings] = {}
    output: Path | None = None
    save: Path | None = None
    format: Literal["jsonl", "text"] = "jsonl"
    webhook: str | None = Field(None, repr=False)
    mqtt: str | None = Field(None, repr=False)
    model: str = "default"
    method: Literal["matched", "derained", "source", "plain"] = "matched"
    speed: Speed = "balanced"
    device: str = "auto"
    engine: EngineName = "auto"

    @model_validator(mode="after")
    def _check_receivers(self) -> Self:
        self.webhook = self.webhook and check_receiver(self.webhook, ("http", "https"), "webhook")
        self.mqtt = self.mqtt and check_receiver(self.mqtt, ("mqtt", "mqtts"), "mqtt")
        return self


def gather(sources: Sequence[str], flags: Mapping[str, Any], config: Path | None = None) -> Settings:
    """A camera's own table comes first, then the flags, then the top of the file."""
    _validated(flags, "")
    file = _read(config) if config else {}
    general = _joined(file, flags)
    tables = dict(general.pop("cameras", {}))
    for source in sources:
        name = find_source(source).name
        if any(source == table["source"] for table in tables.values()):
            raise UsageError(f"{name} is given twice")
        twins = (f"{name} #{number}" for number in range(2, len(tables) + 3))  # They may differ only in a secret.
        tables[next(each for each in (name, *twins) if each not in tables)] = {"source": source}
    if not tables:
        raise UsageError(
            f"{config}: no cameras. Add a table such as [cameras.gate], with its source"
            if config
            else "name a camera or a folder to watch, or pass --config"
        )
    shared = {key: value for key, value in general.items() if key in CameraOptions.model_fields}
    cameras = {name: _joined(shared, table) for name, table in tables.items()}
    return _validated({**general, "cameras": cameras}, f"{config}: " if config else "")


def slug(name: str) -> str:
    """A name for a topic or a folder. Unless it is the name itself, it ends in a checksum, so that no two are alike."""
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    plain = re.sub(r"[^a-z0-9_-]+", "_", letters)[:48].strip("_")
    return name if plain == name else f"{plain}_{zlib.crc32(name.encode(errors='replace')):08x}".lstrip("_")


def _joined(general: Mapping[str, Any], special: Mapping[str, Any]) -> dict[str, Any]:
    added = {key: _as_list(general.get(key, [])) + _as_list(special.get(key, [])) for key in _ADDED}
    return {**general, **special, **added}


def _read(config: Path) -> dict[str, Any]:
    """The file's settings, checked, with its paths counted from its own folder."""
    try:
        with config.open("rb") as stream:
            content = stream.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise UsageError(f"{config}: over {_LARGEST_FILE:,} bytes, which is no list of cameras")
        file = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{public_name(str(config))}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{config}: not UTF-8 text; save it again as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{config}: not valid TOML: {error}") from None
    _validated(file, f"{config}: ")

    def place(path: str) -> str:
        return str(config.parent / Path(path).expanduser())

    file |= {key: place(file[key]) for key in ("output", "save") if key in file}
    if "model" in file and Path(place(file["model"])).is_dir():
        file["model"] = place(file["model"])
    for name, table in file.get("cameras", {}).items():
        if not name.strip():
            raise UsageError(f"{config}: a camera's name is empty")
        source = table["source"]
        if "://" in source:
            try:
                check_url(source, SCHEMES, public_name(source))
            except UsageError as error:
                raise UsageError(f"{config}: cameras.{name}.source: {error}") from None
        elif not is_device(source):
            if public_name(source) != source and not Path(place(source)).is_dir():
                raise UsageError(f"{config}: cameras.{name}.source: no such folder; nor is it a URL")
            table["source"] = place(source)
    return file


def _validated(given: Mapping[str, Any], where: str) -> Settings:
    try:
        return Settings.model_validate(given)
    except ValidationError as error:  # It holds the values, passwords and all.
        first = error.errors()[0]
        key = ".".join(part for part in first["loc"] if isinstance(part, str))
        cause = "no such setting" if first["type"] == "extra_forbidden" else first["msg"].removeprefix("Value error, ")
        raise UsageError(where + (f"{key}: {cause}" if key else cause)) from None
