"""Sine, cosine and tangent. All write x as n pi / 2 + r, with |r| <= pi / 4."""

from __future__ import annotations

from fusewright.llvm.builder import F64, I64, Reg, Type
from fusewright.llvm.math import coefficients
from fusewright.llvm.math.exact import Pair, constant_pair, exact_sum, pair_product, pieces
from fusewright.llvm.math.floats import (
    FORMATS,
    absolute,
    bits_of,
    has_fma,
    nearest_whole,
    polynomial,
)
from fusewright.llvm.math.floats import fused_multiply_add as fma
from fusewright.llvm.math.lanes import redo_rare_lanes

_HALF_PI = coefficients.PI / 2
_I128 = Type("i128")

# By float width and FMA: the greatest |x| of the short reduction, and the widths of its pieces of
# pi / 2. Without FMA they are short enough for n times each to be exact.
_SHORT_REDUCTIONS = {
    (32, True): (2.0**17, (24, 24, 24)),
    (64, True): (2.0**40, (53, 53, 53)),
    (32, False): (2.0**12, (12, 12, 12, 24)),
    (64, False): (2.0**20, (33, 33, 33, 53)),
}
# The widths of the pieces of 2 / pi for any float32. They cover its 128 bits before the point, the
# 30 that can cancel after it, and those of the result.
_SINGLE_PIECES = (27,) * 7
_SINGLE_LANES = 16


def _quarter_turns(size: Reg) -> Reg:
    """size * 2 / pi modulo 4, for a float64 of 1 or more, as an i128 with 126 fraction bits.

    This is Payne and Hanek's method: the digits of 2 / pi that would only add multiples of 4 are
    skipped, and the next 192 are enough for the float64 that lies nearest a multiple of pi / 2.
    """
    fn, (fraction_bits, bias) = size.fn, FORMATS[64]
    words = (0, *coefficients.TWO_OVER_PI)
    fn.module.globals["math.two_over_pi"] = (
        f"private constant [{len(words)} x i64] [{', '.join(f'i64 {word}' for word in words)}]"
    )
    bits = bits_of(size)
    significand = (bits & (1 << fraction_bits) - 1 | 1 << fraction_bits).convert("zext", _I128)
    skipped = (bits >> fraction_bits).intrinsic("smax", bias) + (64 - 2 - bias - fraction_bits)
    first = fn.symbol("math.two_over_pi").offset(I64, skipped >> 6)
    loaded = [first.offset(I64, k).load(I64) for k in range(4)]
    top, middle, bottom = (
        loaded[k].intrinsic("fshl", loaded[k + 1], skipped).convert("zext", _I128) * significand
        for k in range(3)
    )
    return (top << 64) + middle + bottom.binary("lshr", 64)


def _reduce_huge(x: Reg) -> list[Reg]:
    """Like `_reduce`, for one float64 of any size."""
    turns = _quarter_turns(absolute(x))
    turns = (x < 0).select(-turns, turns)
    n = (turns + (1 << 125)).binary("lshr", 126).convert("trunc", x.type.as_integer)
    # What is left is a signed fraction of a quarter turn. Each third of it fits a float64.
    left, third = turns << 2, (1 << 43) - 1
    top, middle, bottom = (
        part.convert("trunc", I64).convert("sitofp", F64) * 2.0 ** (43 * k - 128)
        for k, part in ((2, left >> 86), (1, left >> 43 & third), (0, left & third))
    )
    high, low = exact_sum(top, middle)
    r = pair_product(exact_sum(high, low + bottom), constant_pair(_HALF_PI, high))
    rounded, rest = exact_sum(*r)
    return [n.bitcast(x.type), rounded + (x - x), rest]  # x - x is NaN for an infinity


def _reduce_singles(x: Reg) -> list[Reg]:
    """Like `_reduce`, for float32 lanes of any size. A lane's own size decides the formula."""
    limit, (first, second, _) = _SHORT_REDUCTIONS[64, True]
    if not has_fma(x):
        return _reduce_huge_singles(x)
    wide, (high, low) = x.convert("fpext", F64), pieces(_HALF_PI, first, second)
    n = nearest_whole(wide, float(1 / _HALF_PI))
    r = fma(n.value, -low, fma(n.value, -high, wide))
    usual = [n.bits.convert("trunc", x.type.as_integer).bitcast(x.type), *_as_singles(r, x.type)]
    return redo_rare_lanes(absolute(x) > limit, usual, _reduce_huge_singles, x, width=x.type.lanes)


def _as_singles(x: Reg, type: Type) -> Pair:
    rounded = x.convert("fptrunc", type)
    return Pair(rounded, (x - rounded.convert("fpext", F64)).convert("fptrunc", type))


def _reduce_huge_singles(x: Reg) -> list[Reg]:
    """In float64 the product with each piece of 2 / pi is exact. So is the sum of those products,
    for as long as later ones could cancel it, if whole numbers are taken off at each step.
    """
    wide = x.convert("fpext", F64)
    turns = fraction = wide.like(0)  # of whole turns, and of quarter turns
    for piece in pieces(1 / _HALF_PI, *_SINGLE_PIECES):
        sums = fma(wide, piece / 4, turns), fma(wide, piece, fraction)
        turns, fraction = (total - total.intrinsic("roundeven") for total in sums)
    n = nearest_whole(fma(turns, 4, -fraction).convert("fptrunc", x.type), 1)
    return [n.bits.bitcast(x.type), *_as_singles(fraction * float(_HALF_PI), x.type)]


def _reduce(x: Reg) -> tuple[Reg, Pair]:
    """An integer whose low two bits are those of n, and r."""
    limit, widths = _SHORT_REDUCTIONS[x.type.bits, has_fma(x)]
    first, *middle, last = pieces(_HALF_PI, *widths)
    n = nearest_whole(x, float(1 / _HALF_PI))
    high, low = fma(n.value, -first, x), n.value * -last
    for piece in middle:
        product = n.value * -piece
        high, lost = exact_sum(high, product)
        low = low + (lost + fma(n.value, -piece, -product) if has_fma(x) else lost)
    usual = [n.bits.bitcast(x.type), *exact_sum(high, low)]
    routine, width = (_reduce_singles, _SINGLE_LANES) if x.type.bits == 32 else (_reduce_huge, 1)
    quadrant, *r = redo_rare_lanes(absolute(x) > limit, usual, routine, x, width=width)
    return bits_of(quadrant), Pair(*r)


def _reduced_sin_cos(r: Pair) -> tuple[Reg, Reg]:
    square = r.high * r.high
    sine = r.high + fma(r.high * square, polynomial(square, coefficients.SIN), r.low)
    return sine, fma(square, polynomial(square, coefficients.COS), 1)


def _sine(quadrant: Reg, r: Pair) -> Reg:
    sine, cosine = _reduced_sin_cos(r)
    size = (quadrant & 1).eq(0).select(sine, cosine)
    sign = quadrant << size.type.bits - 2 & 1 << size.type.bits - 1
    return (bits_of(size) ^ sign).bitcast(size.type)


def sin(x: Reg) -> Reg:
    return x.eq(0).select(x, _sine(*_reduce(x)))


def cos(x: Reg) -> Reg:
    quadrant, r = _reduce(x)
    return _sine(quadrant + 1, r)


def tan(x: Reg) -> Reg:
    quadrant, r = _reduce(x)
    sine, cosine = _reduced_sin_cos(r)
    even = (quadrant & 1).eq(0)
    return x.eq(0).select(x, even.select(sine, -cosine) / even.select(cosine, sine))
