"""Logarithms and inverse hyperbolic functions. All write x as m * 2**e, with m in [0.75, 1.5)."""

from __future__ import annotations

import math
from fractions import Fraction

from fusewright.llvm.builder import I32, Reg
from fusewright.llvm.math import avx512, coefficients
from fusewright.llvm.math.exact import (
    Pair,
    constant_pair,
    exact_sum,
    pair_product,
    product_minus,
)
from fusewright.llvm.math.exponential import ln2_pair
from fusewright.llvm.math.floats import (
    absolute,
    bits_of,
    copysign,
    format_of,
    is_nan,
    polynomial,
    sqrt,
)
from fusewright.llvm.math.floats import fused_multiply_add as fma

_LN2 = math.log(2)


def _split(x: Reg) -> tuple[Reg, Reg]:
    """m and e. For a zero, an infinity, a negative x or NaN, e + log(m) is the special answer."""
    if avx512.available(x):
        m = avx512.mantissa(x)
        return m, avx512.exponent(x) - avx512.exponent(m)
    fraction_bits = format_of(x).fraction_bits
    subnormal = x < format_of(x).least_normal
    bits = bits_of(subnormal.select(x * 2.0**fraction_bits, x))
    above = (bits - bits_of(x.like(0.75))) & -(1 << fraction_bits)
    # Through the top 32 bits, since most vector units cannot convert wider integers.
    top = above.binary("lshr", x.type.bits - 32).convert("trunc", I32).convert("sitofp", x.type)
    offset = subnormal.select(x.like(-fraction_bits), 0)
    e = fma(top, 2.0 ** (x.type.bits - 32 - fraction_bits), offset)
    special = x.eq(0).select(x.like(-math.inf), math.nan)
    return (bits - above).bitcast(x.type), (x > 0).select((x < math.inf).select(e, x), special)


def _shortfall(f: Reg) -> tuple[Reg, Reg]:
    """Two factors of f - log1p(f). With s = f / (2 + f), log1p(f) = 2 atanh(s) and 2s = f - sf."""
    s = f / (f + 2)
    square = s * s
    return s, fma(-square, polynomial(square, coefficients.LOG), f)


def _reduced_log1p(f: Reg) -> Reg:
    s, factor = _shortfall(f)
    return fma(-s, factor, f)


def log(x: Reg) -> Reg:
    m, e = _split(x)
    return fma(e, _LN2, _reduced_log1p(m - 1))


def log2(x: Reg) -> Reg:
    m, e = _split(x)
    return fma(_reduced_log1p(m - 1), 1 / _LN2, e)


def log10(x: Reg) -> Reg:
    """In two floats, so that powers of ten give whole numbers."""
    m, e = _split(x)
    s, factor = _shortfall(m - 1)
    natural = _add_exponent(exact_sum(m - 1, -s * factor), e)
    high, low = pair_product(natural, constant_pair(1 / coefficients.LN10, x))
    return is_nan(low).select(e + m, high + low)


def _add_exponent(log_m: Pair, e: Reg) -> Pair:
    ln2 = ln2_pair(e)
    high, low = exact_sum(e * ln2.high, log_m.high)
    return exact_sum(high, fma(e, ln2.low, low + log_m.low))


def log_pair(x: Reg) -> Pair:
    """log(x), with about ten bits more than one float holds."""
    m, e = _split(x)
    f = m - 1
    divisor = exact_sum(f.like(2), f)
    inverse = 1 / divisor.high
    rough = f * inverse
    excess = fma(rough, divisor.low, product_minus(rough, divisor.high, f))
    s = Pair(rough, -excess * inverse)
    # 2 atanh(s) = 2s + s**3 * (2/3 + s**2 * LOG_TAIL(s**2))
    square, third = pair_product(s, s), constant_pair(Fraction(2, 3), x)
    tail = fma(square.high, polynomial(square.high, coefficients.LOG_TAIL), third.low)
    cubic = pair_product(pair_product(square, s), exact_sum(third.high, tail))
    high, low = exact_sum(s.high * 2, cubic.high)
    high, low = _add_exponent(Pair(high, fma(s.low, 2, low + cubic.low)), e)
    return Pair(is_nan(high).select(e + m, high), low)


def _log1p(x: Reg, doubled: Reg | None = None) -> Reg:
    """log(1 + x), or log(2 * (1 + x)) in the lanes marked `doubled`."""
    total = x + 1
    m, e = _split(total)
    lost = (x - (total - 1)) * (m / total)
    f = (m - 1) + is_nan(lost).select(0, lost)
    return fma(e if doubled is None else doubled.select(e + 1, e), _LN2, _reduced_log1p(f))


def log1p(x: Reg) -> Reg:
    return copysign(_log1p(x), x)


def _is_huge(x: Reg) -> Reg:
    """Whether 1 is lost beside x. Short of that, its square does not overflow."""
    return x > 2.0 ** (format_of(x).fraction_bits + 2)


def asinh(x: Reg) -> Reg:
    size = absolute(x)
    huge = _is_huge(size)
    excess = fma(size, size / (1 + sqrt(fma(size, size, 1))), size)
    return copysign(_log1p(huge.select(size, excess), huge), x)


def acosh(x: Reg) -> Reg:
    huge, t = _is_huge(x), x - 1
    excess = t + sqrt(fma(t, t, t + t))
    return (x < 1).select(math.nan, _log1p(huge.select(x, excess), huge))


def atanh(x: Reg) -> Reg:
    size = absolute(x)
    twice = size + size
    excess = (size > 1).select(math.nan, fma(twice, size / (1 - size), twice))
    return copysign(_log1p(excess) * 0.5, x)
