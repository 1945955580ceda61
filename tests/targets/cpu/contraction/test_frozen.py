"""What depends only on frozen inputs is worked out once."""

import numpy as np
import pytest

from fusewright.compiler.frozen import compile_frozen
from fusewright.errors import FusewrightError
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import Graph, apply, parameter, size_value
from fusewright.graph.views import concatenate, transpose
from fusewright.operators.products import matmul
from fusewright.targets.options import Options
from tests.support.random_graphs import guarded, signature_of
from tests.targets.cpu.contraction.cases import Maker


def frozen_kernel(graph, arrays, frozen, options=None):
    prepare, kernel = compile_frozen(graph, signature_of(graph), options or Options(), frozen)
    constants = [guarded(array) for array in prepare(*(arrays[k] for k in sorted(frozen)))]
    return constants, lambda *inputs, **options: kernel(*inputs, *constants, **options)


def whole_numbers(*shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize("seed", range(100, 124))
def test_random_contractions(seed):
    maker = Maker(seed)
    case = maker.convolution() if seed % 2 else maker.product()
    frozen = [{1}, {0}, {1}, {0, 1}, set()][seed % 5]
    case.check(frozen_kernel(case.graph, case.inputs, frozen)[1])


def test_weights_are_folded_and_packed_into_one_copy():
    shapes = (Symbol(0), 96), (192, 96), (192, 1)
    x, weights, scale = inputs = tuple(parameter(shape, DType.float32) for shape in shapes)
    graph = Graph(inputs, (matmul(x, transpose(weights * apply("abs", scale), (1, 0))),))
    x, weights, scale = arrays = whole_numbers((37, 96), *shapes[1:])
    constants, kernel = frozen_kernel(graph, arrays, {1, 2})
    assert [array.size for array in constants] == [weights.size]
    (result,) = kernel(x, np.zeros_like(weights), np.zeros_like(scale))
    np.testing.assert_array_equal(result, x @ (weights * abs(scale)).T)


def test_halves_stay_halves_for_a_few_rows():
    x, weights = inputs = parameter((16, 256), DType.float16), parameter((384, 256), DType.float16)
    graph = Graph(inputs, (matmul(x, transpose(weights, (1, 0))),))
    arrays = [array.astype(np.float16) for array in whole_numbers(x.shape, weights.shape)]
    constants, kernel = frozen_kernel(graph, arrays, {1})
    assert [array.dtype for array in constants] == [np.float16]
    np.testing.assert_array_equal(kernel(*arrays)[0], arrays[0] @ arrays[1].T.astype(np.float32))


def test_results_and_mixed_values_are_made_on_every_call():
    x, weights = inputs = (
        parameter((Symbol(0), 20), DType.float32),
        parameter((30, 20), DType.float32),
    )
    rows = concatenate([weights + 1, x, weights * size_value(x.shape[0], DType.float32)], 0)
    graph = Graph(inputs, (weights * 2, matmul(rows, transpose(weights, (1, 0)))))
    (weights,) = whole_numbers((30, 20))
    _, kernel = frozen_kernel(graph, [None, weights], {1})
    for x in whole_numbers((3, 20), (8, 20)):
        doubled, product = kernel(x, weights)
        np.testing.assert_array_equal(doubled, weights * 2)
        np.testing.assert_array_equal(
            product, np.vstack([weights + 1, x, weights * len(x)]) @ weights.T
        )


def test_an_input_that_changes_cannot_be_frozen():
    x, y = parameter((4,), DType.float32), parameter((Symbol(0),), DType.float32)
    graph = Graph((x, y), (y + 1,), updates=((x, x + 1),))
    for number in (0, 1):
        with pytest.raises(FusewrightError, match=f"x{number} cannot be frozen"):
            compile_frozen(graph, signature_of(graph), Options(), {number})
