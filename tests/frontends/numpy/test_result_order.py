"""Memory order decides whether a later `ravel` of a result is a view, so it must be NumPy's."""

import itertools

import numpy as np
import pytest

import fusewright as fw

FUNCTIONS = {
    "triu": lambda x: np.triu(x),
    "take_along_axis": lambda x: np.take_along_axis(x, (x > 0).astype(np.intp), 1),
    "tile once": lambda x: np.tile(x, 1),
    "matmul": lambda x: x @ x.swapaxes(-1, -2),
    "matmul with a vector": lambda x: x @ x[0, 0, 0],
    "dot": lambda x: np.dot(x, x[0, 0, 0]),
}


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[::5])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_lie_as_numpys_do(name, order):
    x = np.random.default_rng(0).integers(-3, 4, (2, 3, 4, 5)).astype(np.float64).transpose(order)
    found, expected = fw.jit(FUNCTIONS[name], strict=True)(x), FUNCTIONS[name](x)
    np.testing.assert_array_equal(found, expected)
    assert found.strides == expected.strides
