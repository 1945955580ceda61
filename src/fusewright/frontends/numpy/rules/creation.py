"""Functions that make arrays: from nothing, like another, or as a copy."""

from __future__ import annotations

import copy
import functools
from typing import Any

import numpy as np

from fusewright.frontends.numpy.graph_breaks import NothingToCompile
from fusewright.frontends.numpy.lazy import Lazy, is_lazy
from fusewright.frontends.numpy.rules import common
from fusewright.frontends.numpy.rules.common import element_type, require, rule
from fusewright.frontends.numpy.rules.masks import on_selections
from fusewright.frontends.numpy.rules.views import is_contiguous, lengths
from fusewright.frontends.numpy.scalars import (
    NUMBER_TYPES,
    Varying,
    compute,
    current,
    is_host_number,
)
from fusewright.frontends.numpy.sizes import moves
from fusewright.frontends.numpy.trace import Trace
from fusewright.frontends.numpy.trees import leaves
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Shape, ceil_div
from fusewright.graph.nodes import Node, cast, iota, size_value, where
from fusewright.graph.views import reshape
from fusewright.operators.arithmetic import equal
from fusewright.operators.shapes import stack


def _shape(trace: Trace, shape: Any) -> Shape:
    sizes = lengths(trace, shape)
    if not all(trace.sizes.expect(0 if moves(n) else 1, n) for n in sizes):
        raise NothingToCompile("an array is empty")
    return tuple(sizes)


def _filled(trace: Trace, shape: Shape, value: Any, dtype: Any, order: Any) -> Lazy:
    fill = common.node(trace, value, element_type(dtype))
    require(fill.rank <= len(shape), "a fill with too many dimensions")
    return common.fresh(trace, trace.sizes.stretch(fill, shape), order)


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
        return _filled(trace, a._shape, fill_value, dtype, common.named_order(trace, order, a))
    require(order == "K" and trace.place(a).is_whole, "an order for another shape")
    return full(trace, shape, fill_value, dtype)


def _uniform(value: int, trace: Trace, shape: Any, dtype: Any = None, order: Any = "C") -> Lazy:
    return full(trace, shape, value, np.dtype(dtype), order)


def _uniform_like(value: int, trace: Trace, a: Lazy, *rest: Any, **named: Any) -> Lazy:
    return full_like(trace, a, value, *rest, **named)


for _name, _value in {"zeros": 0, "ones": 1, "empty": 0}.items():
    rule(getattr(np, _name))(functools.partial(_uniform, _value))
    rule(getattr(np, f"{_name}_like"))(functools.partial(_uniform_like, _value))


rule(np.ndarray)(lambda trace, shape, dtype=float: _uniform(0, trace, shape, dtype))


