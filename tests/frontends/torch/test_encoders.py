"""PyTorch's transformer layers, which call fused operators in inference."""

import pytest
import torch
from torch import nn

from tests.frontends.torch.comparing import assert_alike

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
