"""A ResNet from torchvision's files, against that architecture written out."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

from raincap.networks.resnet import ResNetEncoder


class Block(nn.Module):
    """With torchvision's names. A bottleneck strides in its 3×3 convolution."""

    def __init__(self, inputs, outputs, stride, bottleneck):
        super().__init__()
        middle = outputs // 4
        shapes = [(inputs, middle, 1, 1), (middle, middle, 3, stride), (middle, outputs, 1, 1)]
        self.shapes = shapes if bottleneck else [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
        for number, shape in enumerate(self.shapes, 1):
            self.add_module(f"conv{number}", nn.Conv2d(*shape, padding=shape[2] // 2, bias=False))
            self.add_module(f"bn{number}", nn.BatchNorm2d(shape[1]))
        shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
        self.downsample = shortcut if inputs != outputs or stride > 1 else nn.Identity()

    def forward(self, maps):
        changed = maps
        for number in range(1, len(self.shapes) + 1):
            changed = self.get_submodule(f"conv{number}")(changed if number == 1 else changed.relu())
            changed = self.get_submodule(f"bn{number}")(changed)
        return (changed + self.downsample(maps)).relu()


@pytest.mark.parametrize("bottleneck", [True, False])
def test_torchvisions_weights_give_torchvisions_features(tmp_path, bottleneck):
    torch.manual_seed(0)
    widths = [8, 16 if bottleneck else 8, 24, 32, 40]
    net = nn.ModuleDict(
        {"conv1": nn.Conv2d(3, 8, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(8), "fc": nn.Linear(40, 5)}
    )
    for stage, depth in enumerate([1, 2, 12, 1], 1):
        later = [Block(widths[stage], widths[stage], 1, bottleneck) for _ in range(depth - 1)]
        net[f"layer{stage}"] = nn.Sequential(Block(*widths[stage - 1 : stage + 1], min(stage, 2), bottleneck), *later)
    for name, tensor in net.eval().state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5) if name.endswith(("weight", "var")) else tensor.normal_(0, 0.1)
    save_file(net.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet50"}))

    images = torch.rand(2, 3, 64, 64)
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    maps = F.max_pool2d(net.bn1(net.conv1((images - mean) / spread)).relu(), 3, 2, 1)
    expected = net.layer4(net.layer3(net.layer2(net.layer1(maps))))
    torch.testing.assert_close(ResNetEncoder(str(tmp_path), "main")(images), expected, atol=1e-4, rtol=1e-4)
