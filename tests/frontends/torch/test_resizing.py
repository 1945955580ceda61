"""`interpolate`, `grid_sample` and transposed convolutions agree with eager, gradients included."""

import random

import pytest
import torch
from torch.nn import functional as F

import fusewright as fw
from tests.frontends.torch.comparing import assert_alike, assert_same_gradients, compiled

MODES = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return y, *torch.autograd.grad(y, x, torch.arange(y.numel()).view(y.shape).cos())


@pytest.mark.parametrize("seed", range(3))
def test_random_resizings_and_their_gradients(seed):
    rng, cases = random.Random(seed), []
    for _ in range(6):
        rank = rng.choice([1, 1, 2, 2, 3])
        mode = rng.choice(["nearest", "nearest-exact", *MODES[rank] * 2])
        options = {"mode": mode, "align_corners": None if "near" in mode else rng.random() < 0.4}
        if rng.random() < 0.5:
            options["size"] = [rng.choice([1, 2, 7, 12, 23]) for _ in range(rank)]
        else:
            options["scale_factor"] = [rng.choice([0.4, 1.5, 2.0, 3.0, 3.7]) for _ in range(rank)]
        cases.append(([rng.randint(3, 6) for _ in range(rank)], options))

    def resized(x):
        parts = [
            F.interpolate(x[(..., *map(slice, n))][:, :, *[0] * (3 - len(n))], **o)
            for n, o in cases
        ]
        return torch.cat([part.flatten() for part in parts])

    x = torch.randn(2, 2, 6, 6, 6)
    got, expected = with_gradient(compiled(resized), x), with_gradient(resized, x)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scale_that_leaves_a_length_unchanged_or_doubled(dynamic):
    def resized(x):
        modes = "nearest", "nearest-exact", "bilinear", "bicubic"
        parts = [F.interpolate(x, scale_factor=s, mode=m) for s in (1.2, 2.2) for m in modes]
        return torch.cat([part.flatten() for part in parts])

    fast = compiled(resized, dynamic, strict=False)
    for shape in [(2, 2, 3, 4), (2, 2, 4, 200)][: 2 - dynamic]:
        x = torch.randn(shape)
        torch.testing.assert_close(with_gradient(fast, x), with_gradient(resized, x))
        torch.testing.assert_close(fast(x), resized(x))


def test_resizing_compiles_once_for_all_sizes():
    def resized(x):
        return F.interpolate(F.interpolate(x, scale_factor=2), (5, 9), mode="bilinear")

    fast = compiled(resized, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in (2, 3, 4, 7), (3, 2, 11, 6):
            x = torch.randn(shape)
            torch.testing.assert_close(with_gradient(fast, x), with_gradient(resized, x))


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample(mode):
    def sampled(x, grid):
        paddings = "zeros", "border", "reflection"
        return [F.grid_sample(x, grid, mode, p, flag) for p in paddings for flag in (False, True)]

    assert_alike(sampled, torch.randn(2, 3, 5, 4), torch.randn(2, 4, 6, 2) * 1.5, tolerance=1e-4)


def test_infinity_stays_in_its_window_of_a_strided_and_dilated_transposed_convolution():
    def spread(x, w):
        settings = (2, 2, 0), (2, 3, 1), (4, 6, 3), (3, 2, 2)
        lines = [
            F.conv_transpose1d(x[:, :, 1], w[:, :, 1], None, s, p, dilation=d)
            for s, d, p in settings
        ]
        return *lines, F.conv_transpose2d(x, w, stride=(2, 3), padding=1, dilation=2)

    x = torch.randn(1, 2, 3, 5)
    x[0, 0, 1, 2] = torch.inf
    assert_alike(spread, x, torch.randn(2, 2, 2, 3))


def test_an_infinite_weight_reaches_only_where_its_tap_does():
    def spread(x, w):
        return F.conv_transpose2d(x, w, None, (2, 1), (0, 1), (1, 0), groups=2, dilation=(1, 2))

    x, w = torch.rand(2, 4, 3, 5) + 1, torch.randn(4, 2, 3, 2)
    fast = compiled(spread)
    assert_alike(spread, x, w, fast=fast)
    w[0, 1, 0, 0], w[3, 0, 2, 1] = torch.inf, torch.nan
    assert_alike(spread, x, w, fast=fast)


def test_an_infinite_weight_reaches_only_its_part_of_a_convolutions_gradient():
    w = torch.randn(3, 2, 3, 3)
    w[0, 1, 0, 0] = torch.inf

    def gradient(convolve):
        x = torch.ones(1, 2, 5, 5, requires_grad=True)
        return torch.autograd.grad(convolve(x, w).sum(), x)

    torch.testing.assert_close(gradient(compiled(lambda x, w: F.conv2d(x, w))), gradient(F.conv2d))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(4, 4), (4, 8)])
