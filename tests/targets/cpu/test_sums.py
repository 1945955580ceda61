"""Sums are as accurate as NumPy's, and have the same bits on any number of threads."""

import math

import numpy as np
import pytest

import fusewright as fw
from fusewright.compiler import compile_graph
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import Graph, apply, parameter
from fusewright.graph.reductions import reduce
from fusewright.targets.options import Options
from tests.support.processors import RUNNABLE, kernel_of
from tests.support.random_graphs import signature_of

SUMS = [
    ((3_000_001,), (0,)),
    ((130, 20_011), (1,)),
    ((40_003, 70), (0,)),
    ((500_000, 3), (0,)),
    ((33, 5, 10_007), (0, 2)),
]


def summing(array, axes):
    x = parameter(array.shape, DType.of(array.dtype))
    graph = Graph((x,), (reduce("add", x, axes),))
    return compile_graph(graph, signature_of(graph), Options())


@pytest.mark.parametrize(("shape", "axes"), SUMS)
def test_float32_sums_do_not_drift(shape, axes):
    array = np.full(shape, 0.1, np.float32)
    exact = array.sum(axes, np.float64)
    (found,) = summing(array, axes)(array)
    allowed = np.maximum(abs(array.sum(axes) - exact), 2 * np.spacing(np.float32(exact)))
    assert np.all(abs(found - exact) <= allowed)


def test_float64_sums_do_not_drift():
    array = np.full((200, 50_000), 0.1)
    (found,) = summing(array, [1])(array)
    np.testing.assert_allclose(found, math.fsum(array[0]), rtol=4e-16)


@pytest.mark.parametrize(("shape", "axes"), SUMS)
def test_threads_do_not_change_bits(shape, axes):
    array = np.random.default_rng(0).standard_normal(shape, np.float32)
    kernel, results = summing(array, axes), set()
    for threads in (1, 2, 3, 7):
        with fw.num_threads(threads):
            results.add(kernel(array)[0].tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_long_sums_keep_infinities(special):
    array = np.ones(100_000, np.float32)
    array[777] = special
    np.testing.assert_array_equal(summing(array, [0])(array)[0], special)


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_a_total_of_wide_lanes_that_is_both_spread_and_stored(dtype):
    """LLVM miscompiles the last shuffle of this reduction unless it is sealed."""
    array = np.arange(33, dtype=dtype) ** 2
    x = parameter(array.shape, DType.of(array.dtype))
    total = reduce("add", x, [0])
    graph = Graph((x,), (total, x - total))
    found, centred = compile_graph(graph, signature_of(graph), Options())(array)
    assert found == array.sum()
    np.testing.assert_array_equal(centred, array - array.sum())


def test_the_cache_does_not_mix_kernels_scheduled_for_other_sizes():
    """Else the bits of a sum would depend on what an earlier run had compiled."""

    def code(hint):
        x = parameter([Symbol(0, 2, hint), Symbol(1, 2, 1 << 20)], DType.float32)
        graph = Graph((x,), (reduce("add", x, [1]),))
        return compile_graph(graph, signature_of(graph), Options()).binary.code

    assert code(2) != code(4096)


@pytest.mark.parametrize("processor", RUNNABLE)
@pytest.mark.parametrize("hint", [5, 16, 50])
def test_rows_of_any_length_where_short_ones_were_expected(hint, processor):
    x = parameter([Symbol(0, 0, 9999), Symbol(1, 1, hint)], DType.float32)
    powers = apply("exp", x - reduce("max", x, [1], True))
    kernel = kernel_of([x], [powers / reduce("add", powers, [1], True)], processor=processor)
    for length in (1, 4, 5, 8, 9, 16, 17, 50, 64, 65, 1100):
        array = np.random.default_rng(length).standard_normal((37, length), np.float32)
        expected = np.exp(array - array.max(1, keepdims=True))
        np.testing.assert_allclose(kernel(array)[0], expected / expected.sum(1)[:, None], 2e-6)
