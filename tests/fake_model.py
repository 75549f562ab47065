"""A stand-in model that reads its photos for real, and a way to run the command with it."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image, ImageOps

import raincap
from raincap.cli import main
from raincap.errors import ImageError, UsageError
from raincap.media.images import load_image
from raincap.model.result import Caption


class FakeModel:
    def __init__(self):
        self.loads = []
        self.seen = []  # the photos' names
        self.says = {}  # by a photo's name, the fields that differ from the usual
        self.interrupt_at = None
        self.before = lambda index: None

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

    def stream(self, images, *, method, batch_size, prompt, detail):
        if method == "source":
            raise UsageError("this model has no 'source' method")
        self.batch_size, self.request, self.seen = batch_size, (prompt, detail), []
        return (self._caption(index, image, method) for index, image in enumerate(images))

    def _caption(self, index, image, method):
        if index == self.interrupt_at:
            raise KeyboardInterrupt
        self.before(index)
        self.seen.append(image.name)
        try:
            usual = {"text": f"{load_image(image).width} wide", "visibility": 0.5, "confidence": 0.9, "blank": False}
        except ImageError as error:
            return error
        return Caption(**usual | self.says.get(image.name, {}), method=method)

    def derain(self, image, *, layers, strength=1.0):
        photo = load_image(image)
        a, t, s = (Image.new("L", photo.size, level) if layers else None for level in (1, 2, 3))
        return SimpleNamespace(
            image=Image.blend(photo, ImageOps.invert(photo), strength), light=a, transmission=t, streaks=s
        )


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
