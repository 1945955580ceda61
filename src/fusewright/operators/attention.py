"""Scaled dot-product attention over `[batch, heads, positions, features]`, and its gradients."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fusewright.graph.nodes import Node, apply, broadcast_to, iota, where
from fusewright.graph.reductions import reduce
from fusewright.operators.arithmetic import widen
from fusewright.operators.normalisation import Exponentials
from fusewright.operators.products import labelled_product
from fusewright.operators.shapes import expand_dims, merge_axes, move_axis, select, split_axis

# Labels: batch, head of the keys, query head within its group, query, key and feature.
_QUERIES, _KEYS, _SCORES = "bhgqf", "bhkf", "bhgqk"


@dataclass(frozen=True)
class Attention:
    """Several query heads may share one head of keys and values. `bias` is added to the scores.

    Results lie in memory with positions before heads, as the projections around them want.
    """

    query: Node
    key: Node
    scale: Node
    bias: Node | None = None
    is_causal: bool = False

    def mix(self, value: Node) -> tuple[Node, Node]:
        """The mixed values and each row's log-sum-exp. Both are 0 where every key is masked."""
        row = Exponentials(self._scores(), [-1], may_be_masked=True)
        log_total = select(row.greatest + apply("log", row.total), -1, 0)
        return _over_keys(row.shares, value), merge_axes(log_total, 1)

    def gradients(
        self, gradient: Node, value: Node, mixed: Node, log_total: Node
    ) -> tuple[Node, Node, Node]:
        """Of the query, the key and the value, given the results of `mix`."""
        gradient, mixed = self._grouped(gradient), self._grouped(mixed)
        shares = apply("exp", self._scores() - expand_dims(self._grouped(log_total), -1))
        of_shares = labelled_product(gradient, _QUERIES, value, _KEYS, _SCORES)
        expected = reduce("add", gradient * mixed, [-1], keepdims=True)
        of_scores = shares * (of_shares - expected) * self.scale
        of_key = _over_queries(of_scores, self._grouped(self.query))
        return _over_keys(of_scores, self.key), of_key, _over_queries(shares, gradient)

    def _grouped(self, x: Node) -> Node:
        heads = self.key.shape[1]
        return split_axis(widen(x), 1, [heads, x.shape[1] // heads])

    def _scores(self) -> Node:
        products = labelled_product(self._grouped(self.query), _QUERIES, self.key, _KEYS, _SCORES)
        scores = products * self.scale
        if self.bias:
            scores += self._grouped(broadcast_to(self.bias, merge_axes(scores, 1).shape))
        if self.is_causal:
            pairs = scores.shape[-2:]
            scores = where(iota(pairs, 1) <= iota(pairs, 0), scores, -math.inf)
        return scores


def _over_keys(weights: Node, keyed: Node) -> Node:
    return merge_axes(move_axis(labelled_product(weights, _SCORES, keyed, _KEYS, "bqhgf"), 1, 3), 1)


def _over_queries(weights: Node, queried: Node) -> Node:
    return move_axis(labelled_product(weights, _SCORES, queried, _QUERIES, "bkhf"), 1, 2)
