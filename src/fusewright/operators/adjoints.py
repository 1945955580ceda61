"""The reverse of sliding a window: gradients of pooling and convolution, which gather, not scatter.

Convolutions here take and give `[batch, *positions, channels]`.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.graph.control import branch
from fusewright.graph.dtypes import DType, Number
from fusewright.graph.index import Shape, Size, at_most, ceil_div, coordinates, maximum, minimum
from fusewright.graph.nodes import (
    Input,
    Iota,
    Node,
    Placement,
    cast,
    constant,
    size_value,
    view,
    where,
)
from fusewright.graph.reductions import reduce
from fusewright.graph.views import mosaic, narrow, overwrite, without_reshape
from fusewright.operators.arithmetic import equal, isfinite, widen
from fusewright.operators.products import labelled_product
from fusewright.operators.shapes import (
    merge_axes,
    move_axis,
    pad_axis,
    pad_or_crop,
    split_axis,
)
from fusewright.operators.windows import Slide, sliding_windows


def covering_windows(y: Node, slides: Sequence[Slide], shape: Shape, fill: Number) -> Node:
    """For each element of `shape`, y at the windows that may reach it, along new last axes."""
    depths = [ceil_div(slide.span, slide.stride) for slide in slides]
    position = list(coordinates([*shape, *depths]))
    for slide, depth, step in zip(slides, depths, position[len(shape) :], strict=True):
        last = (shape[slide.axis] - 1 + slide.before) // slide.stride
        y = pad_axis(y, slide.axis, depth - 1, maximum(last + 1 - y.shape[slide.axis], 0), fill)
        position[slide.axis] = (position[slide.axis] + slide.before) // slide.stride + step
    return view(y, [*shape, *depths], position[: len(shape)])


def spread_sum(y: Node, slides: Sequence[Slide], shape: Shape) -> Node:
    """Each element of `shape` gets the sum of y over the undilated windows that hold it."""
    terms = covering_windows(y, slides, shape, 0)
    at, steps = coordinates(terms.shape), range(len(shape), terms.rank)
    for slide, k in zip(slides, steps, strict=True):
        if slide.size % slide.stride != 0:
            behind = (terms.shape[k] - 1 - at[k]) * slide.stride
            tap = (at[slide.axis] + slide.before) % slide.stride + behind
            terms = where(
                Iota(terms.shape, DType.int64, (), tap) < size_value(slide.size), terms, 0
            )
    return reduce("add", terms, steps)


def overlap_add(y: Node, slides: Sequence[Slide], shape: Shape) -> Node:
    """The reverse of `sliding_windows` without dilation: y's last axes count the taps."""
    depths = [ceil_div(slide.size, slide.stride) for slide in slides]
    position, steps = list(coordinates([*shape, *depths])), range(len(shape), y.rank)
    for slide, depth, k in zip(slides, depths, steps, strict=True):
        last = (shape[slide.axis] - 1 + slide.before) // slide.stride
        y = pad_axis(y, slide.axis, depth - 1, maximum(last + 1 - y.shape[slide.axis], 0))
        y = pad_axis(y, k, 0, depth * slide.stride - slide.size)
        at, step = position[slide.axis] + slide.before, position[k]
        position[slide.axis] = at // slide.stride + (depth - 1 - step)
        position[k] = at % slide.stride + step * slide.stride
    return reduce("add", view(y, [*shape, *depths], position), steps)


def weight_gradient(y: Node, x: Node, slides: Sequence[Slide], groups: Size) -> Node:
    """`[outputs, channels of a group, *taps]`, from the gradient y of a convolution of x."""
    counted = [replace(slide, windows=y.shape[slide.axis]) for slide in slides]
    points, taps = range(x.rank - 1), [("tap", slide.axis) for slide in slides]
    product = labelled_product(
        _in_groups(y, y.rank - 1, groups),
        [*points, "group", "out"],
        _in_groups(sliding_windows(x, counted), x.rank - 1, groups),
        [*points, "group", "in", *taps],
        ["group", "out", *taps, "in"],
    )
    return move_axis(merge_axes(product, 0), -1, 1)


