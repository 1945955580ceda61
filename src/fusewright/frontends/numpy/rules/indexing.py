"""Reading and writing by slices, by integer arrays and under masks."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.frontends.numpy import layout
from fusewright.frontends.numpy.lazy import Lazy, is_lazy
from fusewright.frontends.numpy.rules import common, masks
from fusewright.frontends.numpy.rules.common import axes_of, element_type, require, rule
from fusewright.frontends.numpy.rules.creation import nested
from fusewright.frontends.numpy.scalars import is_host_number
from fusewright.frontends.numpy.sizes import LARGEST_SIZE, moves
from fusewright.frontends.numpy.storage import Picks
from fusewright.frontends.numpy.trace import Trace
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Shape, Size, ceil_div, coordinates, minimum, volume
from fusewright.graph.nodes import Node, apply, cast, constant, size_value, view, where
from fusewright.graph.views import narrow, reshape, take
from fusewright.operators.indexing import in_range, offsets_along, take_along
from fusewright.operators.shapes import expand_dims, select


def _is_array(item: Any) -> bool:
    return common.is_array(item) or type(item) in (np.ndarray, list, tuple, range)


def _is_gathered(trace: Trace, items: list[Any]) -> bool:
    """One element at a place from data is picked as an array of them is, which needs no symbol."""
    is_from_data = all(is_lazy(item) and trace.known_size(item) is None for item in items)
    return any(map(_is_array, items)) or (bool(items) and is_from_data)


def _spelled_out(key: Any, rank: int) -> list[Any]:
    """An item for every axis. An ellipsis stays, before those that it stands for."""
    items = list(key) if type(key) is tuple else [key]
    require(not any(isinstance(item, bool | np.bool_) for item in items), "a boolean index")
    gaps = [k for k, item in enumerate(items) if item is ...]
    missing = rank - sum(item is not None and item is not ... for item in items)
    require(len(gaps) <= 1 and missing >= 0, "this index")
    at = gaps[0] + 1 if gaps else len(items)
    return [*items[:at], *[slice(None)] * missing, *items[at:]]


def _from_data(trace: Trace, number: Any, size: Size) -> Node | None:
    """An index that the kernel computes, counted from the start."""
    if trace.known_size(number) is not None:
        return None
    x = trace.read(number)
    require(not x.rank and x.dtype.is_integer, "an index that is no integer")
    if x.dtype is DType.uint64:
        x = apply("min", x, LARGEST_SIZE)
    x = cast(x, DType.int64)
    return x if trace.read(number).dtype.kind == "u" else where(x < 0, x + size_value(size), x)


def _bound_once(trace: Trace, number: Any, key: Any, bind: Callable[[], Size]) -> Size:
    """The same scalar gives the same symbol, so that slices of two arrays have one length."""
    key = trace.read(number), key
    if key not in trace.scope.bound:
        trace.scope.bound[key] = bind()
    return trace.scope.bound[key]


def _position(trace: Trace, number: Any, size: Size) -> Size:
    sizes = trace.sizes
    if (value := _from_data(trace, number, size)) is not None:
        require(sizes.expect(1, size), "an index into an empty axis")
        trace.refuse_if(~in_range(value, size))
        return _bound_once(trace, number, size, lambda: trace.bind(value, size - 1))
    at = trace.size(number)
    is_from_start = sizes.decide(0, at)
    require(
        (is_from_start or sizes.expect(-size, at)) and sizes.expect(at + 1, size),
        "an index out of range",
    )
    return at if is_from_start else (at + size) % size if is_from_start is None else at + size


def _sliced(trace: Trace, x: Node, axis: int, part: slice) -> Node:
    sizes, size = trace.sizes, x.shape[axis]
    step = 1 if part.step is None else trace.size(part.step)
    is_forward = sizes.expect(1, step)
    require(is_forward or sizes.expect(step, -1), "a step of 0")
    low, high = (0, size) if is_forward else (-1, size - 1)

    def bound(number: Any, default: Size) -> Size:
        if number is None:
            return default
        if (value := _from_data(trace, number, size)) is not None:
            return _bound_once(
                trace, number, (low, high), lambda: trace.bind(value - low, size) + low
            )
        at = trace.size(number)
        if not sizes.expect(0, at):
            at = sizes.maximum(at + size, low)
        return sizes.minimum(at, high)

    first, last = (low, high) if is_forward else (high, low)
    start, stop = bound(part.start, first), bound(part.stop, last)
    reach = stop - start if is_forward else start - stop
    reach = sizes.maximum(reach, 0) if moves(reach) or sizes.at_most(1, reach) else 0
    if isinstance(step, int):
        return narrow(x, axis, start, ceil_div(reach, abs(step)), step)
    distance = sizes.maximum(step if is_forward else -step, 1)
    shape = common.with_length(x.shape, axis, minimum(ceil_div(reach, distance), size))
    at = coordinates(shape)
    return view(x, shape, (*at[:axis], start + at[axis] * step, *at[axis + 1 :]))


def _basic_view(trace: Trace, a: Lazy, items: list[Any]) -> Lazy:
    window, axis = trace.place(a).window, 0
    for item in items:
        if item is None:
            window, axis = expand_dims(window, axis), axis + 1
        elif type(item) is slice:
            is_all = item.start is item.stop is item.step is None
            window, axis = window if is_all else _sliced(trace, window, axis, item), axis + 1
        elif item is not ...:
            window = select(window, axis, _position(trace, item, window.shape[axis]))
    key = tuple(items) if any(item is ... for item in items) else (*items, ...)
    return trace.view(a, window, (operator.getitem, key))


def _positions(trace: Trace, index: Any, size: Size) -> Node:
    """Indices counted from the start, all of which NumPy would accept."""
    if not _is_array(index) and trace.known_size(index) is not None:
        return size_value(_position(trace, index, size))
    x = trace.read(index)
    if x.dtype is DType.bool:
        return trace.true_positions(trace.sizes.conform(x, [size]))
    require(x.dtype.is_integer, "an index that is no integer")
    require(trace.sizes.expect(1, size), "an index into an empty axis")
    x = cast(x, DType.int64)
    wrapped = where(x < 0, x + size_value(size), x)
    trace.refuse_if(~in_range(wrapped, size))
    return wrapped


class _Gather:
    """A view whose axes from `first` on are indexed by arrays, seen as one axis of `rows`."""

    def __init__(self, trace: Trace, a: Lazy, items: list[Any]) -> None:
        is_picked = [
            item is not None and item is not ... and type(item) is not slice for item in items
        ]
        sliced = [
            slice(None) if picked else item for item, picked in zip(items, is_picked, strict=True)
        ]
        view = _basic_view(trace, a, sliced)
        by_axis = [pair for pair in zip(items, is_picked, strict=True) if pair[0] is not ...]
        picked = {axis: item for axis, (item, chosen) in enumerate(by_axis) if chosen}
        places = [k for k, chosen in enumerate(is_picked) if chosen]
        self.first = min(picked) if places[-1] - places[0] < len(places) else 0
        others = [axis for axis in range(view.ndim) if axis not in picked]
        self.view = view.transpose([*others[: self.first], *picked, *others[self.first :]])
        self._indices = list(picked.values())
        shape = self.view._shape
        last = self.first + len(picked)
        lengths = shape[self.first : last]
        indices = [_positions(trace, *pair) for pair in zip(picked.values(), lengths, strict=True)]
        self.offsets = constant(0, DType.int64)
        for index, length in zip(trace.sizes.broadcast(indices), lengths, strict=True):
            self.offsets = self.offsets * size_value(length) + index
        self.rows = reshape(
            trace.read(self.view), (*shape[: self.first], volume(lengths), *shape[last:])
        )

    def read(self) -> Node:
        return take(self.rows, self.offsets, self.first)

    def order(self, trace: Trace) -> layout.Order:
        """NumPy makes the indices' axes the slowest, and keeps the order of the others."""
        first, count, rank = self.first, len(self._indices), self.offsets.rank
        own = layout.memory_order(*trace.place(self.view).layout)
        others = [k if k < first else k - count + rank for k in own if not 0 <= k - first < count]
        lengths = trace.place(self.view).layout[0]
        is_alone = math.prod((*lengths[:first], *lengths[first + count :])) == 1
        picked = common.order_of(trace, self._indices) if is_alone else None
        return *(first + k for k in picked or range(rank)), *others

    def write(self, trace: Trace, value: Node, reducer: str | None) -> None:
        spread = _spread(trace, value, self.read().shape)
        trace.write(self.view, spread, Picks(self.rows.shape, self.offsets, self.first, reducer))


