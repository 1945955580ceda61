"""Python's own arithmetic, on ints, floats and bools that a kernel computes.

Where Python would raise an error, or an int would outgrow 64 bits, a check fails, and Python does
the region's work itself. Each int has a bound of its magnitude, which spares most such checks.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.frontends.numpy.graph_breaks import GraphBreak, NotUniform
from fusewright.frontends.numpy.lazy import ANY_INT64, Lazy, is_lazy
from fusewright.frontends.numpy.rules import common
from fusewright.frontends.numpy.scalars import COMPARISONS, Varying, current, is_host_number
from fusewright.frontends.numpy.sizes import moves
from fusewright.frontends.numpy.trace import Trace, name_of
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, maximum, minimum
from fusewright.graph.nodes import Node, apply, cast, size_value, where
from fusewright.graph.views import reshape
from fusewright.operators import arithmetic
from fusewright.operators.arithmetic import equal, isfinite, isinf, isnan

EXACT_IN_FLOAT64 = 1 << 53
_COMPARISONS = {getattr(operator, name): name for name in COMPARISONS}
_MATH = "sqrt cbrt hypot exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2"
_MATH += " sinh cosh tanh asinh acosh atanh erf erfc pow copysign"
FLOAT_FUNCTIONS: dict[Any, Callable[..., Node]] = {
    **{getattr(math, name): (lambda *xs, name=name: apply(name, *xs)) for name in _MATH.split()},
    math.log: lambda x, base=None: apply("log", x) / (1 if base is None else _logarithm(base)),
    math.fabs: lambda x: apply("abs", x),
    math.fmod: lambda a, b: apply("rem", a, b),
    math.radians: lambda x: x * (math.pi / 180),
    math.degrees: lambda x: x * (180 / math.pi),
    math.isnan: isnan,
    math.isinf: isinf,
    math.isfinite: isfinite,
}
ROUNDINGS = {
    int: "trunc",
    math.trunc: "trunc",
    math.floor: "floor",
    math.ceil: "ceil",
    round: "round",
}


def _logarithm(base: Node) -> Node:
    return where(base > 0, apply("log", base), math.nan)


def kind_of(x: Any) -> type | None:
    """The type of a scalar."""
    return getattr(x, "_kind", None) if not is_host_number(x) else type(current(x))


def bound_of(trace: Trace, x: Any) -> int:
    if kind_of(x) in (bool, np.bool_):
        return 1
    if type(x) is Varying:
        limit = next((n for n in (1 << 31, ANY_INT64 - 1) if abs(int(x.value)) <= n), None)
        trace.wrapper.require(f"abs({x.source}) <= {limit}" if limit else "True")
        return limit or abs(x.pin())
    if is_lazy(x):
        return x._bound if x._kind is int else min(1 << 8 * x.itemsize, 2 * ANY_INT64)
    return abs(int(x))


def as_float(trace: Trace, x: Any, is_exact: bool = False) -> Node:
    """With `is_exact`, an int must have a float64 of its own."""
    node = common.node(trace, x, DType.float64)
    if is_exact and kind_of(x) is int and bound_of(trace, x) > EXACT_IN_FLOAT64:
        trace.refuse_if(apply("abs", node) >= EXACT_IN_FLOAT64)
    return node


def _made(trace: Trace, node: Node, bound: int = ANY_INT64) -> Lazy:
    trace.count(node)
    kind = {"b": bool, "i": int, "f": float}[node.dtype.kind]
    return trace.scalar(node, kind, min(bound, ANY_INT64))


def operate(trace: Trace, function: Any, operands: list[Any]) -> Any:
    kinds = set(map(kind_of, operands))
    if kinds == {int} and (result := on_sizes(trace, function, operands)) is not None:
        return result
    if function in _COMPARISONS:
        if float in kinds:
            nodes = [as_float(trace, x, is_exact=True) for x in operands]
        else:
            nodes = [common.node(trace, x, DType.int64) for x in operands]
        return _made(trace, _compare(function, *nodes))
    if kinds == {bool} and function in (operator.and_, operator.or_, operator.xor):
        return _made(trace, function(*(common.node(trace, x, DType.bool) for x in operands)))
    is_negative_power = function is operator.pow and not is_lazy(operands[1]) and operands[1] < 0
    if float in kinds or function is operator.truediv or is_negative_power:
        return _on_floats(trace, function, operands)
    return _on_integers(trace, function, operands)


def _compare(function: Any, a: Node, b: Node) -> Node:
    name = _COMPARISONS[function]
    return apply(name, a, b) if name in ("eq", "ne") else function(a, b)


def on_sizes(trace: Trace, function: Any, operands: list[Any]) -> Any:
    """Sums and products of counters stay in the index algebra, which proves their bounds."""
    if any(is_lazy(x) and trace.known_size(x) is None for x in operands):
        return None
    known: list[Any] = [trace.known_size(x) for x in operands]
    sizes, a, b = trace.sizes, known[0], known[-1]
    if function in _COMPARISONS:
        return _compare_sizes(trace, function, a, b)
    if function in (operator.floordiv, operator.mod):
        if moves(b) or not sizes.decide(1, b):
            return None
        if function is operator.mod and not sizes.decide(0, a) and sizes.decide(-b, a):
            known[0] = a = a + b
        if not sizes.decide(0, a):
            return None
    elif function in (abs, operator.abs):
        function, known = maximum, [a, -a]
    elif function in (min, max):
        first_is_less = sizes.decide(a, b)
        if first_is_less is not None:
            return operands[first_is_less == (function is max)]
        function = minimum if function is min else maximum
    elif function not in (operator.add, operator.sub, operator.mul, operator.neg):
        return None
    size = function(*known)
    return trace.integer(size) if sizes.magnitude(size) < ANY_INT64 // 2 else None


def lesser_or_greater(trace: Trace, function: Any, a: Any, b: Any) -> Any:
    """`min` or `max`, if both are sizes."""
    return on_sizes(trace, function, [a, b]) if kind_of(a) is kind_of(b) is int else None


def _compare_sizes(trace: Trace, function: Any, a: Size, b: Size) -> Any:
    name, decide = _COMPARISONS[function], trace.sizes.decide
    if name in ("eq", "ne"):
        below, above = decide(a, b), decide(b, a)
        if below is False or above is False or (below and above):
            return bool(below and above) == (name == "eq")
        apart = [b - a - 1] if below else [a - b - 1] if above else []
        facts = (apart, [a - b, b - a]) if name == "eq" else ([a - b, b - a], apart)
    else:
        margin = {"lt": b - a - 1, "le": b - a, "gt": a - b - 1, "ge": a - b}[name]
        if (holds := decide(0, margin)) is not None:
            return holds
        facts = [-margin - 1], [margin]
    result = _made(trace, _compare(function, size_value(a), size_value(b)))
    result._facts = facts
    return result


def _refuse_zero(trace: Trace, divisor: Any, node: Node) -> None:
    if not is_lazy(divisor):
        if divisor == 0:
            raise GraphBreak("it divides by zero")
    elif (size := trace.known_size(divisor)) is None or not trace.sizes.decide(1, size):
        trace.refuse_if(equal(node, 0))


def _on_floats(trace: Trace, function: Any, operands: list[Any]) -> Lazy:
    is_ratio = function is operator.truediv and float not in map(kind_of, operands)
    nodes = [as_float(trace, x, is_ratio) for x in operands]
    if function in (operator.truediv, operator.floordiv, operator.mod):
        _refuse_zero(trace, operands[1], nodes[1])
    if function is operator.pow:
        is_square = not is_lazy(operands[1]) and operands[1] == 2
        return _checked(trace, nodes[0] * nodes[0] if is_square else apply("pow", *nodes), nodes)
    formulas: dict[Any, Any] = {
        **{
            f: f for f in (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)
        },
        **dict.fromkeys((abs, operator.abs), lambda x: apply("abs", x)),
        operator.pos: lambda x: x,
        operator.floordiv: arithmetic.floor_divide,
        operator.mod: arithmetic.floor_mod,
    }
    if function not in formulas:
        raise GraphBreak(f"{name_of(function)} does not take floats")
    return _made(trace, formulas[function](*nodes))


def _checked(trace: Trace, result: Node, operands: list[Node]) -> Lazy:
    """Python raises an error where C's function makes a NaN or an infinity of its own."""
    has_nan, all_finite = isnan(operands[0]), isfinite(operands[0])
    for x in operands[1:]:
        has_nan, all_finite = has_nan | isnan(x), all_finite & isfinite(x)
    trace.refuse_if((isnan(result) & ~has_nan) | (isinf(result) & all_finite))
    return _made(trace, result)


