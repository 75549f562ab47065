"""The three transformers as ONNX graphs, of whatever sizes their files have. They mirror those in `networks`."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raincap.engines.graph import Graph, Value
from raincap.model import smolvlm
from raincap.model.reader import DinoFiles
from raincap.model.smolvlm import SmolVLMFiles
from raincap.model.weight_files import Layer

Weights = Mapping[str, np.ndarray]


class Block(NamedTuple):
    """One block of a vision transformer."""

    norms: Sequence[tuple[np.ndarray, np.ndarray]]
    layers: Sequence[Layer]  # query, key, value, out, and the MLP's two
    heads: int
    epsilon: float
    gelu: str

    def __call__(self, g: Graph, tokens: Value, attention_bias: Value = "") -> Value:
        *projections, out, mlp_up, mlp_down = self.layers
        width = len(out[0])
        qkv = np.concatenate([weight for weight, _ in projections]), np.concatenate([b for _, b in projections])
        projected = g.linear(g.LayerNormalization(tokens, *self.norms[0], epsilon=self.epsilon), qkv)
        query, key, value = g.Split(g.Unsqueeze(projected, [0]), axis=-1, num_outputs=3, outputs=3)
        attended = g.MultiHeadAttention(query, key, value, "", "", attention_bias, num_heads=self.heads)
        tokens = g.Add(tokens, g.linear(g.Reshape(attended, [-1, width]), out))
        hidden = g.linear(g.LayerNormalization(tokens, *self.norms[1], epsilon=self.epsilon), mlp_up)
        return g.Add(tokens, g.linear(g.Gelu(hidden, approximate=self.gelu), mlp_down))


def patch_encoder(g: Graph, model: SmolVLMFiles, adapters: Weights) -> None:
    """SmolVLM's vision encoder up to where its patches merge."""
    patches = g.input("patches", ["patches", 3 * model.vision.patch_size**2])
    places = g.input("places", ["patches"], integers=True)
    embedded = g.linear(patches, model.adapted(smolvlm.PATCH_SITE, adapters, model.settings.strength), exact=True)
    tokens = g.Add(embedded, g.Gather(model.checkpoint[smolvlm.POSITIONS], places))
    for number in range(model.merges_after):
        tokens = _vision_block(model, number, adapters)(g, tokens)
    g.output(tokens)


def token_encoder(g: Graph, model: SmolVLMFiles, adapters: Weights) -> None:
    """The rest of it. A token draws the attention that its patches would have drawn, and they all change as it does."""
    width = model.vision.hidden_size
    patches, merged = g.input("patches", ["patches", width]), g.input("merged", ["tokens", width])
    group, bias = g.input("group", ["patches"], integers=True), g.input("bias", [1, 1, "tokens", "tokens"])
    cells = g.input("cells", ["features", model.scale**2], integers=True)
    tokens = merged
    for number in range(model.merges_after, model.vision.num_hidden_layers):
        tokens = _vision_block(model, number, adapters)(g, tokens, bias)
    patches = g.Add(patches, g.Gather(g.Sub(tokens, merged), group))
    norm = model.checkpoint.norm(f"{smolvlm.VISION}.post_layernorm")
    normed = g.LayerNormalization(patches, *norm, epsilon=model.vision.layer_norm_eps)
    g.output(g.linear(g.Flatten(g.Gather(normed, cells)), model.checkpoint.linear(smolvlm.CONNECTOR), exact=True))


def _vision_block(model: SmolVLMFiles, number: int, adapters: Weights) -> Block:
    norms = [model.checkpoint.norm(f"{smolvlm.VISION}.encoder.layers.{number}.layer_norm{which}") for which in (1, 2)]
    sites = (smolvlm.vision_site(number, part) for part in smolvlm.VISION_PARTS)
    layers = [model.adapted(site, adapters, model.settings.strength) for site in sites]
    return Block(norms, layers, model.vision.num_attention_heads, model.vision.layer_norm_eps, "tanh")


