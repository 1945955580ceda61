"""Special functions that are short formulas over the primitives."""

from __future__ import annotations

import math

from fusewright.graph.nodes import Node, apply, cast, where
from fusewright.operators.arithmetic import equal, isinf, isnan


def add_exponentials(a: Node, b: Node, exponential: str, scale: float) -> Node:
    smaller = apply(exponential, -apply("abs", a - b))
    total = apply("max", a, b) + apply("log1p", smaller) * scale
    return where(equal(a, b), a + math.log(2) * scale, total)


def heaviside(x: Node, at_zero: Node) -> Node:
    return where(isnan(x), x, where(equal(x, 0), at_zero, cast(x > 0, x.dtype)))


def modf(x: Node) -> tuple[Node, Node]:
    whole = apply("trunc", x)
    return apply("copysign", where(isinf(x), 0, x - whole), x), whole


def logit(p: Node) -> Node:
    near_half = 2 * apply("atanh", 2 * (p - 0.5))
    return where((p > 0.3) & (p < 0.65), near_half, apply("log", p / (1 - p)))


def times_logarithm(logarithm: str, x: Node, y: Node) -> Node:
    """It is 0 where x is, unless y is NaN."""
    return where(equal(x, 0) & ~isnan(y), 0, x * apply(logarithm, y))
