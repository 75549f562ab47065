"""What to watch and whom to tell, from the command's flags and from cameras.toml."""

import re
import tomllib
import unicodedata
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from raincap.cameras.rules import Rule, Seconds
from raincap.cameras.sources import check_source, kind_of, name_among
from raincap.cameras.sources.folders import Folder
from raincap.cameras.sources.samples import SourceOptions
from raincap.errors import RaincapError, UsageError
from raincap.model.choices import EngineName, Speed
from raincap.model.request import Request
from raincap.system.urls import check_receiver, public_name
from raincap.video.zones import Zone, as_zones

_LARGEST_FILE = 1_000_000  # bytes
_ADDED = ("when", "questions")  # These lists add up. Any other setting replaces the more general one.


def _as_list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


_Item = TypeVar("_Item")
_Listed = Annotated[list[_Item], BeforeValidator(_as_list)]
_Zones = Annotated[list[Zone], BeforeValidator(as_zones)]
_Settings = TypeVar("_Settings")
_STRICT = ConfigDict(extra="forbid", hide_input_in_errors=True)


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class CameraOptions(SourceOptions):
    """What may be set for one camera or for all."""

    zones: _Zones = Field(default_factory=list)
    ignore: _Zones = Field(default_factory=list)
    method: Literal["matched", "derained", "source", "plain"] = "matched"
    refresh: Seconds = 300.0
    questions: _Listed[str] = Field(default_factory=list)
    when: _Listed[Rule] = Field(default_factory=list)
    cooldown: Seconds = 60.0
    repeat: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for prompt in (self.prompt, *self.questions):
            Request(prompt)


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class StateSettings:
    examples: Path  # It has a subfolder of whole frames for each state.
    zone: str | None = Field(None, alias="in")


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class CameraSettings(CameraOptions):
    source: str = Field(min_length=1, repr=False)
    states: dict[str, StateSettings] = Field(default_factory=dict)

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


def _receiver(setting: str, *schemes: str) -> AfterValidator:
    return AfterValidator(lambda url: url and check_receiver(url, schemes, setting))


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class Settings(CameraOptions):
    cameras: dict[str, CameraSettings] = Field(default_factory=dict)
    output: Path | None = None
    save: Path | None = None
    history: Path | None = None
    history_days: float = Field(30, gt=0, le=36_500)
    format: Literal["jsonl", "text"] = "jsonl"
    webhook: Annotated[str | None, _receiver("webhook", "http", "https")] = Field(None, repr=False)
    mqtt: Annotated[str | None, _receiver("mqtt", "mqtt", "mqtts")] = Field(None, repr=False)
    notify: _Listed[str] = Field(default_factory=list, repr=False)
    model: str = "default"
    speed: Speed = "balanced"
    device: str = "auto"
    engine: EngineName = "auto"


def gather(sources: Sequence[str], flags: Mapping[str, Any], config: Path | None = None) -> Settings:
    """A camera's own table comes first, then the flags, then the top of the file."""
    validated(Settings, flags)
    file = _read(config) if config else {}
    general = _joined(file, flags)
    tables = dict(general.pop("cameras", {}))
    for source in sources:
        check_source(source)
        name = name_among(source, sources)
        if any(source == table["source"] for table in tables.values()):
            raise UsageError(f"{name} is given twice")
        twins = (f"{name} #{number}" for number in range(2, len(tables) + 3))  # They may differ only in a password.
        tables[next(each for each in (name, *twins) if each not in tables)] = {"source": source}
    if not tables:
        raise UsageError(
            f"{config}: no cameras. Add a table such as [cameras.gate], with its source"
            if config
            else "name a camera or a folder to watch, or pass --config"
        )
    shared = {each.name: general[each.name] for each in fields(CameraOptions) if each.name in general}
    cameras = {name: _joined(shared, table) for name, table in tables.items()}
    settings = validated(Settings, {**general, "cameras": cameras}, f"{config}: " if config else "")
    for source in (camera.source for camera in settings.cameras.values() if kind_of(camera.source) is Folder):
        if settings.save and settings.save.resolve().is_relative_to(Path(source).resolve()):
            raise UsageError(f"{settings.save} is inside {source}, where each saved frame would be an upload")
    return settings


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
    validated(Settings, file, f"{config}: ")

    def place(path: str) -> str:
        return str(config.parent / Path(path).expanduser())

    file |= {key: place(file[key]) for key in ("output", "save", "history") if key in file}
    if "model" in file and Path(place(file["model"])).is_dir():
        file["model"] = place(file["model"])
    for name, table in file.get("cameras", {}).items():
        if not name.strip():
            raise UsageError(f"{config}: a camera's name is empty")
        for state in table.get("states", {}).values():
            state["examples"] = place(state["examples"])
        source = table["source"]
        try:
            if kind_of(source) is Folder:
                table["source"] = place(source)
            check_source(table["source"], may_be_missing=True)
        except RaincapError as error:
            raise UsageError(f"{config}: cameras.{name}.source: {error}") from None
        # What seems to hold a secret is a mistyped URL, and no share that is yet to be mounted.
        if kind_of(source) is Folder and public_name(source) != source and not Path(place(source)).is_dir():
            raise UsageError(f"{config}: cameras.{name}.source: no such folder; nor is it a URL")
    return file


def validated(kind: type[_Settings], given: Mapping[str, Any], where: str = "") -> _Settings:
    try:
        return TypeAdapter(kind).validate_python(given)
    except ValidationError as error:  # It holds the values, passwords and all.
        first = error.errors()[0]
        key = ".".join(part for part in first["loc"] if isinstance(part, str))
        unknown = first["type"] in ("extra_forbidden", "unexpected_keyword_argument")
        cause = "no such setting" if unknown else first["msg"].removeprefix("Value error, ").removeprefix(f"{key}: ")
        raise UsageError(where + (f"{key}: {cause}" if key else cause)) from None
