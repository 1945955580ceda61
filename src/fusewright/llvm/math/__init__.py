"""The primitives on float32 and float64, a module for each family. See docs/numbers.md."""

from __future__ import annotations

import operator
from collections.abc import Callable

from fusewright.llvm.builder import Reg
from fusewright.llvm.math import (
    arcs,
    error_function,
    exponential,
    floats,
    logarithm,
    powers,
    remainder,
    trigonometric,
)

FLOAT_PRIMITIVES: dict[str, Callable[..., Reg]] = {
    "neg": operator.neg,
    "abs": floats.absolute,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rem": remainder.remainder,
    "pow": powers.power,
    "max": floats.maximum,
    "min": floats.minimum,
    "copysign": floats.copysign,
    "eq": Reg.eq,
    "ne": Reg.ne,
    "lt": operator.lt,
    "le": operator.le,
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "trunc": lambda x: x.intrinsic("trunc"),
    "round": lambda x: x.intrinsic("roundeven"),
    "sqrt": floats.sqrt,
    "cbrt": powers.cbrt,
    "hypot": powers.hypot,
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "asinh": logarithm.asinh,
    "acosh": logarithm.acosh,
    "atanh": logarithm.atanh,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": arcs.asin,
    "acos": arcs.acos,
    "atan": arcs.atan,
    "atan2": arcs.atan2,
    "erf": error_function.erf,
    "erfc": error_function.erfc,
}
