"""Addresses of cameras and receivers: checking them, and speaking of them without their secrets."""

import hashlib
import re
from urllib.parse import quote, unquote, urlsplit

from raincap.errors import UsageError

HIDDEN = "***"

_SCHEME = r"[a-z][a-z0-9+]{1,15}:[/\\]{1,2}"  # pathlib turns :// into :/ or :\
# An address begins with a scheme or with `name:password@`, and runs to the end of its line, for it may hold spaces.
_ADDRESS = re.compile(rf"(?:\b{_SCHEME}|(?<![\w.-])[\w.-]{{2,64}}:(?=\S.{{0,255}}@)).*", re.IGNORECASE)
# Cameras also take passwords in the query, and some in the path: /user=admin_password=secret_channel=1.
_SECRET_TAIL = re.compile(
    r"\?|(pass|pw|token|key|auth|secret|session|sig)[a-z]{0,12}=|/(password|token|key|apikey|secret)/", re.IGNORECASE
)
_UNIFI = re.compile(r":744[17]/|\?enableSrtp", re.IGNORECASE)  # Its whole path is the secret.


def without_secrets(text: object) -> str:
    """Any message, path or address, with the secrets of the addresses in it hidden. Other text stays as it is."""

    def hide(found: re.Match[str]) -> str:
        line = found[0]
        end = line.find(": ", line.rfind("@") + 1)  # as in "ADDRESS: no such file"
        if end < 0 or re.search(_SCHEME, line[end:], re.IGNORECASE):
            return public_name(line)
        return public_name(line[:end]) + line[end:]

    return _ADDRESS.sub(hide, str(text))


def public_name(address: str) -> str:
    """What to call something that was given as an address: it, without its login, its query and tokens in its path.

    It goes by the last @ and does not parse, so that it is safe on a mistyped URL too.
    """
    scheme = found[0] if (found := re.match(_SCHEME, address, re.IGNORECASE)) else ""
    at, tail = address.rfind("@"), _SECRET_TAIL.search(address)
    shown = address[max(len(scheme), at) : tail.end() if tail else None]
    host, *path = re.split(r"([/\\])", shown)
    if scheme and at < 0:  # What is no port is a password that has lost its @.
        host = re.sub(r"^([^\[:]*):(?!\d*\??$).*", rf"\1:{HIDDEN}", host, flags=re.DOTALL)
    secret_path = bool(_UNIFI.search(address))
    is_remote = bool(scheme) or at >= 0 or bool(re.search(r"\w[.:]\w", host))  # Unlike /srv/ftp/CAM0012345.
    for place, part in enumerate(path if is_remote else []):
        if (name := part.rstrip("?/\\")) and "=" not in name and (secret_path or _is_token(name)):
            path[place] = part.replace(name, HIDDEN)
    return scheme + HIDDEN * (at >= 0) + host + "".join(path) + HIDDEN * bool(tail and shown)


def fingerprint(url: str) -> str:
    """Tells URLs apart that have one public name. It leaves out passwords, and is too short to give a token away."""
    rest = re.sub(r"(?<=://)([^:/]*):.*@", r"\1@", url)
    rest = re.sub(r"(pass|pw)[a-z]*=.*?(?=[&;]|_[a-z]+=|$)", "", rest, flags=re.IGNORECASE)
    return hashlib.sha256(rest.encode(errors="surrogateescape")).hexdigest()[:4]


def _is_token(name: str) -> bool:
    """Whether a part of a path looks random, unlike `h264Preview_01_main` or `front_door.m3u8`."""
    stem = re.sub(r"\.\w{1,4}$", "", name)
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", stem)
    scraps = sum(word.isalpha() and len(word) < 3 for word in words)
    return len(stem) >= 8 and (len(words) > 5 or scraps > 1 or bool(re.search(r"[^\W_]{16}|\d{5}", stem)))


def only_host(url: str) -> str:
    """The name of a receiver, whose path is often a secret too. `url` must come from `check_receiver`."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def login(url: str) -> tuple[str, str] | None:
    """The user's name and the password. `url` must come from `check_url`."""
    parts = urlsplit(url)
    return None if parts.username is None else (unquote(parts.username), unquote(parts.password or ""))


def check_url(url: str, schemes: tuple[str, ...], name: str) -> str:
    """The URL with its scheme in lower case and its login escaped, fit for `urlsplit`. Errors call it `name`."""
    scheme, _, rest = url.strip().partition("://")
    if scheme.lower() not in schemes:
        raise UsageError(f"{name}: its URL must begin with one of {', '.join(schemes)}")
    rest = re.sub(r"^[^/?#]*(?=@)", lambda user: quote(user[0], safe="%:", errors="surrogateescape"), rest)
    try:
        parts = urlsplit(url := f"{scheme.lower()}://{rest}")
        usable = bool(parts.hostname) and parts.port != 0
    except ValueError:  # Its message quotes the URL.
        usable = False
    if not usable:
        raise UsageError(f"{name}: bad host or port. In a password, write / ? # as %2F %3F %23")
    return url


def check_receiver(url: str, schemes: tuple[str, ...], setting: str) -> str:
    """The same for the URL of a webhook or a broker, whose host is shown."""
    url = check_url(url, schemes, setting)
    _, _, path, query, fragment = urlsplit(url)
    if "@" in path + fragment or (not path and "@" in query):  # Its host and port may be a name and half a password.
        raise UsageError(f"{setting}: in a password, write / ? # as %2F %3F %23; elsewhere, write @ as %40")
    return url
