"""Compressed sparse rows, in time linear in the rows and the stored values.

`pointers` has an entry for each row and one more, and `columns` one for each stored value. A value
that no row covers is skipped, and a column out of range reads as 0.
"""

from __future__ import annotations

from fusewright.errors import GraphError
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, at_most
from fusewright.graph.nodes import Node, apply, constant
from fusewright.graph.reductions import scan
from fusewright.operators.indexing import as_positions, flat_positions, segment_sum, take_or_zero
from fusewright.operators.shapes import merge_axes


def _count_at_most(values: Node, size: Size) -> Node:
    """Entry i counts the values that do not exceed i."""
    if values.rank != 1 or at_most(size, -1):
        raise GraphError(f"{values} cannot be counted into {size} entries")
    ones = constant(1, DType.int64, values.shape)
    return scan("add", segment_sum(ones, apply("max", values, 0), size), 0)


def rows_of_values(pointers: Node, count: Size) -> Node:
    """The row of each of `count` stored values, as int64."""
    return _count_at_most(as_positions(pointers), count) - 1


def row_pointers(rows: Node, height: Size) -> Node:
    """The inverse of `rows_of_values`: entry i counts the values whose row is below i."""
    return _count_at_most(as_positions(rows) + 1, height + 1)


def row_sums(pointers: Node, values: Node) -> Node:
    if pointers.rank != 1 or not values.rank:
        raise GraphError(f"{pointers} and {values} are not a sparse matrix")
    return segment_sum(values, rows_of_values(pointers, values.shape[0]), pointers.shape[0] - 1)


def sample(pointers: Node, columns: Node, dense: Node) -> Node:
    """`dense` at each stored position. Its first two dimensions broadcast where they are 1."""
    if columns.rank != 1 or dense.rank < 2:
        raise GraphError(f"{dense} cannot be read at the columns {columns}")
    position = rows_of_values(pointers, columns.shape[0]), as_positions(columns)
    zeros = constant(0, DType.int64, columns.shape)
    used = [zeros if size == 1 else at for at, size in zip(position, dense.shape, strict=False)]
    return take_or_zero(merge_axes(dense, 0), flat_positions(used, dense.shape[:2]), 0)
