"""The two engines, and which one runs a model: ONNX Runtime on a CPU where it can, and else PyTorch."""

import platform
import shutil
from importlib.util import find_spec
from pathlib import Path

from raincap.engines.interface import Engine
from raincap.engines.onnx import OnnxEngine, why_not
from raincap.errors import UsageError, import_extra
from raincap.model.choices import ENGINES, Speed, choose
from raincap.model.folder import ModelFolder
from raincap.system.cores import limit_numpy


def open_engine(folder: ModelFolder, name: str, device: str, speed: Speed, *, captions: bool = True) -> Engine:
    """With `captions` off, only the restorer will be run."""
    limit_numpy()
    name = choose("engine", name, ENGINES)
    if device == "auto" and (name == "onnx" or not _may_have_gpu()):
        device = "cpu"
    obstacle = why_not(folder.manifest, captions=captions)
    if name != "torch" and device == "cpu" and not obstacle:
        return OnnxEngine(folder, speed)
    if name == "onnx":
        cause = obstacle or f"runs only on the CPU, not on {device}"
        raise UsageError(f"The onnx engine {cause}. Use the torch engine.")

    import_extra("torch", "torch", "The torch engine")
    from raincap.engines.torch import TorchEngine
    from raincap.system.devices import find_device

    found = find_device(device)
    if name == "auto" and found.type == "cpu" and not obstacle:
        return OnnxEngine(folder, speed)
    return TorchEngine(folder, found, speed)


def _may_have_gpu() -> bool:
    """Whether it is worth importing torch to ask."""
    apple = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    drivers = any(Path("/dev", name).exists() for name in ("nvidiactl", "nvmap", "kfd", "dxg"))
    return bool((apple or drivers or shutil.which("nvidia-smi")) and find_spec("torch"))
