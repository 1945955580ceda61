"""Sizes and numbers that change are served by few kernels."""

import math

import numpy as np
import pytest

import fusewright as fw
from tests.support.jitting import assert_same, normal, outcome


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def stencil(x):
    out = np.zeros(x.shape, x.dtype)
    out[1:-1] = x[2:] - x[:-2]
    return out / len(x)


def reshaping(x):
    rows, columns = x.shape
    return (x * 2).reshape(rows * columns)[::2], x.T.reshape(-1, rows).var(0), x[: rows - 1]


def joining(x):
    return np.concatenate([x, np.roll(x, 1, 1)]).argmax(0), np.pad(x, 1), x @ x.T


def strided(x):
    return x.sum(0) + x[0]


@pytest.mark.parametrize("function", [softmax, stencil, reshaping, joining, strided])
def test_many_shapes_take_three_compiles(function, compiles):
    compiled, least = fw.jit(function, strict=True), 1 if function is softmax else 3
    shapes = [(9, 20), (12, 20), *np.random.default_rng(0).integers(least, 30, (60, 2))]
    for rows, columns in shapes:
        x = normal(rows, columns + 3)[:, 3:] if function is strided else normal(rows, columns)
        assert_same(compiled(x), function(x))
    assert len(compiles) <= 3


def test_new_shapes_skip_the_python_unless_it_reads_them(readings):
    compiled = fw.jit(softmax, strict=True)
    for rows in range(2, 40):
        compiled(normal(rows, 8))
    assert len(readings) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a - b).sum(1) / a.shape[0],
        lambda a, b: (a[2:5] * 2, a[-3], a[:, ::2] + 1, b[1:-1] + 1),
        lambda a, b: (a.squeeze() * 2, a[:, :3].reshape(-1), a.T.ravel(), np.diff(a, axis=0)),
        lambda a, b: (a @ b, np.pad(a, 2, "reflect"), np.roll(a, 3, 0), a.diagonal() * 2),
    ],
)
def test_a_kernel_for_some_sizes_is_not_used_where_it_would_be_wrong(function):
    compiled = fw.jit(function)
    steps = [(6, 6, 6), (7, 7, 7), (9, 8, 8), (9, 8, 1), (1, 8, 8), (4, 3, 3), (2, 2, 2), (0, 4, 4)]
    for rows, columns, width in [*steps, (5, 4, 3), (3, 1, 1), (8, 1, 5), *steps]:
        args = normal(rows, columns), normal(width)
        assert_same(outcome(compiled, args), outcome(function, args))


def test_numbers_become_inputs(compiles, readings):
    def function(x, rate, steps):
        decay = math.exp(-rate * steps) if rate > 0 else 1.0
        return np.clip(x * decay + np.sqrt(rate), -rate, steps), steps + 1

    compiled = fw.jit(function, strict=True)
    for steps in range(1, 30):
        args = normal(7), steps / 7, steps
        assert_same(compiled(*args), function(*args))
    assert (len(compiles), len(readings)) == (2, 2)


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x, v: 1 / (x * v), [1.0, 2.0, 0.0, -0.0, math.nan, math.inf, 2, True, 1e300]),
        (lambda x, v: x.astype(np.uint8) + v, [1, 2, 255, 256, -1, 2.5, 2**70]),
        (lambda x, v: (x * -math.inf) ** v, [3.0, 1.5, 0.5, 2.0, -1.0, 0.0]),
        (lambda x, v: x.ravel()[1::v] * x.ravel()[:-1:v].sum(), [1, 2, 3, 5, 40, -1, -2, -5, 0]),
        (lambda x, v: x.sum(v), [0, 1, 0, -1, 2, None, (0, 1)]),
        (lambda x, v: x[v] + x[:v].sum(), [0, 1, 2, 3, -1, 7, -4]),
        (lambda x, v: x * (1 / v if v != 3 else v**0.5), [1, 2, 0, 3, -4]),
        (lambda x, v: [x * k for k in range(v)] + [f"{v}"], [1, 2, 3, 1]),
        (
            lambda x, v: x * v + np.float32(v),
            [np.float64(1), np.float64(2), np.float32(3), np.int8(4)],
        ),
    ],
)
def test_numbers_at_their_edges(function, values):
    compiled = fw.jit(function)
    for value in values * 2:
        args = np.abs(normal(4, 3)), value
        assert_same(outcome(compiled, args), outcome(function, args))
