"""What every captioner has, of whichever kind."""

import pkgutil
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from raincap.model.choices import Speed
from raincap.model.folder import ModelFolder
from raincap.model.sentences import Sentence
from raincap.networks.restorer import Restorer

# The class of each kind of backbone. They are imported on use, as two of them need transformers.
BACKBONES = {
    "smolvlm": "raincap.networks.smolvlm_backbone:SmolVLM",
    "transformers": "raincap.networks.hf_backbone:Pretrained",
    "attend-tell": "raincap.networks.attend_tell:AttendTell",
}


@dataclass(frozen=True)
class View:
    """A cheaper pass through the encoder, for training. The default is the whole of it."""

    depth: int = 0  # Stop after this many blocks. 0 goes on to the features.
    place: tuple[float, float] = (0.0, 0.0)  # where in the encoder's input a small image lies, 0 to 1
    keep: float = 1.0  # An encoder that can merge its tokens keeps this share of them.
    whole: bool = False  # A small image is the whole photo, as at the fastest speed, and not a window of it.


class Backbone(nn.Module):
    """A frozen target encoder and decoder."""

    settings: Any  # its part of the manifest
    input_size: int  # The encoder takes a square of this side.
    encoder_id: str  # Equal for two backbones only if their target encoders are.
    decoder_id: str  # The same for their decoders and decoding settings.
    source_id: str = ""  # Any settings that change what a source encoder's weights do.

    @classmethod
    def load(cls, folder: ModelFolder, speed: Speed) -> "Backbone":
        """The one that the folder's manifest names."""
        return cls(folder.manifest.backbone)

    @property
    def quick_size(self) -> int:
        """The side that the source encoder, and `encode_clear`, take."""
        return self.input_size

    def new_source(self) -> nn.Module:
        """The part that matching trains. Passed to `encode` untrained, it changes nothing."""
        raise NotImplementedError

    def encode(self, images: Tensor, source: nn.Module | None = None, view: View | None = None) -> Tensor:
        """Eq. 10: features [B, L, D] of images [B, 3, H, W] in 0..1. F_S with a source, F_T with none."""
        raise NotImplementedError

    def encode_clear(self, images: Tensor) -> Tensor:
        """F_T, or as near to it as the backbone's speed allows, for a photo that needs no restoring."""
        return self.encode(images)

    def caption(self, features: Tensor) -> list[Sentence]:
        """A caption for each photo's features."""
        raise NotImplementedError

    def check_view(self, side: int, depth: int) -> None:
        """Raise DataError unless the encoder can take images of this side and stop at this depth."""
        raise NotImplementedError


class MatchedEncoder(nn.Module):
    """The weights of the paper's proposed encoder: a restorer and a source encoder. NIC_S has no restorer."""

    def __init__(self, restorer: Restorer | None, source: nn.Module) -> None:
        super().__init__()
        self.restorer, self.source = restorer, source


def load_backbone(folder: ModelFolder, speed: Speed = "accurate") -> Backbone:
    backbone = pkgutil.resolve_name(BACKBONES[folder.manifest.backbone.kind]).load(folder, speed)
    return backbone.requires_grad_(False).eval()
