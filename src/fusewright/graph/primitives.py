"""The elementwise primitives and the reducers: one row each.

Operands of a primitive share one type, except for the bool that `select` takes first.
Integers wrap. Integer `div` and `rem` truncate, and give 0 for a zero divisor. A shift by the
width or more, or by a negative count, shifts everything out. `max` and `min` propagate NaN.
`round` takes ties to even. Integer `pow` with a negative exponent gives 0, unless the base is 1
or -1. `cast` from float to integer truncates; out of range its value is unspecified.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusewright.graph.dtypes import DType, Number

Array = NDArray[Any]


@dataclass(frozen=True)
class Primitive:
    arity: int
    kinds: str  # the `DType.kind`s that it takes
    meaning: Callable[..., Any] | None  # in NumPy; None for the two that need the result's type
    cost: int = 1  # in simple vector instructions
    jumps: bool = False  # a step in the result: halves are rounded first
    compares: bool = False  # the result is bool


def _divide(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _power(a: Array, b: Array) -> Any:
    if a.dtype.kind not in "iu":
        return np.power(a, b)
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b)))


def _popcount(a: Array) -> Any:
    octets = np.ascontiguousarray(a)[..., None].view(np.uint8)
    return np.unpackbits(octets, axis=-1).sum(-1).reshape(a.shape)


def _math(meaning: Callable[..., Any], cost: int, arity: int = 1) -> Primitive:
    return Primitive(arity, "f", meaning, cost)


PRIMITIVES: dict[str, Primitive] = {
    "cast": Primitive(1, "biuf", None),
    "bitcast": Primitive(1, "iuf", None, cost=0, jumps=True),
    "select": Primitive(3, "biuf", np.where),
    "neg": Primitive(1, "iuf", np.negative),
    "abs": Primitive(1, "iuf", np.abs),
    "add": Primitive(2, "iuf", np.add),
    "sub": Primitive(2, "iuf", np.subtract),
    "mul": Primitive(2, "iuf", np.multiply),
    "div": Primitive(2, "iuf", _divide, cost=8),
    "rem": Primitive(2, "iuf", np.fmod, cost=30, jumps=True),
    "pow": Primitive(2, "iuf", _power, cost=60),
    "max": Primitive(2, "biuf", np.maximum, cost=2),
    "min": Primitive(2, "biuf", np.minimum, cost=2),
    "copysign": Primitive(2, "f", np.copysign),
    "not": Primitive(1, "biu", np.invert),
    "and": Primitive(2, "biu", np.bitwise_and),
    "or": Primitive(2, "biu", np.bitwise_or),
    "xor": Primitive(2, "biu", np.bitwise_xor),
    "shl": Primitive(2, "iu", np.left_shift, cost=2),
    "shr": Primitive(2, "iu", np.right_shift, cost=2),
    "popcount": Primitive(1, "iu", _popcount, cost=4),
    "eq": Primitive(2, "biuf", np.equal, jumps=True, compares=True),
    "ne": Primitive(2, "biuf", np.not_equal, jumps=True, compares=True),
    "lt": Primitive(2, "biuf", np.less, jumps=True, compares=True),
    "le": Primitive(2, "biuf", np.less_equal, jumps=True, compares=True),
    "floor": Primitive(1, "f", np.floor, jumps=True),
    "ceil": Primitive(1, "f", np.ceil, jumps=True),
    "trunc": Primitive(1, "f", np.trunc, jumps=True),
    "round": Primitive(1, "f", np.rint, jumps=True),
    "sqrt": _math(np.sqrt, 10),
    "cbrt": _math(np.cbrt, 40),
    "hypot": _math(np.hypot, 25, arity=2),
    "exp": _math(np.exp, 14),
    "exp2": _math(np.exp2, 12),
    "expm1": _math(np.expm1, 20),
    "log": _math(np.log, 20),
    "log2": _math(np.log2, 22),
    "log10": _math(np.log10, 22),
    "log1p": _math(np.log1p, 28),
    "sin": _math(np.sin, 24),
    "cos": _math(np.cos, 24),
    "tan": _math(np.tan, 36),
    "asin": _math(np.arcsin, 30),
    "acos": _math(np.arccos, 30),
    "atan": _math(np.arctan, 28),
    "atan2": _math(np.arctan2, 36, arity=2),
    "sinh": _math(np.sinh, 34),
    "cosh": _math(np.cosh, 26),
    "tanh": _math(np.tanh, 24),
    "asinh": _math(np.arcsinh, 50),
    "acosh": _math(np.arccosh, 45),
    "atanh": _math(np.arctanh, 40),
    "erf": _math(np.vectorize(math.erf, otypes=[np.float64]), 24),
    "erfc": _math(np.vectorize(math.erfc, otypes=[np.float64]), 40),
}


def compute(primitive: str, operands: list[Array], dtype: DType) -> Array:
    """What a primitive means: its result of type `dtype`, from NumPy."""
    meaning = PRIMITIVES[primitive].meaning
    with np.errstate(all="ignore"):
        if primitive == "bitcast":
            return operands[0].view(dtype.numpy)
        return np.asarray(meaning(*operands) if meaning else operands[0]).astype(dtype.numpy)


def identity(reducer: str, dtype: DType) -> Number:
    """What a reduction over nothing gives. The reducers are add, mul, max and min."""
    least, greatest = dtype.limits
    return dtype.convert({"add": 0, "mul": 1, "max": least, "min": greatest}[reducer])
