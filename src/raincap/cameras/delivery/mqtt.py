"""The connection to an MQTT broker, for Home Assistant or any other client.

A run first asks whether another raincap has its topic. If so, it is a guest and sends only alerts, so that a trial
cannot mark the service offline. If not, it connects again with a last will, and is the host.
"""

import json
import logging
import math
import secrets
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from raincap.cameras.config import CameraSettings, slug
from raincap.cameras.delivery import home_assistant
from raincap.cameras.delivery.courier import Undelivered
from raincap.cameras.delivery.journal import CameraJournal, Post
from raincap.errors import UsageError, import_extra
from raincap.system.urls import login, only_host

FIRST_RETRY, LONGEST_RETRY = 1, 30  # seconds
ECHO = 1.0  # seconds that the broker's retained messages, and a host's answer, may take
HOLD = 120.0  # seconds for which alerts wait for Home Assistant. Then other clients get them, and it gets a repeat.
SILENCE = 100.0  # seconds that a broker takes to notice that Home Assistant has died

_KEEPALIVE, _CONNECTING, _TIMEOUT = 30, 5, 15  # seconds
_STALE = 12 * 3600  # seconds after which an alert that Home Assistant may well have had is not repeated
_PARKED = "mqtt, at Home Assistant's birth"

_log = logging.getLogger(__name__)


