"""Lays each node out in memory in the order in which its operand already lies there.

Every node is row-major in its own shape, so another order is the transposed node, viewed back.
Views compose, so the order of a transposed input or of a convolution's channels-last result
carries through the elementwise operators, reductions and paddings that follow, with no copy.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from fusewright.graph.index import Axis, Index, Shape, coordinates, estimate, flatten, stride
from fusewright.graph.nodes import (
    Constant,
    Elementwise,
    Graph,
    Input,
    Iota,
    Mosaic,
    Node,
    Placement,
    Reduce,
    View,
    view,
)
from fusewright.graph.views import transpose

Order = tuple[int, ...]


def carry_layouts(graph: Graph) -> Graph:
    laid: dict[Node, Node] = {}
    origins: dict[Node, str] = {}
    for node in graph.nodes():
        made = _with_operands(node, tuple(laid[operand] for operand in node.operands))
        order = _preferred_order(made)
        if order is not None and order != tuple(range(made.rank)):
            made = _transposed(made, order)
            laid[node] = transpose(made, inverse(order))
        else:
            laid[node] = made
        if node in graph.origins:
            origins[made] = graph.origins[node]
    return Graph(
        graph.inputs,
        tuple(laid[output] for output in graph.outputs),
        tuple((target, laid[value]) for target, value in graph.updates),
        tuple(laid[check] for check in graph.checks),
        origins,
    )


def order_of(steps: Sequence[int | None]) -> Order:
    """The axes from the largest step to the smallest. One without a step keeps its place."""
    moving = {axis: step for axis, step in enumerate(steps) if step is not None}
    ranked = iter(sorted(moving, key=moving.__getitem__, reverse=True))
    return tuple(next(ranked) if axis in moving else axis for axis in range(len(steps)))


def inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def _with_operands(node: Node, operands: tuple[Node, ...]) -> Node:
    if operands == node.operands:
        return node
    if isinstance(node, View):
        return view(operands[0], node.shape, node.position)
    return replace(node, operands=operands)


def _preferred_order(node: Node) -> Order | None:
    """That of the first operand that is not broadcast. Inputs have the last say."""
    if type(node) not in (Elementwise, Reduce, Mosaic):
        return None
    for x in sorted(node.operands, key=_reads_input):
        if isinstance(x, Constant | Iota):
            continue
        if not isinstance(x, View):
            return None
        if steps := _steps(x.shape, x.position, x.operands[0].shape):
            return order_of([None if n == 1 else k for n, k in zip(node.shape, steps, strict=True)])
    return None


def _reads_input(x: Node) -> bool:
    return isinstance(x.operands[0] if isinstance(x, View) else x, Input)


@functools.lru_cache(1024)
def _steps(shape: Shape, position: tuple[Index, ...], source: Shape) -> list[int | None] | None:
    """How far a view moves in memory along each axis; None if one repeats or moves unevenly."""
    offset = flatten(position, source)
    steps: list[int | None] = []
    for axis in coordinates(shape):
        step = stride(offset, axis) if isinstance(axis, Axis) else None
        if isinstance(axis, Axis) and step in (None, 0):
            return None
        steps.append(None if step is None else abs(estimate(step)))
    return steps


def _transposed(node: Node, order: Order) -> Node:
    operands = tuple(transpose(operand, order) for operand in node.operands)
    made = replace(node, shape=tuple(node.shape[k] for k in order), operands=operands)
    if isinstance(made, Reduce):
        return replace(made, axes=tuple(sorted(map(order.index, made.axes))))
    if isinstance(made, Mosaic):
        placements = (
            Placement(tuple(p.starts[k] for k in order), tuple(p.steps[k] for k in order))
            for p in made.placements
        )
        return replace(made, placements=tuple(placements))
    return made
