"""Features and sentences filed under what they were computed from, so that none is computed twice."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar, cast

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError

from raincap.engines.interface import Engine
from raincap.engines.methods import Method, Prepared
from raincap.facts import Facts
from raincap.model.sentences import Sentence
from raincap.system.storage import write_atomically

_SENTENCE = TypeAdapter(Sentence)
_CHANCES = TypeAdapter(dict[str, float])
_WORDS_VERSION = 2
_Stored = TypeVar("_Stored")


class Cache:
    """Holds one batch in memory and, given a folder, everything on disk. The folder can be deleted at any time."""

    def __init__(self, engine: Engine, folder: Path | None) -> None:
        self.engine = engine
        self.folder = folder / "v1" if folder else None
        self._features: dict[str, np.ndarray] = {}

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

    def features(self, keys: Sequence[str]) -> np.ndarray:
        return np.concatenate([self._features[key] for key in keys])

    def sentences(self, photos: Sequence[tuple[str, Facts]]) -> list[Sentence]:
        """For each key of features, the decoder's sentence as it is held to those facts."""
        names = [f"{key}.{_digest((self._decoder, facts))}.json" for key, facts in photos]
        found = {name: _read(self.folder / name, _SENTENCE) if self.folder else None for name in names}
        if missing := {name: photo for name, photo in zip(names, photos, strict=True) if not found[name]}:
            keys, facts = zip(*missing.values(), strict=True)
            for name, sentence in zip(missing, self.engine.caption(self.features(keys), facts), strict=True):
                found[name] = sentence
                if self.folder:
                    write_atomically(self.folder / name, _SENTENCE.dump_json(sentence))
        return [cast(Sentence, found[name]) for name in names]

    def chances(self, key: str, questions: Sequence[str]) -> dict[str, float]:
        """The decoder's chance of yes to each question about one photo."""
        if not questions:
            return {}
        file = self.folder / f"{key}.{_digest((self._decoder, questions))}.answers.json" if self.folder else None
        if file and (stored := _read(file, _CHANCES)):
            return stored
        chances = dict(zip(questions, self.engine.decoder.chances(self._features[key][0], questions), strict=True))
        if file:
            write_atomically(file, _CHANCES.dump_json(chances))
        return chances

    @cached_property
    def _decoder(self) -> tuple[int, str, str]:
        return _WORDS_VERSION, self.engine.decoder_id, self.engine.speed

    def end_batch(self) -> None:
        self._features.clear()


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
