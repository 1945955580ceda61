"""Reads images at positions that come from data, as `grid_sample` does."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fusewright.graph.dtypes import DType
from fusewright.graph.index import estimate, volume
from fusewright.graph.nodes import (
    Node,
    apply,
    broadcast_to,
    cast,
    constant,
    iota,
    size_value,
    where,
)
from fusewright.graph.reductions import reduce, scatter
from fusewright.graph.views import reshape, take
from fusewright.operators.arithmetic import greater_number, lesser_number, widen
from fusewright.operators.indexing import position_type
from fusewright.operators.resizing import Filter, Taps
from fusewright.operators.shapes import (
    expand_dims,
    merge_axes,
    move_axis,
    select,
    split_axis,
    stack,
)

Padding = Literal["zeros", "border", "reflection"]
# Positions are held to this, so that they fit an integer. It lies outside every image.
_FARTHEST = {DType.int32: 2.0**30, DType.int64: 2.0**40}
_LONG_ROW = 16  # channels


def mix(x: Node, taps: Sequence[Taps], are_inside: bool = False) -> Node:
    """`[batch, *points, channels]` from `x[batch, channels, *lengths]`, with the taps of each of
    those axes in the shape `[batch, *points]`. A tap outside x adds nothing.

    The channels of a point share its taps, so each tap reads one row of channels.
    """
    rows = _rows(x)
    terms = [
        _read(rows, corner) * expand_dims(cast(corner.weight, x.dtype.widened), -1)
        for corner in _corners(x, taps, are_inside)
    ]
    return functools.reduce(operator.add, terms)


class _Corner(NamedTuple):
    """One tap along each axis. `row` numbers the points of all images together."""

    row: Node
    is_inside: Node
    weights: Sequence[Node]

    @property
    def weight(self) -> Node:
        return functools.reduce(operator.mul, self.weights)


def _corners(x: Node, taps: Sequence[Taps], are_inside: bool = False) -> Iterator[_Corner]:
    for corner in itertools.product(*taps):
        first = corner[0][0]
        row = iota([x.shape[0], *[1] * (first.rank - 1)], 0, first.dtype)
        is_inside = constant(True, DType.bool)
        for (index, _), length in zip(corner, x.shape[2:], strict=True):
            row = row * size_value(length, row.dtype) + index
            if not are_inside:
                is_inside &= (index >= 0) & (index < size_value(length, row.dtype))
        yield _Corner(row, is_inside, [weight for _, weight in corner])


def _rows(x: Node) -> Node:
    return merge_axes(move_axis(x, 1, -1), 0, x.rank - 1)


def _read(rows: Node, corner: _Corner) -> Node:
    return where(expand_dims(corner.is_inside, -1), widen(take(rows, corner.row, 0)), 0)


def grid_sample(
    x: Node, grid: Node, smoothing: Filter | None, padding: Padding, align_corners: bool
) -> Node:
    """`grid[batch, *points, axis]` runs from -1 to 1, with x's last axis first. Without
    `smoothing`, the nearest element is read."""
    taps = [axis.taps(smoothing) for axis in _axes(x, grid, padding, align_corners)]
    return move_axis(mix(x, taps), -1, 1)


def grid_sample_gradients(
    gradient: Node, x: Node, grid: Node, is_linear: bool, padding: Padding, align_corners: bool
) -> tuple[Node, Node]:
    """Of x and of the grid, for the linear filter or for the nearest element."""
    axes, rows = _axes(x, grid, padding, align_corners), _rows(x)
    gradient = widen(move_axis(gradient, 1, -1))
    corners = list(_corners(x, [axis.taps(Filter(1) if is_linear else None) for axis in axes]))
    of_x = _spread(gradient, corners, x)
    if not is_linear:
        return of_x, constant(0, gradient.dtype, grid.shape)
    slopes = [constant(0, gradient.dtype) for _ in axes]
    for corner, signs in zip(corners, itertools.product((-1, 1), repeat=len(axes)), strict=True):
        met = reduce("add", _read(rows, corner) * gradient, [-1])
        for k, sign in enumerate(signs):
            others = [weight for n, weight in enumerate(corner.weights) if n != k]
            slopes[k] += functools.reduce(operator.mul, others, met) * sign
    of_grid = [slope * axis.slope() for slope, axis in zip(slopes, axes, strict=True)]
    return of_x, stack(of_grid[::-1], grid.rank - 1)


def _spread(gradient: Node, corners: Sequence[_Corner], x: Node) -> Node:
    """Adds each point's share of the gradient to its corners. Images are independent."""
    (images, channels), area, points = x.shape[:2], volume(x.shape[2:]), gradient.shape[:-1]
    dtype = corners[0].row.dtype
    first = iota([images, *[1] * (len(points) - 1)], 0, dtype) * size_value(area, dtype)
    # Long rows are best read once. For short ones, interleaving the corners would take longer.
    axis = len(points) if estimate(channels) >= _LONG_ROW else 1
    targets = stack([where(corner.is_inside, corner.row - first, -1) for corner in corners], axis)
    weights = stack([broadcast_to(corner.weight, points) for corner in corners], axis)
    shares = expand_dims(gradient, axis) * expand_dims(weights, -1)
    shares = reshape(shares, [images, volume(points[1:]) * len(corners), channels])
    targets = broadcast_to(reshape(targets, [*shares.shape[:2], 1]), shares.shape)
    zeros = constant(0, gradient.dtype, [images, area, channels])
    spread = scatter("add", zeros, targets, shares, 1, is_elementwise=True)
    return move_axis(split_axis(spread, 1, x.shape[2:]), -1, 1)