def math_function(trace: Trace, function: Any, operands: list[Any]) -> Lazy:
    nodes = [as_float(trace, x) for x in operands]
    result = FLOAT_FUNCTIONS[function](*nodes)
    never_raises = (math.tanh, math.atan, math.atan2, math.erf, math.erfc, math.fabs, math.copysign)
    if result.dtype is DType.bool or function in never_raises:
        return _made(trace, result)
    return _checked(trace, result, nodes)


def _on_integers(trace: Trace, function: Any, operands: list[Any]) -> Any:
    nodes = [common.node(trace, x, DType.int64) for x in operands]
    a, b, first, second = nodes[0], nodes[-1], *(bound_of(trace, operands[k]) for k in (0, -1))
    if function in (operator.add, operator.sub):
        result = function(a, b)
        if first + second >= ANY_INT64:
            trace.refuse_if(((a ^ result) & (b ^ (result if function is operator.add else a))) < 0)
        return _made(trace, result, first + second)
    if function is operator.mul:
        if first * second >= ANY_INT64:
            rough = cast(a, DType.float64) * cast(b, DType.float64)
            trace.refuse_if(apply("abs", rough) > ANY_INT64 * 0.999)
        return _made(trace, a * b, first * second)
    if function in (operator.neg, abs, operator.abs, operator.floordiv) and first >= ANY_INT64:
        trace.refuse_if(equal(a, -ANY_INT64))
    if function in (operator.floordiv, operator.mod):
        return _divided(
            trace, function, operands[1], a, b, first if function is operator.floordiv else second
        )
    if function in (operator.lshift, operator.rshift, operator.pow) and is_lazy(operands[1]):
        trace.refuse_if(b < 0)
    elif function in (operator.lshift, operator.rshift) and operands[1] < 0:
        raise GraphBreak("a shift is negative")
    if function is operator.rshift:
        return _made(trace, apply("shr", a, b), first)
    if function in (operator.lshift, operator.pow):
        return _grown(trace, function, a, b, first, second)
    if function in (operator.and_, operator.or_, operator.xor):
        masks = [x for x in operands if function is operator.and_ and type(x) is int and x >= 0]
        return _made(trace, function(a, b), min(masks, default=2 * max(first, second)))
    if function in (operator.neg, operator.invert, operator.pos, abs, operator.abs):
        unary: dict[Any, Node] = {operator.neg: -a, operator.invert: ~a, operator.pos: a}
        return _made(
            trace, unary.get(function, apply("abs", a)), first + (function is operator.invert)
        )
    raise GraphBreak(f"{name_of(function)} does not take integers")


