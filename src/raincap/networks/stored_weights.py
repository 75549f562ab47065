"""Between a torch module and the arrays that a model folder holds."""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import nn

from raincap.model.folder import ModelFolder, StageName


def inherit(module: nn.Module) -> nn.Module:
    """Mark its weights as ones that it will have again when it is next built, so that only changes are stored."""
    vars(module)["inherited"] = {name: _digest([tensor]) for name, tensor in module.state_dict().items()}
    return module


def arrays_of(module: nn.Module, dtype: torch.dtype = torch.float32) -> dict[str, np.ndarray]:
    inherited = _inherited(module)
    return {
        name: tensor.to("cpu", dtype if tensor.is_floating_point() else tensor.dtype).contiguous().numpy()
        for name, tensor in module.state_dict().items()
        if name not in inherited or inherited[name] != _digest([tensor])
    }


def load_stage(folder: ModelFolder, stage: StageName, module: nn.Module) -> None:
    own, inherited = module.state_dict(), _inherited(module)
    left_out = inherited.keys() - folder.weights(stage).keys() if inherited else ()
    stored = folder.fitting(stage, {name: tensor.shape for name, tensor in own.items() if name not in left_out})
    module.load_state_dict(own | {name: own[name].new_tensor(array) for name, array in stored.items()})


def fingerprint(module: nn.Module) -> str:
    return _digest(module.state_dict().values())


def _inherited(module: nn.Module) -> dict[str, str]:
    parts = module.named_modules()
    return {f"{at}.{name}": digest for at, part in parts for name, digest in vars(part).get("inherited", {}).items()}


def _digest(tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()
