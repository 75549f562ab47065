"""Posts rows to a URL, as JSON."""

import base64
import http.client
import json
import time
from contextlib import closing
from urllib.parse import quote, urlsplit

from raincap.cameras.delivery.courier import Undelivered, cause_of
from raincap.cameras.delivery.journal import Post
from raincap.system.urls import login, only_host

TIMEOUT = 15.0  # seconds at the first try. It grows to four times that.
LONGEST_START = 600.0  # seconds that Home Assistant may take to load its automations

_BUSY = (408, 429, 502, 503, 504)  # The receiver will be back.


class Webhook:
    key = "webhook"

    def __init__(self, url: str) -> None:
        self.name, self._address = f"webhook {only_host(url)}", (address := urlsplit(url))
        self._connection = http.client.HTTPSConnection if url.startswith("https") else http.client.HTTPConnection
        target = (address.path or "/") + (f"?{address.query}" if address.query else "")
        self._target = quote(target, safe="%/?&=:+,;@!$'()*")
        self._headers = {"Content-Type": "application/json", "User-Agent": "raincap"}
        if user := login(url):
            self._headers["Authorization"] = "Basic " + base64.b64encode(":".join(user).encode()).decode()
        self._starting_since: float | None = None

    def send(self, post: Post, failures: int) -> None:
        if self._address.path.startswith("/api/webhook/"):
            self._await_home_assistant()
        status, _ = self._request("POST", json.dumps(post.row).encode(), TIMEOUT * min(1 + failures, 4))
        if not 200 <= status < 300:
            raise Undelivered(f"HTTP {status}", refused=status not in _BUSY)

    def _await_home_assistant(self) -> None:
        """Until its automation is up, it answers everything with an empty 200. From then on, it refuses a GET."""
        since, self._starting_since = self._starting_since or time.monotonic(), None
        too_long = time.monotonic() - since > LONGEST_START  # Then it is a webhook that takes GET too.
        if too_long or self._request("GET", None, TIMEOUT) == (200, 0):
            self._starting_since = since
            if not too_long:
                raise Undelivered("Home Assistant is starting, or has no automation with this webhook that refuses GET")

    def _request(self, method: str, body: bytes | None, timeout: float) -> tuple[int, int | None]:
        """The status and the length of the answer."""
        port, sent = self._address.port or self._connection.default_port, False
        try:
            with closing(self._connection(self._address.hostname or "", port, timeout=timeout)) as connection:
                connection.request(method, self._target, body, self._headers)
                sent = True
                answer = connection.getresponse()
                return answer.status, answer.length
        except (OSError, http.client.HTTPException) as error:
            cause = f"no answer in {timeout:g} s" if isinstance(error, TimeoutError) else cause_of(error)
            raise Undelivered(cause, refused=sent) from None
