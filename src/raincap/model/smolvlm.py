"""What both engines know of a SmolVLM: its files, its layers and their adapters, and what each speed changes."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
from pydantic import AliasChoices, AliasPath, BaseModel, Field

from raincap.model.choices import Speed
from raincap.model.folder import ModelFolder, StageName
from raincap.model.local import model_id
from raincap.model.settings import SmolVLMSettings
from raincap.model.weight_files import Checkpoint, Layer, folded
from raincap.system import hub

MODEL_TYPES = ("idefics3", "smolvlm")
VISION, TEXT = "model.vision_model", "model.text_model"
PATCHES = f"{VISION}.embeddings.patch_embedding"
POSITIONS = f"{VISION}.embeddings.position_embedding.weight"
CONNECTOR = "model.connector.modality_projection.proj"
EMBEDDINGS = f"{TEXT}.embed_tokens"

# The parts of a block that can have an adapter, and the pretrained layers whose outputs it changes.
VISION_PARTS = {
    "query": ("self_attn.q_proj",),
    "key": ("self_attn.k_proj",),
    "value": ("self_attn.v_proj",),
    "out": ("self_attn.out_proj",),
    "mlp_up": ("mlp.fc1",),
    "mlp_down": ("mlp.fc2",),
}
TEXT_PARTS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "mlp_up": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp_down": ("mlp.down_proj",),
}
_STORED_AS = {"qkv": "attend", "mlp_up": "widen", "mlp_down": "narrow"}  # in version 1 of the model folder

_MERGED_SHARE = 0.5  # At the fast speed, this share of the patches go on as tokens of their own.
_LEAST_SHARE = 0.25  # Only neighbours merge, and with no chains, so there cannot be many fewer.
_SMALL_SIDE = 0.625  # At the fastest speed, the input's side is this share of the full one.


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


class Site(NamedTuple):
    """The place of one adapter."""

    adapter: str  # its name in a model folder
    layers: tuple[str, ...]


PATCH_SITE = Site("patches", (PATCHES,))


def vision_site(block: int, part: str) -> Site:
    layers = tuple(f"{VISION}.encoder.layers.{block}.{layer}" for layer in VISION_PARTS[part])
    return Site(f"{_STORED_AS.get(part, part)}{block}", layers)


def text_site(block: int, part: str) -> Site:
    layers = tuple(f"{TEXT}.layers.{block}.{layer}" for layer in TEXT_PARTS[part])
    return Site(f"{_STORED_AS.get(part, part)}{block}", layers)


class SmolVLMFiles:
    """The files of the SmolVLM that `settings` names, downloaded if need be, and how to run it at one speed."""

    def __init__(self, settings: SmolVLMSettings, speed: Speed) -> None:
        self.settings = settings
        self.folder = hub.fetch(settings.name, settings.revision, needs=["tokenizer.json", "tokenizer_config.json"])
        with hub.checking(settings.name):
            hub.require_type(self.folder, settings.name, *MODEL_TYPES)
            sizes = Sizes.model_validate_json((self.folder / "config.json").read_bytes())
            self.checkpoint = Checkpoint(self.folder)
            heads = sizes.text_config.num_attention_heads
            self.head_size = self.size_of(text_site(0, "out"))[0] // heads
            self.shared = (self.size_of(text_site(0, "qkv"))[1] // self.head_size - heads) // 2  # heads of keys
        self.vision, self.text, self.scale = sizes.vision_config, sizes.text_config, sizes.scale_factor
        self.id = model_id(settings.name, self.folder)
        self.head = "lm_head" if "lm_head.weight" in self.checkpoint.shapes else EMBEDDINGS

        side, patch = self.vision.image_size, self.vision.patch_size
        self.small_size = round(_SMALL_SIDE * side / patch) * patch
        self.quick_size = self.small_size if speed == "fastest" else side
        self.merges_after = self.vision.num_hidden_layers // 3  # blocks
        fewer = min(settings.keep, max(_LEAST_SHARE, _MERGED_SHARE * settings.keep))
        self.keep = {"balanced": settings.keep, "fast": fewer}.get(speed, 1.0)  # of the source encoder's patches
        self.keep_clear = _MERGED_SHARE if speed == "fast" else 1.0
        self.beam = min(settings.beam, 2) if speed in ("fast", "fastest") else settings.beam

    def source_ranks(self, depth: int | None = None) -> dict[Site, int]:
        """The adapters that make the source encoder, or its first `depth` blocks. These have a bias."""
        rank, blocks = self.settings.rank, range(min(self.settings.blocks, self.vision.num_hidden_layers))[:depth]
        return {PATCH_SITE: 4 * rank} | {vision_site(block, part): rank for block in blocks for part in VISION_PARTS}

    def style_ranks(self) -> dict[Site, int]:
        blocks = range(self.text.num_hidden_layers)[-self.settings.style_blocks :]
        return {text_site(block, part): self.settings.style_rank for block in blocks for part in TEXT_PARTS}

    def adapters(self, folder: ModelFolder, stage: StageName) -> dict[str, np.ndarray]:
        """Those of the stage "style", "source" or "match"."""
        shapes: dict[str, tuple[int, ...]] = {}
        for site, rank in (self.style_ranks() if stage == "style" else self.source_ranks()).items():
            inputs, outputs = self.size_of(site)
            shapes |= {f"{site.adapter}.down.weight": (rank, inputs), f"{site.adapter}.up.weight": (outputs, rank)}
            shapes |= {} if stage == "style" else {f"{site.adapter}.up.bias": (outputs,)}
        return folder.fitting(stage, shapes, "" if stage == "style" else "source.")

    def size_of(self, site: Site) -> tuple[int, int]:
        """Its inputs and outputs."""
        shapes = [self.checkpoint.shapes[f"{layer}.weight"] for layer in site.layers]
        return int(np.prod(shapes[0][1:])), sum(shape[0] for shape in shapes)

    def adapted(self, site: Site, adapters: Mapping[str, np.ndarray], strength: float = 1.0) -> Layer:
        """The site's layers as one, with its adapter folded in."""
        return folded(self.checkpoint.linear(*site.layers), adapters, site.adapter, strength)

    def text_gains(self, block: int) -> list[np.ndarray]:
        """Of a block's two norms."""
        return [self.checkpoint[f"{TEXT}.layers.{block}.{at}_layernorm.weight"] for at in ("input", "post_attention")]

    def rotation(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rotary position embedding: the factors [..., size] of a head, and of that head with its halves swapped."""
        angles = positions[..., None] * self.text.rope_theta ** -(np.arange(0, self.head_size, 2) / self.head_size)
        cosines, sines = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        return np.concatenate([cosines, cosines], -1), np.concatenate([-sines, sines], -1)


def nearest_cells(side: int, count: int) -> np.ndarray:
    """[count, count]: for each cell of that grid, the number of the nearest cell of a square grid of `side`."""
    nearest = ((np.arange(count) + 0.5) * side / count).astype(np.int64)
    return nearest[:, None] * side + nearest


def feature_cells(side: int, count: int, scale: int) -> np.ndarray:
    """[features, scale²]: the patches that make each feature, from a grid of `side` that stands for one of `count`."""
    squares = nearest_cells(side, count).reshape(count // scale, scale, count // scale, scale)
    return squares.transpose(0, 2, 1, 3).reshape(-1, scale * scale)
