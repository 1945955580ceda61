"""Activation functions and their gradients."""

from __future__ import annotations

import math

from fusewright.frontends.torch.rules.registry import Site, Value, rule
from fusewright.graph.nodes import Node, apply, where
from fusewright.operators.arithmetic import clip, sigmoid, widen

# The tanh form of GELU is x * sigmoid(x * (_LINEAR + _CUBIC * x * x)).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


@rule("relu")
def relu(site: Site, x: Node) -> Node:
    return where(x < 0, 0, x)


@rule("threshold_backward")
def threshold_gradient(site: Site, gradient: Node, x: Node, threshold: Value) -> Node:
    return where(site.operand(x) <= site.factor(threshold), 0, gradient)


@rule("leaky_relu")
def leaky_relu(site: Site, x: Node, slope: Value = 0.01) -> Node:
    return where(x > 0, widen(x), widen(x) * site.factor(slope))


@rule("hardtanh")
def hardtanh(site: Site, x: Node, least: Value = -1, greatest: Value = 1) -> Node:
    return clip(widen(x), site.operand(least), site.operand(greatest))


@rule("elu")
def elu(site: Site, x: Node, alpha: Value = 1, scale: Value = 1, input_scale: Value = 1) -> Node:
    below = apply("expm1", widen(x) * site.factor(input_scale)) * site.factor(alpha)
    return where(x > 0, widen(x), below) * site.factor(scale)


@rule("silu")
def silu(site: Site, x: Node) -> Node:
    return widen(x) / (1 + apply("exp", -widen(x)))


@rule("silu_backward")
def silu_gradient(site: Site, gradient: Node, x: Node) -> Node:
    gate = sigmoid(widen(x))
    return widen(gradient) * gate * (1 + widen(x) * (1 - gate))


@rule("sigmoid_backward")
def sigmoid_gradient(site: Site, gradient: Node, y: Node) -> Node:
    return site.operand(gradient) * (1 - site.operand(y)) * site.operand(y)


@rule("tanh_backward")
def tanh_gradient(site: Site, gradient: Node, y: Node) -> Node:
    return site.operand(gradient) * (1 - site.operand(y) * site.operand(y))


def _normal_share(x: Node) -> Node:
    """The share of a standard normal distribution that lies below x."""
    return apply("erf", x * math.sqrt(0.5)) * 0.5 + 0.5


@rule("gelu")
def gelu(site: Site, x: Node, approximate: str = "none") -> Node:
    x = widen(x)
    if approximate == "tanh":
        return x / (1 + apply("exp", x * (x * x * -_CUBIC - _LINEAR)))
    return x * _normal_share(x)


@rule("gelu_backward")
def gelu_gradient(site: Site, gradient: Node, x: Node, approximate: str = "none") -> Node:
    x = widen(x)
    if approximate == "tanh":
        share = sigmoid(x * (x * x * _CUBIC + _LINEAR))
        density = share * (1 - share) * (x * x * (3 * _CUBIC) + _LINEAR)
    else:
        share, density = _normal_share(x), apply("exp", x * x * -0.5) * math.tau**-0.5
    return widen(gradient) * (share + x * density)
