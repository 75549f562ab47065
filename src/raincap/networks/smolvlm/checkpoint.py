"""A SmolVLM folder's sizes and tensors."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import torch
from pydantic import AliasChoices, AliasPath, BaseModel, Field
from safetensors import safe_open
from torch import Tensor

from raincap.networks.linear import Linear

MODEL_TYPES = ("idefics3", "smolvlm")


class VisionSizes(BaseModel):
    hidden_size: int = 1152
    num_hidden_layers: int = 12
    num_attention_heads: int = 16
    image_size: int = 224
    patch_size: int = 32
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class TextSizes(BaseModel):
    model_type: Literal["llama"] = "llama"
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int = 32
    rms_norm_eps: float = 1e-6
    rope_theta: float = Field(
        default=1e4, validation_alias=AliasChoices("rope_theta", AliasPath("rope_parameters", "rope_theta"))
    )


class Sizes(BaseModel):
    """The parts of config.json that matter here. A missing key means what it means to transformers."""

    vision_config: VisionSizes
    text_config: TextSizes
    scale_factor: int = 2


class Checkpoint:
    """Reads a tensor at a time, so that no more than one is ever held in a wider type than it is used in."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.sizes = Sizes.model_validate_json((folder / "config.json").read_bytes())
        self.device = device
        self.files: dict[str, Path] = {}
        for file in sorted(folder.glob("model*.safetensors")):
            with safe_open(file, "pt") as tensors:
                self.files |= dict.fromkeys(tensors.keys(), file)

    def stored(self, name: str) -> Tensor:
        with safe_open(self.files[name], "pt") as tensors:
            return tensors.get_tensor(name).to(self.device, copy=True)

    def __getitem__(self, name: str) -> Tensor:
        return self.stored(name).float()

    def shape(self, name: str) -> list[int]:
        with safe_open(self.files[name], "pt") as tensors:
            return tensors.get_slice(name).get_shape()

    def linear(self, names: list[str], dtype: torch.dtype, change: Callable[[Tensor], Tensor] | None = None) -> Linear:
        """Layers that share an input, as one. `change` is given their weight, and gives the one to use."""

        def read() -> Tensor:
            weight = torch.cat([self.stored(f"{name}.weight").flatten(1) for name in names]).float()
            return change(weight) if change else weight

        biased = f"{names[0]}.bias" in self.files
        return Linear(read, torch.cat([self[f"{name}.bias"] for name in names]) if biased else None, dtype)
