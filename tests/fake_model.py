"""The one fake captioner, and a way to run the command with it.

`FakeCaptioner` has the real one's methods, reads its photos for real, and notes what it was asked. It says how wide a
photo is. The classes after it read other things in a photo, which tests can draw into clips, streams and requests.
"""

import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import COLOURS
from PIL import Image, ImageOps

import raincap
from raincap.cli import main
from raincap.errors import ImageError, UsageError
from raincap.facts import OBJECTS, TAGS, Facts
from raincap.media.images import load_image
from raincap.model.result import Caption

BLANK, MARKUP, CRASH = 0, 250, 251  # numbers that `NumberReader` treats specially


class FakeCaptioner:
    """It stands in for the restorer too, and inverts the photo."""

    methods = ("plain", "matched")
    detector = None

    def __init__(self):
        self.says = {}  # by a file's name, the fields that differ from the usual
        self.before = lambda index: None  # It is called before each photo of a stream.
        self.interrupt_at = None
        self.loads, self.photos, self.options = [], [], None
        self.seen = []  # the names of the last stream's files

    @classmethod
    def installed(cls, monkeypatch):
        fake = cls()
        monkeypatch.setitem(vars(raincap), "load", fake.load)
        monkeypatch.setitem(vars(raincap), "load_restorer", fake.load)
        return fake

    def load(self, model, *, device, speed=None, engine="auto"):
        self.loads.append((model, device))
        self.speed, self.engine = speed, engine
        return self

    def fields(self, photo, method, prompt, detail):
        return {"text": f"{photo.width} wide", "visibility": 0.5, "confidence": 0.9}

    def caption(self, image, *, method="matched", prompt=None, detail=False):
        photo = image if isinstance(image, Image.Image) else load_image(image)
        self.photos.append(photo)
        self.options = {"method": method, "prompt": prompt, "detail": detail}
        changed = self.says.get(image.name, {}) if isinstance(image, Path) else {}
        return Caption(**{"method": method} | self.fields(photo, **self.options) | changed)

    def ask(self, image, prompts, *, method="matched", on_text=None):
        self.prompts = prompts
        return [self.caption(image, method=method, prompt=prompt) for prompt in prompts]

    def read_weather(self, image):
        return Facts({})

    def embed(self, image):
        return np.asarray(image.resize((4, 4)), float).ravel()

    def stream(self, images, *, method="matched", batch_size=None, prompt=None, detail=False):
        if method == "source":
            raise UsageError("this model has no 'source' method")
        self.batch_size, self.request, self.seen = batch_size, (prompt, detail), []
        options = {"method": method, "prompt": prompt, "detail": detail}
        return (self._attempt(index, image, options) for index, image in enumerate(self.drawn(images, batch_size)))

    def drawn(self, images, batch_size):
        return images

    def _attempt(self, index, image, options):
        if index == self.interrupt_at:
            raise KeyboardInterrupt
        self.before(index)
        if isinstance(image, Path):
            self.seen.append(image.name)
        try:
            return self.caption(image, **options)
        except ImageError as error:
            return error

    def derain(self, image, *, layers=False, strength=1.0):
        photo = load_image(image)
        a, t, s = (Image.new("L", photo.size, level) if layers else None for level in (1, 2, 3))
        return SimpleNamespace(
            image=Image.blend(photo, ImageOps.invert(photo), strength), light=a, transmission=t, streaks=s
        )