@rule(np.arange)
def count(trace: Trace, *bounds: Any, dtype: Any = None) -> Lazy:
    kinds = {x._kind if is_lazy(x) else type(current(x)) for x in bounds}
    require(kinds <= {int, np.int_} and 0 < len(bounds) < 4, "a range of other than integers")
    sizes, element = trace.sizes, element_type(np.int_ if dtype is None else dtype)
    start, stop, step = map(trace.size, (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3])
    step = sizes.pin(step)
    require(step, "a step of 0")
    if element is not DType.int64:  # NumPy counts in that type, which is exact only so far
        limit = 1 << (50 if element is DType.float64 else 22)
        is_exact = all(sizes.decide(-limit, n) and sizes.decide(n, limit) for n in (start, stop))
        require(element.bits >= 32 and element.kind != "u" and is_exact, "this type")
    (length,) = _shape(
        trace, trace.integer(ceil_div((stop - start) * (step // abs(step)), abs(step)))
    )
    return trace.new(cast(iota([length], 0) * step + size_value(start), element))


@rule(np.linspace)
def evenly_spaced(
    trace: Trace, start: Any, stop: Any, num: Any = 50, endpoint: Any = True, *, dtype: Any = None
) -> Lazy:
    ends = [common.operand(trace, x) for x in (start, stop)]
    require(not any(is_lazy(x) and x.ndim for x in ends), "an array as an end")
    samples = [x._kind(1) if is_lazy(x) and x._kind else common.sample(x) for x in ends]
    working = element_type(np.linspace(*samples).dtype)
    (length,), element = _shape(trace, num), working if dtype is None else element_type(dtype)
    require(not working.is_half, "this type")
    require(trace.sizes.expect(2, length) and element.is_float, "this length or type")
    first, last = (common.node(trace, x, working) for x in ends)
    parts, at = size_value(length - bool(endpoint), working), iota([length], 0, working)
    step = (last - first) / parts
    values = where(equal(step, 0), at / parts * (last - first), at * step) + first
    return trace.new(cast(where(equal(at, parts), last, values), element))


@rule(np.indices)
def coordinates_of(trace: Trace, dimensions: Any, dtype: Any = int) -> Lazy:
    shape = _shape(trace, tuple(dimensions))
    return trace.new(stack([iota(shape, k, element_type(dtype)) for k in range(len(shape))], 0))


@rule(np.eye)
def eye(trace: Trace, N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Lazy:
    shape = _shape(trace, (N, N if M is None else M))
    offset = size_value(trace.size(k))
    return trace.new(cast(equal(iota(shape, 1) - iota(shape, 0), offset), element_type(dtype)))


rule(np.identity)(lambda trace, n, dtype=float: eye(trace, n, dtype=dtype))


@rule(np.copy, takes_empty=True)
def duplicate(trace: Trace, a: Lazy, order: Any = "K") -> Lazy:
    return common.fresh(trace, trace.read(a), common.named_order(trace, order, a))


@rule("copy", takes_empty=True)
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
    if is_host_number(object):
        return array(trace, [object], dtype)[0, ...].copy()  # type: ignore[no-any-return]
    if is_lazy(object):
        if object._is_python and dtype is not None:
            return trace.new(nested(trace, object, element_type(dtype)))
        require(copy is not False, "copy=False")
        a = object[...] if object._is_scalar else object
        return convert(trace, a, a.dtype if dtype is None else dtype, order or "K", copy=bool(copy))
    require(
        type(object) in (list, tuple, range) and order in ("K", "C", None), "this kind of object"
    )
    require(object, "an empty list")
    if dtype is None:
        samples = (common.sample(x) for x in leaves(object))
        dtype = np.result_type(*(np.asarray(x).dtype for x in samples))
        for x in leaves(object):  # a larger one would have another type
            if type(x) is Varying and type(x.value) is int:
                compute(np.int64, x)
    return trace.new(nested(trace, object, element_type(dtype)))


def nested(trace: Trace, x: Any, dtype: DType) -> Node:
    """Numbers and arrays in lists. NumPy casts the arrays, but may refuse a number."""
    if type(x) in (list, tuple, range):
        if all(is_host_number(y) and type(y) is not Varying for y in leaves(list(x))):
            return trace.read(np.array(x, dtype.numpy))
        parts = [nested(trace, item, dtype) for item in x]
        return stack([trace.sizes.conform(part, parts[0].shape) for part in parts], 0)
    if dtype.is_integer and is_lazy(x) and x._is_scalar and not x._is_python:
        common.refuse_overflow(trace, x, dtype)
    elif dtype.is_integer and isinstance(current(x), np.generic):
        x = compute(_as_element, x, dtype.numpy.type(0))
    return common.node(trace, x, dtype)


def _as_element(number: np.generic, like: np.generic) -> Any:
    cell = np.empty(1, like.dtype)
    cell[0] = number
    return cell[0]


def _as_scalar(kind: type, trace: Trace, x: Lazy) -> Any:
    converted = (
        array(trace, x, kind) if x.ndim else trace.holding(nested(trace, x, element_type(kind)))
    )
    return converted if x.ndim else converted[()]


for _kind in (*NUMBER_TYPES, np.bool_):
    if issubclass(_kind, np.generic):
        rule(_kind)(functools.partial(_as_scalar, _kind))


@rule("item")
def item(trace: Trace, a: Lazy) -> Lazy:
    require(a.dtype != np.uint64, "this type")
    kind = type(a.dtype.type(0).item())
    only = reshape(trace.sizes.conform(trace.read(a), [1] * a.ndim), ())
    return trace.scalar(cast(only, element_type(kind)), kind)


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
