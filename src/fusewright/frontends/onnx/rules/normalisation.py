"""Softmax and the norms."""

from __future__ import annotations

import functools

from fusewright.errors import UnsupportedError
from fusewright.frontends.onnx.rules.reductions import softmax_axes
from fusewright.frontends.onnx.rules.registry import MICROSOFT, Site, rule
from fusewright.frontends.onnx.values import plain_type
from fusewright.graph.nodes import Node, apply, cast, where
from fusewright.graph.reductions import reduce
from fusewright.graph.views import normal_axis, reshape
from fusewright.operators import normalisation as norms
from fusewright.operators.arithmetic import equal, rsqrt, widen
from fusewright.operators.statistics import mean
from fusewright.operators.windows import Slide, pool

_EPSILON = 1e-5


@rule("Softmax")
def softmax(site: Site, x: Node, *, axis: int | None = None) -> Node:
    return cast(norms.Exponentials(widen(x), softmax_axes(site, x, axis)).shares, x.dtype)


@rule("LogSoftmax")
def log_softmax(site: Site, x: Node, *, axis: int | None = None) -> Node:
    return cast(norms.Exponentials(widen(x), softmax_axes(site, x, axis)).logarithms, x.dtype)


@rule("LayerNormalization")
def layer_norm(
    site: Site,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
) -> list[Node]:
    weight, bias = site.sizes.toward(weight, x.shape), bias and site.sizes.toward(bias, x.shape)
    y, *rest = norms.layer_norm(widen(x), normal_axis(axis, x.rank), weight, bias, epsilon)
    return [cast(y, x.dtype), *(cast(part, plain_type(stash_type)) for part in rest)]


@rule("RMSNormalization", "SimplifiedLayerNormalization")
def root_mean_square_norm(
    site: Site,
    x: Node,
    weight: Node,
    *,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
) -> list[Node]:
    x, axes = widen(x), range(normal_axis(axis, x.rank), x.rank)
    scale = rsqrt(mean(x * x, axes, keepdims=True) + epsilon)
    y = norms.affine(x * scale, site.sizes.toward(weight, x.shape), None)
    return [cast(y, weight.dtype), cast(scale, plain_type(stash_type))]


def _with_skip(site: Site, *terms: Node | None) -> Node:
    return functools.reduce(Node.__add__, site.sizes.aligned(*filter(None, terms)))


@rule(f"{MICROSOFT}SkipLayerNormalization")
def skip_layer_norm(
    site: Site,
    x: Node,
    skip: Node,
    weight: Node,
    shift: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Node]:
    total = _with_skip(site, x, skip, bias)
    return [*layer_norm(site, total, weight, shift, epsilon=epsilon), total]


@rule(f"{MICROSOFT}SkipSimplifiedLayerNormalization")
def skip_root_mean_square_norm(
    site: Site,
    x: Node,
    skip: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Node | None]:
    total = _with_skip(site, x, skip, bias)
    y, scale = root_mean_square_norm(site, total, weight, epsilon=epsilon)
    return [y, None, scale, total]


def _for_channels(site: Site, x: Node, *values: Node) -> tuple[Node, ...]:
    channels = values[0].size
    x = site.sizes.conform(x, [None, channels, *[None] * (x.rank - 2)])
    return x, *(site.sizes.conform(y, [channels]) for y in values)


@rule("BatchNormalization", since=7)
def batch_norm(
    site: Site,
    *operands: Node,
    epsilon: float = _EPSILON,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Node]:
    if not spatial or (site.outputs > 1 and site.opset < 14):
        raise UnsupportedError("this form, from before opset 14, is not supported")
    x, weight, bias, centre, variance = _for_channels(site, *operands)
    if not training_mode:
        y, _ = norms.fixed_batch_norm(widen(x), weight, bias, centre, variance, epsilon)
        return [cast(y, x.dtype)]
    axes = norms.all_but_channels(x)
    y, _, _ = norms.channel_norm(widen(x), axes, weight, bias, epsilon)
    pairs = zip((centre, variance), norms.moments(widen(x), axes), strict=True)
    running = (
        old * momentum + cast(reshape(new, old.shape), old.dtype) * (1 - momentum)
        for old, new in pairs
    )
    return [cast(y, x.dtype), *running]


@rule("InstanceNormalization")
def instance_norm(site: Site, *operands: Node, epsilon: float = _EPSILON) -> Node:
    x, weight, bias = _for_channels(site, *operands)
    return cast(norms.channel_norm(widen(x), range(2, x.rank), weight, bias, epsilon)[0], x.dtype)


@rule("GroupNormalization", since=21)
def group_norm(
    site: Site, *operands: Node, num_groups: int, epsilon: float = _EPSILON, stash_type: int = 1
) -> Node:
    x, weight, bias = _for_channels(site, *operands)
    site.sizes.quotient(x.shape[1], *site.lengths([num_groups]))
    return cast(norms.group_norm(widen(x), num_groups, weight, bias, epsilon)[0], x.dtype)


@rule("LpNormalization")
def unit_length(site: Site, x: Node, *, axis: int = -1, p: int = 2) -> Node:
    wide = widen(x)
    total = reduce("add", {1: apply("abs", wide), 2: wide * wide}[p], [axis], keepdims=True)
    length = total if p == 1 else apply("sqrt", total)
    return cast(where(equal(length, 0), 0, wide / length), x.dtype)


@rule("LRN")
def local_response(
    site: Site, x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Node:
    wide, slide = (
        widen(x),
        Slide(1, size, before=(size - 1) // 2, after=size // 2, windows=x.shape[1]),
    )
    squares = pool("add", wide * wide, [slide])
    return cast(wide / apply("pow", squares * (alpha / size) + bias, beta), x.dtype)
