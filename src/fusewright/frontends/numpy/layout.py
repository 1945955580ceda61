"""How arrays lie in memory. An order lists the axes from the slowest to the fastest."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fusewright.graph.primitives import Array

Order = tuple[int, ...]
Layout = tuple[Sequence[int], Sequence[int]]  # a shape and its strides


def inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def is_plain(order: Order) -> bool:
    return order == tuple(range(len(order)))


def dense_strides(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return strides


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> Order:
    """Dimensions of 1 stay where they are."""
    long = [axis for axis, size in enumerate(shape) if size != 1]
    moved = iter(sorted(long, key=lambda axis: -abs(strides[axis])))
    return tuple(axis if size == 1 else next(moved) for axis, size in enumerate(shape))


def model(shape: Sequence[int], strides: Sequence[int]) -> Array:
    """A small array that is laid out alike, with which to ask NumPy for the order of a result."""
    small = [2 if size > 1 and step else 1 for size, step in zip(shape, strides, strict=True)]
    order = memory_order(small, strides)
    return np.zeros([small[axis] for axis in order], bool).transpose(inverse(order))


def result_order(operands: Sequence[Layout]) -> Order:
    """The order that a ufunc gives its result."""
    result = np.nditer([*(model(*operand) for operand in operands), None]).operands[-1]
    return memory_order(result.shape, result.strides)


def is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    steps = zip(shape, strides, dense_strides(shape), strict=True)
    return all(size == 1 or step == dense for size, step, dense in steps)


def reshapes_in_place(shape: Sequence[int], strides: Sequence[int], new: Sequence[int]) -> bool:
    """Whether `new` keeps a boundary wherever two neighbouring dimensions do not join up."""
    boundaries = set(dense_strides(new))
    long = [dims for dims in zip(shape, strides, dense_strides(shape), strict=True) if dims[0] != 1]
    return all(
        outer == size * inner or block in boundaries
        for (_, outer, block), (size, inner, _) in itertools.pairwise(long)
    )


def span(array: Array) -> Array:
    """All the memory from the array's lowest element to its highest, as a vector."""
    lowest = array[tuple(slice(None, None, -1 if step < 0 else 1) for step in array.strides)]
    reach = sum((size - 1) * step for size, step in zip(lowest.shape, lowest.strides, strict=True))
    return as_strided(lowest, (reach // array.itemsize + 1,), (array.itemsize,), writeable=False)


def overlaps_itself(array: Array) -> bool:
    """True also where that is merely possible."""
    reach = 0
    for step, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += step * (size - 1)
    return False


def aligned(array: Array) -> Array:
    return array.copy() if array.flags.c_contiguous and not array.flags.aligned else array
