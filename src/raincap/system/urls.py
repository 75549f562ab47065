"""Addresses of cameras and receivers, and how to name one without its password."""

import re
from urllib.parse import SplitResult, unquote, urlsplit

from raincap.errors import UsageError

SCHEMES = ("rtsp", "rtsps", "http", "https")

_SCHEME = re.compile(r"[a-z]+://", re.IGNORECASE)
# Cameras also take passwords in the query, and some in the path: /user=admin_password=secret_channel=1.
_SECRET_TAIL = re.compile(r"\?|(pass|pw|token|key|auth|secret)[a-z]*=", re.IGNORECASE)


def without_secrets(address: str) -> str:
    """Hide all up to the last @, and the query. It does not parse, so it is safe on a mistyped URL too."""
    start = scheme.end() if (scheme := _SCHEME.match(address)) else 0
    at, tail = address.rfind("@"), _SECRET_TAIL.search(address)
    shown = address[max(start, at) : tail.end() if tail else None]
    return address[:start] + ("***" if at >= 0 else "") + shown + ("***" if tail and shown else "")


def host_and_path(url: str) -> SplitResult:
    """Parsed without the login, in which a bracket would pass for part of an IPv6 address."""
    return urlsplit("//" + re.sub(r"^[^/?#]*@", "", url.partition("://")[2]))


def only_host(url: str) -> str:
    """The name of a receiver, whose path is often a secret too. `url` must have passed `check_receiver`."""
    return f"{url.partition('://')[0]}://{host_and_path(url).netloc}"


def login(url: str) -> tuple[str, str] | None:
    """The user's name and the password."""
    found = re.match(r"([^/?#:]*):?([^/?#]*)@", url.partition("://")[2])
    return (unquote(found[1]), unquote(found[2])) if found else None


def check_url(url: str) -> str:
    """The URL as FFmpeg wants it, with its scheme in lower case."""
    return _checked(url, SCHEMES, without_secrets(url), "a stream's URL")


def check_receiver(url: str, schemes: tuple[str, ...], setting: str) -> str:
    """The same for the URL of a webhook or a broker, no part of which is repeated in an error."""
    url = _checked(url, schemes, setting, "its URL")
    if "@" in host_and_path(url).path:  # What passed for the host and the port may be a name and half a password.
        raise UsageError(f"{setting}: in a password, write / as %2F; in a path, write @ as %40")
    return url


def _checked(url: str, schemes: tuple[str, ...], name: str, what: str) -> str:
    scheme, _, rest = url.partition("://")
    if scheme.lower() not in schemes:
        raise UsageError(f"{name}: {what} must begin with one of {', '.join(schemes)}")
    try:
        parts = host_and_path(url)
        usable = bool(parts.hostname) and parts.port != 0
    except ValueError:  # Its message quotes the URL.
        usable = False
    if not usable:
        raise UsageError(f"{name}: bad host or port. In a password, write / ? # as %2F %3F %23")
    return f"{scheme.lower()}://{rest}"
