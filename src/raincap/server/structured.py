"""Answers in the shape of a flat JSON schema. Each field is read from the caption or asked as a question."""

import json
import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from raincap.errors import UsageError
from raincap.facts import OBJECTS, TAGS, THRESHOLD
from raincap.model.result import Caption
from raincap.server.chat_text import beyond_sight, title_of

MOST_QUESTIONS, MOST_FIELDS = 32, 64
MOST_ASKED, MOST_WRITTEN = 16_000, 50_000  # characters of all the questions, and of the schema

Answers = Mapping[str | None, Caption]  # by prompt; the caption is under None

_LEAST_CHANCE = 0.2  # With every option below this, none of them is true.
_OTHERWISE = {"none", "other", "unknown", "nothing", "neither"}
_FAIR = {"clear", "fair", "dry"}
_CHECKS = {
    *("allOf", "oneOf", "not", "if", "const", "$dynamicRef", "dependencies", "dependentRequired", "dependentSchemas"),
    *("exclusiveMaximum", "exclusiveMinimum", "multipleOf", "format", "pattern"),
    *("maxProperties", "minProperties", "patternProperties", "propertyNames"),
}
_OF_THE_RESULT = re.compile(r"(confidence|visibility)( (score|level|percent(age)?))?")
_COUNTING = re.compile(
    r"\b(how many|(head ?)?counts?|n|num|number|total|amount|integer|of|the|this|are|is|there|in|can|do|you|see"
    r"|seen|found|detected|visible|present|shown|photo|image|picture|scene|frame|view|camera)\b"
)


class Unanswerable(Exception):
    """The schema is sound, but this picture gives no value for a field that needs one."""


