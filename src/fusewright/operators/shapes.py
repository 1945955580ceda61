"""Operators that rearrange elements, beyond those of `graph.views`."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.errors import GraphError
from fusewright.graph.dtypes import Number
from fusewright.graph.index import Size, at_most, ceil_div, coordinates, maximum, minimum, volume
from fusewright.graph.nodes import Node, constant, view
from fusewright.graph.views import concatenate, narrow, normal_axis, pad, reshape, transpose, window


def expand_dims(x: Node, axis: int) -> Node:
    axis = normal_axis(axis, x.rank + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def with_rank(x: Node, rank: int) -> Node:
    """Puts dimensions of 1 in front, as broadcasting does."""
    return reshape(x, (*[1] * (rank - x.rank), *x.shape))


def move_axis(x: Node, source: int, destination: int) -> Node:
    source = normal_axis(source, x.rank)
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(normal_axis(destination, x.rank), source)
    return transpose(x, order)


def split_axis(x: Node, axis: int, sizes: Sequence[Size]) -> Node:
    axis = normal_axis(axis, x.rank)
    return reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


def merge_axes(x: Node, first: int, count: int = 2) -> Node:
    first = normal_axis(first, x.rank)
    end = first + count
    return reshape(x, (*x.shape[:first], volume(x.shape[first:end]), *x.shape[end:]))


def pad_axis(x: Node, axis: int, before: Size, after: Size, fill: Number = 0) -> Node:
    chosen = [int(k == normal_axis(axis, x.rank)) for k in range(x.rank)]
    return pad(x, [before * k for k in chosen], [after * k for k in chosen], fill)


def pad_or_crop(
    x: Node, before: Sequence[Size], after: Sequence[Size], fill: Node | Number = 0
) -> Node:
    """`pad`, where a negative width removes elements."""
    starts = [maximum(-width, 0) for width in before]
    shape = [a + size + b for a, size, b in zip(before, x.shape, after, strict=True)]
    padded = pad(x, [maximum(n, 0) for n in before], [maximum(n, 0) for n in after], fill)
    return window(padded, starts, shape, [1] * x.rank)


def to_blocks(x: Node, axis: int, block: int) -> Node:
    """Splits an axis into blocks and the place within a block. Zeros fill the last block."""
    if block < 1:
        raise GraphError(f"a block cannot hold {block} elements")
    size = x.shape[normal_axis(axis, x.rank)]
    count = ceil_div(size, block)
    return split_axis(pad_axis(x, axis, 0, count * block - size), axis, (count, block))


def stack(parts: Sequence[Node], axis: int) -> Node:
    return concatenate([expand_dims(part, axis) for part in parts], axis)


def select(x: Node, axis: int, position: Size) -> Node:
    """The slice at one position, without the axis."""
    return split_axis(narrow(x, axis, position, 1), axis, ())


def slice_span(size: Size, part: slice) -> tuple[Size, Size, int]:
    """The start, count and step that a Python slice of integers picks out of `size` elements."""
    step = 1 if part.step is None else part.step
    if step == 0:
        raise GraphError("a slice cannot have a step of 0")
    low, high = (0, size) if step > 0 else (-1, size - 1)
    lower, upper = (part.start, part.stop) if step > 0 else (part.stop, part.start)
    # A bound that lies beyond the other end leaves nothing, so one clamp each settles the count.
    first = low if lower is None else maximum(size + lower, low) if lower < 0 else lower
    last = high if upper is None else size + upper if upper < 0 else minimum(upper, high)
    start = minimum(first, high) if step > 0 else maximum(last, low)
    return start, maximum(ceil_div(last - first, abs(step)), 0), step


def slice_axis(x: Node, axis: int, part: slice) -> Node:
    return narrow(x, axis, *slice_span(x.shape[normal_axis(axis, x.rank)], part))


def tile(x: Node, repeats: Sequence[Size]) -> Node:
    """`numpy.tile`."""
    if any(at_most(count, -1) for count in repeats):
        raise GraphError(f"repeats {list(repeats)} cannot be negative")
    x = with_rank(x, len(repeats))
    counts = (*[1] * (x.rank - len(repeats)), *repeats)
    shape = [size * count for size, count in zip(x.shape, counts, strict=True)]
    if 0 in shape:
        return constant(0, x.dtype, shape)
    return view(x, shape, [i % size for i, size in zip(coordinates(shape), x.shape, strict=True)])
