"""Features and sentences filed under what they were computed from, so that none is computed twice."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

import safetensors.torch
import torch
from pydantic import BaseModel, TypeAdapter, ValidationError
from safetensors import SafetensorError
from torch import Tensor

from raincap.model.sentences import Request, Sentence
from raincap.networks.backbone import Backbone
from raincap.networks.encoders import Encoder, Prepared
from raincap.storage import write_atomically

_SENTENCE = TypeAdapter(Sentence)
_SENTENCE_VERSION = 1
_Stored = TypeVar("_Stored")


class _Answers(BaseModel):
    format_version: Literal[1] = 1
    answers: list[Sentence]


_ANSWERS = TypeAdapter(_Answers)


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
        decoder = _digest(self._decoder)
        files = {key: self.folder / f"{key}.{decoder}.json" for key in keys} if self.folder else {}
        self._sentences |= {key: stored for key, file in files.items() if (stored := _read(file, _SENTENCE))}
        if missing := [key for key in dict.fromkeys(keys) if key not in self._sentences]:
            for key, sentence in zip(missing, self.backbone.describe(self.features(missing), Request()), strict=True):
                self._sentences[key] = sentence
                if files:
                    write_atomically(files[key], json.dumps({"format_version": _SENTENCE_VERSION, **asdict(sentence)}))
        return [self._sentences[key] for key in keys]

    def answers(self, key: str, questions: Sequence[str]) -> list[Sentence]:
        """Yes or no to each question about one photo."""
        # `decoder_id` leaves out the settings that change only answers.
        asked = _digest((self._decoder, self.backbone.settings.model_dump_json(), list(questions)))
        file = self.folder / f"{key}.{asked}.answers.json" if self.folder else None
        if file and (stored := _read(file, _ANSWERS)):
            return stored.answers
        answers = self.backbone.answer(self._features[key][0], questions)
        if file:
            write_atomically(file, _Answers(answers=answers).model_dump_json())
        return answers

    @cached_property
    def _decoder(self) -> tuple[int, str, str]:
        return _SENTENCE_VERSION, self.backbone.decoder_id, self.speed

    def end_batch(self) -> None:
        self._features.clear()
        self._sentences.clear()


def _digest(identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def _read_features(file: Path) -> Tensor | None:
    """None for a file that is absent or damaged, which is then made again."""
    try:
        return safetensors.torch.load(file.read_bytes()).get("features")
    except (FileNotFoundError, SafetensorError):
        return None


def _read(file: Path, kind: TypeAdapter[_Stored]) -> _Stored | None:
    try:
        return kind.validate_json(file.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
