"""Compressed sparse rows, in time linear in the rows and the stored values.

`pointers` has an entry for each row and one more, and `columns` one for each stored value. A value
that no row covers is skipped, and a column out of range reads as 0.
"""

from __future__ import annotations

from dataclasses import replace

from fusewright.errors import GraphError
from fusewright.graph.callees.loops import (
    Block,
    Declare,
    Element,
    For,
    Statement,
    Tensor,
    Write,
    element,
)
from fusewright.graph.callees.nest import run_loops
from fusewright.graph.dtypes import DType
from fusewright.graph.index import (
    Axis,
    Index,
    Size,
    at_most,
    ceil_div,
    coordinates,
    maximum,
    minimum,
    volume,
)
from fusewright.graph.nodes import Node, apply, cast, constant, size_value
from fusewright.graph.reductions import scan
from fusewright.graph.views import reshape
from fusewright.operators.arithmetic import clip, widen
from fusewright.operators.indexing import (
    as_positions,
    flat_positions,
    position_type,
    segment_sum,
    take_or_zero,
)
from fusewright.operators.shapes import merge_axes

# For the estimate of work: a stored value takes about a nanosecond for this many features.
_LANES, _NS_A_ROW = 16, 4


class _Rows:
    """Builds loops that run over the stored values of each row, with the rows in parallel."""

    def __init__(self, pointers: Node, count: Size) -> None:
        if pointers.rank != 1 or at_most(count, -1):
            raise GraphError(f"{pointers} cannot be the row pointers of {count} values")
        self.contents: dict[Tensor, Node] = {}
        self.count, self.height = count, pointers.shape[0] - 1
        (self.row,) = coordinates([self.height])
        # Once they rise and are in range, the rows do not overlap, and cover no more than there is.
        inside = clip(as_positions(pointers), 0, size_value(count))
        ends = self.tensor(scan("max", cast(inside, position_type(count)), 0))
        start, stop = (as_positions(_unchecked(ends, self.row + k)) for k in (0, 1))
        self._start, self._step = element(Tensor((), DType.int64)), Axis(2, count)
        self._first, self._length = start, stop - self._start
        self.place = self._start + size_value(self._step)

    def tensor(self, x: Node) -> Tensor:
        made = Tensor(x.shape, x.dtype)
        self.contents[made] = x
        return made

    def each_value(self, statement: Statement) -> Block:
        loop = For(self._step, (statement,), self._length)
        return Declare(self._start.tensor), Write(self._start, self._first), loop

    def run(self, name: str, body: Block, feature: Index = 0, width: Size = 1) -> Node:
        parallel = [axis for axis in (self.row, feature) if isinstance(axis, Axis)]
        work = (self.count + _NS_A_ROW * maximum(self.height, 0)) * ceil_div(width, _LANES)
        (result,) = run_loops(name, parallel, body, self.contents, work).values()
        return result


def _unchecked(tensor: Tensor, *position: Node | Index) -> Element:
    return replace(element(tensor, position), checked=())


def rows_of_values(pointers: Node, count: Size) -> Node:
    """The row of each of `count` stored values, or -1."""
    rows, dtype = _Rows(pointers, count), position_type(pointers.size)
    target = _unchecked(rows.tensor(constant(-1, dtype, [count])), rows.place)
    return rows.run("rows of values", rows.each_value(Write(target, size_value(rows.row, dtype))))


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
    rows = _Rows(pointers, values.shape[0])
    stored, feature = _as_matrix(rows, values)
    term = _unchecked(stored, rows.place, feature)
    return _summed(
        rows, cast(term, DType.float64) if term.dtype.is_float else term, feature, values
    )


def product(pointers: Node, columns: Node, values: Node, dense: Node) -> Node:
    """The sparse matrix times a dense one, of the same type."""
    if values.rank != 1 or columns.shape != values.shape or not dense.rank:
        raise GraphError(f"the values {values} cannot multiply {dense}")
    rows = _Rows(pointers, values.shape[0])
    matrix, feature = _as_matrix(rows, dense)
    column, value = (_unchecked(rows.tensor(x), rows.place) for x in (columns, values))
    factor = element(matrix, [as_positions(column), feature])
    return _summed(rows, widen(value) * widen(factor), feature, dense)


def _as_matrix(rows: _Rows, x: Node) -> tuple[Tensor, Index]:
    """x with its further dimensions as one, and the coordinate along that."""
    width = volume(x.shape[1:])
    return rows.tensor(reshape(x, (x.shape[0], width))), coordinates([width], first=1)[0]


def _summed(rows: _Rows, term: Node, feature: Index, like: Node) -> Node:
    width, total = volume(like.shape[1:]), element(Tensor((), term.dtype))
    result = rows.tensor(constant(0, like.dtype, (rows.height, width)))
    body = (
        Declare(total.tensor),
        *rows.each_value(Write(total, total + term)),
        Write(_unchecked(result, rows.row, feature), cast(total, like.dtype)),
    )
    return reshape(rows.run("sums of rows", body, feature, width), (rows.height, *like.shape[1:]))


def sample(pointers: Node, columns: Node, dense: Node) -> Node:
    """`dense` at each stored position. Its first two dimensions broadcast where they are 1."""
    if columns.rank != 1 or dense.rank < 2:
        raise GraphError(f"{dense} cannot be read at the columns {columns}")
    position = as_positions(rows_of_values(pointers, columns.shape[0])), as_positions(columns)
    steps = [size_value(minimum(size - 1, 1)) for size in dense.shape[:2]]
    used = [at * step for at, step in zip(position, steps, strict=True)]
    return take_or_zero(merge_axes(dense, 0), flat_positions(used, dense.shape[:2]), 0)
