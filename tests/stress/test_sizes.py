import gc

import numpy as np
import pytest

import fusewright as fw
from fusewright.compiler import compile_graph
from fusewright.errors import ArgumentError
from fusewright.graph import nodes, reductions, views
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol
from fusewright.runtime import cache
from fusewright.system.host import SYSTEM
from fusewright.targets.options import Options
from tests.runtime.handmade import resident_bytes
from tests.stress.strain import SCALE, X, in_own_process, scaled_sums
from tests.support.describing import Writer
from tests.support.random_graphs import signature_of

ROWS, COLUMNS = 2**16 + 3, 2**15 + 5
FLAT = 1 << 20  # bytes


@pytest.mark.slow
@pytest.mark.skipif(SYSTEM.usable_memory() < 8 << 30, reason="its results take 2 GiB")
@pytest.mark.parametrize("shape", [(ROWS, COLUMNS), ("rows", "columns")])
def test_more_elements_than_an_int32_counts(shape):
    def run(name, **attributes):
        d = Writer()
        return fw.build(d.finish(d.op(name, d.input(shape, "int8"), **attributes)))(x)[0]

    x, rng = np.zeros((ROWS, COLUMNS), np.int8), np.random.default_rng(0)
    rows = np.r_[0, ROWS // 2, ROWS - 20 : ROWS]  # 2^31 lies among the last ones
    x[rows] = rng.integers(1, 100, (len(rows), COLUMNS))
    x[-1, -2] = 111
    for name, attributes, rows_of, expected in [
        ("Neg", {}, lambda y: y[rows], -x[rows]),
        ("Transpose", {"shape": shape[::-1], "perm": [1, 0]}, lambda y: y[:, rows].T, x[rows]),
        ("ReduceMax", {"shape": shape[:1], "axis": [1]}, lambda y: y[rows], x[rows].max(1)),
        ("ReduceMax", {"shape": shape[1:], "axis": [0]}, lambda y: y, x[rows].max(0)),
        ("ReduceMax", {"shape": [1], "axis": [0, 1]}, lambda y: y, np.int8([111])),
    ]:
        result = run(name, **attributes)
        np.testing.assert_array_equal(rows_of(result), expected)
        assert np.count_nonzero(result) == expected.size
        del result


@pytest.mark.parametrize(
    ("finish", "options"),
    [
        (lambda y: y, Options()),
        (lambda y: views.reshape(y, [y.size]), Options()),
        (lambda y: reductions.reduce("max", y, [0, 1], False), Options()),
        (lambda y: reductions.reduce("max", y, [0, 1], False), Options(fuse=False)),
    ],
    ids=["result", "dimension", "loop", "scratch"],
)
def test_sizes_that_overflow_are_refused(finish, options):
    empty = [nodes.parameter((0, Symbol(k)), DType.int8) for k in range(2)]
    a, b = (reductions.reduce("add", x, [0], True) for x in empty)
    outer = nodes.apply("add", views.transpose(a, [1, 0]), b)
    graph = nodes.Graph(tuple(empty), (finish(outer),))
    kernel = compile_graph(graph, signature_of(graph), options)
    assert not kernel(np.empty((0, 3), np.int8), np.empty((0, 5), np.int8))[0].any()
    for sizes in [(2**32, 2**32), (2**32 + 1, 2**32), (2**62, 4)]:
        with pytest.raises(ArgumentError, match="overflow"):
            kernel(*(np.empty((0, size), np.int8) for size in sizes))


def growth(action, warm_ups, count):
    """Bytes that stay after `count` more actions."""
    marks = []
    for numbers in (range(warm_ups), range(warm_ups, warm_ups + count)):
        for number in numbers:
            action(number)
        gc.collect()
        marks.append(resident_bytes())
    return marks[1] - marks[0]


def compile_and_drop():
    def build(number):
        d = Writer()
        (result,) = fw.build(d.finish(d.op("Add", d.input([1], "int32"), number)))(np.int32([1]))
        assert result == number + 1

    cache.MEMORY_ENTRIES = 16
    print(growth(build, 60, 200 * SCALE))


def test_memory_is_flat_over_kernels_that_are_compiled_and_dropped(tmp_path):
    assert int(*in_own_process(compile_and_drop, tmp_path)) < FLAT


def call_and_drop():
    kernel, jitted = fw.build(scaled_sums(2)), fw.jit(lambda x, k: (x * k).sum(1), strict=True)
    strided = np.asfortranarray(X)
    print(growth(lambda _: kernel(X), 1000, 100_000 * SCALE))
    print(growth(lambda _: kernel(strided), 1000, 10_000 * SCALE))
    print(growth(lambda k: jitted(X, k / 2), 1000, 100_000 * SCALE))


def test_memory_is_flat_over_direct_copied_and_jitted_calls(tmp_path):
    assert max(map(int, in_own_process(call_and_drop, tmp_path))) < FLAT
