"""Each ufunc by name, over operands that have the type of NumPy's loop."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Node, apply, cast, constant, where
from fusewright.operators import arithmetic, ieee, special
from fusewright.operators.arithmetic import isnan, widen

Formula = Callable[..., Node | tuple[Node, Node]]


def _primitive(name: str, on_bools: str | None = None) -> Formula:
    return lambda *xs: apply(on_bools if on_bools and xs[0].dtype is DType.bool else name, *xs)


def _logical(name: str) -> Formula:
    return lambda *xs: apply(name, *(cast(x, DType.bool) for x in xs))


def _scaled(factor: float) -> Formula:
    return lambda x: cast(widen(x) * factor, x.dtype)


def _in_float32(formula: Callable[..., Node]) -> Formula:
    return lambda *xs: cast(formula(*map(widen, xs)), xs[0].dtype)


def of_mixed_signs(comparison: Formula) -> Formula:
    """For an int64 and a uint64, in either order."""

    def compare(*pair: Node) -> Node:
        signs = [x if x.dtype.kind == "i" else constant(0, DType.int64) for x in pair]
        by_sign: Any = comparison(*signs)
        by_size: Any = comparison(*(cast(x, DType.uint64) for x in pair))
        return where(apply("min", *signs) < 0, by_sign, by_size)

    return compare


_SAME_NAME = "sqrt cbrt hypot exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh"
_RENAMED = {
    "subtract": "sub",
    "divide": "div",
    "negative": "neg",
    "fabs": "abs",
    "fmod": "rem",
    "power": "pow",
    "float_power": "pow",
    "maximum": "max",
    "minimum": "min",
    "copysign": "copysign",
    "invert": "not",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "left_shift": "shl",
    "right_shift": "shr",
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    **{name: name for name in _SAME_NAME.split()},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}

NUMPY: dict[str, Formula] = {
    **{name: _primitive(primitive) for name, primitive in _RENAMED.items()},
    **{name: functools.partial(arithmetic.to_whole, name) for name in ("floor", "ceil", "trunc")},
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("positive", "conjugate"), lambda x: x),
    **dict.fromkeys(("deg2rad", "radians"), _scaled(math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), _scaled(180 / math.pi)),
    "add": _primitive("add", on_bools="or"),
    "multiply": _primitive("mul", on_bools="and"),
    "absolute": lambda x: x if x.dtype.kind in "bu" else apply("abs", x),
    "rint": functools.partial(arithmetic.to_whole, "round"),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "sign": arithmetic.sign,
    "greater": Node.__gt__,
    "greater_equal": Node.__ge__,
    "floor_divide": arithmetic.floor_divide,
    "remainder": arithmetic.floor_mod,
    "divmod": lambda a, b: (arithmetic.floor_divide(a, b), arithmetic.floor_mod(a, b)),
    "fmax": arithmetic.greater_number,
    "fmin": arithmetic.lesser_number,
    "isnan": isnan,
    "isinf": arithmetic.isinf,
    "isfinite": arithmetic.isfinite,
    "signbit": lambda x: ieee.sign_bit(x) if x.dtype.is_float else x < constant(0, x.dtype),
    "nextafter": ieee.next_after,
    "spacing": ieee.spacing,
    "frexp": ieee.split_exponent,
    "ldexp": ieee.scale_by_exponent,
    "modf": special.modf,
    "heaviside": special.heaviside,
    "logaddexp": _in_float32(
        functools.partial(special.add_exponentials, exponential="exp", scale=1)
    ),
    "logaddexp2": _in_float32(
        functools.partial(special.add_exponentials, exponential="exp2", scale=1 / math.log(2))
    ),
    "bitwise_count": lambda x: apply("popcount", apply("abs", x)),
    "gcd": arithmetic.greatest_common_divisor,
    "lcm": lambda a, b: (
        apply("abs", a) / arithmetic.greatest_common_divisor(a, b) * apply("abs", b)
    ),
    "clip": arithmetic.clip,
}

SCIPY: dict[str, Formula] = {
    **{name: _primitive(name) for name in ("erf", "erfc", "cbrt", "exp2", "expm1", "log1p")},
    "expit": arithmetic.sigmoid,
    "log_expit": lambda x: apply("min", x, 0) - apply("log1p", apply("exp", -apply("abs", x))),
    "logit": special.logit,
    "ndtr": lambda x: 0.5 * apply("erfc", x * -math.sqrt(0.5)),
    "xlogy": functools.partial(special.times_logarithm, "log"),
    "xlog1py": functools.partial(special.times_logarithm, "log1p"),
}