def _divided(trace: Trace, function: Any, divisor: Any, a: Node, b: Node, bound: int) -> Lazy:
    _refuse_zero(trace, divisor, b)
    if type(divisor) is int and divisor > 0 and divisor.bit_count() == 1:
        shift = divisor.bit_length() - 1
        return _made(
            trace, a & divisor - 1 if function is operator.mod else apply("shr", a, shift), bound
        )
    formula = arithmetic.floor_mod if function is operator.mod else arithmetic.floor_divide
    return _made(trace, formula(a, b), bound)


def _grown(trace: Trace, function: Any, a: Node, b: Node, first: int, second: int) -> Lazy:
    bound = function(first, second) if second < 64 else ANY_INT64
    if bound >= ANY_INT64:
        base, exponent = cast(a, DType.float64), cast(b, DType.float64)
        rough = (
            apply("pow", base, exponent)
            if function is operator.pow
            else base * apply("exp2", exponent)
        )
        trace.refuse_if(~(apply("abs", rough) < ANY_INT64 * 0.999))
    return _made(trace, apply("pow" if function is operator.pow else "shl", a, b), bound)


def common_divisor(trace: Trace, *pair: Any) -> Lazy:
    if not all(np.dtype(kind_of(x) or float).kind == "i" for x in pair):
        raise GraphBreak("gcd needs signed integers")
    a, b = (common.node(trace, x, DType.int64) for x in pair)
    trace.refuse_if(equal(a, -ANY_INT64) | equal(b, -ANY_INT64))
    return _made(trace, arithmetic.greatest_common_divisor(a, b))


def element(trace: Trace, x: Any) -> Node:
    """The value of a scalar, or of an array without dimensions."""
    if x.ndim:
        raise GraphBreak("an array is used as a number")
    return trace.read(x)


def to_float(trace: Trace, x: Any) -> Lazy:
    return trace.scalar(cast(element(trace, x), DType.float64), float)


def to_integer(trace: Trace, rounding: str, x: Any) -> Any:
    node = element(trace, x)
    if x._kind is int:
        return x
    if node.dtype.is_float:
        node = cast(node, DType.float64)
        node = node if rounding == "trunc" else apply(rounding, node)  # The cast truncates.
        trace.refuse_if(~(apply("abs", node) < float(ANY_INT64)))
        return _made(trace, cast(node, DType.int64))
    if node.dtype is DType.uint64:
        trace.refuse_if(node >= ANY_INT64)
    return _made(trace, cast(node, DType.int64), bound_of(trace, x))


def truth(trace: Trace, x: Any) -> Lazy:
    if x._kind is bool:
        return x  # type: ignore[no-any-return]
    if x._kind is int and trace.known_size(x) is not None:
        return operate(trace, operator.ne, [x, 0])  # type: ignore[no-any-return]
    node = trace.read(x)
    if moves(node.size):
        raise NotUniform("it takes the truth of an array whose length changes")
    if not trace.sizes.equal(node.size, 1):
        raise GraphBreak("it takes the truth of an array")
    return trace.scalar(
        cast(reshape(trace.sizes.conform(node, [1] * node.rank), ()), DType.bool), bool
    )


def negation(trace: Trace, x: Lazy) -> Lazy:
    result = trace.scalar(~trace.read(x), bool)
    result._facts = x._facts[1], x._facts[0]
    return result
