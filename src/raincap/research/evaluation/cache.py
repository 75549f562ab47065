"""Features and sentences filed under what they were computed from, so that none is computed twice."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, TypeAdapter, ValidationError
from safetensors import SafetensorError

from raincap.engines.interface import Engine
from raincap.engines.methods import Method, Prepared
from raincap.model.sentences import Request, Sentence
from raincap.system.storage import write_atomically

_SENTENCE = TypeAdapter(Sentence)
_SENTENCE_VERSION = 1
_Stored = TypeVar("_Stored")


class _Answers(BaseModel):
    format_version: Literal[1] = 1
    answers: list[Sentence]


_ANSWERS = TypeAdapter(_Answers)


class Cache:
    """Holds one batch in memory and, given a folder, everything on disk. The folder can be deleted at any time."""

    def __init__(self, engine: Engine, folder: Path | None) -> None:
        self.engine = engine
        self.folder = folder / "v1" if folder else None
        self._features: dict[str, np.ndarray] = {}
        self._sentences: dict[str, Sentence] = {}

    def encode(self, method: Method, prepared: Prepared) -> str:
        """Make sure of a photo's features, and return their key."""
        key = method.key(prepared)
        if key in self._features:
            return key
        file = self.folder / f"{key}.safetensors" if self.folder else None
        if file and (stored := _read_features(file)) is not None:
            self._features[key] = stored
        else:
            self._features[key] = method.encode([prepared])
            if file:
                write_atomically(file, safetensors.numpy.save({"features": np.ascontiguousarray(self._features[key])}))
        return key

    def features(self, keys: list[str]) -> np.ndarray:
        return np.concatenate([self._features[key] for key in keys])

    def sentences(self, keys: list[str]) -> list[Sentence]:
        decoder = _digest(self._decoder)
        files = {key: self.folder / f"{key}.{decoder}.json" for key in keys} if self.folder else {}
        self._sentences |= {key: stored for key, file in files.items() if (stored := _read(file, _SENTENCE))}
        if missing := [key for key in dict.fromkeys(keys) if key not in self._sentences]:
            for key, sentence in zip(missing, self.engine.describe(self.features(missing), Request()), strict=True):
                self._sentences[key] = sentence
                if files:
                    write_atomically(files[key], json.dumps({"format_version": _SENTENCE_VERSION, **asdict(sentence)}))
        return [self._sentences[key] for key in keys]

    def answers(self, key: str, questions: Sequence[str]) -> list[Sentence]:
        """Yes or no to each question about one photo."""
        asked = _digest((self._decoder, list(questions)))
        file = self.folder / f"{key}.{asked}.answers.json" if self.folder else None
        if file and (stored := _read(file, _ANSWERS)):
            return stored.answers
        answers = self.engine.answer(self._features[key][0], questions)
        if file:
            write_atomically(file, _Answers(answers=answers).model_dump_json())
        return answers

    @cached_property
    def _decoder(self) -> tuple[int, str, str]:
        return _SENTENCE_VERSION, self.engine.decoder_id, self.engine.speed

    def end_batch(self) -> None:
        self._features.clear()
        self._sentences.clear()


def _digest(identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def _read_features(file: Path) -> np.ndarray | None:
    """None for a file that is absent or damaged, which is then made again."""
    try:
        return safetensors.numpy.load(file.read_bytes()).get("features")
    except (FileNotFoundError, SafetensorError):
        return None


def _read(file: Path, kind: TypeAdapter[_Stored]) -> _Stored | None:
    try:
        return kind.validate_json(file.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
