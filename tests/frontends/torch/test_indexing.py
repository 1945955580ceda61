"""Bags, scatters and pooled places agree with eager, in results, gradients and errors."""

import itertools
import math

import pytest
import torch
from torch.nn import functional as F

from tests.frontends.torch.comparing import assert_alike, compiled

OFFSETS = torch.tensor([0, 0, 1, 4, 4, 23, 40])  # with empty bags at the start, within and last
MODES = "sum", "mean", "max"


def with_gradients(function, *arguments):
    """The results, and the gradients of the floats among the arguments."""
    arguments = [x.detach().requires_grad_(x.is_floating_point()) for x in arguments]
    results = function(*arguments)
    seeds = [torch.arange(y.numel()).view(y.shape).cos().to(y.dtype) for y in results]
    return *results, *torch.autograd.grad(results, [x for x in arguments if x.requires_grad], seeds)


def assert_gradients_alike(function, *arguments, fast=None, tolerance=1e-5):
    got, expected = (with_gradients(f, *arguments) for f in (fast or compiled(function), function))
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_ragged_bags(mode, dynamic):
    def bags(table, indices, offsets):
        cases = itertools.product([None, 2], [False, True])
        return [
            F.embedding_bag(
                indices, table, offsets, mode=mode, padding_idx=p, include_last_offset=last
            )
            for p, last in cases
        ]

    fast, indices = compiled(bags, dynamic), torch.randint(9, (40,))
    indices[0] = 2  # a bag of nothing but padding
    assert_gradients_alike(bags, torch.randn(9, 21), indices, OFFSETS, fast=fast)
    if dynamic:
        indices, offsets = torch.randint(30, (900,)), torch.tensor([0, 700, 701, 900])
        assert_gradients_alike(
            bags, torch.randn(30, 70), indices, offsets, fast=fast, tolerance=1e-4
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("padding", [None, -1])
def test_weighted_bags_of_one_length(padding, dtype):
    def bags(table, weights, indices):
        return [
            F.embedding_bag(
                indices, table, None, mode="sum", per_sample_weights=weights, padding_idx=padding
            )
        ]

    table, weights = torch.randn(90, 33, dtype=dtype), torch.randn(5, 7, dtype=dtype)
    indices = torch.randint(80, 90, (5, 7), dtype=torch.int32)
    assert_gradients_alike(
        bags, table, weights, indices, tolerance=0.1 if dtype.itemsize < 4 else 1e-5
    )


@pytest.mark.parametrize("mode", MODES)
def test_bags_with_special_values_and_ties(mode):
    def bags(table, indices, offsets):
        return [F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=0)]

    values = torch.tensor([math.nan, math.inf, -math.inf, 1, 1, -2])
    table = values[torch.randint(6, (9, 50))]
    assert_gradients_alike(bags, table, torch.randint(9, (40,)), OFFSETS)


@torch.no_grad()
@pytest.mark.parametrize("mode", MODES)
def test_indices_after_the_last_offset_and_no_indices(mode):
    def bags(table, indices, offsets):
        return F.embedding_bag(indices, table, offsets, mode=mode, include_last_offset=True)

    assert_alike(bags, torch.randn(9, 4), torch.randint(9, (45,)), OFFSETS, tolerance=1e-5)
    assert_alike(bags, torch.randn(9, 4), torch.zeros(0, dtype=torch.long), OFFSETS * 0)


@pytest.mark.parametrize(
    ("index", "offsets", "message"),
    [
        (9, [0, 1, 2], "out of range"),
        (-1, [0, 1, 2], "out of range"),
        (0, [1, 1, 2], "offsets"),
        (0, [0, 3, 2], "offsets"),
        (0, [0, 1, 5], "offsets"),
    ],
)
def test_bad_bags_raise(index, offsets, message):
    arguments = torch.tensor([1, 2, index, 3]), torch.randn(9, 4), torch.tensor(offsets)
    with pytest.raises(RuntimeError, match=message):
        compiled(lambda *x: F.embedding_bag(*x))(*arguments)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_scaling_by_frequency_is_left_to_pytorch(mode):
    def bags(table, indices):
        return [F.embedding_bag(indices, table, OFFSETS, mode=mode, scale_grad_by_freq=True)]

    fast = compiled(bags, strict=False)
    assert_gradients_alike(bags, torch.randn(9, 5), torch.randint(9, (40,)), fast=fast)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_few_halves_are_added_in_float32_and_rounded_once(dim):
    x, indices = torch.randn(100, 100).bfloat16(), torch.randint(20, 28, (40,))
    updates = torch.randn(40, 100).bfloat16().movedim(0, dim)
    expected = x.float().index_add(dim, indices, updates.float()).bfloat16()
    assert torch.equal(compiled(torch.index_add)(x, dim, indices, updates), expected)


def test_the_gradient_of_a_table_of_halves_skips_its_padding():
    def embedded(table, indices):
        return [F.embedding(indices, table, padding_idx=3)]

    table, indices = torch.randn(200, 24).bfloat16(), torch.randint(12, (4, 9))
    assert_gradients_alike(embedded, table, indices, tolerance=0.03)


@pytest.mark.parametrize("dynamic", [False, True])
def test_scatters_and_gathers_along_each_axis(dynamic):
    def moved(x, source, indices):
        spread = indices[:, :, :1].expand_as(indices)
        results = [x.scatter_add(k, indices, source) for k in range(3)]
        results += [x.scatter_reduce(1, spread, source, "amax", include_self=False)]
        return [*results, x.gather(1, spread), x.gather(2, indices[:1].expand(5, -1, -1))]

    arguments = torch.randn(5, 7, 40), torch.randn(4, 6, 33), torch.randint(5, (4, 6, 33))
    assert_gradients_alike(moved, *arguments, fast=compiled(moved, dynamic))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pooled_maxima_send_their_gradients_to_eagers_places(layout, dynamic):
    def pooled(x):
        settings = (3, 2, 1), (2, 2, 0), (5, 1, 2), (2, 1, 1, 3)
        return [*(F.max_pool2d(x, *s) for s in settings), F.adaptive_max_pool2d(x, 1)]

    values = torch.tensor([math.nan, math.inf, *[-math.inf] * 6, *[0.0, 1.0, 2.0] * 4])
    x = values[torch.randint(len(values), (2, 18, 12, 34))].contiguous(memory_format=layout)
    assert_gradients_alike(pooled, x, fast=compiled(pooled, dynamic))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_layers_whose_sizes_are_quotients_compile_for_any_size(layout):
    def layers(x):
        halved = F.interpolate(x, scale_factor=(0.5, 1.25), mode="bilinear")
        pairs = torch.stack(x.chunk(2, -1), -1)
        loss = F.smooth_l1_loss(x, x.flip(0))
        return [F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 3), halved, pairs, F.glu(x, 1), loss]

    fast = compiled(layers, dynamic=True)
    for shape in (2, 8, 9, 12), (3, 12, 15, 18):
        x = torch.randn(shape).contiguous(memory_format=layout)
        assert_alike(layers, x, fast=fast, tolerance=1e-4)
        assert_gradients_alike(layers, x, fast=fast, tolerance=1e-4)
