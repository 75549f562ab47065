"""Each camera as a device of Home Assistant: its entities, as MQTT discovery describes them, and their states."""

import json
from collections.abc import Iterator
from typing import Any

from raincap.cameras.config import CameraSettings, slug
from raincap.cameras.reports import Report
from raincap.cameras.rules import OFFLINE
from raincap.facts import TAGS, THRESHOLD

LONGEST_STATE = 255  # characters
ITSELF = "(raincap)"  # the source of an alert that comes from no rule

_UNKNOWN = "None"
_CLASSES = {"flood": "moisture", "person": "occupancy"}
_COUNTED = {"person": "People", "vehicle": "Vehicles", "animal": "Animals"}


def entities(base: str, camera: str, settings: CameraSettings) -> Iterator[tuple[str, dict[str, Any]]]:
    """The kind and the description of each. Their topics are under `base`."""
    topic, device = f"{base}/{slug(camera)}", f"{slug(base)}_{slug(camera)}"
    running = [{"topic": f"{base}/status"}]  # enough for those that must tell of a camera which is away

    def entity(key: str, name: str, topic_key: str = "state_topic", **more: Any) -> dict[str, Any]:
        return {
            "name": name,
            "unique_id": f"{device}-{key}",
            topic_key: f"{topic}/{key}",
            "availability": [*running, {"topic": f"{topic}/availability"}],
            "availability_mode": "all",
            "device": {"identifiers": [device], "name": camera, "manufacturer": "raincap"},
            **more,
        }

    yield "image", entity("image", "Picture", "image_topic", content_type="image/jpeg", availability=running)
    yield "sensor", entity("caption", "Caption", json_attributes_topic=f"{topic}/row")
    yield "sensor", entity("weather", "Weather")
    yield "sensor", entity("visibility", "Visibility", unit_of_measurement="%", state_class="measurement")
    for tag in TAGS:
        kind = {"device_class": _CLASSES[tag]} if tag in _CLASSES else {}
        yield "binary_sensor", entity(tag, tag.capitalize(), **kind)
    for tag, name in _COUNTED.items():
        yield "sensor", entity(f"count_{tag}", name, state_class="measurement")
    for question in settings.asked:
        yield "sensor", entity(f"answer_{slug(question)}", question)
    for state in settings.states:
        yield "sensor", entity(f"state_{slug(state)}", state)
    yield "event", entity("notice", "Notice", event_types=["alert"], availability=running)
    for rule in settings.rules:
        always: dict[str, Any] = {"availability": running} if rule.condition == OFFLINE else {}
        yield "binary_sensor", entity(f"rule_{slug(rule.name)}", f"Rule {rule.name}", **always)
        name = f"Alert {rule.name}"
        yield "event", entity(f"event_{slug(rule.name)}", name, event_types=["alert"], availability=running)


def topics_of(description: bytes, base: str) -> list[str]:
    """Those of an entity that a raincap made under `base`. None of any other."""
    try:
        entity = json.loads(description)
        status, *topics = (each["topic"] for each in entity["availability"])
        if entity["device"]["manufacturer"] == "raincap" and status == f"{base}/status":
            return topics + [topic for key, topic in entity.items() if key.endswith("_topic")]
    except (ValueError, KeyError, TypeError):
        pass
    return []


def states(report: Report) -> dict[str, str]:
    """What it tells of the camera's entities, by the last level of their topics."""
    row = report.row
    found = {f"state_{slug(name)}": _cut(state or _UNKNOWN) for name, state in row.get("states", {}).items()}
    for rule, score in report.scores.items():
        found[f"rule_{slug(rule)}"] = _UNKNOWN if score is None else "ON" if rule in report.holding else "OFF"
    found |= {f"count_{tag}": str(count) for tag, count in report.counts.items()}
    if row.get("event") in ("online", "offline"):
        found["availability"] = row["event"]
    if "event" in row:
        return found
    tags, visibility = row["tags"], row["visibility"]
    for question, each in row.get("answers", {}).items():
        found[f"answer_{slug(question)}"] = _UNKNOWN if each["probability"] == THRESHOLD else _cut(each["answer"])
    return found | {
        "caption": _cut(row["caption"]),
        "weather": row["weather"] or _UNKNOWN,
        "visibility": _UNKNOWN if visibility is None else f"{100 * visibility:.0f}",
        **{tag: _UNKNOWN if tag not in tags else "ON" if tags[tag] >= THRESHOLD else "OFF" for tag in TAGS},
        "row": json.dumps(row),
    }


def events(row: dict[str, Any], picture: bool) -> dict[str, str]:
    """The same for an alert: an event for each of its rules. `picture` says that the image is this alert's."""
    event = {
        "event_type": "alert",
        "picture": picture,
        **{key: row[key] for key in ("id", "time", "camera", "message")},
    }
    if row["source"] == ITSELF:
        return {"notice": json.dumps(event)}
    return {f"event_{slug(rule)}": json.dumps(event | {"rule": rule}) for rule in row["alerts"]}


def _cut(text: str) -> str:
    return text if len(text) <= LONGEST_STATE else text[: LONGEST_STATE - 1] + "…"
