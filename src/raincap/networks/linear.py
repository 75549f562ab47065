"""Frozen linear layers that multiply in float32, half precision or int8."""

import math
import platform
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from raincap.networks import processor

_BLOCK = 32  # Inputs are rotated in blocks of this many channels.
_WEIGHT_LEVELS = 63  # Seven bits: AVX2 adds pairs of products in 16 bits, which eight would overflow.
_INPUT_LEVELS = 127
_POINTWISE = ([1, 1], [0, 0], [1, 1], 1)  # stride, padding, dilation, groups
_AS_FLOATS: tuple[Any, ...] = (1.0, 0, torch.float32, "none", [], "")  # The output is not quantised or activated.
_MIDDLE = torch.tensor(128.5)  # The half makes cutting off the fraction round.


def quickest_type(device: torch.device) -> torch.dtype:
    """The fastest type that `Linear` has on this device."""
    if device.type == "cpu":
        has_int8 = platform.machine().lower() in ("x86_64", "amd64") and hasattr(torch.ops.onednn, "qconv2d_pointwise")
        return torch.int8 if has_int8 else torch.float32
    return torch.bfloat16 if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float16


class Linear:
    """Takes and gives float32, whatever it multiplies in. Gradients reach its input, never its weight."""

    def __init__(self, read: Callable[[], Tensor], bias: Tensor | None, dtype: torch.dtype) -> None:
        """`read` gives the weight [outputs, inputs]. An int8 layer calls it again if it is ever trained through."""
        weight, self.read, self.dtype = read(), read, dtype
        self.outputs, self.inputs = weight.shape
        if dtype == torch.int8:
            self.matrix, self.bias = _Int8Matrix(weight), bias
        else:
            self.weight, self.bias = weight.to(dtype), None if bias is None else bias.to(dtype)

    @cached_property
    def transposed(self) -> "_Int8Matrix":
        return _Int8Matrix(self.read().T)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.dtype != torch.int8:
            return F.linear(inputs.to(self.dtype), self.weight, self.bias).float()
        return _Int8Product.apply(inputs, self) if inputs.requires_grad else self.matrix(inputs, self.bias)


class _Int8Matrix:
    """A product on oneDNN's int8 kernels, with a scale for each token and for each output.

    A transformer has a few channels far larger than the rest, which would leave the rest no levels. So both
    sides are first rotated by a Hadamard matrix, which spreads them out and leaves the product as it was.
    """

    def __init__(self, weight: Tensor) -> None:
        self.block = math.gcd(weight.shape[1], _BLOCK)
        rotated = _rotate(weight, self.block)
        step = _largest(rotated) / _WEIGHT_LEVELS
        levels = rotated.div_(step).round_()
        self.steps = step[:, 0] / (self.block * _INPUT_LEVELS)
        self.offset = -128 * levels.sum(1) * self.steps  # Inputs arrive as unsigned bytes, 128 too high.
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        self.rotates_in = torch.bfloat16 if processor.has_bfloat16() else torch.float32
        # On plain AVX2, oneDNN packs a matrix product's weights again at every call, and not a 1×1 convolution's.
        # With AVX-512 it is the other way round, as a convolution's packing there depends on the count of tokens.
        self.convolves, levels = processor.has_only_avx2(), levels.to(torch.int8)
        if self.convolves:
            self.packed = torch.ops.onednn.qconv_prepack(levels[..., None, None], self.steps, 1.0, 0, *_POINTWISE)
        else:
            self.packed = torch.ops.onednn.qlinear_prepack(levels, None)

    def __call__(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        rotated = _rotate(inputs.to(self.rotates_in), self.block).float()
        largest = _largest(rotated)
        # PyTorch's direct cast to bytes is not vectorised.
        levels = rotated.mul_(_INPUT_LEVELS / largest).add_(_MIDDLE).to(torch.int32).to(torch.uint8)
        product = self._multiply(levels)
        product = product.mul_(largest) if bias is None else torch.addcmul(bias, product, largest, out=product)
        return product.view(*inputs.shape[:-1], -1)

    def _multiply(self, levels: Tensor) -> Tensor:
        operands = (1.0, 0, self.packed, self.steps, self.zeros, self.offset)
        if not self.convolves:
            return torch.ops.onednn.qlinear_pointwise.default(levels, *operands, *_AS_FLOATS)
        pixels = levels.view(1, 1, *levels.shape).permute(0, 3, 1, 2)  # channels last, as the kernel wants them
        product = torch.ops.onednn.qconv2d_pointwise.default(pixels, *operands, *_POINTWISE, *_AS_FLOATS)
        return product.permute(0, 2, 3, 1).reshape(len(levels), -1)


class _Int8Product(torch.autograd.Function):
    """The gradient ignores the rounding, and is itself an int8 product."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: Linear) -> Tensor:
        context.layer = layer
        return layer.matrix(inputs, layer.bias).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return context.layer.transposed(gradient), None


def _rotate(rows: Tensor, block: int) -> Tensor:
    return (rows.reshape(-1, block) @ _hadamard(block, rows.dtype)).view(-1, rows.shape[-1])


def _largest(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_(min=1e-20)


@cache
def _hadamard(size: int, dtype: torch.dtype) -> Tensor:
    """Sylvester's matrix, with its rows' signs scrambled so that a constant input is spread out too."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix * (2 * torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) - 1)).to(dtype)
