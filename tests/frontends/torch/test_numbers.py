"""Values and types at the edges are eager's."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.frontends.torch.comparing import assert_alike, assert_same_gradients, compiled

EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-40, 88.0, -1e30, math.inf, -math.inf, math.nan]


def pairs(values, dtype=torch.float32):
    return torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).t().contiguous().unbind()


def assert_same_bits(function, *arguments):
    for got, expected in zip(compiled(function)(*arguments), function(*arguments), strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(got.signbit() & (got == 0), expected.signbit() & (got == 0))


def test_exact_operators_at_the_edges():
    def function(a, b):
        roundings = a.floor(), a.ceil(), a.round(), a.trunc(), a.frac(), a.sign(), a.relu()
        return *roundings, a * b + a, a / b, a.copysign(b), a**2, a**0.5, 1 - a, a.nan_to_num()

    assert_same_bits(function, *pairs(EDGES))


def test_other_operators_at_the_edges():
    def function(a, b):
        extremes = a.maximum(b), a.fmin(b), a.clamp(b, b + 1), F.hardtanh(a)
        activations = F.silu(a), F.elu(a), F.softplus(a), F.leaky_relu(a), a.sigmoid()
        return *extremes, *activations, a**b, a.atan2(b), a.logaddexp(b), a**-0.5, a**-2

    assert_alike(function, *pairs(EDGES))


def test_float_quotients_and_remainders():
    values = [0.0, 2.0, -4.0, 0.4, -0.8, 9.0, 0.05, math.inf, math.nan]
    assert_alike(lambda a, b: (a // b, a % b, a.fmod(b)), *pairs(values, torch.float64))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_round_after_each_operator(dtype):
    def function(a, b):
        return (a + b) * b - a, a * 0.3, a / 0.3, a + 0.3, 0.3 - a, a == 0.3, a * b > a

    assert_same_bits(function, torch.randn(500).to(dtype), torch.randn(500).to(dtype))


def test_promotion():
    def function(small, flags, scalar, half):
        numbers = small + 200, small * 2.5, small / 3, flags + flags, flags * 3, flags.sum()
        return *numbers, small + scalar, half * scalar, small > -1.5, small.cumsum(0), -small

    small = torch.arange(0, 250, 10, dtype=torch.uint8)
    assert_alike(function, small, small > 99, torch.tensor(1.5).double(), small.half())


def test_integer_division_by_zero_raises():
    fast = compiled(lambda a, b: (a // b, a % b))
    assert_alike(lambda a, b: (a // b, a % b), *pairs([-7, 7, 2, -1], torch.int32), fast=fast)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(*pairs([-7, 7, 0, -1], torch.int32))


LOOKUPS = {
    "index": lambda table, places: table[places],
    "embedding": lambda table, places: F.embedding(places, table),
    "gather": lambda table, places: table.gather(0, places[:, None]),
    "index_select": lambda table, places: table.index_select(0, places),
    "scatter": lambda table, places: table.scatter(0, places[:, None], 1.0),
    "loss": lambda table, places: F.cross_entropy(table[:2], places),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_raises(name):
    fast, table = compiled(LOOKUPS[name]), torch.randn(5, 5)
    assert_alike(LOOKUPS[name], table, torch.tensor([4, 0]), fast=fast)
    for place in (5, -6, 2**62):
        with pytest.raises(IndexError, match="out of range"):
            fast(table, torch.tensor([0, place]))


def test_a_mask_of_another_shape_raises():
    def function(x, mask):
        x[mask] = 1

    with pytest.raises(IndexError, match="mask"):
        compiled(function, strict=False)(torch.zeros(5, 4), torch.ones(5, 1, dtype=torch.bool))


def test_the_maximum_of_nothing_raises():
    with pytest.raises(RuntimeError, match="empty"):
        compiled(lambda x: x.max())(torch.zeros(0))


def test_scalars_that_eager_refuses_raise():
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(lambda x: torch.full_like(x, 300), strict=False)(torch.ones(3, dtype=torch.int8))
    with pytest.raises(RuntimeError, match="negative power"):
        compiled(lambda x, k: x**k, dynamic=True)(torch.arange(4), -2)


def test_ties_and_nans_among_extremes():
    def function(x):
        pooled = F.max_pool2d(x, 3, 2, 1, return_indices=True)
        return *x.max(1), *x.min(2), x.argmax(), *pooled

    x = torch.randint(0, 3, (2, 9, 11)).float()
    x[0, 2, 3] = x[0, 3, 3] = math.nan
    x[1, :3] = -math.inf
    assert_alike(function, x)


def test_attention_with_masked_rows_and_shared_heads():
    class Attention(torch.nn.Module):
        def forward(self, query, key, mask):
            masked = F.scaled_dot_product_attention(query, key, key * 2, mask, enable_gqa=True)
            return masked + F.scaled_dot_product_attention(query, query, query, is_causal=True)

    query, key = (torch.randn(2, heads, 19, 8, requires_grad=True) for heads in (4, 2))
    mask = torch.rand(2, 1, 19, 19) < 0.7
    mask[0, 0, 3] = False
    assert_same_gradients(Attention(), query, key, mask)


def test_autocast():
    model = torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.GELU(), torch.nn.LayerNorm(40))
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_gradients(model, torch.randn(7, 24), tolerance=5e-2)


def test_deviations_whose_squares_lie_outside_float32():
    x = torch.randn(3, 70) * torch.tensor([[1e-25], [1.0], [1e25]])
    torch.testing.assert_close(compiled(lambda x: x.std(1))(x), x.std(1), rtol=1e-6, atol=0)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_binary_cross_entropy(reduction):
    def loss(x, target, weight):
        return F.binary_cross_entropy(x, target, weight, reduction=reduction)

    x, target, weight = torch.rand(9, 5), torch.rand(9, 5), torch.rand(5)
    x[0, :2] = torch.tensor([0.0, 1.0])
    assert_alike(loss, x, target, weight)
    with pytest.raises(RuntimeError, match="input should be between"):
        compiled(loss)(x + 1, target, weight)