class ColourNamer(FakeCaptioner):
    """It names the colour in the middle."""

    def fields(self, photo, method, prompt, detail):
        centre = np.array(photo.getpixel((photo.width // 2, photo.height // 2)))
        return {"text": min(COLOURS, key=lambda name: np.abs(centre - COLOURS[name]).sum()), "visibility": 0.5}


class Lookout(ColourNamer):
    """Blue is a flood and red is a person. "Is it green?" and the like are answered truly."""

    def fields(self, photo, method, prompt, detail):
        fields = super().fields(photo, method, prompt, detail)
        seen = {"blue": "flood", "red": "person"}.get(fields["text"])
        return fields | {"weather": "rain", "tags": {tag: 0.9 if tag in (seen, "rain") else 0.02 for tag in TAGS}}

    def ask(self, image, prompts, **options):
        def answer(question):
            text, probability = ("Yes.", 0.8) if caption.text in question else ("No.", 0.1)
            return replace(caption, text=text, scene=text, probability=probability)

        caption = super().ask(image, prompts, **options)[0]
        return [caption, *map(answer, prompts[1:])]


WIDTH, HEIGHT = 320, 240
# The channel that is bright in each, and its width and height.
LOOKS = {"person": (0, 12, 36), "car": (2, 56, 28), "animal": (1, 24, 16)}
GROUND = np.random.default_rng(0).integers(90, 150, (HEIGHT // 8, WIDTH // 8, 1)).repeat(8, 0).repeat(8, 1).repeat(3, 2)


def frame(*things, light=1.0, haze=0.0):
    """Each thing is its name, and where its feet are."""
    pixels = GROUND.astype(float)
    for name, across, down in things:
        channel, width, height = LOOKS[name]
        left, top = round(across * WIDTH - width / 2), round(down * HEIGHT - height)
        figure = np.zeros((height, width, 3))
        figure[..., channel] = 250
        figure[height // 3 : height // 2, 2:-2, channel] = 150
        pixels[top : top + height, left : left + width] = figure
    return np.uint8((light * pixels * (1 - haze) + 220 * haze).clip(0, 255))


class Spotter(FakeCaptioner):
    """It finds the things of `frame`, and takes a pale picture for fog. A question's chance is `answer(photo)`."""

    detector = True

    def __init__(self, answer=lambda photo: 0.1):
        super().__init__()
        self.searched, self.answer = [], answer

    def alters(self, image, *, method="matched"):
        return False

    def find(self, image, *, method="matched", side=None):
        import cv2

        self.searched.append(image.size)
        pixels, found = np.asarray(image).astype(int), []
        for name, (channel, _, _) in LOOKS.items():
            own = pixels[..., channel] - np.delete(pixels, channel, 2).max(2) > 50
            for left, top, width, height, area in cv2.connectedComponentsWithStats(np.uint8(own))[2][1:]:
                box = (np.array([left, top, left + width, top + height]) / (image.size * 2)).tolist()
                found += [{"name": name, "score": 0.9, "box": box}] * int(area > 40)
        return found

    def read_weather(self, image):
        return Facts(dict.fromkeys(["rain", "snow", "night"], 0.0) | {"fog": float(np.mean(image) > 170)})

    def caption(self, image, *, method="matched", prompt=None, detail=False):
        self.photos.append(image)
        things, weather = Spotter().find(image), self.read_weather(image)
        tags = dict.fromkeys(TAGS, 0.0) | {OBJECTS[each["name"]]: 0.9 for each in things} | weather.tags
        text = " ".join(["yard", *sorted(each["name"] for each in things), weather.weather])
        result = Caption(text, method, weather=weather.weather, tags=tags, objects=things, guess="A horse.")
        if isinstance(prompt, str):
            return replace(result, text="Perhaps.", probability=self.answer(image))
        return result


class NumberReader(FakeCaptioner):
    """A photo's red level is its number. It says that, and what it was asked. It can be held up, as a busy model is."""

    def __init__(self, changes=lambda number, prompt: {}):
        super().__init__()
        self.changes = changes  # the fields that differ from the usual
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

    def fields(self, photo, method, prompt, detail):
        number = _number(photo)
        text = f"Photo {number} by {method}" + (f" asked {prompt}" if prompt else "") + " in detail" * detail
        usual = {
            "text": "<img src=x onerror=alert(1)>" if number == MARKUP else text,
            "visibility": None if method == "plain" else 0.12345,
            "confidence": 0.0 if number == BLANK else 0.678,
            "blank": number == BLANK,
        }
        return usual | self.changes(number, prompt)

    def drawn(self, images, batch_size):
        remaining = iter(images)
        while batch := list(islice(remaining, batch_size)):
            self.batches.append(numbers := [_number(image) for image in batch])
            self.working.set()
            self._finish(numbers)
            yield from batch

    def ask(self, image, prompts, *, method="matched", on_text=None):
        self.asked.append((number := _number(image), list(prompts)))
        if on_text:  # The rest of the answer is held back, as a batch is.
            for piece in ("Pho", f"to {number} by"):
                on_text(piece)
            self._finish([number])
        return super().ask(image, prompts, method=method)

    def _finish(self, numbers):
        assert self.open.wait(60)
        if CRASH in numbers:
            raise RuntimeError("secret detail")


def _number(image):
    return load_image(image).getpixel((0, 0))[0]


def runner(folder, monkeypatch, capsys):
    """Run a command beside in/a.png, in/b.png and in/c.png, which are 1, 2 and 3 pixels wide."""
    monkeypatch.chdir(folder)
    Path("in").mkdir()
    for width, stem in enumerate("abc", 1):
        Image.new("RGB", (width, 5)).save(f"in/{stem}.png")

    def run(command):
        monkeypatch.setattr(sys, "argv", ["raincap", *command.split()])
        with pytest.raises(SystemExit) as exit:
            main()
        return (exit.value.code, *capsys.readouterr())

    return run


def listing(folder):
    return sorted(path.name for path in Path(folder).iterdir())
