"""MQTT and Home Assistant's discovery, against a real Mosquitto on loopback."""

import getpass
import io
import json
import re
import shutil
import socket
import subprocess
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
from clips import BLUE, GREEN, RED, self_signed
from conftest import until
from fake_model import Lookout
from paho.mqtt.client import CallbackAPIVersion, Client
from PIL import Image
from watchers import process, report, upload, watching

from raincap.cameras.config import gather
from raincap.cameras.delivery import Delivery, mqtt, send_test_alert
from raincap.cameras.sources import folders
from raincap.facts import TAGS

MOSQUITTO = shutil.which("mosquitto") or shutil.which("/usr/sbin/mosquitto")
pytestmark = pytest.mark.skipif(not MOSQUITTO, reason="needs Mosquitto")


class Heard(dict):
    def note(self, topic, payload):
        self.order.append((topic, payload))
        self[topic] = payload
        if not payload:
            del self[topic]

    def alerts(self):
        return [json.loads(payload)["id"] for topic, payload in list(self.order) if topic.endswith("/alert")]


class Broker:
    """It asks for a password, and keeps nothing across a restart."""

    def __init__(self, folder):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port = free.getsockname()[1]
        self.url, self.config, self.process = f"mqtt://me:s3cret%40@127.0.0.1:{self.port}", folder / "broker.conf", None
        subprocess.run(["mosquitto_passwd", "-c", "-b", folder / "passwords", "me", "s3cret@"], check=True)
        lines = [
            f"user {getpass.getuser()}",
            f"password_file {folder / 'passwords'}",
            f"listener {self.port} 127.0.0.1",
        ]
        self.config.write_text("\n".join(lines) + "\n")

    def start(self):
        log = self.config.with_suffix(".log")
        with log.open("w") as file:
            self.process = subprocess.Popen([MOSQUITTO, "-c", self.config], stderr=file)
        until(lambda: " running" in log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, log.read_text()

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    @contextmanager
    def subscriber(self):
        """Yields the last payload of each topic, as a client that comes now sees them."""
        heard, client = Heard(), Client(CallbackAPIVersion.VERSION2)
        heard.order, heard.say = [], lambda *given, **more: client.publish(*given, qos=1, **more).wait_for_publish()
        client.username_pw_set("me", "s3cret@")
        client.on_message = lambda _, __, message: heard.note(
            message.topic, message.payload.decode("latin-1" if message.topic.endswith("/image") else "utf-8")
        )
        client.on_subscribe = lambda *_: heard.update(subscribed=True)
        client.connect("127.0.0.1", self.port)
        client.subscribe("#", 2)
        client.loop_start()
        try:
            until(lambda: heard.pop("subscribed", False))
            yield heard
        finally:
            client.disconnect()
            client.loop_stop()


@pytest.fixture
def broker(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "POLL", 0.01)
    monkeypatch.setattr(mqtt, "ECHO", 0.3)
    monkeypatch.setattr(mqtt, "FIRST_RETRY", 0.05)
    monkeypatch.setattr(mqtt, "LONGEST_RETRY", 0.1)
    yield (broker := Broker(tmp_path))
    broker.stop()


@pytest.fixture
def config(tmp_path):
    (tmp_path / "gate").mkdir()
    (tmp_path / "cameras.toml").write_text("[cameras.gate]\nsource = 'gate'\nwhen = ['flood', 'Is it red?']")
    return tmp_path / "cameras.toml"


def entities(heard, prefix="homeassistant"):
    """What Home Assistant's documentation says that it makes of these topics: the state of each entity, by name."""
    heard, states, identities = dict(heard), {}, set()
    for topic in (topic for topic in heard if topic.startswith(f"{prefix}/") and topic.endswith("/config")):
        component = re.fullmatch(rf"{prefix}/(sensor|binary_sensor|event|image)/[a-zA-Z0-9_-]+/config", topic)[1]
        entity = json.loads(heard[topic])
        assert entity["device"]["identifiers"] and entity["unique_id"] not in identities
        identities.add(entity["unique_id"])
        assert entity["availability_mode"] == "all"
        if component in ("event", "image"):
            continue
        state = heard.get(entity["state_topic"], "None")
        assert len(state) <= 255 and (component == "sensor" or state in ("ON", "OFF", "None"))
        available = all(heard.get(each["topic"]) == "online" for each in entity["availability"])
        states[entity["name"]] = state if available else "unavailable"
    return states


def test_a_camera_becomes_a_device_and_is_unavailable_when_it_or_raincap_is(broker, config, tmp_path):
    class Wordy(Lookout):
        def ask(self, *given, **options):
            caption, answer = super().ask(*given, **options)
            return replace(caption, text=caption.text + " ü" * 200), answer

    broker.start()
    with broker.subscriber() as heard:
        with watching(config=config, mqtt=broker.url, model=Wordy()) as rows:
            until(lambda: heard.get("raincap/status") == "online")
            upload(tmp_path / "gate", "a.jpg", BLUE)
            assert json.loads(until(lambda: heard.get("raincap/gate/alert"))) == rows[0]
            assert (
                entities(heard).items()
                >= (
                    {tag.capitalize(): "ON" if tag in ("rain", "flood") else "OFF" for tag in TAGS}
                    | {
                        "Caption": rows[0]["caption"][:254] + "…",
                        "Weather": "rain",
                        "Visibility": "50",
                        "Is it red?": "No.",
                        "Rule flood": "ON",
                        "Rule Is it red?": "OFF",
                    }
                ).items()
            )
            event = json.loads(heard["raincap/gate/event_flood"])
            assert (event["event_type"], event["id"], event["message"]) == ("alert", rows[0]["id"], rows[0]["message"])
            assert Image.open(io.BytesIO(heard["raincap/gate/image"].encode("latin-1"))).format == "JPEG"
            assert json.loads(heard["raincap/gate/row"]) == rows[0] and "s3cret" not in json.dumps(heard)
            (tmp_path / "gate").rename(tmp_path / "away")
            until(lambda: set(entities(heard).values()) == {"unavailable"})
            (tmp_path / "away").rename(tmp_path / "gate")
            until(lambda: entities(heard)["Flood"] == "ON")
        until(lambda: set(entities(heard).values()) == {"unavailable"})
    fleeting = {"raincap/gate/alert", "raincap/gate/event_flood", "raincap/roll-call"}
    with broker.subscriber() as late:  # An old alert must not ring again whenever Home Assistant restarts.
        until(lambda: late.keys() >= heard.keys() - fleeting)
        assert not late.keys() & fleeting


def test_it_waits_for_a_broker_and_tells_a_restarted_one_everything(broker, config, tmp_path, caplog):
    with watching(config=config, mqtt=f"{broker.url}/barn?discovery=ha") as rows:
        for number, (colour, name) in enumerate([(GREEN, "green"), (RED, "red")]):
            until(lambda: caplog.text.count("trying again") > number)  # noqa: B023
            upload(tmp_path / "gate", f"{name}.jpg", colour)
            until(lambda: len(rows) > number)  # noqa: B023
            broker.start()
            with broker.subscriber() as heard:
                until(lambda: entities(heard, "ha").get("Caption") == name)  # noqa: B023
                assert heard["barn/status"] == "online"
            broker.stop()
    assert "s3cret" not in caplog.text


def test_an_alert_waits_until_the_broker_lets_us_in(broker, config, tmp_path, caplog):
    broker.start()
    passwords = ["mosquitto_passwd", "-b", tmp_path / "passwords", "other", "s3cret"]
    url = f"mqtt://other:s3cret@127.0.0.1:{broker.port}"
    with broker.subscriber() as heard, watching(config=config, mqtt=url) as rows:
        upload(tmp_path / "gate", "a.jpg", BLUE)
        until(lambda: rows and "Not authorized" in caplog.text)
        subprocess.run(passwords, check=True)
        broker.process.send_signal(1)  # SIGHUP: read the passwords again.
        assert json.loads(until(lambda: heard.get("raincap/gate/alert"))) == rows[0]
    assert "s3cret" not in caplog.text


def test_a_killed_process_leaves_its_last_will(broker, config):
    broker.start()
    with broker.subscriber() as heard, process("--config", config, "--mqtt", broker.url) as running:
        until(lambda: heard.get("raincap/status") == heard.get("raincap/gate/availability") == "online")
        running.kill()
        until(lambda: set(entities(heard).values()) == {"unavailable"})


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl on the PATH")
@pytest.mark.parametrize("trusted", ["broker", "other"])
def test_a_broker_s_certificate_is_checked(trusted, broker, config, tmp_path, monkeypatch, caplog):
    self_signed(tmp_path / "other")
    certificate = self_signed(tmp_path / "broker")
    with broker.config.open("a") as file:
        file.write(f"certfile {certificate}\nkeyfile {certificate.with_suffix('.key')}\n")
    broker.start()
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / f"{trusted}.pem"))
    log = broker.config.with_suffix(".log")
    with watching(config=config, mqtt=broker.url.replace("mqtt", "mqtts")):
        until(lambda: "as raincap" in log.read_text() or "not trusted" in caplog.text)
    assert ("as raincap" in log.read_text()) == (trusted == "broker")


