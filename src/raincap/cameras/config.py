"""What to watch and whom to tell, from the command's flags and from cameras.toml."""

import os
import re
import tomllib
import unicodedata
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, ValidationInfo
from pydantic.dataclasses import dataclass

from raincap.cameras.rules import Rule, Seconds
from raincap.cameras.sources import check_source, kind_of, name_among
from raincap.cameras.sources.folders import Folder
from raincap.cameras.sources.samples import SourceOptions
from raincap.errors import RaincapError, UsageError, one_line
from raincap.model.choices import EngineName, Speed
from raincap.model.request import Request
from raincap.system.urls import check_receiver, public_name
from raincap.video.zones import WHOLE, Box, Zone, as_zones

_LARGEST_FILE = 1_000_000  # bytes
_PATHS = ("output", "save", "history")
_QUOTES = r"in double quotes a backslash begins an escape, so put a Windows path in single quotes: 'D:\ftp\road'"
_HOST = re.compile(r"(\d+(\.\d+){3}|[\w.-]+(:\d+|\.(local|lan|home|com|net|org)))(:\d+)?(/|$)")
_ADDED = ("when", "questions")  # These lists add up. Any other setting replaces the more general one.


def _as_list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


_Item = TypeVar("_Item")
_Listed = Annotated[list[_Item], BeforeValidator(_as_list)]
_Zones = Annotated[list[Zone], BeforeValidator(as_zones)]
_Settings = TypeVar("_Settings")
_STRICT = ConfigDict(extra="forbid", hide_input_in_errors=True)


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class StateSettings:
    examples: Path  # It has a subfolder of whole frames for each state.
    zone: str | None = Field(None, alias="in")


def _refers(given: Rule | StateSettings, camera: ValidationInfo) -> Rule | StateSettings:
    """Only to the camera's own zones and states. Those are not known if they have a mistake themselves."""
    zones, states = camera.data.get("zones"), camera.data.get("states")
    if given.zone and zones is not None and given.zone not in (zone.name for zone in zones):
        raise UsageError(f"the camera has no zone '{given.zone}'. Name it in its table `zones`")
    if isinstance(given, Rule) and given.state and states is not None and given.state[0] not in states:
        raise UsageError(f"'{given.condition}' needs the camera's table `states.{given.state[0]}`, with its examples")
    return given


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class CameraOptions(SourceOptions):
    """What may be set for one camera or for all."""

    every: float = Field(1.0, ge=0.001, allow_inf_nan=False)
    sensitivity: float = Field(0.5, ge=0, le=1)
    zones: _Zones = Field(default_factory=list)
    ignore: _Zones = Field(default_factory=list)
    method: Literal["matched", "derained", "source", "plain"] = "matched"
    refresh: Seconds = 300.0
    questions: _Listed[Annotated[str, AfterValidator(lambda text: Request(text).prompt)]] = Field(default_factory=list)
    states: dict[str, StateSettings] = Field(default_factory=dict)
    when: _Listed[Rule] = Field(default_factory=list)
    cooldown: Seconds = 60.0
    repeat: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        Request(self.prompt)


@dataclass(frozen=True, kw_only=True, config=_STRICT)
class CameraSettings(CameraOptions):
    source: str = Field(min_length=1, repr=False)
    states: dict[str, Annotated[StateSettings, AfterValidator(_refers)]] = Field(default_factory=dict)
    when: _Listed[Annotated[Rule, AfterValidator(_refers)]] = Field(default_factory=list)

    def box_of(self, zone: str | None) -> Box:
        """Around the zone of this name, or else the whole frame."""
        return next((each.box for each in self.zones if each.name == zone), WHOLE)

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
        """The questions to put about each whole frame."""
        of_rules = (rule.condition for rule in self.rules if rule.is_question and not rule.zone)
        return list(dict.fromkeys([*self.questions, *of_rules]))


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
    general = _joined(_checked(_read(config), config, flags) if config else {}, flags)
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
    cameras = {name: _joined(_shared(general), table) for name, table in tables.items()}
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


def _shared(general: Mapping[str, Any]) -> dict[str, Any]:
    return {each.name: general[each.name] for each in fields(CameraOptions) if each.name in general}


def _read(config: Path) -> dict[str, Any]:
    try:
        with config.open("rb") as stream:
            content = stream.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise UsageError(f"{config}: over {_LARGEST_FILE:,} bytes, which is no list of cameras")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{public_name(str(config))}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{config}: not UTF-8 text; save it again as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        advice = f"; {_QUOTES}" if re.search("escape|hex", str(error), re.IGNORECASE) else ""
        raise UsageError(f"{config}: not valid TOML: {error}{advice}") from None


