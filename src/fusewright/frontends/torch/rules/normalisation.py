"""Softmax and the layer, group and batch norms, with their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusewright.frontends.torch.rules.reductions import axes_of
from fusewright.frontends.torch.rules.registry import Site, as_node, rule
from fusewright.graph.index import Size, volume
from fusewright.graph.nodes import Node, apply, size_value
from fusewright.graph.reductions import reduce
from fusewright.graph.views import reshape
from fusewright.operators import normalisation as norms
from fusewright.operators.arithmetic import rsqrt, widen
from fusewright.operators.normalisation import Exponentials

Optional = Node | None


@rule("_softmax")
def softmax(site: Site, x: Node, dim: int, half_to_float: bool) -> Node:
    return Exponentials(widen(x), axes_of(x, dim)).shares


@rule("_safe_softmax")
def masked_softmax(site: Site, x: Node, dim: int, dtype: Any = None) -> Node:
    return Exponentials(site.operand(x), axes_of(x, dim), may_be_masked=True).shares


@rule("_log_softmax")
def log_softmax(site: Site, x: Node, dim: int, half_to_float: bool) -> Node:
    return Exponentials(widen(x), axes_of(x, dim)).logarithms


@rule("_softmax_backward_data")
def softmax_gradient(site: Site, gradient: Node, y: Node, dim: int, dtype: Any) -> Node:
    gradient, y = widen(gradient), widen(y)
    return y * (gradient - reduce("add", gradient * y, axes_of(y, dim), keepdims=True))


@rule("_log_softmax_backward_data")
def log_softmax_gradient(site: Site, gradient: Node, y: Node, dim: int, dtype: Any) -> Node:
    gradient, y = widen(gradient), widen(y)
    return gradient - apply("exp", y) * reduce("add", gradient, axes_of(y, dim), keepdims=True)


@rule("native_layer_norm")
def layer_norm(
    site: Site, x: Node, shape: Sequence[Size], weight: Optional, bias: Optional, eps: float
) -> tuple[Node, Node, Node]:
    return norms.layer_norm(widen(x), x.rank - len(shape), weight, bias, eps)


@rule("native_layer_norm_backward")
def layer_norm_gradients(
    site: Site,
    gradient: Node,
    x: Node,
    shape: Sequence[Size],
    centre: Node,
    scale: Node,
    weight: Optional,
    *_: Any,
) -> tuple[Node, Node, Node]:
    first = x.rank - len(shape)
    return norms.gradients(gradient, x, centre, scale, weight, range(first, x.rank), range(first))


@rule("native_group_norm")
def group_norm(
    site: Site, x: Node, weight: Optional, bias: Optional, *sizes_groups_eps: Any
) -> tuple[Node, Node, Node]:
    *_, groups, eps = sizes_groups_eps
    return norms.group_norm(widen(x), groups, weight, bias, eps)


@rule("native_group_norm_backward")
def group_norm_gradients(
    site: Site, gradient: Node, x: Node, centre: Node, scale: Node, weight: Optional, *_: Any
) -> tuple[Node, Node, Node]:
    return norms.group_norm_gradients(gradient, x, _[3], centre, scale, weight)


@rule("_native_batch_norm_legit_functional")
def batch_norm(
    site: Site,
    x: Node,
    weight: Optional,
    bias: Optional,
    mean: Node,
    variance: Node,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Node, ...]:
    """The last two results are the new running statistics."""
    if not training:
        return (
            *fixed_batch_norm(site, x, weight, bias, mean, variance, momentum, eps),
            mean,
            variance,
        )
    x, axes = widen(x), norms.all_but_channels(x)
    centre, spread = (reshape(y, mean.shape) for y in norms.moments(x, axes))
    count = size_value(volume(x.shape[axis] for axis in axes), x.dtype)
    pairs = (mean, centre), (variance, spread * (count / (count - 1)))
    running = (as_node(old, x.dtype) * (1 - momentum) + new * momentum for old, new in pairs)
    return *own_batch_norm(site, x, weight, bias, training, momentum, eps), *running


@rule("_native_batch_norm_legit.no_stats")
def own_batch_norm(
    site: Site, x: Node, weight: Optional, bias: Optional, training: bool, _: float, eps: float
) -> tuple[Node, Node, Node]:
    return norms.channel_norm(widen(x), norms.all_but_channels(x), weight, bias, eps)


@rule("_native_batch_norm_legit_no_training")
def fixed_batch_norm(
    site: Site, x: Node, weight: Optional, bias: Optional, mean: Node, variance: Node, *rates: float
) -> tuple[Node, Node, Node]:
    x, (_, eps) = widen(x), rates
    y, scale = norms.fixed_batch_norm(x, weight, bias, mean, variance, eps)
    return y, mean, scale


@rule("native_batch_norm_backward")
def batch_norm_gradients(
    site: Site,
    gradient: Node,
    x: Node,
    weight: Optional,
    mean: Node,
    variance: Node,
    centre: Node,
    scale: Node,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> tuple[Node, Node, Node]:
    if not training:
        centre, scale = mean, rsqrt(widen(variance) + eps)
    centre, scale = (norms.spread(y, x, [1, x.shape[1]]) for y in (centre, scale))
    axes, weight = norms.all_but_channels(x), norms.per_channel(weight, x)
    return norms.gradients(gradient, x, centre, scale, weight, axes if training else None, axes)
