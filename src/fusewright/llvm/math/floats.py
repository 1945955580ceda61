"""What the math functions are built from. Everything here takes float32 and float64 alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusewright.llvm.builder import Reg, Term
from fusewright.llvm.math import avx512


class Format(NamedTuple):
    fraction_bits: int
    bias: int

    @property
    def least_normal(self) -> float:
        return 2.0 ** (1 - self.bias)


FORMATS = {32: Format(23, 127), 64: Format(52, 1023)}


def format_of(x: Reg) -> Format:
    return FORMATS[x.type.bits]


def bits_of(x: Reg) -> Reg:
    return x.bitcast(x.type.as_integer)


def has_fma(x: Reg) -> bool:
    return not x.fn.module.features.isdisjoint(("fma", "neon", "nvptx"))


def fused_multiply_add(a: Reg, b: Term, c: Term) -> Reg:
    """a * b + c, rounded once where the target can, and twice elsewhere."""
    return a.intrinsic("fma", b, c) if has_fma(a) else a * b + c


def absolute(x: Reg) -> Reg:
    return x.intrinsic("fabs")


def copysign(magnitude: Reg, sign: Reg) -> Reg:
    return magnitude.intrinsic("copysign", sign)


def sqrt(x: Reg) -> Reg:
    return x.intrinsic("sqrt")


def is_nan(x: Reg) -> Reg:
    return x.compare("uno", x)


def _extremum(a: Reg, b: Reg, greatest: bool) -> Reg:
    features = a.fn.module.features
    if not features.isdisjoint(("neon", "nvptx")):
        return a.intrinsic("maximum" if greatest else "minimum", b)
    if a.literal is not None:
        a, b = b, a
    # One x86 instruction. It passes on a NaN in `a`, and drops one in `b`.
    chosen = (b > a if greatest else b < a).select(b, a)
    if b.literal is not None and b.literal == b.literal:
        return chosen
    if avx512.available(a):
        return b.compare("ord", b).select(chosen, b)  # this way round, it is one masked instruction
    # All ones is a NaN, and an `or` is cheaper than a blend.
    return (bits_of(chosen) | is_nan(b).convert("sext", a.type.as_integer)).bitcast(a.type)


def maximum(a: Reg, b: Term) -> Reg:
    """NaN if either is. In a reduction, the running value as `a` has the shorter latency."""
    return _extremum(a, a.like(b), greatest=True)


def minimum(a: Reg, b: Term) -> Reg:
    return _extremum(a, a.like(b), greatest=False)


def clamp(x: Reg, least: float, greatest: float) -> Reg:
    return minimum(maximum(x, least), greatest)


def horner(x: Reg, coefficients: Sequence[Term]) -> Reg:
    """The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fused_multiply_add(total, x, coefficient)
    return total


def polynomial(x: Reg, fits: Mapping[int, Sequence[float]]) -> Reg:
    """Evaluates the fit for the width of `x`."""
    return horner(x, fits[x.type.bits])


class Whole(NamedTuple):
    """A whole number n, as a float and in the low bits of an integer, as n + `offset`."""

    value: Reg
    bits: Reg


def nearest_whole(x: Reg, factor: float, offset: int = 0) -> Whole:
    """Rounds x * factor, which must be under 2**(fraction_bits - 2) in size."""
    # Floats of this size are one apart, so the addition itself rounds.
    shift = 1.5 * 2.0 ** format_of(x).fraction_bits + offset
    shifted = x + shift if factor == 1 else fused_multiply_add(x, factor, shift)
    return Whole(shifted - shift, bits_of(shifted))


def power_of_two(biased: Reg, like: Reg) -> Reg:
    """The float whose exponent field is the low bits of `biased`."""
    return (biased << format_of(like).fraction_bits).bitcast(like.type)


def nearest_exponent(x: Reg, factor: float) -> Whole:
    """`nearest_whole`, in the form that `scale` takes."""
    return nearest_whole(x, factor, 2 * format_of(x).bias)


def scale(x: Reg, exponent: Whole) -> Reg:
    """x * 2**exponent, which may overflow or be subnormal, for |exponent| <= 2 * (bias - 1)."""
    if avx512.available(x):
        return avx512.scale(x, exponent.value)
    half = exponent.bits.binary("lshr", 1)
    return x * power_of_two(half, x) * power_of_two(exponent.bits - half, x)
