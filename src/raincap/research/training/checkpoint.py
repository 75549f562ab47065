"""A run's whole state in one safetensors file, so that replacing it is atomic and reading it runs no code."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from torch import nn
from torch.optim import Optimizer

from raincap.errors import TrainingError
from raincap.model.local import renewed_id
from raincap.system.storage import write_atomically

FORMAT_VERSION = 1


class Record(BaseModel):
    step: int
    training: dict[str, float]  # means since the record before
    validation: dict[str, float]
    captions: list[str] = []  # of a few validation photos


class RunState(BaseModel):
    format_version: int = FORMAT_VERSION
    identity: dict[str, Any]  # what must be the same for a resumed run to be the same run
    step: int = 0
    seconds: float = 0.0
    history: list[Record] = []
    pending: list[dict[str, float]] = []  # the losses of each step since the last record


def save_checkpoint(path: Path, state: RunState, trained: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in trained.state_dict().items()}
    for number, optimizer in enumerate(optimizers):
        for index, values in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer{number}/{index}/{key}": value for key, value in values.items()}
    packed = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(packed, {"state": state.model_dump_json()}))


def read_state(path: Path) -> RunState:
    try:
        with safe_open(path, "np") as file:  # "pt" opens the path twice, and a run may replace it in between.
            state = RunState.model_validate_json(file.metadata()["state"])
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise TrainingError(f"{path}: damaged checkpoint. Pass --restart to train this stage anew.") from error
    if state.format_version > FORMAT_VERSION:
        raise TrainingError(f"{path}: format version {state.format_version} is too new. Upgrade raincap.")
    return state


def restore_checkpoint(path: Path, trained: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    parts: dict[str, dict[str, Any]] = {}
    for name, tensor in safetensors.torch.load(path.read_bytes()).items():
        part, key = name.split("/", 1)
        parts.setdefault(part, {})[key] = tensor
    trained.load_state_dict(parts["model"])
    for number, optimizer in enumerate(optimizers):
        values: dict[int, dict[str, Any]] = {}
        for name, tensor in parts.get(f"optimizer{number}", {}).items():
            index, key = name.split("/")
            values.setdefault(int(index), {})[key] = tensor
        optimizer.load_state_dict({**optimizer.state_dict(), "state": values})


def checkpoint_file(model: Path, run_name: str) -> Path:
    return model / "runs" / f"{run_name}.safetensors"


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def resume_or_start(path: Path, identity: dict[str, Any]) -> RunState:
    if not path.exists():
        return RunState(identity=identity)
    state = read_state(path)
    state.identity.pop("the rainy photos", None)  # 0.1.0's `adapt` could take some. Its run goes on without them.
    if changed := [key for key, value in state.identity.items() if _differs(value, identity.get(key))]:
        raise TrainingError(
            f"{path} is from a run that differs in: {', '.join(changed)}. "
            "Undo the change to resume it, or pass --restart to discard it."
        )
    return state


def _differs(stored: Any, current: Any) -> bool:
    """A key that the checkpoint lacks is a setting newer than it, so it makes no difference."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return any(_differs(value, current.get(key)) for key, value in stored.items())
    if isinstance(stored, list) and isinstance(current, list):
        return len(stored) != len(current) or any(map(_differs, stored, current))
    return bool(stored != current and not (isinstance(stored, str) and renewed_id(stored) == current))
