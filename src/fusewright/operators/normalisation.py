"""The statistics behind softmax and the norms. Halves should be widened first."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright.graph.index import volume
from fusewright.graph.nodes import Node, apply, size_value, where
from fusewright.graph.reductions import reduce
from fusewright.operators.arithmetic import equal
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
