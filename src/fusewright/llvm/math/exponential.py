"""Exponentials and hyperbolic functions. All write x as n ln 2 + r, with |r| <= ln(2) / 2."""

from __future__ import annotations

import math

from fusewright.llvm.builder import Reg
from fusewright.llvm.math import avx512, coefficients
from fusewright.llvm.math.exact import Pair, pieces
from fusewright.llvm.math.floats import (
    Whole,
    absolute,
    clamp,
    copysign,
    format_of,
    minimum,
    nearest_exponent,
    nearest_whole,
    polynomial,
    power_of_two,
    scale,
)
from fusewright.llvm.math.floats import fused_multiply_add as fma

_LN2 = math.log(2)


def ln2_pair(like: Reg) -> Pair:
    """ln 2, with a high part so short that its product with any exponent is exact."""
    precision, bias = format_of(like).fraction_bits + 1, format_of(like).bias
    short = precision - bias.bit_length() - 1
    return Pair(*map(like.like, pieces(coefficients.LN2, short, precision)))


def _exponent_range(x: Reg) -> tuple[int, int]:
    """Powers of two that round to zero and to infinity, even when halved or doubled."""
    fraction_bits, bias = format_of(x)
    return -bias - fraction_bits - 2, bias + 3


def _bounded(x: Reg) -> Reg:
    least, greatest = _exponent_range(x)
    return clamp(x, least * _LN2, greatest * _LN2)


def _reduce(x: Reg) -> tuple[Whole, Pair]:
    """n and r. The two parts of r are not yet added, and the low one need not be tiny."""
    n, ln2 = nearest_exponent(x, 1 / _LN2), ln2_pair(x)
    return n, Pair(fma(n.value, -ln2.high, x), n.value * -ln2.low)


def _reduced_expm1(r: Pair) -> Reg:
    rounded = r.high + r.low
    return r.high + fma(rounded * rounded, polynomial(rounded, coefficients.EXPM1), r.low)


def exp(x: Reg) -> Reg:
    if avx512.available(x):  # its scaling takes any exponent, so only r needs a bound
        whole, ln2 = (x * (1 / _LN2)).intrinsic("roundeven"), ln2_pair(x)
        r = avx512.at_most_in_size(fma(whole, -ln2.low, fma(whole, -ln2.high, x)), 0.5)
        return avx512.scale(polynomial(r, coefficients.EXP), whole)
    n, parts = _reduce(_bounded(x))
    r = fma(n.value, -ln2_pair(x).low, parts.high)  # one instruction fewer than adding the parts
    return scale(polynomial(r, coefficients.EXP), n)


def exp_parts(x: Pair) -> tuple[Reg, Whole]:
    """e and n such that exp(x) = (1 + e) * 2**n, more accurately than `exp`."""
    bounded = _bounded(x.high)
    n, r = _reduce(bounded)
    low = bounded.eq(x.high).select(x.low, 0)  # out of range it can be huge, or NaN
    return _reduced_expm1(Pair(r.high, r.low + low)), n


def exp2(x: Reg) -> Reg:
    return bounded_exp2(clamp(x, *_exponent_range(x)))


def bounded_exp2(x: Reg) -> Reg:
    """For an x that `scale` can take."""
    n = nearest_exponent(x, 1)
    return scale(polynomial(x - n.value, coefficients.EXP2), n)


def _inverse_power(n: Reg, times: int) -> Reg:
    """2**(-times * n), or something negligible beside 1 where that is."""
    fraction_bits, bias = format_of(n)
    return power_of_two(nearest_whole(minimum(n, fraction_bits + 4), -times, bias).bits, n)


def expm1(x: Reg) -> Reg:
    least = -(format_of(x).fraction_bits + 4)
    n, r = _reduce(clamp(x, least * _LN2, _exponent_range(x)[1] * _LN2))
    # exp(x) - 1 = (expm1(r) + 1 - 2**-n) * 2**n
    return copysign(scale(_reduced_expm1(r) + (1 - _inverse_power(n.value, 1)), n), x)


def _hyperbolic(x: Reg, sign: int) -> Reg:
    """(exp(|x|) + sign * exp(-|x|)) / 2, by the addition theorem for n ln 2 + r."""
    n, r = _reduce(minimum(absolute(x), _exponent_range(x)[1] * _LN2))
    rounded = r.high + r.low
    square = rounded * rounded
    cosh_excess = square * polynomial(square, coefficients.COSH)
    sinh_excess = fma(rounded * square, polynomial(square, coefficients.SINH), r.low)
    small = _inverse_power(n.value, 2)
    even, odd = fma(small, sign / 2, 0.5), fma(small, -sign / 2, 0.5)
    excess = fma(even, cosh_excess, odd * sinh_excess)
    return scale(even + fma(odd, r.high, excess), n)


def sinh(x: Reg) -> Reg:
    return copysign(_hyperbolic(x, -1), x)


def cosh(x: Reg) -> Reg:
    return _hyperbolic(x, 1)


def tanh(x: Reg) -> Reg:
    """The addition theorem for x = n ln(2) / 2 + h, where tanh(n ln(2) / 2) = (s - 1) / (s + 1)."""
    fraction_bits, bias = format_of(x)
    saturated = (fraction_bits + 4) * _LN2 / 2
    x = clamp(x, -saturated, saturated)
    n = nearest_whole(x, 2 / _LN2, bias)
    h = fma(n.value, -_LN2 / 2, x)  # its error grows with n, but tanh flattens faster
    t = h * polynomial(h * h, coefficients.TANH)
    s = power_of_two(n.bits, x)
    above, below = s + 1, -(1 - s)  # the double negation keeps the sign of a zero
    return fma(above, t, below) / fma(below, t, above)
