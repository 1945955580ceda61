"""Hybrid functions give what they give as Python."""
# ruff: noqa: F821

import numpy as np
import pytest

import fusewright as fw
from fusewright.frontends.description import read_description
from fusewright.graph.control import Nested
from fusewright.graph.nodes import Contract
from tests.support.describing import Writer
from tests.support.hybrid_functions import described, in_python, source_of
from tests.support.random_graphs import guarded

RNG = np.random.default_rng(0)


def floats(*shape, dtype=np.float32):
    return RNG.uniform(-2, 2, shape).astype(dtype)


def integers(*shape, below=9, dtype=np.int32):
    return RNG.integers(0, below, shape).astype(dtype)


def matmul(a, b):
    """A docstring."""
    c = output_tensor((a.shape[0], b.shape[1]), a.dtype)
    with block_realize(c):
        for i in parallel(a.shape[0]):
            for j in vectorize(b.shape[1]):
                c[i, j] = 0.0
                for k in reduce(len(b)):
                    c[i, j] = c[i, j] + a[i, k] * b[k][j]
    return c


def softmax(x):
    rows, columns = x.shape
    y, sums = output_tensor(x.shape, x.dtype), output_tensor((rows,), x.dtype)
    for i in range(rows):
        row = allocate((columns,), x.dtype, "local")
        top, total = x[i, 0], 0
        for j in range(columns):
            top = max(top, x[i, j])
        for j in range(columns):
            row[j] = exp(x[i, j] - top)
            total += row[j]
        for j in range(columns):
            y[i, j] = row[j] / total
        sums[i] = total
    return y, sums


def stencil(x):
    y = output_tensor(x.shape, x.dtype)
    for i, j in grid(x.shape):
        left = x[i, j - 1] if j > 0 else 0
        if i + 1 < x.shape[0] and j % 2 == 0:
            y[i, j] = left + x[i + 1, j]
        elif -1 < x[i, j] < 1:
            y[i, j] = -left
    return y


def histogram(bins, weights):
    counts = output_tensor((9,), "int32")
    sums = output_tensor((9,), weights.dtype)
    for i in range(len(bins)):
        if weights[i] > -1:
            counts[bins[i]] += 1
        sums[bins[i]] = sums[bins[i]] - weights[i]
    return counts, sums


def functions(x, n):
    y = output_tensor((len(x), 6), x.dtype)
    for i in range(len(x)):
        v = x[i]
        y[i, 0] = sign(v) + floor(v) + ceil(v) + trunc(v) + round(v) + v // 0.75 + v % 0.75
        y[i, 1] = sqrt(abs(v)) + rsqrt(v * v + 1) + exp(v) + expm1(v) + log(v + 3)
        y[i, 2] = sigmoid(v) + tanh(v) + erf(v) + sin(v) + cos(v) + atan(v) + atan2(v, 2)
        y[i, 3] = power(v + 3, 1.5) + v**2 + min(v, 0.5, n[i]) + int(v * 3) + n[i] / 4
        y[i, 4] = popcount(n[i]) + ceil_div(n[i], 4) + (n[i] - 5) // 2 + (n[i] << 2 ^ 5) % -3
        y[i, 5] = (isnan(v) or isinf(v) or not isfinite(v)) + float32(n[i] in (1, 2)) + 2**-1
    return y


def recurrence(x):
    y = output_tensor(x.shape, x.dtype)
    for t in range(1, x.shape[0]):
        for j in range(x.shape[1]):
            y[t, j] = tanh(y[t - 1, j] * 0.5 + x[t, j]) + j
    return y


def solve_triangular(a, b):
    for i in range(b.shape[0]):
        for j in range(i):
            for k in range(b.shape[1]):
                b[i, k] = b[i, k] - a[i, j] * b[j, k] / 16
    return b


def sort_rows(x):
    for row in range(x.shape[0]):
        for end in range(x.shape[1] - 1, 0, -1):
            for j in range(end):
                if x[row, j] > x[row, j + 1]:
                    x[row, j], x[row, j + 1] = x[row, j + 1], x[row, j]
    return x


def first_maximum(x):
    places = output_tensor((x.shape[0],), "int64")
    for i in range(x.shape[0]):
        best = x[i, 0]
        place = 0
        for j in range(1, x.shape[1]):
            if x[i, j] > best:
                best, place = x[i, j], j
        places[i] = place
    return places


def ragged(lengths, x):
    y = output_tensor(lengths.shape, x.dtype)
    for i in range(len(lengths)):
        seen = allocate((9,), "int32")
        for j in range(lengths[i], 0, -2):
            seen[j] = seen[j] + seen[j - 1] + 1
            y[i] += x[j] * seen[j]
    return y


def flattened(x):
    width = x.shape[-1]
    y = output_tensor((x.shape[0] * width,), x.dtype)
    for at in grid(x.shape):
        y[at[0] * width + at[1]] = x[at]
    return y


