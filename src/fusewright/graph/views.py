"""Operators that only move elements."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fusewright.errors import GraphError
from fusewright.graph.dtypes import DType, Number
from fusewright.graph.index import (
    Index,
    Shape,
    Size,
    at_most,
    axes_of,
    coordinates,
    flatten,
    total,
    unflatten,
    volume,
)
from fusewright.graph.nodes import (
    Gather,
    Mosaic,
    Node,
    Placement,
    View,
    broadcast_to,
    cast,
    constant,
    view,
)


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise GraphError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    if volume(shape) != x.size:
        raise GraphError(f"shape {list(x.shape)} cannot be reshaped to {list(shape)}")
    if x.size == 0:
        return constant(0, x.dtype, shape)
    x = without_reshape(x)
    at = coordinates(shape)
    if [n for n in shape if n != 1] == [n for n in x.shape if n != 1]:
        moving = (i for i in at if i != 0)
        return view(x, shape, [0 if n == 1 else next(moving) for n in x.shape])
    return view(x, shape, unflatten(flatten(at, shape), x.shape))


def without_reshape(x: Node) -> Node:
    """The node that has x's elements in x's order, looking through a view that keeps both."""
    if isinstance(x, View) and (source := x.operands[0]).size == x.size:
        in_order = flatten(x.position, source.shape) == flatten(coordinates(x.shape), x.shape)
        return source if in_order else x
    return x


def without_repeats(x: Node, axes: Iterable[int] | None = None) -> Node:
    """x with dimensions of 1 where it is a broadcast, if they are among `axes`."""
    if not isinstance(x, View):
        return x
    used, at = frozenset().union(*map(axes_of, x.position)), coordinates(x.shape)
    shape = list(x.shape)
    for k in range(x.rank) if axes is None else axes:
        if at[k] not in used and at_most(1, shape[k]):
            shape[k] = 1
    return x if tuple(shape) == x.shape else view(x, shape, coordinates(shape))


def transpose(x: Node, order: Sequence[int]) -> Node:
    """Dimension k of the result is dimension `order[k]` of x."""
    axes = [normal_axis(axis, x.rank) for axis in order]
    if sorted(axes) != list(range(x.rank)):
        raise GraphError(f"{list(order)} is not an order of {x.rank} axes")
    shape = [x.shape[axis] for axis in axes]
    at = coordinates(shape)
    return view(x, shape, [at[axes.index(axis)] for axis in range(x.rank)])


def window(x: Node, starts: Sequence[Size], shape: Sequence[Size], steps: Sequence[int]) -> Node:
    """Element p of the result is x at `starts + p * steps`. Steps may be negative."""
    if 0 in shape:
        return constant(0, x.dtype, shape)
    _check_box(x, starts, shape, steps)
    at = zip(starts, coordinates(shape), steps, strict=True)
    return view(x, shape, [start + i * step for start, i, step in at])


def _check_box(
    x: Node, starts: Sequence[Size], shape: Sequence[Size], steps: Sequence[int]
) -> None:
    for start, count, step, size in zip(starts, shape, steps, x.shape, strict=True):
        for end in (start, start + (count - 1) * step):
            if isinstance(count, int) and (at_most(end, -1) or at_most(size, end)):
                raise GraphError(f"position {end} is outside a dimension of {size}")


def narrow(x: Node, axis: int, start: Size, count: Size, step: int = 1) -> Node:
    """`window` along one axis."""
    axis = normal_axis(axis, x.rank)
    starts: list[Size] = [0] * x.rank
    shape, steps = list(x.shape), [1] * x.rank
    starts[axis], shape[axis], steps[axis] = start, count, step
    return window(x, starts, shape, steps)


def flip(x: Node, axis: int) -> Node:
    size = x.shape[normal_axis(axis, x.rank)]
    return narrow(x, axis, size - 1, size, -1)


def mosaic(shape: Sequence[Size], pieces: list[tuple[Node, Placement]], dtype: DType) -> Node:
    """See `Mosaic`. Empty pieces are left out."""
    pieces = [(piece, placement) for piece, placement in pieces if piece.size != 0]
    if len(pieces) < 2:
        return pieces[0][0] if pieces else constant(0, dtype, shape)
    operands, placements = zip(*pieces, strict=True)
    return Mosaic(tuple(shape), dtype, operands, placements)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    first = parts[0]
    axis = normal_axis(axis, first.rank)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    pieces = []
    start: Size = 0
    for part in parts:
        others = part.dtype, part.rank, part.shape[:axis], part.shape[axis + 1 :]
        if others != (first.dtype, first.rank, before, after):
            kinds = " and ".join(f"{x.dtype}{list(x.shape)}" for x in (first, part))
            raise GraphError(f"{kinds} cannot be joined along axis {axis}")
        starts = (*[0] * axis, start, *[0] * len(after))
        pieces.append((part, Placement(starts, (1,) * first.rank)))
        start = start + part.shape[axis]
    return mosaic((*before, start, *after), pieces, first.dtype)


def overwrite(base: Node, value: Node, starts: Sequence[Size], steps: Sequence[int]) -> Node:
    """`base`, with `value` in place of `window(base, starts, value.shape, steps)`."""
    if value.dtype is not base.dtype or value.rank != base.rank:
        raise GraphError(f"{value} cannot be written into {base}")
    if value.size == 0:
        return base
    _check_box(base, starts, value.shape, steps)
    starts, steps = list(starts), list(steps)
    for axis, count in enumerate(value.shape):
        if steps[axis] < 0:
            value, starts[axis] = flip(value, axis), starts[axis] + (count - 1) * steps[axis]
        steps[axis] = 1 if count == 1 else abs(steps[axis])
    if value.shape == base.shape:
        return value
    whole = Placement((0,) * base.rank, (1,) * base.rank)
    placed = Placement(tuple(starts), tuple(steps))
    return Mosaic(base.shape, base.dtype, (base, value), (whole, placed))


class Write(NamedTuple):
    """The parts of a node that `overwrite` has made. Its steps are positive."""

    base: Node
    value: Node
    starts: Shape
    steps: tuple[int, ...]

    @property
    def is_contiguous(self) -> bool:
        return all(step == 1 for step in self.steps)

    @property
    def window(self) -> Node:
        """What the value replaces."""
        return window(self.base, self.starts, self.value.shape, self.steps)

    @property
    def position(self) -> tuple[Index, ...]:
        """Where the value lands, in its own coordinates."""
        moves = zip(self.starts, coordinates(self.value.shape), self.steps, strict=True)
        return tuple(start + i * step for start, i, step in moves)


def as_write(node: Node) -> Write | None:
    if not (isinstance(node, Mosaic) and node.is_layered):
        return None
    (base, value), (_, placement) = node.operands, node.placements
    return Write(base, value, placement.starts, placement.steps)


def framed(base: Node, value: Node, starts: Sequence[Size]) -> Node:
    """Like `overwrite`, but made of the value and two slabs an axis, which do not overlap."""
    if value.size == 0:
        return base
    ones = (1,) * base.rank
    pieces = [(value, Placement(tuple(starts), ones))]
    for axis, size in enumerate(base.shape):
        end = starts[axis] + value.shape[axis]
        for start, count in ((0, starts[axis]), (end, size - end)):
            corner = (*starts[:axis], start, *[0] * (base.rank - axis - 1))
            slab = (*value.shape[:axis], count, *base.shape[axis + 1 :])
            pieces.append((window(base, corner, slab, ones), Placement(corner, ones)))
    return mosaic(base.shape, pieces, base.dtype)


def pad(x: Node, before: Sequence[Size], after: Sequence[Size], fill: Node | Number = 0) -> Node:
    """Surrounds x with `fill`, a number or a scalar."""
    if len(before) != x.rank or len(after) != x.rank:
        raise GraphError(f"padding needs {x.rank} widths a side")
    if any(at_most(width, -1) for width in (*before, *after)):
        raise GraphError("padding cannot be negative")
    shape = [total(sizes) for sizes in zip(before, x.shape, after, strict=True)]
    filler = fill if isinstance(fill, Node) else constant(fill, x.dtype)
    if filler.dtype is not x.dtype:
        raise GraphError(f"{x} cannot be padded with {filler}")
    return framed(broadcast_to(filler, shape), x, before)


def take(x: Node, indices: Node, axis: int) -> Node:
    """The shape of `indices` replaces `axis`. An index out of range is moved to the nearest end."""
    axis = normal_axis(axis, x.rank)
    if not indices.dtype.is_integer:
        raise GraphError(f"indices must be integers, not {indices.dtype}")
    shape: tuple[Index, ...] = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if x.size == 0:
        return constant(0, x.dtype, shape)
    return Gather(shape, x.dtype, (x, cast(indices, DType.int64)), axis)
