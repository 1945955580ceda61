"""Functions that give another view of the same memory, wherever NumPy's do."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fusewright.frontends.numpy import layout
from fusewright.frontends.numpy.graph_breaks import NothingToCompile
from fusewright.frontends.numpy.lazy import Lazy
from fusewright.frontends.numpy.rules.common import axes_of, require, rule
from fusewright.frontends.numpy.trace import Trace
from fusewright.graph.index import Size, coordinates, exact_quotient, volume
from fusewright.graph.nodes import view
from fusewright.graph.views import reshape, transpose
from fusewright.operators import windows


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value]


def integers(value: Any) -> list[int]:
    return [operator.index(n) for n in listed(value)]


def lengths(trace: Trace, value: Any) -> list[Size]:
    require(not any(type(n) is bool for n in listed(value)), "a bool as a length")
    return [trace.size(n) for n in listed(value)]


@rule(np.shape, takes_empty=True)
def shape(trace: Trace, a: Lazy) -> tuple[int, ...]:
    return a.shape


@rule(np.ndim, takes_empty=True)
def rank(trace: Trace, a: Lazy) -> int:
    return a.ndim


@rule(np.size, takes_empty=True)
def size(trace: Trace, a: Lazy, axis: Any = None) -> Any:
    return a.size if axis is None else a.shape[axis]


@rule(np.real, "real", "conj", "conjugate")
def real_part(trace: Trace, val: Lazy) -> Lazy:
    require(val.dtype.kind in "iuf", "this type")
    return val


@rule(np.transpose, "T", takes_empty=True)
def permute(trace: Trace, a: Lazy, axes: Any = None) -> Any:
    order = list(reversed(range(a.ndim))) if axes is None else axes_of(integers(axes), a.ndim)
    if a._is_scalar:
        return a
    window = transpose(trace.place(a).window, order)
    return trace.view(a, window, (np.ndarray.transpose, tuple(order)))


@rule("transpose")
def permute_method(trace: Trace, a: Lazy, *axes: Any) -> Any:
    return permute(trace, a, axes[0] if len(axes) == 1 else axes or None)


@rule(np.swapaxes, "swapaxes")
def swap_axes(trace: Trace, a: Lazy, axis1: Any, axis2: Any) -> Any:
    order = list(range(a.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return permute(trace, a, order)


@rule("mT")
def swap_last(trace: Trace, a: Lazy) -> Any:
    return swap_axes(trace, a, -1, -2)


@rule(np.moveaxis)
def move_axes(trace: Trace, a: Lazy, source: Any, destination: Any) -> Any:
    placed = dict(zip(axes_of(destination, a.ndim), axes_of(source, a.ndim), strict=True))
    others = (axis for axis in range(a.ndim) if axis not in placed.values())
    return permute(trace, a, [placed[k] if k in placed else next(others) for k in range(a.ndim)])


def _new_shape(trace: Trace, old: Sequence[Size], wanted: list[Any]) -> list[Size]:
    sizes, shape = trace.sizes, lengths(trace, wanted)
    unknown = [k for k, n in enumerate(shape) if not sizes.at_most(1, n)]
    if unknown:
        require(len(unknown) == 1 and sizes.equal(shape[unknown[0]], -1), "this shape")
        known = volume(n for k, n in enumerate(shape) if k not in unknown)
        rest = exact_quotient(volume(old), known)
        shape[unknown[0]] = volume(old) // known if rest is None else rest
    return shape


@rule(np.reshape)
def reshaped(trace: Trace, a: Lazy, shape: Any = None, order: Any = "C", **named: Any) -> Any:
    wanted = listed(named.pop("newshape", shape))
    require(not named and order in ("C", "F"), "this option")
    if order == "F":
        return reshaped(trace, a.T, wanted[::-1]).T
    place, sizes = trace.place(a), trace.sizes
    old = place.window.shape
    new = _new_shape(trace, old, wanted)
    if not place.is_dense and [n for n in old if n != 1] != [n for n in new if n != 1]:
        sizes.pin_all([*old, *new])
        if not layout.reshapes_in_place(*place.layout, sizes.shape(new)):
            a = trace.new(trace.read(a))
    window = trace.place(a).window
    if volume(new) != window.size:
        window = sizes.conform(reshape(window, [window.size]), [volume(new)])
    result = trace.view(a, reshape(window, new), (np.ndarray.reshape, tuple(wanted)))
    return result[()] if a._is_scalar and not wanted else result


@rule("reshape")
def reshape_method(trace: Trace, a: Lazy, *shape: Any, order: Any = "C") -> Any:
    require(shape, "no shape")
    return reshaped(trace, a, shape[0] if len(shape) == 1 else shape, order)


@rule("flatten")
def flatten(trace: Trace, a: Lazy, order: Any = "C") -> Any:
    require(order in ("C", "F"), "this order")
    x = trace.read(a.T if order == "F" else a)
    return trace.new(reshape(x, [x.size]))


@rule(np.ravel, "ravel")
def ravel(trace: Trace, a: Lazy, order: Any = "C") -> Any:
    require(order in ("C", "F"), "this order")
    a = a.T if order == "F" else a
    return reshaped(trace, a, -1) if is_contiguous(trace, a) else flatten(trace, a)


def is_contiguous(trace: Trace, a: Lazy) -> bool:
    place = trace.place(a)
    if not place.is_dense:
        place.sizes.pin_all(place.window.shape)
    return layout.is_contiguous(*place.layout)


@rule(np.expand_dims)
def expand_dims(trace: Trace, a: Lazy, axis: Any) -> Any:
    rank = a.ndim + len(integers(axis))
    added = axes_of(axis, rank)
    return a[(*(None if k in added else slice(None) for k in range(rank)), ...)]


@rule(np.squeeze, "squeeze")
def squeeze(trace: Trace, a: Lazy, axis: Any = None) -> Any:
    sizes, shape = trace.sizes, a._shape
    named = axes_of(axis, a.ndim)
    dropped = [k for k in named if sizes.at_most(shape[k], 1)]
    require(axis is None or dropped == named, "dropping a longer axis")
    return a[(*(0 if k in dropped else slice(None) for k in range(a.ndim)), ...)] if dropped else a


@rule(np.atleast_1d)
def at_least_1d(trace: Trace, a: Lazy, /) -> Any:
    return a if a.ndim else a[None]


@rule(np.atleast_2d)
def at_least_2d(trace: Trace, a: Lazy, /) -> Any:
    return a if a.ndim >= 2 else a[(None,) * (2 - a.ndim)]


@rule(np.flip)
def flip(trace: Trace, m: Lazy, axis: Any = None) -> Any:
    flipped = axes_of(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if k in flipped else 1) for k in range(m.ndim))]


rule(np.flipud)(lambda trace, m: flip(trace, m, 0))
rule(np.fliplr)(lambda trace, m: flip(trace, m, 1))


@rule(np.broadcast_to)
def broadcast(trace: Trace, array: Lazy, shape: Any) -> Any:
    wanted, window = lengths(trace, shape), trace.place(array).window
    if not all(trace.sizes.at_most(1, n) for n in wanted):
        raise NothingToCompile("an array is empty")
    require(len(wanted) >= array.ndim, "this shape")
    spread = trace.sizes.stretch(window, tuple(wanted))
    return trace.view(array, spread, (np.broadcast_to, tuple(listed(shape))), is_writable=False)


@rule(np.diagonal, "diagonal")
def diagonal(trace: Trace, a: Lazy, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    window, sizes = trace.place(a).window, trace.sizes
    shift, (first, second) = operator.index(offset), axes_of([axis1, axis2], a.ndim)
    starts = {first: max(-shift, 0), second: max(shift, 0)}
    rows, columns = (window.shape[axis] - start for axis, start in starts.items())
    length = rows if sizes.at_most(rows, columns) else columns
    if not sizes.at_most(1, length):
        raise NothingToCompile("an array is empty")
    shape = [*(n for k, n in enumerate(window.shape) if k not in starts), length]
    *outer, along = coordinates(shape)
    others = iter(outer)
    position = [along + starts[k] if k in starts else next(others) for k in range(a.ndim)]
    step = np.diagonal, shift, first, second
    return trace.view(a, view(window, shape, position), step, is_writable=False)


@rule(sliding_window_view)
def sliding_windows(trace: Trace, x: Lazy, window_shape: Any, axis: Any = None) -> Any:
    window, widths, axes = trace.place(x).window, integers(window_shape), axes_of(axis, x.ndim)
    slides = [
        windows.Slide(k, width, windows=window.shape[k] - width + 1)
        for k, width in zip(axes, widths, strict=True)
    ]
    fits = (trace.sizes.at_most(slide.size, window.shape[slide.axis]) for slide in slides)
    require(all(fits), "a window that is longer than its array")
    return trace.view(
        x,
        windows.sliding_windows(window, slides),
        (sliding_window_view, tuple(widths), tuple(axes)),
        is_writable=False,
    )


def along(axis: int, part: Any) -> tuple[Any, ...]:
    """The index that applies `part` to one axis."""
    return (*[slice(None)] * axis, part)


@rule(np.array_split)
def split_unevenly(trace: Trace, ary: Lazy, indices_or_sections: Any, axis: Any = 0) -> Any:
    (k,) = axes_of(operator.index(axis), ary.ndim)
    cuts = listed(indices_or_sections)
    if not isinstance(indices_or_sections, Sequence):
        cuts = integers(indices_or_sections)
        require(cuts[0] > 0, "this count")
        each, extra = ary.shape[k] // cuts[0], operator.index(ary.shape[k] % cuts[0])
        cuts = [n * each + min(n, extra) for n in range(1, cuts[0])]
    return [ary[along(k, slice(a, b))] for a, b in zip([None, *cuts], [*cuts, None], strict=True)]


@rule(np.split)
def split(trace: Trace, ary: Lazy, indices_or_sections: Any, axis: Any = 0) -> Any:
    if not isinstance(indices_or_sections, Sequence):
        count = operator.index(indices_or_sections)
        require(count > 0 and ary.shape[axis] % count == 0, "an uneven split")
    return split_unevenly(trace, ary, indices_or_sections, axis)
