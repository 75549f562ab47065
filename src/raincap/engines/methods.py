"""The paper's methods, from a photo to features: a restorer or none, then the target encoder or a source encoder."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from raincap.engines.interface import EncoderName, Engine, Layers, RestorerName
from raincap.errors import UsageError
from raincap.facts import THRESHOLD
from raincap.model.detr import to_input
from raincap.model.folder import ModelFolder, StageName
from raincap.model.pixels import is_blank, lighting, normalise, to_square, within
from raincap.model.reader import LIGHTING_REPEATS

_GPU_BATCH = 16
_DETECTOR_SIDES = {"accurate": 1.25, "balanced": 1.0, "fast": 0.82, "fastest": 0.65}  # of the side in its settings


class Parts(NamedTuple):
    stage: StageName | None  # that trains its weights
    restorer: RestorerName | None
    encoder: EncoderName


METHODS = {
    "plain": Parts(None, None, "target"),  # NIC_T
    "normalised": Parts(None, None, "target"),  # the baseline that learns nothing: it only evens out the contrast
    "source": Parts("source", None, "source"),  # NIC_S
    "derained": Parts("restorer", "restorer", "target"),  # NIC_T(D)
    "matched": Parts("match", "match", "match"),  # the paper's proposal
}


@dataclass(frozen=True)
class Prepared:
    """A photo ready for an encoder."""

    pixels: np.ndarray  # [1, 3, side, side] in 0..1
    encoder: EncoderName
    visibility: float | None = None  # the mean of the estimated T
    blank: bool = False  # There is nothing to see.
    restored: bool = False
    hidden: bool = False  # The gate chose to restore it, which it does only where rain hides the scene.


class Method:
    """One method of one model."""

    def __init__(self, engine: Engine, name: str) -> None:
        self.engine, self.name, self.parts = engine, name, METHODS[require_method(engine.folder, name)]
        self.side = engine.sides.target if self.parts.encoder == "target" else engine.sides.quick

    def prepare(self, photo: Image.Image) -> Prepared:
        """Restore the photo, if this method has a restorer and restoring helps."""
        engine, side, (_, restorer, encoder), blank = self.engine, self.side, self.parts, is_blank(photo)
        if self.name == "normalised":
            return Prepared(engine.enlarge(engine.normalise_contrast(within(photo, side)), side), encoder, None, blank)
        if restorer is None:
            return Prepared(to_square(photo, side), encoder, None, blank)
        layers = engine.restore(restorer, rainy := within(photo, side))
        visibility = float(layers.transmission.mean())
        if self._helps(rainy, layers):
            gated = self.name == "matched" and engine.folder.has("gate")
            pixels = engine.enlarge(layers.restored, side)
            return Prepared(pixels, encoder, visibility, blank, restored=True, hidden=gated)
        # A model with no gate has not trained its source encoder on photos as they came.
        return Prepared(to_square(photo, side), encoder if engine.folder.has("gate") else "clear", visibility, blank)

    def _helps(self, rainy: np.ndarray, layers: Layers) -> bool:
        if self.name != "matched":
            return True
        if self.engine.folder.has("gate"):
            return self.engine.gate(rainy, layers) >= THRESHOLD
        return bool(np.abs(layers.restored - rainy).mean() >= self.engine.folder.manifest.clear_below)

    def encode(self, photos: Sequence[Prepared]) -> np.ndarray:
        """Features [B, L, D]. On a CPU one photo at a time is as fast as a batch, and needs less memory."""
        size = 1 if self.engine.on_cpu else _GPU_BATCH
        features: dict[int, np.ndarray] = {}
        for encoder in dict.fromkeys(photo.encoder for photo in photos):
            alike = [number for number, photo in enumerate(photos) if photo.encoder == encoder]
            for start in range(0, len(alike), size):
                batch = alike[start : start + size]
                pixels = np.concatenate([photos[number].pixels for number in batch])
                features.update(zip(batch, self.engine.encode(encoder, pixels), strict=True))
        return np.stack([features[number] for number in range(len(photos))])

    def for_detector(self, photo: Image.Image, prepared: Prepared | None, side: int | None = None) -> np.ndarray:
        """The detector sees what the encoder sees, but in the photo's own shape."""
        side = side or round(self.engine.folder.manifest.detector.side * _DETECTOR_SIDES[self.engine.speed])
        return to_input(photo, side, prepared.pixels if prepared and self.alters(prepared) else None)

    def alters(self, prepared: Prepared) -> bool:
        return prepared.restored or self.name == "normalised"

    def features(self, photo: Image.Image) -> np.ndarray:
        """[1, L, D]."""
        return self.encode([self.prepare(photo)])

    def key(self, photo: Prepared) -> str:
        """Equal for two photos only if their features are."""
        return hashlib.sha256(self.engine.encoder_id(photo.encoder).encode() + photo.pixels.tobytes()).hexdigest()


def embed(engine: Engine, photo: Image.Image) -> np.ndarray:
    """[1, size]: DINOv2's embedding."""
    dino = engine.dino
    return dino.pool(engine.dino_states(normalise(to_square(photo, dino.settings.side))))


def embed_for_reader(engine: Engine, photo: Image.Image) -> np.ndarray:
    """What the weather reader takes of the photo as it came."""
    if not engine.dino.settings.surroundings:
        return embed(engine, photo)
    return np.hstack([embed(engine, photo), np.tile(lighting(photo), (1, LIGHTING_REPEATS))])


def available_methods(folder: ModelFolder) -> list[str]:
    return [method for method, parts in METHODS.items() if parts.stage is None or folder.has(parts.stage)]


def require_method(folder: ModelFolder, method: str) -> str:
    if method not in available_methods(folder):
        why = f"Its {METHODS[method].stage} stage is not trained. " if method in METHODS else ""
        raise UsageError(
            f"{folder.path} has no method '{method}'. {why}Choose from: {', '.join(available_methods(folder))}."
        )
    return method
