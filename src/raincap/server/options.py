"""What the person who starts a server decides."""

import ipaddress
import re
from dataclasses import dataclass, field

from raincap.errors import UsageError


@dataclass(frozen=True)
class Guards:
    """Who may call a server, and with how much. It cannot be made so that it opens one to the network by accident."""

    host: str = "127.0.0.1"
    api_key: str | None = field(default=None, repr=False)
    no_api_key: bool = False  # The user asks for a server that anyone on the network can use.
    cors: tuple[str, ...] = ()  # origins, or "*"
    allowed_hosts: tuple[str, ...] = ()
    queue: int = 64  # requests held at once, from their first byte to their answer
    max_body: int = 32_000_000  # bytes
    upload_seconds: float = 120
    stop_seconds: float = 3  # How long a stopping server with no work left waits for slow clients.

    def __post_init__(self) -> None:
        if not (self.api_key or self.no_api_key or self.on_loopback):
            raise UsageError(
                f"Other machines can reach '{self.host}', so the server needs a key. "
                "Set RAINCAP_API_KEY or --api-key, or let anyone in with --no-api-key."
            )
        if self.api_key is not None and self.no_api_key:
            raise UsageError("--no-api-key does not go with --api-key or RAINCAP_API_KEY. Leave one out.")
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise UsageError("The API key must be one or more ASCII letters, digits or signs, with no spaces.")
        for origin in self.cors:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\sA-Z*]+", origin):
                raise UsageError(f"--cors takes an origin in lower case, such as https://example.org, not '{origin}'.")
        for name in self.allowed_hosts:
            if not re.fullmatch(r"[\w.-]+", name):
                raise UsageError(f"--allow-host takes a bare name, such as photos.example.org, not '{name}'.")

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.host)


@dataclass(frozen=True)
class Settings(Guards):
    """Of `raincap serve`."""

    frames_seconds: float = 30  # From then on, a request with several frames makes do with those looked at.
    batch_size: int = 16
    method: str = "matched"


def is_loopback(host: str) -> bool:
    """By its spelling alone: what a name resolves to is up to whoever owns the name."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".").rpartition(".")[2] == "localhost"
