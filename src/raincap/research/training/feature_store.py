"""What frozen networks make of every photo, computed once and kept on disk."""

import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from raincap.research.training.mixture import Sample
from raincap.system.storage import write_atomically


class Shards:
    """A tensor for each photo, `shard` photos to a file. Each file is named for all that its tensors depend on."""

    shard = 1

    def __init__(self, model: Path, photos: Sequence[Path], digests: Iterable[str]) -> None:
        self.photos = photos
        self.files = [model / "runs" / "features" / f"{digest[:32]}.safetensors" for digest in digests]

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


class SampleStore(Shards):
    """A file for each sample, so that stages share what they have in common."""

    def __init__(self, model: Path, samples: Sequence[Sample]) -> None:
        self.samples = samples
        digests = (hashlib.sha256((self.depends_on(each) + each.key()).encode()).hexdigest() for each in samples)
        super().__init__(model, [each.item.path for each in samples], digests)

    def depends_on(self, sample: Sample) -> str:
        """Beside its pixels."""
        raise NotImplementedError

    def stacked(self) -> Tensor:
        return torch.stack([self[index] for index in range(len(self.files))])
