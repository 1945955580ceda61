"""Softmax and the layer, group and batch norms. Halves should be widened first."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright.graph.index import Size, volume
from fusewright.graph.nodes import Node, apply, cast, size_value, where
from fusewright.graph.reductions import reduce
from fusewright.graph.views import reshape
from fusewright.operators.arithmetic import equal, rsqrt, widen
from fusewright.operators.shapes import merge_axes, split_axis
from fusewright.operators.statistics import mean


def moments(x: Node, axes: Sequence[int], correction: float = 0) -> tuple[Node, Node]:
    """The mean and the variance, with dimensions of 1. Two passes keep a large offset harmless."""
    centre = mean(x, axes, keepdims=True)
    deviation = x - centre
    count = size_value(volume(x.shape[axis] for axis in axes), x.dtype)
    squares = reduce("add", deviation * deviation, axes, keepdims=True)
    return centre, squares / apply("max", count - correction, 0)


def standardised_gradient(gradient: Node, standard: Node, axes: Sequence[int]) -> Node:
    """Carries the gradient of `standard = (x - mean) / deviation` to x, but for that division."""
    slope = mean(gradient * standard, axes, keepdims=True)
    return gradient - mean(gradient, axes, keepdims=True) - standard * slope


def affine(x: Node, weight: Node | None, bias: Node | None) -> Node:
    scaled = x * cast(weight, x.dtype) if weight else x
    return scaled + cast(bias, x.dtype) if bias else scaled


def standardised(x: Node, axes: Sequence[int], eps: float) -> tuple[Node, Node, Node]:
    """With the mean and the inverse deviation."""
    centre, variance = moments(x, axes)
    scale = rsqrt(variance + eps)
    return (x - centre) * scale, centre, scale


def gradients(
    gradient: Node,
    x: Node,
    centre: Node,
    scale: Node,
    weight: Node | None,
    axes: Sequence[int] | None,
    shared: Sequence[int],
) -> tuple[Node, Node, Node]:
    """Of x, the weight and the bias. The statistics were taken over `axes`, or are constants if
    that is None. The `shared` axes have one weight."""
    gradient, x = widen(gradient), widen(x)
    scale = cast(scale, x.dtype)
    standard = (x - cast(centre, x.dtype)) * scale
    weighted = affine(gradient, weight, None)
    of_x = weighted if axes is None else standardised_gradient(weighted, standard, axes)
    return of_x * scale, reduce("add", gradient * standard, shared), reduce("add", gradient, shared)


def spread(values: Node, x: Node, leading: Sequence[Size]) -> Node:
    """Values with the shape `leading`, lined up with x's first dimensions."""
    return reshape(values, [*leading, *[1] * (x.rank - len(leading))])


def per_channel(values: Node | None, x: Node) -> Node | None:
    return values and spread(values, x, [1, x.shape[1]])


def _in_groups(x: Node, groups: int) -> Node:
    return split_axis(x, 1, [groups, x.shape[1] // groups])


def all_but_channels(x: Node) -> list[int]:
    return [axis for axis in range(x.rank) if axis != 1]


def layer_norm(
    x: Node, first: int, weight: Node | None, bias: Node | None, eps: float
) -> tuple[Node, Node, Node]:
    """Over the axes from `first` on. Like the next two, it adds the results of `standardised`."""
    standard, centre, scale = standardised(x, range(first, x.rank), eps)
    return affine(standard, weight, bias), centre, scale


def channel_norm(
    x: Node, axes: Sequence[int], weight: Node | None, bias: Node | None, eps: float
) -> tuple[Node, Node, Node]:
    """A batch or instance norm, with a weight and a bias for each channel."""
    standard, centre, scale = standardised(x, axes, eps)
    return affine(standard, per_channel(weight, x), per_channel(bias, x)), centre, scale


def group_norm(
    x: Node, groups: int, weight: Node | None, bias: Node | None, eps: float
) -> tuple[Node, Node, Node]:
    grouped = _in_groups(x, groups)
    standard, centre, scale = standardised(grouped, range(2, grouped.rank), eps)
    weight, bias = (y and spread(y, grouped, [1, *grouped.shape[1:3]]) for y in (weight, bias))
    return merge_axes(affine(standard, weight, bias), 1), centre, scale


def group_norm_gradients(
    gradient: Node, x: Node, groups: int, centre: Node, scale: Node, weight: Node | None
) -> tuple[Node, Node, Node]:
    gradient, x = _in_groups(gradient, groups), _in_groups(x, groups)
    centre, scale = (spread(y, x, x.shape[:2]) for y in (centre, scale))
    weight = weight and spread(weight, x, [1, *x.shape[1:3]])
    axes, shared = range(2, x.rank), [0, *range(3, x.rank)]
    of_x, of_weight, of_bias = gradients(gradient, x, centre, scale, weight, axes, shared)
    return merge_axes(of_x, 1), merge_axes(of_weight, 0), merge_axes(of_bias, 0)


def fixed_batch_norm(
    x: Node, weight: Node | None, bias: Node | None, centre: Node, variance: Node, eps: float
) -> tuple[Node, Node]:
    """One product and one sum for each element. The second result is the inverse deviation."""
    scale = rsqrt(cast(variance, x.dtype) + eps)
    factor = affine(scale, weight, None)
    shift = affine(-cast(centre, x.dtype), factor, bias)
    return affine(x, per_channel(factor, x), per_channel(shift, x)), scale


class Exponentials:
    """`exp(x - greatest)` and its `total` over some axes.

    If x `may_be_masked`, a row that is all -inf has shares of 0, not NaN.
    """

    def __init__(self, x: Node, axes: Sequence[int], may_be_masked: bool = False) -> None:
        self.greatest = reduce("max", x, axes, keepdims=True)
        if may_be_masked:
            self.greatest = where(equal(self.greatest, -math.inf), 0, self.greatest)
        self.shifted = x - self.greatest
        self.values = apply("exp", self.shifted)
        self.total = reduce("add", self.values, axes, keepdims=True)
        if may_be_masked:
            self.total = where(equal(self.total, 0), 1, self.total)

    @property
    def shares(self) -> Node:
        return self.values * (1 / self.total)

    @property
    def logarithms(self) -> Node:
        """Of the shares."""
        return self.shifted - apply("log", self.total)