def _spread(trace: Trace, value: Node, shape: Shape) -> Node:
    """Broadcasts an assigned value, which may have extra leading dimensions of 1."""
    while value.rank > len(shape):
        require(trace.sizes.equal(value.shape[0], 1), "a value with too many dimensions")
        value = select(value, 0, 0)
    return trace.sizes.stretch(value, shape)


@rule(operator.getitem, takes_empty=True)
def get(trace: Trace, a: Lazy, key: Any) -> Any:
    key = masks.as_mask(trace, a, key)
    if _is_mask(key) and masks.is_worth_selecting(trace, a, key.ndim):
        return masks.select(trace, trace.read(a), key)
    _refuse_masks(key)
    items = _spelled_out(key, a.ndim)
    if all(is_host_number(x) or (is_lazy(x) and x._is_scalar) for x in items):
        is_known = [trace.known_size(x) is not None for x in items]
        if any(is_known) and not all(is_known):  # the known coordinates stay provable in a view
            pairs = list(zip(items, is_known, strict=True))
            a = _basic_view(trace, a, [x if known else slice(None) for x, known in pairs])
            items = [x for x, known in pairs if not known]
    is_element = not any(item is ... for item in items)
    if _is_gathered(trace, items):
        picks = _Gather(trace, a, items)
        return common.fresh(trace, picks.read(), picks.order(trace), scalar=is_element)
    view = _basic_view(trace, a, items)
    return trace.new(trace.read(view), scalar=True) if is_element and not view.ndim else view