def transposed_convolution(
    y: Node, weights: Node, slides: Sequence[Slide], groups: Size, lengths: Shape
) -> Node:
    """Spreads y over `lengths` positions with `weights[y's channels, channels of a group, *taps]`.

    The fast way pads y with zeros, which a weight that is not finite would turn into NaNs.
    """
    # A branch fixes the layout. Channels that do not mix are best left as the caller laid them.
    is_planar = weights.shape[1] == 1 and all(slide.stride == 1 for slide in slides)
    is_planar = is_planar and isinstance(without_reshape(move_axis(y, -1, 1)), Input)
    fast = finite_transposed_convolution(y, weights, slides, groups, lengths, is_planar)
    pairs = zip(slides, lengths, strict=True)
    if not weights.dtype.is_float or all(_is_unpadded(y, *pair) for pair in pairs):
        return fast
    is_finite = reduce("min", isfinite(weights), range(weights.rank))
    slow = _spread_by_terms(y, weights, slides, groups, lengths)
    channels = 1 if is_planar else -1
    fast, slow = (move_axis(x, -1, channels) for x in (fast, slow))
    return move_axis(branch(is_finite, [fast], [slow], [fast, y, weights])[0], channels, -1)


def _is_unpadded(y: Node, slide: Slide, length: Size) -> bool:
    """Whether each tap that a position meets has an element of y."""
    is_covered = at_most(length + slide.before, y.shape[slide.axis] * slide.stride)
    return at_most(slide.span, slide.stride) and at_most(0, slide.before) and is_covered


