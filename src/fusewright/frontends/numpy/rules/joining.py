"""Functions that lay out copies of arrays in a new one."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from fusewright.frontends.numpy.lazy import Lazy, is_lazy
from fusewright.frontends.numpy.rules import common
from fusewright.frontends.numpy.rules.common import (
    NO_VALUE,
    axes_of,
    element_type,
    require,
    rule,
    with_length,
)
from fusewright.frontends.numpy.rules.views import (
    along,
    at_least_1d,
    at_least_2d,
    integers,
    listed,
)
from fusewright.frontends.numpy.scalars import is_host_number, pinned
from fusewright.frontends.numpy.sizes import moves
from fusewright.frontends.numpy.trace import Trace
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, coordinates
from fusewright.graph.nodes import Node, broadcast_to, cast, iota, size_value, view, where
from fusewright.graph.views import concatenate, flip, narrow, reshape, take
from fusewright.graph.views import pad as surround
from fusewright.operators import shapes
from fusewright.operators.arithmetic import floor_mod


def _arrays(trace: Trace, arrays: Any) -> list[Lazy]:
    require(isinstance(arrays, list | tuple) or is_lazy(arrays), "this kind of sequence")
    return [trace.lazy(x) for x in arrays]


@rule(np.concatenate)
def join(trace: Trace, arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None) -> Any:
    parts = _arrays(trace, arrays)
    if axis is None:
        require(not any(map(is_host_number, arrays)), "a number among the arrays")
        parts, axis = [part.flatten() for part in parts], 0
    (k,) = axes_of(operator.index(axis), parts[0].ndim)
    element = element_type(np.concatenate([np.ones(0, x.dtype) for x in parts], dtype=dtype).dtype)
    first, nodes = parts[0]._shape, []
    for x in map(trace.read, parts):
        nodes.append(trace.sizes.conform(cast(x, element), with_length(first, k, x.shape[k])))
    order = common.order_of(trace, parts)
    joined = concatenate([common.arranged(x, order) for x in nodes], order.index(k) if order else k)
    return common.delivered(trace, trace.new(joined, order), out)


@rule(np.stack)
def stack(trace: Trace, arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None) -> Any:
    parts: list[Any] = [
        np.expand_dims(part, operator.index(axis)) for part in _arrays(trace, arrays)
    ]
    return join(trace, parts, axis, out, dtype=dtype)


@rule(np.hstack)
def stack_columns(trace: Trace, tup: Any, *, dtype: Any = None) -> Any:
    parts = [at_least_1d(trace, part) for part in _arrays(trace, tup)]
    return join(trace, parts, min(parts[0].ndim - 1, 1), dtype=dtype)


@rule(np.vstack)
def stack_rows(trace: Trace, tup: Any, *, dtype: Any = None) -> Any:
    return join(trace, [at_least_2d(trace, part) for part in _arrays(trace, tup)], dtype=dtype)


@rule(np.column_stack)
def stack_as_columns(trace: Trace, tup: Any) -> Any:
    return join(
        trace, [x if x.ndim > 1 else at_least_2d(trace, x).T for x in _arrays(trace, tup)], 1
    )


@rule(np.dstack)
def stack_in_depth(trace: Trace, tup: Any) -> Any:
    parts = [x if x.ndim > 2 else at_least_2d(trace, x)[..., None] for x in _arrays(trace, tup)]
    return join(trace, parts, 2)


@rule(np.append)
def append(trace: Trace, arr: Any, values: Any, axis: Any = None) -> Any:
    return join(trace, _arrays(trace, [arr, values]), axis)


def _pairs(values: Any, rank: int) -> Any:
    """A value for either side of each axis."""
    return np.broadcast_to(np.array(pinned(values), object), (rank, 2))


def _border(trace: Trace, x: Node, axis: int, width: Size, mode: str, is_after: bool) -> Node:
    size = x.shape[axis]
    if mode == "edge":
        edge = narrow(x, axis, size - 1 if is_after else 0, 1)
        return broadcast_to(edge, with_length(x.shape, axis, width))
    skipped = int(mode == "reflect")
    sizes = trace.sizes
    if not sizes.at_most(width + skipped, size):  # it goes round more than once
        length, count = sizes.pin(size), sizes.pin(width)
        picks = np.pad(np.arange(length), count, mode)  # type: ignore[call-overload]
        return take(x, trace.read(picks[count + length :] if is_after else picks[:count]), axis)
    if mode == "wrap":
        return narrow(x, axis, 0 if is_after else size - width, width)
    return flip(narrow(x, axis, size - skipped - width if is_after else skipped, width), axis)


@rule(np.pad)
def pad(trace: Trace, array: Lazy, pad_width: Any, mode: Any = "constant", **named: Any) -> Any:
    fill: Any = named.pop("constant_values", 0) if mode == "constant" else 0
    require(mode in ("constant", "edge", "wrap", "reflect", "symmetric") and not named, "this mode")
    require(not is_lazy(fill) or not fill.ndim, "an array of fills")
    x, given = trace.read(array), _pairs(pad_width, array.ndim)
    require(all(type(n) is not bool and operator.index(n) >= 0 for n in given.flat), "this width")
    widths = [[trace.size(n) for n in pair] for pair in given]
    if mode == "constant" and (is_host_number(fill) or is_lazy(fill)):
        before, after = ([pair[side] for pair in widths] for side in (0, 1))
        x = surround(x, before, after, common.node(trace, fill, x.dtype))
        widths = []
    for axis, pair in enumerate(widths):
        borders = []
        for is_after, width in enumerate(pair):
            if mode == "constant":
                value = common.node(trace, _pairs(fill, x.rank)[axis, is_after], x.dtype)
                borders.append(broadcast_to(value, with_length(x.shape, axis, width)))
            else:
                borders.append(_border(trace, x, axis, width, mode, bool(is_after)))
        x = concatenate([borders[0], x, borders[1]], axis)
    return common.fresh(trace, x, common.named_order(trace, "A", array))


def _shift(trace: Trace, number: Any, size: Size) -> Size:
    """The same shift, of at most the size in either direction."""
    sizes, amount = trace.sizes, trace.known_size(number)
    if amount is None or (moves(amount) and not sizes.decide(0, amount)):
        x = trace.read(number)
        require(not x.rank and x.dtype.kind == "i", "this shift")
        return trace.bind(floor_mod(cast(x, DType.int64), size_value(size)), size)
    if sizes.decide(-size, amount) and sizes.decide(amount, size):
        return amount
    return amount % size if sizes.decide(0, amount) else -(-amount % size)


@rule(np.roll)
def roll(trace: Trace, a: Lazy, shift: Any, axis: Any = None) -> Any:
    x, sizes = trace.read(a), trace.sizes
    rolled = reshape(x, [x.size]) if axis is None else x
    amounts, axes = listed(shift), integers(0 if axis is None else axis)
    for number, k in np.broadcast(range(len(amounts)), axes):
        (k,) = axes_of(k, rolled.rank)
        size = rolled.shape[k]
        amount = _shift(trace, amounts[number], size)
        cut = size - amount if sizes.at_most(0, amount) else -amount
        rolled = concatenate([narrow(rolled, k, cut, size - cut), narrow(rolled, k, 0, cut)], k)
    order = None if axis is None else common.named_order(trace, "K", a)
    return common.fresh(trace, reshape(rolled, x.shape), order)


@rule(np.diff)
def differences(
    trace: Trace,
    a: Any,
    n: Any = 1,
    axis: Any = -1,
    prepend: Any = NO_VALUE,
    append: Any = NO_VALUE,
) -> Any:
    a = trace.lazy(a)
    (k,), shape = axes_of(operator.index(axis), a.ndim), a._shape
    require(operator.index(n) >= 0, "this order")
    if n == 0:
        return a
    parts = [trace.lazy(part) for part in (prepend, a, append) if part is not NO_VALUE]
    if len(parts) > 1:
        edge = with_length(shape, k, 1)
        a = join(
            trace, [x if x.ndim else trace.new(broadcast_to(trace.read(x), edge)) for x in parts], k
        )
    for _ in range(n):
        later, earlier = a[along(k, slice(1, None))], a[along(k, slice(None, -1))]
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@rule(np.tile)
def tile(trace: Trace, A: Lazy, reps: Any) -> Any:
    counts = integers(reps)
    require(min(counts, default=1) > 0, "this count")
    if max(counts, default=1) == 1:  # a copy, which keeps the order of memory
        return np.copy(A[(*[None] * (len(counts) - A.ndim), ...)])
    return trace.new(shapes.tile(trace.read(A), [trace.size(n) for n in counts]))


@rule(np.repeat, "repeat")
def repeat(trace: Trace, a: Lazy, repeats: Any, axis: Any = None) -> Any:
    x = trace.read(a.flatten() if axis is None else a)
    (k,) = axes_of(0 if axis is None else operator.index(axis), x.rank)
    require(is_host_number(repeats) and repeats > 0, "this count")
    count = trace.size(repeats)
    shape = with_length(x.shape, k, x.shape[k] * count)
    at = coordinates(shape)
    return trace.new(view(x, shape, (*at[:k], at[k] // count, *at[k + 1 :])))


@rule(np.meshgrid)
def grid(trace: Trace, *xi: Any, indexing: str = "xy", sparse: bool = False) -> Any:
    require(indexing in ("xy", "ij"), "this indexing")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[1::-1] if len(xi) > 1 else axes
    vectors = [trace.read(x) for x in xi]
    nodes = [
        reshape(x, [x.size if k == axis else 1 for k in range(len(xi))])
        for x, axis in zip(vectors, axes, strict=True)
    ]
    made = map(trace.new, nodes if sparse else trace.sizes.broadcast(nodes))
    sequence: Any = type(np.meshgrid())  # a list before NumPy 2
    return sequence(made)


def _triangle(is_lower: bool, trace: Trace, m: Lazy, k: Any = 0) -> Any:
    require(m.ndim > 1, "a vector")
    x = trace.read(m)
    above = iota(x.shape, x.rank - 1) - iota(x.shape, x.rank - 2)
    offset = size_value(trace.size(k))
    kept = where(above <= offset if is_lower else above >= offset, x, 0)
    return common.fresh(trace, kept, common.order_from(trace, np.tril, [m]))


rule(np.tril)(lambda *args, **named: _triangle(True, *args, **named))
rule(np.triu)(lambda *args, **named: _triangle(False, *args, **named))
