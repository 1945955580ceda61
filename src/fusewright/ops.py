"""What a registered operator's Python function is written in.

Its operands are `Tensor`s. They have `shape`, `rank` and `dtype`, and the operators `+ - * /`,
`< <= > >=` and `& | ^ ~`. Operands broadcast as in NumPy and must be of one type, which a Python
number takes on. A size that is known only at launch is an expression: it can be added, multiplied
and used in shapes, and `constant` makes a tensor of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusewright.errors import GraphError
from fusewright.graph import nodes, reductions
from fusewright.graph.dtypes import DType, Number
from fusewright.graph.index import Expr, Size
from fusewright.graph.nodes import Node as Tensor
from fusewright.graph.nodes import Operand, broadcast_to, where
from fusewright.graph.views import concatenate, pad, reshape, transpose
from fusewright.operators import products, statistics
from fusewright.operators.arithmetic import (
    clip,
    equal,
    floor_divide,
    floor_mod,
    isfinite,
    isinf,
    isnan,
    not_equal,
    rsqrt,
    sigmoid,
    sign,
)
from fusewright.operators.indexing import take_or_zero as take
from fusewright.operators.shapes import expand_dims, slice_axis, stack

__all__ = [
    "Tensor",
    "abs",
    "arange",
    "argmax",
    "argmin",
    "atan",
    "atan2",
    "broadcast_to",
    "cast",
    "ceil",
    "clip",
    "concatenate",
    "constant",
    "cos",
    "cumsum",
    "equal",
    "erf",
    "exp",
    "expand_dims",
    "expm1",
    "floor",
    "floor_divide",
    "floor_mod",
    "isfinite",
    "isinf",
    "isnan",
    "log",
    "log1p",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "not_equal",
    "pad",
    "power",
    "prod",
    "reshape",
    "round",
    "rsqrt",
    "sigmoid",
    "sign",
    "sin",
    "slice_axis",
    "sqrt",
    "stack",
    "sum",
    "take",
    "tanh",
    "transpose",
    "where",
]

Axes = int | Sequence[int] | None


def _elementwise(primitive: str) -> Callable[..., Tensor]:
    def function(*operands: Operand) -> Tensor:
        return nodes.apply(primitive, *operands)

    return function


def _reduction(reducer: str) -> Callable[..., Tensor]:
    def function(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return reductions.reduce(reducer, x, _axes(x, axis), keepdims)

    return function


abs, floor, ceil, round, sqrt = map(_elementwise, ("abs", "floor", "ceil", "round", "sqrt"))
exp, expm1, log, log1p, erf = map(_elementwise, ("exp", "expm1", "log", "log1p", "erf"))
sin, cos, tanh, atan, atan2 = map(_elementwise, ("sin", "cos", "tanh", "atan", "atan2"))
power, maximum, minimum = map(_elementwise, ("pow", "max", "min"))
sum, prod, max, min = map(_reduction, ("add", "mul", "max", "min"))


def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return statistics.mean(x, _axes(x, axis), keepdims)


def argmax(x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
    return statistics.arg_extreme("max", x, axis, keepdims)


def argmin(x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
    return statistics.arg_extreme("min", x, axis, keepdims)


def cumsum(x: Tensor, axis: int) -> Tensor:
    return statistics.running("add", x, axis)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return nodes.cast(products.matmul(a, b), a.dtype)


def cast(x: Tensor, dtype: DType | str) -> Tensor:
    """`dtype` is a name such as "float32", or another tensor's."""
    return nodes.cast(x, _dtype(dtype))


def constant(value: Number | Expr, dtype: DType | str, shape: Sequence[Size] = ()) -> Tensor:
    if isinstance(value, Expr):
        return broadcast_to(nodes.size_value(value, _dtype(dtype)), shape)
    return nodes.constant(value, _dtype(dtype), shape)


def arange(count: Size, dtype: DType | str = "int64") -> Tensor:
    return nodes.iota([count], 0, _dtype(dtype))


def _axes(x: Tensor, axis: Axes) -> Sequence[int]:
    return range(x.rank) if axis is None else [axis] if isinstance(axis, int) else axis


def _dtype(dtype: DType | str) -> DType:
    if str(dtype) not in DType.__members__:
        raise GraphError(f"{dtype!r} is not a data type")
    return DType[str(dtype)]
