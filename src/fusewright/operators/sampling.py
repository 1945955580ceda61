"""Reads images at positions that come from data, as `grid_sample` does."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Literal

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, volume
from fusewright.graph.nodes import Node, apply, cast, constant, iota, size_value, where
from fusewright.graph.views import reshape, take
from fusewright.operators.arithmetic import greater_number, lesser_number, widen
from fusewright.operators.indexing import in_range
from fusewright.operators.resizing import Filter, Taps
from fusewright.operators.shapes import expand_dims, move_axis, select

Padding = Literal["zeros", "border", "reflection"]
# Positions are held to this, so that they fit an integer. It lies outside every image.
_FARTHEST = 2.0**40


def mix(x: Node, taps: Sequence[Taps], are_inside: bool = False) -> Node:
    """`[batch, *points, channels]` from `x[batch, channels, *lengths]`, with the taps of each of
    those axes in the shape `[batch, *points]`. A tap outside x adds nothing.

    The channels of a point share its taps, so each tap reads one row of channels.
    """
    batch, channels, *lengths = x.shape
    rows = reshape(move_axis(x, 1, -1), [batch * volume(lengths), channels])
    terms = []
    for corner in itertools.product(*taps):
        row = iota([batch, *[1] * (corner[0][0].rank - 1)], 0)
        is_inside = constant(True, DType.bool)
        for (index, _), length in zip(corner, lengths, strict=True):
            row = row * size_value(length) + index
            is_inside = is_inside if are_inside else is_inside & in_range(index, length)
        weight = functools.reduce(operator.mul, (weight for _, weight in corner))
        value = where(expand_dims(is_inside, -1), widen(take(rows, row, 0)), 0)
        terms.append(value * expand_dims(cast(weight, value.dtype), -1))
    return functools.reduce(operator.add, terms)


def grid_sample(
    x: Node, grid: Node, smoothing: Filter | None, padding: Padding, align_corners: bool
) -> Node:
    """`grid[batch, *points, axis]` runs from -1 to 1, with x's last axis first. Without
    `smoothing`, the nearest element is read."""
    taps = [
        _taps(select(widen(grid), -1, x.rank - 3 - k), n, smoothing, padding, align_corners)
        for k, n in enumerate(x.shape[2:])
    ]
    return move_axis(mix(x, taps), -1, 1)


def _taps(
    grid: Node, length: Size, smoothing: Filter | None, padding: Padding, align_corners: bool
) -> Taps:
    size = size_value(length, grid.dtype)
    at = (grid + 1) * ((size - 1) / 2) if align_corners else (grid + 1) * (size / 2) - 0.5

    def padded(position: Node) -> Node:
        if padding == "reflection":
            low, span = (0.0, size - 1) if align_corners else (-0.5, size)
            distance = apply("abs", position - low)
            within = distance - apply("trunc", distance / (2 * span)) * (2 * span)
            position = where(span > 0, apply("min", within, 2 * span - within) + low, 0)
        if padding != "zeros":
            position = lesser_number(greater_number(position, constant(0, size.dtype)), size - 1)
        return position

    def index(position: Node) -> Node:
        return cast(where(apply("abs", position) < _FARTHEST, position, -_FARTHEST), DType.int64)

    if smoothing is None:
        return [(index(apply("round", padded(at))), constant(1, grid.dtype))]
    # A linear filter pads the position, and a cubic one each of its taps.
    at = padded(at) if smoothing.radius == 1 else at
    below = apply("floor", at)
    places = [below + k for k in range(1 - smoothing.radius, smoothing.radius + 1)]
    places = places if smoothing.radius == 1 else [padded(place) for place in places]
    return list(zip(map(index, places), (w for _, w in smoothing.taps(at)), strict=True))
