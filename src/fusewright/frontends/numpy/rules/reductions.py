"""Reductions, scans and statistics."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from fusewright.frontends.numpy import layout
from fusewright.frontends.numpy.lazy import Lazy
from fusewright.frontends.numpy.rules import common, masks
from fusewright.frontends.numpy.rules.common import NO_VALUE, axes_of, element_type, require, rule
from fusewright.frontends.numpy.scalars import is_host_number
from fusewright.frontends.numpy.trace import RULES, TAKE_EMPTY_ARRAYS, Trace, name_of
from fusewright.graph.dtypes import DType
from fusewright.graph.index import volume
from fusewright.graph.nodes import Node, apply, cast, size_value
from fusewright.graph.nodes import where as select
from fusewright.graph.primitives import identity
from fusewright.graph.reductions import reduce, scan
from fusewright.graph.views import reshape
from fusewright.operators.arithmetic import widen
from fusewright.operators.statistics import arg_extreme

_REDUCERS = {
    np.add: "add",
    np.multiply: "mul",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_or: "max",
    np.logical_and: "min",
}


def _float_type_of(out: Any) -> np.dtype[Any] | None:
    (out,) = out if type(out) is tuple else (out,)
    return out.dtype if common.is_array(out) and out.dtype.kind == "f" else None


def _working_type(a: Lazy, dtype: Any, out: Any) -> Any:
    """Unless the type is named, floats are combined in one that also holds those of `out`."""
    wanted = _float_type_of(out)
    if dtype is None and wanted is not None and a.dtype.kind == "f":
        return np.promote_types(a.dtype, wanted)
    return dtype


def _reducer(ufunc: Any, a: Lazy, dtype: Any, out: Any) -> tuple[str, DType]:
    if ufunc in (np.add, np.multiply):
        dtype = _working_type(a, dtype, out)
    result = element_type(ufunc.reduce(np.ones(1, a.dtype), dtype=dtype).dtype)
    name = _REDUCERS[ufunc]
    return {"add": "max", "mul": "min"}.get(name, name) if result is DType.bool else name, result


class _Along:
    """An array with its axes in the order of memory, and those of them that are to be reduced."""

    def __init__(self, trace: Trace, a: Any, axis: Any, keepdims: Any) -> None:
        require(not isinstance(axis, list | bool), "this kind of axis")
        self.trace, self.array = trace, trace.lazy(a)
        self.keeps = keepdims is not NO_VALUE and bool(keepdims)
        self.order = common.order_of(trace, [self.array])
        self.memory = self.order or tuple(range(self.array.ndim))
        self.axes = [self.memory.index(k) for k in axes_of(axis, self.array.ndim)]
        self.values = common.arranged(trace.read(self.array), self.order)

    def mask(self, where: Any) -> Node | None:
        if where is True or where is NO_VALUE:
            return None
        shape = self.array._shape
        spread = self.trace.sizes.stretch(common.truth(self.trace, where), shape)
        return common.arranged(spread, self.order)

    def reduce(self, reducer: str, x: Node, mask: Node | None = None) -> Node:
        x = x if mask is None else select(mask, x, identity(reducer, x.dtype))
        return reduce(reducer, x, self.axes, keepdims=True)

    def count(self, mask: Node | None, dtype: DType) -> Node:
        if mask is not None:
            return cast(self.reduce("add", cast(mask, DType.int64)), dtype)
        return size_value(volume(self.values.shape[k] for k in self.axes), dtype)

    def result(self, x: Node, out: Any) -> Any:
        kept = [k for k in range(x.rank) if self.keeps or k not in self.axes]
        order = layout.inverse(layout.inverse([self.memory[k] for k in kept]))
        if x.dtype.is_float and (wanted := _float_type_of(out)) is not None:
            x = cast(x, element_type(wanted))
        made = self.trace.new(reshape(x, [x.shape[k] for k in kept]), order, scalar=True)
        return common.delivered(self.trace, made, out)


def _reduce(
    ufunc: Any,
    default_axis: int | None,
    trace: Trace,
    a: Any,
    axis: Any = NO_VALUE,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = NO_VALUE,
    where: Any = True,
) -> Any:
    along = _Along(trace, a, default_axis if axis is NO_VALUE else axis, keepdims)
    reducer, element = _reducer(ufunc, along.array, dtype, out)
    mask, has_initial = along.mask(where), initial is not NO_VALUE and initial is not None
    require(mask is None or has_initial or ufunc.identity is not None, "`where` without `initial`")
    total = along.reduce(reducer, cast(along.values, element), mask)
    if has_initial:
        require(is_host_number(initial), "this `initial`")
        total = apply(reducer, total, common.node(trace, initial, element))
    return along.result(total, out)


def _without_dtype(
    ufunc: Any, trace: Trace, a: Any, axis: Any = None, *rest: Any, **named: Any
) -> Any:
    return _reduce(ufunc, None, trace, a, axis, None, *rest, **named)


def _mean_type(a: Lazy, dtype: Any, out: Any) -> DType:
    element = element_type(np.mean(np.ones(1, a.dtype), dtype=_working_type(a, dtype, out)).dtype)
    require(element.is_float, "a mean in integers")
    return element


@rule(np.mean, "mean")
def mean(
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Any:
    along = _Along(trace, a, axis, keepdims)
    element, mask = _mean_type(along.array, dtype, out), along.mask(where)
    total = along.reduce("add", widen(cast(along.values, element)), mask)
    return along.result(cast(total / along.count(mask, total.dtype), element), out)


def _spread(
    is_root: bool,
    skips_nan: bool,
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Any:
    along = _Along(trace, a, axis, keepdims)
    skips_nan &= along.array.dtype.kind == "f"
    where = (a == a) & where if skips_nan else where
    element, mask = _mean_type(along.array, dtype, out), along.mask(where)
    require(np.can_cast(along.array.dtype, element.numpy) or dtype is None, "a narrower `dtype`")
    x = widen(cast(along.values, element))
    count = along.count(mask, x.dtype)
    deviation = x - along.reduce("add", x, mask) / count
    freedom = apply("max", count - common.node(trace, ddof, x.dtype), 0)
    variance = along.reduce("add", deviation * deviation, mask) / freedom
    if skips_nan:
        variance = select(freedom > 0, variance, math.nan)
    return along.result(cast(apply("sqrt", variance) if is_root else variance, element), out)


def _position(
    reducer: str, trace: Trace, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False
) -> Any:
    x, keeps = trace.read(a), keepdims is not NO_VALUE and bool(keepdims)
    if axis is None:
        found = reshape(arg_extreme(reducer, reshape(x, [x.size]), 0), [1] * x.rank * keeps)
    else:
        found = arg_extreme(reducer, x, operator.index(axis), keeps)
    return common.delivered(trace, trace.new(found, scalar=True), out)


def _accumulate(
    ufunc: Any,
    default_axis: int | None,
    trace: Trace,
    a: Any,
    axis: Any = NO_VALUE,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    a, axis = trace.lazy(a), default_axis if axis is NO_VALUE else axis
    if axis is None and default_axis is None:
        a, axis = a.flatten(), 0
    along = _Along(trace, a, operator.index(axis), keepdims=True)
    reducer, element = _reducer(ufunc, a, dtype, out)
    require(not element.is_half, "a running total that is rounded to 16 bits at each step")
    return along.result(scan(reducer, cast(along.values, element), along.axes[0]), out)


def _register() -> None:
    partial = functools.partial
    for ufunc in _REDUCERS:
        rule(ufunc.reduce)(partial(_reduce, ufunc, 0))
        rule(ufunc.accumulate)(partial(_accumulate, ufunc, 0))
    for name, ufunc in {"sum": np.add, "prod": np.multiply}.items():
        rule(getattr(np, name), name)(partial(_reduce, ufunc, None))
        rule(getattr(np, f"cum{name}"), f"cum{name}")(partial(_accumulate, ufunc, None))
    for name, ufunc in {"max": np.maximum, "min": np.minimum}.items():
        rule(getattr(np, name), getattr(np, f"a{name}"), name)(partial(_without_dtype, ufunc))
        rule(getattr(np, f"arg{name}"), f"arg{name}")(partial(_position, name))
    rule(np.any, "any")(partial(_without_dtype, np.logical_or))
    rule(np.all, "all")(partial(_without_dtype, np.logical_and))
    for name, is_root in {"var": False, "std": True}.items():
        rule(getattr(np, name), name)(partial(_spread, is_root, False))
        rule(getattr(np, f"nan{name}"))(partial(_spread, is_root, True))
    for name in ("sum", "prod", "mean"):
        rule(getattr(np, f"nan{name}"))(partial(_skipping_nan, getattr(np, name)))
    for name, fill in {"cumsum": 0, "cumprod": 1, "argmax": -math.inf, "argmin": math.inf}.items():
        rule(getattr(np, f"nan{name}"))(partial(_replacing_nan, getattr(np, name), fill))
    rule(np.nanmax)(partial(_extreme_number, np.max, -math.inf))
    rule(np.nanmin)(partial(_extreme_number, np.min, math.inf))


def _skipping_nan(function: Any, trace: Trace, a: Any, *rest: Any, **named: Any) -> Any:
    return RULES[function](trace, a, *rest, **named, where=a == a)


def _replacing_nan(
    function: Any, fill: float, trace: Trace, a: Any, axis: Any = None, **named: Any
) -> Any:
    if a.dtype.kind == "f":
        if function in (np.argmax, np.argmin):
            trace.refuse_if(trace.read(np.isnan(a).all(axis)))
        a = np.where(np.isnan(a), a.dtype.type(fill), a)
    return RULES[function](trace, a, axis, **named)


def _extreme_number(
    function: Any, neutral: float, trace: Trace, a: Any, axis: Any = None, *, keepdims: Any = False
) -> Any:
    if a.dtype.kind != "f":
        return function(a, axis, keepdims=keepdims)
    extreme = function(a, axis, keepdims=keepdims, initial=neutral, where=a == a)
    return np.where(np.any(a == a, axis, keepdims=keepdims), extreme, a.dtype.type(np.nan))[()]


def _of_selection(
    function: Any, meaning: Any, trace: Trace, a: Any, *rest: Any, **named: Any
) -> Any:
    """`x[mask].sum()` is `x.sum(where=mask)`."""
    selection = masks.selection_of(a)
    (axis, *others) = rest or [named.get("axis")]
    if not selection or others or axis not in (None, 0) or named.keys() - {"axis", "dtype", "ddof"}:
        return meaning(trace, a, *rest, **named)
    named.pop("axis", None)
    values, mask = selection.values, selection.mask
    if function in ("max", "min", np.max, np.min, np.amax, np.amin):
        trace.refuse_if(trace.read(~mask.any()))
        limits = element_type(values.dtype).limits
        named["initial"] = limits["min" in name_of(function)]
    axes = None if axis is None else tuple(range(mask.ndim))
    return meaning(trace, values, axes, **named, where=mask[(..., *[None] * selection.whole_axes)])


_register()
TAKE_EMPTY_ARRAYS.update((np.sum, "sum", np.prod, "prod", np.any, "any", np.all, "all"))
for _name in ("sum", "prod", "mean", "var", "std", "max", "min", "any", "all", "amax", "amin"):
    for _function in RULES.keys() & {_name, getattr(np, _name)}:
        RULES[_function] = functools.partial(_of_selection, _function, RULES[_function])


@rule(np.ptp)
def peak_to_peak(trace: Trace, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.subtract(np.max(a, axis, keepdims=keepdims), np.min(a, axis, keepdims=keepdims))


@rule(np.count_nonzero)
def count_nonzero(trace: Trace, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    is_builtin = (
        axis is None and not keepdims and not isinstance(np.count_nonzero(np.ones(1)), np.generic)
    )
    count = np.sum(a.astype(bool), axis, np.intp, keepdims=keepdims)
    return trace.scalar(trace.read(count), int) if is_builtin else count


@rule(np.average)
def average(
    trace: Trace, a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False
) -> Any:
    a = trace.lazy(a)
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    weights = trace.lazy(weights)
    dtype = np.result_type(a.dtype, weights.dtype, *["f8"] * (a.dtype.kind != "f"))
    if weights.ndim != a.ndim:
        (along,) = axes_of(operator.index(axis), a.ndim)
        require(weights.shape == (a.shape[along],), "this shape of weights")
        weights = weights[(..., *[None] * (a.ndim - along - 1))][(None,) * along]
    else:
        trace.sizes.conform(trace.read(weights), a._shape)
    total = np.sum(weights, axis, dtype, keepdims=keepdims)
    trace.refuse_if(trace.read(total == 0))
    return np.sum(np.multiply(a, weights, dtype=dtype), axis, keepdims=keepdims) / total


@rule(np.linalg.norm)
def norm(trace: Trace, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x = x if x.dtype.kind == "f" else x.astype(float)
    count = len(axes_of(axis, x.ndim))
    if (ord is None and (axis is None or count < 3)) or (ord, count) in (("fro", 2), (2, 1)):
        return np.sqrt(np.sum(x * x, axis, keepdims=keepdims))
    require(count == 1 and not isinstance(ord, str), "this norm")
    if ord == 0:
        return np.sum(x != 0, axis, x.dtype, keepdims=keepdims)
    reductions: dict[Any, Any] = {1: np.sum, math.inf: np.max, -math.inf: np.min}
    if ord in reductions:
        return reductions[ord](abs(x), axis, keepdims=keepdims)
    power = x.dtype.type(ord)
    return np.sum(abs(x) ** power, axis, keepdims=keepdims) ** np.reciprocal(power)


@rule(np.trace, "trace")
def diagonal_sum(trace: Trace, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(-1)
