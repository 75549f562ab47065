"""A frozen encoder's output for every photo, computed once and kept on disk in shards."""

import hashlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from raincap.media.images import load_image
from raincap.models.attend_tell import AttendTell
from raincap.models.pixels import to_square
from raincap.storage import write_atomically

_SHARD = 128  # photos
_BATCH = 4


class FeatureStore:
    def __init__(self, folder: Path, backbone: AttendTell, photos: Sequence[Path]) -> None:
        self.backbone = backbone
        self.groups = [photos[start : start + _SHARD] for start in range(0, len(photos), _SHARD)]
        self.files = [folder / f"{_name(backbone.encoder_id, group)}.safetensors" for group in self.groups]

    @torch.no_grad()
    def fill(self, accelerator: Any, deadline: float | None, on_cache: Callable[[int, int], None] | None) -> bool:
        """Compute the shards that are missing. False if the deadline came first."""
        total, processes = sum(map(len, self.groups)), accelerator.num_processes
        for number in range(accelerator.process_index, len(self.files), processes):
            if not self.files[number].exists():
                self._write(number, accelerator.device)
                if on_cache and accelerator.is_main_process:
                    on_cache(min((number + processes) * _SHARD, total), total)
                if deadline is not None and time.monotonic() >= deadline:
                    accelerator.set_trigger()
                    break
        return not accelerator.check_trigger()  # This also waits for the other processes.

    def __getitem__(self, index: int) -> Tensor:
        """The maps [D, h, w] of one photo, before pooling."""
        with safe_open(self.files[index // _SHARD], "pt") as file:
            return file.get_slice("maps")[index % _SHARD].float()

    def _write(self, number: int, device: torch.device) -> None:
        images = torch.cat([to_square(load_image(photo), self.backbone.input_size) for photo in self.groups[number]])
        maps = torch.cat([self.backbone.encoder(part.to(device)).half().cpu() for part in images.split(_BATCH)])
        write_atomically(self.files[number], safetensors.torch.save({"maps": maps.contiguous()}))


def _name(encoder_id: str, photos: Sequence[Path]) -> str:
    contents = [(photo.name, photo.stat().st_size) for photo in photos]
    return hashlib.sha256(ascii((encoder_id, contents)).encode()).hexdigest()[:32]
