"""Operators whose positions come from data. No index value reaches outside a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.errors import GraphError
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, at_most, coordinates, estimate, flatten, volume
from fusewright.graph.nodes import (
    Iota,
    Node,
    Operand,
    Scatter,
    broadcast_to,
    cast,
    constant,
    iota,
    size_value,
    where,
)
from fusewright.graph.reductions import scatter
from fusewright.graph.views import normal_axis, reshape, take, without_repeats
from fusewright.operators.arithmetic import equal, widen
from fusewright.operators.shapes import expand_dims, merge_axes, select


def position_type(size: Size) -> DType:
    """The narrower of int32 and int64 that can count to `size`. Narrow lanes are faster."""
    return DType.int32 if at_most(size, 2**31 - 1) else DType.int64


def as_positions(indices: Node) -> Node:
    if not indices.dtype.is_integer:
        raise GraphError(f"indices must be integers, not {indices.dtype}")
    return cast(indices, DType.int64)


def in_range(indices: Node, size: Size) -> Node:
    """Where `0 <= indices < size`."""
    positions = as_positions(indices)
    return (positions >= 0) & (positions < size_value(size))


def take_or_zero(x: Node, indices: Node, axis: int) -> Node:
    """`take`, but an index out of range reads as 0."""
    axis = normal_axis(axis, x.rank)
    inside = in_range(indices, x.shape[axis])
    spread = reshape(inside, (*indices.shape, *[1] * (x.rank - axis - 1)))
    return where(spread, take(x, indices, axis), 0)


def offsets_along(shape: Sequence[Size], indices: Node, axis: int) -> Node:
    """Each index's row-major offset in `shape`, taking its own coordinates on the other axes."""
    axis = normal_axis(axis, len(shape))
    at = [0 if k == axis else i for k, i in enumerate(coordinates(indices.shape))]
    others = Iota(indices.shape, DType.int64, (), flatten(at, shape))
    return others + as_positions(indices) * size_value(volume(shape[axis + 1 :]))


def take_along(x: Node, indices: Node, axis: int) -> Node:
    """`numpy.take_along_axis`, for indices in range that have the shape of the result.

    Where the indices are broadcast along the first or the last axes, whole slices are taken.
    """
    axis, distinct = normal_axis(axis, x.rank), without_repeats(indices)
    is_whole = [distinct.shape[k] == 1 and indices.shape[k] == x.shape[k] for k in range(x.rank)]
    first = next(k for k in range(axis + 1) if k == axis or not is_whole[k])
    end = next(k for k in range(x.rank, axis, -1) if k == axis + 1 or not is_whole[k - 1])
    own = reshape(distinct, distinct.shape[first:end])
    offsets = broadcast_to(own, indices.shape[first:end])
    offsets = offsets_along(x.shape[first:end], offsets, axis - first)
    return take(merge_axes(x, first, end - first), offsets, first)


def scatter_wide(reducer: str, base: Node, indices: Node, updates: Node, axis: int) -> Node:
    """`scatter` of updates in the type that base's is widened to. Each result is rounded once.

    If they are few, just the slices that they reach are widened, each beside one of its updates.
    """
    axis, count = normal_axis(axis, base.rank), indices.size
    if not base.dtype.is_half or 2 * estimate(count) > estimate(base.shape[axis]):
        return cast(scatter(reducer, widen(base), indices, updates, axis), base.dtype)
    before, after = base.shape[:axis], base.shape[axis + 1 :]
    updates = broadcast_to(updates, (*before, *indices.shape, *after))
    indices, own = reshape(as_positions(indices), [count]), iota([count], 0)
    lasts = scatter(None, constant(0, DType.int64, [base.shape[axis]]), indices, own, 0)
    slots = where(in_range(indices, base.shape[axis]), take(lasts, indices, 0), -1)
    reached = widen(take(base, indices, axis))
    sums = scatter(reducer, reached, slots, reshape(updates, reached.shape), axis)
    return scatter(None, base, where(equal(slots, own), indices, -1), cast(sums, base.dtype), axis)


def flat_scatter(node: Scatter) -> Node:
    """An elementwise scatter, as a plain one into a vector."""
    base, indices, updates = node.operands
    inside = in_range(indices, base.shape[node.axis])
    offsets = where(inside, offsets_along(base.shape, indices, node.axis), -1)
    made = scatter(node.reducer, reshape(base, [base.size]), offsets, updates, 0)
    return reshape(made, base.shape)


def flat_positions(position: Sequence[Node], shape: Sequence[Size]) -> Node:
    """The row-major offsets of positions in `shape`, and -1 for those that lie outside it."""
    offset, inside = constant(0, DType.int64), constant(True, DType.bool)
    for indices, size in zip(position, shape, strict=True):
        offset = offset * size_value(size) + as_positions(indices)
        inside = inside & in_range(indices, size)
    return where(inside, offset, -1)


def _rows(x: Node, indices: Node) -> tuple[Node, Node]:
    """x with the dimensions that the last axis of `indices` addresses as one, and its indices."""
    depth = indices.shape[-1] if indices.rank else None
    if not isinstance(depth, int) or not 0 < depth <= x.rank:
        raise GraphError(f"indices of shape {list(indices.shape)} cannot address {list(x.shape)}")
    position = [select(indices, -1, k) for k in range(depth)]
    leading = x.shape[:depth]
    return reshape(x, (volume(leading), *x.shape[depth:])), flat_positions(position, leading)


def gather_nd(x: Node, indices: Node) -> Node:
    """The last axis of `indices` addresses x's leading dimensions. Out of range reads as 0."""
    return take_or_zero(*_rows(x, indices), 0)


def scatter_nd(reducer: str | None, base: Node, indices: Node, updates: Node) -> Node:
    """The inverse of `gather_nd`. An update whose index is out of range is skipped."""
    return reshape(scatter(reducer, *_rows(base, indices), updates, 0), base.shape)


def segment_sum(x: Node, segments: Node, count: Size) -> Node:
    """Row `segments[p]` of `count` rows of zeros receives `x[p]`."""
    if x.shape[: segments.rank] != segments.shape or at_most(count, -1):
        raise GraphError(f"{x} cannot be summed into {count} segments by {segments}")
    return scatter("add", constant(0, x.dtype, (count, *x.shape[segments.rank :])), segments, x, 0)


def one_hot(indices: Node, depth: Size, axis: int, on: Operand, off: Operand) -> Node:
    """A new axis of `depth`, with `on` at each index. One of `on` and `off` must be a node."""
    if at_most(depth, -1):
        raise GraphError(f"the depth {depth} cannot be negative")
    axis = normal_axis(axis, indices.rank + 1)
    if indices.dtype is not position_type(depth):
        indices = as_positions(indices)
    shape = [depth if k == axis else 1 for k in range(indices.rank + 1)]
    return where(equal(expand_dims(indices, axis), iota(shape, axis, indices.dtype)), on, off)
