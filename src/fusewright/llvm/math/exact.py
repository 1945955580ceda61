"""Numbers held in two floats, for the few steps where one rounding is one too many."""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import NamedTuple

from fusewright.llvm.builder import Reg, Term
from fusewright.llvm.math.floats import bits_of, format_of, fused_multiply_add, has_fma


class Pair(NamedTuple):
    """The sum of a float and a much smaller one."""

    high: Reg
    low: Reg


@functools.cache
def pieces(number: Fraction, *widths: int) -> tuple[float, ...]:
    """Floats with at most these many significant bits, whose sum is as near `number` as can be."""
    found = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        piece = round(number / unit) * unit
        found.append(float(piece))
        number -= piece
    return tuple(found)


def constant_pair(number: Fraction, like: Reg) -> Pair:
    precision = format_of(like).fraction_bits + 1
    return Pair(*map(like.like, pieces(number, precision, precision)))


def exact_sum(large: Reg, small: Reg) -> Pair:
    """`large` must be a multiple of the last place of `small`, as it is when it is the larger."""
    total = large + small
    return Pair(total, (large - total) + small)


def halves(x: Reg) -> Pair:
    """Splits the significand in the middle, so that products of halves lose next to nothing."""
    high = (bits_of(x) & -(1 << (format_of(x).fraction_bits + 2) // 2)).bitcast(x.type)
    return Pair(high, x - high)


def product_minus(a: Reg, b: Term, near: Reg) -> Reg:
    """a * b - near, where the two nearly cancel, without the product's rounding error."""
    if has_fma(a):
        return fused_multiply_add(a, b, -near)
    left, right = halves(a), halves(a.like(b))
    leading = left.high * right.high - near
    return leading + left.high * right.low + left.low * right.high + left.low * right.low


def exact_product(a: Reg, b: Term) -> Pair:
    product = a * b
    return Pair(product, product_minus(a, b, product))


def pair_product(a: Pair, b: Pair) -> Pair:
    high, low = exact_product(a.high, b.high)
    low = fused_multiply_add(a.high, b.low, low)
    return Pair(high, fused_multiply_add(a.low, b.high, low))
