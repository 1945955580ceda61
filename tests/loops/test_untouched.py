"""Compiled code stores only to the elements that the program writes.

Another thread may be writing the others. Here they lie on pages that cannot be written.
"""

import ctypes
import mmap

import numpy as np
import pytest

import fusewright as fw
from fusewright.graph import control
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Graph, parameter, where
from fusewright.graph.reductions import contract, reduce
from fusewright.graph.views import overwrite, window
from fusewright.reference.interpreter import interpret
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from tests.support.random_graphs import signature_of
from tests.support.systems import on_linux

pytestmark = on_linux


def with_a_read_only_half(values):
    array = np.frombuffer(mmap.mmap(-1, values.nbytes), values.dtype).reshape(values.shape)
    array[...] = values
    half = ctypes.c_void_p(array.ctypes.data + values.nbytes // 2), values.nbytes // 2
    assert ctypes.CDLL(None).mprotect(*half, mmap.PROT_READ) == 0
    return array


def check_with_a_read_only_half(graph, first, *others):
    (expected,) = interpret(graph, [first, *others]).updates
    array = with_a_read_only_half(first)
    compilation = CpuCompilation(graph, signature_of(graph), Options())
    compilation.load(compilation.artefact())(array, *others)
    np.testing.assert_array_equal(array, expected)
    return compilation


@pytest.mark.parametrize("dtype", [DType.float64, DType.float16, DType.uint8, DType.bool])
@pytest.mark.parametrize("step", [1, 2])
def test_a_write_under_masks(dtype, step):
    size, rng = 2 * mmap.PAGESIZE, np.random.default_rng(0)
    x, y = parameter([size], dtype), parameter([size // step], dtype)
    masks = [parameter(y.shape, DType.bool) for _ in range(2)]
    value = where(masks[0], y, where(~masks[1], window(x, [0], y.shape, [step]), y))
    graph = Graph((x, y, *masks), (), ((x, overwrite(x, value, [0], [step])),))
    arrays = [rng.integers(0, 2, node.shape).astype(node.dtype.numpy) for node in graph.inputs]
    for mask in arrays[2:]:
        mask[len(mask) // 2 :] = False
    check_with_a_read_only_half(graph, *arrays)


def test_a_loop_that_walks_some_rows_by_columns():
    rows = mmap.PAGESIZE // 64
    a, outer, inner = (parameter([2 * rows, 8], DType.float64) for _ in range(3))
    j = control.counter(1, 7)
    left, own = (window(inner, [0, k], [rows, 1], [1, 1]) for k in (j, j + 1))
    sweep = control.loop(j, [inner], [outer], [overwrite(inner, left - own, [0, j + 1], [1, 1])])
    (result,) = control.loop(control.counter(0, 9), [outer], [a], sweep)
    graph = Graph((a,), (), ((a, result),))
    compilation = check_with_a_read_only_half(graph, np.random.default_rng(0).random(a.shape))
    assert control.nested_in(compilation.simplified)[0].arguments[-1].shape == (8, 2 * rows)


def test_a_write_to_an_array_whose_old_value_is_still_needed():
    size = mmap.PAGESIZE // 4
    x = parameter([size], DType.float64)
    changed = overwrite(x, window(x, [1], [100], [1]) + 1, [0], [1])
    graph = Graph((x,), (x, changed - x), ((x, changed),))
    check_with_a_read_only_half(graph, np.random.default_rng(0).random(size))


def test_a_loop_over_an_array_whose_old_value_is_still_needed():
    x, own = (parameter([mmap.PAGESIZE // 4], DType.float64) for _ in range(2))
    k = control.counter(0, 100)
    step = overwrite(own, window(own, [k], [1], [1]) + 1, [k + 1], [1])
    (changed,) = control.loop(k, [own], [x], [step])
    graph = Graph((x,), (x,), ((x, changed),))
    check_with_a_read_only_half(graph, np.random.default_rng(0).random(x.shape))


def test_a_write_that_a_check_depends_on():
    x = parameter([mmap.PAGESIZE // 4], DType.float64)
    changed = overwrite(x, window(x, [0], [100], [1]) + 1, [0], [1])
    graph = Graph((x,), (), ((x, changed),), (reduce("min", changed, [0]) < 0,))
    check_with_a_read_only_half(graph, np.random.default_rng(0).random(x.shape))


def test_a_loop_that_a_check_depends_on():
    def look_up(a, table):
        for i in range(100):
            a[i + 1] += a[i] + 1
        return table[int(a[100])]

    fast, zeros = fw.jit(look_up, strict=True), np.zeros(mmap.PAGESIZE // 4)
    assert fast(with_a_read_only_half(zeros), np.arange(200.0)) == 100
    with pytest.raises(IndexError):
        fast(zeros, np.arange(50.0))
    np.testing.assert_array_equal(zeros[:102], [*range(101), 0])


@pytest.mark.parametrize("columns", [1, 20, 64])
def test_a_matrix_product_that_is_written_under_a_mask(columns):
    rows, rng = mmap.PAGESIZE // 4, np.random.default_rng(0)
    shapes = [rows, columns], [rows, 1, 30], [1, columns, 30]
    x, a, b = (parameter(shape, DType.float64) for shape in shapes)
    mask = parameter(x.shape, DType.bool)
    graph = Graph((x, a, b, mask), (), ((x, where(mask, contract(a, b, [2]), x)),))
    arrays = [rng.integers(0, 2, node.shape).astype(node.dtype.numpy) for node in graph.inputs]
    arrays[-1][rows // 2 :] = False
    check_with_a_read_only_half(graph, *arrays)