def test_infinity_spreads_as_in_eager_along_an_axis_that_keeps_its_length(mode, size):
    def resized(x):
        return F.interpolate(x, size, mode=mode)

    def with_infinite_gradient(resize):
        x, gradient = torch.ones(1, 1, 4, 4), torch.ones(1, 1, *size)
        x[0, 0, 1, 1] = gradient[0, 0, 2, 2] = torch.inf
        y = resize(x.requires_grad_())
        return y, torch.autograd.grad(y, x, gradient)[0].isfinite()

    got, expected = map(with_infinite_gradient, (compiled(resized), resized))
    torch.testing.assert_close(got, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("mode", "padding", "align_corners", "shape"),
    [
        ("bilinear", "zeros", False, (2, 3, 4, 5)),
        ("bilinear", "reflection", True, (2, 3, 1, 5)),
        ("bilinear", "reflection", False, (1, 2, 3, 4, 2)),
        ("bilinear", "border", False, (2, 3, 4, 5)),
        ("nearest", "zeros", True, (2, 3, 4, 5)),
    ],
)
def test_the_gradients_of_grid_sample(mode, padding, align_corners, shape):
    class Sample(torch.nn.Module):
        def forward(self, x, grid):
            return F.grid_sample(x, grid, mode, padding, align_corners)

    grid = torch.randn(shape[0], *[4] * (len(shape) - 2), len(shape) - 2) * 1.5
    assert_same_gradients(Sample(), torch.randn(shape).requires_grad_(), grid.requires_grad_())


@pytest.mark.parametrize(("size", "padding", "stride"), [(3, 1, 1), ((3, 2), (2, 0), (2, 3))])
def test_fold(size, padding, stride):
    def function(x):
        columns = F.unfold(x, size, 1, padding, stride).sin()
        return F.fold(columns, x.shape[-2:], size, 1, padding, stride)

    fast = compiled(function, dynamic=stride == 1)
    for shape in ((2, 3, 7, 8), (4, 9, 6)):
        assert_alike(function, torch.randn(shape), fast=fast)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
def test_each_reader_passes_its_gradient_back_at_any_pair_of_lengths(mode):
    corners = [False, True] if mode == "linear" else [None]

    def resized(x, like):
        parts = [F.interpolate(x, like.shape[0], mode=mode, align_corners=c) for c in corners]
        return torch.cat(parts)

    fast, rng = compiled(resized, dynamic=True), random.Random(0)
    pairs = [(56, 75), (7, 21), (75, 56), (2, 90), (90, 2), (33, 33), (1000, 3001)]
    for old, new in pairs + [(rng.randint(2, 60), rng.randint(2, 200)) for _ in range(60)]:
        x, like = torch.randn(3, 4, old), torch.empty(new)
        got, expected = (with_gradient(lambda x: f(x, like), x) for f in (fast, resized))  # noqa: B023
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("channels", [1, 3, 20])
def test_a_large_warp_and_both_its_gradients(channels):
    def warped(x):
        return F.grid_sample(x[:, 2:], x[:, :2].permute(0, 2, 3, 1), align_corners=False)

    x = torch.randn(2, 2 + channels, 100, 90)
    x[0, :2, 0, :4] = torch.tensor([1e7, -1e7, 1e30, -1e30])
    got, expected = with_gradient(compiled(warped), x), with_gradient(warped, x)
    torch.testing.assert_close(got, expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_doubles_find_the_nearest_element_that_eager_finds(layout, dynamic):
    def resized(x):
        modes = "nearest", "nearest-exact"
        return [F.interpolate(x, scale_factor=s, mode=m) for m in modes for s in (2.7, 3.0, 0.5)]

    x = torch.randn(2, 4, 64, 75, dtype=torch.float64).contiguous(memory_format=layout)
    assert_alike(resized, x, fast=compiled(resized, dynamic, strict=False), tolerance=0)


def test_an_axis_that_outgrows_float32_is_left_to_pytorch():
    def resized(x):
        return F.interpolate(x, 3 * x.shape[2] - 1, mode="nearest-exact")

    fast = compiled(resized, dynamic=True, strict=False)
    for length in (50, 3_000_001):
        x = torch.randn(1, 1, length)
        torch.testing.assert_close(with_gradient(fast, x), with_gradient(resized, x))


def test_large_images_that_lie_channels_last_are_resized_in_one_pass():
    def resized(x):
        return F.interpolate(x, (131, 150), mode="bilinear")

    x = torch.randn(4, 21, 100, 90).contiguous(memory_format=torch.channels_last)
    got, expected = with_gradient(compiled(resized), x), with_gradient(resized, x)
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
    assert sum(kernel.bytes_moved > x.nbytes for kernel in fw.explain(resized, x).kernels) == 1
