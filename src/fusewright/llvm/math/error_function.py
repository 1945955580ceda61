"""The error function and its complement."""

from __future__ import annotations

from fusewright.llvm.builder import Reg
from fusewright.llvm.math import avx512, coefficients
from fusewright.llvm.math.exact import Pair, constant_pair, exact_product, exact_sum
from fusewright.llvm.math.exponential import bounded_exp2, exp_parts
from fusewright.llvm.math.floats import (
    absolute,
    copysign,
    horner,
    minimum,
    nearest_whole,
    polynomial,
    scale,
)
from fusewright.llvm.math.floats import fused_multiply_add as fma


def _erf_up_to_one(x: Reg) -> Reg:
    return fma(x, polynomial(x * x, coefficients.ERF), x)


def _erf_by_table(size: Reg) -> Reg:
    """One short polynomial for each of 16 intervals. A register holds a coefficient of each."""
    step = coefficients.ERF_STEP[size.type.bits]
    size = minimum(size, 15 * step)
    interval = nearest_whole(size, 1 / step)
    rows = coefficients.ERF_TABLE[size.type.bits]
    terms = [avx512.look_up(row, interval.bits, size) for row in rows]
    return horner(fma(interval.value, -step, size), terms)


def erf(x: Reg) -> Reg:
    size = absolute(x)
    if avx512.available(x):
        return copysign(_erf_by_table(size), x)
    past_one = minimum(size, coefficients.ERF_SATURATED[x.type.bits]) - 1
    outer = 1 - bounded_exp2(polynomial(past_one, coefficients.ERF_TAIL))
    return (size < 1).select(_erf_up_to_one(x), copysign(outer, x))


def _erfc_from_a_half(x: Reg) -> Reg:
    """exp(-x**2) / (sqrt(pi) * (x + v)), where v is small beside x, and so are its errors."""
    x = minimum(x, coefficients.ERFC_VANISHED[x.type.bits])
    t = 1 / (x + coefficients.ERFC_POLE) - coefficients.ERFC_CENTRE
    divisor = exact_sum(x, polynomial(t, coefficients.ERFC))
    square, log_root_pi = exact_product(x, x), constant_pair(coefficients.LN_SQRT_PI, x)
    small = square.high < log_root_pi.high
    high, low = exact_sum(
        small.select(log_root_pi.high, square.high), small.select(square.high, log_root_pi.high)
    )
    # The divisor's rounding error is taken out of the exponent.
    low = low + square.low + log_root_pi.low + divisor.low / divisor.high
    excess, n = exp_parts(Pair(-high, -low))
    return scale((excess + 1) / divisor.high, n)


def erfc(x: Reg) -> Reg:
    size = absolute(x)
    tail = _erfc_from_a_half(size)
    return (size < 0.5).select(1 - _erf_up_to_one(x), (x < 0).select(2 - tail, tail))
