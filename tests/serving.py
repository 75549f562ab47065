"""A real uvicorn on loopback, and a captioner whose words say which photo it saw."""

import base64
import io
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import openai
from PIL import Image, ImageOps

from raincap.media.images import load_image
from raincap.model.result import Caption
from raincap.server.app import Server
from raincap.server.listening import bind
from raincap.server.options import Settings


def photo(number, format="PNG", size=(48, 32)):
    """Its red level is its number."""
    file = io.BytesIO()
    Image.new("RGB", size, (number, 90, 160)).save(file, format)
    return file.getvalue()


BLANK, MARKUP, CRASH = 0, 250, 251
STORM = {
    "text": "Two cars drive down a flooded street in heavy rain.",
    "scene": "Two cars drive down a flooded street.",
    "weather": "rain",
    "tags": dict(rain=0.94, snow=0.01, fog=0.02, dust=0.0, flood=0.88, night=0.1, person=0.3, vehicle=0.97),
}
CAR = {"name": "car", "score": 0.97, "box": [0.5, 0.25, 1.0, 0.75]}
PERSON = {"name": "person", "score": 0.8, "box": [0.0, 0.5, 0.25, 1.0]}
WITHHELD = {
    "text": "A car and a person.",
    "guess": "A horse pulls a cart.",
    "objects": [CAR, PERSON],
    "visibility": None,
}


class FakeCaptioner:
    methods = ("plain", "matched")

    def __init__(self, says=lambda number, prompt: {}):
        self.says = says  # the fields that differ from the usual
        self.batches, self.asked = [], []
        self.open, self.working = threading.Event(), threading.Event()
        self.open.set()

    @contextmanager
    def held(self):
        """The next batch takes its photos, sets `working`, and does not finish within this block."""
        self.open.clear()
        self.working.clear()
        self.batches.clear()
        try:
            yield
        finally:
            self.open.set()

    def stream(self, images, *, method, batch_size, prompt, detail):
        numbers = [load_image(image).getpixel((0, 0))[0] for image in images]
        self.batches.append(numbers)
        self.working.set()
        assert self.open.wait(60)
        if CRASH in numbers:
            raise RuntimeError("secret detail")
        yield from (self._result(number, method, prompt, detail) for number in numbers)

    def ask(self, image, prompts, *, method, on_text=None):
        number = load_image(image).getpixel((0, 0))[0]
        self.asked.append((number, list(prompts)))
        if on_text:  # The rest of the answer is held back, as a batch is.
            for piece in ("Pho", f"to {number} by"):
                on_text(piece)
            assert self.open.wait(60)
            if number == CRASH:
                raise RuntimeError("secret detail")
        return [self._result(number, method, prompt) for prompt in prompts]

    def _result(self, number, method, prompt, detail=False):
        text = f"Photo {number} by {method}" + (f" asked {prompt}" if prompt else "") + " in detail" * detail
        fields = {
            "text": "<img src=x onerror=alert(1)>" if number == MARKUP else text,
            "method": method,
            "visibility": None if method == "plain" else 0.12345,
            "confidence": 0.0 if number == BLANK else 0.678,
            "blank": number == BLANK,
        }
        return Caption(**fields | self.says(number, prompt))


class FakeDerainer:
    def derain(self, image):
        return SimpleNamespace(image=ImageOps.invert(load_image(image)))


@contextmanager
def serving(captioner=None, *, restorer=True, port=0, **settings):
    captioner, settings = captioner or FakeCaptioner(), Settings(**settings)
    with bind(settings, port) as listener:
        server = Server(captioner, FakeDerainer() if restorer else None, settings, listener)
        server.captioner, server.port = captioner, listener.getsockname()[1]
        server.thread = threading.Thread(target=server.serve_until_stopped, daemon=True)
        server.thread.start()
        try:
            assert server.ready.wait(60)
            yield server
        finally:
            server.should_exit = True
            server.thread.join(60)


def client_of(server):
    key, direct = server.guards.api_key or "none", openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=direct)


def data_uri(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def image(content):
    url = content if isinstance(content, str) else data_uri(content)
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
