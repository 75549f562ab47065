"""The paper's encoder (Fig. 3): a pretrained ResNet, from transformers' files or from torchvision's."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import ResNetConfig, ResNetModel

from raincap.system import hub

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet, which the ResNets learned on

# From torchvision's names for the weights, which timm keeps, to transformers'. Each applies in turn.
_RENAMED: dict[str, Any] = {
    r"^(conv|bn)1": r"embedder.embedder.\1",
    r"^layer(\d)": lambda found: f"encoder.stages.{int(found[1]) - 1}.layers",
    r"\.(conv|bn)(\d)": lambda found: f".layer.{int(found[2]) - 1}.{found[1]}",
    r"downsample\.(\d)": lambda found: f"shortcut.{('conv', 'bn')[int(found[1])]}",
    r"\.conv\.": ".convolution.",
    r"\.bn\.": ".normalization.",
}


class ResNetEncoder(nn.Module):
    """Fig. 3, before the pooling."""

    def __init__(self, name: str, revision: str) -> None:
        super().__init__()
        folder = hub.fetch(name, revision)
        with hub.reading(name), torch.random.fork_rng([]):
            if re.fullmatch(r"resnet\d+", json.loads((folder / "config.json").read_bytes()).get("architecture", "")):
                resnet = _from_torchvision(folder)
            else:
                hub.require_type(folder, name, "resnet")
                resnet = ResNetModel.from_pretrained(folder, dtype=torch.float32, use_safetensors=True)
        resnet = resnet.to(memory_format=torch.channels_last)
        self.stem, self.stages, self.width = resnet.embedder, resnet.encoder.stages, resnet.config.hidden_sizes[-1]
        self.eval()

    def train(self, mode: bool = True) -> "ResNetEncoder":
        """Batch norm keeps ImageNet's statistics, so that a result depends on neither batch nor process count."""
        return super().train(False)

    def forward(self, images: Tensor, depth: int = 0) -> Tensor:
        mean, deviation = (images.new_tensor(values).view(3, 1, 1) for values in (_MEAN, _DEVIATION))
        maps = self.stem(((images - mean) / deviation).contiguous(memory_format=torch.channels_last))
        for stage in self.stages[: depth or None]:
            maps = stage(maps)
        return maps


def _from_torchvision(folder: Path) -> Any:
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    bottleneck = "layer1.0.conv3.weight" in stored
    config = ResNetConfig(
        embedding_size=len(stored["conv1.weight"]),
        hidden_sizes=[len(stored[f"layer{stage}.0.conv{2 + bottleneck}.weight"]) for stage in "1234"],
        depths=[
            sum(bool(re.fullmatch(rf"layer{stage}\.\d+\.conv1.weight", key)) for key in stored) for stage in "1234"
        ],
        layer_type="bottleneck" if bottleneck else "basic",
    )
    for old, new in _RENAMED.items():
        stored = {re.sub(old, new, key): tensor for key, tensor in stored.items() if not key.startswith("fc.")}
    resnet = ResNetModel(config)
    resnet.load_state_dict(stored)
    return resnet
