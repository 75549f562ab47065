"""What an engine does: it runs one model's networks, with arrays in and arrays out, and decides nothing."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from raincap.facts import Facts
from raincap.model.choices import Speed
from raincap.model.decoding import Decoder
from raincap.model.detr import DetrFiles
from raincap.model.folder import ModelFolder
from raincap.model.reader import DinoFiles
from raincap.model.sentences import Sentence

RestorerName = Literal["restorer", "match"]  # the stage that holds it
# "target" is the frozen encoder, in full. "clear" is the same, as quick as the speed allows. The others are stages.
EncoderName = Literal["target", "clear", "source", "match"]
_Loaded = TypeVar("_Loaded")


class Layers(NamedTuple):
    """What the restorer makes of a photo, each [1, channels, H, W]."""

    restored: np.ndarray  # Ĵ, clipped to 0..1
    light: np.ndarray  # A
    transmission: np.ndarray  # T
    streaks: np.ndarray  # S


class Sides(NamedTuple):
    """Of the squares that the encoders take."""

    target: int
    quick: int


class Engine(ABC):
    """Photos are float32 [B, 3, H, W] in 0..1. Each network is loaded when it is first used."""

    name: str
    on_cpu = True
    threads: int  # that one network uses

    def __init__(self, folder: ModelFolder, speed: Speed) -> None:
        self.folder, self.speed = folder, speed
        self._loaded: dict[object, Any] = {}
        self._loading = threading.RLock()

    def _once(self, key: object, load: Callable[[], _Loaded]) -> _Loaded:
        """Networks load one at a time, as transformers patches torch meanwhile. One that is loaded does not wait."""
        if key not in self._loaded:
            with self._loading:
                if key not in self._loaded:
                    self._loaded[key] = load()
        return self._loaded[key]

    @abstractmethod
    def restorer(self, stage: RestorerName) -> object:
        """Load it now."""

    @abstractmethod
    def restore(self, restorer: RestorerName, rainy: np.ndarray) -> Layers:
        """Eq. 9."""

    @abstractmethod
    def gate(self, rainy: np.ndarray, layers: Layers) -> float:
        """The chance that restoring helps this photo."""

    @abstractmethod
    def restore_gently(self, rainy: np.ndarray, layers: Layers) -> np.ndarray:
        """The photo with its streaks taken off and its veil thinned."""

    @abstractmethod
    def normalise_contrast(self, rainy: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def enlarge(self, photo: np.ndarray, side: int) -> np.ndarray:
        """To a square, by bicubic interpolation."""

    @property
    @abstractmethod
    def sides(self) -> Sides: ...

    @abstractmethod
    def encode(self, encoder: EncoderName, photos: np.ndarray) -> np.ndarray:
        """Eq. 10: features [B, L, D]."""

    @property
    @abstractmethod
    def decoder(self) -> Decoder:
        """Raises UsageError if the model takes no prompts."""

    def caption(self, features: np.ndarray, facts: Sequence[Facts] = ()) -> list[Sentence]:
        """A sentence about the scene for each photo's features, held to its facts if the decoder can be."""
        return self.decoder.caption(features, facts)

    @abstractmethod
    def detr_states(self, pixels: np.ndarray) -> np.ndarray:
        """The states [queries, D] of `detr`'s decoder, for one normalised photo."""

    @abstractmethod
    def dino_states(self, pixels: np.ndarray) -> list[np.ndarray]:
        """The tokens [1 + patches, D] after each block of `dino`, for one normalised photo."""

    @abstractmethod
    def encoder_id(self, encoder: EncoderName) -> str:
        """Equal for two encoders only if they give the same features."""

    @property
    @abstractmethod
    def decoder_id(self) -> str:
        """Equal for two engines only if they write the same captions."""

    @property
    def takes_prompts(self) -> bool:
        return self.folder.manifest.backbone.kind == "smolvlm"

    @cached_property
    def dino(self) -> DinoFiles:
        return DinoFiles(self.folder.manifest.reader)

    @cached_property
    def detr(self) -> DetrFiles:
        return DetrFiles.of(self.folder)

    @cached_property
    def detr_ranges(self) -> np.ndarray:
        """The largest value of each array in its ResNet, for an engine that rounds them to bytes."""
        return self.folder.weights("detector")["ranges"]
