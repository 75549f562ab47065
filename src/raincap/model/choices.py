"""The names that a user chooses from. This imports nothing heavy, so the command's `--help` can list them."""

from collections.abc import Collection
from typing import Literal, TypeVar, get_args

from raincap.errors import UsageError

Speed = Literal["accurate", "balanced", "fast", "fastest"]  # A backbone with only one way to run ignores it.
EngineName = Literal["auto", "onnx", "torch"]

SPEEDS: tuple[Speed, ...] = get_args(Speed)
ENGINES: tuple[EngineName, ...] = get_args(EngineName)
CPU_BATCH, GPU_BATCH = 8, 64  # photos that are captioned together, unless the user says otherwise

_Name = TypeVar("_Name", bound=str)


def choose(kind: str, name: str, names: Collection[_Name]) -> _Name:
    for known in names:
        if name == known:
            return known
    raise UsageError(f"There is no {kind} '{name}'. Choose from: {', '.join(names)}.")
