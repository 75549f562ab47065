"""MQTT and Home Assistant's discovery, against a real Mosquitto on loopback."""

import getpass
import json
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager
from dataclasses import replace

import pytest
from clips import BLUE, GREEN, RED, self_signed
from conftest import until
from fake_model import Lookout
from paho.mqtt.client import CallbackAPIVersion, Client
from watchers import process, upload, watching

from raincap.cameras.sources import folders
from raincap.facts import TAGS

MOSQUITTO = shutil.which("mosquitto") or shutil.which("/usr/sbin/mosquitto")
pytestmark = pytest.mark.skipif(not MOSQUITTO, reason="needs Mosquitto")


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
        heard, client = {}, Client(CallbackAPIVersion.VERSION2)
        client.username_pw_set("me", "s3cret@")
        client.on_message = lambda _, __, message: heard.update({message.topic: message.payload.decode()})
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
    for topic in (topic for topic in heard if topic.startswith(f"{prefix}/")):
        component = re.fullmatch(rf"{prefix}/(sensor|binary_sensor)/[a-zA-Z0-9_-]+/config", topic)[1]
        entity = json.loads(heard[topic])
        assert entity["device"]["identifiers"] and entity["unique_id"] not in identities
        identities.add(entity["unique_id"])
        assert entity["availability_mode"] == "all"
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
            assert entities(heard) == {
                tag.capitalize(): "ON" if tag in ("rain", "flood") else "OFF" for tag in TAGS
            } | {
                "Caption": rows[0]["caption"][:254] + "…",
                "Weather": "rain",
                "Visibility": "50",
                "Is it red?": "No.",
            }
            assert json.loads(heard["raincap/gate/row"]) == rows[0] and "s3cret" not in json.dumps(heard)
            (tmp_path / "gate").rename(tmp_path / "away")
            until(lambda: set(entities(heard).values()) == {"unavailable"})
            (tmp_path / "away").rename(tmp_path / "gate")
            until(lambda: entities(heard)["Flood"] == "ON")
        until(lambda: set(entities(heard).values()) == {"unavailable"})
    with broker.subscriber() as late:  # An old alert must not ring again whenever Home Assistant restarts.
        until(lambda: late.keys() >= heard.keys() - {"raincap/gate/alert"})
        assert "raincap/gate/alert" not in late


def test_it_waits_for_a_broker_and_tells_a_restarted_one_everything(broker, config, tmp_path, caplog):
    with watching(config=config, mqtt=f"{broker.url}/barn?discovery=ha") as rows:
        for number, (colour, name) in enumerate([(GREEN, "green"), (RED, "red")]):
            until(lambda: caplog.text.count("trying again") > number)  # noqa: B023
            upload(tmp_path / "gate", f"{name}.jpg", colour)
            until(lambda: len(rows) > number)  # noqa: B023
            broker.start()
            with broker.subscriber() as heard:
                until(lambda: len(states := entities(heard, "ha")) == 12 and states["Caption"] == name)  # noqa: B023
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
