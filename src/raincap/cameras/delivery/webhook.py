"""Posts the journal's outbox to a URL, in order and on a thread of its own.

A row that may have arrived is not sent again. That is why it is marked between connecting and sending.
"""

import base64
import http.client
import json
import logging
import threading
import time
from contextlib import closing
from urllib.parse import quote, urlsplit

from raincap.cameras.delivery.journal import CameraJournal, Post
from raincap.errors import RaincapError
from raincap.system.urls import login, only_host

TIMEOUT = 15.0  # seconds
FIRST_RETRY, LONGEST_RETRY = 1.0, 60.0  # seconds
PATIENCE = 3600.0  # seconds after which a row is given up

_BUSY = (408, 429, 502, 503, 504)  # The receiver will be back.
_TRIES = 3  # of a row that the receiver fails on, so that it does not hold up the next for long

_log = logging.getLogger(__name__)


class Webhook:
    def __init__(self, url: str, journal: CameraJournal) -> None:
        self.name, self._journal = f"webhook {only_host(url)}", journal
        self._address = address = urlsplit(url)
        self._connection = http.client.HTTPSConnection if url.startswith("https") else http.client.HTTPConnection
        target = (address.path or "/") + (f"?{address.query}" if address.query else "")
        self._target = quote(target, safe="%/?&=:+,;@!$'()*")
        self._headers = {"Content-Type": "application/json", "User-Agent": "raincap"}
        if user := login(url):
            self._headers["Authorization"] = "Basic " + base64.b64encode(":".join(user).encode()).decode()
        self._news, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="raincap-webhook", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        """There is something new in the outbox."""
        self._news.set()

    def close(self, timeout: float = 5.0) -> None:
        """Send what can be sent now. The rest stays in the outbox."""
        self._closing.set()
        self._news.set()
        self._thread.join(timeout)
        if self._journal.next_post():
            _log.warning("%s: stopping with rows not delivered", self.name)

    def _run(self) -> None:
        while True:
            last = self._closing.is_set()
            try:
                while post := self._journal.next_post():
                    if not self._deliver(post):
                        return
                    self._journal.remove(post)
            except RaincapError as error:  # The disk is full, or the journal was closed while we waited.
                if not self._closing.is_set():
                    _log.warning("%s: %s", self.name, error)
            if last:
                return
            self._news.wait()
            self._news.clear()

    def _deliver(self, post: Post) -> bool:
        """False if it is to stay in the outbox for the next run."""
        if post.sent:
            return self._give_up(post, "raincap was stopped while sending it, and it may have arrived")
        pause, failures, cause = FIRST_RETRY, 0, ""
        while time.time() - post.since < PATIENCE:
            try:
                status = self._post(post)
            except (OSError, UnicodeError, http.client.HTTPException) as error:
                status, now = 503, getattr(error, "strerror", None) or type(error).__name__
            else:
                if status is None:
                    return self._give_up(post, f"no answer in {TIMEOUT:g} s, and it may have arrived")
                now = f"HTTP {status}"
            if 200 <= status < 300:
                return True
            failures += status not in _BUSY
            if failures >= _TRIES or (status < 500 and status not in _BUSY):
                return self._give_up(post, now)
            self._journal.set_sent(post, False)
            if now != cause:
                _log.warning("%s: %s; trying again", self.name, cause := now)
            if self._closing.wait(pause):
                return False
            pause = min(2 * pause, LONGEST_RETRY)
        return self._give_up(post, f"not delivered in {PATIENCE / 60:g} minutes")

    def _post(self, post: Post) -> int | None:
        """The status of the answer, or None if the row was sent and none came."""
        port = self._address.port or self._connection.default_port
        with closing(self._connection(self._address.hostname or "", port, timeout=TIMEOUT)) as connection:
            connection.connect()
            self._journal.set_sent(post, True)
            connection.request("POST", self._target, post.body.encode(), self._headers)
            try:
                return connection.getresponse().status
            except TimeoutError:
                return None

    def _give_up(self, post: Post, cause: str) -> bool:
        row = json.loads(post.body)
        _log.warning("%s: gave up the row of %s at %s: %s", self.name, row["camera"], row["time"], cause)
        return True
