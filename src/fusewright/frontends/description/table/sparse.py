"""Operators on compressed sparse rows: row pointers, then columns, then stored values."""

from __future__ import annotations

from fusewright.errors import GraphError
from fusewright.frontends.description.operation import Indices, Operation
from fusewright.frontends.description.registry import operator
from fusewright.graph.index import Size
from fusewright.graph.nodes import Node, cast
from fusewright.operators import sparse
from fusewright.operators.shapes import expand_dims, with_rank


def _stored(op: Operation, columns: Node, values: Node) -> Node:
    """The values, with one for each column index."""
    message = f"{columns} and {values} are not the columns and values of one matrix"
    if columns.rank != 1:
        raise GraphError(message)
    return cast(op.sizes.conform(values, (*columns.shape, *values.shape[1:]), message), op.dtype)


def _note_structure(op: Operation, pointers: Node, count: Size, width: Size = 1) -> None:
    """The first two operands locate `count` values in a matrix with `width` columns."""
    op.sizes.require(pointers.size - 1, "there must be at least one row pointer")
    op.indices[0] = Indices(count + 1, pointers=True)
    if width != 1:
        op.indices[1] = Indices(width)


@operator("CSRMV CSRMM", "pointers columns values dense", "the sparse matrix times a dense one")
def multiply(op: Operation, pointers: Node, columns: Node, values: Node, dense: Node) -> Node:
    values = _stored(op, columns, values)
    _note_structure(op, pointers, columns.size, *dense.shape[:1])
    return sparse.product(pointers, columns, values, cast(dense, op.dtype))


def _with_dense(
    op: Operation, pointers: Node, columns: Node, values: Node, dense: Node
) -> list[Node]:
    values = _stored(op, columns, values)
    dense = with_rank(cast(dense, op.dtype), values.rank + 1)
    return op.sizes.broadcast([values, gather(op, pointers, columns, dense)])


@operator("CSRMul", "pointers columns values dense", "the values times `dense` at their positions")
def scale(op: Operation, *operands: Node) -> Node:
    return Node.__mul__(*_with_dense(op, *operands))


@operator("CSRDiv", "pointers columns values dense", "the values over `dense` at their positions")
def divide(op: Operation, *operands: Node) -> Node:
    return Node.__truediv__(*_with_dense(op, *operands))


@operator("CSRReduceSum", "pointers columns values", "the sum of each row; `axis` must be 1")
def sum_rows(op: Operation, pointers: Node, columns: Node, values: Node) -> Node:
    if op.integer("axis", 1) not in (1, -values.rank):
        raise GraphError("only axis 1 can be summed")
    _note_structure(op, pointers, columns.size)
    return expand_dims(sparse.row_sums(pointers, _stored(op, columns, values)), 1)


@operator("CSRGather", "pointers columns dense", "`dense` at each stored position")
def gather(op: Operation, pointers: Node, columns: Node, dense: Node) -> Node:
    _note_structure(op, pointers, columns.size, *dense.shape[1:2])
    return sparse.sample(pointers, columns, dense)


@operator("CSR2COO", "pointers [nnz]", "the row of each of `nnz` stored values")
def to_rows(op: Operation, pointers: Node) -> Node:
    _note_structure(op, pointers, op.integer("nnz"))
    return sparse.rows_of_values(pointers, op.integer("nnz"))


@operator("COO2CSR", "rows [height]", "the row pointers of a matrix of `height` rows")
def to_pointers(op: Operation, rows: Node) -> Node:
    op.indices[0] = Indices(op.integer("height"))
    return sparse.row_pointers(rows, op.integer("height"))
