"""Operators that combine elements. Halves are combined in float32 and rounded once."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.errors import GraphError
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import (
    Contract,
    Node,
    Reduce,
    Scan,
    Scatter,
    broadcast_shapes,
    broadcast_to,
    cast,
    constant,
)
from fusewright.graph.primitives import PRIMITIVES, identity
from fusewright.graph.views import normal_axis, reshape


def _check_reducer(reducer: str, dtype: DType) -> None:
    if dtype.kind not in PRIMITIVES[reducer].kinds:
        raise GraphError(f"{reducer} does not take {dtype}")


def _reduced(
    kind: type[Reduce], reducer: str, operands: list[Node], axes: Sequence[int], keepdims: bool
) -> Node:
    x = operands[0]
    _check_reducer(reducer, x.dtype)
    chosen = sorted(normal_axis(axis, x.rank) for axis in axes)
    if len(set(chosen)) < len(chosen):
        raise GraphError(f"axes {list(axes)} name a dimension twice")
    shape = tuple(1 if k in chosen else size for k, size in enumerate(x.shape))
    long = tuple(axis for axis in chosen if x.shape[axis] != 1)
    if x.size == 0:
        result = constant(identity(reducer, x.dtype), x.dtype, shape)
    elif long:
        wide = tuple(cast(operand, x.dtype.widened) for operand in operands)
        result = cast(kind(shape, x.dtype.widened, wide, reducer, long), x.dtype)
    else:
        result = x * operands[1] if kind is Contract else x
        result = result + 0 if reducer == "add" and x.dtype.is_float else result  # -0 sums to 0
    return (
        result if keepdims else reshape(result, [n for k, n in enumerate(shape) if k not in chosen])
    )


def reduce(reducer: str, x: Node, axes: Sequence[int], keepdims: bool = False) -> Node:
    """`reducer` is add, mul, max or min; on bools, max is "any" and min is "all"."""
    return _reduced(Reduce, reducer, [x], axes, keepdims)


def contract(a: Node, b: Node, axes: Sequence[int], keepdims: bool = False) -> Node:
    """The sum of `a * b` over `axes`, after broadcasting. For halves the result is float32."""
    if a.dtype is not b.dtype:
        raise GraphError(f"a product needs one data type, not {a.dtype} and {b.dtype}")
    shape = broadcast_shapes(a.shape, b.shape)
    operands = [broadcast_to(cast(x, x.dtype.widened), shape) for x in (a, b)]
    return _reduced(Contract, "add", operands, axes, keepdims)


def scan(reducer: str, x: Node, axis: int) -> Node:
    _check_reducer(reducer, x.dtype)
    axis = normal_axis(axis, x.rank)
    if x.shape[axis] in (0, 1):
        return x
    wide = cast(x, x.dtype.widened)
    return cast(Scan(x.shape, wide.dtype, (wide,), reducer, axis), x.dtype)


def scatter(
    reducer: str | None,
    base: Node,
    indices: Node,
    updates: Node,
    axis: int,
    is_elementwise: bool = False,
) -> Node:
    """See `Scatter`. `updates` broadcast to the shape of `take(base, indices, axis)`, or to that
    of the indices if it `is_elementwise`."""
    axis = normal_axis(axis, base.rank)
    has_rank = indices.rank == base.rank or not is_elementwise
    if not indices.dtype.is_integer or updates.dtype is not base.dtype or not has_rank:
        raise GraphError(f"{updates} cannot be scattered into {base} by {indices}")
    taken = (*base.shape[:axis], *indices.shape, *base.shape[axis + 1 :])
    updates = broadcast_to(updates, indices.shape if is_elementwise else taken)
    if base.size == 0 or updates.size == 0:
        return base
    if reducer:
        _check_reducer(reducer, base.dtype)
    wide = base.dtype.widened if reducer else base.dtype
    operands = cast(base, wide), cast(indices, DType.int64), cast(updates, wide)
    made = Scatter(base.shape, wide, operands, reducer, axis, is_elementwise and base.rank > 1)
    return cast(made, base.dtype)
