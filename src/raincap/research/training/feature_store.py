"""A frozen encoder's output for every photo, computed once and kept on disk in shards."""

import hashlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from raincap.media.images import load_image
from raincap.networks.pixels import to_square
from raincap.research.training.sightings import Sighting
from raincap.storage import write_atomically

if TYPE_CHECKING:
    from raincap.networks.attend_tell import AttendTell

_BATCH = 4


class Shards:
    shard = 128  # photos

    def __init__(self, folder: Path, identity: str, photos: Sequence[Path]) -> None:
        self.photos = photos
        self.groups = [photos[start : start + self.shard] for start in range(0, len(photos), self.shard)]
        self.files = [folder / f"{_name(identity, group)}.safetensors" for group in self.groups]

    def compute(self, number: int, device: torch.device) -> Tensor:
        """The features of one shard's photos."""
        raise NotImplementedError

    @torch.no_grad()
    def fill(self, accelerator: Any, deadline: float | None, on_cache: Callable[[int, int], None] | None) -> bool:
        """Compute the shards that are missing. False if the deadline came first."""
        total, processes = len(self.photos), accelerator.num_processes
        for number in range(accelerator.process_index, len(self.files), processes):
            if not self.files[number].exists():
                maps = self.compute(number, accelerator.device).half().cpu().contiguous()
                write_atomically(self.files[number], safetensors.torch.save({"maps": maps}))
                if on_cache and accelerator.is_main_process:
                    on_cache(min((number + processes) * self.shard, total), total)
                if deadline is not None and time.monotonic() >= deadline:
                    accelerator.set_trigger()
                    break
        return not accelerator.check_trigger()  # This also waits for the other processes.

    def __getitem__(self, index: int) -> Tensor:
        with safe_open(self.files[index // self.shard], "pt") as file:
            return file.get_slice("maps")[index % self.shard].float()


class SightingStore(Shards):
    """One tensor for each sighting, in a file named for all that it depends on. Stages and rounds share these."""

    shard = 1

    def __init__(self, folder: Path, sightings: Sequence[Sighting]) -> None:
        self.sightings, self.photos = sightings, [each.item.path for each in sightings]
        names = (hashlib.sha256((self.depends_on(each) + each.key()).encode()).hexdigest()[:32] for each in sightings)
        self.files = [folder / "runs" / "features" / f"{name}.safetensors" for name in names]

    def depends_on(self, sighting: Sighting) -> str:
        """Beside its pixels."""
        raise NotImplementedError

    def stacked(self) -> Tensor:
        return torch.stack([self[index] for index in range(len(self.files))])


class FeatureStore(Shards):
    """The ResNet's maps [D, h, w] of each clean photo, before pooling."""

    def __init__(self, folder: Path, backbone: "AttendTell", photos: Sequence[Path]) -> None:
        super().__init__(folder, backbone.encoder_id, photos)
        self.backbone = backbone

    def compute(self, number: int, device: torch.device) -> Tensor:
        images = torch.cat([to_square(load_image(photo), self.backbone.input_size) for photo in self.groups[number]])
        return torch.cat([self.backbone.encoder(part.to(device)) for part in images.split(_BATCH)])


def _name(identity: str, photos: Sequence[Path]) -> str:
    contents = [(photo.name, photo.stat().st_size) for photo in photos]
    return hashlib.sha256(ascii((identity, contents)).encode()).hexdigest()[:32]
