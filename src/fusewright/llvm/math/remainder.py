"""C's fmod, which is always exact."""

from __future__ import annotations

import math

from fusewright.llvm.builder import I64, Reg
from fusewright.llvm.math.exact import halves
from fusewright.llvm.math.floats import (
    absolute,
    bits_of,
    copysign,
    format_of,
    has_fma,
    power_of_two,
)
from fusewright.llvm.math.floats import fused_multiply_add as fma
from fusewright.llvm.math.lanes import redo_rare_lanes, variables


def _as_integers(x: Reg) -> tuple[Reg, Reg]:
    """The significand and the biased exponent of a float without a sign, as i64s."""
    bits, fraction_bits = bits_of(x).convert("zext", I64), format_of(x).fraction_bits
    exponent = (bits >> fraction_bits).intrinsic("smax", 1)
    return bits - (exponent - 1 << fraction_bits), exponent


def _long_remainder(a: Reg, b: Reg) -> list[Reg]:
    """Long division of the significands of two scalars, as many bits a step as an i64 holds."""
    fraction_bits = format_of(a).fraction_bits
    (dividend, greater), (divisor, lesser) = _as_integers(a), _as_integers(b)
    gap = (greater - lesser).intrinsic("smax", 0)
    with variables(dividend, gap) as (rest, left), a.fn.repeat() as again:
        step = left.value.intrinsic("smin", 63 - fraction_bits)
        rest.value = (rest.value << step).binary("urem", divisor.intrinsic("umax", 1))
        left.value = left.value - step
        again.value = left.value > 0
    unit = power_of_two(lesser.convert("trunc", a.type.as_integer), a)
    result = rest.value.convert("sitofp", a.type) * 2.0**-fraction_bits * unit
    return [((a < math.inf) & (b > 0)).select((a < b).select(a, result), math.nan)]


def remainder(x: Reg, y: Reg) -> Reg:
    a, b = absolute(x), absolute(y)
    quotient = (a / b).intrinsic("trunc")  # right, or rounded up to one too many
    exact_bits = format_of(x).fraction_bits
    if has_fma(x):
        rest = fma(-quotient, b, a)
    else:
        high, low = halves(b)
        rest = a - quotient * high - quotient * low
        exact_bits //= 2
    exact = (quotient < 2.0**exact_bits) & (absolute(rest) < b)
    (rest,) = redo_rare_lanes(~exact, [(rest < 0).select(rest + b, rest)], _long_remainder, a, b)
    return copysign(rest, x)
