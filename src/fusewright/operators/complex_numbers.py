"""Arithmetic on complex numbers, each of which is given as its real and its imaginary part."""

from __future__ import annotations

import math

from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Node, apply, where
from fusewright.operators.arithmetic import equal, isfinite, isinf

Pair = tuple[Node, Node]


def multiply(a: Node, b: Node, c: Node, d: Node) -> Pair:
    return a * c - b * d, a * d + b * c


def divide(a: Node, b: Node, c: Node, d: Node) -> Pair:
    """Smith's method, which avoids needless overflow."""
    is_wide, is_zero = apply("abs", c) >= apply("abs", d), equal(c, 0) & equal(d, 0)
    large, small = where(is_wide, c, d), where(is_wide, d, c)
    ratio = where(is_zero, 0, small / large)
    scale = 1 / where(is_zero, 0, large + small * ratio)
    real = where(is_wide, a + b * ratio, a * ratio + b)
    imaginary = where(is_wide, b - a * ratio, b * ratio - a)
    return where(is_zero, a, real) * scale, where(is_zero, b, imaginary) * scale


def exponential(a: Node, b: Node) -> Pair:
    is_large = a > (80 if a.dtype is DType.float32 else 700)  # the product may yet be finite
    size, scale = apply("exp", where(is_large, a - 64, a)), where(is_large, a * 0 + math.exp(64), 1)
    scale = where(isinf(a), 1, scale)
    is_unbounded = isinf(a) & ~isfinite(b)
    real = where(is_unbounded, size, size * apply("cos", b) * scale)
    imaginary = where(is_unbounded & (a < 0), 0, size * apply("sin", b) * scale)
    return real, where(equal(b, 0), b, imaginary)


def logarithm(a: Node, b: Node) -> Pair:
    size = apply("hypot", a, b)
    large, small = (apply(name, apply("abs", a), apply("abs", b)) for name in ("max", "min"))
    near_one = 0.5 * apply("log1p", (large - 1) * (large + 1) + small * small)
    return where((size > 0.71) & (size < 1.73), near_one, apply("log", size)), apply("atan2", b, a)


def square_root(a: Node, b: Node) -> Pair:
    is_huge = apply("max", apply("abs", a), apply("abs", b)) > 1
    x, y = where(is_huge, a / 4, a * 4), where(is_huge, b / 4, b * 4)
    large = apply("sqrt", (apply("abs", x) + apply("hypot", x, y)) / 2)
    large = where(isinf(b), math.inf, where(is_huge, large * 2, large / 2))
    small = where(equal(large, 0), 0, where(isinf(b), math.inf, apply("abs", b) / (2 * large)))
    return where(a < 0, small, large), apply("copysign", where(a < 0, large, small), b)


def whole_power(exponent: int, a: Node, b: Node, *_: Node) -> Pair:
    result, square = None, (a, b)
    for bit in reversed(f"{abs(exponent):b}"):
        if bit == "1":
            result = square if result is None else multiply(*result, *square)
        square = multiply(*square, *square)
    assert result is not None
    return result
