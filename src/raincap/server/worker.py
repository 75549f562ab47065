"""The one thread that runs the models, and the queue in front of it."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from raincap.captioner import Captioner
from raincap.errors import UsageError
from raincap.model.request import MAX_PROMPT, Request
from raincap.model.result import Caption
from raincap.server.prometheus import Metrics

Outcome = TypeVar("Outcome")

_LINGER = 0.03  # Seconds to wait for one more photo. Clients answered together come back nearly together.


@dataclass(frozen=True)
class Ask:
    """Photos can share a batch when this is equal."""

    method: str
    request: Request = field(default_factory=Request)

    @property
    def most_photos(self) -> int:
        """In a batch. The decoder holds the prompt once for each photo, with up to a token for each byte."""
        return max(1, MAX_PROMPT // len((self.request.prompt or " ").encode()))


@dataclass(eq=False)
class _Job:
    ask: Ask | None  # None for work that is not captioning
    work: Any  # the photo's bytes, or else a function
    future: Future[Any] = field(default_factory=Future)


class Worker:
    """Takes the oldest job, and with it the later ones that ask the same. A cancelled job is skipped."""

    def __init__(self, captioner: Captioner, batch_size: int, metrics: Metrics) -> None:
        self._captioner, self._batch_size, self._metrics = captioner, batch_size, metrics
        self._waiting: list[_Job] = []
        self._changed = threading.Condition()
        self._closed = False
        self.seconds_a_batch = 1.0  # the latest
        self._thread = threading.Thread(target=self._run, name="raincap-worker", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def caption(self, photo: bytes, ask: Ask) -> Future[Caption]:
        return self._add(_Job(ask, photo))

    def call(self, function: Callable[[], Outcome]) -> Future[Outcome]:
        return self._add(_Job(None, function))

    def close(self) -> None:
        """Return once every job has been done."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _add(self, job: _Job) -> Future[Any]:
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()
        job.future.add_done_callback(lambda future: self._forget_cancelled())
        return job.future

    def _forget_cancelled(self) -> None:
        """At once, or callers that hang up could leave any number of photos in memory."""
        with self._changed:
            self._waiting = [job for job in self._waiting if not job.future.cancelled()]

    def _take(self, wanted: Callable[[_Job], bool], timeout: float | None) -> _Job | None:
        with self._changed:
            while True:
                self._changed.wait_for(lambda: self._closed or any(map(wanted, self._waiting)), timeout)
                job = next(filter(wanted, self._waiting), None)
                if job is None:
                    return None
                self._waiting.remove(job)
                if job.future.set_running_or_notify_cancel():
                    return job

    def _run(self) -> None:
        while job := self._take(lambda job: True, None):
            if job.ask is None:
                try:
                    job.future.set_result(job.work())
                except Exception as error:
                    job.future.set_exception(error)
            else:
                self._caption([job], job.ask, min(self._batch_size, job.ask.most_photos))
            del job  # An idle server holds no photo.

    def _caption(self, batch: list[_Job], ask: Ask, size: int) -> None:
        def photos() -> Iterator[bytes]:
            # The captioner draws these as it restores them, so a photo that arrives meanwhile still joins.
            yield batch[0].work
            while len(batch) < size and (job := self._take(lambda job: job.ask == ask, _LINGER)):
                batch.append(job)
                yield job.work

        started, (prompt, detail) = time.monotonic(), (ask.request.prompt, ask.request.detail)
        results: list[Caption | Exception]
        try:
            stream = self._captioner.stream(photos(), method=ask.method, batch_size=size, prompt=prompt, detail=detail)
            results = list(stream)
        except Exception as error:
            if len(batch) > 1 and not isinstance(error, UsageError):  # One photo may be to blame.
                for job in batch:
                    self._caption([job], ask, 1)
                return
            results = [error] * len(batch)
        self.seconds_a_batch = time.monotonic() - started
        self._metrics.batch_photos.observe(len(batch))
        for job, result in zip(batch, results, strict=True):
            if isinstance(result, Exception):
                job.future.set_exception(result)
            else:
                job.future.set_result(result)
