"""Arithmetic, comparisons and logic, with eager promotion and eager results at the edges."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from fusewright.frontends.torch.rules.registry import (
    BadValueError,
    Site,
    Value,
    as_node,
    is_number,
    rule,
)
from fusewright.graph.dtypes import DType, Number
from fusewright.graph.nodes import Node, apply, cast, where
from fusewright.operators import arithmetic
from fusewright.operators.arithmetic import equal, isnan

_SAME_NAME = """abs acos acosh asin asinh atan atan2 atanh copysign cos cosh erf erfc exp exp2 expm1
    hypot log log10 log1p log2 neg sin sinh sqrt tan tanh"""
_PRIMITIVES = {name: name for name in _SAME_NAME.split()} | {
    "bitwise_and": "and",
    "bitwise_left_shift": "shl",
    "bitwise_not": "not",
    "bitwise_or": "or",
    "bitwise_right_shift": "shr",
    "bitwise_xor": "xor",
    "clamp_max": "min",
    "clamp_min": "max",
    "maximum": "max",
    "minimum": "min",
    "__lshift__": "shl",
    "__rshift__": "shr",
}
# Over operands of the result's type.
_FORMULAS: dict[str, Callable[..., Node]] = {
    **{name: functools.partial(apply, primitive) for name, primitive in _PRIMITIVES.items()},
    "fmax": arithmetic.greater_number,
    "fmin": arithmetic.lesser_number,
    "frac": lambda x: x - apply("trunc", x),
    "logical_and": lambda a, b: a & b,
    "logical_not": lambda a: ~a,
    "logical_or": lambda a, b: a | b,
    "logical_xor": lambda a, b: a ^ b,
    "prims::fma": lambda a, b, c: a * b + c,  # Dynamo's spelling of addcmul_
    "reciprocal": lambda x: 1 / x,
    "rsqrt": arithmetic.rsqrt,
    "sigmoid": arithmetic.sigmoid,
    "sign": lambda x: x if x.dtype is DType.bool else cast(x > 0, x.dtype) - cast(x < 0, x.dtype),
}
_FORMULAS["sgn"] = _FORMULAS["sign"]
# Over operands of their common type.
_TESTS: dict[str, Callable[..., Node]] = {
    "eq": equal,
    "ge": lambda a, b: a >= b,
    "gt": lambda a, b: a > b,
    "isinf": arithmetic.isinf,
    "isnan": isnan,
    "le": lambda a, b: a <= b,
    "lt": lambda a, b: a < b,
    "ne": arithmetic.not_equal,
    "signbit": lambda x: (apply("copysign", 1.0, x) if x.dtype.is_float else x) < 0,
}


def _formula(formula: Callable[..., Node], site: Site, *operands: Value) -> Node:
    return formula(*map(site.operand, operands))


def _test(test: Callable[..., Node], site: Site, *operands: Value) -> Node:
    dtype = site.common_dtype
    return test(*(as_node(x, dtype) for x in operands))


def _rounding(primitive: str, site: Site, x: Node) -> Node:
    return arithmetic.to_whole(primitive, x)


for _name, _function in _FORMULAS.items():
    rule(_name)(functools.partial(_formula, _function))
for _name, _function in _TESTS.items():
    rule(_name)(functools.partial(_test, _function))
for _name in ("ceil", "floor", "round", "trunc"):
    rule(_name)(functools.partial(_rounding, _name))


@rule("round.decimals")
def round_to(site: Site, x: Node, decimals: int) -> Node:
    return arithmetic.round_to(x, decimals)


@rule("add")
def add(site: Site, a: Value, b: Value, alpha: Value = 1) -> Node:
    if site.dtype is DType.bool:
        return site.operand(a) | (site.operand(b) & site.operand(alpha))
    return site.operand(a) + scaled(site, site.operand(b), alpha)


@rule("sub")
def subtract(site: Site, a: Value, b: Value, alpha: Value = 1) -> Node:
    return site.operand(a) - scaled(site, site.operand(b), alpha)


@rule("rsub")
def subtract_from(site: Site, a: Value, b: Value, alpha: Value = 1) -> Node:
    return subtract(site, b, a, alpha)


def scaled(site: Site, x: Node, factor: Value) -> Node:
    return x if is_number(factor, 1) else x * site.factor(factor)


@rule("mul")
def multiply(site: Site, a: Value, b: Value) -> Node:
    return apply("and" if site.dtype is DType.bool else "mul", site.operand(a), site.factor(b))


def _divisor(site: Site, x: Value, wide: Node) -> Node:
    if site.dtype.is_integer and (not isinstance(x, Number) or site.dtype.convert(x) == 0):
        site.refuse(equal(wide, 0), BadValueError, "ZeroDivisionError")
    return wide


@rule("div", "true_divide")
def divide(site: Site, a: Value, b: Value, rounding_mode: str | None = None) -> Node:
    dividend, divisor = site.operand(a), _divisor(site, b, site.factor(b))
    if rounding_mode == "floor":
        return arithmetic.floor_divide(dividend, divisor)
    if rounding_mode == "trunc" and site.dtype.is_float:
        return apply("trunc", cast(dividend / divisor, site.dtype))
    return dividend / divisor


@rule("floor_divide")
def floor_divide(site: Site, a: Value, b: Value) -> Node:
    return divide(site, a, b, "floor")


@rule("fmod")
def truncated_remainder(site: Site, a: Value, b: Value) -> Node:
    return apply("rem", site.operand(a), _divisor(site, b, site.operand(b)))


@rule("remainder")
def remainder(site: Site, a: Value, b: Value) -> Node:
    """Unlike NumPy's, a zero keeps the dividend's sign."""
    rest, divisor = truncated_remainder(site, a, b), site.operand(b)
    return where(arithmetic.truncated_up(rest, divisor), rest + divisor, rest)


@rule("pow")
def power(site: Site, base: Value, exponent: Value) -> Node:
    x = site.operand(base)
    if is_number(exponent, 0.5):  # eager takes a root, which differs at -0 and -inf
        return apply("sqrt", x)
    if is_number(exponent, -0.5):
        return arithmetic.rsqrt(x)
    is_scalar = not isinstance(exponent, Node) or isinstance(site.examples[1], torch.SymInt)
    if site.dtype.is_integer and is_scalar and not (isinstance(exponent, Number) and exponent >= 0):
        is_negative = as_node(exponent, DType.int64) < 0
        site.refuse(is_negative, BadValueError, "an integer has no negative power")
    return apply("pow", x, site.operand(exponent))


@rule("addcmul")
def add_product(site: Site, x: Node, a: Node, b: Node, value: Value = 1) -> Node:
    return site.operand(x) + scaled(site, site.operand(a), value) * site.operand(b)


@rule("addcdiv")
def add_quotient(site: Site, x: Node, a: Node, b: Node, value: Value = 1) -> Node:
    return site.operand(x) + scaled(site, site.operand(a), value) / site.operand(b)


@rule("lerp")
def interpolate(site: Site, start: Node, end: Node, weight: Value) -> Node:
    """From the nearer end, so that weights of 0 and 1 are exact."""
    a, b, share = site.operand(start), site.operand(end), site.factor(weight)
    is_near = apply("abs", share) < 0.5
    return where(is_near, a, b) + where(is_near, share, share - 1) * (b - a)


@rule("clamp")
def clamp(site: Site, x: Node, least: Value | None = None, greatest: Value | None = None) -> Node:
    x = site.operand(x)
    for primitive, limit in (("max", least), ("min", greatest)):
        if limit is not None:
            x = apply(primitive, x, site.operand(limit))
    return x


@rule("where.self")
def choose(site: Site, condition: Node, chosen: Value, otherwise: Value) -> Node:
    return where(condition, as_node(chosen, site.dtype), as_node(otherwise, site.dtype))


@rule("masked_fill")
def masked_fill(site: Site, x: Node, mask: Node, value: Value) -> Node:
    return choose(site, mask, site.filling(value), x)


@rule("clone", "lift_fresh_copy", "_to_copy", "prims::convert_element_type")
def same(site: Site, x: Node, *_: Any, **__: Any) -> Node:
    """The result's type and strides say the rest."""
    return x


@rule("copy")
def copy(site: Site, target: Node, source: Value, non_blocking: bool = False) -> Node:
    return as_node(source, site.dtype)
