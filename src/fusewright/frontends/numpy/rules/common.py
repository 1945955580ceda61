"""What the rules share: their registry, and the ways from operands to nodes and back."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.frontends.numpy import layout, scalars
from fusewright.frontends.numpy.lazy import Arraylike, Lazy, is_lazy
from fusewright.frontends.numpy.scalars import Varying, current, is_host_number
from fusewright.frontends.numpy.trace import RULES, TAKE_EMPTY_ARRAYS, Trace
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Shape, Size
from fusewright.graph.nodes import Node, apply, cast, constant, size_value
from fusewright.graph.views import normal_axis, transpose
from fusewright.operators.arithmetic import isfinite
from fusewright.operators.shapes import with_rank

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

# Before NumPy 2, the type that a scalar promotes to depends on its value.
PROMOTES_BY_VALUE = np.result_type(np.ones(1, np.float32), np.float64(1)) == np.float32
NO_VALUE: Any = np._NoValue


def rule(*functions: Any, takes_empty: bool = False) -> Callable[[_Rule], _Rule]:
    """A string names a method or an attribute of ndarray."""

    def register(meaning: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(functions, meaning))
        TAKE_EMPTY_ARRAYS.update(functions if takes_empty else ())
        return meaning

    return register


def require(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"{what} is not compiled")


def is_array(x: Any) -> bool:
    return is_lazy(x) and not x._is_scalar


def operand(trace: Trace, x: Any) -> Any:
    """A number as it is, since it promotes differently, and all else as a lazy array."""
    return x if is_host_number(x) else trace.lazy(x)


def with_length(shape: Shape, axis: int, length: Size) -> Shape:
    return *shape[:axis], length, *shape[axis + 1 :]


def axes_of(axis: Any, rank: int) -> list[int]:
    if axis is None:
        return list(range(rank))
    listed = axis if isinstance(axis, tuple | list) else [axis]
    axes = [normal_axis(operator.index(k), rank) for k in listed]
    require(len(set(axes)) == len(axes), "a repeated axis")
    return axes


def element_type(dtype: Any) -> DType:
    return DType.of(np.dtype(dtype))


def sample(x: Any) -> Any:
    """A real operand that promotes as x does. Calling NumPy on samples settles types and errors."""
    if not isinstance(x, Arraylike):
        return current(x)
    return x._kind(1) if x._kind and x._is_python else np.ones((0,) * min(x.ndim, 1), x.dtype)


def result_type(trace: Trace, function: Callable[..., Any], *operands: Any) -> np.dtype[Any]:
    samples = list(map(sample, operands))
    with np.errstate(all="ignore"):
        found = function(*samples)
        dtype: np.dtype[Any] = found if isinstance(found, np.dtype) else np.asarray(found).dtype
        if PROMOTES_BY_VALUE and any(np.ndim(x) for x in samples):
            for x in operands:
                _guard_magnitude(trace, x, np.result_type(*samples))
    return dtype


def _guard_magnitude(trace: Trace, x: Any, common: np.dtype[Any]) -> None:
    """Sees to it that x, if it is a scalar, does not promote beyond `common`."""
    if type(x) is Varying:
        scalars.compute(np.min_scalar_type, x)
    elif is_lazy(x) and x._kind is int:
        if common.kind != "f":
            refuse_overflow(trace, x, element_type(common))
    elif is_lazy(x) and not x.ndim and not np.can_cast(x.dtype, common):
        require(common.kind == "f" or x.dtype.kind == "f", "promotion by an integer's value")
        if x.dtype.kind == "f":
            value, limit = trace.read(x), 65000 if common.itemsize == 2 else 3.4e38
            trace.refuse_if(isfinite(value) & (apply("abs", value) >= limit))


def node(trace: Trace, x: Any, dtype: DType) -> Node:
    """An operand, converted. A number that has changed is an input of the kernel."""
    if not is_host_number(x):
        x = trace.lazy(x)
        if x._is_python and dtype.is_integer:
            refuse_overflow(trace, x, dtype)
        is_exact = x._exact is not None and (dtype.is_float or x._exact.dtype.kind != "f")
        value = trace.read(x._exact if is_exact else x)
        return cast(
            cast(value, DType.float64)
            if x._kind is int and dtype.is_float and not is_exact
            else value,
            dtype,
        )
    kind = type(current(x))
    # NumPy's own conversion of a Python number refuses what an integer type cannot hold.
    carrier: Any = (
        kind if issubclass(kind, np.generic) else float if dtype.is_float else dtype.numpy.type
    )
    if type(x) is not Varying:
        return cast(constant(carrier(x), DType.of(np.result_type(carrier))), dtype)
    if x.size is not None and (dtype.is_float or dtype is DType.int64):
        return cast(size_value(x.size, DType.float64 if dtype.is_float else dtype), dtype)
    if carrier is np.bool_:
        return constant(bool(x), dtype)
    return cast(trace.inputs.number(x, carrier), dtype)


def refuse_overflow(trace: Trace, x: Lazy, dtype: DType) -> None:
    """NumPy casts an array to any integer type, but may raise where a scalar does not fit."""
    (least, greatest), value = dtype.limits, trace.read(x)
    is_small = x._kind is int and x._bound <= greatest
    if np.can_cast(x.dtype, dtype.numpy) or (is_small and least < 0):
        return
    if value.dtype.is_float:
        value = cast(value, DType.float64)
        trace.refuse_if(~((value > least - 1) & (value < greatest + 1)))
    else:
        lowest, highest = value.dtype.limits
        trace.refuse_if((value < max(least, lowest)) | (value > min(greatest, highest)))


def order_of(trace: Trace, operands: Sequence[Any]) -> layout.Order | None:
    """How NumPy lays out a result that follows its operands. None is row-major."""
    places = [trace.place(x) for x in operands if is_lazy(x)]
    if all(place.is_whole or place.window.rank < 2 for place in places):
        return None
    order = layout.result_order([place.layout for place in places])
    return None if layout.is_plain(order) else order


def order_from(
    trace: Trace, function: Callable[..., Any], operands: Sequence[Lazy]
) -> layout.Order | None:
    """How a NumPy function lays out its result. It is tried on small arrays laid out alike."""
    if all(trace.place(x).is_whole for x in operands):
        return None
    layouts = [trace.place(x).layout for x in operands]
    models = [
        np.broadcast_to(layout.model(shape, strides).astype(np.intp), np.clip(shape, 1, 2))
        for shape, strides in layouts
    ]
    like = np.asarray(function(*models))
    order = layout.memory_order(like.shape, like.strides)
    return None if layout.is_plain(order) else order


def named_order(trace: Trace, order: Any, x: Lazy) -> layout.Order | None:
    """For an `order` argument."""
    require(order in ("K", "A", "C", "F", None), f"the order {order!r}")
    if order in ("K", None):
        return None if trace.place(x).is_whole else layout.memory_order(*trace.place(x).layout)
    is_fortran = order == "F" or (order == "A" and is_only_fortran(trace, x))
    return tuple(reversed(range(x.ndim))) if is_fortran else None


def is_only_fortran(trace: Trace, x: Lazy) -> bool:
    place = trace.place(x)
    if place.is_whole:
        return False
    place.sizes.pin_all(place.window.shape)
    shape, strides = place.layout
    is_fortran = layout.is_contiguous(shape[::-1], strides[::-1])
    return is_fortran and not layout.is_contiguous(shape, strides)


def arranged(x: Node, order: layout.Order | None) -> Node:
    return x if order is None else transpose(with_rank(x, len(order)), order)


def restored(x: Node, order: layout.Order | None) -> Node:
    return x if order is None else transpose(x, layout.inverse(order))


def fresh(trace: Trace, x: Node, order: layout.Order | None, scalar: bool = False) -> Lazy:
    """A new array of x's values, laid out in `order`."""
    return trace.new(arranged(x, order), order, scalar)


def assign(trace: Trace, target: Lazy, value: Node, mask: Any = True) -> None:
    """Converts and broadcasts `value`, and writes it where `mask` holds."""
    window, sizes = trace.place(target).window, trace.sizes
    require(value.rank <= window.rank, "a value with more dimensions than its target")
    value = sizes.stretch(cast(value, window.dtype), window.shape)
    chosen = None if mask is True else sizes.stretch(truth(trace, mask), window.shape)
    trace.write(target, value, chosen)


def truth(trace: Trace, mask: Any) -> Node:
    found = trace.read(mask)
    require(found.dtype is DType.bool, "a mask that is not boolean")
    return found


def delivered(trace: Trace, result: Lazy, out: Any) -> Any:
    """The result, or `out` filled with it."""
    (out,) = out if type(out) is tuple else (out,)
    if out is None:
        return result
    require(is_array(out) and out.dtype == result.dtype, "`out` of another type")
    target = trace.lazy(out)
    trace.write(target, trace.sizes.conform(trace.read(result), target._shape))
    return out
