"""What programs can call in the raincap that is imported: commands, routes, and the Python names that the docs give."""

import dataclasses
import inspect
import pkgutil
from enum import Enum
from itertools import count
from typing import get_args, get_type_hints

import httpx
import typer
from serving import serving

import raincap.errors
import raincap.video
from raincap.cli import app

# Beside everything that `raincap` and `raincap.video` export.
DOCUMENTED = {
    "raincap.cli": ["main"],
    "raincap.errors": [name for name in vars(raincap.errors) if name.endswith("Error")],
    "raincap.media.images": ["load_image", "to_float"],
    "raincap.datasets.captions": ["CaptionedImage", "read_captions", "require_images"],
    "raincap.datasets.rainy_format": ["read_layer"],
    "raincap.datasets.stored_pairs": ["open_pairs"],
    "raincap.evaluation.metrics": ["Scorer", "Scores", "compare"],
    "raincap.evaluation.statistics": ["won_back"],
    "raincap.weather.depth_sources": ["open_depth"],
    "raincap.weather.streaks": ["NoiseStreaks"],
    "raincap.weather.synthesis": ["Weather", "render"],
}


def commands():
    """Each command's arguments by position and its flags by spelling, as in "train 1" and "train --set"."""
    described = {}
    for name, command in typer.main.get_command(app).commands.items():
        hints, places = get_type_hints(command.callback), count(1)
        for each in command.params:
            spellings = [*each.opts, *each.secondary_opts] if each.param_type_name == "option" else [next(places)]
            described |= {f"{name} {spelling}": _option(each, hints[each.name]) for spelling in spellings}
    return described


def routes():
    """For each route, its parameters with their defaults, and the fields of its JSON request and answer."""
    with serving() as server:
        schema = httpx.get(f"http://127.0.0.1:{server.port}/openapi.json", trust_env=False).json()

    def fields(message):
        name = message.get("content", {}).get("application/json", {}).get("schema", {}).get("$ref")
        return list(schema["components"]["schemas"][name.split("/")[-1]]["properties"]) if name else []

    return {
        f"{method.upper()} {path}": {
            "parameters": {each["name"]: each["schema"].get("default") for each in route.get("parameters", [])},
            "request": fields(route.get("requestBody", {})),
            "answer": fields(route["responses"]["200"]),
        }
        for path, methods in schema["paths"].items()
        for method, route in methods.items()
    }


def python_names():
    """Each public function and class, and each public member of those classes."""
    modules = {"raincap": raincap.__all__, "raincap.video": raincap.video.__all__, **DOCUMENTED}
    described = {}
    for name in (f"{module}:{name}" for module, names in modules.items() for name in names):
        found = pkgutil.resolve_name(name)
        described[name] = python_name(name)
        if inspect.isclass(found):
            described |= {f"{name}.{each}": python_name(f"{name}.{each}") for each in vars(found) if each[0] != "_"}
    return described


def python_name(name):
    found = pkgutil.resolve_name(name)
    if inspect.isclass(found) and issubclass(found, Exception):
        return {"bases": [base.__name__ for base in found.__mro__[1:]]}
    if not callable(found):
        return {}
    parameters = inspect.signature(found).parameters.values()
    described = {"parameters": [f"{each.kind.name} {each.replace(annotation=each.empty)}" for each in parameters]}
    if dataclasses.is_dataclass(found):
        described["fields"] = [field.name for field in dataclasses.fields(found)]
    return described


def _option(parameter, hint):
    while get_args(hint):  # It is optional, or a list.
        hint = get_args(hint)[0]
    return {
        "takes": [each.value for each in hint] if issubclass(hint, Enum) else hint.__name__,
        "default": parameter.default.value if isinstance(parameter.default, Enum) else parameter.default,
        "required": parameter.required,
        "many": parameter.multiple or parameter.nargs == -1,
    }
