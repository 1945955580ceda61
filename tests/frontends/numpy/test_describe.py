"""`fw.describe` writes what `fw.build` reads back."""

import json

import numpy as np
import pytest

import fusewright as fw
from fusewright.frontends.numpy.trees import leaves
from tests.support.jitting import assert_same, normal


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def stencil(x):
    x[1:-1, 1:-1] += 0.25 * (x[2:, 1:-1] - x[1:-1, :-2])
    return x.sum()


def spaced_write(x):
    y = x * 2
    y[::2, 1::3] = -1
    return y, x


def statistics(x):
    return x.mean(0), x.std(1, ddof=1), x.argmax(1), (x > 0).any(0), x.cumsum(1)


ANY_SHAPE = [
    softmax,
    stencil,
    spaced_write,
    statistics,
    lambda x: (x.T * 2, x.reshape(-1), x[::-1, 1], np.pad(x, 1), np.concatenate([x, -x[:2]])),
    lambda x: (x @ x.T, x @ x[0], np.where(x > 0, x, -np.inf), np.roll(x, 1, 0), x[[2, 0]]),
]
ONE_SHAPE = [
    lambda x: (x.T.reshape(3, 8), x.reshape(2, 3, 4)[:, 1:].T, x.diagonal() * [1, 2, 3, 4]),
    lambda x: [f(x / 4) for f in (np.ceil, np.trunc, np.tan, np.exp2, np.log1p, np.sinh, np.cosh)],
    lambda x: (
        np.arctanh(x / 4),
        np.cbrt(x),
        np.hypot(x, x[0]),
        np.log2(abs(x)),
        x % 0.5,
        x // 0.3,
    ),
    lambda x: (np.einsum("bij,bkj->kbi", *[x.reshape(2, 3, 4)] * 2), x.astype(np.float16) * 2),
]


def round_trip(function, description, x):
    kernel, ours = fw.build(json.dumps(description, allow_nan=False)), x.copy()
    results = [np.asarray(result) for result in leaves(function(x))]
    assert_same((list(kernel(ours)), ours), (results, x))


@pytest.mark.parametrize("function", ANY_SHAPE + ONE_SHAPE)
def test_round_trip(function):
    x = normal(4, 6)
    description = fw.describe(function, x)
    assert_same(x, normal(4, 6))
    round_trip(function, description, x)


@pytest.mark.parametrize("function", ANY_SHAPE)
def test_symbolic_shapes(function):
    description = fw.describe(function, normal(4, 6), also=[(normal(5, 7),)])
    assert description["input_desc"][0][0]["symbolic_shape"] == ["s0", "s1"]
    round_trip(function, description, normal(9, 11))


def test_the_name_follows_the_content_alone():
    name = fw.describe(softmax, normal(4, 6))["op"]
    assert name.startswith("Fused_ReduceMax_Sub_Exp_ReduceSum_RealDiv_")
    assert fw.describe(fw.jit(softmax), normal(4, 6, seed=1))["op"] == name
    assert fw.describe(softmax, normal(4, 7))["op"] != name


def test_numbers_are_inline_and_arrays_are_inputs():
    description = fw.describe(lambda x, k, y: x * k + y, normal(3), 2.5, np.array(1, np.float32))
    assert [group[0]["shape"] for group in description["input_desc"]] == [[3], []]
    assert 2.5 in [
        group[0].get("value") for op in description["op_desc"] for group in op["input_desc"]
    ]


def test_hints():
    stitched = fw.describe(softmax, normal(4, 6), target="cuda")
    assert (stitched["process"], len(stitched["buffer_stitch"]["stitch_op"])) == ("cuda", 2)
    apart = fw.describe(lambda a, b: (a + 1, b.sum(0)), normal(3000), normal(2, 2), target="cuda")
    assert apart["parallel_fusion"]["core_num"] == [3, 1]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (np.sort, "sort"),
        (lambda x: x.astype(int) << 2, "no operator for shl"),
        (lambda x: x * len(x) ** 0.5, "examples"),
    ],
)
def test_what_a_description_cannot_say(function, cause):
    with pytest.raises(fw.FusewrightError, match=cause):
        fw.describe(function, normal(4), also=[(normal(5),)])


@pytest.mark.parametrize("function", [np.sinh, np.cosh])
def test_formulas_overflow_no_earlier_than_their_functions(function):
    x = np.float32([-89.2, -1e-6, 0, 89.2])
    (found,) = fw.build(fw.describe(lambda x: function(x), x))(x)
    np.testing.assert_allclose(found, function(x), rtol=1e-6)
