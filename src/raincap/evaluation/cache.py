"""Features and sentences filed under what they were computed from, so that none is computed twice."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError
from torch import Tensor

from raincap.models.backbone import Backbone
from raincap.models.encoders import Encoder, Prepared
from raincap.models.sentences import Request, Sentence
from raincap.storage import write_atomically

_SENTENCE = TypeAdapter(Sentence)
_SENTENCE_VERSION = 1


class Cache:
    """Holds one batch in memory and, given a folder, everything on disk. The folder can be deleted at any time.

    `speed` is the backbone's, which may change how it decodes the same features.
    """

    def __init__(self, backbone: Backbone, folder: Path | None, speed: str = "") -> None:
        self.backbone, self.speed = backbone, speed
        self.folder = folder / "v1" if folder else None
        self._features: dict[str, Tensor] = {}
        self._sentences: dict[str, Sentence] = {}

    def encode(self, encoder: Encoder, prepared: Prepared) -> str:
        """Make sure of a photo's features, and return their key."""
        key = encoder.key(prepared)
        if key in self._features:
            return key
        file = self.folder / f"{key}.safetensors" if self.folder else None
        if file and (stored := _read_features(file)) is not None:
            self._features[key] = stored.to(encoder.device)
        else:
            self._features[key] = encoder.encode(prepared)
            if file:
                write_atomically(file, safetensors.torch.save({"features": self._features[key].contiguous()}))
        return key

    def features(self, keys: list[str]) -> Tensor:
        return torch.cat([self._features[key] for key in keys])

    def sentences(self, keys: list[str]) -> list[Sentence]:
        identity = repr((_SENTENCE_VERSION, self.backbone.decoder_id, self.speed))
        decoder = hashlib.sha256(identity.encode()).hexdigest()[:16]
        files = {key: self.folder / f"{key}.{decoder}.json" for key in keys} if self.folder else {}
        self._sentences |= {key: stored for key, file in files.items() if (stored := _read_sentence(file))}
        if missing := [key for key in dict.fromkeys(keys) if key not in self._sentences]:
            for key, sentence in zip(missing, self.backbone.describe(self.features(missing), Request()), strict=True):
                self._sentences[key] = sentence
                if files:
                    write_atomically(files[key], json.dumps({"format_version": _SENTENCE_VERSION, **asdict(sentence)}))
        return [self._sentences[key] for key in keys]

    def captions(self, keys: list[str]) -> list[str]:
        return [sentence.text for sentence in self.sentences(keys)]

    def end_batch(self) -> None:
        self._features.clear()
        self._sentences.clear()


def _read_features(file: Path) -> Tensor | None:
    """None for a file that is absent or damaged, which is then made again."""
    try:
        return safetensors.torch.load(file.read_bytes()).get("features")
    except (FileNotFoundError, SafetensorError):
        return None


def _read_sentence(file: Path) -> Sentence | None:
    try:
        return _SENTENCE.validate_json(file.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
