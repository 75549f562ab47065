"""The int8 and half-precision layers, and attention, against float32."""

import pytest
import torch
from torch.nn import functional as F

from raincap.networks import processor
from raincap.networks.attention import attend_in_bfloat16
from raincap.networks.linear import Linear, quickest_type

QUICK = [quickest_type(torch.device("cpu")), torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True, params=[{"avx2"}, {"avx2", "avx512_f"}, {"avx2", "avx512_f", "avx512_bf16"}])
def each_kind_of_processor(request, monkeypatch):
    """Every kind's code runs on any x86 CPU, if slowly."""
    monkeypatch.setattr(processor, "_has", request.param.__contains__)


def made(seed, inputs=192, outputs=80):
    torch.manual_seed(seed)
    return torch.randn(5, 7, inputs), torch.randn(outputs, inputs), torch.randn(outputs)


def error(found, expected):
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


@pytest.mark.parametrize("dtype", QUICK)
@pytest.mark.parametrize("width", [7, 48, 192])
def test_the_product_and_its_gradient_are_near_those_of_float32(dtype, width):
    inputs, weight, bias = made(width, width)
    upstream = torch.randn(5, 7, 80)
    found = Linear(lambda: weight, bias, dtype)(inputs.requires_grad_())
    assert found.dtype == torch.float32
    assert error(found, F.linear(inputs, weight, bias)) < 0.03
    assert error(torch.autograd.grad(found, inputs, upstream)[0], upstream @ weight) < 0.06


def test_one_huge_channel_does_not_drown_the_rest():
    inputs, weight, _ = made(0)
    inputs[..., 3], weight[:, 3] = 100, 0  # Rounded as it stands, the rest would be wrong by a quarter.
    assert error(Linear(lambda: weight, None, QUICK[0])(inputs), inputs @ weight.T) < 0.16


def test_the_largest_values_do_not_overflow():
    _, weight, _ = made(0)
    for row in weight[:8]:
        found = Linear(lambda: weight, None, QUICK[0])(torch.stack([row, -row]))
        assert error(found, torch.stack([row, -row]) @ weight.T) < 0.03


def test_a_token_gets_the_same_bits_whatever_is_beside_it():
    inputs, weight, bias = made(1, 576)
    inputs[0, 0], inputs[1] = 0, 1e4 * inputs[1]
    layer = Linear(lambda: weight, bias, QUICK[0])
    alone = torch.stack([layer(token[None])[0] for token in inputs.flatten(0, 1)])
    assert torch.equal(layer(inputs).flatten(0, 1), alone)
    torch.testing.assert_close(alone[0], bias)


@pytest.mark.parametrize("biased", [False, True])
def test_attention_in_bfloat16_and_its_gradient_are_near_pytorchs(biased):
    torch.manual_seed(0)
    parts = torch.randn(3, 2, 4, 50, 16)
    parts[1] += 300  # Keys that share a large part, which would leave their differences no bits.
    bias = torch.randint(1, 6, (1, 1, 1, 50)).log() if biased else None
    found = attend_in_bfloat16(*parts.requires_grad_(), bias)
    expected = F.scaled_dot_product_attention(*parts, bias)
    assert error(found, expected) < 0.03
    found, expected = (torch.autograd.grad(each.square().sum(), parts)[0].flatten(1) for each in (found, expected))
    assert error(found, expected) < 0.03
