"""Operators that only move elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from fusewright.errors import GraphError
from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.rules.registry import Site, rule
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, at_most, ceil_div, total, volume
from fusewright.graph.layout import orders_for_transposing
from fusewright.graph.nodes import Node, apply, broadcast_to, constant, iota, size_value, where
from fusewright.graph.views import concatenate, narrow, normal_axis, pad, reshape, take, transpose
from fusewright.operators.arithmetic import floor_mod
from fusewright.operators.shapes import expand_dims, tile

Integers = Node | Sequence[int]


@rule("Reshape", since=5, narrow="moved")
def to_shape(site: Site, x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    sizes, wanted = site.sizes, site.trace.integers(shape)
    if volume(wanted) == x.size and all(at_most(int(isinstance(n, int)), n) for n in wanted):
        return reshape(x, wanted)
    free = []
    for axis, size in enumerate(wanted):
        if x.shape[axis : axis + 1] == (size,) or sizes.at_most(1, size):
            continue
        if sizes.equal(size, -1):
            free.append(axis)
        elif not sizes.equal(size, 0) or (axis >= x.rank and not allowzero):
            raise GraphError(f"{sizes.show(*wanted)} is no shape for {sizes.show(*x.shape)}")
        else:
            wanted[axis] = 0 if allowzero else x.shape[axis]
    if len(free) > 1:
        raise GraphError("a shape can hold -1 only once")
    for axis in free:
        wanted[axis] = sizes.quotient(x.size, volume(wanted[:axis] + wanted[axis + 1 :]))
    return sizes.reshape(x, wanted)


@rule("Flatten", narrow="moved")
def flatten(site: Site, x: Node, *, axis: int = 1) -> Node:
    axis = axis if axis == x.rank else normal_axis(axis, x.rank)
    return reshape(x, [volume(x.shape[:axis]), volume(x.shape[axis:])])


@rule("Squeeze", narrow="moved")
def squeeze(site: Site, x: Node, axes: Integers | None = None) -> Node:
    if axes is None:
        gone = [k for k, size in enumerate(x.shape) if site.sizes.equal(size, 1)]
    else:
        gone = site.axes(axes, x.rank)
    x = site.sizes.conform(x, [1 if k in gone else None for k in range(x.rank)])
    return reshape(x, [size for k, size in enumerate(x.shape) if k not in gone])


@rule("Unsqueeze", narrow="moved")
def unsqueeze(site: Site, x: Node, axes: Integers) -> Node:
    listed = site.fixed(axes)
    rank, sizes = x.rank + len(listed), iter(x.shape)
    new = site.axes(listed, rank)
    return reshape(x, [1 if k in new else next(sizes) for k in range(rank)])


@rule("Transpose", narrow="moved")
def permute(site: Site, x: Node, *, perm: Sequence[int] | None = None) -> Node:
    order = range(x.rank)[::-1] if perm is None else [normal_axis(k, x.rank) for k in perm]
    turned = transpose(x, order)
    site.trace.orders |= orders_for_transposing(x, order)
    return turned


@rule("Expand", narrow="moved")
def expand(site: Site, x: Node, shape: Node) -> Node:
    common = site.sizes.common(tuple(site.lengths(shape)), x.shape)
    return broadcast_to(site.sizes.toward(x, common), common)


@rule("Tile", since=6, narrow="moved")
def repeat(site: Site, x: Node, repeats: Node) -> Node:
    return tile(x, site.lengths(site.sizes.conform(repeats, [x.rank])))


@rule("Concat", since=4, narrow="moved")
def join(site: Site, *parts: Node, axis: int) -> Node:
    # Exporters start a growing tensor as an empty one, whose other dimensions need not fit.
    parts = tuple(x for x in parts if x.shape != (0,)) or parts
    axis = normal_axis(axis, parts[0].rank)
    parts = tuple(x for x in parts if x.rank <= axis or x.shape[axis] != 0) or parts
    shape = [None if k == axis else size for k, size in enumerate(parts[0].shape)]
    return concatenate([site.sizes.conform(x, shape) for x in parts], axis)


def pieces(site: Site, x: Node, axis: int, lengths: Sequence[Size]) -> list[Node]:
    axis = normal_axis(axis, x.rank)
    x = site.sizes.conform(x, [total(lengths) if k == axis else None for k in range(x.rank)])
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(x, axis, start, count) for start, count in zip(starts, lengths, strict=False)]


@rule("Split", since=2, narrow="moved")
def divide(
    site: Site, x: Node, split: Integers | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Node]:
    if split is not None:
        return pieces(site, x, axis, site.lengths(split))
    length, count = x.shape[normal_axis(axis, x.rank)], site.outputs
    each = ceil_div(length, count) if num_outputs else site.sizes.quotient(length, count)
    ends = [0, *(site.sizes.clamped(each * k, 0, length) for k in range(1, count)), length]
    return pieces(site, x, axis, [end - start for start, end in itertools.pairwise(ends)])


@rule("Slice", narrow="moved")
def cut(
    site: Site,
    x: Node,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Node | None = None,
) -> Node:
    firsts, lasts = (site.trace.integers(y) if isinstance(y, Node) else y for y in (starts, ends))
    chosen = site.axes(range(len(firsts)) if axes is None else axes, x.rank)
    strides = site.fixed(steps or [1] * len(chosen))
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        if not step:
            raise GraphError("its step is 0")
        length, back = x.shape[axis], int(step < 0)
        if length != 0:
            start = _bound(site, first, length, 0, length - back)
            span = (_bound(site, last, length, -back, length - back) - start) * (1 - 2 * back)
            count = ceil_div(span, abs(step)) if site.sizes.at_most(0, span) else 0
            if back:
                site.sizes.require(1, length, "it cannot reverse an axis that may be empty")
            x = narrow(x, axis, start, count, 1 if count == 1 else step)
    return x


def _bound(site: Site, given: Size, length: Size, least: Size, greatest: Size) -> Size:
    """No axis is longer than the limit, so beyond it a bound plainly means an end."""
    if isinstance(given, int) and abs(given) > limits.ELEMENTS:
        return greatest if given > 0 else least
    position = given if site.sizes.at_most(0, given) else given + length
    return site.sizes.clamped(position, least, greatest)


@rule("Pad", since=2)
def surround(
    site: Site,
    x: Node,
    pads: Integers,
    filler: Node | None = None,
    axes: Node | None = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Node:
    widths = site.trace.integers(pads) if isinstance(pads, Node) else list(pads)
    chosen = site.axes(axes or range(x.rank), x.rank)
    before: list[Size] = [0] * x.rank
    after = list(before)
    for axis, *ends in zip(chosen, widths[: len(chosen)], widths[len(chosen) :], strict=True):
        site.sizes.require(0, x.shape[axis] + total(ends), "it removes more than there is")
        first, last = (0 if site.sizes.at_most(0, width) else -width for width in ends)
        if site.sizes.at_most(first + last, x.shape[axis]):
            x = narrow(x, axis, first, x.shape[axis] - first - last)
            before[axis], after[axis] = ends[0] + first, ends[1] + last
        else:
            x, after[axis] = narrow(x, axis, 0, 0), x.shape[axis] + total(ends)
    if mode == "constant":
        has_filler = filler is not None and filler.size != 0
        fill = site.scalar(filler) if filler and has_filler else constant(value, x.dtype)
        return pad(x, before, after, fill)
    for axis, length in enumerate(x.shape):
        if (before[axis], after[axis]) != (0, 0):
            site.sizes.require(1, length, "an empty axis has nothing to pad with")
            at = iota([before[axis] + length + after[axis]], 0) - size_value(before[axis])
            x = take(x, _brought_inside(at, size_value(length), mode), axis)
    return x


def _brought_inside(at: Node, length: Node, mode: str) -> Node:
    period = apply("max", 2 * (length - 1), 1)
    turned = floor_mod(at, period)
    reflected = apply("min", turned, period - turned)
    return {"edge": at, "wrap": floor_mod(at, length), "reflect": reflected}[mode]


@rule("DepthToSpace")
def depth_to_space(site: Site, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    (batch, channels, height, width), side = x.shape, site.lengths([blocksize])[0]
    depth = site.sizes.quotient(channels, side * side)
    parts = {"DCR": [side, side, depth], "CRD": [depth, side, side]}[mode]
    blocks = site.sizes.reshape(x, [batch, *parts, height, width])
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    return reshape(transpose(blocks, order), [batch, depth, height * side, width * side])


@rule("Trilu")
def triangle(site: Site, x: Node, k: Node | None = None, *, upper: int = 1) -> Node:
    rows, columns = x.shape[-2:]
    above = iota([columns], 0) - expand_dims(iota([rows], 0), 1)
    diagonal = site.scalar(k) if k else constant(0, DType.int64)
    return where(above >= diagonal if upper else above <= diagonal, x, 0)
