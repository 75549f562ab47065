"""A pretrained model's weight files, read an array at a time so that they are never all in memory."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors import safe_open

Layer = tuple[np.ndarray, np.ndarray | None]  # a linear layer's weight [outputs, inputs] and bias

# NumPy has no bfloat16, and the package that adds it takes over a second to import. So the arrays are mapped here.
_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"}


def folded(layer: Layer, adapters: Mapping[str, np.ndarray], name: str, strength: float = 1.0) -> Layer:
    """The layer with the adapter of this name folded in, if there is one, so that it costs nothing in use."""
    weight, bias = layer
    if f"{name}.up.weight" in adapters:
        up, down = (adapters[f"{name}.{part}.weight"] for part in ("up", "down"))
        weight = weight + np.einsum("or,ri->oi", strength * up, down)  # `@` would depend on the count of threads.
    if f"{name}.up.bias" in adapters:
        bias = bias + strength * adapters[f"{name}.up.bias"]
    return weight, bias


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[Path, str, int]] = {}  # its file, its type, and its first byte
        for path in sorted(folder.glob("model*.safetensors")):
            with safe_open(path, "np"), path.open("rb") as file:  # The first refuses a damaged file.
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                for name, entry in header.items():
                    if entry.get("dtype") in _TYPES:
                        self.shapes[name] = tuple(entry["shape"])
                        self._places[name] = path, _TYPES[entry["dtype"]], file.tell() + entry["data_offsets"][0]

    def __getitem__(self, name: str) -> np.ndarray:
        return self.rows(name, slice(None))

    def rows(self, name: str, numbers: Sequence[int] | slice) -> np.ndarray:
        """In float32."""
        path, kind, start = self._places[name]
        stored = np.asarray(np.memmap(path, kind, "r", start, self.shapes[name])[numbers])
        if kind == _TYPES["BF16"]:  # It is the upper half of a float32.
            return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        return stored.astype(np.float32)

    def linear(self, *names: str) -> Layer:
        """Layers that share an input, as one."""
        weights = [self[f"{name}.weight"] for name in names]
        weight = np.concatenate(weights) if len(names) > 1 else weights[0]
        biased = f"{names[0]}.bias" in self.shapes
        return weight.reshape(len(weight), -1), np.concatenate([self[f"{n}.bias"] for n in names]) if biased else None

    def norm(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        return self[f"{name}.weight"], self[f"{name}.bias"]
