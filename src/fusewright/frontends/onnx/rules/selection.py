"""Operators that sort, or whose results have a size that depends on data."""

from __future__ import annotations

import math

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.frontends.onnx.rules.registry import Site, rule
from fusewright.graph import control
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, volume
from fusewright.graph.nodes import (
    Node,
    apply,
    broadcast_to,
    cast,
    constant,
    iota,
    parameter,
    size_value,
    where,
)
from fusewright.graph.reductions import reduce, scan, scatter
from fusewright.graph.views import narrow, normal_axis, overwrite, reshape, take
from fusewright.operators.arithmetic import equal, not_equal
from fusewright.operators.indexing import take_along
from fusewright.operators.shapes import expand_dims, move_axis, select, stack
from fusewright.operators.sorting import sort_key, sorting_order, true_positions
from fusewright.operators.statistics import arg_extreme

_MOST_KEYS = 64  # elements of the slices that Unique compares
_GREATEST = float(np.finfo(np.float32).max)


def _positions(site: Site, flags: Node) -> Node:
    """Of the true elements, as if in one row. Equal flags share their count, and so a symbol."""
    if (key := ("positions", flags)) not in site.trace.shared:
        row = reshape(cast(flags, DType.bool), [flags.size])
        count = site.trace.count(reduce("add", cast(row, DType.int64), [0]))
        site.trace.shared[key] = true_positions(row, count)
    positions: Node = site.trace.shared[key]
    return positions


def _coordinates(site: Site, positions: Node, shape: tuple[Size, ...]) -> list[Node]:
    columns = []
    for axis, size in enumerate(shape):
        column = positions / size_value(volume(shape[axis + 1 :]))
        columns.append(apply("rem", column, size_value(size)) if axis else column)
        site.trace.extents[columns[-1]] = size
    return columns


@rule("NonZero")
def nonzero(site: Site, x: Node) -> Node:
    positions = _positions(site, x)
    if not x.rank:
        return constant(0, DType.int64, [0, *positions.shape])
    return stack(_coordinates(site, positions, x.shape), 0)


@rule("Compress", narrow="moved")
def compress(site: Site, x: Node, condition: Node, *, axis: int | None = None) -> Node:
    x, axis = (reshape(x, [x.size]), 0) if axis is None else (x, normal_axis(axis, x.rank))
    (length,) = condition.shape
    shorter = length if site.sizes.at_most(length, x.shape[axis]) else x.shape[axis]
    return take(x, _positions(site, narrow(condition, 0, 0, shorter)), axis)


@rule("TopK")
def extremes(
    site: Site, x: Node, k: Node | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Node]:
    (count,), rows = site.lengths(k if isinstance(k, Node) else [k]), move_axis(x, axis, -1)
    site.sizes.require(count, rows.shape[-1], "it asks for more elements than there are")
    key = ~sort_key(rows) if largest else sort_key(rows)
    if count == 1:
        order = arg_extreme("min", key, -1, keepdims=True)
    else:
        order = narrow(sorting_order([key], site.trace.depth), -1, 0, count)
    return [move_axis(y, -1, axis) for y in (take_along(rows, order, -1), order)]


@rule("Unique")
def unique(site: Site, x: Node, *, axis: int | None = None, sorted: int = 1) -> list[Node]:
    x, axis = (reshape(x, [x.size]), 0) if axis is None else (x, normal_axis(axis, x.rank))
    slices = move_axis(x, axis, 0)
    length, width = slices.shape[0], site.sizes.fixed(volume(slices.shape[1:]))
    if width > _MOST_KEYS:
        raise UnsupportedError(f"it compares slices of more than {_MOST_KEYS} elements")
    rows, at = sort_key(site.sizes.reshape(slices, [length, width])), iota([length], 0)
    keys = [select(rows, 1, k) for k in range(width)] or [constant(0, DType.int8, [length])]
    order = sorting_order(keys, site.trace.depth)
    differs = not_equal(take(rows, order, 0), take(rows, take(order, at - 1, 0), 0))
    is_first = reduce("max", differs, [1]) | equal(at, 0)
    first = take(order, _positions(site, is_first), 0)
    groups = scatter(None, at, order, scan("add", cast(is_first, DType.int64), 0) - 1, 0)
    if not sorted:
        by_place, numbers = sorting_order([first], site.trace.depth), iota(first.shape, 0)
        first, groups = (
            take(first, by_place, 0),
            take(scatter(None, numbers, by_place, numbers, 0), groups, 0),
        )
    counts = scatter("add", constant(0, DType.int64, first.shape), groups, size_value(1), 0)
    return [take(x, first, axis), first, groups, counts]


@rule("NonMaxSuppression")
def suppress_overlaps(
    site: Site,
    boxes: Node,
    scores: Node,
    most: Node | None = None,
    overlap: Node | None = None,
    threshold: Node | None = None,
    *,
    center_point_box: int = 0,
) -> Node:
    """Each round chooses the best remaining box of every class, and drops those that it covers."""
    batch, classes, count = scores.shape
    boxes = expand_dims(site.sizes.conform(boxes, [batch, count, 4]), 1)
    wanted = apply("min", site.scalar(most) if most else size_value(0), size_value(count))
    rounds = site.trace.count(apply("max", wanted, 0))
    if 0 in (rounds, scores.size):
        return constant(0, DType.int64, [0, 3])
    a, b, c, d = (select(boxes, -1, k) for k in range(4))
    if center_point_box:
        a, b, c, d = a - c / 2, b - d / 2, a + c / 2, b + d / 2
    edges = [apply(end, *pair) for pair in ((a, c), (b, d)) for end in ("min", "max")]
    is_eligible = scores > site.scalar(threshold) if threshold else equal(scores, scores)
    initial = [_any(is_eligible), is_eligible, constant(-1, DType.int64, [batch, classes, rounds])]
    carried = [parameter(x.shape, x.dtype) for x in initial]
    (_, remains, chosen), counter = carried, control.counter(site.trace.depth, rounds)
    best = arg_extreme("max", where(remains, apply("max", scores, -_GREATEST), -math.inf), 2, True)
    own = [take_along(broadcast_to(edge, scores.shape), best, 2) for edge in edges]
    limit = site.scalar(overlap) if overlap else constant(0, boxes.dtype)
    left = remains & ~(_share_of_union(edges, own) > limit) & not_equal(iota([count], 0), best)
    best = where(reduce("max", remains, [2], keepdims=True), best, -1)
    following = [_any(left), left, overwrite(chosen, best, [0, 0, counter], [1, 1, 1])]
    outside = [scores, limit, *edges]
    picked = control.loop(counter, carried, initial, following, outside, is_conditional=True)[2]
    positions = _positions(site, picked >= 0)
    columns = _coordinates(site, positions, picked.shape)[:2]
    return stack([*columns, take(reshape(picked, [picked.size]), positions, 0)], 1)


def _any(flags: Node) -> Node:
    return reduce("max", flags, range(flags.rank))


def _share_of_union(a: list[Node], b: list[Node]) -> Node:
    """Of two boxes, each given as its low and high edge along both axes."""
    height, width = (
        apply("max", apply("min", a[k + 1], b[k + 1]) - apply("max", a[k], b[k]), 0) for k in (0, 2)
    )
    first, second = ((x[1] - x[0]) * (x[3] - x[2]) for x in (a, b))
    return height * width / (first + second - height * width)
