"""Pushes through Apprise, to a real mail server and to a stand-in for the others, on loopback."""

import base64
import email
import email.policy
import io
import logging
import socket
from types import SimpleNamespace

import pytest
from aiosmtpd.controller import Controller
from clips import BLUE
from conftest import until
from PIL import Image
from watchers import receiver, upload, watching

from raincap.cameras.delivery import courier
from raincap.cameras.delivery.push import Push
from raincap.cameras.sources import folders
from raincap.errors import UsageError


@pytest.fixture
def gate(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "POLL", 0.01)
    monkeypatch.setattr(courier, "FIRST_RETRY", 0.01)
    upload(tmp_path / "gate", "a.jpg", BLUE)
    return tmp_path / "gate"


@pytest.fixture
def shown(monkeypatch):
    """What the command would print. `caplog` also hears loggers that are kept from that."""
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(text := io.StringIO())])
    return text


def test_a_mail_has_the_message_the_id_and_the_picture(gate):
    async def take(_server, _session, envelope):
        mails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as free:
        mails, port = [], free.getsockname()[1]
    server = Controller(SimpleNamespace(handle_DATA=take), "127.0.0.1", port, server_hostname="localhost")
    server.start()
    url = f"mailto://127.0.0.1:{port}?from=camera@example.org&to=me@example.org"
    try:
        with watching(gate, when="flood", notify=url) as rows:
            until(lambda: mails)
    finally:
        server.stop()
    text, (picture,) = mails[0].get_body().get_content(), mails[0].iter_attachments()
    assert rows[0]["message"] in text and rows[0]["id"] in text
    assert Image.open(io.BytesIO(picture.get_content())).format == "JPEG"


def test_only_the_given_address_is_called_and_its_secrets_are_neither_shown_nor_kept(
    gate, tmp_path, monkeypatch, shown
):
    called, resolve, answers = set(), socket.getaddrinfo, iter([500, 500])
    monkeypatch.setattr(socket, "getaddrinfo", lambda *given, **more: called.add(given[:2]) or resolve(*given, **more))
    with receiver(lambda row: next(answers, 200)) as server:
        url = f"json://me:s3cret@{server.host}/s3cret"
        with watching(gate, when="flood", notify=url, output=tmp_path / "rows.jsonl"):
            until(lambda: len(server.posts) == 3)
    assert called == {("127.0.0.1", server.server_port)} and "not sent (500)" in shown.getvalue()
    assert base64.b64decode(server.posts[-1]["attachments"][0]["base64"]).startswith(b"\xff\xd8")
    assert "s3cret" not in shown.getvalue()
    assert not any(b"s3cret" in file.read_bytes() for file in tmp_path.glob("*rows*"))


def test_a_server_that_takes_no_pictures_gets_the_words(gate, caplog):
    with receiver(lambda row: 400 if row["attachments"] else 200) as server:
        with watching(gate, when="flood", notify=f"json://{server.host}"):
            until(lambda: "without its picture" in caplog.text)
        assert "(flood): blue" in server.posts[-1]["message"]


@pytest.mark.parametrize(
    "url, cause",
    [
        ("nosuch://s3cret@127.0.0.1", "cannot use"),
        ("s3cret", "cannot use"),
        ("tgram://s3cret", "cannot use"),
        ("ntfy://s3cret:8080", "both the server and the topic"),
        ("ntfy://127.0.0.1/s3cret/other", "a URL of its own"),
    ],
)
def test_a_url_that_cannot_work_is_refused_without_being_quoted(url, cause, shown):
    with pytest.raises(UsageError, match=cause) as refusal:
        Push(url)
    assert "s3cret" not in f"{refusal.value} {shown.getvalue()}"
