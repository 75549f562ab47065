"""SmolVLM as a backbone: one tile, with low-rank adapters on its vision encoder as the source encoder."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoTokenizer, DynamicCache, Idefics3ForConditionalGeneration

from raincap import hub
from raincap.errors import DataError
from raincap.models.adapters import LowRank
from raincap.models.backbone import Backbone, View
from raincap.models.settings import SmolVLMSettings

# The chat template, for one image with no tiles. The image's features go between the two parts.
_BEFORE_IMAGE = "<|im_start|>User:<fake_token_around_image><global-img>"
_AFTER_IMAGE = "<fake_token_around_image>{prompt}<end_of_utterance>\nAssistant: {opening}"
_END = "<end_of_utterance>"

Adapters = Mapping[str, Callable[[Tensor], Tensor]]


class SmolVLM(Backbone):
    def __init__(self, settings: SmolVLMSettings) -> None:
        super().__init__()
        self.settings = settings
        self.folder = hub.fetch(settings.name, settings.revision, needs=["tokenizer.json", "tokenizer_config.json"])
        with hub.reading(settings.name):
            hub.require_type(self.folder, settings.name, "idefics3")
            whole = Idefics3ForConditionalGeneration.from_pretrained(
                self.folder, dtype=torch.float32, use_safetensors=True
            )
        self.vision, self.connector = whole.model.vision_model, whole.model.connector
        self.language, self.head = whole.model.text_model, whole.lm_head
        self.input_size = whole.config.vision_config.image_size
        self.patch = whole.config.vision_config.patch_size
        self.encoder_id = f"{settings.name}@{self.folder.name}"
        self.source_id = f"strength {settings.strength}"
        self.decoder_id = repr((self.encoder_id, settings.prompt, settings.opening, settings.max_tokens))

    @cached_property
    def tokenizer(self) -> Any:
        with hub.reading(self.settings.name):
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)

    def new_source(self) -> nn.Module:
        rank, width = self.settings.rank, self.vision.config.hidden_size
        adapters = {"patches": LowRank(3 * self.patch**2, width, 4 * rank)}
        for number, block in enumerate(self.vision.encoder.layers[: self.settings.blocks]):
            for name, layer in _linear_layers(block).items():
                adapters[f"{name}{number}"] = LowRank(layer.in_features, layer.out_features, rank)
        return nn.ModuleDict(adapters)

    def check_view(self, side: int, depth: int) -> None:
        multiple = self.patch * (1 if depth else self.connector.scale_factor)
        if side % multiple or side > self.input_size:
            raise DataError(f"window must be a multiple of {multiple} up to {self.input_size}, not {side}.")
        if depth > len(self.vision.encoder.layers):
            raise DataError(f"depths: this encoder has {len(self.vision.encoder.layers)} blocks, not {depth}.")

    def encode(self, images: Tensor, source: nn.Module | None = None, view: View | None = None) -> Tensor:
        strength = self.settings.strength if view is None else 1.0  # Training always gives a view.
        adapters = {name: partial(each, scale=strength) for name, each in source.named_children()} if source else {}
        view = view or View()
        tokens = self._embed(2 * images - 1, adapters, view)  # [B, patches, width]
        for number, block in enumerate(self.vision.encoder.layers[: view.depth or None]):
            tokens = _run_block(block, number, tokens, adapters)
        if view.depth:
            return F.layer_norm(tokens, tokens.shape[-1:])
        return self.connector(self.vision.post_layernorm(tokens))

    def _embed(self, images: Tensor, adapters: Adapters, view: View) -> Tensor:
        """An image smaller than the input size takes its positions from a window of the whole grid."""
        embeddings = self.vision.embeddings
        patches = F.pixel_unshuffle(images, self.patch).flatten(2).transpose(1, 2)
        tokens = F.linear(patches, embeddings.patch_embedding.weight.flatten(1), embeddings.patch_embedding.bias)
        if "patches" in adapters:
            tokens = tokens + adapters["patches"](patches)
        grid, side = self.input_size // self.patch, images.shape[-1] // self.patch
        top, left = (round(share * (grid - side)) for share in view.place)
        positions = embeddings.position_embedding.weight.view(grid, grid, -1)
        return tokens + positions[top : top + side, left : left + side].flatten(0, 1)

    @torch.no_grad()
    def decode(self, features: Tensor) -> list[str]:
        """Greedy decoding. A finished caption leaves the batch."""
        embed, opening = self.language.embed_tokens, self.settings.opening
        before, after = (
            embed(torch.tensor(self.tokenizer.encode(text, add_special_tokens=False), device=features.device)).expand(
                len(features), -1, -1
            )
            for text in (
                _BEFORE_IMAGE,
                _AFTER_IMAGE.format(prompt=self.settings.prompt, opening=opening).rstrip(),
            )
        )
        inputs, cache = torch.cat([before, features, after], 1), DynamicCache()
        end = self.tokenizer.convert_tokens_to_ids(_END)
        words: list[list[int]] = [[] for _ in features]
        running = torch.arange(len(features), device=features.device)
        for _ in range(self.settings.max_tokens):
            output = self.language(inputs_embeds=inputs, cache=cache, use_cache=True)
            chosen = self.head(output.last_hidden_state[:, -1]).argmax(1)
            going = (chosen != end).nonzero()[:, 0]
            if len(going) < len(running):
                cache.batch_select_indices(going)
                chosen, running = chosen[going], running[going]
            if not len(running):
                break
            for row, token in zip(running.tolist(), chosen.tolist(), strict=True):
                words[row].append(token)
            inputs = embed(chosen)[:, None]
        cut_short = running.tolist()
        return [
            tidy(opening + self.tokenizer.decode(tokens, skip_special_tokens=True), cut_short=row in cut_short)
            for row, tokens in enumerate(words)
        ]


def tidy(text: str, *, cut_short: bool) -> str:
    """One line. A caption that ran out of tokens goes back to its last whole sentence, or else clause."""
    text = " ".join(text.split())
    if not cut_short:
        return text
    whole = re.match(r'.*[.!?]"?(?= |$)', text) or re.match(r".*(?=[,;] )", text)
    text = whole.group() if whole else text
    return text if re.search(r'[.!?]"?$', text) else text + "."


def _linear_layers(block: Any) -> dict[str, nn.Linear]:
    attention, mlp = block.self_attn, block.mlp
    projections = {"query": attention.q_proj, "key": attention.k_proj, "value": attention.v_proj}
    return {**projections, "out": attention.out_proj, "widen": mlp.fc1, "narrow": mlp.fc2}


def _run_block(block: Any, number: int, tokens: Tensor, adapters: Adapters) -> Tensor:
    """One of the encoder's transformer blocks, with whatever adapters there are for it."""
    layers = _linear_layers(block)

    def linear(name: str, inputs: Tensor) -> Tensor:
        adapter = adapters.get(f"{name}{number}")
        return layers[name](inputs) if adapter is None else layers[name](inputs).add_(adapter(inputs))

    normed = block.layer_norm1(tokens)
    query, key, value = (
        linear(name, normed).unflatten(-1, (block.self_attn.num_heads, -1)).transpose(1, 2)
        for name in ("query", "key", "value")
    )
    tokens = tokens + linear("out", F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
    return tokens + linear("narrow", block.mlp.activation_fn(linear("widen", block.layer_norm2(tokens))))