def _spread_by_terms(
    y: Node, weights: Node, slides: Sequence[Slide], groups: Size, lengths: Shape
) -> Node:
    """A plain sum, without the terms for which y has no element."""
    y, weights = _in_groups(widen(y), y.rank - 1, groups), _in_groups(widen(weights), 0, groups)
    kept = [y.shape[0], *lengths, groups, weights.shape[2]]
    shape = (*kept, *weights.shape[3:], weights.shape[1])
    at = coordinates(shape)
    (batch, *positions, group, made), (*taps, given) = at[: len(kept)], at[len(kept) :]
    sources, is_met = [], constant(True, DType.bool)
    for slide, position, tap in zip(slides, positions, taps, strict=True):
        reach = position + slide.before - tap * slide.dilation
        sources.append(minimum(maximum(reach, 0) // slide.stride, y.shape[slide.axis] - 1))
        is_met &= equal(Iota(shape, DType.int64, (), reach - sources[-1] * slide.stride), 0)
    terms = view(y, shape, [batch, *sources, group, given])
    terms *= view(weights, shape, [group, given, made, *taps])
    return merge_axes(reduce("add", where(is_met, terms, 0), range(len(kept), len(shape))), -2)


def finite_transposed_convolution(
    y: Node,
    weights: Node,
    slides: Sequence[Slide],
    groups: Size,
    lengths: Shape,
    is_planar: bool = False,
) -> Node:
    """`transposed_convolution` for weights that are known to be finite. If it `is_planar`, the
    result lies channels first in memory.

    A position meets only the taps that equal it modulo the stride. So the phases within a stride
    are the further outputs of a plain convolution, and no zeros are put between y's elements.
    """
    for number, slide in enumerate(slides):
        if slide.stride != 1 and slide.dilation != 1:
            return _interleaved_taps(y, weights, slides, groups, lengths, number)
    before: list[Size] = [0] * y.rank
    after, plain, runs = list(before), [], []
    for slide, length in zip(slides, lengths, strict=True):
        first = slide.before // slide.stride
        count = (length - 1 + slide.before) // slide.stride + 1 - first
        runs.append(_phase_runs(slide))
        plain.append(Slide(slide.axis, runs[-1][0].taps, 1, slide.dilation, windows=count))
        before[slide.axis] = plain[-1].span - 1 - first
        after[slide.axis] = count + first - y.shape[slide.axis]
    windows = sliding_windows(pad_or_crop(y, before, after), plain)
    pieces = []
    for chosen in itertools.product(*runs):
        piece = _convolve_phases(windows, weights, slides, groups, chosen, is_planar)
        starts = (0, *(start for run in chosen for start in (0, run.first)), 0, 0)
        pieces.append((piece, Placement(starts, (1,) * len(starts))))
    last, corner = pieces[-1]
    result = mosaic(tuple(map(operator.add, corner.starts, last.shape)), pieces, last.dtype)
    for slide, length in zip(slides, lengths, strict=True):
        start = slide.before % slide.stride
        result = narrow(merge_axes(result, slide.axis), slide.axis, start, length)
    return merge_axes(result, -2)


class _PhaseRun(NamedTuple):
    """Neighbouring phases that have equally many taps."""

    first: int
    phases: int
    taps: Size


def _phase_runs(slide: Slide) -> list[_PhaseRun]:
    taps, longer = ceil_div(slide.size, slide.stride), slide.size % slide.stride
    if not isinstance(longer, int) or not longer:
        return [_PhaseRun(0, slide.stride, taps)]
    return [_PhaseRun(0, longer, taps), _PhaseRun(longer, slide.stride - longer, taps - 1)]


def _convolve_phases(
    windows: Node,
    weights: Node,
    slides: Sequence[Slide],
    groups: Size,
    runs: Sequence[_PhaseRun],
    is_planar: bool,
) -> Node:
    """`[batch, position, phase, ..., group, channel]`, for a run of phases along each axis."""
    rank = windows.rank - len(slides)
    for number, (slide, run) in enumerate(zip(slides, runs, strict=True)):
        axis, most = 2 + 2 * number, windows.shape[rank + number]
        windows = narrow(windows, rank + number, most - run.taps, run.taps)
        weights = _by_phase(weights, axis, slide.stride, run)
    axes = [slide.axis for slide in slides]
    points = [label for axis in axes for label in (axis, ("phase", axis))]
    product = labelled_product(
        _in_groups(windows, rank - 1, groups),
        ["batch", *axes, "group", "out", *(("tap", axis) for axis in axes)],
        _in_groups(weights, 0, groups),
        ["group", "out", "in", *((part, axis) for axis in axes for part in ("tap", "phase"))],
        ["batch", "group", "in", *points] if is_planar else ["batch", *points, "group", "in"],
    )
    return move_axis(move_axis(product, 1, -1), 1, -1) if is_planar else product


def _interleaved_taps(
    y: Node, weights: Node, slides: Sequence[Slide], groups: Size, lengths: Shape, number: int
) -> Node:
    """For a slide that is both strided and dilated. Taps that lie a multiple of the stride apart
    are a convolution without a stride, and each such set fills one phase of the result.

    Zeros between the taps would be simpler, but they would turn an infinity in y into NaNs.
    """
    slide, length = slides[number], lengths[number]
    shared = math.gcd(slide.stride, slide.dilation)
    sets, dilation = slide.stride // shared, slide.dilation // shared
    result = constant(0, y.dtype, [y.shape[0], *lengths, weights.shape[1] * groups])
    for first in range(sets):
        taps = maximum(ceil_div(slide.size - first, sets), 0)
        before = ceil_div(slide.before - first * slide.dilation, slide.stride)
        start = first * slide.dilation + before * slide.stride - slide.before
        count = maximum(ceil_div(length - start, slide.stride), 0)
        if 0 in (taps, count):
            continue
        own, counts = list(slides), list(lengths)
        own[number], counts[number] = Slide(slide.axis, taps, 1, dilation, before), count
        chosen = narrow(weights, 2 + number, first, taps, sets)
        phase = finite_transposed_convolution(y, chosen, own, groups, tuple(counts))
        starts: list[Size] = [0] * y.rank
        steps = [1] * y.rank
        starts[slide.axis], steps[slide.axis] = start, slide.stride
        result = overwrite(cast(result, phase.dtype), phase, starts, steps)
    return result


def _by_phase(weights: Node, axis: int, stride: int, run: _PhaseRun) -> Node:
    """Splits an axis of taps into a run's taps, reversed, and its phases."""
    last = (run.taps - 1) * stride + run.first
    # Only a size that is known at launch can fall short.
    weights = pad_axis(weights, axis, 0, maximum(0, last + run.phases - weights.shape[axis]))
    shape = [*weights.shape[:axis], run.taps, run.phases, *weights.shape[axis + 1 :]]
    at = list(coordinates(shape))
    at[axis : axis + 2] = [last - at[axis] * stride + at[axis + 1]]
    return view(weights, shape, at)


def _in_groups(x: Node, axis: int, groups: Size) -> Node:
    return split_axis(x, axis, [groups, x.shape[axis] // groups])
