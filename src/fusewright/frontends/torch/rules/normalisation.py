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
from fusewright.operators.arithmetic import rsqrt, widen
from fusewright.operators.normalisation import Exponentials, moments, standardised_gradient
from fusewright.operators.shapes import merge_axes, split_axis

Optional = Node | None


@rule("_softmax")
def softmax(site: Site, x: Node, dim: int, half_to_float: bool) -> Node:
    return Exponentials(widen(x), axes_of(x, dim)).shares


@rule("_safe_softmax")
def masked_softmax(site: Site, x: Node, dim: int, dtype: Any = None) -> Node:
    return Exponentials(site.operand(x), axes_of(x, dim), may_be_masked=True).shares


@rule("_log_softmax")
def log_softmax(site: Site, x: Node, dim: int, half_to_float: bool) -> Node:
    row = Exponentials(widen(x), axes_of(x, dim))
    return row.shifted - apply("log", row.total)


@rule("_softmax_backward_data")
def softmax_gradient(site: Site, gradient: Node, y: Node, dim: int, dtype: Any) -> Node:
    gradient, y = widen(gradient), widen(y)
    return y * (gradient - reduce("add", gradient * y, axes_of(y, dim), keepdims=True))


@rule("_log_softmax_backward_data")
def log_softmax_gradient(site: Site, gradient: Node, y: Node, dim: int, dtype: Any) -> Node:
    gradient, y = widen(gradient), widen(y)
    return gradient - apply("exp", y) * reduce("add", gradient, axes_of(y, dim), keepdims=True)


def _affine(x: Node, weight: Optional, bias: Optional) -> Node:
    scaled = x * as_node(weight, x.dtype) if weight else x
    return scaled + as_node(bias, x.dtype) if bias else scaled


def _standardised(x: Node, axes: Sequence[int], eps: float) -> tuple[Node, Node, Node]:
    """With the mean and the inverse deviation."""
    centre, spread = moments(x, axes)
    scale = rsqrt(spread + eps)
    return (x - centre) * scale, centre, scale


def _gradients(
    gradient: Node,
    x: Node,
    centre: Node,
    scale: Node,
    weight: Optional,
    axes: Sequence[int] | None,
    shared: Sequence[int],
) -> tuple[Node, Node, Node]:
    """Of x, the weight and the bias. The statistics were taken over `axes`, or are constants if
    that is None. The `shared` axes have one weight."""
    gradient, x = widen(gradient), widen(x)
    scale = as_node(scale, x.dtype)
    standard = (x - as_node(centre, x.dtype)) * scale
    weighted = _affine(gradient, weight, None)
    of_x = weighted if axes is None else standardised_gradient(weighted, standard, axes)
    return of_x * scale, reduce("add", gradient * standard, shared), reduce("add", gradient, shared)


@rule("native_layer_norm")
def layer_norm(
    site: Site, x: Node, shape: Sequence[Size], weight: Optional, bias: Optional, eps: float
) -> tuple[Node, Node, Node]:
    standard, centre, scale = _standardised(widen(x), range(x.rank - len(shape), x.rank), eps)
    return _affine(standard, weight, bias), centre, scale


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
    return _gradients(gradient, x, centre, scale, weight, range(first, x.rank), range(first))


def _spread(values: Node, x: Node, leading: Sequence[Size]) -> Node:
    """Values with the shape `leading`, lined up with x's first dimensions."""
    return reshape(values, [*leading, *[1] * (x.rank - len(leading))])


def _per_channel(values: Optional, x: Node) -> Optional:
    return values and _spread(values, x, [1, x.shape[1]])


def _in_groups(x: Node, groups: int) -> Node:
    return split_axis(x, 1, [groups, x.shape[1] // groups])


@rule("native_group_norm")
def group_norm(
    site: Site, x: Node, weight: Optional, bias: Optional, *sizes_groups_eps: Any
) -> tuple[Node, Node, Node]:
    *_, groups, eps = sizes_groups_eps
    grouped = _in_groups(widen(x), groups)
    standard, centre, scale = _standardised(grouped, range(2, grouped.rank), eps)
    weight, bias = (y and _spread(y, grouped, [1, *grouped.shape[1:3]]) for y in (weight, bias))
    return merge_axes(_affine(standard, weight, bias), 1), centre, scale


@rule("native_group_norm_backward")
def group_norm_gradients(
    site: Site, gradient: Node, x: Node, centre: Node, scale: Node, weight: Optional, *_: Any
) -> tuple[Node, Node, Node]:
    groups = _[3]
    gradient, x = _in_groups(gradient, groups), _in_groups(x, groups)
    centre, scale = (_spread(y, x, x.shape[:2]) for y in (centre, scale))
    weight = weight and _spread(weight, x, [1, *x.shape[1:3]])
    axes, shared = range(2, x.rank), [0, *range(3, x.rank)]
    of_x, of_weight, of_bias = _gradients(gradient, x, centre, scale, weight, axes, shared)
    return merge_axes(of_x, 1), merge_axes(of_weight, 0), merge_axes(of_bias, 0)


def _all_but_channels(x: Node) -> list[int]:
    return [axis for axis in range(x.rank) if axis != 1]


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
    x, axes = widen(x), _all_but_channels(x)
    centre, spread = (reshape(y, mean.shape) for y in moments(x, axes))
    count = size_value(volume(x.shape[axis] for axis in axes), x.dtype)
    pairs = (mean, centre), (variance, spread * (count / (count - 1)))
    running = (as_node(old, x.dtype) * (1 - momentum) + new * momentum for old, new in pairs)
    return *own_batch_norm(site, x, weight, bias, training, momentum, eps), *running


@rule("_native_batch_norm_legit.no_stats")
def own_batch_norm(
    site: Site, x: Node, weight: Optional, bias: Optional, training: bool, _: float, eps: float
) -> tuple[Node, Node, Node]:
    standard, centre, scale = _standardised(widen(x), _all_but_channels(x), eps)
    return _affine(standard, _per_channel(weight, x), _per_channel(bias, x)), centre, scale


@rule("_native_batch_norm_legit_no_training")
def fixed_batch_norm(
    site: Site, x: Node, weight: Optional, bias: Optional, mean: Node, variance: Node, *rates: float
) -> tuple[Node, Node, Node]:
    """One product and one sum for each element, as in eager."""
    x, (_, eps) = widen(x), rates
    scale = rsqrt(as_node(variance, x.dtype) + eps)
    factor = _affine(scale, weight, None)
    shift = _affine(-as_node(mean, x.dtype), factor, bias)
    return _affine(x, _per_channel(factor, x), _per_channel(shift, x)), mean, scale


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
    centre, scale = (_spread(y, x, [1, x.shape[1]]) for y in (centre, scale))
    axes, weight = _all_but_channels(x), _per_channel(weight, x)
    return _gradients(gradient, x, centre, scale, weight, axes if training else None, axes)
