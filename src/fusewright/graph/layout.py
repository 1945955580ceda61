"""Lays each node out in memory in the order in which its operand already lies there.

Every node is row-major in its own shape, so another order is the transposed node, viewed back.
Views compose, so the order of a transposed input or of a convolution's channels-last result
carries through the elementwise operators, reductions, paddings and gathers that follow.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from fusewright.graph.index import (
    Axis,
    Index,
    Shape,
    axes_of,
    coordinates,
    estimate,
    flatten,
    substitute,
)
from fusewright.graph.nodes import (
    Constant,
    Contract,
    Elementwise,
    Gather,
    Graph,
    Input,
    Iota,
    Mosaic,
    Node,
    Placement,
    Reduce,
    Result,
    Scatter,
    View,
    with_operands,
)
from fusewright.graph.views import as_write, take, transpose, without_reshape
from fusewright.system.memos import memoised

Order = tuple[int, ...]

_NO_ORDERS: Mapping[Node, Order] = MappingProxyType({})


def carry_layouts(graph: Graph, orders: Mapping[Node, Order] = _NO_ORDERS) -> Graph:
    """`orders` are asked for some contractions, which can store their results in any."""
    laid: dict[Node, Node] = {}
    placed: set[Node] = set()  # the others are formulas of positions, as good in any order
    origins: dict[Node, str] = {}
    for node in graph.nodes():
        made = with_operands(node, (laid[operand] for operand in node.operands))
        laid[node] = made
        leader = _leader(made, placed)
        # A concatenated result, such as a cache of keys, would be copied once more to turn it back.
        if isinstance(leader, View) and not (isinstance(node, Mosaic) and node in graph.outputs):
            pairs = zip(leader.shape, _steps(leader), strict=True)
            order = order_of([None if size == 1 else step for size, step in pairs])
            if order != tuple(range(leader.rank)):
                made, order = _transposed(made, order)
                laid[node] = transpose(made, inverse(order))
        if node in orders:
            made, order = _transposed(made, orders[node])
            laid[node] = transpose(made, inverse(order))
        if leader or not isinstance(made, Constant | Iota | Elementwise | View):
            placed.add(made)
        if node in graph.origins:
            origins[made] = graph.origins[node]
    return replace(graph.remapped(laid), origins=origins)


def orders_for_transposing(x: Node, order: Sequence[int]) -> dict[Node, Order]:
    """For the contraction behind x, if any, the order that makes this transposition free."""
    source: Node | None = without_reshape(x)
    while isinstance(source, Elementwise):
        whole = (y for y in map(without_reshape, source.operands) if y.size == x.size)
        source = next((y for y in whole if isinstance(y, Elementwise | Contract)), None)
    if not isinstance(source, Contract) or not order or order[-1] != x.rank - 1:
        return {}
    own, given = ([k for k, size in enumerate(y.shape) if size != 1] for y in (source, x))
    if [source.shape[k] for k in own] != [x.shape[k] for k in given]:
        return {}
    steps = {axis: -order.index(k) for axis, k in zip(own, given, strict=True)}
    return {source: order_of([*map(steps.get, range(source.rank))])}


def order_of(steps: Sequence[int | None]) -> Order:
    """The axes from the largest step to the smallest. One without a step keeps its place."""
    moving = {axis: step for axis, step in enumerate(steps) if step is not None}
    ranked = iter(sorted(moving, key=moving.__getitem__, reverse=True))
    return tuple(next(ranked) if axis in moving else axis for axis in range(len(steps)))


def inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def _leader(node: Node, placed: set[Node]) -> Node | None:
    """The first operand that lies in memory, and is not broadcast. Inputs have the last say."""
    is_followed = isinstance(node, Elementwise | Mosaic) or type(node) is Reduce
    followed = node.operands if is_followed else ()
    if write := as_write(node):  # an array that is written in place keeps its order
        is_stored = isinstance(base := _source(write.base), Input | Result) or as_write(base)
        followed = (write.base,) if is_stored else (write.value, write.base)
    if isinstance(node, Gather):
        followed = node.operands[:1]
    if isinstance(node, Scatter) and node.is_elementwise and isinstance(node.operands[0], Constant):
        followed = node.operands[2:]
    # A piece that is 1 wide says nothing of where that axis lies.
    for x in sorted(followed, key=lambda x: (x.shape.count(1), isinstance(_source(x), Input))):
        if _source(x) in placed and (not isinstance(x, View) or 0 not in _steps(x)):
            return x
    return None


def _source(x: Node) -> Node:
    return x.operands[0] if isinstance(x, View) else x


def _steps(x: View) -> list[int | None]:
    return _mean_steps(x.shape, x.position, x.operands[0].shape)


@memoised(1024)
def _mean_steps(shape: Shape, position: tuple[Index, ...], source: Shape) -> list[int | None]:
    """How far a view moves in memory for a step along each axis, on average and rounded up."""
    offset = flatten(position, source)
    origin = dict.fromkeys(axes_of(offset), 0)

    def step(axis: Axis) -> int:
        last = max(estimate(axis.extent) - 1, 1)
        start, end = (estimate(substitute(offset, origin | {axis: k})) for k in (0, last))
        return -(-abs(end - start) // last)

    return [step(axis) if isinstance(axis, Axis) else None for axis in coordinates(shape)]


def _transposed(node: Node, order: Order) -> tuple[Node, Order]:
    """The node on operands in that order, and the order of its own axes then."""
    if isinstance(node, Gather):
        return _transposed_gather(node, order)
    operands = tuple(transpose(operand, order) for operand in node.operands)
    made = replace(node, shape=tuple(node.shape[k] for k in order), operands=operands)
    if isinstance(made, Reduce):
        return replace(made, axes=tuple(sorted(map(order.index, made.axes)))), order
    if isinstance(made, Scatter):
        return replace(made, axis=order.index(made.axis)), order
    if isinstance(made, Mosaic):
        placements = (
            Placement(tuple(p.starts[k] for k in order), tuple(p.steps[k] for k in order))
            for p in made.placements
        )
        return replace(made, placements=tuple(placements)), order
    return made, order


def _transposed_gather(node: Gather, order: Order) -> tuple[Node, Order]:
    """Left as it is where it would pick single elements, and not runs."""
    (source, indices), own = node.operands, list(range(node.rank))
    if order[-1] == node.axis:
        return node, tuple(own)
    picked = slice(node.axis, node.axis + indices.rank)
    groups = [*([k] for k in own[: picked.start]), own[picked], *([k] for k in own[picked.stop :])]
    made = take(transpose(source, order), indices, order.index(node.axis))
    return made, tuple(axis for k in order for axis in groups[k])
