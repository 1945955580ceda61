"""Activation functions and their gradients."""

from __future__ import annotations

from fusewright.frontends.torch.rules.registry import Site, Value, rule
from fusewright.graph.nodes import Node, where
from fusewright.operators import activations
from fusewright.operators.arithmetic import clip, widen


@rule("relu")
def relu(site: Site, x: Node) -> Node:
    return activations.relu(x)


@rule("threshold_backward")
def threshold_gradient(site: Site, gradient: Node, x: Node, threshold: Value) -> Node:
    return where(site.operand(x) <= site.factor(threshold), 0, gradient)


@rule("leaky_relu")
def leaky_relu(site: Site, x: Node, slope: Value = 0.01) -> Node:
    return activations.leaky_relu(widen(x), site.factor(slope))


@rule("hardtanh")
def hardtanh(site: Site, x: Node, least: Value = -1, greatest: Value = 1) -> Node:
    return clip(widen(x), site.operand(least), site.operand(greatest))


@rule("elu")
def elu(site: Site, x: Node, alpha: Value = 1, scale: Value = 1, input_scale: Value = 1) -> Node:
    return activations.elu(widen(x), *map(site.factor, (alpha, scale, input_scale)))


@rule("silu")
def silu(site: Site, x: Node) -> Node:
    return activations.silu(widen(x))


@rule("silu_backward")
def silu_gradient(site: Site, gradient: Node, x: Node) -> Node:
    return activations.silu_gradient(widen(gradient), widen(x))


@rule("sigmoid_backward")
def sigmoid_gradient(site: Site, gradient: Node, y: Node) -> Node:
    return site.operand(gradient) * (1 - site.operand(y)) * site.operand(y)


@rule("tanh_backward")
def tanh_gradient(site: Site, gradient: Node, y: Node) -> Node:
    return site.operand(gradient) * (1 - site.operand(y) * site.operand(y))


@rule("gelu")
def gelu(site: Site, x: Node, approximate: str = "none") -> Node:
    return activations.gelu(widen(x), approximate == "tanh")


@rule("gelu_backward")
def gelu_gradient(site: Site, gradient: Node, x: Node, approximate: str = "none") -> Node:
    return activations.gelu_gradient(widen(gradient), widen(x), approximate == "tanh")
