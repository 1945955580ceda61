"""Functions that make arrays: from nothing, like another, or as a copy."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.frontends.numpy.lazy import Lazy, is_lazy
from fusewright.frontends.numpy.rules import common
from fusewright.frontends.numpy.rules.common import element_type, require, rule, shape_of
from fusewright.frontends.numpy.rules.masks import on_selections
from fusewright.frontends.numpy.rules.viewing import integers, is_contiguous
from fusewright.frontends.numpy.scalars import current, pinned
from fusewright.frontends.numpy.segment import NothingToCompile
from fusewright.frontends.numpy.trace import Trace
from fusewright.frontends.numpy.trees import leaves
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Shape
from fusewright.graph.nodes import cast, iota, size_value
from fusewright.operators.arithmetic import equal
from fusewright.operators.shapes import stack

# A shorter range is more often looped over than computed with.
_SHORTEST_LAZY_RANGE = 32


def _shape(trace: Trace, shape: Any) -> Shape:
    lengths = integers(shape)
    if min(lengths, default=1) < 1:
        raise NothingToCompile
    return tuple(trace.size(n) for n in lengths)


def _filled(trace: Trace, shape: Shape, value: Any, dtype: Any, order: Any) -> Lazy:
    fill = common.node(trace, value, element_type(dtype))
    require(fill.rank <= len(shape), "a fill with too many dimensions")
    return common.fresh(trace, trace.segment.sizes.stretch(fill, shape), order)


@rule(np.full)
def full(trace: Trace, shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Lazy:
    sizes, value = _shape(trace, shape), common.operand(trace, fill_value)
    require(order in ("C", "F"), "this order")
    dtype = np.asarray(common.sample(value)).dtype if dtype is None else dtype
    backwards = tuple(reversed(range(len(sizes)))) if order == "F" else None
    return _filled(trace, sizes, value, dtype, backwards)


@rule(np.full_like)
def full_like(
    trace: Trace,
    a: Lazy,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    *,
    shape: Any = None,
) -> Lazy:
    dtype = a.dtype if dtype is None else dtype
    if shape is None:
        return _filled(
            trace, shape_of(trace, a), fill_value, dtype, common.named_order(trace, order, a)
        )
    require(order == "K" and trace.place(a).is_whole, "an order for another shape")
    return full(trace, shape, fill_value, dtype)


def _uniform(value: int, trace: Trace, shape: Any, dtype: Any = None, order: Any = "C") -> Lazy:
    return full(trace, shape, value, np.dtype(dtype), order)


def _uniform_like(value: int, trace: Trace, a: Lazy, *rest: Any, **named: Any) -> Lazy:
    return full_like(trace, a, value, *rest, **named)


for _name, _value in {"zeros": 0, "ones": 1, "empty": 0}.items():
    rule(getattr(np, _name))(functools.partial(_uniform, _value))
    rule(getattr(np, f"{_name}_like"))(functools.partial(_uniform_like, _value))


@rule(np.arange)
def count(trace: Trace, *bounds: Any, dtype: Any = None) -> Lazy:
    span = range(*bounds)
    start = trace.size(span.start) if span.start > 0 else span.start
    length = trace.size(len(span)) if span.step != 1 else trace.size(span.stop) - start
    values = iota([length], 0) * span.step + size_value(start)
    return trace.new(cast(values, element_type(np.int_ if dtype is None else dtype)))


@rule(np.eye)
def eye(trace: Trace, N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Lazy:
    shape = _shape(trace, (N, N if M is None else M))
    offset = common.node(trace, operator.index(k), DType.int64)
    return trace.new(cast(equal(iota(shape, 1) - iota(shape, 0), offset), element_type(dtype)))


@rule(np.copy)
def duplicate(trace: Trace, a: Lazy, order: Any = "K") -> Lazy:
    return common.fresh(trace, trace.read(a), common.named_order(trace, order, a))


@rule("copy")
def copy_method(trace: Trace, a: Lazy, order: Any = "C") -> Lazy:
    return a if a._is_scalar else duplicate(trace, a, order)


rule(copy.copy)(lambda trace, a: copy_method(trace, a, "K"))


@rule("astype")
@on_selections
def convert(
    trace: Trace,
    a: Lazy,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    *,
    copy: Any = True,
) -> Lazy:
    require(np.can_cast(a.dtype, dtype, casting), "this cast")
    if not copy and a.dtype == dtype:
        if order == "K" or (order == "C" and is_contiguous(trace, a)):
            return a
        require(order == "C", "this order")
    layout = common.named_order(trace, order, a)
    converted = cast(common.arranged(trace.read(a), layout), element_type(dtype))
    return trace.new(converted, layout, scalar=a._is_scalar)


if hasattr(np, "astype"):
    rule(np.astype)(convert)


@rule(np.array)
def array(
    trace: Trace, object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K"
) -> Lazy:
    if is_lazy(object):
        require(copy is not False, "copy=False")
        a = object[...] if object._is_scalar else object
        return convert(trace, a, a.dtype if dtype is None else dtype, order or "K", copy=bool(copy))
    require(type(object) in (list, tuple) and order in ("K", "C", None), "this kind of object")
    items = [x if common.is_number(x) else trace.lazy(x) for x in object]
    if dtype is None:
        dtype = np.result_type(*(np.asarray(common.sample(x)).dtype for x in items))
    element = element_type(dtype)
    for x in filter(is_lazy, leaves(object)):
        _refuse_overflow(trace, x, element)
    parts = [common.node(trace, x, element) for x in items]
    return trace.new(stack([trace.segment.sizes.conform(x, parts[0].shape) for x in parts], 0))


def _refuse_overflow(trace: Trace, item: Lazy, element: DType) -> None:
    """NumPy casts the arrays in a list, but raises where a scalar does not fit a signed type."""
    if element.kind == "i" and item._is_scalar and not np.can_cast(item.dtype, element.numpy):
        value, (least, greatest) = cast(trace.read(item), DType.float64), element.limits
        trace.refuse_if(~((value > least - 1) & (value < greatest + 1)), "a scalar out of range")


@rule(np.asarray, np.asanyarray)
def as_array(trace: Trace, a: Any, dtype: Any = None, order: Any = None) -> Lazy:
    return array(trace, a, dtype, copy=None, order=order)


@rule(np.ascontiguousarray)
def as_contiguous(trace: Trace, a: Any, dtype: Any = None) -> Any:
    return np.atleast_1d(array(trace, a, dtype, copy=None, order="C"))


@rule(np.asfortranarray)
def as_fortran(trace: Trace, a: Any, dtype: Any = None) -> Any:
    a = np.atleast_1d(array(trace, a, dtype, copy=None))
    return a if is_contiguous(trace, a.T) else duplicate(trace, a, "F")


def _maker(function: Any, is_lazy_for: Callable[..., bool]) -> Callable[..., Any]:
    def make(trace: Trace, *args: Any, **kwargs: Any) -> Any:
        if any(map(is_lazy, leaves((args, kwargs)))) or is_lazy_for(*args, **kwargs):
            return trace.dispatch(function, args, kwargs)
        return function(*pinned(args), **pinned(kwargs))

    return make


def _is_long_range(*bounds: Any, dtype: Any = None, **others: Any) -> bool:
    if others or not 0 < len(bounds) < 4 or any(type(current(n)) is not int for n in bounds):
        return False
    is_wide = dtype is None or np.dtype(dtype).name in ("int32", "int64", "float32", "float64")
    return is_wide and max(map(abs, bounds)) < 2**24 and len(range(*bounds)) >= _SHORTEST_LAZY_RANGE


_CONVERTERS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray)
_TAKE_LISTS_OF_ARRAYS = (np.sum, np.prod, np.mean, np.var, np.std, np.max, np.min)

# Such calls reach no protocol, so a mirrored function is given these in their place.
MAKERS: dict[Any, Callable[..., Any]] = {
    np.arange: _maker(np.arange, _is_long_range),
    **{f: _maker(f, lambda *_, **__: True) for f in (np.zeros, np.ones, np.empty, np.full, np.eye)},
    **{f: _maker(f, lambda *_, **__: False) for f in (*_CONVERTERS, *_TAKE_LISTS_OF_ARRAYS)},
}
