"""What the descriptions' tests do not reach of the shared operators, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.signal
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

from fusewright.errors import GraphError
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Graph, parameter
from fusewright.operators import arithmetic, products, statistics
from fusewright.operators.windows import Slide, convolution
from fusewright.reference.interpreter import interpret

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def evaluate(function, *arrays):
    inputs = tuple(parameter(x.shape, DType.of(x.dtype)) for x in arrays)
    return interpret(Graph(inputs, (function(*inputs),)), arrays).outputs[0]


def whole_numbers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float64)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint8"])
@pytest.mark.parametrize(
    ("ours", "numpy"),
    [(arithmetic.floor_divide, np.floor_divide), (arithmetic.floor_mod, np.remainder)],
)
def test_flooring_division_is_numpy_s_to_the_sign_of_zero(dtype, ours, numpy):
    if "float" in dtype:
        sizes = np.array([0, 0.1, 0.3, 1, 3, 7.5, 1e-7, 6e4, 1e30, np.inf, np.nan])
        x = np.concatenate([sizes, -sizes]).astype(dtype)
    else:
        x = np.arange(256).astype(dtype)
    found, expected = evaluate(ours, x[:, None], x), numpy(x[:, None], x)
    assert_array_equal(found, expected, strict=True)
    assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))


def test_sigmoid_has_its_limits():
    x = np.float16([-np.inf, -12, 0, 12, np.inf])
    assert_array_equal(evaluate(arithmetic.sigmoid, x), scipy.special.expit(x).astype(x.dtype))


def test_the_mean_of_halves_does_not_overflow():
    x = np.full((300, 2), 6e4, np.float16)
    assert_array_equal(evaluate(lambda x: statistics.mean(x, [0]), x), x[0])


@pytest.mark.parametrize(
    "shapes",
    [
        [(3,), (3,)],
        [(3,), (2, 3, 4)],
        [(2, 4, 3), (3,)],
        [(2, 1, 4, 3), (5, 3, 1)],
        [(2, 0), (0, 3)],
    ],
)
def test_matmul(shapes):
    a, b = (whole_numbers(*shape) for shape in shapes)
    assert_array_equal(evaluate(products.matmul, a, b), a @ b, strict=True)


def test_the_summed_axis_does_not_broadcast():
    with pytest.raises(GraphError, match="cannot be multiplied"):
        evaluate(products.matmul, whole_numbers(2, 1), whole_numbers(3, 2))


@pytest.mark.parametrize("labels", ["bij bjk kbi", "iij jkl l", "ijk lmn ", "ijk ijk kji"])
def test_labelled_product(labels):
    left, right, kept = labels.split(" ")
    a, b = whole_numbers(3, 3, 3), whole_numbers(27).reshape(3, 3, 3)
    found = evaluate(lambda a, b: products.labelled_product(a, left, b, right, kept), a, b)
    assert_array_equal(found, np.einsum(f"{left},{right}->{kept}", a, b))


@pytest.mark.parametrize("rank", [1, 3])
def test_convolution_in_other_ranks(rank):
    x, weights = whole_numbers(2, 3, *[5] * rank), whole_numbers(1, 3, *[2] * rank)
    slides = [Slide(2 + k, 2) for k in range(rank)]
    found = evaluate(lambda x, weights: convolution(x, weights, slides), x, weights)
    assert_allclose(found, scipy.signal.correlate(x, weights, "valid", "direct"))
