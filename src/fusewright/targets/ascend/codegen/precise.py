"""The float32 functions that need more than float32 inside: sin, cos and pow.

The vector unit has no float64, no fused multiply-add and no branches. So these work on pieces with
so few bits that their products and sums are exact.
"""

from __future__ import annotations

import math

from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Node, Operand, apply, constant, where
from fusewright.llvm.math import coefficients
from fusewright.operators.arithmetic import equal

_BASE = 2.0**12  # of the digits that an angle is cut into
_PLACES = 7  # digits of the angle in quarter turns, from the units down
_SHIFTS = (8, 4, 2, 1)  # in digits; together they reach past the largest float32
_ROUNDER = 1.5 * 2.0**23
_LN2 = math.log(2)
_LN2_HIGH = round(_LN2 * 2**12) / 2**12
_LARGEST_EXPONENT = 2.0**40  # any base but 1 overflows or underflows from here on
_LARGEST_LOGARITHM = 200.0


def nearest(x: Node) -> Node:
    """The nearest whole number, for |x| up to 2**22."""
    return x + _ROUNDER - _ROUNDER


def _leading(x: Node, bits: int) -> Node:
    """x rounded to this many significant bits (Veltkamp's splitting)."""
    spread = x * (2.0 ** (24 - bits) + 1)
    return spread - (spread - x)


def _digits_of_two_over_pi(count: int) -> list[float]:
    """From the units down. Each lies within half the base of zero."""
    words = coefficients.TWO_OVER_PI
    numerator, bits = sum(x << 64 * k for k, x in enumerate(reversed(words))), 64 * len(words)
    digits = []
    for _ in range(count):
        digits.append(digit := (2 * numerator + (1 << bits)) >> bits + 1)
        numerator = (numerator - (digit << bits)) * int(_BASE)
    return list(map(float, digits))


def quarter_turns(size: Node) -> tuple[Node, Node]:
    """A whole number q and an angle r within about pi/4 of 0, with size = q pi/2 + r modulo 2 pi.

    This is Payne and Hanek's reduction, for a size of 1/2 or more. The size becomes three digits
    times a power of the base. That power picks the digits of 2/pi that matter, since those before
    them only add whole turns.
    """
    digits = [0.0, 0.0, *_digits_of_two_over_pi(sum(_SHIFTS) + _PLACES)]
    window: list[Node] = [constant(digit, DType.float32, size.shape) for digit in digits]
    for shift in _SHIFTS:
        is_large = size >= _BASE**shift
        size = where(is_large, size * _BASE**-shift, size)
        window = [where(is_large, *pair) for pair in zip(window[shift:], window, strict=False)]
    first = nearest(size)
    rest = (size - first) * _BASE
    second = nearest(rest)
    third = (rest - second) * _BASE
    sums = [
        first * window[k + 2] + second * window[k + 1] + third * window[k] for k in range(_PLACES)
    ]
    carries = [nearest(x * (1 / _BASE)) for x in sums]
    kept = [x - carry * _BASE for x, carry in zip(sums, carries, strict=True)]
    places = [*map(Node.__add__, kept, carries[1:]), kept[-1]]
    units, *fraction = (x * _BASE**-k if k else x for k, x in enumerate(places))
    whole = nearest(fraction[0] + fraction[1])
    head = fraction[0] - whole + fraction[1]  # still exact
    high = head + fraction[2]
    low = head - high + fraction[2] + fraction[3] + (fraction[4] + fraction[5])
    quarter = DType.float32.convert(math.pi / 2)
    return units + whole, high * quarter + (low * quarter + high * (math.pi / 2 - quarter))


def _power_of_two(exponent: Node) -> Node:
    """Exactly, for a whole exponent up to 100 in size."""
    return _leading(apply("exp", exponent * _LN2), 8)


def _sum_and_error(large: Node, small: Operand) -> tuple[Node, Node]:
    both = large + small
    return both, large - both + small


def _logarithm(x: Node) -> tuple[Node, Node]:
    """log(x) as two floats with about 31 bits between them, for a finite x above 0.

    With x = m 2**e, log(m) is 2 atanh(s) for s = (m - 1) / (m + 1). That is 2 atanh(a) plus
    2 atanh(d), where a is the first 8 bits of s, and d = (s - a) / (1 - s a) is tiny.
    """
    exponent = nearest(apply("log", x) * (1 / _LN2))
    half = nearest(exponent * 0.5)
    excess = x * _power_of_two(-half) * _power_of_two(half - exponent) - 1
    a, upper = _leading(excess / (excess + 2), 8), _leading(excess, 12)
    d = (excess - 2 * a - a * upper - a * (excess - upper)) / (2 + excess * (1 - a))
    square = a * a
    series = square * square * a * (2 / 5 + square * (2 / 7 + square * (2 / 9 + square * (2 / 11))))
    high, low = _sum_and_error(exponent * _LN2_HIGH, 2 * a)
    high, error = _sum_and_error(high, square * a / 1.5)
    tiny = 2 * d + d * d * d * (2 / 3) + series + exponent * (_LN2 - _LN2_HIGH)
    return _sum_and_error(high, tiny + (low + error))


def positive_power(x: Node, y: Node) -> Node:
    """x**y for x of 0 or more. Where that is a limit or NaN, a rough logarithm gives it."""
    rough = y * apply("log", x)
    y = apply("max", apply("min", y, _LARGEST_EXPONENT), -_LARGEST_EXPONENT)
    high, low = _logarithm(x)
    y_upper, upper = _leading(y, 12), _leading(high, 12)
    small = (y - y_upper) * upper + y * (high - upper + low)
    product, error = _sum_and_error(y_upper * upper, small)
    power = apply("exp", product)
    corrected = where(equal(power, math.inf), power, power + power * error)
    return where(apply("abs", rough) < _LARGEST_LOGARITHM, corrected, apply("exp", rough))
