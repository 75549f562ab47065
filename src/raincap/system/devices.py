"""The device that PyTorch runs a network on. Importing this holds PyTorch to the CPU quota."""

import logging

import torch

from raincap.errors import RaincapError, UsageError
from raincap.system.cores import count_cores, count_threads

_log = logging.getLogger(__name__)

if count_cores() < torch.get_num_threads():  # PyTorch knows nothing of a container's quota.
    torch.set_num_threads(count_threads(torch.get_num_threads()))


def pooling_device(device: torch.device) -> torch.device:
    """Where to run a network that pools to a fixed size, which MPS can do only from a multiple of that size."""
    return torch.device("cpu") if device.type == "mps" else device


def find_device(name: str) -> torch.device:
    """The device of that name. "auto" is the first CUDA GPU, or else Apple's, if it works; or else the CPU."""
    present = ["cpu", *(f"cuda:{number}" for number in range(torch.cuda.device_count()))]
    present += ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()
    if name == "auto":
        name = next(kind for kind in ("cuda", "mps", "cpu") if kind in present)
        if fault := _fault(name):
            _log.warning("using the CPU, as %s", fault)
        return torch.device("cpu" if fault else name)
    if name not in present:
        raise UsageError(f"This machine has no device '{name}'. Choose from: auto, {', '.join(present)}.")
    if fault := _fault(name):
        raise RaincapError(f"{fault}. Install a build of PyTorch that supports it, or pass --device cpu.")
    return torch.device(name)


def _fault(device: str) -> str | None:
    """Why the device cannot compute. PyTorch calls a GPU available even if this build has no kernels for it."""
    try:
        if device != "cpu":
            ones = torch.ones(2, 2, device=device)
            (ones @ ones).sum().item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        return f"PyTorch {torch.__version__} cannot use {device} ({cause})"
    return None
