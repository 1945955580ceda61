"""Matrix products. Like `contract`, they give float32 for halves: the caller rounds."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from fusewright.errors import GraphError
from fusewright.graph.index import Size, coordinates
from fusewright.graph.nodes import Node, view
from fusewright.graph.reductions import contract
from fusewright.operators.arithmetic import widen
from fusewright.operators.integer_products import integer_contraction
from fusewright.operators.shapes import expand_dims

Labels = Sequence[Hashable]


def labelled_product(a: Node, a_labels: Labels, b: Node, b_labels: Labels, kept: Labels) -> Node:
    """`einsum` of two operands: the sum of their product over every label that is not kept.

    A label that occurs twice in one operand takes its diagonal. Nothing broadcasts.
    """
    sizes: dict[Hashable, Size] = {}
    for x, labels in ((a, a_labels), (b, b_labels)):
        fits = len(labels) == x.rank and all(
            sizes.setdefault(label, size) == size
            for label, size in zip(labels, x.shape, strict=True)
        )
        if not fits:
            raise GraphError(f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    order = list(dict.fromkeys([*kept, *sizes]))
    shape = [sizes[label] for label in order]
    at = dict(zip(order, coordinates(shape), strict=True))
    left = view(widen(a), shape, [at[label] for label in a_labels])
    right = view(widen(b), shape, [at[label] for label in b_labels])
    return _sum_of_products(left, right, range(len(kept), len(order)))


def matmul(a: Node, b: Node) -> Node:
    """`numpy.matmul`: leading dimensions broadcast, and either side may be a vector."""
    if not a.rank or not b.rank or a.shape[-1] != b.shape[-min(b.rank, 2)]:
        raise GraphError(f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    a, b = widen(a), widen(b)  # here, where each element is converted only once
    if b.rank == 1:
        return _sum_of_products(a, b, [-1])
    return _sum_of_products(expand_dims(a, -1), b if a.rank == 1 else expand_dims(b, -3), [-2])


def _sum_of_products(a: Node, b: Node, axes: Sequence[int]) -> Node:
    return integer_contraction(a, b, axes) or contract(a, b, axes)
