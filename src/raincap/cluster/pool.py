"""Running one function over many batches with Ray Data. Batches and results travel as JSON."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raincap.errors import ImageError, RaincapError, UsageError, import_extra

Work = Callable[[list[Any]], list[Any]]  # gives a result for each job


@dataclass(frozen=True)
class Pool:
    ray: Any
    workers: int
    cores: int  # for each worker
    gpus: int  # for each worker

    @classmethod
    def plan(cls, ray: Any, workers: int | None, device: str, *, usual_cores: int) -> "Pool":
        """Share out the cluster. Ray would wait for ever for workers that do not fit, so those are refused."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if device.startswith("cuda:"):
            raise UsageError("with --ray each worker is given its own GPU; pass --device cuda")
        gpus = int(device == "cuda" or (device == "auto" and any(node.get("GPU") for node in nodes)))

        def room(cores: int) -> int:
            return sum(int(min(node.get("CPU", 0) // cores, node.get("GPU", 0) if gpus else 1e9)) for node in nodes)

        workers = workers or (room(1) if gpus else room(usual_cores)) or 1
        if room(1) < workers:
            raise UsageError(f"the Ray cluster has {'GPUs' if gpus else 'cores'} for {room(1)} workers, not {workers}")
        largest = int(max(node.get("CPU", 0) for node in nodes))
        return cls(ray, workers, max(cores for cores in range(1, largest + 1) if room(cores) >= workers), gpus)

    def map(self, prepare: Callable[[], Work], jobs: Sequence[Any], size: int) -> Iterator[Any]:
        """Each worker calls `prepare` once, and what that returns for each batch of jobs. Results come in order."""
        batches = [jobs[start : start + size] for start in range(0, len(jobs), size)]
        data = import_extra("ray.data", "ray", "--ray")
        context = data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        # A block comes back only when all of it is done, so each batch is a block of its own.
        dataset = data.from_items([json.dumps(batch) for batch in batches], override_num_blocks=len(batches))
        dataset = dataset.map(
            _Worker,
            fn_constructor_args=(prepare,),
            compute=data.ActorPoolStrategy(size=min(self.workers, len(batches))),
            num_cpus=self.cores,
            num_gpus=self.gpus,
        )
        try:
            for block in dataset.iter_batches(batch_size=None, prefetch_batches=0):
                for reply in map(json.loads, block["item"]):
                    if "error" in reply:
                        raise (UsageError if reply["usage"] else RaincapError)(reply["error"])
                    yield from reply["results"]
        except self.ray.exceptions.RayError as error:
            raise RaincapError(f"a Ray worker failed: {str(error).strip().splitlines()[-1]}") from error


class _Worker:
    def __init__(self, prepare: Callable[[], Work]) -> None:
        self.prepare = prepare
        self.work: Work | None = None

    def __call__(self, row: dict[str, str]) -> dict[str, str]:
        try:
            self.work = self.work or self.prepare()  # Not sooner: Ray buries a constructor's error in its own.
            reply: dict[str, object] = {"results": self.work(json.loads(row["item"]))}
        except (RaincapError, OSError) as error:
            reply = {"error": str(error), "usage": isinstance(error, UsageError)}
        return {"item": json.dumps(reply)}


def error_for(photo: Path, message: str) -> ImageError:
    """Workers get absolute paths, but the message should name the photo as the user did."""
    return ImageError(message.replace(str(photo.absolute()), str(photo), 1))
