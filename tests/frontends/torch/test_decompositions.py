"""The operators that we spell out ourselves."""

import pytest
import torch
from torch import nn

from tests.frontends.torch.comparing import assert_alike, assert_same_gradients, compiled

CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)
PADDING = torch.arange(5) >= torch.tensor([[5], [2], [0]])  # The last sequence is empty.


@torch.no_grad()
@pytest.mark.parametrize(
    ("activation", "norm_first", "masks"),
    [
        ("relu", False, ()),
        ("gelu", True, (CAUSAL,)),
        ("gelu", False, (None, PADDING)),
        ("relu", True, (CAUSAL * 0.5, PADDING * -1e9)),
    ],
)
def test_an_encoder_layer(activation, norm_first, masks):
    layer = nn.TransformerEncoderLayer(8, 2, 12, 0.1, activation, 1e-3, True, norm_first).eval()
    for weight in layer.parameters():
        weight.add_(torch.randn_like(weight) / 4)
    assert_alike(layer, torch.randn(3, 5, 8), *masks, tolerance=1e-5)


@torch.no_grad()
@pytest.mark.parametrize(("need_weights", "averages"), [(False, True), (True, False)])
def test_self_attention(need_weights, averages):
    layer = nn.MultiheadAttention(8, 2, batch_first=True).eval()

    def function(x):
        return layer(x, x, x, PADDING[[0, 1, 1]], need_weights, None, averages)

    assert_alike(function, torch.randn(3, 5, 8), tolerance=1e-5)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.ReflectionPad1d((3, 0)), (2, 4)),
        (nn.ReflectionPad2d((1, 2, 3, 2)), (2, 3, 4, 5)),
        (nn.ReplicationPad2d((0, 2, 6, 1)), (2, 3, 4, 5)),
        (nn.ReplicationPad3d(1), (2, 3, 1, 5)),
        (nn.ReflectionPad2d((-1, 2, 1, 0)), (2, 3, 4, 5)),
    ],
)
def test_padding(layer, shape):
    x = torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
    fast = compiled(layer, strict=min(layer.padding) >= 0)
    assert_alike(layer, x.requires_grad_(), fast=fast)
    assert_same_gradients(layer, x, fast=fast)


def test_rolls_of_any_length():
    def function(x):
        return x.roll((3, -1), (0, 1)), x.roll(7), x.roll(0, 1)

    fast = compiled(function, dynamic=True)
    for rows in (5, 3, 2):
        assert_alike(function, torch.randn(rows, 4), fast=fast)


def test_a_bilinear_layer():
    a, b = torch.randn(2, 5, 3, requires_grad=True), torch.randn(2, 5, 4, requires_grad=True)
    assert_same_gradients(nn.Bilinear(3, 4, 6), a, b)
