"""Powers, roots and lengths."""

from __future__ import annotations

import math

from fusewright.llvm.builder import Reg
from fusewright.llvm.math.exact import Pair, exact_product, pair_product
from fusewright.llvm.math.exponential import bounded_exp2, exp_parts
from fusewright.llvm.math.floats import (
    absolute,
    bits_of,
    clamp,
    copysign,
    format_of,
    has_fma,
    is_nan,
    scale,
    sqrt,
)
from fusewright.llvm.math.floats import fused_multiply_add as fma
from fusewright.llvm.math.logarithm import log2, log_pair

_LARGEST_UNROLLED = 64  # past this, the squarings are no shorter than the general formula


def _is_whole(x: Reg) -> Reg:
    return x.intrinsic("trunc").eq(x)


def _whole_power(x: Reg, exponent: int) -> Reg:
    """Repeated squaring, in two floats. The low one means nothing once the high one overflows."""
    product = exact_product(x, x)
    for place, bit in enumerate(f"{exponent:b}"[1:]):
        product = pair_product(product, product) if place else product
        if bit == "1":
            high, low = exact_product(product.high, x)
            product = Pair(high, fma(product.low, x, low))
    high, low = product
    return (absolute(low) < absolute(high)).select(high + low, high)


def power(x: Reg, y: Reg) -> Reg:
    """C's pow: exp(y * log|x|), with the product in two floats."""
    if has_fma(x) and y.literal is not None and y.literal in range(2, _LARGEST_UNROLLED + 1):
        return _whole_power(x, int(y.literal))
    size = absolute(x)
    logarithm = log_pair(size)
    high, low = exact_product(logarithm.high, y)
    excess, n = exp_parts(Pair(high, fma(logarithm.low, y, low)))
    result = (size.eq(1) | y.eq(0)).select(1, scale(excess + 1, n))
    whole = _is_whole(y)
    result = (whole & ~_is_whole(y * 0.5)).select(copysign(result, x), result)
    undefined = (x < 0) & (x > -math.inf) & ~whole
    return undefined.select(math.nan, result)


def cbrt(x: Reg) -> Reg:
    """A step of Newton's method from exp2(log2|x| / 3)."""
    size = absolute(x)
    guess = bounded_exp2(log2(size) * (1 / 3))
    root = fma(size / (guess * guess) - guess, 1 / 3, guess)
    return (x.eq(0) | is_nan(x - x)).select(x, copysign(root, x))


def hypot(x: Reg, y: Reg) -> Reg:
    """Scales both by a power of two near the greater, so that no square overflows or vanishes."""
    fraction_bits, bias = format_of(x)
    a, b = absolute(x), absolute(y)
    greater = clamp((a > b).select(a, b), format_of(x).least_normal, 2.0 ** (bias - 1))
    unit = bits_of(greater) & -(1 << fraction_bits)
    inverse = ((2 * bias << fraction_bits) - unit).bitcast(x.type)
    first, second = a * inverse, b * inverse
    length = sqrt(fma(first, first, second * second)) * unit.bitcast(x.type)
    return (a.eq(math.inf) | b.eq(math.inf)).select(math.inf, length)
