"""ONNX Runtime's sessions, and the cache of the graphs that are slow to prepare."""

import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import xxhash
from huggingface_hub import constants

from raincap.system.storage import write_atomically

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read on import.
import onnxruntime

onnxruntime.disable_telemetry_events()

_FORMAT_VERSION = 1
_UNUSED_DAYS = 30  # A prepared graph that has not been used for so long is deleted when another is made.
_log = logging.getLogger(__name__)


class Session:
    """Takes its graph's inputs in order, and gives its outputs in order."""

    def __init__(
        self, graph: Path, threads: int, weights: Mapping[str, np.ndarray] | None = None, *, fuse: bool = True
    ) -> None:
        """`weights` fill a graph that holds none. Looking for operators to `fuse` takes time in a long graph."""
        _share_working_memory()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level, options.enable_mem_pattern = threads, 4, False
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")  # An idle session uses no CPU.
        if not fuse:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if weights:
            options.add_external_initializers(
                list(weights), [onnxruntime.OrtValue.ortvalue_from_numpy(each) for each in weights.values()]
            )
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"], enable_fallback=False)
        self._inputs = [each.name for each in self._session.get_inputs()]
        self.outputs = [each.name for each in self._session.get_outputs()]

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, dict(zip(self._inputs, map(np.ascontiguousarray, inputs), strict=True)))


def cache_folder() -> Path:
    return Path(constants.HF_ASSETS_CACHE, "raincap", f"graphs-v{_FORMAT_VERSION}")


def prepared(identity: object, write: Callable[[Path], None], load: Callable[[Path], Session]) -> Session:
    """The session of the graph that `write` makes, which is made once for each `identity`, and again if damaged."""
    graph = cache_folder() / f"{hashlib.sha256(ascii((identity, _code())).encode()).hexdigest()[:32]}.onnx"
    checksum = graph.with_suffix(".sum")
    with suppress(OSError):
        if checksum.read_bytes() == _checksum(graph):
            with suppress(OSError):
                graph.touch()
            return load(graph)
    try:
        _forget_unused()
        write(graph)
        write_atomically(checksum, _checksum(graph))
    except OSError as error:
        _log.warning("cannot keep a prepared model in %s (%s), so each start is slower", graph.parent, error.strerror)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            write(graph := Path(scratch, graph.name))
            return load(graph)
    return load(graph)


def _checksum(graph: Path) -> bytes:
    """Of the graph and its weights, since ONNX Runtime takes any bytes for weights. This hash is as quick as a read."""
    digest = xxhash.xxh3_128()
    for path in (graph, graph.with_suffix(".data")):
        with path.open("rb") as file:
            while block := file.read(1 << 18):
                digest.update(block)
    return digest.digest()


def _forget_unused() -> None:
    for file in cache_folder().glob("*"):
        graph = file.with_suffix(".onnx")
        with suppress(OSError):
            if time.time() - (graph if graph.exists() else file).stat().st_mtime > _UNUSED_DAYS * 24 * 3600:
                file.unlink()


@cache
def _code() -> str:
    """A digest of the code that makes the graphs, so that no release uses another's."""
    here = Path(__file__).parent
    files = [
        here / f"{name}.py"
        for name in ("graph", "transformers", "detr_graph", "../model/smolvlm", "../model/detr", "../model/reader")
    ]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@cache
def _share_working_memory() -> None:
    """Or each session would keep as much as it ever needed."""
    kinds = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    arena = onnxruntime.OrtArenaCfg({"arena_extend_strategy": 0, "max_power_of_two_extend_bytes": 32 << 20})
    onnxruntime.create_and_register_allocator(onnxruntime.OrtMemoryInfo("Cpu", *kinds), arena)
