"""DETR as an ONNX graph, up to its decoder's states. It mirrors `networks/detr_modules.py`."""

import numpy as np

from raincap.engines.graph import WEIGHT_LEVELS, Graph, Value
from raincap.model.detr import Convolution, DetrFiles

_INPUT_RANGE = 2.65  # of a photo in ImageNet's units


def detr(g: Graph, model: DetrFiles, ranges: np.ndarray) -> None:
    weights, sizes, width = model.checkpoint, model.sizes, model.sizes.d_model
    pixels, positions = g.input("pixels", [1, 3, "height", "width"]), g.input("positions", ["tokens", width])
    queries = weights["model.query_position_embeddings.weight"]

    def linear(rows: Value, name: str) -> Value:
        return g.linear(rows, model.linear(name), exact=True)

    def add_and_norm(tokens: Value, change: Value, name: str) -> Value:
        return g.LayerNormalization(g.Add(tokens, change), *weights.norm(name))

    def attend(at: str, tokens: Value, *asked: Value) -> Value:
        heads = (g.Unsqueeze(linear(rows, f"{at}.{part}_proj"), [0]) for part, rows in zip("qkv", asked, strict=True))
        attended = g.Squeeze(g.MultiHeadAttention(*heads, num_heads=sizes.encoder_attention_heads), [0])
        return add_and_norm(tokens, linear(attended, f"{at}.out_proj"), f"{at}_layer_norm")

    def feed_forward(at: str, tokens: Value) -> Value:
        return add_and_norm(tokens, linear(g.Relu(linear(tokens, f"{at}.fc1")), f"{at}.fc2"), f"{at}.final_layer_norm")

    maps = _int8_resnet(g, model, pixels, ranges) if g.int8 else _resnet(g, model, pixels)
    memory = linear(g.Flatten(g.Transpose(maps, perm=[0, 2, 3, 1]), axis=3), "model.input_projection")
    for number in range(sizes.encoder_layers):
        at, placed = f"model.encoder.layers.{number}", g.Add(memory, positions)
        memory = feed_forward(at, attend(f"{at}.self_attn", memory, placed, placed, memory))
    states, keys = g.Identity(np.zeros_like(queries)), g.Add(memory, positions)
    for number in range(sizes.decoder_layers):
        at, placed = f"model.decoder.layers.{number}", g.Add(states, queries)
        states = attend(f"{at}.self_attn", states, placed, placed, states)
        states = feed_forward(at, attend(f"{at}.encoder_attn", states, g.Add(states, queries), keys, memory))
    g.output(g.LayerNormalization(states, *weights.norm("model.decoder.layernorm")))


def _resnet(g: Graph, model: DetrFiles, pixels: Value) -> Value:
    def convolve(maps: Value, layer: Convolution) -> Value:
        return g.Conv(maps, layer.weight, layer.bias, **_geometry(layer))

    maps = _pool(g, g.Relu(convolve(pixels, model.stem())))
    for (first, second, third), shortcut in model.bottlenecks():
        change = convolve(g.Relu(convolve(g.Relu(convolve(maps, first)), second)), third)
        maps = g.Relu(g.Add(change, convolve(maps, shortcut) if shortcut else maps))
    return maps


def _int8_resnet(g: Graph, model: DetrFiles, pixels: Value, ranges: np.ndarray) -> Value:
    """Each array is bytes, with a step and a zero. `ranges` has the largest value of each, in order of making.

    Bytes whose zero is 0 cannot be negative, which does the work of ReLU.
    """
    remaining = iter(ranges)

    def scale(*, signed: bool) -> tuple[np.float32, np.uint8]:
        return np.float32(next(remaining) / (127 if signed else 255)), np.uint8(128 * signed)

    def convolve(maps: tuple, layer: Convolution, *, signed: bool = False) -> tuple:
        out, steps = scale(signed=signed), np.abs(layer.weight).max((1, 2, 3)).clip(1e-6) / WEIGHT_LEVELS
        levels = np.rint(layer.weight / steps[:, None, None, None]).astype(np.int8)
        bias = np.rint(layer.bias / (steps * maps[1])).clip(-1e9, 1e9).astype(np.int32)
        return g.QLinearConv(*maps, levels, steps, np.int8(0), *out, bias, **_geometry(layer)), *out

    step = np.float32(_INPUT_RANGE / 127), np.uint8(128)
    stem = convolve((g.QuantizeLinear(pixels, *step), *step), model.stem())
    maps = _pool(g, stem[0]), *stem[1:]
    for (first, second, third), shortcut in model.bottlenecks():
        change = convolve(convolve(convolve(maps, first), second), third, signed=True)
        passed, out = convolve(maps, shortcut, signed=True) if shortcut else maps, scale(signed=False)
        maps = g.QLinearAdd(*change, *passed, *out), *out
    return g.DequantizeLinear(*maps)


def _pool(g: Graph, maps: Value) -> Value:
    return g.MaxPool(maps, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)


def _geometry(layer: Convolution) -> dict[str, list[int]]:
    return {"strides": [layer.stride] * 2, "pads": [layer.padding] * 4}