def last_positive(x):
    y = output_tensor(x.shape, x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            if x[i, j] > 0 or i + j == 0:
                last = x[i, j]
            y[i, j] = last
    for i in range(x.shape[0]):
        if x[i, 0] > 1:
            last = 7
        else:
            y[i, 1] += last
    return y


CASES = {
    matmul: (floats(7, 19), floats(19, 11)),
    softmax: (floats(6, 37),),
    stencil: (floats(6, 21),),
    histogram: (integers(50), floats(50)),
    functions: (floats(21, dtype=np.float64), integers(21)),
    recurrence: (floats(5, 43),),
    solve_triangular: (floats(6, 6), floats(6, 10)),
    sort_rows: (floats(5, 9, dtype=np.float16),),
    first_maximum: (integers(7, 12, dtype=np.uint8),),
    ragged: (integers(13), floats(9)),
    flattened: (floats(4, 5) > 0,),
    last_positive: (floats(6, 9),),
}


def calls(function):
    inputs = [x.copy() for x in CASES[function]]
    graph = read_description(described(function, inputs, in_python(function, *inputs))).graph
    nodes = graph.nodes()
    return [node for node in nodes if isinstance(node, Nested | Contract)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_function(build, function, dynamic):
    inputs, changed = ([guarded(x) for x in CASES[function]] for _ in range(2))
    expected = in_python(function, *changed)
    results = build(described(function, inputs, expected, dynamic))(*inputs)
    for found, wanted in zip((*results, *inputs), (*expected, *changed), strict=True):
        assert found.dtype == wanted.dtype
        np.testing.assert_allclose(found.astype(float), wanted.astype(float), 2e-5, 2e-5)


def test_maps_and_reductions_become_ordinary_nodes():
    assert [type(node) for node in calls(matmul)] == [Contract]
    assert not any(map(calls, (softmax, stencil, histogram, flattened, functions, first_maximum)))


@pytest.mark.parametrize("function, points", [(sort_rows, 5), (ragged, 13)])
def test_independent_loops_run_in_parallel(function, points):
    (loop,) = calls(function)
    assert loop.is_parallel and loop.counter.most + 1 == points


def test_threads_give_the_same_bits():
    x = floats(50, 3001)
    kernel = fw.build(described(recurrence, [x], [x]))
    with fw.num_threads(1):
        (alone,) = kernel(x)
    with fw.num_threads(3):
        np.testing.assert_array_equal(kernel(x)[0], alone)


@pytest.mark.parametrize("is_serial", [False, True])
def test_indices_from_data_never_leave_the_arrays(build, is_serial):
    source = f"""def f(x, at):
        y, z = output_tensor(at.shape, x.dtype), output_tensor(x.shape, x.dtype)
        for i in range(len(at)):
            y[i] = x[at[i], 1] + x[0, at[i]]
            z[at[i], 0] {"=" if is_serial else "+="} i + 1
        return y, z"""
    x, at = guarded(floats(3, 2)), guarded(np.int64([-1, 2, 3, 2**63 - 1, -(2**63), 2**62 + 1, 0]))
    y, z = build(described(source, [x, at], [floats(7), x]))(x, at)
    np.testing.assert_array_equal(y, [0, x[2, 1], 0, 0, 0, 0, x[0, 1] + x[0, 0]])
    np.testing.assert_array_equal(z, [[7, 0], [0, 0], [2, 0]])


def test_an_index_that_overflows_is_checked_as_it_wraps(build):
    source = """def f(x):
        y = output_tensor(x.shape, x.dtype)
        for i in range(len(x)):
            y[i] = x[min(i * 4611686018427387904, 3)]
        return y"""
    x = guarded(floats(4))
    np.testing.assert_array_equal(build(described(source, [x], [x]))(x)[0], [x[0], x[3], 0, 0])


def test_open_sizes_may_disagree_or_be_zero(build):
    d = Writer()
    a, b = d.input(["m", "k"]), d.input(["j", "n"])
    product = d.op("Custom", a, b, shape=["m", "n"], func_source_str=source_of(matmul))
    kernel = build(d.finish(product))
    for m, k, j, n in [(3, 2, 5, 4), (3, 0, 2, 4), (0, 2, 2, 3), (2, 3, 0, 2)]:
        a, b = floats(m, k), floats(j, n)
        np.testing.assert_allclose(kernel(guarded(a), guarded(b))[0], a[:, :j] @ b[:k], 1e-5, 1e-6)


def step(weights, gradient, rate, scales, mode="plain"):
    norm = output_tensor((1,), weights.dtype)
    for i in const_range(len(weights)):
        if mode == "plain":
            weights[i] -= rate * gradient[i] * scales[i]
        norm[0] += gradient[i] * gradient[i]
    return norm, weights


def test_attributes_and_an_output_that_lives_in_an_input(build):
    weights, gradient = floats(3), floats(3)
    settings = {"rate": 0.5, "scales": [1, 2, 4]}
    norm, expected = in_python(step, weights.copy(), gradient, **settings)
    more = {"attr_names": ["scales", "rate"], "inplace_assign_output": "0 -1 1 0"}
    kernel = build(described(step, [weights, gradient], [norm, weights], **settings, **more))
    results = kernel(weights, gradient)
    assert results[1] is weights
    np.testing.assert_allclose(weights, expected, 1e-6)
    np.testing.assert_allclose(results[0], norm, 1e-6)


def test_one_tensor_as_two_parameters_and_readers_before_and_after(build):
    source = """def f(a, b):
        for i in range(1, len(a)):
            a[i] = b[i - 1] + b[i]
        return b"""
    d = Writer()
    x = d.input([5])
    before = d.op("Neg", x)
    sums = d.op("Custom", x, x, func_source_str=source)
    values = np.float32([1, 2, 3, 4, 5])
    results = build(d.finish(before, sums, d.op("Neg", x)))(values)
    np.testing.assert_array_equal(values, [1, 3, 6, 10, 15])
    np.testing.assert_array_equal(results, [[-1, -2, -3, -4, -5], values, -values])
