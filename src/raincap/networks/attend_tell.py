"""The paper's own captioner as a backbone (section 3): a ResNet, and an LSTM decoder with attention."""

import copy
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raincap.errors import DataError
from raincap.model.choices import Speed
from raincap.model.folder import ModelFolder
from raincap.model.sentences import Sentence
from raincap.model.settings import AttendTellSettings
from raincap.networks.attention_decoder import AttentionDecoder, beam_search
from raincap.networks.backbone import Backbone, View
from raincap.networks.resnet import ResNetEncoder
from raincap.networks.stored_weights import fingerprint, inherit, load_stage
from raincap.networks.vocabulary import START, Vocabulary
from raincap.system.devices import pooling_device


class AttendTell(Backbone):
    def __init__(self, settings: AttendTellSettings, vocabulary: Vocabulary) -> None:
        """ImageNet's encoder, and a decoder that has learned nothing."""
        super().__init__()
        self.settings, self.vocabulary, self.input_size = settings, vocabulary, settings.input_size
        self.encoder = ResNetEncoder(settings.name, settings.revision)
        if settings.revision != "main" or Path(settings.name).is_dir():  # Otherwise the download may change.
            inherit(self.encoder)
        self.decoder = AttentionDecoder(settings, self.encoder.width, len(vocabulary.words))
        self._identify()

    @classmethod
    def load(cls, folder: ModelFolder, speed: Speed) -> "AttendTell":
        settings = cast(AttendTellSettings, folder.manifest.backbone)
        backbone = cls(settings, Vocabulary(folder.manifest.vocabulary or Vocabulary.of([], 1).words))
        load_stage(folder, "target", backbone)
        backbone._identify()
        return backbone

    def _identify(self) -> None:
        self.encoder_id = repr((fingerprint(self.encoder), self.settings.input_size, self.settings.grid))
        self.decoder_id = repr((fingerprint(self.decoder), self.settings))

    def new_source(self) -> nn.Module:
        """Section 4.4: the source encoder has the target's architecture, and here starts from its weights."""
        return inherit(copy.deepcopy(self.encoder)).requires_grad_(True)

    def check_view(self, side: int, depth: int) -> None:
        if depth > len(self.encoder.stages):
            raise DataError(f"depths: this encoder has {len(self.encoder.stages)} stages, not {depth}.")

    def encode(self, images: Tensor, source: nn.Module | None = None, view: View | None = None) -> Tensor:
        """Eq. 1."""
        depth = view.depth if view else 0
        maps = (source or self.encoder)(images, depth)
        return maps.flatten(2).transpose(1, 2) if depth else self.pool(maps)

    def pool(self, maps: Tensor) -> Tensor:
        pooled = F.adaptive_avg_pool2d(maps.to(pooling_device(maps.device)), self.settings.grid)
        return pooled.to(maps.device).flatten(2).transpose(1, 2)

    def caption(self, features: Tensor) -> list[Sentence]:
        return [Sentence(self.vocabulary.decode(words)) for words in self._search(features)]

    @torch.no_grad()
    def attend(self, features: Tensor) -> list[tuple[str, Tensor]]:
        """Each word of one photo's caption, with its attention over the L features."""
        words = self._search(features)[0]
        _, attention = self.decoder(features, torch.tensor([[[START, *words[:-1]]]], device=features.device))
        return [(self.vocabulary.words[word], weights) for word, weights in zip(words, attention[0, 0], strict=False)]

    def _search(self, features: Tensor) -> list[list[int]]:
        settings = self.settings
        return beam_search(self.decoder, features, settings.beam, settings.max_words, settings.length_penalty)
