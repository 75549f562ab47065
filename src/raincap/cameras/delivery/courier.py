"""Takes one receiver's posts from the outbox, and tries each until it has arrived. It never reads the time of day."""

import logging
import threading
import time
from collections import Counter
from typing import Protocol

from raincap.cameras.delivery.journal import CameraJournal, Post
from raincap.errors import RaincapError

FIRST_RETRY, LONGEST_RETRY = 1.0, 30.0  # seconds
PATIENCE = 60.0  # seconds for which a post that is refused holds up the later ones

_log = logging.getLogger(__name__)


class Undelivered(RaincapError):
    """Its message has no secret. `refused` says that the post itself may be the cause, so that another may pass."""

    def __init__(self, cause: str, *, refused: bool = False) -> None:
        super().__init__(cause)
        self.refused = refused


class Receiver(Protocol):
    key: str  # in the outbox. It outlasts the mending of a mistake in the address.
    name: str  # in messages

    def send(self, post: Post, failures: int) -> None:
        """Return once it has the post, or raise Undelivered. `failures` counts the tries before this one."""


class Courier:
    def __init__(self, receiver: Receiver, journal: CameraJournal) -> None:
        self.receiver, self._journal, self._closing = receiver, journal, False
        self._news = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"raincap-{receiver.key}", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        """There is something new in the outbox, or the receiver is back."""
        self._news.set()

    def close(self, timeout: float = 5.0) -> None:
        """Send what can be sent now. The rest stays in the outbox."""
        self._closing = True
        self.wake()
        self._thread.join(timeout)
        if waiting := len(self._journal.waiting(self.receiver.key)):
            _log.warning("%s: stopping with %d not delivered", self.receiver.name, waiting)

    def _run(self) -> None:
        failures, set_back = Counter[int](), Counter[int]()  # by post
        refused_at: dict[int, float] = {}
        pause, cause = FIRST_RETRY, None
        while True:
            self._news.clear()
            last = self._closing
            number = min(self._journal.waiting(self.receiver.key), key=set_back.__getitem__, default=None)
            if number is None:
                if last:
                    return
                self._news.wait()
                continue
            try:
                self.receiver.send(self._journal.read(number), failures[number])
            except Exception as error:  # Whatever a library raises, the post must be tried again.
                failures[number] += 1
                if last:
                    return
                if (now := cause_of(error)) != cause:
                    _log.warning("%s: %s; trying again", self.receiver.name, cause := now)
                if getattr(error, "refused", True):
                    set_back[number] += time.monotonic() - refused_at.setdefault(number, time.monotonic()) > PATIENCE
                self._news.wait(pause)
                pause = min(2 * pause, LONGEST_RETRY)
            else:
                self._journal.remove(number)
                del failures[number], set_back[number]
                refused_at.pop(number, None)
                pause, cause = FIRST_RETRY, None


def cause_of(error: Exception) -> str:
    """Another library's message may quote the URL."""
    return str(error) if isinstance(error, RaincapError) else getattr(error, "strerror", None) or type(error).__name__
