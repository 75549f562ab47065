"""Features and captions filed under what they were computed from, so that none is computed twice."""

import hashlib
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from raincap.models.backbone import Backbone
from raincap.models.encoders import Encoder, Prepared
from raincap.storage import write_atomically


class Cache:
    """Holds one batch in memory and, given a folder, everything on disk. The folder can be deleted at any time."""

    def __init__(self, backbone: Backbone, folder: Path | None) -> None:
        self.backbone = backbone
        self.folder = folder / "v1" if folder else None
        self._features: dict[str, Tensor] = {}
        self._captions: dict[str, str] = {}

    def encode(self, encoder: Encoder, prepared: Prepared) -> str:
        """Make sure of a photo's features, and return their key."""
        key = encoder.key(prepared)
        if key in self._features:
            return key
        file = self.folder / f"{key}.safetensors" if self.folder else None
        if file and file.exists():
            self._features[key] = safetensors.torch.load(file.read_bytes())["features"].to(encoder.device)
        else:
            self._features[key] = encoder.encode(prepared)
            if file:
                write_atomically(file, safetensors.torch.save({"features": self._features[key].contiguous()}))
        return key

    def features(self, keys: list[str]) -> Tensor:
        return torch.cat([self._features[key] for key in keys])

    def captions(self, keys: list[str]) -> list[str]:
        decoder = hashlib.sha256(self.backbone.decoder_id.encode()).hexdigest()[:16]
        files = {key: self.folder / f"{key}.{decoder}.txt" for key in keys} if self.folder else {}
        self._captions |= {key: file.read_text(encoding="utf-8") for key, file in files.items() if file.exists()}
        if missing := [key for key in dict.fromkeys(keys) if key not in self._captions]:
            for key, text in zip(missing, self.backbone.decode(self.features(missing)), strict=True):
                self._captions[key] = text
                if files:
                    write_atomically(files[key], text)
        return [self._captions[key] for key in keys]

    def end_batch(self) -> None:
        self._features.clear()
        self._captions.clear()