def _is_mask(item: Any) -> bool:
    return (is_lazy(item) or type(item) is np.ndarray) and item.dtype == bool


def _refuse_masks(key: Any) -> None:
    """One of a single dimension serves as the positions at which it is true."""
    items = key if type(key) is tuple else (key,)
    require(all(x.ndim == 1 for x in items if _is_mask(x)), "this use of a boolean mask")


@rule(operator.setitem, takes_empty=True)
def put(trace: Trace, a: Lazy, key: Any, value: Any) -> None:
    require(not a._is_scalar, "writing to a scalar")
    if type(value) in (list, tuple, range):
        value = trace.holding(nested(trace, value, element_type(a.dtype)))
    value = common.operand(trace, value)
    key = masks.as_mask(trace, a, key)
    *before, last = key if type(key) is tuple and key else (key,)
    is_masked = _is_mask(last) and all(type(item) is slice for item in before)
    if is_masked and _put_under_mask(trace, a[(*before, ...)], last, len(before), value):
        return
    _refuse_masks(key)
    items = _spelled_out(key, a.ndim)
    if _is_gathered(trace, items):
        is_element = not any(map(_is_array, items))
        require(not is_element or not is_lazy(value) or not value.ndim, "an array for one element")
        _Gather(trace, a, items).write(trace, _stored(trace, value, a), None)
        return
    view = _basic_view(trace, a, items)
    require(view.ndim or not is_lazy(value) or not value.ndim, "an array for one element")
    if not _is_same_view(trace, view, value):  # as at the end of `a[key] += b`
        trace.write(view, _spread(trace, _stored(trace, value, a), view._shape))


def _put_under_mask(trace: Trace, a: Lazy, mask: Any, first: int, value: Any) -> bool:
    """False unless the value is the same for all positions, or comes from under the same mask."""
    end, chosen = first + mask.ndim, trace.read(mask)
    if selection := masks.selection_of(value):
        spelled = trace.sizes.conform(chosen, selection.mask._shape)
        if not selection.is_under(trace, spelled, a.ndim - end):
            return False
        value = selection.values
    elif not is_host_number(value) and value.ndim > a.ndim - end:
        return False
    chosen = trace.sizes.conform(chosen, a._shape[first:end])
    spread = trace.new(reshape(chosen, (*chosen.shape, *[1] * (a.ndim - end))))
    common.assign(trace, a, _stored(trace, value, a), spread)
    return True


def _stored(trace: Trace, value: Any, target: Lazy) -> Node:
    return nested(trace, value, element_type(target.dtype))


