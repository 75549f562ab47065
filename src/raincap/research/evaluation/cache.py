"""Features and sentences filed under what they were computed from, so that none is computed twice."""

import hashlib
from collections.abc import Callable, Sequence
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
        if key not in self._features:
            if not (stored := self._read(name := f"{key}.safetensors", safetensors.numpy.load)):
                stored = {"features": np.ascontiguousarray(method.encode([prepared]))}
                self._write(name, safetensors.numpy.save, stored)
            self._features[key] = stored["features"]
        return key

    def features(self, keys: Sequence[str]) -> np.ndarray:
        return np.concatenate([self._features[key] for key in keys])

    def sentences(self, photos: Sequence[tuple[str, Facts]]) -> list[Sentence]:
        """For each key of features, the decoder's sentence as it is held to those facts."""
        names = [f"{key}.{_digest((self._decoder, facts))}.json" for key, facts in photos]
        found = {name: self._read(name, _SENTENCE.validate_json) for name in names}
        if missing := {name: photo for name, photo in zip(names, photos, strict=True) if not found[name]}:
            keys, facts = zip(*missing.values(), strict=True)
            for name, sentence in zip(missing, self.engine.caption(self.features(keys), facts), strict=True):
                found[name] = sentence
                self._write(name, _SENTENCE.dump_json, sentence)
        return [cast(Sentence, found[name]) for name in names]

    def chances(self, key: str, questions: Sequence[str]) -> dict[str, float]:
        """The decoder's chance of yes to each question about one photo."""
        if not questions:
            return {}
        name = f"{key}.{_digest((self._decoder, questions))}.answers.json"
        if not (chances := self._read(name, _CHANCES.validate_json)):
            chances = dict(zip(questions, self.engine.decoder.chances(self._features[key][0], questions), strict=True))
            self._write(name, _CHANCES.dump_json, chances)
        return chances

    @cached_property
    def _decoder(self) -> tuple[int, str, str]:
        return _WORDS_VERSION, self.engine.decoder_id, self.engine.speed

    def end_batch(self) -> None:
        self._features.clear()

    def _read(self, name: str, parse: Callable[[bytes], _Stored]) -> _Stored | None:
        """None for a file that is absent or damaged, which is then made again."""
        try:
            return parse((self.folder / name).read_bytes()) if self.folder else None
        except (FileNotFoundError, SafetensorError, ValidationError):
            return None

    def _write(self, name: str, dump: Callable[[_Stored], bytes], value: _Stored) -> None:
        if self.folder:
            write_atomically(self.folder / name, dump(value))


def _digest(identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
