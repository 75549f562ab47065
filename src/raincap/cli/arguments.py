"""Keeping a URL's password out of every message, row and log: a command that has no use for it never gets it."""

import os
import re
from itertools import pairwise

import typer

from raincap.system.urls import without_secrets

_TAKE_URLS = {"--webhook", "--mqtt"}  # of `watch`, as do its sources
_URL = re.compile(r"\w\w:[/\\].*@|^\S*\w://\S*$", re.DOTALL)  # with a login, or alone, when it may hold a token
_LOGIN = re.compile(r"[\w.-]{2,}:.+@")  # with no scheme


def without_passwords(words: list[str], app: typer.Typer) -> list[str]:
    """The command line, with the secrets hidden in each URL that will not be opened."""
    watching, safe = words[:1] == ["watch"], []
    for before, word in pairwise(["", *words]):
        name, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        option = name or (before if before.startswith("--") and "=" not in before else "")
        secret = _URL.search(value) or (_LOGIN.match(value) and not option)
        if secret and not os.path.lexists(value) and not (watching and _is_opened(option, app)):
            value = without_secrets(value)
        safe.append(name + equals + value)
    return safe


def _is_opened(option: str, app: typer.Typer) -> bool:
    """Whether `watch` opens a URL that comes after this option. After a flag, it is a source."""
    parameters = typer.main.get_command(app).commands["watch"].params  # type: ignore[attr-defined]
    return option in _TAKE_URLS or not any(option in each.opts and not each.is_flag for each in parameters)
