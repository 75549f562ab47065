"""SmolVLM as a backbone: one tile, with low-rank adapters on its vision encoder as the source encoder."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from raincap.errors import DataError
from raincap.model.choices import Speed
from raincap.model.decoding import Decoder, Tree
from raincap.model.folder import ModelFolder
from raincap.model.sentences import Sentence
from raincap.model.settings import SmolVLMSettings
from raincap.model.smolvlm import Site, SmolVLMFiles
from raincap.networks.adapters import Adapters, LowRank, quickest_type
from raincap.networks.backbone import Backbone, View
from raincap.networks.llama import Llama
from raincap.networks.siglip import Vision
from raincap.networks.stored_weights import arrays_of, fingerprint, load_stage
from raincap.system import hub


class Words(NamedTuple):
    """What the decoder is to learn of one photo."""

    captions: Sequence[str]
    questions: Sequence[str] = ()


class Prediction(NamedTuple):
    """What the decoder makes of one photo's captions and questions, in training."""

    logits: Tensor  # [T, V], for each token of the captions
    tokens: Tensor  # [T]
    answers: Tensor  # [Q], the log-odds of "yes" for each question


class SmolVLM(Backbone):
    """Each network is read when it is first used, on the device that the backbone is on by then."""

    anchor: Tensor

    def __init__(self, settings: SmolVLMSettings, speed: Speed = "accurate") -> None:
        super().__init__()
        self.settings, self.speed, self.model = settings, speed, SmolVLMFiles(settings, speed)
        self.register_buffer("anchor", torch.empty(0), persistent=False)
        self.folder, self.encoder_id, self.input_size = self.model.folder, self.model.id, self.model.vision.image_size
        self.style: nn.Module | None = None

    @classmethod
    def load(cls, folder: ModelFolder, speed: Speed) -> "SmolVLM":
        backbone = cls(cast(SmolVLMSettings, folder.manifest.backbone), speed)
        if folder.has("style"):
            backbone.style = backbone.new_style()
            load_stage(folder, "style", backbone.style)
        return backbone

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.speed == "accurate" else quickest_type(self.anchor.device)

    @property
    def quick_size(self) -> int:
        return self.model.quick_size

    @property
    def source_id(self) -> str:  # type: ignore[override]
        return repr((self.settings.strength, self.dtype, self.model.keep, self.model.keep_clear))

    @property
    def decoder_id(self) -> str:  # type: ignore[override]
        identity = self.encoder_id, self.settings, self.dtype, self.model.beam, self.style and fingerprint(self.style)
        return repr(identity) + "answers" * self.settings.answers + "\n".join(self.settings.avoid)

    @cached_property
    def target(self) -> Vision:
        with hub.checking(self.settings.name):
            return Vision(self.model, self.anchor.device, torch.float32)

    @cached_property
    def quick(self) -> Vision:
        with hub.checking(self.settings.name):
            return self.target if self.dtype == torch.float32 else Vision(self.model, self.anchor.device, self.dtype)

    @cached_property
    def language(self) -> Llama:
        """As it was pretrained."""
        with hub.checking(self.settings.name):
            return Llama(self.model, self.anchor.device, self.dtype, {})

    @cached_property
    def styled(self) -> Llama:
        with hub.checking(self.settings.name):
            return Llama(self.model, self.anchor.device, self.dtype, arrays_of(self.style) if self.style else {})

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.model, lambda styled: self.styled if styled else self.language, styled=bool(self.style))

    def seen_at(self, speed: Speed, keep: float) -> tuple[int, View]:
        """The side and the view with which to train for this speed, where the others keep this share of the tokens."""
        return (self.model.small_size, View(whole=True)) if speed == "fastest" else (self.input_size, View(keep=keep))

    def freeze_first(self, source: nn.Module, blocks: int) -> None:
        """Keep training from changing `source` in the patch embedding and the first blocks."""
        for site in self.model.source_ranks(blocks):
            source.get_submodule(site.adapter).requires_grad_(False)

    def new_source(self) -> nn.Module:
        return self._new_adapters(self.model.source_ranks(), bias=True)

    def new_style(self) -> nn.Module:
        """The decoder's adapters, which the style stage trains. Untrained, they change nothing."""
        return self._new_adapters(self.model.style_ranks(), bias=False)

    def _new_adapters(self, ranks: dict[Site, int], *, bias: bool) -> nn.Module:
        adapters = {site.adapter: LowRank(*self.model.size_of(site), rank, bias=bias) for site, rank in ranks.items()}
        return nn.ModuleDict(adapters)

    def check_view(self, side: int, depth: int) -> None:
        multiple, blocks = self.model.vision.patch_size * (1 if depth else self.model.scale), self.model.vision
        if side != self.input_size and (side % multiple or side > self.input_size):
            raise DataError(f"window must be a multiple of {multiple} up to {self.input_size}, not {side}.")
        if depth > blocks.num_hidden_layers:
            raise DataError(f"depths: this encoder has {blocks.num_hidden_layers} blocks, not {depth}.")

    def encode(self, images: Tensor, source: nn.Module | None = None, view: View | None = None) -> Tensor:
        if view is not None:  # Training always gives a view.
            return self.quick(images, _named(source), None if view.whole else view, view.keep)
        if source is None:
            return self.target(images, {})
        return self.quick(images, _named(source, self.settings.strength), keep=self.model.keep)

    def encode_clear(self, images: Tensor) -> Tensor:
        return self.quick(images, {}, keep=self.model.keep_clear)

    def caption(self, features: Tensor) -> list[Sentence]:
        return self.decoder.caption(features.numpy(force=True))

    def predict(self, features: Tensor, words: Sequence[Words], style: nn.Module) -> list[Prediction]:
        """For each photo's features [B, L, D]. Its words branch off one sequence, so that it is read only once."""
        decoder, device = self.decoder, features.device
        trees, targets, places = zip(*(self._branches(each, features.shape[1]) for each in words), strict=True)
        longest = max(len(tree.tokens) for tree in trees)
        sees = np.stack([np.eye(len(trees[0].trunk) + longest, dtype=bool)] * len(trees))  # Padding sees only itself.
        for number, tree in enumerate(trees):
            own = tree.layout()[1][0]
            sees[number, : len(own), : len(own)] = own
        rows = [
            token for tree in trees for token in [*decoder.before, *tree.tokens, *[0] * (longest - len(tree.tokens))]
        ]
        embedded = torch.as_tensor(decoder.embed(rows), device=device).unflatten(0, (len(trees), -1))
        before, after = embedded.split([len(decoder.before), longest], 1)
        inputs, positions = torch.cat([before, features, after], 1), sees.sum(2)[:, None] - 1
        states, _ = self.language.forward(inputs, positions, sees, (), _named(style))
        wanted = [number * states.shape[1] + place for number, own in enumerate(places) for place in own]
        logits = self.language.logits(states.flatten(0, 1)[wanted])
        answers = logits[:, decoder.yes_and_no].float().diff().neg()[:, 0].split([*map(len, places)])
        tokens = torch.tensor([token for own in targets for token in own], device=device).split([*map(len, targets)])
        each = zip(logits.split([*map(len, places)]), tokens, answers, strict=True)
        return [Prediction(said[: len(true)], true, odds[len(true) :]) for said, true, odds in each]

    def _branches(self, words: Words, features: int) -> tuple[Tree, list[int], list[int]]:
        """The tree, the captions' tokens, and the places that predict first these and then the answers."""
        decoder = self.decoder
        tree, asked = decoder.tree_of(words.questions, features)
        prompt = tree.add(decoder.asking(self.settings.prompt))
        targets = [decoder.tokens(f" {each}", text=True)[: self.settings.max_tokens] for each in words.captions]
        predicts = [place for target in targets for place in tree.add(target[:-1], prompt)[len(prompt) - 1 :]]
        return tree, [token for target in targets for token in target], predicts + asked


def _named(adapters: nn.Module | None, scale: float = 1.0) -> Adapters:
    return {name: partial(adapter, scale=scale) for name, adapter in adapters.named_children()} if adapters else {}
