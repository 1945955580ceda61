"""Bags of rows of a table, as `embedding_bag` has them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size
from fusewright.graph.nodes import Node, apply, cast, constant, iota, size_value, where
from fusewright.graph.reductions import reduce
from fusewright.graph.views import narrow, take
from fusewright.operators import sparse
from fusewright.operators.arithmetic import equal, isnan, not_equal, widen
from fusewright.operators.shapes import expand_dims


@dataclass(frozen=True)
class Bags:
    """Bag k holds the rows `indices[pointers[k] : pointers[k + 1]]`, but for the row `padding`.

    The caller checks that the indices are in range.
    """

    pointers: Node
    indices: Node
    padding: int | None

    @property
    def numbers(self) -> Node:
        """The bag of each index, or -1."""
        return sparse.rows_of_values(self.pointers, self.indices.size)

    @property
    def sizes(self) -> Node:
        if self.padding is None:
            count = self.pointers.size - 1
            return narrow(self.pointers, 0, 1, count) - narrow(self.pointers, 0, 0, count)
        return sparse.row_sums(self.pointers, cast(self._are_counted(self.indices), DType.int64))

    def sums(self, table: Node, weights: Node | None) -> Node:
        """In the type that the table's is widened to."""

        def total(start: Size, length: Size) -> Node:
            rows, is_counted = self._rows(table, start, length)
            if weights:
                rows *= expand_dims(widen(narrow(weights, 0, start, length)), 1)
            return reduce("add", where(is_counted, rows, 0), [0], keepdims=True)

        empty = constant(0, table.dtype.widened, [self.pointers.size - 1, table.shape[1]])
        read = [table, self.indices, *filter(None, [weights])]
        return sparse.by_rows(self.pointers, self.indices.size, total, empty, read)

    def greatest_rows(self, table: Node) -> Node:
        """For each bag and column, the first row with the greatest element. An empty bag gives 0.

        A NaN counts only in a bag's first row, as it does in PyTorch.
        """
        end = size_value(self.indices.size)

        def first_place(start: Size, length: Size) -> Node:
            rows, is_counted = self._rows(table, start, length)
            places = where(is_counted, iota([length, 1], 0) + size_value(start), end)
            first = reduce("min", places, [0], keepdims=True)
            best = reduce("max", where(is_counted & ~isnan(rows), rows, -math.inf), [0], True)
            is_chosen = equal(rows, best) | (isnan(rows) & equal(places, first))
            return reduce("min", where(is_chosen, places, end), [0], keepdims=True)

        empty = constant(0, DType.int64, [self.pointers.size - 1, table.shape[1]])
        read = [table, self.indices]
        places = sparse.by_rows(self.pointers, self.indices.size, first_place, empty, read)
        return where(expand_dims(self.sizes, 1) > 0, take(self.indices, places, 0), 0)

    def _are_counted(self, indices: Node) -> Node:
        if self.padding is None:
            return constant(True, DType.bool, indices.shape)
        return not_equal(indices, self.padding)

    def _rows(self, table: Node, start: Size, length: Size) -> tuple[Node, Node]:
        own = narrow(self.indices, 0, start, length)
        return widen(take(table, own, 0)), expand_dims(self._are_counted(own), 1)


def per_row(x: Node, sizes: Node) -> Node:
    """Each bag's row of x over its size. An empty bag's stays as it is."""
    return x / expand_dims(cast(apply("max", sizes, 1), x.dtype), 1)
