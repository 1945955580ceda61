"""Maximum, average and adaptive pooling in any number of dimensions, with their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright.graph.dtypes import DType
from fusewright.graph.index import (
    Shape,
    Size,
    ceil_div,
    coordinates,
    exact_quotient,
    flatten,
    volume,
)
from fusewright.graph.nodes import Iota, Node, cast, constant, iota, size_value, where
from fusewright.graph.reductions import reduce, scatter
from fusewright.graph.views import reshape, take
from fusewright.operators.adjoints import covering_windows
from fusewright.operators.arithmetic import clip, equal, isnan, widen
from fusewright.operators.indexing import position_type
from fusewright.operators.resizing import along, repeat
from fusewright.operators.shapes import expand_dims, merge_axes, select, split_axis, with_rank
from fusewright.operators.statistics import mean
from fusewright.operators.windows import Slide, pool, sliding_windows


def _places(shape: Shape, count: int) -> Node:
    """The offset of each element within its own plane, in a shape that broadcasts."""
    plane = shape[-count:]
    offsets = Iota(plane, DType.int64, (), flatten(coordinates(plane), plane))
    return with_rank(cast(offsets, position_type(volume(plane))), len(shape))


def max_pool(x: Node, slides: Sequence[Slide]) -> tuple[Node, Node]:
    """Over the last axes. The second result is the place, within the plane of those axes, of a
    window's first maximum or of its last NaN."""
    count = len(slides)
    greatest, taps = pool("max", x, slides), range(x.rank, x.rank + count)
    values = sliding_windows(x, slides, x.dtype.limits[0])
    own = _places(x.shape, count)
    least, most = own.dtype.limits
    places = sliding_windows(own, slides, most)
    best = reshape(greatest, [*greatest.shape, *[1] * count])
    # Ranks order the candidates: the maxima by falling place below zero, the NaNs from zero up.
    ranks = where(equal(values, best), ~places, least)
    if x.dtype.is_float:  # A plain test for NaN would be made beforehand, in a pass of its own.
        ranks = where(values <= where(isnan(best), math.inf, best), ranks, places)
    best = reduce("max", ranks, taps)
    return greatest, where(best < 0, ~best, best)


def max_pool_scatter(gradient: Node, chosen: Node, count: int, shape: Shape) -> Node:
    """`max_pool_gradient` over the last `count` axes, at a cost that ignores the windows' size."""
    targets, shares = (merge_axes(x, -count, count) for x in (chosen, widen(gradient)))
    zeros = constant(0, shares.dtype, [*shape[:-count], volume(shape[-count:])])
    return reshape(scatter("add", zeros, targets, shares, -1, is_elementwise=True), shape)


def max_pool_gradient(gradient: Node, chosen: Node, slides: Sequence[Slide], shape: Shape) -> Node:
    """Each element asks the windows that hold it whether they chose it."""
    places = _places(shape, len(slides))
    own = reshape(places, [*places.shape, *[1] * len(slides)])
    chosen = covering_windows(cast(chosen, own.dtype), slides, shape, -1)
    gradients = covering_windows(widen(gradient), slides, shape, 0)
    return reduce("add", where(equal(chosen, own), gradients, 0), range(len(shape), own.rank))


def tap_counts(x: Node, slides: Sequence[Slide], margins: Sequence[tuple[Size, Size]]) -> Node:
    """What an average divides by: the taps of each window that lie in x or in its `margins`."""
    counts = constant(1, x.dtype.widened)
    for slide, (before, after) in zip(slides, margins, strict=True):
        if (before, after) == (slide.before, slide.after):
            counts = counts * size_value(slide.size, counts.dtype)
            continue
        length = x.shape[slide.axis]
        shape = [slide.count(length) if k == slide.axis else 1 for k in range(x.rank)]
        starts = iota(shape, slide.axis) * slide.stride - size_value(slide.before)
        first, end = (
            clip((size_value(limit) - starts + (slide.dilation - 1)) / slide.dilation, 0, taps)
            for taps in [size_value(slide.size)]
            for limit in (-before, length + after)
        )
        counts = counts * cast(end - first, counts.dtype)
    return counts


def _window_ends(window: Node, length: Size, count: Size) -> tuple[Node, Node]:
    """The first element of each adaptive window, and the one after its last."""
    start = window * size_value(length) / size_value(count)
    return start, ((window + 1) * size_value(length) + size_value(count - 1)) / size_value(count)


def _gathered_sum(x: Node, axis: int, places: Node, is_counted: Node) -> Node:
    values = take(x, places, axis)
    terms = where(along(is_counted, values, axis), values, 0)
    if places.shape[1] != 2:
        return reduce("add", terms, [axis + 1])
    return select(terms, axis + 1, 0) + select(terms, axis + 1, 1)


def adaptive_average(x: Node, counts: Shape) -> Node:
    """Averages the last axes over `counts` windows each, which are as even as they can be."""
    x = widen(x)
    for axis, count in enumerate(counts, x.rank - len(counts)):
        length = x.shape[axis]
        if (width := exact_quotient(length, count)) is not None:
            x = mean(split_axis(x, axis, [count, width]), [axis + 1])
            continue
        start, end = _window_ends(iota([count], 0), length, count)
        places = expand_dims(start, 1) + iota([ceil_div(length, count) + 1], 0)
        sums = _gathered_sum(x, axis, places, places < expand_dims(end, 1))
        x = sums / along(cast(end - start, x.dtype), x, axis)
    return x


def adaptive_average_gradient(gradient: Node, lengths: Shape) -> Node:
    """The last axis needs gathers of single elements, so it goes while the tensor is small."""
    gradient = widen(gradient)
    for axis, length in reversed(list(enumerate(lengths, gradient.rank - len(lengths)))):
        count = gradient.shape[axis]
        start, end = _window_ends(iota([count], 0), length, count)
        shares = gradient / along(cast(end - start, gradient.dtype), gradient, axis)
        if isinstance(width := exact_quotient(length, count), int):
            gradient = repeat(shares, axis, width)
            continue
        element, depth = iota([length, 1], 0), ceil_div(count, length) + 1
        windows = element * size_value(count) / size_value(length) + iota([depth], 0)
        is_inside = _window_ends(windows, length, count)[0] <= element
        gradient = _gathered_sum(shares, axis, windows, is_inside)
    return gradient
