"""The inverse trigonometric functions."""

from __future__ import annotations

from fusewright.llvm.builder import Reg
from fusewright.llvm.math import coefficients
from fusewright.llvm.math.exact import Pair, constant_pair
from fusewright.llvm.math.floats import absolute, bits_of, copysign, polynomial, sqrt
from fusewright.llvm.math.floats import fused_multiply_add as fma


def _reduced_asin(x: Reg) -> tuple[Reg, Pair]:
    """Whether |x| > 1/2, and if so asin(sqrt((1 - |x|) / 2)), else asin(|x|)."""
    size = absolute(x)
    steep = size > 0.5
    square = steep.select(fma(size, -0.5, 0.5), size * size)
    root = steep.select(sqrt(square), size)
    return steep, Pair(root, root * square * polynomial(square, coefficients.ASIN))


def _from_right_angle(times: Reg, angle: Pair, factor: Reg) -> Reg:
    """times * pi / 2 + factor * angle"""
    right = constant_pair(coefficients.PI / 2, times)
    high = fma(angle.high, factor, times * right.high)
    return high + fma(angle.low, factor, times * right.low)


def asin(x: Reg) -> Reg:
    steep, angle = _reduced_asin(x)
    folded = _from_right_angle(x.like(1), angle, x.like(-2))
    return copysign(steep.select(folded, angle.high + angle.low), x)


def acos(x: Reg) -> Reg:
    steep, angle = _reduced_asin(x)
    sign = copysign(x.like(1), x)
    return _from_right_angle(steep.select(1 - sign, 1), angle, steep.select(sign + sign, -sign))


def _first_quadrant(ratio: Reg, steep: Reg) -> Reg:
    """atan(ratio) for a ratio in [0, 1], or where it is `steep`, atan(1 / ratio)."""
    square = ratio * ratio
    angle = fma(ratio * square, polynomial(square, coefficients.ATAN), ratio)
    right = constant_pair(coefficients.PI / 2, ratio)
    return steep.select(right.high - (angle - right.low), angle)


def atan(x: Reg) -> Reg:
    size = absolute(x)
    steep = size > 1
    return copysign(_first_quadrant(steep.select(1 / size, size), steep), x)


def atan2(y: Reg, x: Reg) -> Reg:
    rise, run = absolute(y), absolute(x)
    steep = rise > run
    ratio = steep.select(run, rise) / steep.select(rise, run)
    # Two zeros lie on the axis, and two infinities on the diagonal.
    ratio = rise.eq(run).select(rise.eq(0).select(rise, 1), ratio)
    angle = _first_quadrant(ratio, steep)
    straight = constant_pair(coefficients.PI, x)
    return copysign((bits_of(x) < 0).select(straight.high - (angle - straight.low), angle), y)
