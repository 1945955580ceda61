"""Operators over reductions and scans."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.errors import GraphError
from fusewright.graph.dtypes import DType
from fusewright.graph.index import volume
from fusewright.graph.nodes import Node, cast, iota, size_value, where
from fusewright.graph.primitives import identity
from fusewright.graph.reductions import reduce, scan
from fusewright.graph.views import flip, narrow, normal_axis
from fusewright.operators.arithmetic import equal, isnan, widen
from fusewright.operators.indexing import position_type
from fusewright.operators.shapes import pad_axis


def mean(x: Node, axes: Sequence[int], keepdims: bool = False) -> Node:
    total = reduce("add", widen(x), axes, keepdims)
    return cast(total / size_value(volume(x.shape[axis] for axis in axes), total.dtype), x.dtype)


def arg_extreme(reducer: str, x: Node, axis: int, keepdims: bool = False) -> Node:
    """The int64 position of the first "max" or "min" along an axis. NaN beats every number."""
    axis = normal_axis(axis, x.rank)
    size = x.shape[axis]
    if size == 0:
        raise GraphError(f"an empty axis has no {reducer}imum")
    found = equal(x, reduce(reducer, x, [axis], keepdims=True)) | isnan(x)
    places = iota(x.shape, axis, position_type(size))
    first = reduce("min", where(found, places, size_value(size, places.dtype)), [axis], keepdims)
    return cast(first, DType.int64)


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
