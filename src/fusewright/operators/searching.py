"""Counts the entries of an ascending table that come before each key. NaN comes last.

With `counts_equal`, so do the entries that equal the key. The table is shorter than `2**steps`.
"""

from __future__ import annotations

from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Node, apply, cast, constant, iota, size_value, where
from fusewright.graph.reductions import reduce
from fusewright.graph.views import take
from fusewright.operators.arithmetic import isnan
from fusewright.operators.shapes import select


def count_before(table: Node, x: Node, counts_equal: bool, steps: int) -> Node:
    """For a table without NaN."""
    found = constant(0, DType.int64, x.shape)
    for step in (1 << k for k in reversed(range(steps))):
        found = where(_is_before(table, found + (step - 1), x, counts_equal), found + step, found)
    return apply("min", found, size_value(table.size))


def count_in_even_table(table: Node, x: Node, counts_equal: bool) -> tuple[Node, Node]:
    """Whether the table's steps are even enough to compute the nearest entry, and the counts."""
    first, last = (cast(select(table, 0, k), DType.float64) for k in (0, table.size - 1))
    end = size_value(table.size - 1, DType.float64)
    scale = end / (last - first)
    own, place = ((cast(y, DType.float64) - first) * scale for y in (table, x))
    is_even = reduce("min", apply("abs", own - iota(table.shape, 0, end.dtype)) < 0.4, [0])
    nearest = cast(where(place < end, apply("max", place, 0), end) + 0.5, DType.int64)
    return is_even, nearest + cast(_is_before(table, nearest, x, counts_equal), DType.int64)


def bisect(table: Node, x: Node, counts_equal: bool, steps: int) -> Node:
    """The textbook's search for one key, in a table that may hold NaN."""
    low, high = constant(0, DType.int64), size_value(table.size)
    for _ in range(steps):
        middle = apply("shr", low + high, 1)
        entry = take(table, middle, 0)
        goes_up = (low < high) & (~_is_less(x, entry) if counts_equal else _is_less(entry, x))
        low, high = where(goes_up, middle + 1, low), where(goes_up, high, middle)
    return low


def _is_before(table: Node, at: Node, x: Node, counts_equal: bool) -> Node:
    entry = take(table, at, 0)
    return ~(x < entry) if counts_equal else ~(x <= entry)


def _is_less(a: Node, b: Node) -> Node:
    return (a < b) | (isnan(b) & ~isnan(a))
