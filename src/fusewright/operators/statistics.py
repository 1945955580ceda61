"""Operators over reductions and scans."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.errors import GraphError
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, coordinates, estimate, volume
from fusewright.graph.nodes import Node, apply, cast, iota, size_value, view, where
from fusewright.graph.primitives import identity
from fusewright.graph.reductions import reduce, scan
from fusewright.graph.views import flip, narrow, normal_axis
from fusewright.operators.arithmetic import equal, isnan, widen
from fusewright.operators.indexing import position_type, take_along
from fusewright.operators.shapes import pad_axis, select

# From this many elements on, a second pass over a row takes longer than a search of two chunks.
_LONG_ROW, _CHUNK = 1 << 15, 256


def mean(x: Node, axes: Sequence[int], keepdims: bool = False) -> Node:
    total = reduce("add", widen(x), axes, keepdims)
    return cast(total / size_value(volume(x.shape[axis] for axis in axes), total.dtype), x.dtype)


def arg_extreme(reducer: str, x: Node, axis: int, keepdims: bool = False) -> Node:
    """The int64 position of the first "max" or "min" along an axis. NaN beats every number."""
    axis = normal_axis(axis, x.rank)
    size = x.shape[axis]
    if size == 0:
        raise GraphError(f"an empty axis has no {reducer}imum")
    if axis < x.rank - 1 or estimate(size) < _LONG_ROW:
        first = _first_extreme(reducer, x, iota(x.shape, axis, position_type(size)), axis, size)
    else:
        places = _candidates(reducer, x)
        first = _first_extreme(reducer, take_along(x, places, axis), places, axis, size)
    return cast(first if keepdims else select(first, axis, 0), DType.int64)


def _first_extreme(reducer: str, x: Node, places: Node, axis: int, size: Size) -> Node:
    """The least of `places`, which lie below `size`, at which x has its extreme."""
    found = equal(x, reduce(reducer, x, [axis], keepdims=True)) | isnan(x)
    return reduce("min", where(found, places, size_value(size, places.dtype)), [axis], True)


def _candidates(reducer: str, x: Node) -> Node:
    """The positions along the last axis that can hold the first extreme, found in one pass.

    They are those of the best whole chunk, and those after the last whole chunk.
    """
    *rows, size = x.shape
    axis, count = len(rows), size // _CHUNK
    *at, chunk, step = coordinates([*rows, count, _CHUNK])
    chunks = view(x, [*rows, count, _CHUNK], [*at, chunk * _CHUNK + step])
    extremes = reduce(reducer, chunks, [axis + 1])
    best = _first_extreme(reducer, extremes, iota(extremes.shape, axis, DType.int32), axis, count)
    steps = iota([*rows, 2 * _CHUNK], axis)
    places = steps + where(steps < _CHUNK, cast(best, DType.int64), size_value(count - 1)) * _CHUNK
    return apply("min", places, size_value(size - 1))


def running(
    reducer: str, x: Node, axis: int, exclusive: bool = False, reverse: bool = False
) -> Node:
    """A scan. An exclusive one leaves each element out of its own result."""
    axis = normal_axis(axis, x.rank)
    if reverse:
        return flip(running(reducer, flip(x, axis), axis, exclusive), axis)
    result = scan(reducer, x, axis)
    if not exclusive:
        return result
    return narrow(pad_axis(result, axis, 1, 0, identity(reducer, x.dtype)), axis, 0, x.shape[axis])