def dino(g: Graph, model: DinoFiles) -> None:
    """Gives the tokens after each block."""
    weights, sizes, side = model.checkpoint, model.sizes, model.settings.side // model.sizes.patch_size
    positions, width = weights["embeddings.position_embeddings"][0], sizes.hidden_size
    grid = positions[1:].T.reshape(1, width, math.isqrt(len(positions) - 1), -1)
    resampled = g.Transpose(g.Reshape(g.Resize(grid, "", "", [1, width, side, side], mode="cubic"), [width, -1]))
    patches = g.input("patches", [side * side, 3 * sizes.patch_size**2])
    embedded = g.linear(patches, weights.linear("embeddings.patch_embeddings.projection"), exact=True)
    tokens = g.Concat(weights["embeddings.cls_token"][0] + positions[0], g.Add(embedded, resampled), axis=0)
    for number in range(sizes.num_hidden_layers):
        tokens = Block(*model.block(number), sizes.num_attention_heads, sizes.layer_norm_eps, "none")(g, tokens)
        g.output(tokens)


def language(g: Graph, model: SmolVLMFiles, style: Weights) -> None:
    """One pass, as `search.Language` has it. The heads that share keys and values are asked as one long head."""
    width, heads, size, shared = model.text.hidden_size, model.text.num_attention_heads, model.head_size, model.shared
    inputs, wanted = g.input("inputs", ["photos", "new", width]), g.input("wanted", ["wanted"], integers=True)
    cosines, sines = g.input("cosines", ["new", size]), g.input("sines", ["new", size])
    mask = g.input("mask", ["masks", 1, "queries", "all"])
    photos, swapped = g.Shape(inputs, end=1), np.roll(np.arange(size), size // 2)
    as_heads = g.Concat(g.Shape(inputs, end=2), [heads + 2 * shared, size], axis=0)
    as_groups, as_queries = (g.Concat(photos, [count, -1, size], axis=0) for count in (shared, heads))

    def norm(rows: Value, gain: np.ndarray) -> Value:
        return g.SimplifiedLayerNormalization(rows, gain, epsilon=model.text.rms_norm_eps)

    def linear(rows: Value, block: int, part: str) -> Value:
        return g.linear(rows, model.adapted(smolvlm.text_site(block, part), style))

    def turn(heads: Value) -> Value:
        return g.Add(g.Mul(heads, cosines), g.Mul(g.Gather(heads, swapped, axis=3), sines))

    hidden, known = g.Reshape(inputs, [-1, width]), []
    for block in range(model.text.num_hidden_layers):
        gains = model.text_gains(block)
        projected = g.Transpose(g.Reshape(linear(norm(hidden, gains[0]), block, "qkv"), as_heads), perm=[0, 2, 1, 3])
        query, key, value = g.Split(projected, [heads, shared, shared], axis=1, outputs=3)
        keys, values = (
            g.Concat(g.input(f"{name}{block}", ["photos", shared, "past", size]), new, axis=2)
            for name, new in {"keys": turn(key), "values": value}.items()
        )
        known += [keys, values]
        scores = g.FusedMatMul(g.Reshape(turn(query), as_groups), keys, transB=1, alpha=size**-0.5)
        attended = g.MatMul(g.Softmax(g.Add(scores, mask)), values)
        attended = g.Reshape(g.Transpose(g.Reshape(attended, as_queries), perm=[0, 2, 1, 3]), [-1, heads * size])
        hidden = g.Add(hidden, linear(attended, block, "out"))
        gate, up = g.Split(linear(norm(hidden, gains[1]), block, "mlp_up"), axis=1, num_outputs=2, outputs=2)
        hidden = g.Add(hidden, linear(g.Mul(g.QuickGelu(gate, alpha=1.0), up), block, "mlp_down"))  # SiLU
    last = g.Reshape(g.Gather(g.Reshape(hidden, g.Shape(inputs)), wanted, axis=1), [-1, width])
    normed = norm(last, model.checkpoint[f"{smolvlm.TEXT}.norm.weight"])
    g.output(g.linear(normed, model.checkpoint.linear(model.head)), *known)
