"""Finds and replaces the counters that nodes depend on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from fusewright.graph.control import Nested
from fusewright.graph.index import Atom, Axis, Bounded, Index, leaves_of, substitute, within
from fusewright.graph.nodes import Graph, Iota, Mosaic, Node, Placement, View, view, with_operands
from fusewright.graph.views import as_write


def positions_of(node: Node) -> Sequence[Index]:
    """The indices that a node itself holds, its shape aside."""
    if isinstance(node, View):
        return node.position
    if isinstance(node, Mosaic):
        return [start for placement in node.placements for start in placement.starts]
    return [node.index] if isinstance(node, Iota) else []


def holds(indices: Iterable[Index], symbol: Atom) -> bool:
    return any(symbol in leaves_of(index) for index in indices)


def step_of(index: Index, counter: Atom) -> Index:
    """How much an index grows from one round to the next."""
    return substitute(index, {counter: counter + 1}) - index


def inner_nodes(node: Node) -> list[Node]:
    """The node, and those in its bodies at any depth."""
    bodies = node.bodies if isinstance(node, Nested) else ()
    return [node, *(inner for body in bodies for x in body.nodes() for inner in inner_nodes(x))]


def sizes_depend_on(node: Node, symbol: Bounded) -> bool:
    """Whether a shape or the count of a loop changes with the symbol."""
    return any(
        holds(x.shape, symbol)
        or (isinstance(x, Nested) and holds((inner.most or 0 for inner in x.symbols), symbol))
        for x in inner_nodes(node)
    )


def depends_on(node: Node, symbol: Bounded) -> bool:
    """By itself, and not through its operands."""
    is_moved = any(holds(positions_of(x), symbol) for x in inner_nodes(node))
    return is_moved or sizes_depend_on(node, symbol)


def is_always_inside(node: Node) -> bool:
    """Whether a node could be computed even where its program would have skipped it."""
    if isinstance(node, View):
        return all(map(within, node.position, node.operands[0].shape))
    write = as_write(node)
    return write is None or all(map(within, write.position, node.shape))


def renamed(index: Index, values: dict[Atom, Index]) -> Index:
    """Like `substitute`, but also inside the ranges of axes and counters. `values` gains those."""
    for leaf in leaves_of(index):
        if leaf in values:
            continue
        if isinstance(leaf, Axis) and (extent := renamed(leaf.extent, values)) != leaf.extent:
            values[leaf] = Axis(leaf.number, extent)
        elif isinstance(leaf, Bounded) and leaf.most is not None:
            values[leaf] = Bounded(leaf.number, renamed(leaf.most, values), leaf.least, leaf.hint)
    return substitute(index, values)


def moved(node: Node, operands: Sequence[Node], values: Mapping[Atom, Index]) -> Node:
    """The node on other operands, with values for symbols that no size depends on."""
    if isinstance(node, View):
        return view(operands[0], node.shape, [substitute(i, values) for i in node.position])
    if isinstance(node, Iota):
        return replace(node, index=substitute(node.index, values))
    made = with_operands(node, operands)
    if isinstance(made, Mosaic):
        placements = (
            Placement(tuple(substitute(start, values) for start in x.starts), x.steps)
            for x in made.placements
        )
        return replace(made, placements=tuple(placements))
    if isinstance(made, Nested):
        return replace(made, bodies=tuple(_moved_graph(body, values) for body in made.bodies))
    return made


def _moved_graph(graph: Graph, values: Mapping[Atom, Index]) -> Graph:
    new: dict[Node, Node] = {}
    for node in graph.nodes():
        new[node] = moved(node, [new[operand] for operand in node.operands], values)
    return graph.remapped(new)