def _checked(file: dict[str, Any], config: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The file's settings, with its paths counted from its own folder. The error has a line for each mistake."""
    tables = _tables(file.get("cameras"))
    general = _mistakes(Settings, file | {"cameras": {}} if tables and tables == file["cameras"] else file)
    mistakes = [*general]
    for name, table in tables.items():
        own = _mistakes(CameraSettings, _joined(_shared(_joined(file, flags)), table))
        mistakes += [f"cameras.{name}.{each}".replace(".: ", ": ", 1) for each in own if each not in general]
        mistakes += ["a camera's name is empty"] * (not name.strip())

    def place(table: dict[str, Any], key: str, within: str = "") -> None:
        try:
            if isinstance(table.get(key), str):
                table[key] = (_source_at if key == "source" else _path_at)(table[key], config.parent)
        except RaincapError as error:
            mistakes.append(f"{within}{key}: {error}")

    for key in _PATHS:
        place(file, key)
    for within, table in {"": file, **{f"cameras.{name}.": table for name, table in tables.items()}}.items():
        if within:
            place(table, "source", within)
        for name, state in _tables(table.get("states")).items():
            place(state, "examples", f"{within}states.{name}.")
    _refuse(mistakes, f"{config}: ")
    if "model" in file and os.path.isdir(folder := config.parent / os.path.expanduser(file["model"])):  # noqa: PTH111, PTH112
        file["model"] = str(folder)
    return file


def _tables(given: Any) -> dict[str, dict[str, Any]]:
    return {name: each for name, each in given.items() if isinstance(each, dict)} if isinstance(given, dict) else {}


def _path_at(path: str, folder: Path) -> str:
    if re.search(r"[\x00-\x1f]", path):
        raise UsageError(_QUOTES)
    if os.name != "nt" and re.match(r"[A-Za-z]:[\\/]|\\\\", path):
        raise UsageError("this is a Windows path; give the place where that folder is mounted on this machine")
    return str(folder / os.path.expanduser(path))  # noqa: PTH111  It leaves an unknown user's name alone.


def _source_at(source: str, folder: Path) -> str:
    if kind_of(source) is Folder:
        given, source = source, _path_at(source, folder)
        # What seems to hold a host or a secret is a mistyped URL, and no share that is yet to be mounted.
        mistyped = _HOST.match(given) or re.match(r"(rtsp|http)s?[:;/]", given, re.IGNORECASE)
        if (mistyped or public_name(given) != given) and not os.path.isdir(source):  # noqa: PTH112
            raise UsageError("no such folder. A camera's address must begin with rtsp:// or http://")
    check_source(source, may_be_missing=True)
    return source


def validated(kind: type[_Settings], given: Mapping[str, Any], where: str = "") -> _Settings:
    _refuse(_mistakes(kind, given), where)
    return TypeAdapter(kind).validate_python(given)


def _refuse(mistakes: Sequence[str], where: str) -> None:
    if mistakes:
        raise UsageError("\n".join(one_line(where + each.removeprefix(": ")) for each in dict.fromkeys(mistakes)))


def _mistakes(kind: type, given: Mapping[str, Any]) -> list[str]:
    """Each as its key and its cause. Pydantic's own text holds the values, passwords and all."""
    try:
        TypeAdapter(kind).validate_python(given)
    except ValidationError as error:
        found = []
        for each in error.errors():
            keys = [part for part in each["loc"] if isinstance(part, str)]
            unknown = each["type"] in ("extra_forbidden", "unexpected_keyword_argument")
            cause = _unknown(keys) if unknown else each["msg"].removeprefix("Value error, ")
            found.append(f"{'.'.join(keys)}: {cause.removeprefix('.'.join(keys) + ': ')}")
        return found
    return []


def _unknown(keys: Sequence[str]) -> str:
    general, own = ([each.name for each in fields(kind)] for kind in (Settings, CameraSettings))
    if keys[-1] in general and keys[-1] not in own:
        return "it holds for all cameras, so move it to the top of the file, above the first [table]"
    if keys[-1] in own and len(keys) > 1:
        return "move it directly under the camera's own [cameras.NAME]"
    if keys[-1] == "source":
        return "put it under a table such as [cameras.gate]"
    of_rules = [field.alias or name for name, field in Rule.model_fields.items()]
    known = {"when": of_rules, "states": ["examples", "in"]}.get(keys[0]) if len(keys) > 1 else None
    like = ["in"] if known and keys[-1] == "zone" else get_close_matches(keys[-1], known or general + own, 1)
    return "no such setting" + (f"; did you mean `{like[0]}`?" if like else "")
