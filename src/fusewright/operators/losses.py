"""Losses over classes and probabilities. Halves are widened."""

from __future__ import annotations

from fusewright.graph.index import Size
from fusewright.graph.nodes import Node, apply, constant, size_value, where
from fusewright.graph.views import take
from fusewright.operators.arithmetic import not_equal, widen
from fusewright.operators.indexing import as_positions, one_hot, take_along
from fusewright.operators.shapes import expand_dims, split_axis

_LEAST_LOGARITHM = -100  # keeps the loss of a certain, wrong prediction finite


class Likelihood:
    """The negative log-likelihood of `target` under log-probabilities `x[batch, class, ...]`.

    The caller checks that `classes` are in range. An `ignored` target has class 0 and weight 0.
    """

    def __init__(self, x: Node, target: Node, weight: Node | None, ignored: Size) -> None:
        self.x, self.axis = x, min(x.rank - 1, 1)
        target = as_positions(target if x.rank > 1 else split_axis(expand_dims(target, 0), 0, []))
        self.is_counted = not_equal(target, size_value(ignored))
        self.classes = where(self.is_counted, target, 0)
        weights = take(widen(weight), self.classes, 0) if weight else constant(1, x.dtype.widened)
        self.weights = where(self.is_counted, weights, 0)

    def losses(self) -> Node:
        picked = take_along(self.x, expand_dims(self.classes, self.axis), self.axis)
        return where(self.is_counted, -widen(split_axis(picked, self.axis, [])) * self.weights, 0)

    def gradient(self, of_losses: Node) -> Node:
        slopes = expand_dims(where(self.is_counted, -self.weights * of_losses, 0), self.axis)
        return one_hot(self.classes, self.x.shape[self.axis], self.axis, slopes, 0)


def binary_cross_entropy(x: Node, target: Node) -> Node:
    hit, miss = (apply("max", y, _LEAST_LOGARITHM) for y in (apply("log", x), apply("log1p", -x)))
    return (target - 1) * miss - target * hit
