"""Gathers, scatters and small windows give NumPy's bits on each processor and thread count."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import fusewright as fw
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import Graph, broadcast_to, parameter
from fusewright.graph.reductions import scatter
from fusewright.graph.views import take, transpose
from fusewright.operators.indexing import take_along
from fusewright.operators.windows import Slide, pool
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from tests.support.processors import RUNNABLE, kernel_of
from tests.support.random_graphs import signature_of

F32, I64 = DType.float32, DType.int64


def schedules_of(inputs, outputs):
    graph = Graph(tuple(inputs), tuple(outputs))
    options = Options(processor="avx512")
    return CpuCompilation(graph, signature_of(graph), options).scheduled.schedules


def assert_on_any_threads(kernel, arguments, expected):
    for threads in (1, 2, 7, 64):
        with fw.num_threads(threads):
            np.testing.assert_array_equal(kernel(*arguments)[0], expected)


@pytest.mark.parametrize("processor", RUNNABLE)
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(3, 700), (1000, 40), (130, 2100)])
def test_rows_get_their_updates_in_order(rows, width, is_open, processor):
    count, rng = 601, np.random.default_rng(rows)
    height, length = (Symbol(0, 0, rows), Symbol(1, 0, count)) if is_open else (rows, count)
    base, at = parameter([height, width], F32), parameter([length], I64)
    updates = parameter([length, width], F32)
    inputs, outputs = [base, at, updates], [scatter("add", base, at, updates, 0)]
    assert schedules_of(inputs, outputs)[-1].blocks >= 8
    x, y = (rng.standard_normal((n, width), np.float32) for n in (rows, count))
    indices = rng.integers(-2, rows + 2, count)
    indices[:2] = np.iinfo(np.int64).min, np.iinfo(np.int64).max
    inside, expected = (indices >= 0) & (indices < rows), x.copy()
    np.add.at(expected, indices[inside], y[inside])
    kernel = kernel_of(inputs, outputs, processor=processor)
    assert_on_any_threads(kernel, (x, indices, y), expected)


def test_the_last_of_transposed_updates_stays():
    base, at, updates = parameter([50, 96], F32), parameter([900], I64), parameter([96, 900], F32)
    kernel = kernel_of(
        [base, at, updates], [scatter(None, base, at, transpose(updates, [1, 0]), 0)]
    )
    rng = np.random.default_rng(0)
    x, y = rng.random((50, 96), np.float32), rng.random((96, 900), np.float32)
    indices, expected = rng.integers(0, 40, 900), x.copy()
    for k, row in enumerate(indices):
        expected[row] = y[:, k]
    assert_on_any_threads(kernel, (x, indices, y), expected)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("repeated", [(), (0,), (2,), (1, 2)], ids=str)
def test_elements_are_taken_and_scattered_along_an_axis(axis, repeated):
    shape, rng = (40, 9, 70), np.random.default_rng(axis)
    taken = tuple(33 if k == axis else n - (k == 1) for k, n in enumerate(shape))
    distinct = tuple(1 if k in repeated else n for k, n in enumerate(taken))
    base, at = parameter(shape, F32), parameter(distinct, I64)
    spread = broadcast_to(at, taken)
    result = scatter("add", base, spread, take_along(base, spread, axis), axis, True)
    x, indices = rng.standard_normal(shape, np.float32), rng.integers(0, shape[axis], distinct)
    places = [*np.indices(taken)]
    places[axis], expected = np.broadcast_to(indices, taken), x.copy()
    np.add.at(expected, tuple(places), x[tuple(places)])
    assert_on_any_threads(kernel_of([base, at], [result]), (x, indices), expected)


@pytest.mark.parametrize("processor", RUNNABLE)
@pytest.mark.parametrize("dtype", [DType.float16, F32, DType.float64, DType.uint8], ids=str)
def test_columns_are_picked_whether_near_or_far(dtype, processor):
    x = parameter([Symbol(0, 0, 500), Symbol(1, 0, 90)], dtype)
    at, rng = parameter([Symbol(2, 0, 100)], I64), np.random.default_rng(0)
    kernel = kernel_of([x, at], [take(x, at, 1)], processor=processor)
    for rows, width, count in (1, 1, 40), (3, 5, 17), (37, 90, 131), (16, 333, 100):
        array = rng.integers(0, 200, (rows, width)).astype(dtype.numpy)
        rising = np.linspace(-1, width, count).astype(np.int64)
        for indices in rising, rising[::-1].copy(), rising // 2, rng.permutation(rising):
            expected = np.take(array, indices, 1, mode="clip")
            np.testing.assert_array_equal(kernel(array, indices)[0], expected)


@pytest.mark.parametrize("processor", RUNNABLE)
@pytest.mark.parametrize(
    ("width", "count"), [(2, 9001), (3, 6000), (8, 2050), (9, 50), (24, 333), (64, 16)]
)
def test_rows_are_gathered_into_columns(width, count, processor):
    table, at = parameter([70, width], F32), parameter([count], I64)
    kernel = kernel_of([table, at], [transpose(take(table, at, 0), [1, 0])], processor=processor)
    rng = np.random.default_rng(width)
    array, indices = rng.random((70, width), np.float32), rng.integers(0, 70, count)
    np.testing.assert_array_equal(kernel(array, indices)[0], array[indices].T)


@pytest.mark.parametrize("processor", RUNNABLE)
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(("size", "step"), [(3, 2), (3, 1), (2, 1), (5, 3)])
def test_windows_that_overlap_lie_one_in_each_lane(size, step, is_open, processor):
    x = parameter([3, 11, Symbol(0, size, 75) if is_open else 75], F32)
    pooled = pool("max", x, [Slide(axis, size, step) for axis in (1, 2)])
    (schedule,) = schedules_of([x], [pooled])
    assert {*schedule.packed} <= {loop.axis for loop in schedule.outer}
    kernel = kernel_of([x], [pooled], processor=processor)
    for width in (size, 20, 75) if is_open else (75,):
        array = np.random.default_rng(width).standard_normal((3, 11, width), np.float32)
        array[1, 4, 1] = np.nan
        windows = sliding_window_view(array, (size, size), (1, 2))[:, ::step, ::step]
        np.testing.assert_array_equal(kernel(array)[0], windows.max((-1, -2)))