class Mqtt:
    """All but the alerts is retained, and sent again at each connection, since a broker may restart with nothing."""

    key = "mqtt"

    def __init__(self, url: str, cameras: Mapping[str, CameraSettings], journal: CameraJournal) -> None:
        self._paho, self._url, self._journal = import_extra("paho.mqtt.client", "mqtt", "MQTT"), url, journal
        address = urlsplit(url)
        self.name, self._base = f"broker {only_host(url)}", unquote(address.path).strip("/") or "raincap"
        options = parse_qs(address.query)
        self._prefix = options.pop("discovery", ["homeassistant"])[0]
        if options or address.fragment or set(self._base + self._prefix) & set("+#\0"):
            raise UsageError("mqtt: its URL may end in /TOPIC and ?discovery=PREFIX, with no + or # in either")
        self._status, self._roll_call = f"{self._base}/status", f"{self._base}/roll-call"
        self._births = {"homeassistant/status", f"{self._prefix}/status"}
        descriptions = {
            f"{self._prefix}/{kind}/{entity['unique_id']}/config": json.dumps(entity).encode()
            for name, settings in cameras.items()
            for kind, entity in home_assistant.entities(self._base, name, settings)
        }
        self._topics = {topic for each in descriptions.values() for topic in home_assistant.topics_of(each, self._base)}
        self._retained: dict[str, str | bytes] = {f"{self._topic(name)}/availability": "offline" for name in cameras}
        self._retained |= {**descriptions, self._status: "online"}
        # With the same id, a new host ends the session of a dead one, whose last will could otherwise come later.
        self._identity = f"raincap{zlib.crc32(json.dumps([self._base, *cameras]).encode()):08x}"
        self._client: Any = None
        self._lock, self._tried = threading.RLock(), threading.Event()
        self._closing, self._lost = threading.Event(), threading.Event()
        self._is_host = self._has_rival = self._ready = False
        self._trouble: str | None = None
        self._assistant: str | None = None  # "online" or "offline", once Home Assistant has said
        self._left = -math.inf  # when it went offline
        self._unheard = deque[tuple[float, Post]](maxlen=200)  # the alerts sent since it last spoke, and when

    def start(self, wake: Callable[[], None], *, may_host: bool = True, withdraw: bool = True) -> None:
        """`wake` is called when alerts can go. With `withdraw`, entities that are no longer ours are deleted."""
        self._wake, self._may_host, self._withdraw = wake, may_host, withdraw
        self._thread = threading.Thread(target=self._run, name="raincap-broker", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._tried.wait(4 * ECHO)
        self._closing.set()
        self._lost.set()
        self._thread.join(_TIMEOUT)

    def show(self, camera: str, states: Mapping[str, str | bytes]) -> None:
        """Bring the camera's entities up to date. It never waits for the broker."""
        with self._lock:
            for key, state in states.items():
                topic = f"{self._topic(camera)}/{key}"
                if topic in self._topics and self._retained.get(topic) != state:
                    self._retained[topic] = state
                    if self._is_host:
                        self._client.publish(topic, state, retain=True)

    def send(self, post: Post, failures: int) -> None:
        self._tried.wait(_TIMEOUT)
        client, topic = self._client, self._topic(post.row["camera"])
        if not self._ready:
            raise Undelivered(self._trouble or "not connected")
        if self._assistant == "offline" and time.monotonic() - self._left < HOLD:
            raise Undelivered("Home Assistant is away")
        self._note(post)
        if post.picture:
            self.show(post.row["camera"], {"image": post.picture})
        for key, event in home_assistant.events(post.row, bool(post.picture) and self._is_host).items():
            client.publish(f"{topic}/{key}", event)
        sent = client.publish(f"{topic}/alert", json.dumps(post.row), qos=1)
        with suppress(RuntimeError):  # The connection has just been lost.
            sent.wait_for_publish(_TIMEOUT)
        if sent.rc or not sent.is_published():
            raise Undelivered("it did not confirm an alert")

    def _note(self, post: Post) -> None:
        """Before it is sent, so that a birth message cannot slip in between."""
        with self._lock:
            if self._assistant == "offline":
                self._journal.record({}, posts=[post._replace(receiver=_PARKED)])
            else:
                self._unheard.append((time.monotonic(), post))

    def _topic(self, camera: str) -> str:
        return f"{self._base}/{slug(camera)}"

    def _run(self) -> None:
        pause = FIRST_RETRY
        while not self._closing.is_set():
            try:
                with self._session(as_host=False):
                    while self._finds_host() or not self._may_host:
                        self._open_for_alerts()
                        self._withdraw = False  # The other's cameras are not ours to delete, when it stops.
                        self._stay(5 * ECHO)
                    self._ready = False
                    self._tried.clear()
                pause = FIRST_RETRY
                with self._session(as_host=True):
                    self._stay(ECHO)
                    self._open_for_alerts()
                    self._stay(None)
            except (OSError, UnicodeError, Undelivered) as error:
                self._warn(str(error) if isinstance(error, Undelivered) else _cause(error))
                self._tried.set()
                self._closing.wait(pause)
                pause = min(2 * pause, LONGEST_RETRY)

    @contextmanager
    def _session(self, *, as_host: bool) -> Iterator[None]:
        address, secure = urlsplit(self._url), self._url.startswith("mqtts")
        identity = self._identity if as_host else f"raincap{secrets.token_hex(6)}"
        client = self._paho.Client(self._paho.CallbackAPIVersion.VERSION2, identity, reconnect_on_failure=False)
        if user := login(self._url):
            client.username_pw_set(*user)
        if secure:
            client.tls_set()
        if as_host:
            client.will_set(self._status, "offline", qos=1, retain=True)
        answer = Future[Any]()
        client.on_connect = lambda _client, _data, _flags, reason, _properties: answer.set_result(reason)
        client.on_disconnect = lambda *_: self._lost.set()
        client.on_message = self._on_message
        self._lost.clear()
        client.connect(address.hostname, address.port or (8883 if secure else 1883), _KEEPALIVE)
        client.loop_start()
        try:
            if (reason := answer.result(_CONNECTING)).is_failure:
                raise Undelivered(f"refused us ({reason})")
            with self._lock:
                self._client, self._is_host = client, as_host
                heard = [*self._births, self._status, self._roll_call]
                heard += [f"{self._prefix}/+/+/config"] * (as_host and self._withdraw)
                client.subscribe([(topic, 0) for topic in heard])
                self._announce()
            yield
        except (Undelivered, TimeoutError):
            self._assistant = None
            self._unheard.clear()
            raise
        finally:
            with self._lock:
                was_host, self._is_host, self._ready = self._is_host, False, False
            if was_host:
                with suppress(RuntimeError):  # Not connected. The broker then publishes the last will.
                    client.publish(self._status, "offline", qos=1, retain=True).wait_for_publish(2 * ECHO)
            client.disconnect()
            client.loop_stop()

    def _stay(self, seconds: float | None) -> None:
        if self._closing.is_set() or self._lost.wait(seconds):
            raise Undelivered("the connection was lost")

    def _finds_host(self) -> bool:
        was_known, self._has_rival = self._has_rival, False
        self._client.publish(self._roll_call, "who")
        self._stay(ECHO)
        if self._has_rival and self._may_host and not was_known:
            advice = "so this one sends only alerts. To run both, give one its own, as in mqtt://HOST/barn"
            _log.warning("%s: another raincap has the topic %s, %s", self.name, self._base, advice)
        return self._has_rival

    def _open_for_alerts(self) -> None:
        if self._trouble:
            _log.warning("%s: connected", self.name)
        if self._assistant is None:  # It may have come back while we were away.
            self._unpark()
        self._trouble, self._ready = None, True
        self._tried.set()
        self._wake()

    def _announce(self) -> None:
        with self._lock:
            for topic, payload in self._retained.items() if self._is_host else ():
                self._client.publish(topic, payload, retain=True)

    def _on_message(self, client: Any, _data: Any, message: Any) -> None:
        topic, payload = message.topic, message.payload
        if topic in self._births and payload in (b"online", b"offline"):
            with self._lock:
                self._hear_assistant(payload.decode())
        elif topic == self._roll_call:
            self._has_rival |= payload == b"here" and not self._is_host
            if payload == b"who" and self._is_host:
                client.publish(topic, "here")
        elif topic == self._status:
            if payload == b"offline" and not message.retain:  # It is some other run's last word.
                self._announce()
        elif message.retain and topic not in self._retained:
            topics = home_assistant.topics_of(payload, self._base)
            for old in {topic, *topics} - self._topics if topics else ():
                client.publish(old, None, retain=True)

    def _hear_assistant(self, status: str) -> None:
        """Its birth message says that its automations are up. What it may have missed is then sent again."""
        since = time.monotonic() - (_STALE if status == "online" and self._assistant is None else SILENCE)
        missed = [post._replace(receiver=_PARKED) for sent, post in self._unheard if sent > since]
        self._unheard.clear()
        self._journal.record({}, posts=missed)
        if status == "online":
            self._unpark()
        self._assistant, self._left = status, time.monotonic()
        self._wake()

    def _unpark(self) -> None:
        for number in self._journal.waiting(_PARKED):
            self._journal.record({}, posts=[self._journal.read(number)._replace(receiver=self.key)])
            self._journal.remove(number)

    def _warn(self, trouble: str) -> None:
        if trouble != self._trouble and not self._closing.is_set():
            _log.warning("%s: %s; trying again", self.name, trouble)
        self._trouble = trouble


def _cause(error: Exception) -> str:
    return "its certificate is not trusted" if hasattr(error, "verify_code") else "cannot connect"
