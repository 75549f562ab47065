"""Who may call. Any page that the user has open can send requests to loopback, so that is not enough."""

import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from raincap.server.problems import problem
from raincap.server.settings import Settings, is_loopback

_PUBLIC = ("/", "/docs", "/openapi.json", "/health")


class Access:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self.app, self.settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self.app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, reading = Headers(scope=scope), scope["method"] in ("GET", "HEAD")
        if self.settings.on_loopback and not self._is_our_name(headers.get("host", "")):
            return problem(403, "This server answers only to localhost. Start it with --allow-host NAME to add a name.")
        if not reading and not self._is_welcome_page(headers):
            return problem(403, "Pages of other sites may not call this server. Start it with --cors ORIGIN for one.")
        public = reading and (scope["path"] in _PUBLIC or scope["path"].startswith("/static/"))
        if not public and not self._has_key(headers):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            return problem(401, message, {"WWW-Authenticate": "Bearer"})
        return None

    def _is_our_name(self, host: str) -> bool:
        """A site can point its own name at 127.0.0.1, and its pages then count as this server's."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        return is_loopback(name) or name in map(str.lower, self.settings.allowed_hosts)

    def _is_welcome_page(self, headers: Headers) -> bool:
        """CORS only hides the answer: a form from another site would still be worked on."""
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if "*" in self.settings.cors or origin in self.settings.cors:
            return True
        if site is not None:
            return site in ("same-origin", "none")
        return origin is None or origin.partition("://")[2] == headers.get("host")

    def _has_key(self, headers: Headers) -> bool:
        if self.settings.api_key is None:
            return True
        scheme, _, key = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(
            key.strip().encode(), self.settings.api_key.encode()
        )
