"""Between a torch module and the arrays that a model folder holds."""

import hashlib

import numpy as np
import torch
from torch import nn

from raincap.model.folder import ModelFolder, StageName


def arrays_of(module: nn.Module, dtype: torch.dtype = torch.float32) -> dict[str, np.ndarray]:
    return {
        name: tensor.to("cpu", dtype if tensor.is_floating_point() else tensor.dtype).contiguous().numpy()
        for name, tensor in module.state_dict().items()
    }


def load_stage(folder: ModelFolder, stage: StageName, module: nn.Module) -> None:
    own = module.state_dict()
    stored = folder.fitting(stage, {name: tensor.shape for name, tensor in own.items()})
    module.load_state_dict({name: own[name].new_tensor(array) for name, array in stored.items()})


def fingerprint(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()
