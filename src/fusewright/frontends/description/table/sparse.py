"""Operators on compressed sparse rows: row pointers, then columns, then stored values."""

from __future__ import annotations

from fusewright.errors import GraphError
from fusewright.frontends.description.operation import Operation
from fusewright.frontends.description.registry import operator
from fusewright.graph.nodes import Node, cast
from fusewright.graph.views import reshape
from fusewright.operators import sparse
from fusewright.operators.arithmetic import widen
from fusewright.operators.indexing import take_or_zero
from fusewright.operators.shapes import expand_dims, with_rank


def _stored(op: Operation, columns: Node, values: Node) -> Node:
    """The values, with one for each column index."""
    message = f"{columns} and {values} are not the columns and values of one matrix"
    if columns.rank != 1:
        raise GraphError(message)
    return cast(op.sizes.conform(values, (*columns.shape, *values.shape[1:]), message), op.dtype)


def _row_sums(op: Operation, pointers: Node, values: Node) -> Node:
    op.sizes.require(pointers.size - 1, "there must be at least one row pointer")
    return sparse.row_sums(pointers, values)


@operator("CSRMV CSRMM", "pointers columns values dense", "the sparse matrix times a dense one")
def multiply(op: Operation, pointers: Node, columns: Node, values: Node, dense: Node) -> Node:
    values = _stored(op, columns, values)
    if values.rank != 1 or not dense.rank:
        raise GraphError(f"the values {values} cannot multiply {dense}")
    rows = take_or_zero(cast(dense, op.dtype), columns, 0)
    factors = reshape(values, (*values.shape, *[1] * (dense.rank - 1)))
    return _row_sums(op, pointers, widen(factors) * widen(rows))


def _with_dense(
    op: Operation, pointers: Node, columns: Node, values: Node, dense: Node
) -> list[Node]:
    values = _stored(op, columns, values)
    dense = with_rank(cast(dense, op.dtype), values.rank + 1)
    return op.sizes.broadcast([values, sparse.sample(pointers, columns, dense)])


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
    return expand_dims(_row_sums(op, pointers, _stored(op, columns, values)), 1)


@operator("CSRGather", "pointers columns dense", "`dense` at each stored position")
def gather(op: Operation, pointers: Node, columns: Node, dense: Node) -> Node:
    return sparse.sample(pointers, columns, dense)


@operator("CSR2COO", "pointers [nnz]", "the row of each of `nnz` stored values")
def to_rows(op: Operation, pointers: Node) -> Node:
    return sparse.rows_of_values(pointers, op.integer("nnz"))


@operator("COO2CSR", "rows [height]", "the row pointers of a matrix of `height` rows")
def to_pointers(op: Operation, rows: Node) -> Node:
    return sparse.row_pointers(rows, op.integer("height"))
