"""The one interface to a captioner. Nothing outside the backbone files knows which kind it has."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from raincap.errors import TrainingError, UsageError
from raincap.model.choices import Speed
from raincap.model.decoding import OnText
from raincap.model.folder import ModelFolder
from raincap.model.sentences import Request, Sentence
from raincap.networks.restorer import Restorer

# The class of each kind of backbone. They are imported on use, as two of them need transformers.
BACKBONES = {
    "smolvlm": "raincap.networks.smolvlm_backbone:SmolVLM",
    "transformers": "raincap.networks.hf_backbone:Pretrained",
    "attend-tell": "raincap.networks.attend_tell:AttendTell",
}


@dataclass(frozen=True)
class View:
    """A cheaper look at the encoder, for training. The default is the whole of it."""

    depth: int = 0  # Stop after this many blocks. 0 goes on to the features.
    place: tuple[float, float] = (0.0, 0.0)  # where in the encoder's input a small image lies, 0 to 1
    keep: float = 1.0  # An encoder that can merge its tokens keeps this share of them.
    whole: bool = False  # A small image is the whole photo, as at the fastest speed, and not a window of it.


class Prediction(NamedTuple):
    """What a decoder makes of one photo's captions and questions, in training."""

    logits: Tensor  # [T, V], for each token of the captions
    tokens: Tensor  # [T]
    answers: Tensor  # [Q], the log-odds of "yes" for each question


class Backbone(nn.Module):
    """A frozen target encoder and decoder."""

    settings: Any  # its part of the manifest
    input_size: int  # The encoder takes a square of this side.
    encoder_id: str  # Equal for two backbones only if their target encoders are.
    decoder_id: str  # The same for their decoders and decoding settings.
    takes_prompts = False
    style: nn.Module | None  # of a backbone that has a style stage
    source_id: str = ""  # Any settings that change what a source encoder's weights do.

    @classmethod
    def load(cls, folder: ModelFolder, speed: Speed) -> "Backbone":
        """The one that the folder's manifest names."""
        return cls(folder.manifest.backbone)

    @property
    def quick_size(self) -> int:
        """The side that the source encoder, and `encode_clear`, take."""
        return self.input_size

    def seen_at(self, speed: Speed, keep: float) -> tuple[int, View]:
        """The side and the view with which to train for this speed, where the others keep this share of the tokens."""
        return self.input_size, View(keep=keep)

    def freeze_first(self, source: nn.Module, blocks: int) -> None:
        """Keep training from changing `source` in the patch embedding and the first blocks."""
        raise NotImplementedError

    def new_source(self) -> nn.Module:
        """The part that matching trains. Passed to `encode` untrained, it changes nothing."""
        raise NotImplementedError

    def encode(self, images: Tensor, source: nn.Module | None = None, view: View | None = None) -> Tensor:
        """Eq. 10: features [B, L, D] of images [B, 3, H, W] in 0..1. F_S with a source, F_T with none."""
        raise NotImplementedError

    def encode_clear(self, images: Tensor) -> Tensor:
        """F_T, or as near to it as the backbone's speed allows, for a photo that needs no restoring."""
        return self.encode(images)

    def decode(self, features: Tensor) -> list[str]:
        """A caption for each photo's features."""
        raise NotImplementedError

    def describe(self, features: Tensor, request: Request, on_text: OnText | None = None) -> list[Sentence]:
        """What `request` asks for, for each photo's features."""
        if request != Request():
            raise UsageError("This model gives only short captions: it takes neither a prompt nor a call for detail.")
        return [Sentence(text) for text in self.decode(features)]

    def answer(self, features: Tensor, questions: Sequence[str]) -> list[Sentence]:
        """Yes or no to each question, for one photo's features [L, D]."""
        return [self.describe(features[None], Request(question))[0] for question in questions]

    def new_style(self) -> nn.Module:
        """The part of the decoder that the style stage trains. Untrained, it changes nothing."""
        raise TrainingError("Only a SmolVLM backbone has a style stage.")

    def predict(
        self, features: Tensor, captions: Sequence[str], style: nn.Module, questions: Sequence[str] = ()
    ) -> Prediction:
        """Given one photo's features [L, D]."""
        raise NotImplementedError

    def attend(self, features: Tensor) -> list[tuple[str, Tensor]]:
        """Each word of one photo's caption with its attention over the L features, if the decoder has any."""
        return []

    def check_view(self, side: int, depth: int) -> None:
        """Raise DataError unless the encoder can take images of this side and stop at this depth."""
        raise NotImplementedError


class MatchedEncoder(nn.Module):
    """The weights of the paper's proposed encoder: a restorer and a source encoder. NIC_S has no restorer."""

    def __init__(self, restorer: Restorer | None, source: nn.Module) -> None:
        super().__init__()
        self.restorer, self.source = restorer, source


def load_backbone(folder: ModelFolder, speed: Speed = "accurate", *, styled: bool = True) -> Backbone:
    """With `styled` off, the folder's style is left out, as when it is about to be replaced."""
    backbone = pkgutil.resolve_name(BACKBONES[folder.manifest.backbone.kind]).load(folder, speed)
    if styled and folder.has("style"):
        backbone.style = backbone.new_style()
        folder.load_into(backbone.style, "style")
    return backbone.requires_grad_(False).eval()
