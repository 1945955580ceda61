"""Activation functions and their slopes. Halves should be widened first."""

from __future__ import annotations

import math

from fusewright.graph.nodes import Node, Operand, apply, where
from fusewright.operators.arithmetic import sigmoid

# The tanh form of GELU is x * sigmoid(x * (_LINEAR + _CUBIC * x * x)).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def relu(x: Node) -> Node:
    return where(x < 0, 0, x)


def leaky_relu(x: Node, slope: Operand) -> Node:
    return where(x > 0, x, x * slope)


def elu(x: Node, alpha: Operand, scale: Operand = 1, input_scale: Operand = 1) -> Node:
    return where(x > 0, x, apply("expm1", x * input_scale) * alpha) * scale


def softplus(x: Node) -> Node:
    """`log(1 + exp(x))`, in a form that does not overflow."""
    return apply("max", x, 0) + apply("log1p", apply("exp", -apply("abs", x)))


def silu(x: Node) -> Node:
    return x / (1 + apply("exp", -x))


def silu_gradient(gradient: Node, x: Node) -> Node:
    gate = sigmoid(x)
    return gradient * gate * (1 + x * (1 - gate))


def _normal_share(x: Node) -> Node:
    """The share of a standard normal distribution that lies below x."""
    return apply("erf", x * math.sqrt(0.5)) * 0.5 + 0.5


def gelu(x: Node, by_tanh: bool) -> Node:
    if by_tanh:
        return x / (1 + apply("exp", x * (x * x * -_CUBIC - _LINEAR)))
    return x * _normal_share(x)


def gelu_gradient(gradient: Node, x: Node, by_tanh: bool) -> Node:
    if by_tanh:
        share = sigmoid(x * (x * x * _CUBIC + _LINEAR))
        density = share * (1 - share) * (x * x * (3 * _CUBIC) + _LINEAR)
    else:
        share, density = _normal_share(x), apply("exp", x * x * -0.5) * math.tau**-0.5
    return gradient * (share + x * density)
