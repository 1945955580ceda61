"""Scaled dot-product attention over `[batch, heads, positions, features]`, and its gradients."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusewright.graph.dtypes import DType
from fusewright.graph.index import minimum
from fusewright.graph.nodes import Node, apply, broadcast_to, cast, iota, where
from fusewright.graph.reductions import reduce
from fusewright.graph.views import concatenate, narrow
from fusewright.operators.arithmetic import widen
from fusewright.operators.normalisation import Exponentials
from fusewright.operators.products import labelled_product
from fusewright.operators.shapes import (
    expand_dims,
    merge_axes,
    move_axis,
    pad_axis,
    select,
    split_axis,
)

# Labels: batch, head of the keys, query head within its group, query, key and feature.
_QUERIES, _KEYS, _SCORES = "bhgqf", "bhkf", "bhgqk"
# Under a causal mask, n bands of queries skip (n - 1) / 2n of the scores. Each is compiled apart.
_MOST_BANDS = 4
# The queries that make a band worth that. The bands of a gradient must also be added up.
_LEAST_MIXED, _LEAST_DIFFERENTIATED = 128, 256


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
    first: int = 0  # the position of the first query

    def mix(self, value: Node) -> tuple[Node, Node]:
        """The mixed values and each row's log-sum-exp. Both are 0 where every key is masked."""
        parts = (band._mix(value) for band in self._bands(_LEAST_MIXED))
        mixed, log_totals = zip(*parts, strict=True)
        return _joined_queries(mixed), merge_axes(concatenate(log_totals, -1), 1)

    def gradients(
        self, gradient: Node, value: Node, mixed: Node, log_total: Node
    ) -> tuple[Node, Node, Node]:
        """Of the query, the key and the value, given the results of `mix`."""
        bands = self._bands(_LEAST_DIFFERENTIATED)
        parts = (band._gradients(gradient, value, mixed, log_total) for band in bands)
        of_query, of_key, of_value = zip(*parts, strict=True)
        return _joined_queries(of_query), self._summed_keys(of_key), self._summed_keys(of_value)

    def _bands(self, least: int) -> list[Attention]:
        """Runs of the queries, each with only the keys that it can see."""
        queries = self.query.shape[2]
        if not self.is_causal or self.bias or not isinstance(queries, int):
            return [self]
        count = max(1, min(_MOST_BANDS, queries // least))
        return [
            replace(
                self,
                query=narrow(self.query, 2, first, end - first),
                key=narrow(self.key, 2, 0, minimum(end, self.key.shape[2])),
                first=first,
            )
            for first, end in itertools.pairwise(queries * k // count for k in range(count + 1))
        ]

    def _mix(self, value: Node) -> tuple[Node, Node]:
        row = Exponentials(self._scores(), [-1], may_be_masked=True)
        # Dividing the result, and not the scores, saves a pass over those.
        mixed = _over_keys(self._rounded(row.values), self._seen(value))
        mixed *= move_axis(1 / row.total, 3, 1)
        return mixed, select(row.greatest + apply("log", row.total), -1, 0)

    def _gradients(
        self, gradient: Node, value: Node, mixed: Node, log_total: Node
    ) -> tuple[Node, Node, Node]:
        gradient, mixed, log_total = (
            self._grouped(narrow(x, 2, self.first, self.query.shape[2]))
            for x in (gradient, mixed, log_total)
        )
        shares = apply("exp", self._scores() - expand_dims(log_total, -1))
        of_shares = labelled_product(gradient, _QUERIES, self._seen(value), _KEYS, _SCORES)
        expected = reduce("add", gradient * mixed, [-1], keepdims=True)
        of_scores = self._rounded(shares * (of_shares - expected) * self.scale)
        of_key = _over_queries(of_scores, self._grouped(self.query))
        of_value = _over_queries(self._rounded(shares), gradient)
        return _over_keys(of_scores, self.key), of_key, of_value

    def _rounded(self, weights: Node) -> Node:
        """In bfloat16 attention both sides of each product are bfloat16, as in PyTorch's own."""
        return cast(weights, DType.bfloat16) if self.query.dtype is DType.bfloat16 else weights

    def _seen(self, value: Node) -> Node:
        return narrow(value, 2, 0, self.key.shape[2])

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
            scores = where(iota(pairs, 1) <= iota(pairs, 0) + self.first, scores, -math.inf)
        return scores

    def _summed_keys(self, bands: Sequence[Node]) -> Node:
        padded = (pad_axis(x, 1, 0, self.key.shape[2] - x.shape[1]) for x in bands)
        return move_axis(functools.reduce(operator.add, padded), 1, 2)


def _joined_queries(bands: Sequence[Node]) -> Node:
    return merge_axes(move_axis(concatenate(bands, 1), 1, 3), 1)


def _over_keys(weights: Node, keyed: Node) -> Node:
    return labelled_product(weights, _SCORES, keyed, _KEYS, "bqhgf")


def _over_queries(weights: Node, queried: Node) -> Node:
    return labelled_product(weights, _SCORES, queried, _QUERIES, "bkhf")
