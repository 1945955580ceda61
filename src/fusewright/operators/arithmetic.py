"""Elementwise operators, with NumPy's results at zeros, infinities and NaN."""

from __future__ import annotations

import math

from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Node, Operand, apply, cast, constant, where


def widen(x: Node) -> Node:
    """Halves as float32, so that a formula of several steps is rounded only once."""
    return cast(x, x.dtype.widened)


def equal(a: Operand, b: Operand) -> Node:
    return apply("eq", a, b)


def not_equal(a: Operand, b: Operand) -> Node:
    return apply("ne", a, b)


def clip(x: Node, least: Operand, greatest: Operand) -> Node:
    return apply("min", apply("max", x, least), greatest)


def isnan(x: Node) -> Node:
    return not_equal(x, x) if x.dtype.is_float else constant(False, DType.bool, x.shape)


def isinf(x: Node) -> Node:
    if not x.dtype.is_float:
        return constant(False, DType.bool, x.shape)
    return equal(apply("abs", x), math.inf)


def isfinite(x: Node) -> Node:
    return apply("abs", x) < math.inf if x.dtype.is_float else constant(True, DType.bool, x.shape)


def greater_number(a: Node, b: Node) -> Node:
    """`numpy.fmax`, which is NaN only if both are."""
    return where(isnan(b) | (a > b), a, b)


def lesser_number(a: Node, b: Node) -> Node:
    return where(isnan(b) | (a < b), a, b)


def sign(x: Node) -> Node:
    """-1, 0 or 1, and NaN for NaN."""
    return where(isnan(x), x, cast(x > 0, x.dtype) - cast(x < 0, x.dtype))


def rsqrt(x: Node) -> Node:
    return cast(1 / apply("sqrt", widen(x)), x.dtype)


def sigmoid(x: Node) -> Node:
    return cast(1 / (1 + apply("exp", -widen(x))), x.dtype)


def to_whole(rounding: str, x: Node) -> Node:
    """By the primitive "floor", "ceil", "round" or "trunc". Integers are whole already."""
    return apply(rounding, x) if x.dtype.is_float else x


def round_to(x: Node, decimals: int) -> Node:
    """`numpy.round`: scales by a power of ten, rounds ties to even, and scales back."""
    if decimals >= 0 and not x.dtype.is_float:
        return x
    if decimals == 0:
        return apply("round", x)
    real = widen(x) if x.dtype.is_float else cast(x, DType.float64)
    scale = float(f"1e{abs(decimals)}")
    if decimals > 0:
        return cast(apply("round", real * scale) / scale, x.dtype)
    return cast(apply("round", real / scale) * scale, x.dtype)


def truncated_up(remainder: Node, divisor: Node) -> Node:
    """Where truncating a quotient gave one more than flooring it."""
    return not_equal(remainder, 0) & ((remainder < 0) ^ (divisor < 0))


def floor_mod(a: Node, b: Node) -> Node:
    """`numpy.remainder`: the result has the divisor's sign, also when it is zero."""
    divisor = widen(b)
    remainder = apply("rem", widen(a), divisor)
    result = where(truncated_up(remainder, divisor), remainder + divisor, remainder)
    return cast(apply("copysign", result, divisor), a.dtype) if a.dtype.is_float else result


def floor_divide(a: Node, b: Node) -> Node:
    """`numpy.floor_divide`, which agrees with `floor_mod` where `floor(a / b)` would not."""
    dtype, a, b = a.dtype, widen(a), widen(b)
    remainder = apply("rem", a, b)
    excess = cast(truncated_up(remainder, b), a.dtype)
    if not dtype.is_float:
        return a / b - excess
    near = (a - remainder) / b - excess  # a whole number, but for rounding
    below = apply("floor", near)
    whole = where(near - below > 0.5, below + 1, below)
    signed = where(equal(near, 0), apply("copysign", 0.0, a / b), whole)
    return cast(where(equal(b, 0), a / b, signed), dtype)


def greatest_common_divisor(a: Node, b: Node) -> Node:
    """Euclid's steps, to the nearer multiple: each shrinks the pair by 1 + sqrt(2) or more."""
    dtype, unsigned = a.dtype, DType[f"uint{a.dtype.bits}"]
    a, b = (cast(apply("abs", x), unsigned) for x in (a, b))
    for _ in range(math.ceil(dtype.bits / math.log2(1 + math.sqrt(2))) + 2):
        remainder = apply("rem", a, b)
        a, b = where(equal(b, 0), a, b), apply("min", remainder, b - remainder)
    return cast(a, dtype)
