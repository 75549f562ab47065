"""The one interface to a captioner. Nothing outside the backbone files knows which kind it has."""

from dataclasses import dataclass

from torch import Tensor, nn

from raincap.models.folder import ModelFolder


@dataclass(frozen=True)
class View:
    """A cheaper look at the encoder, for training. The default is the whole of it."""

    depth: int = 0  # Stop after this many blocks. 0 goes on to the features.
    place: tuple[float, float] = (0.0, 0.0)  # where in the encoder's input a small image lies, 0 to 1


class Backbone(nn.Module):
    """A frozen target encoder and decoder."""

    input_size: int  # The encoder takes a square of this side.
    encoder_id: str  # Equal for two backbones only if their target encoders are.
    decoder_id: str  # The same for their decoders and decoding settings.
    source_id: str = ""  # Any settings that change what a source encoder's weights do.

    def new_source(self) -> nn.Module:
        """The part that matching trains. Passed to `encode` untrained, it changes nothing."""
        raise NotImplementedError

    def encode(self, images: Tensor, source: nn.Module | None = None, view: View | None = None) -> Tensor:
        """Eq. 10: features [B, L, D] of images [B, 3, H, W] in 0..1. F_S with a source, F_T with none."""
        raise NotImplementedError

    def decode(self, features: Tensor) -> list[str]:
        """A caption for each photo's features."""
        raise NotImplementedError

    def attend(self, features: Tensor) -> list[tuple[str, Tensor]]:
        """Each word of one photo's caption with its attention over the L features, if the decoder has any."""
        return []

    def check_view(self, side: int, depth: int) -> None:
        """Raise DataError unless the encoder can take images of this side and stop at this depth."""
        raise NotImplementedError


def load_backbone(folder: ModelFolder) -> Backbone:
    settings = folder.manifest.backbone
    backbone: Backbone
    if settings.kind == "smolvlm":
        from raincap.models.smolvlm import SmolVLM

        backbone = SmolVLM(settings)
    else:
        from raincap.models.attend_tell import AttendTell

        backbone = AttendTell.trained(folder, settings)
    return backbone.requires_grad_(False).eval()
