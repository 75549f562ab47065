"""`raincap serve` with a tiny real model, against the other commands."""

import io
import json
import re
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import pytest
from conftest import draw_scene, run_in_process
from PIL import Image

import raincap


def test_the_server_answers_as_the_commands_do_and_stops_cleanly(tiny_model, tmp_path, capsys):
    photos = [tmp_path / "large.jpg", tmp_path / "small.png"]  # A large JPEG is decoded at a smaller scale.
    draw_scene(1)[0].resize((640, 480)).save(photos[0])
    draw_scene(2)[0].save(photos[1])
    command = [sys.executable, "-m", "raincap", "serve", "--port", "0", "--model", str(tiny_model)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            capsys.readouterr()
            assert run_in_process("caption", *photos, "--model", tiny_model, "--format", "jsonl") == 0
            rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
            assert run_in_process("derain", photos[1], "--model", tiny_model, "--output", tmp_path / "out") == 0

            url = next(found[1] for line in process.stderr if (found := re.search(r"ready at (\S+)", line)))
            assert url.startswith("http://127.0.0.1:")
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                for photo, row in zip(photos, rows, strict=True):
                    answer = http.post("/caption", files={"file": photo.read_bytes()}).json()
                    assert (answer["caption"], answer["visibility"]) == (row["caption"], row["visibility"])
                restored = Image.open(io.BytesIO(http.post("/derain", content=photos[1].read_bytes()).content))
                assert restored.tobytes() == Image.open(tmp_path / "out" / "small.png").tobytes()
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
            assert process.stdout.read() == "" and "Traceback" not in process.stderr.read()
        finally:
            process.kill()


def test_the_photo_that_warms_the_model_reaches_its_networks():
    from serving import serving

    from raincap.model.pixels import is_blank

    with serving() as server:
        assert [is_blank(photo) for photo in server.captioner.photos] == [False]


def test_the_engine_is_chosen_for_the_captioner_and_the_restorer(monkeypatch):
    engines, model = [], SimpleNamespace(folder=SimpleNamespace(has=lambda stage: True))
    for name in ("load", "load_restorer"):
        monkeypatch.setitem(vars(raincap), name, lambda _, *, engine, **__: engines.append(engine) or model)
    monkeypatch.setattr("raincap.server.app.Server", Mock())
    assert run_in_process("serve", "--port", 0, "--engine", "torch") == 0
    assert engines == ["torch", "torch"]


def test_a_port_in_use_is_reported_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert run_in_process("serve", "--port", taken.getsockname()[1], "--model", "missing") == 1
    assert "choose another --port" in capsys.readouterr().err


@pytest.fixture
def bound(monkeypatch):
    """The guards of each server that got as far as its port. No port is taken."""
    reached = []

    def bind(guards, port):
        reached.append(guards)
        raise raincap.RaincapError("far enough")

    monkeypatch.setattr("raincap.server.listening.bind", bind)
    monkeypatch.delenv("RAINCAP_API_KEY", raising=False)
    return reached


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.1", "camera.test", "localhost.test"])
def test_beyond_loopback_it_needs_a_key_or_to_be_told_to_have_none(host, bound, monkeypatch, capsys):
    assert run_in_process("serve", "--host", host) == 2
    assert "--no-api-key" in capsys.readouterr().err
    for empty in ("", " "):
        assert run_in_process("serve", "--host", host, "--api-key", empty) == 2
        with monkeypatch.context() as patch:
            patch.setenv("RAINCAP_API_KEY", empty)
            assert run_in_process("serve", "--host", host) == 2
    assert run_in_process("serve", "--host", host, "--api-key", "sesame", "--no-api-key") == 2
    assert bound == []

    run_in_process("serve", "--host", host, "--no-api-key")
    monkeypatch.setenv("RAINCAP_API_KEY", "sesame")
    run_in_process("serve", "--host", host)
    assert [guards.api_key for guards in bound] == [None, "sesame"]


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
def test_loopback_needs_no_key(host, bound):
    run_in_process("serve", "--host", host)
    assert len(bound) == 1


def test_a_name_that_only_looks_like_loopback_is_refused(monkeypatch, capsys):
    listener = Mock(getsockname=lambda: ("192.0.2.1", 8000))
    monkeypatch.setattr("raincap.server.listening.socket", Mock(socket=lambda *_: listener))
    assert run_in_process("serve", "--host", "camera.localhost") == 2
    assert "192.0.2.1" in capsys.readouterr().err and not listener.listen.called


@pytest.mark.parametrize("module", ["fastapi", "uvicorn"])
def test_a_missing_extra_says_how_to_install_it(module, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert run_in_process("serve", "--port", 0) == 1
    assert "[serve]" in capsys.readouterr().err