def test_an_alert_outlasts_a_restart_while_the_broker_is_away(broker, config, tmp_path):
    with watching(config=config, mqtt=broker.url) as rows:
        upload(tmp_path / "gate", "a.jpg", BLUE)
        until(lambda: rows)
    (tmp_path / "gate/a.jpg").unlink()
    broker.start()
    with broker.subscriber() as heard, watching(config=config, mqtt=broker.url):
        assert until(heard.alerts) == [rows[0]["id"]] and heard["raincap/gate/image"]


@pytest.mark.parametrize("status, hold, early", [("offline", 120, 0), ("offline", 0, 1), (None, 120, 1)])
def test_an_alert_reaches_home_assistant_after_its_birth(
    status, hold, early, broker, config, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(mqtt, "HOLD", hold)
    monkeypatch.setattr(mqtt, "SILENCE", 0)
    broker.start()
    with broker.subscriber() as heard:
        heard.say("homeassistant/status", status, retain=True)
        with watching(config=config, mqtt=broker.url) as rows:
            upload(tmp_path / "gate", "a.jpg", BLUE)
            until(lambda: heard.alerts() if early else "Home Assistant is away" in caplog.text)
            assert len(heard.alerts()) == early
            heard.say("homeassistant/status", "online")
            until(lambda: len(heard.alerts()) > early)
            heard.say("homeassistant/status", "offline")  # What it has had is not repeated at its next birth.
            heard.say("homeassistant/status", "online")
        until(lambda: heard["raincap/status"] == "offline")
    assert heard.alerts() == [rows[0]["id"]] * (early + 1)


def test_an_alert_is_repeated_if_home_assistant_may_have_been_dead_already(broker, config, tmp_path):
    broker.start()
    with broker.subscriber() as heard:
        heard.say("homeassistant/status", "online", retain=True)
        with watching(config=config, mqtt=broker.url) as rows:
            upload(tmp_path / "gate", "a.jpg", BLUE)
            until(heard.alerts)
            heard.say("homeassistant/status", "offline")
            heard.say("homeassistant/status", "online")
            until(lambda: heard.alerts() == [rows[0]["id"]] * 2)


def test_entities_that_are_gone_are_withdrawn_and_no_others(broker, config, tmp_path):
    def old(base, camera, key, maker="raincap"):
        """As 0.1.0 left them."""
        topics = [f"homeassistant/sensor/{base}_{camera}-{key}/config", f"{base}/{camera}/{key}"]
        entity = {
            "state_topic": topics[1],
            "availability": [{"topic": f"{base}/status"}, {"topic": f"{base}/{camera}/availability"}],
            "device": {"manufacturer": maker},
        }
        heard.say(topics[0], json.dumps(entity), retain=True)
        heard.say(topics[1], "ON", retain=True)
        heard.say(f"{base}/{camera}/availability", "online", retain=True)
        return topics

    broker.start()
    with broker.subscriber() as heard:
        heard.say("homeassistant/light/lamp/config", "[not json", retain=True)
        kept = old("barn", "door", "flood") + old("raincap", "x", "y", "other") + old("raincap", "gate", "weather")
        gone = old("raincap", "rtsps_7441_token_12345678", "flood") + old("raincap", "gate", "answer_is_it_open")
        with watching(config=config, mqtt=broker.url):
            until(lambda: heard.get("raincap/status") == "online" and not heard.keys() & gone)
            until(lambda: heard["raincap/gate/availability"] == "online")
    with broker.subscriber() as late:
        until(lambda: late.keys() >= {*kept, "homeassistant/light/lamp/config", "raincap/gate/availability"})
        assert "token" not in str(late)


@pytest.mark.parametrize("same_cameras", [True, False])
def test_a_trial_sends_its_alerts_and_leaves_the_running_service_alone(same_cameras, broker, config, tmp_path):
    upload(tmp_path / "yard", "a.jpg", BLUE)
    (trial := tmp_path / "trial.toml").write_text(f"[cameras.{'gate' if same_cameras else 'yard'}]\nsource = 'yard'")
    broker.start()
    with broker.subscriber() as heard, watching(config=config, mqtt=broker.url):
        until(lambda: heard.get("raincap/status") == heard.get("raincap/gate/availability") == "online")
        heard.order.clear()
        with process("--config", trial, "--when", "flood", "--mqtt", broker.url):
            until(heard.alerts)
        assert set(send_test_alert(gather([], {"mqtt": broker.url}, config)).values()) == {None}
        until(lambda: len(heard.alerts()) > 1)
        assert {topic.split("/")[-1] for topic, _ in heard.order} == {"roll-call", "alert", "event_flood", "notice"}


def test_counts_and_taught_states_are_shown_and_what_cannot_be_told_is_unknown(broker, config, tmp_path):
    (tmp_path / "examples").mkdir()
    config.write_text(config.read_text() + "\n[cameras.gate.states.latch]\nexamples = 'examples'")
    answers = {"Is it red?": {"answer": "Yes.", "probability": 0.5}}
    made_up = report(0, caption="A drive.", weather=None, visibility=None, tags={}, answers=answers)
    made_up = replace(made_up, counts={"person": 2, "vehicle": 0}, scores={"flood": None}, holding={"flood"})
    broker.start()
    settings = gather([], {"mqtt": broker.url}, config)
    with broker.subscriber() as heard, closing(Delivery(settings, print)) as delivery:
        delivery.publish(report(0, event="online"))
        delivery.publish(replace(made_up, row=made_up.row | {"states": {"latch": "open"}}))
        until(lambda: heard.get("raincap/gate/row") and heard.get("raincap/status") == "online")
        known = {name: state for name, state in entities(heard).items() if state != "None"}
    assert known == {"Caption": "A drive.", "People": "2", "Vehicles": "0", "latch": "open"}
