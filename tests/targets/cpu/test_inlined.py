"""Kernels in a loop's body, whose lengths follow its counter and may be 0."""

import numpy as np
import pytest

from fusewright.graph.control import counter, loop
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import apply, parameter
from fusewright.graph.reductions import reduce
from fusewright.graph.views import overwrite, reshape, window
from tests.support.processors import RUNNABLE, kernel_of


def triangle(a):
    """Row by row, from the row's start and a column's, each of which is one step longer."""
    i, own = counter(0, a.shape[0]), parameter(a.shape, a.dtype)
    row = window(own, [i, 0], [1, i], [1, 1])
    column = reshape(window(a, [0, i], [i, 1], [1, 1]), [1, i])
    terms = row * column
    changed = terms - reduce("max", terms, [1], True) + reduce("add", terms, [1], True)
    own_after = overwrite(own, apply("min", changed, 50), [i, 0], [1, 1])
    return loop(i, [own], [a], [own_after])[0]


@pytest.mark.parametrize("processor", RUNNABLE)
@pytest.mark.parametrize("dtype", [DType.float32, DType.float64, DType.int16], ids=str)
@pytest.mark.parametrize("size", [90, Symbol(0, 0, 40)], ids=["static", "symbolic"])
def test_every_length_from_nothing_on(size, dtype, processor):
    a = parameter([size, size], dtype)
    kernel = kernel_of([a], [triangle(a)], processor=processor)
    for n in [size] if isinstance(size, int) else [0, 1, 700]:
        array = np.random.default_rng(n).integers(-2, 3, (n, n)).astype(dtype.numpy)
        expected = array.copy()
        for i in range(1, n):
            terms = array[i, :i] * array[:i, i]
            expected[i, :i] = np.minimum(terms - terms.max() + terms.sum(), 50)
        np.testing.assert_array_equal(kernel(array)[0], expected)
