"""Arithmetic, comparisons, casts and activations."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from fusewright.frontends.onnx.rules.registry import MICROSOFT, Site, rule
from fusewright.frontends.onnx.values import (
    Tensor,
    Value,
    convert,
    numpy_type,
    plain_type,
    type_of,
    values_of,
)
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Node, apply, bitcast, cast, where
from fusewright.operators import activations, arithmetic
from fusewright.operators.arithmetic import widen


def _unary(function: Callable[..., Node], site: Site, x: Node, **attributes: object) -> Node:
    return cast(function(widen(x), **attributes), x.dtype)


def _folded(function: Callable[[Node, Node], Node], site: Site, *operands: Node) -> Node:
    return functools.reduce(function, site.sizes.aligned(*operands))


def _binary(function: Callable[[Node, Node], Node], site: Site, a: Node, b: Node) -> Node:
    return function(*site.sizes.aligned(a, b))


def _primitive(name: str) -> Callable[..., Node]:
    return functools.partial(apply, name)


def _hard_sigmoid(x: Node, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return arithmetic.clip(x * alpha + beta, 0, 1)


_MATH = """Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 Log1p Neg Sin Sinh Sqrt
    Tan Tanh"""
# The attributes have ONNX's names. The recurrent layers choose from these too.
UNARY: dict[str, Callable[..., Node]] = {name: _primitive(name.lower()) for name in _MATH.split()}
UNARY |= {
    "BitwiseNot": operator.invert,
    "Ceil": functools.partial(arithmetic.to_whole, "ceil"),
    "Elu": lambda x, alpha=1.0: activations.elu(x, alpha),
    "Floor": functools.partial(arithmetic.to_whole, "floor"),
    "Gelu": lambda x, approximate="none": activations.gelu(x, approximate == "tanh"),
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda x, alpha=0.01: activations.leaky_relu(x, alpha),
    "Not": operator.invert,
    "Reciprocal": lambda x: 1 / x,
    "Relu": activations.relu,
    "Round": functools.partial(arithmetic.to_whole, "round"),
    "Sigmoid": arithmetic.sigmoid,
    "Sign": arithmetic.sign,
    "Softplus": activations.softplus,
    "Softsign": lambda x: x / (1 + apply("abs", x)),
    "ThresholdedRelu": lambda x, alpha=1.0: where(x > alpha, x, 0),
    f"{MICROSOFT}Gelu": lambda x: activations.gelu(x, by_tanh=False),
    f"{MICROSOFT}QuickGelu": lambda x, alpha=1.702: x * arithmetic.sigmoid(x * alpha),
}
_BINARY: dict[str, Callable[[Node, Node], Node]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Equal": arithmetic.equal,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "PRelu": lambda x, slope: where(x < 0, x * slope, x),
}
for _name, _function in UNARY.items():
    rule(_name)(functools.partial(_unary, _function))
for _name, _function in _BINARY.items():
    rule(_name, since=7)(functools.partial(_binary, _function))
for _name, _reducer in {"Sum": "add", "Max": "max", "Min": "min"}.items():
    rule(_name)(functools.partial(_folded, _primitive(_reducer)))


@rule("Identity", narrow="taken")
def identity(site: Site, x: Value) -> Value:
    return x


@rule("Mean")
def mean(site: Site, *operands: Node) -> Node:
    total = _folded(operator.add, site, *map(widen, operands))
    return cast(total / len(operands), operands[0].dtype)


@rule("Pow", since=7)
def power(site: Site, x: Node, exponent: Node) -> Node:
    dtype = DType.float64 if exponent.dtype.is_float > x.dtype.is_float else x.dtype.widened
    return cast(_binary(_primitive("pow"), site, cast(x, dtype), cast(exponent, dtype)), x.dtype)


@rule("Mod")
def remainder(site: Site, a: Node, b: Node, *, fmod: int = 0) -> Node:
    return _binary(_primitive("rem") if fmod else arithmetic.floor_mod, site, a, b)


@rule("BitShift")
def shift(site: Site, x: Node, count: Node, *, direction: str) -> Node:
    return _binary(_primitive({"LEFT": "shl", "RIGHT": "shr"}[direction]), site, x, count)


@rule("Where")
def choose(site: Site, condition: Node, a: Node, b: Node) -> Node:
    return where(*site.sizes.aligned(condition, a, b))


@rule("Clip", since=6)
def clip(
    site: Site, x: Node, least: Node | None = None, greatest: Node | None = None, **ends: float
) -> Node:
    for primitive, end in (("max", least or ends.get("min")), ("min", greatest or ends.get("max"))):
        if end is not None:
            x = apply(primitive, x, site.scalar(end) if isinstance(end, Node) else end)
    return x


@rule("IsNaN")
def is_nan(site: Site, x: Node) -> Node:
    return arithmetic.isnan(x)


@rule("IsInf")
def is_infinite(site: Site, x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    return arithmetic.isinf(x) & (
        ((x < 0) & bool(detect_negative)) | ((x > 0) & bool(detect_positive))
    )


@rule("Cast", since=6, narrow="taken")
def to_type(site: Site, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(values_of(x), numpy_type(to), bool(saturate))


@rule("CastLike", narrow="taken")
def to_type_of(
    site: Site, x: Tensor, model: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return convert(values_of(x), type_of(model), bool(saturate))


@rule("BitCast")
def reinterpret(site: Site, x: Node, *, to: int) -> Node:
    x, dtype = cast(x, DType.uint8) if x.dtype is DType.bool else x, plain_type(to)
    return cast(bitcast(x, DType.uint8), dtype) if dtype is DType.bool else bitcast(x, dtype)


def _biased_gelu(by_tanh: bool, site: Site, x: Node, bias: Node | None = None) -> Node:
    total = _binary(operator.add, site, widen(x), widen(bias)) if bias else widen(x)
    return cast(activations.gelu(total, by_tanh), x.dtype)


rule(f"{MICROSOFT}BiasGelu")(functools.partial(_biased_gelu, False))
rule(f"{MICROSOFT}FastGelu")(functools.partial(_biased_gelu, True))


@rule("Log")
def logarithm(site: Site, x: Node) -> Node:
    """A total of halves that is near 1 would lose its logarithm if it were rounded first."""
    return cast(apply("log", site.trace.unrounded.get(x) or widen(x)), x.dtype)
