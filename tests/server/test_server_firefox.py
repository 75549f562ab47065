"""The page's main jobs in Debian's Firefox. Playwright cannot drive that build, so this speaks Marionette to it."""

import json
import shutil
import socket
import subprocess

import psutil
import pytest
from conftest import until
from fake_model import NumberReader
from serving import STORM, photo, serving

FIREFOX = shutil.which("firefox-esr")
pytestmark = pytest.mark.skipif(FIREFOX is None, reason="needs firefox-esr on the PATH")

ENTER, END = "\ue007", "\ue010"  # as WebDriver spells them


class Page:
    """A Marionette message is its length, a colon, and JSON."""

    def __init__(self, stream):
        self.stream = stream
        self._receive()
        self.call("NewSession")

    def call(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self.stream.write(b"%d:%s" % (len(message), message))
        self.stream.flush()
        *_, error, result = self._receive()
        assert error is None, error
        return result.get("value")

    def on(self, selector, command, **parameters):
        (element,) = self.call("FindElement", using="css selector", value=selector).values()
        return self.call(command, id=element, **parameters)

    def shows(self, selector, text):
        until(lambda: text in self.on(selector, "GetElementText"))

    def _receive(self):
        length = b""
        while (byte := self.stream.read(1)).isdigit():
            length += byte
        return json.loads(self.stream.read(int(length)))


@pytest.fixture
def page(tmp_path_factory):
    profile = tmp_path_factory.mktemp("firefox")
    (profile / "user.js").write_text('user_pref("marionette.port", 0);\nuser_pref("network.dns.disabled", true);\n')
    port = profile / "MarionetteActivePort"
    command = [FIREFOX, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as firefox:
        try:
            until(lambda: port.exists() and port.read_text())
            with socket.create_connection(("127.0.0.1", int(port.read_text())), 120) as connection:
                yield Page(connection.makefile("rwb"))
        finally:
            firefox.terminate()


def test_firefox_captions_asks_copies_adds_rain_and_explains_a_bad_file(page, tmp_path):
    files = {tmp_path / "storm.png": photo(7), tmp_path / "cut.png": photo(1, size=(500, 500))[:200]}
    for path, content in files.items():
        path.write_bytes(content)
    with serving(NumberReader(lambda _, prompt: {"text": "No.", "probability": 0.07} if prompt else STORM)) as server:
        page.call("Navigate", url=server.url)
        page.on("#files", "ElementSendKeys", text="\n".join(map(str, files)))
        page.shows("#summary", "1 of 2 captioned, 1 with an error")
        until(lambda: "busy" not in page.on(".task", "GetElementAttribute", name="class"))
        page.shows("[data-part=ours]", STORM["text"])
        page.shows("[data-part=weather]", "rain (94%)")
        page.shows(".card + .card [data-part=error]", "cut off")
        page.on("summary", "ElementSendKeys", text=ENTER)
        until(lambda: page.on("[data-part=restored]", "GetElementProperty", name="naturalWidth") == 48)

        page.on("[data-part=question]", "ElementSendKeys", text=f"Is it dry?{ENTER}")
        page.shows("[data-part=answer]", "The chance of yes is 7%")
        page.on("[data-part=copy]", "ElementSendKeys", text=ENTER)
        until(lambda: "Copied" in page.on("#announcements", "GetElementProperty", name="textContent"))
        page.on("[data-part=strength]", "ElementSendKeys", text=END)
        page.shows("[data-part=saveRainy]", "Download rainy")
