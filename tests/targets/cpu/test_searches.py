"""Long searches: "any" and "all" stop early, and an argmax reads its operand once."""

import ctypes
import mmap

import numpy as np
import pytest

import fusewright as fw
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import parameter
from fusewright.graph.reductions import reduce
from fusewright.operators.statistics import arg_extreme
from tests.support.building import compiled
from tests.support.processors import kernel_of
from tests.support.systems import on_linux

LENGTH = 3_000_017


@pytest.mark.parametrize("size", [LENGTH, Symbol(0, 0, LENGTH)], ids=["static", "symbolic"])
@pytest.mark.parametrize("reducer", ["max", "min"])
def test_one_element_anywhere_decides(reducer, size):
    x = parameter([size], DType.bool)
    kernel, rare = kernel_of([x], [reduce(reducer, x, [0])]), reducer == "max"
    for length in [LENGTH] if size == LENGTH else [0, 1, 70, 200_000, LENGTH]:
        array = np.full(length, not rare)
        assert kernel(array)[0] != rare
        places = [0, length - 1, *np.geomspace(1, length, 40).astype(int) - 1] if length else []
        for place in places:
            array[place] = rare
            assert kernel(array)[0] == rare, place
            array[place] = not rare


def test_several_searches_of_rows_stop_only_when_all_are_decided():
    x = parameter([5, 40_000], DType.float32)
    kernel = kernel_of([x], [reduce("max", x > 1, [1]), reduce("min", x > -1, [1])])
    array = np.zeros(x.shape, np.float32)
    array[[0, 1, 2], [0, 0, 39_999]] = 2
    array[[1, 2, 3], [39_999, 0, 20_000]] = -2
    np.testing.assert_array_equal(kernel(array), [(array > 1).any(1), (array > -1).all(1)])


@on_linux
@pytest.mark.parametrize("place", [0, LENGTH // 4])
def test_nothing_is_read_long_after_the_deciding_element(place):
    array = np.frombuffer(mmap.mmap(-1, LENGTH), np.bool_)
    array[place] = True
    middle = LENGTH // 2 // mmap.PAGESIZE * mmap.PAGESIZE
    unreadable = ctypes.c_void_p(array.ctypes.data + middle)
    assert ctypes.CDLL(None).mprotect(unreadable, LENGTH - middle, 0) == 0
    x = parameter([LENGTH], DType.bool)
    with fw.num_threads(1):
        assert kernel_of([x], [reduce("max", x, [0])])(array)[0]


@pytest.mark.parametrize("dtype", [DType.float32, DType.int8], ids=str)
@pytest.mark.parametrize("size", [70_001, Symbol(0, 1, 70_001)], ids=["static", "symbolic"])
def test_the_first_extreme_of_a_long_row(size, dtype):
    x, rng = parameter([3, size], dtype), np.random.default_rng(0)
    kernel = kernel_of([x], [arg_extreme("max", x, 1), arg_extreme("min", x, 1)])
    for length in [size] if isinstance(size, int) else [1, 255, 256, 257, 1000, 70_001]:
        for special in [9, -9, *[np.nan] * dtype.is_float]:
            array = rng.integers(-3, 4, (3, length)).astype(dtype.numpy)
            array[0, rng.integers(0, length, 3)] = array[1, -1] = special
            np.testing.assert_array_equal(kernel(array), [array.argmax(1), array.argmin(1)])


def test_a_long_argmax_reads_its_operand_once():
    x = parameter([LENGTH], DType.float32)
    steps = compiled([x], [arg_extreme("max", x, 0)]).scheduled.program.steps
    assert sum(step.points for step in steps) < 1.01 * LENGTH
