"""Saves the parts of an array that are still needed while it is changed in place."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from fusewright.graph.control import Nested, base_of, nested_in, substituted, versions
from fusewright.graph.index import (
    Index,
    at_most,
    axes_of,
    coordinates,
    estimate,
    leaves_of,
    maximum,
    minimum,
    volume,
)
from fusewright.graph.nodes import (
    Elementwise,
    Graph,
    Input,
    Node,
    Result,
    View,
    parameter,
    topological,
    view,
    with_operands,
)
from fusewright.graph.views import reshape, without_reshape

_FEWEST_REPEATS = 8

# For each dimension, the one index at which a part lies, or None if it has the whole dimension.
_Part = tuple["Index | None", ...]


def save_broadcasts(graph: Graph) -> tuple[Graph, set[Node]]:
    """Gives stages to the rows and columns of an input that are broadcast into its new value.

    Once those are saved, `a = minimum(a, a[:, k, None] + a[k])` can overwrite `a` as it goes.
    """
    ends = {x for x in graph.nodes() if not isinstance(x, Elementwise)} if graph.updates else ()
    new: dict[Node, Node] = {}
    saved: set[Node] = set()
    for target, value in graph.updates:
        for node in topological([value], ends):
            if not isinstance(node, View) or node.operands[0] is not target:
                continue
            at, used = coordinates(node.shape), frozenset().union(*map(axes_of, node.position))
            shape = tuple(n if i in used else 1 for i, n in zip(at, node.shape, strict=True))
            if _FEWEST_REPEATS * estimate(volume(shape)) <= estimate(node.size):
                saved.add(part := view(target, shape, node.position))
                new[node] = View(node.shape, node.dtype, (part,), coordinates(shape))
    if not new:
        return graph, saved
    substituted(graph.roots, new)
    return graph.remapped(new), saved


def save_wholes(graph: Graph, taken: Collection[Node]) -> tuple[Graph, set[Node]]:
    """Gives stages to copies of the inputs that are needed whole while a part of them is written.

    The part can then be written in place. Otherwise all of the input would be copied out and back.
    """
    firsts: dict[Node, tuple[Node, int]] = {}  # what first changes each, and at which operand
    for target, changed in _copied_back(graph, taken).items():
        first = changed[-1]
        place = (
            (first.source, first.number - first.source.carried)
            if isinstance(first, Result)
            else (first, 0)
        )
        if place[0].operands[place[1]] is target:
            firsts[target] = place
    if not firsts:
        return graph, set()
    copies: dict[Node, Node] = {x: Elementwise(x.shape, x.dtype, (x,), "cast") for x in firsts}
    new: dict[Node, Node] = dict(copies)
    for node in (node for node in graph.nodes() if node not in new):
        operands = [new[x] for x in node.operands]
        for target, (changer, k) in firsts.items():
            if changer is node:
                operands[k] = target
        new[node] = with_operands(node, operands)
    return graph.remapped(new), set(copies.values())


def repeat_writes(graph: Graph, taken: Collection[Node]) -> Graph:
    """Where a check needs an input's new version, does the same writes again on the input itself.

    Copying the whole version back would undo what other threads have written meanwhile.
    """
    repeated: dict[Node, Node] = {}
    for target, changed in _copied_back(graph, taken).items():
        if not any(isinstance(node, Result) for node in changed):
            array = target
            for node in reversed(changed):
                array = replace(node, operands=(reshape(array, node.shape), *node.operands[1:]))
            repeated[target] = reshape(array, target.shape)
    updates = tuple((target, repeated.get(target, value)) for target, value in graph.updates)
    return replace(graph, updates=updates) if repeated else graph


def _copied_back(graph: Graph, taken: Collection[Node]) -> dict[Node, list[Node]]:
    """The changed versions, last first, of the inputs that have not given up their memory."""
    chains = {target: versions(value) for target, value in graph.updates if target not in taken}
    return {x: chain[:-1] for x, chain in chains.items() if chain[-1] is x and chain[:-1]}


def capture_parts(graph: Graph) -> Graph:
    """A nest that reads an old version of an array captures just the rows or elements it needs.

    Otherwise `pivot = a[k]`, used in a loop that changes `a`, would keep all of the old `a`.
    """
    nodes = graph.nodes()
    if not any(isinstance(node, Nested) for node in nodes):
        return graph
    destroyed: dict[Node, frozenset[Node]] = {}  # by each node and all that it depends on
    new: dict[Node, Node] = {}
    for node in nodes:
        carried = (
            node.operands[len(node.operands) - node.carried :] if isinstance(node, Nested) else ()
        )
        own = filter(None, [base_of(node), *map(without_reshape, carried)])
        destroyed[node] = frozenset(own).union(*(destroyed[x] for x in node.operands))
        made = with_operands(node, (new[operand] for operand in node.operands))
        if isinstance(node, Nested) and isinstance(made, Nested):
            old = {new[x] for x in node.arguments if without_reshape(x) in destroyed[node]}
            made = _with_parts(made, old)
        new[node] = made
    return graph.remapped(new)


def _with_parts(nest: Nested, arrays: set[Node]) -> Nested:
    for k in reversed(range(len(nest.arguments) - nest.carried)):
        if nest.arguments[k] in arrays and nest.arguments[k].size != 1:
            nest = _with_parts_of(nest, k) or nest
    return nest


def _with_parts_of(nest: Nested, argument: int) -> Nested | None:
    """None if some body needs the whole argument."""
    array = nest.arguments[argument]
    inner = [nest, *(x for body in nest.bodies for x in nested_in(body))]
    own = {symbol for x in inner for symbol in x.symbols}
    bodies = [_inner_parts(body, body.inputs[argument]) for body in nest.bodies]
    reads: dict[Node, _Part] = {}
    for body in bodies:
        source = body.inputs[argument]
        users = [node for node in body.nodes() if source in node.operands]
        if source in body.roots or not all(isinstance(node, View) for node in users):
            return None
        for node in (x for x in users if isinstance(x, View)):
            is_fixed = [not axes_of(i) and leaves_of(i).isdisjoint(own) for i in node.position]
            reads[node] = tuple(
                i if x else None for i, x in zip(node.position, is_fixed, strict=True)
            )
    parts = list(dict.fromkeys(reads.values()))
    if not all(at_most(1, n) for n in array.shape) or (None,) * array.rank in parts:
        return None
    saved = [_part_of(array, part) for part in parts]

    def on_parts(body: Graph) -> Graph:
        inputs = [parameter(x.shape, x.dtype) for x in saved]

        def from_part(old: Node, node: Node) -> Node:
            if not isinstance(old, View) or old not in reads:
                return node
            at = [i if x is None else 0 for i, x in zip(old.position, reads[old], strict=True)]
            return view(inputs[parts.index(reads[old])], old.shape, at)

        kept = (*body.inputs[:argument], *inputs, *body.inputs[argument + 1 :])
        return replace(body.mapped(from_part), inputs=kept)

    place = len(nest.controls) + argument
    operands = (*nest.operands[:place], *saved, *nest.operands[place + 1 :])
    return replace(nest, operands=operands, bodies=tuple(map(on_parts, bodies)))


def _inner_parts(body: Graph, source: Input) -> Graph:
    return body.mapped(lambda _, x: _with_parts(x, {source}) if isinstance(x, Nested) else x)


def _part_of(array: Node, part: _Part) -> Node:
    """It is saved even if the body would not have read it, so its indices are kept in range."""
    shape = [n if i is None else 1 for i, n in zip(part, array.shape, strict=True)]
    places = zip(part, coordinates(shape), array.shape, strict=True)
    return view(
        array, shape, [x if i is None else minimum(maximum(i, 0), n - 1) for i, x, n in places]
    )
