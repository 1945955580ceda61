"""Gradients of strided convolutions, and images that stay channels last."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import fusewright as fw
from tests.frontends.torch.comparing import assert_alike, assert_same_gradients


@pytest.mark.parametrize(
    ("size", "stride", "padding", "dilation"),
    [((3, 3), 2, 1, 1), ((1, 1), 2, 0, 1), ((5, 2), (3, 2), (2, 0), 1), ((2, 3), (2, 1), 1, 2)],
)
def test_windows_that_strides_do_not_divide(size, stride, padding, dilation):
    model = nn.Conv2d(4, 18, size, stride, padding, dilation, groups=2)
    assert_same_gradients(model, torch.randn(2, 4, 9, 8, requires_grad=True))


def test_an_infinity_spreads_no_further_than_its_window():
    x, weights = torch.ones(1, 2, 4, 4), torch.ones(2, 3, 3, 3)
    x[0, 0, 1, 1] = torch.inf
    assert_alike(lambda x, weights: functional.conv_transpose2d(x, weights, stride=2), x, weights)


def test_gradients_cross_the_cuts_of_a_backward_pass(monkeypatch):
    monkeypatch.setattr("fusewright.frontends.torch.gradients.cuts._LEAST_BYTES", 1)

    class Block(nn.Conv2d):
        def forward(self, x):
            return x + super().forward(x).tanh()[:, :, :1] * x.transpose(2, 3)

    model = nn.Sequential(*(Block(4, 4, 3, padding=1) for _ in range(3)))
    x = torch.randn(2, 4, 6, 6, requires_grad=True)
    assert len(fw.explain(model, x).graphs[1].regions) > 2
    assert_same_gradients(model, x)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_upsampling_between_convolutions(mode):
    model = nn.Sequential(
        nn.Conv2d(3, 20, 1), nn.Upsample(scale_factor=1.5, mode=mode), nn.Conv2d(20, 4, 3)
    )
    with torch.no_grad():
        assert_alike(model, torch.randn(2, 3, 6, 7), tolerance=1e-5)
