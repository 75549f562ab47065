"""What both engines know of DETR (Carion et al., 2020): its files, its layers, and the form of its input."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, cast

import numpy as np
from PIL import Image
from pydantic import BaseModel

from raincap.media.filters import bicubic
from raincap.model.folder import ModelFolder
from raincap.model.local import model_id
from raincap.model.pixels import normalise, shrink
from raincap.model.settings import DetectorSettings
from raincap.model.weight_files import Checkpoint, Layer, folded
from raincap.system import hub

STRIDE = 32  # pixels to a token
_RESNET = "model.backbone.conv_encoder.model"
# Adapters go on these and on the convolutions. Those of the other layers, and of the widest, would double their size.
_ATTENTION, _MOST_INPUTS = ("q_proj.weight", "v_proj.weight", "out_proj.weight"), 2048
_MOST_ASPECT = 4  # A longer photo is squeezed to this shape.


class DetrSizes(BaseModel):
    d_model: int
    encoder_layers: int
    decoder_layers: int
    encoder_attention_heads: int
    id2label: dict[int, str]


class Convolution(NamedTuple):
    """With its batch norm folded in."""

    weight: np.ndarray
    bias: np.ndarray
    stride: int
    name: str

    @property
    def padding(self) -> int:
        return self.weight.shape[-1] // 2


class Bottleneck(NamedTuple):
    branch: list[Convolution]
    shortcut: Convolution | None


class DetrFiles:
    """The files of the DETR that `settings` names, downloaded if need be."""

    def __init__(self, settings: DetectorSettings) -> None:
        self.settings, folder = settings, hub.fetch(settings.name, settings.revision)
        with hub.checking(settings.name):
            hub.require_type(folder, settings.name, "detr")
            self.sizes = DetrSizes.model_validate_json((folder / "config.json").read_bytes())
            self.checkpoint = Checkpoint(folder)
        self.id = model_id(settings.name, folder)
        self.adapters: Mapping[str, np.ndarray] = {}

    @classmethod
    def of(cls, folder: ModelFolder) -> "DetrFiles":
        """With the folder's adapters, if it has any."""
        model = cls(folder.manifest.detector)
        if folder.has("detr"):
            rank = folder.manifest.stages["detr"].recipe.get("rank", 0)
            shapes: dict[str, tuple[int, ...]] = {}
            for name, (inputs, outputs) in model.sites().items():
                parts = {"down.weight": (rank, inputs), "up.weight": (outputs, rank), "up.bias": (outputs,)}
                shapes |= {f"{adapter_of(name)}.{part}": shape for part, shape in parts.items()}
            model.adapters, model.id = folder.fitting("detr", shapes), model.id + folder.digest("detr")
        return model

    def sites(self) -> dict[str, tuple[int, int]]:
        """The layers that take an adapter, with their numbers of inputs and outputs."""
        sizes = {
            name.removesuffix(".weight"): (math.prod(shape[1:]), shape[0])
            for name, shape in sorted(self.checkpoint.shapes.items())
            if name.startswith("model.") and (len(shape) == 4 or name.endswith(_ATTENTION))
        }
        return {name: size for name, size in sizes.items() if size[0] <= _MOST_INPUTS}

    def linear(self, name: str) -> Layer:
        return folded(self.checkpoint.linear(name), self.adapters, adapter_of(name))

    def stem(self) -> Convolution:
        return self._convolution("conv1", "bn1", 2)

    def bottlenecks(self) -> Iterator[Bottleneck]:
        names = [name for name in self.checkpoint.shapes if name.startswith(_RESNET) and name.endswith("conv3.weight")]
        for stage, block in sorted((name.split(".")[-4], int(name.split(".")[-3])) for name in names):
            at, stride = f"{stage}.{block}", 2 if block == 0 and stage != "layer1" else 1
            branch = [self._convolution(f"{at}.conv{n}", f"{at}.bn{n}", stride if n == 2 else 1) for n in (1, 2, 3)]
            shortcut = None if block else self._convolution(f"{at}.downsample.0", f"{at}.downsample.1", stride)
            yield Bottleneck(branch, shortcut)

    def count_maps(self) -> int:
        """Of the arrays that the ResNet makes: one for each convolution, and one for each sum."""
        shapes = [shape for name, shape in self.checkpoint.shapes.items() if name.startswith(_RESNET)]
        return sum(len(shape) == 4 for shape in shapes) + sum("conv3" in name for name in self.checkpoint.shapes)

    def _convolution(self, name: str, norm: str, stride: int) -> Convolution:
        gain, bias, mean, variance = (
            self.checkpoint[f"{_RESNET}.{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain / np.sqrt(variance + 1e-5)
        name = f"{_RESNET}.{name}"
        weight = self.checkpoint[f"{name}.weight"] * scale[:, None, None, None]
        rows, offsets = folded((weight.reshape(len(weight), -1), bias - mean * scale), self.adapters, adapter_of(name))
        return Convolution(rows.reshape(weight.shape), cast(np.ndarray, offsets), stride, name)

    def positions(self, pixels: np.ndarray) -> np.ndarray:
        """[tokens, D]: sines and cosines of each token's row, and then of its column."""
        rows, columns = (side // STRIDE for side in pixels.shape[-2:])
        rates = 10000 ** -np.linspace(0, 1, self.sizes.d_model // 4, endpoint=False)
        places = (np.indices((rows, columns)).reshape(2, -1).T + 1) / (rows, columns)
        angles = 2 * math.pi * places[..., None] * rates
        return np.stack([np.sin(angles), np.cos(angles)], -1).reshape(rows * columns, -1).astype(np.float32)


def adapter_of(layer: str) -> str:
    return layer.removeprefix(f"{_RESNET}.").removeprefix("model.").replace(".", "_")


def input_size(photo: Image.Image, side: int) -> tuple[int, int]:
    """The photo's shape in whole tokens, with the area of a square of this side."""
    stretch = math.sqrt(np.clip(photo.width / photo.height, 1 / _MOST_ASPECT, _MOST_ASPECT))
    width, height = (STRIDE * max(1, round(side * by / STRIDE)) for by in (stretch, 1 / stretch))
    return width, height


def to_input(photo: Image.Image, side: int, restored: np.ndarray | None = None) -> np.ndarray:
    """[1, 3, H, W]: the photo, or else its restored version, as DETR takes it."""
    size = input_size(photo, side)
    if restored is None:
        return normalise(shrink(photo, *size))
    return normalise(np.stack([bicubic(plane, size) for plane in restored[0]])[None].clip(0, 1))
