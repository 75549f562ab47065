"""What the person who starts the server decides."""

import ipaddress
import re
from dataclasses import dataclass, field

from raincap.errors import UsageError


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    api_key: str | None = field(default=None, repr=False)
    cors: tuple[str, ...] = ()  # origins, or "*"
    allowed_hosts: tuple[str, ...] = ()
    queue: int = 64  # requests held at once, from their first byte to their answer
    max_body: int = 32_000_000  # bytes
    upload_seconds: float = 120
    frames_seconds: float = 30  # From then on, a request with several frames makes do with those looked at.
    stop_seconds: float = 3  # How long a stopping server with no work left waits for slow clients.
    batch_size: int = 16
    method: str = "matched"

    def __post_init__(self) -> None:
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


def is_loopback(host: str) -> bool:
    """By its spelling alone: what a name resolves to is up to whoever owns the name."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".").rpartition(".")[2] == "localhost"
