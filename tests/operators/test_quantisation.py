"""Quantised operators, compiled, beside their definitions in NumPy."""

import numpy as np
import pytest

from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Contract, Graph, parameter
from fusewright.operators import quantisation as q
from fusewright.operators.products import matmul
from fusewright.operators.windows import Slide, convolution
from fusewright.runtime.kernel import Kernel
from tests.support.building import compiled

RNG = np.random.default_rng(0)
BYTES = [(a, b) for a in (np.int8, np.uint8) for b in (np.int8, np.uint8)]


def traced(function, arrays):
    inputs = tuple(parameter(x.shape, DType.of(x.dtype)) for x in arrays)
    made = function(*inputs)
    return Graph(inputs, made if isinstance(made, tuple) else (made,))


def run(function, *arrays):
    graph = traced(function, arrays)
    results = Kernel(compiled(graph.inputs, graph.outputs).artefact())(*arrays)
    return results if len(results) > 1 else results[0]


def integers(dtype, *shape):
    return np.asarray(RNG.integers(0, 256, shape)).astype(dtype)


def reals(*shape):
    return np.asarray(RNG.uniform(0.5, 2, shape), np.float32)


def test_quantising_rounds_ties_to_even_and_saturates():
    x = np.float32([1, 3, -1, 1e9, -np.inf, np.nan, 7.2])
    scale, zero_point = np.array(2, np.float32), np.array(3, np.int8)
    found = run(lambda *x: q.quantise(*x, DType.int8), x, scale, zero_point)
    assert found.tolist() == [3, 5, 3, 127, -128, -128, 7]


def test_a_range_always_holds_zero():
    values, scale, zero_point = run(q.quantise_by_range, np.float32([-1, 0, 1.55, 0.5]))
    assert (values.tolist(), zero_point) == ([0, 100, 255, 150], 100)
    assert scale == np.float32(2.55) / np.float32(255)
    assert [x.tolist() for x in run(q.quantise_by_range, np.float32([0, 0]))] == [[0, 0], 1, 0]


@pytest.mark.parametrize(("left", "right"), BYTES)
def test_integer_products_are_exact(left, right):
    a, b = integers(left, 2, 19, 70), integers(right, 70, 37)
    zero_points = integers(left, 19, 1), integers(right, 37)
    found = run(lambda a, b, p, r: matmul(q.centred(a, p), q.centred(b, r)), a, b, *zero_points)
    expected = (a.astype(np.int32) - zero_points[0]) @ (b.astype(np.int32) - zero_points[1])
    np.testing.assert_array_equal(found, expected)


def test_a_dequantised_convolution_multiplies_integers_and_pads_with_zeros():
    def function(x, x_scale, x_zero, w, w_scale, w_zero):
        weights = q.dequantise(w, *(q.along_axis(y, w.shape, 0) for y in (w_scale, w_zero)))
        slides = [Slide(axis, 3, before=1, after=1) for axis in (2, 3)]
        return convolution(q.dequantise(x, x_scale, x_zero), weights, slides)

    x, x_scale, x_zero = image = integers(np.uint8, 1, 8, 6, 6), reals(), integers(np.uint8)
    w, w_scale, w_zero = weights = integers(np.int8, 20, 8, 3, 3), reals(20), integers(np.int8, 20)
    nodes = traced(function, image + weights).nodes()
    assert [node.dtype for node in nodes if isinstance(node, Contract)] == [DType.int32]
    padded = np.pad(x.astype(float) - x_zero, [(0, 0), (0, 0), (1, 1), (1, 1)]) * x_scale
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    expected = np.einsum("nchwij,jico->nohw", windows, (w.T.astype(float) - w_zero) * w_scale)
    np.testing.assert_allclose(run(function, *image, *weights), expected, rtol=1e-6)


def test_scales_that_vary_along_the_sum_stay_inside_it():
    a, b, scale = integers(np.uint8, 5, 40), integers(np.uint8, 40, 9), reals(40)
    found = run(
        lambda a, b, s: matmul(q.dequantise(a, s), q.dequantise(b, q.along_axis(s, b.shape, 0))),
        *(a, b, scale),
    )
    np.testing.assert_allclose(found, (a * scale) @ (b * scale[:, None]), rtol=1e-5)


def test_signed_fields_are_unpacked_lowest_first():
    found = run(lambda x: q.unpack(x, 4, 3, is_signed=True), np.uint8([[0x8F, 0x27]]))
    assert found.tolist() == [[-1, -8, 7]]


@pytest.mark.parametrize(("rows", "depth"), [(1, 96), (3, 90), (40, 96)])
@pytest.mark.parametrize("zero_points", [None, "packed", "real"])
def test_packed_weights(rows, depth, zero_points):
    def nibbles(x):
        return np.stack([x & 15, x >> 4], -1).reshape(21, -1).astype(float)

    x, packed, scales = reals(rows, depth), integers(np.uint8, 21, 3, 16), reals(21, 3)
    given = {None: [], "packed": [integers(np.uint8, 21, 2)], "real": [reals(21, 3)]}[zero_points]
    middle = nibbles(given[0])[:, :3] if zero_points == "packed" else given[0] if given else 8
    weights = (nibbles(packed).reshape(21, 3, 32).T - np.transpose(middle)) * scales.T
    expected = x @ weights.T.reshape(21, -1)[:, :depth].T
    np.testing.assert_allclose(run(q.packed_matmul, x, packed, scales, *given), expected, atol=1e-3)
