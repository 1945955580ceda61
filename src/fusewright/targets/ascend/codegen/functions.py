"""Float32 functions that the vector unit lacks, from its exp, log, sqrt and arithmetic.

It cannot look at a float's bits, so the CPU's algorithms do not carry over; their fits do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from fusewright.graph.nodes import Node, Operand, apply, where
from fusewright.llvm.math import coefficients
from fusewright.operators.arithmetic import equal, isinf, not_equal
from fusewright.targets.ascend.codegen.precise import nearest, positive_power, quarter_turns

_WHOLE = 2.0**23  # every float32 from here on is a whole number
_LN2 = math.log(2)
_TANH_SATURATED = 10.0
_NEAR_ASYMPTOTE = 2.0**12  # from here on, sqrt(x*x + 1) rounds to x


def _abs(x: Node) -> Node:
    return apply("abs", x)


def _signed(size: Operand, sign: Node) -> Node:
    return apply("copysign", size, sign)


def _polynomial(x: Node, fits: Mapping[int, Sequence[float]]) -> Node:
    *rest, highest = fits[32]
    result = x * highest + rest.pop()
    for coefficient in reversed(rest):
        result = result * x + coefficient
    return result


def _round(x: Node) -> Node:
    size = _abs(x)
    return _signed(where(size < _WHOLE, size + _WHOLE - _WHOLE, size), x)


def _floor(x: Node) -> Node:
    near = _round(x)
    return where(near > x, near - 1, near)


def _expm1(x: Node) -> Node:
    small = _signed(x + x * x * _polynomial(x, coefficients.EXPM1), x)
    return where(_abs(x) < _LN2 / 2, small, apply("exp", x) - 1)


def _log1p(x: Node) -> Node:
    """The quotient undoes the rounding of 1 + x."""
    rounded = x + 1
    corrected = apply("log", rounded) * (x / (rounded - 1))
    return where(equal(rounded, 1) | equal(x, math.inf), x, corrected)


def _tanh(x: Node) -> Node:
    excess = _expm1(2 * apply("min", _abs(x), _TANH_SATURATED))
    return _signed(excess / (excess + 2), x)


def _erf(x: Node) -> Node:
    size = _abs(x)
    past_one = apply("min", size, coefficients.ERF_SATURATED[32]) - 1
    outer = 1 - apply("exp", _polynomial(past_one, coefficients.ERF_TAIL) * _LN2)
    return where(size < 1, x + x * _polynomial(x * x, coefficients.ERF), _signed(outer, x))


def _pow(x: Node, y: Node) -> Node:
    size = positive_power(_abs(x), y)
    is_whole = equal(_round(y), y)
    is_odd = is_whole & not_equal(_round(y * 0.5), y * 0.5)
    is_complex = (x < 0) & (x > -math.inf) & ~is_whole
    power = where(is_complex, math.nan, where(is_odd, _signed(size, x), size))
    return where(equal(y, 0) | equal(x, 1) | (equal(x, -1) & isinf(y)), 1.0, power)


def _sine(size: Node, quarters: int) -> Node:
    """sin(size + quarters pi/2), for a size of 0 or more."""
    is_small, (turns, angle) = size < math.pi / 4, quarter_turns(size)
    turns, angle = where(is_small, 0.0, turns) + quarters, where(is_small, size, angle)
    square = angle * angle
    sine = angle + angle * square * _polynomial(square, coefficients.SIN)
    cosine = 1 + square * _polynomial(square, coefficients.COS)
    quadrant = turns - 4 * nearest(turns * 0.25 - 0.375)  # from 0 to 3
    value = where(equal(_abs(quadrant - 2), 1), cosine, sine)
    return where(quadrant > 1.5, -value, value)


def _asin_parts(x: Node) -> tuple[Node, Node]:
    """Whether |x| > 1/2, and if so asin(sqrt((1 - |x|) / 2)), else asin(|x|)."""
    size = _abs(x)
    steep = size > 0.5
    square = where(steep, 0.5 - 0.5 * size, size * size)
    root = where(steep, apply("sqrt", square), size)
    return steep, root + root * square * _polynomial(square, coefficients.ASIN)


def _asin(x: Node) -> Node:
    steep, angle = _asin_parts(x)
    return _signed(where(steep, math.pi / 2 - 2 * angle, angle), x)


def _acos(x: Node) -> Node:
    steep, angle = _asin_parts(x)
    folded = where(x < 0, math.pi - 2 * angle, 2 * angle)
    return where(steep, folded, math.pi / 2 - _signed(angle, x))


def _first_quadrant(ratio: Node, steep: Node) -> Node:
    square = ratio * ratio
    angle = ratio + ratio * square * _polynomial(square, coefficients.ATAN)
    return where(steep, math.pi / 2 - angle, angle)


def _atan(x: Node) -> Node:
    size = _abs(x)
    return _signed(_first_quadrant(apply("min", size, 1 / size), size > 1), x)


def _atan2(y: Node, x: Node) -> Node:
    rise, run = _abs(y), _abs(x)
    ratio = apply("min", rise, run) / apply("max", rise, run)
    # Two zeros lie on the axis, and two infinities on the diagonal.
    ratio = where(equal(rise, run), where(equal(rise, 0), rise, 1.0), ratio)
    angle = _first_quadrant(ratio, rise > run)
    return _signed(where(_signed(1.0, x) < 0, math.pi - angle, angle), y)


def _asinh(x: Node) -> Node:
    size = _abs(x)
    near = _log1p(size + size * size / (1 + apply("sqrt", size * size + 1)))
    return _signed(where(size < _NEAR_ASYMPTOTE, near, apply("log", size) + _LN2), x)


def _acosh(x: Node) -> Node:
    excess = x - 1
    near = _log1p(excess + apply("sqrt", excess) * apply("sqrt", x + 1))
    return where(x < _NEAR_ASYMPTOTE, near, apply("log", x) + _LN2)


FUNCTIONS: dict[str, Callable[..., Node]] = {
    "round": _round,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "trunc": lambda x: _signed(_floor(_abs(x)), x),
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": lambda x: apply("log", x) / _LN2,
    "log10": lambda x: apply("log", x) / math.log(10),
    "tanh": _tanh,
    "erf": _erf,
    "pow": _pow,
    "sin": lambda x: _sine(_abs(x), 0) * _signed(1.0, x),
    "cos": lambda x: _sine(_abs(x), 1),
    "asin": _asin,
    "acos": _acos,
    "atan": _atan,
    "atan2": _atan2,
    "asinh": _asinh,
    "acosh": _acosh,
}
