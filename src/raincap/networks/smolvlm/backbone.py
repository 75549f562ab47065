"""SmolVLM as a backbone: one tile, with low-rank adapters on its vision encoder as the source encoder."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import cast

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from raincap import hub
from raincap.errors import DataError
from raincap.model.folder import fingerprint
from raincap.model.local import model_id
from raincap.model.sentences import Request, Sentence, tidy
from raincap.model.settings import SmolVLMSettings
from raincap.networks.adapters import LowRank
from raincap.networks.backbone import Backbone, Prediction, View
from raincap.networks.linear import quickest_type
from raincap.networks.smolvlm import language, vision
from raincap.networks.smolvlm.checkpoint import MODEL_TYPES, Checkpoint
from raincap.networks.smolvlm.language import Language, Memory, Style
from raincap.networks.smolvlm.search import Hypothesis, Limits, search
from raincap.networks.smolvlm.tree import Branch, Tree
from raincap.networks.smolvlm.vision import Vision
from raincap.speeds import Speed

# The chat template, for one image with no tiles. The image's features, then the prompt, go between the parts.
_TEMPLATE = ("<|im_start|>User:<fake_token_around_image><global-img>", "<fake_token_around_image>")
_END = "<end_of_utterance>"
_DETAIL_PROMPT = "Describe this image in a few sentences."
_FRAGMENT_COST = 2.0  # nats
_ANSWER_TOKENS, _DETAIL_TOKENS = 64, 96

_MERGED_SHARE = 0.5  # At the fast speed, this share of the patches go on as tokens of their own.
_LEAST_SHARE = 0.25  # Only neighbours merge, and with no chains, so there cannot be many fewer.
_SMALL_SIDE = 0.625  # At the fastest speed, the input's side is this share of the full one.


class SmolVLM(Backbone):
    """Each network is read when it is first used, on the device that the backbone is on by then."""

    anchor: Tensor
    takes_prompts = True

    def __init__(self, settings: SmolVLMSettings, speed: Speed = "accurate") -> None:
        super().__init__()
        self.settings, self.speed = settings, speed
        self.folder = hub.fetch(settings.name, settings.revision, needs=["tokenizer.json", "tokenizer_config.json"])
        with hub.checking(settings.name):
            hub.require_type(self.folder, settings.name, *MODEL_TYPES)
            self._checkpoint = Checkpoint(self.folder, torch.device("cpu"))
        self.register_buffer("anchor", torch.empty(0), persistent=False)
        self.sizes = self._checkpoint.sizes
        self.input_size, self.patch = self.sizes.vision_config.image_size, self.sizes.vision_config.patch_size
        self.encoder_id = model_id(settings.name, self.folder)
        self.keep_clear = _MERGED_SHARE if speed == "fast" else 1.0
        fewer = min(settings.keep, max(_LEAST_SHARE, _MERGED_SHARE * settings.keep))
        self.keep = {"balanced": settings.keep, "fast": fewer}.get(speed, 1.0)
        self.beam = min(settings.beam, 2) if speed in ("fast", "fastest") else settings.beam
        self.style: nn.Module | None = None
        self._prefixes: dict[Language, Memory] = {}

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.speed == "accurate" else quickest_type(self.anchor.device)

    @property
    def quick_size(self) -> int:
        small = round(_SMALL_SIDE * self.input_size / self.patch) * self.patch
        return small if self.speed == "fastest" else self.input_size

    @property
    def source_id(self) -> str:  # type: ignore[override]
        return repr((self.settings.strength, self.dtype, self.keep, self.keep_clear))

    @property
    def decoder_id(self) -> str:  # type: ignore[override]
        style = self.style and fingerprint(self.style)
        return repr((self.encoder_id, self.settings, self.dtype, self.beam, style)) + "answers" * self.settings.answers

    @property
    def checkpoint(self) -> Checkpoint:
        self._checkpoint.device = self.anchor.device
        return self._checkpoint

    @cached_property
    def tokenizer(self) -> Tokenizer:
        with hub.checking(self.settings.name):
            return Tokenizer.from_file(str(self.folder / "tokenizer.json"))

    @cached_property
    def target(self) -> Vision:
        with hub.checking(self.settings.name):
            return Vision(self.checkpoint, torch.float32)

    @cached_property
    def quick(self) -> Vision:
        with hub.checking(self.settings.name):
            return self.target if self.dtype == torch.float32 else Vision(self.checkpoint, self.dtype)

    @cached_property
    def language(self) -> Language:
        """As it was pretrained. It answers the questions that the style was not trained on."""
        with hub.checking(self.settings.name):
            return Language(self.checkpoint, self.dtype, {})

    @cached_property
    def styled(self) -> Language:
        with hub.checking(self.settings.name):
            return Language(self.checkpoint, self.dtype, _named(self.style)) if self.style else self.language

    @cached_property
    def fragments(self) -> Tensor:
        """A cost on each token that goes on with a word. Without it, a style now and then writes "aicture"."""
        bias = torch.zeros(self.checkpoint.shape(f"{language.EMBEDDINGS}.weight")[0], device=self.anchor.device)
        vocabulary = self.tokenizer.get_vocab().items()  # A token that starts a word starts with "Ġ".
        bias[[number for token, number in vocabulary if token.isascii() and token.isalpha()]] = -_FRAGMENT_COST
        return bias

    def new_source(self) -> nn.Module:
        rank, sizes = self.settings.rank, self.sizes.vision_config
        adapters = {"patches": LowRank(3 * self.patch**2, sizes.hidden_size, 4 * rank)}
        for number in range(min(self.settings.blocks, sizes.num_hidden_layers)):
            for name in vision.LAYERS:
                outputs, inputs = self.checkpoint.shape(f"{vision.layer_name(number, name)}.weight")
                adapters[f"{name}{number}"] = LowRank(inputs, outputs, rank)
        return nn.ModuleDict(adapters)

    def new_style(self) -> nn.Module:
        adapters = {}
        for number in range(self.sizes.text_config.num_hidden_layers)[-self.settings.style_blocks :]:
            for name in language.LAYERS:
                shapes = [self.checkpoint.shape(f"{layer}.weight") for layer in language.layer_names(number, name)]
                outputs = sum(shape[0] for shape in shapes)
                adapters[f"{name}{number}"] = LowRank(shapes[0][1], outputs, self.settings.style_rank, bias=False)
        return nn.ModuleDict(adapters)

    def check_view(self, side: int, depth: int) -> None:
        multiple, blocks = self.patch * (1 if depth else self.sizes.scale_factor), self.sizes.vision_config
        if side != self.input_size and (side % multiple or side > self.input_size):
            raise DataError(f"window must be a multiple of {multiple} up to {self.input_size}, not {side}.")
        if depth > blocks.num_hidden_layers:
            raise DataError(f"depths: this encoder has {blocks.num_hidden_layers} blocks, not {depth}.")

    def encode(self, images: Tensor, source: nn.Module | None = None, view: View | None = None) -> Tensor:
        if view is not None:  # Training always gives a view.
            return self.quick(images, _named(source), view, view.keep)
        if source is None:
            return self.target(images, {})
        return self.quick(images, _named(source), keep=self.keep, strength=self.settings.strength)

    def encode_clear(self, images: Tensor) -> Tensor:
        return self.quick(images, {}, keep=self.keep_clear)

    def decode(self, features: Tensor) -> list[str]:
        return [sentence.text for sentence in self.describe(features, Request())]

    @torch.no_grad()
    def describe(self, features: Tensor, request: Request) -> list[Sentence]:
        end = int(self._tokens(_END)[0])
        if question := request.question:
            return [self.answer(one, [question])[0] for one in features]
        if request.prompt:
            limits = Limits(1, 2 * _DETAIL_TOKENS if request.detail else _ANSWER_TOKENS, {end})
            return self._write(self.language, features, request.prompt, "", limits)
        stops = {end, int(self._tokens(".")[0])} if self.style else {end}
        limits = Limits(self.beam, self.settings.max_tokens, stops, bias=self.fragments if self.style else None)
        captions = self._write(self.styled, features, self.settings.prompt, self.settings.opening, limits)
        if not request.detail:
            return captions
        # Begun with the caption, a description agrees with it, and does not dwell on what restoring left behind.
        limits = Limits(1, _DETAIL_TOKENS, {end}, min_tokens=16)
        return [
            Sentence(self._write(self.language, one[None], _DETAIL_PROMPT, each.text, limits)[0].text, each.certainty)
            for one, each in zip(features, captions, strict=True)
        ]

    @torch.inference_mode()
    def answer(self, features: Tensor, questions: Sequence[str]) -> list[Sentence]:
        model = self.styled if self.settings.answers else self.language
        tree, _, asked = self._questions(model, features, questions)
        log_odds = self._yes_over_no(model.logits(model(*tree.packed())[0, asked]))
        return [Sentence.answer(chance) for chance in log_odds.sigmoid().tolist()]

    def predict(
        self, features: Tensor, captions: Sequence[str], style: nn.Module, questions: Sequence[str] = ()
    ) -> Prediction:
        """The captions and questions branch off one sequence, so that the photo is read once for all of them."""
        model = self.language
        tree, photo, asked = self._questions(model, features, questions)
        prompt = tree.add(self._ask(model, self.settings.prompt, ""), photo)
        targets = [self._tokens(f" {caption}", text=True)[: self.settings.max_tokens] for caption in captions]
        predicts = []
        for target in targets:
            predicts += [prompt.places[-1], *tree.add(model.embed(target[:-1]), prompt).places]
        logits = model.logits(model(*tree.packed(), style=_named(style))[0, predicts + asked])
        return Prediction(logits[: len(predicts)], torch.cat(targets), self._yes_over_no(logits[len(predicts) :]))

    def _questions(self, model: Language, features: Tensor, questions: Sequence[str]) -> tuple[Tree, Branch, list[int]]:
        """A tree, its trunk which holds the photo, and the place at which each question is answered."""
        photo = (tree := Tree()).add(torch.cat([model.embed(self._tokens(_TEMPLATE[0])), features]))
        return tree, photo, [tree.add(self._ask(model, question, ""), photo).places[-1] for question in questions]

    def _yes_over_no(self, logits: Tensor) -> Tensor:
        yes, no = (int(self._tokens(word, text=True)[0]) for word in (" Yes", " No"))
        return logits[:, yes] - logits[:, no]

    def _write(self, model: Language, features: Tensor, prompt: str, opening: str, limits: Limits) -> list[Sentence]:
        return [
            self._choose(hypotheses, opening) for hypotheses in self._search(model, features, prompt, opening, limits)
        ]

    @torch.inference_mode()
    def _search(
        self, model: Language, features: Tensor, prompt: str, opening: str, limits: Limits
    ) -> list[list[Hypothesis]]:
        if model not in self._prefixes:  # The tokens before the image are the same for every photo.
            before = model.embed(self._tokens(_TEMPLATE[0]))
            model.read(before[None], prefix := Memory(len(before)))
            self._prefixes[model] = prefix
        inputs = torch.cat([features, self._ask(model, prompt, opening).expand(len(features), -1, -1)], 1)
        memory = self._prefixes[model].repeated(len(features), inputs.shape[1] + limits.beam * limits.max_tokens)
        return search(model, memory, model.read(inputs, memory)[:, -1:], limits)

    def _choose(self, hypotheses: list[Hypothesis], opening: str) -> Sentence:
        best = max(hypotheses, key=lambda each: each.log_p / len(each.tokens) ** self.settings.length_penalty)
        text = tidy(opening + self.tokenizer.decode(list(best.tokens)), cut_short=not best.ended)
        # On some processors its last bits depend on the size of the batch.
        return Sentence(text, round(math.exp(best.log_p / len(best.tokens)), 5))

    def _ask(self, model: Language, prompt: str, opening: str) -> Tensor:
        parts = [self._tokens(_TEMPLATE[1]), self._tokens(prompt, text=True), self._tokens(_END)]
        return model.embed(torch.cat([*parts, self._tokens(f"\nAssistant: {opening}".rstrip(), text=True)]))

    def _tokens(self, string: str, *, text: bool = False) -> Tensor:
        """With `text`, what looks like a mark of the template is only spelled out."""
        self.tokenizer.encode_special_tokens = text
        tokens = self.tokenizer.encode(string, add_special_tokens=False).ids
        return torch.tensor(tokens, dtype=torch.long, device=self.anchor.device)


def _named(adapters: nn.Module | None) -> Style:
    return cast(Mapping[str, LowRank], dict(adapters.named_children()) if adapters else {})
