"""A real uvicorn on loopback, and requests for it."""

import base64
import io
import threading
from contextlib import contextmanager

import openai
from fake_model import FakeCaptioner, NumberReader
from PIL import Image

from raincap.server.app import Server
from raincap.server.listening import bind
from raincap.server.options import Settings


def photo(number, format="PNG", size=(48, 32)):
    """Its red level is its number."""
    file = io.BytesIO()
    Image.new("RGB", size, (number, 90, 160)).save(file, format)
    return file.getvalue()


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


@contextmanager
def serving(captioner=None, *, restorer=True, port=0, **settings):
    captioner, settings = captioner or NumberReader(), Settings(**settings)
    with bind(settings, port) as listener:
        server = Server(captioner, FakeCaptioner() if restorer else None, settings, listener)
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
