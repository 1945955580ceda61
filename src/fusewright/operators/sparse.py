"""Compressed sparse rows, in time linear in the rows and the stored values.

`pointers` has an entry for each row and one more, and `columns` one for each stored value. A value
that no row covers is skipped, and a column out of range reads as 0.
"""

from __future__ import annotations

from collections.abc import Callable

from fusewright.errors import GraphError
from fusewright.graph.control import counter, loop, with_sizes
from fusewright.graph.dtypes import DType
from fusewright.graph.index import (
    Bounded,
    Size,
    at_most,
    estimate,
    minimum,
    volume,
)
from fusewright.graph.nodes import Node, apply, cast, constant, parameter, size_value, view, where
from fusewright.graph.reductions import reduce, scan
from fusewright.graph.views import narrow, overwrite, reshape
from fusewright.operators.arithmetic import clip, widen
from fusewright.operators.indexing import (
    as_positions,
    flat_positions,
    position_type,
    segment_sum,
    take_or_zero,
)
from fusewright.operators.shapes import merge_axes


def _row_ends(pointers: Node, count: Size) -> Node:
    """Once they rise and are in range, the rows do not overlap, and cover no more than there is."""
    if pointers.rank != 1 or at_most(count, -1):
        raise GraphError(f"{pointers} cannot be the row pointers of {count} values")
    inside = clip(as_positions(pointers), 0, size_value(count))
    return scan("max", cast(inside, position_type(count)), 0)


def rows_of_values(pointers: Node, count: Size) -> Node:
    """The row of each of `count` stored values, or -1."""
    ends, dtype = _row_ends(pointers, count), position_type(pointers.size)
    rows = scan("add", segment_sum(constant(1, dtype, ends.shape), ends, count), 0) - 1
    return where(rows < size_value(pointers.size - 1, dtype), rows, -1)


def row_pointers(rows: Node, height: Size) -> Node:
    """The inverse of `rows_of_values`: entry i counts the values whose row is below i."""
    if rows.rank != 1 or at_most(height, -1):
        raise GraphError(f"{rows} cannot be the rows of values in a matrix of height {height}")
    ones, later = constant(1, DType.int64, rows.shape), apply("max", as_positions(rows) + 1, 0)
    return scan("add", segment_sum(ones, later, height + 1), 0)


def row_sums(pointers: Node, values: Node) -> Node:
    """A row may be long, so floats are added up in float64."""
    if not values.rank:
        raise GraphError(f"{values} cannot be the values of a sparse matrix")
    matrix = _as_matrix(values)

    def terms(start: Size, length: Size) -> Node:
        row = narrow(matrix, 0, start, length)
        return cast(row, DType.float64) if row.dtype.is_float else row

    return _summed(pointers, values.shape[0], terms, values, [matrix])


def product(pointers: Node, columns: Node, values: Node, dense: Node) -> Node:
    """The sparse matrix times a dense one, of the same type."""
    if values.rank != 1 or columns.shape != values.shape or not dense.rank:
        raise GraphError(f"the values {values} cannot multiply {dense}")
    matrix = _as_matrix(dense)

    def terms(start: Size, length: Size) -> Node:
        factors = take_or_zero(matrix, narrow(columns, 0, start, length), 0)
        return widen(reshape(narrow(values, 0, start, length), (length, 1))) * widen(factors)

    return _summed(pointers, values.shape[0], terms, dense, [matrix, columns, values])


def _as_matrix(x: Node) -> Node:
    return reshape(x, (x.shape[0], volume(x.shape[1:])))


def _summed(
    pointers: Node, count: Size, terms: Callable[[Size, Size], Node], like: Node, read: list[Node]
) -> Node:
    """For each row, the sum of the `terms` for its stretch of the stored values."""

    def total(start: Size, length: Size) -> Node:
        return cast(reduce("add", terms(start, length), [0], keepdims=True), like.dtype)

    height = pointers.size - 1
    zeros = constant(0, like.dtype, (height, volume(like.shape[1:])))
    return reshape(by_rows(pointers, count, total, zeros, read), (height, *like.shape[1:]))


def by_rows(
    pointers: Node, count: Size, row_of: Callable[[Size, Size], Node], empty: Node, read: list[Node]
) -> Node:
    """A matrix whose rows are `row_of` the start and the length of each stretch of the values.

    Without any values, it is `empty`. What is `read` is computed beforehand.
    """
    ends, height = _row_ends(pointers, count), pointers.size - 1
    if count == 0 or empty.size == 0:
        return empty
    row, start, outside = counter(0, height), Bounded(1, count), [ends, *read]
    length = Bounded(2, count - start, hint=estimate(count) // max(1, estimate(height)) + 1)
    first, last = (view(ends, (), [row + k]) for k in (0, 1))
    carried = parameter(empty.shape, empty.dtype)
    following = [overwrite(carried, row_of(start, length), [row, 0], [1, 1])]
    for size, value in ((length, last - first), (start, first)):
        following = with_sizes({size: value}, following, outside)
    return loop(row, [carried], [empty], following, outside)[0]


def sample(pointers: Node, columns: Node, dense: Node) -> Node:
    """`dense` at each stored position. Its first two dimensions broadcast where they are 1."""
    if columns.rank != 1 or dense.rank < 2:
        raise GraphError(f"{dense} cannot be read at the columns {columns}")
    position = as_positions(rows_of_values(pointers, columns.shape[0])), as_positions(columns)
    steps = [size_value(minimum(size - 1, 1)) for size in dense.shape[:2]]
    used = [at * step for at, step in zip(position, steps, strict=True)]
    return take_or_zero(merge_axes(dense, 0), flat_positions(used, dense.shape[:2]), 0)
