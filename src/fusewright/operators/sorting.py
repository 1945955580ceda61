"""Sorting, and the positions of what is true, along the last axis."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.graph.control import counter, loop
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size
from fusewright.graph.nodes import (
    Node,
    apply,
    bitcast,
    cast,
    constant,
    iota,
    parameter,
    size_value,
    where,
)
from fusewright.graph.reductions import scan, scatter
from fusewright.graph.views import take
from fusewright.operators.arithmetic import equal, isnan, widen
from fusewright.operators.indexing import position_type


def sort_key(x: Node) -> Node:
    """Integers that are in x's order. NaN is greatest, and both zeros are alike."""
    if not x.dtype.is_float:
        return cast(x, DType.uint8) if x.dtype is DType.bool else x
    x = widen(x) + 0.0
    bits = bitcast(x, DType[f"int{x.dtype.bits}"])
    greatest = bits.dtype.limits[1]
    return where(isnan(x), greatest, where(bits < 0, bits ^ greatest, bits))


def sorting_order(keys: Sequence[Node], depth: int = 0) -> Node:
    """The int64 positions that sort by the first integer key, then by the next, and so on.

    It is a bitonic network whose comparisons all point one way, which works for any length.
    Equal elements keep their order. `depth` counts the loops around it.
    """
    length = keys[0].shape[-1]
    kind = position_type(2 * length)
    first = [*keys, iota(keys[0].shape, -1, kind)]
    rows = [parameter(x.shape, x.dtype) for x in first]
    goes_on, block, distance = (parameter((), dtype) for dtype in (DType.bool, kind, kind))
    # The first round for a size of block mirrors it, and the others halve the distance.
    is_first, own, end = equal(distance, 0), iota([length], 0, kind), size_value(length, kind)
    partner = own ^ where(is_first, block - 1, distance)
    others = [take(row, partner, -1) for row in rows]
    is_less = others[-1] < rows[-1]
    for other, row in zip(others[-2::-1], rows[-2::-1], strict=True):
        is_less = where(equal(other, row), is_less, other < row)
    swaps = (partner < end) & equal(is_less, partner > own)
    next_distance = where(is_first, apply("shr", block, 2), apply("shr", distance, 1))
    next_block = where(equal(next_distance, 0), block * 2, block)
    following = [apply("shr", next_block, 1) < end, next_block, next_distance]
    following += [where(swaps, other, row) for other, row in zip(others, rows, strict=True)]
    initial = [end > 1, constant(2, kind), constant(0, kind), *first]
    carried = [goes_on, block, distance, *rows]
    results = loop(counter(depth, None), carried, initial, following, is_conditional=True)
    return cast(results[-1], DType.int64)


def true_positions(flags: Node, count: Size) -> Node:
    """`numpy.flatnonzero` of a row of bools, of which `count` are true."""
    ranks = scan("add", cast(flags, DType.int64), 0) - 1
    zeros = constant(0, DType.int64, [count])
    return scatter(None, zeros, where(flags, ranks, -1), iota(flags.shape, 0), 0)