def _is_same_view(trace: Trace, view: Lazy, value: Any) -> bool:
    if not is_lazy(value):
        return False
    a, b = trace.place(view), trace.place(value)
    is_same = (a.storage, a.window.shape, a.position) == (b.storage, b.window.shape, b.position)
    return is_same and a.is_writable


def _combine_at(reducer: str, is_negated: bool, trace: Trace, a: Any, indices: Any, b: Any) -> None:
    a, b = trace.lazy(a), common.operand(trace, b)
    _refuse_masks(indices)
    items = _spelled_out(indices, a.ndim)
    is_exact = common.result_type(trace, np.result_type, a, b) == a.dtype
    require(is_exact and any(map(_is_array, items)), "this case")
    require(a.dtype not in (bool, np.float16), "this type")
    value = common.node(trace, b, element_type(a.dtype))
    _Gather(trace, a, items).write(trace, -value if is_negated else value, reducer)


rule(np.add.at)(functools.partial(_combine_at, "add", False))
rule(np.subtract.at)(functools.partial(_combine_at, "add", True))
rule(np.multiply.at)(functools.partial(_combine_at, "mul", False))
rule(np.maximum.at)(functools.partial(_combine_at, "max", False))
rule(np.minimum.at)(functools.partial(_combine_at, "min", False))


@rule(np.take, "take")
def take_from(
    trace: Trace, a: Any, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise"
) -> Any:
    require(mode in ("raise", "clip", "wrap"), "this mode")
    x = trace.read(a)
    if axis is None:
        x, axis = reshape(x, [x.size]), 0
    (k,) = axes_of(operator.index(axis), x.rank)
    require(not _is_mask(trace.lazy(indices)), "a bool as an index")
    if mode != "raise":
        indices = trace.lazy(indices).astype(np.int64, casting="safe")
        length: Any = trace.new(size_value(x.shape[k]), scalar=True)
        indices = indices % length if mode == "wrap" else np.clip(indices, 0, length - 1)
    result = trace.new(take(x, _positions(trace, indices, x.shape[k]), k), scalar=True)
    return common.delivered(trace, result, out)


def _positions_along(trace: Trace, x: Node, indices: Any, axis: int) -> Node:
    """With x's own lengths on the other axes."""
    require(not _is_mask(trace.lazy(indices)), "a bool as an index")
    positions = _positions(trace, indices, x.shape[axis])
    require(positions.rank == x.rank, "indices of another rank")
    return trace.sizes.stretch(positions, common.with_length(x.shape, axis, positions.shape[axis]))


@rule(np.take_along_axis)
def take_each(trace: Trace, arr: Any, indices: Any, axis: Any = -1) -> Any:
    a, picks, sizes = trace.lazy(arr), trace.lazy(indices), trace.sizes
    x, (k,) = trace.read(a), axes_of(operator.index(axis), a.ndim)
    x = sizes.stretch(x, sizes.common_shape([x.shape, common.with_length(picks._shape, k, 1)]))
    order = common.order_from(trace, lambda v, at: np.take_along_axis(v, at, axis), [a, picks])
    return common.fresh(trace, take_along(x, _positions_along(trace, x, picks, k), k), order)


@rule(np.put_along_axis)
def put_each(trace: Trace, arr: Any, indices: Any, values: Any, axis: Any) -> None:
    require(common.is_array(arr), "this target")
    a = trace.lazy(arr)
    x, (k,) = trace.read(a), axes_of(operator.index(axis), a.ndim)
    offsets = offsets_along(x.shape, _positions_along(trace, x, indices, k), k)
    spread = _spread(trace, _stored(trace, common.operand(trace, values), a), offsets.shape)
    trace.write(a, spread, Picks((x.size,), offsets, 0))


@rule(np.copyto)
def copy_to(
    trace: Trace, dst: Any, src: Any, casting: Any = "same_kind", where: Any = True
) -> None:
    require(common.is_array(dst), "this target")
    target, source = trace.lazy(dst), common.operand(trace, src)

    def on_samples(to: Any, value: Any) -> Any:
        np.copyto(np.empty(0, to.dtype), value, casting)
        return to

    common.result_type(trace, on_samples, target, source)
    common.assign(trace, target, _stored(trace, source, target), where)


@rule("fill")
def fill(trace: Trace, a: Lazy, value: Any) -> None:
    require(is_host_number(value) or not value.ndim, "filling with an array")
    put(trace, a, ..., value)