def _axes(x: Node, grid: Node, padding: Padding, align_corners: bool) -> list[_Axis]:
    grid, settings = widen(grid), (padding, align_corners, position_type(2 * x.size))
    return [
        _Axis(select(grid, -1, x.rank - 3 - k), size_value(n, grid.dtype), *settings)
        for k, n in enumerate(x.shape[2:])
    ]


@dataclass(frozen=True)
class _Axis:
    """Where the points lie along one axis of the image, which has `size` elements."""

    grid: Node
    size: Node
    padding: Padding
    align_corners: bool
    index_type: DType

    @property
    def _span(self) -> Node:
        return self.size - 1 if self.align_corners else self.size

    @property
    def _position(self) -> Node:
        scaled = (self.grid + 1) * (self._span / 2)
        return scaled if self.align_corners else scaled - 0.5

    def _reflected(self, position: Node) -> tuple[Node, Node]:
        """The position, and whether it now runs the other way."""
        if self.padding != "reflection":
            return position, constant(False, DType.bool)
        low, span = 0.0 if self.align_corners else -0.5, self._span
        distance = apply("abs", position - low)
        within = distance - apply("trunc", distance / (2 * span)) * (2 * span)
        reflected = where(span > 0, apply("min", within, 2 * span - within) + low, 0)
        return reflected, (position < low) ^ (within > span)

    def _padded(self, position: Node) -> Node:
        if self.padding == "zeros":
            return position
        position = greater_number(self._reflected(position)[0], constant(0, position.dtype))
        return lesser_number(position, self.size - 1)

    def slope(self) -> Node:
        """Of the padded position against the grid. It is 0 at a border."""
        if self.padding == "zeros":
            return self._span / 2
        position, is_turned = self._reflected(self._position)
        is_free = (position > 0) & (position < self.size - 1)
        return where(is_free, where(is_turned, -self._span, self._span) / 2, 0)

    def taps(self, smoothing: Filter | None) -> Taps:
        def index(at: Node) -> Node:
            farthest = _FARTHEST[self.index_type]
            return cast(where(apply("abs", at) < farthest, at, -farthest), self.index_type)

        if smoothing is None:
            return [
                (index(apply("round", self._padded(self._position))), constant(1, self.grid.dtype))
            ]
        # A linear filter pads the position, and a cubic one each of its taps.
        at = self._padded(self._position) if smoothing.radius == 1 else self._position
        below = apply("floor", at)
        places = [below + k for k in range(1 - smoothing.radius, smoothing.radius + 1)]
        places = places if smoothing.radius == 1 else [*map(self._padded, places)]
        return list(zip(map(index, places), (w for _, w in smoothing.taps(at)), strict=True))
