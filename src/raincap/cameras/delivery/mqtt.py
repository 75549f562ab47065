"""Each camera as a device of Home Assistant, by MQTT discovery. Any other client can read the same topics."""

import json
import logging
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from raincap.cameras.config import CameraSettings, slug
from raincap.errors import UsageError, import_extra
from raincap.facts import TAGS, THRESHOLD
from raincap.outputs.rows import Row
from raincap.system.urls import login, only_host

FIRST_RETRY, LONGEST_RETRY = 1, 30  # seconds
LONGEST_STATE = 255  # characters, in Home Assistant

_KEEPALIVE = 30  # seconds
_MOST_WAITING = 1000  # alerts, while the broker is away
_UNKNOWN = "None"  # Home Assistant's payload for an unknown state
_CLASSES = {"flood": "moisture", "person": "occupancy"}

_log = logging.getLogger(__name__)


class Mqtt:
    """All but the alerts is retained, and sent again at each connection, since a broker may restart with nothing."""

    def __init__(self, url: str, cameras: Mapping[str, CameraSettings]) -> None:
        paho = import_extra("paho.mqtt.client", "mqtt", "MQTT")
        address, secure = urlsplit(url), url.startswith("mqtts")
        self.name, self._base = f"broker {only_host(url)}", unquote(address.path).strip("/") or "raincap"
        options = parse_qs(address.query)
        prefix = options.pop("discovery", ["homeassistant"])[0]
        if options or address.fragment or set(self._base + prefix) & set("+#\0"):
            raise UsageError("mqtt: its URL may end in /TOPIC and ?discovery=PREFIX, with no + or # in either")
        self._status = f"{self._base}/status"
        self._retained = {
            f"{prefix}/{component}/{entity['unique_id']}/config": json.dumps(entity)
            for name, settings in cameras.items()
            for component, entity in self._entities(name, settings)
        }
        self._retained |= {f"{self._topic(name)}/availability": "offline" for name in cameras}
        self._retained[self._status] = "online"
        self._lock, self._tried = threading.Lock(), threading.Event()
        self._connected, self._closing = False, False
        self._trouble: str | None = None

        # With the same id, a new run ends the session of a dead one, whose last will could otherwise come later.
        identity = f"raincap{zlib.crc32(json.dumps([self._base, *cameras]).encode()):08x}"
        self._client = client = paho.Client(paho.CallbackAPIVersion.VERSION2, identity)
        if user := login(url):
            client.username_pw_set(*user)
        if secure:
            client.tls_set()
        client.will_set(self._status, "offline", qos=1, retain=True)
        client.reconnect_delay_set(FIRST_RETRY, LONGEST_RETRY)
        client.max_queued_messages_set(_MOST_WAITING)
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
        client.on_connect_fail = lambda *_: self._warn(
            "cannot connect, or its certificate is not trusted" if secure else "cannot connect"
        )
        client.connect_async(address.hostname, address.port or (8883 if secure else 1883), _KEEPALIVE)
        client.loop_start()

    def show(self, row: Row) -> None:
        """Bring the camera's entities up to date, and pass on an alert. It never waits for the broker."""
        topic = self._topic(row["camera"])
        with self._lock:
            for key, state in _states(row).items():
                place = f"{topic}/{key}"
                changed, self._retained[place] = self._retained.get(place) != state, state
                if changed and self._connected:
                    self._client.publish(place, state, retain=True)
        if "alerts" in row:
            self._client.publish(f"{topic}/alert", json.dumps(row), qos=2)

    def close(self, timeout: float = 2.0) -> None:
        self._tried.wait(timeout)
        self._closing = True
        with suppress(RuntimeError, ValueError):  # Not connected. The broker then publishes the last will.
            self._client.publish(self._status, "offline", qos=2, retain=True).wait_for_publish(timeout)
        self._client.disconnect()
        self._client.loop_stop()

    def _topic(self, camera: str) -> str:
        return f"{self._base}/{slug(camera)}"

    def _entities(self, camera: str, settings: CameraSettings) -> Iterator[tuple[str, dict[str, Any]]]:
        topic, device = self._topic(camera), f"{slug(self._base)}_{slug(camera)}"

        def entity(key: str, name: str, **more: Any) -> dict[str, Any]:
            return {
                "name": name,
                "unique_id": f"{device}-{key}",
                "state_topic": f"{topic}/{key}",
                "availability": [{"topic": self._status}, {"topic": f"{topic}/availability"}],
                "availability_mode": "all",
                "device": {"identifiers": [device], "name": camera, "manufacturer": "raincap"},
                **more,
            }

        yield "sensor", entity("caption", "Caption", json_attributes_topic=f"{topic}/row")
        yield "sensor", entity("weather", "Weather")
        yield "sensor", entity("visibility", "Visibility", unit_of_measurement="%", state_class="measurement")
        for tag in TAGS:
            kind = {"device_class": _CLASSES[tag]} if tag in _CLASSES else {}
            yield "binary_sensor", entity(tag, tag.capitalize(), **kind)
        for question in settings.asked:
            yield "sensor", entity(_answer_key(question), question)

    def _on_connect(self, client: Any, _data: Any, _flags: Any, reason: Any, _properties: Any) -> None:
        if reason.is_failure:
            self._warn(f"refused us ({reason})")
            return
        with self._lock:
            self._connected = True
            for topic, payload in self._retained.items():
                client.publish(topic, payload, retain=True)
        if self._trouble:
            _log.warning("%s: connected", self.name)
        self._trouble = None
        self._tried.set()

    def _on_disconnect(self, *_: Any) -> None:
        was_connected, self._connected = self._connected, False
        if not self._closing and (was_connected or not self._trouble):
            self._warn("the connection was lost")

    def _warn(self, trouble: str) -> None:
        if trouble != self._trouble:
            _log.warning("%s: %s; trying again", self.name, trouble)
        self._trouble = trouble
        self._tried.set()


def _states(row: Row) -> dict[str, str]:
    if "event" in row:
        return {"availability": row["event"]} if row["event"] in ("online", "offline") else {}
    tags, visibility = row["tags"], row["visibility"]
    return {
        "caption": _cut(row["caption"]),
        "weather": row["weather"] or _UNKNOWN,
        "visibility": _UNKNOWN if visibility is None else f"{100 * visibility:.0f}",
        **{tag: _UNKNOWN if tag not in tags else "ON" if tags[tag] >= THRESHOLD else "OFF" for tag in TAGS},
        **{_answer_key(question): _cut(each["answer"]) for question, each in row.get("answers", {}).items()},
        "row": json.dumps(row),
    }


def _answer_key(question: str) -> str:
    return f"answer_{slug(question)}"


def _cut(text: str) -> str:
    return text if len(text) <= LONGEST_STATE else text[: LONGEST_STATE - 1] + "…"