class _Schema(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    type: str | list[str] = []
    description: str = ""
    properties: dict[str, "_Schema"] = {}
    required: list[str] | bool = []
    enum: list[Any] = []
    any_of: list["_Schema"] = Field([], alias="anyOf")
    ref: str = Field("", alias="$ref")
    defs: dict[str, "_Schema"] = Field({}, alias="$defs")
    min_length: int = Field(0, alias="minLength")
    max_length: int | None = Field(None, alias="maxLength", ge=1)
    minimum: float = 0
    maximum: float | None = None

    @property
    def types(self) -> set[str]:
        return {self.type} if isinstance(self.type, str) else set(self.type)

    def allows(self, kind: str) -> bool:
        return kind in self.types or not self.types


@dataclass(frozen=True)
class _Field:
    read: Callable[[Answers], object]  # None if the picture gives no value
    questions: tuple[str, ...] = ()
    nullable: bool = False


class Form:
    """Refuses, before any work is done, a schema that raincap could fill only by guessing."""

    def __init__(self, schema: dict[str, Any]) -> None:
        root = _root_of(schema)
        self._fields, faults = {}, []
        for name, each in root.properties.items():
            try:
                self._fields[name] = _plan(name, each, root.defs)
            except UsageError as error:
                faults.append(f"'{name[:60]}' {error}.")
        if faults:
            raise UsageError(f"In the schema, {' '.join(faults[:8])}")
        questions = dict.fromkeys(question for each in self._fields.values() for question in each.questions)
        if len(questions) > MOST_QUESTIONS:
            raise UsageError(f"The schema needs {len(questions)} questions, and the limit is {MOST_QUESTIONS}.")
        if (length := sum(map(len, questions))) > MOST_ASKED:
            raise UsageError(f"The schema's questions have {length:,} characters, and the limit is {MOST_ASKED:,}.")
        self.prompts: list[str | None] = [None, *questions]

    def fill(self, answers: Answers) -> dict[str, object]:
        blank, values = answers[None].blank, {}
        for name, field in self._fields.items():
            values[name] = None if blank and field.questions else field.read(answers)
            if values[name] is None and not field.nullable:
                raise Unanswerable(f"raincap cannot tell '{name}' from this {'blank frame' if blank else 'picture'}.")
        return values


def _root_of(schema: dict[str, Any]) -> _Schema:
    """Its size is checked first, as each field may expand the same long definition."""
    if (length := len(json.dumps(schema, ensure_ascii=False))) > MOST_WRITTEN:
        raise UsageError(f"The schema has {length:,} characters, and the limit is {MOST_WRITTEN:,}.")
    try:
        root = _Schema.model_validate(schema)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise UsageError(f"The schema is not valid at '{place[:200]}'.") from error
    if not (root.allows("object") and 0 < len(root.properties) <= MOST_FIELDS):
        raise UsageError(f"The schema must be an object with 1 to {MOST_FIELDS} properties.")
    if checks := (_CHECKS | {"anyOf", "enum", "$ref"}).intersection(schema):
        raise UsageError(f"The schema has '{min(checks)}', which raincap cannot keep to.")
    if isinstance(root.required, list) and (missing := set(root.required).difference(root.properties)):
        raise UsageError(f"The schema requires '{min(missing)[:60]}', which is not among its properties.")
    return root


def _plan(name: str, schema: _Schema, defs: Mapping[str, _Schema]) -> _Field:
    value, nullable = _unwrap(schema, defs)
    words = _words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    about, types = (schema.description or value.description).strip(), value.types - {"null"}
    options = [each for each in value.enum if each is not None]

    if len(options) > MOST_FIELDS:
        raise UsageError(f"has {len(options):,} options, which are each a question, and the limit is {MOST_QUESTIONS}")
    if unseen := beyond_sight(" ".join([words, about, *map(str, options)])):
        raise UsageError(f"asks about '{unseen}', which raincap cannot judge from a picture")
    if checks := _CHECKS.intersection(value.model_extra or ()):
        raise UsageError(f"has '{min(checks)}', which raincap cannot keep to")
    if value.min_length > 1 or (options and value.max_length):
        raise UsageError(f"has '{'minLength' if value.min_length > 1 else 'maxLength'}', which raincap cannot keep to")
    if value.enum:
        if not (options and all(isinstance(each, str) for each in options) and value.allows("string")):
            raise UsageError("is an enum of something other than strings")
        field = _choice(words, options)
    elif types in ({"number"}, {"integer"}):
        field = _share(words, about, value) if _OF_THE_RESULT.fullmatch(words) else _count(words, about, value)
    elif types == {"boolean"}:
        field = _boolean(words, about)
    elif types == {"string"}:
        field = _string(words, about, value.max_length)
    else:
        raise UsageError("is not a boolean, a number, a string or an enum; the schema must be flat")
    return replace(field, nullable=nullable)


def _unwrap(schema: _Schema, defs: Mapping[str, _Schema]) -> tuple[_Schema, bool]:
    """The schema of the value itself, behind any "this or null" and any reference, and whether null will do."""
    choices = [each for each in schema.any_of if each.types != {"null"}] or [schema]
    value = defs.get(choices[0].ref.removeprefix("#/$defs/"), choices[0])
    beside = schema.model_fields_set - {"any_of", "ref", "title", "description", "default"}
    if len(choices) > 1 or (value is not schema and beside) or value.any_of:
        raise UsageError("has several types; give it one")
    if value.ref:
        raise UsageError("has a $ref that does not lead straight to one of $defs")
    return value, len(choices) < len(schema.any_of) or (value.allows("null") and None in (value.enum or [None]))


def _boolean(words: str, about: str) -> _Field:
    if about.endswith("?"):
        question = about
    elif claim := re.match(r"(?:true (?:if|when)|whether(?: or not)?) ([^.,;]+)", about, re.IGNORECASE):
        question = f"Is it true that {claim[1]}?"
    elif not words or re.search(r"\b(no|not|without)\b", words):
        raise UsageError("needs a yes-or-no question as its description")
    elif re.match(r"(is|are|does) ", words):
        question = f"{words.capitalize()}?"
    else:
        question = _is_there(re.sub(r"^(has|contains|any) | (detected|present|visible|seen)$", "", words))
    prompt = _yes_or_no(question)
    return _Field(lambda answers: _verdict(answers[prompt]), (prompt,))


def _choice(words: str, options: list[str]) -> _Field:
    """Each option is a yes-or-no question. One such as "none" is not asked: it is what is left."""
    unasked = _OTHERWISE | _FAIR if "weather" in words else _OTHERWISE
    otherwise = next((each for each in options if each.lower() in unasked), None)
    unknown = next((each for each in options if each.lower() == "unknown"), None)
    prompts = {
        each: _yes_or_no(_is_there(each) if each.lower() in TAGS else f"Is the {words} {each.replace('_', ' ')}?")
        for each in options
        if each.lower() not in unasked
    }

    def read(answers: Answers) -> str | None:
        chances = {each: _chance(answers[prompt]) for each, prompt in prompts.items()}
        told = {each: chance for each, chance in chances.items() if chance is not None}
        all_told = len(told) == len(chances)
        likely = [each for each in told if told[each] >= (_LEAST_CHANCE if all_told and not otherwise else THRESHOLD)]
        return max(likely, key=told.__getitem__, default=otherwise if all_told else unknown)

    return _Field(read, tuple(prompts.values()))


def _string(words: str, about: str, longest: int | None) -> _Field:
    def cut(text: str | None) -> str | None:
        return textwrap.wrap(text, longest)[0] if text and longest else text

    if about.endswith("?"):
        return _Field(lambda answers: cut(answers[about].text), (about,))
    if words == "scene":
        return _Field(lambda answers: cut(answers[None].scene))
    if words == "weather":
        return _Field(lambda answers: cut(answers[None].weather))
    kind = re.sub(r"^(short|brief|event|scene|image|photo) ", "", words)
    if kind == "title":
        return _Field(lambda answers: cut(title_of(answers[None].text)))
    if kind in ("caption", "description", "summary", "text", "alt", "alt text"):
        return _Field(lambda answers: cut(answers[None].text))
    raise UsageError("needs a question as its description, or a name such as 'description' or 'title'")


def _share(words: str, about: str, schema: _Schema) -> _Field:
    """A field of the result, stretched from 0 to 1 over the schema's range."""
    whole, lowest, highest = "integer" in schema.types, schema.minimum, schema.maximum
    if highest is None:
        highest = 100 if whole or re.search(r"\b100\b|percent|%", f"{words} {about}") else 1
    if not 0 < highest - lowest < 1e9:
        raise UsageError("needs a maximum above its minimum, such as 0 to 100")

    def read(answers: Answers) -> float | None:
        if (share := getattr(answers[None], words.split()[0])) is None:
            return None
        value = round(lowest + share * (highest - lowest), None if whole else 3)
        return value if lowest <= value <= highest else None

    return _Field(read)


def _count(words: str, about: str, schema: _Schema) -> _Field:
    """Of a kind of object, or of all those of a tag. Any further word, as in "red cars", asks for what is not known."""
    kind = _COUNTING.sub("", _words(about)).strip() or _COUNTING.sub("", words).strip()
    kind = "person" if kind in ("people", "humans") else kind
    names = {name for name, tag in OBJECTS.items() if re.fullmatch(rf"({name}|{tag or name})(e?s)?", kind)}
    if not names:
        raise UsageError("is a number, but not 'confidence', 'visibility' or a count of people, vehicles or animals")

    def read(answers: Answers) -> int | None:
        if "animal" not in answers[None].tags:  # Only the detector gives this tag. Without it, nothing was looked for.
            return None
        count = sum(each["name"] in names for each in answers[None].objects)
        return count if schema.minimum <= count and (schema.maximum is None or count <= schema.maximum) else None

    return _Field(read)


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text)).lower()


def _is_there(thing: str) -> str:
    return f"Is there any {thing} in this photo?"


def _yes_or_no(question: str) -> str:
    return f"{question} Answer yes or no."


def _chance(answer: Caption) -> float | None:
    """Of yes. None if raincap cannot tell, or did not understand the question."""
    return None if answer.probability == THRESHOLD else answer.probability


def _verdict(answer: Caption) -> bool | None:
    return None if (chance := _chance(answer)) is None else chance > THRESHOLD
