"""Transposes an array that a loop walks by columns, where that saves more than it costs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fusewright.graph.control import Loop, Nested, base_of, results_of, versions
from fusewright.graph.index import (
    Index,
    axes_of,
    binaries,
    coordinates,
    estimate,
    maximum,
    minimum,
    volume,
)
from fusewright.graph.nodes import (
    Call,
    Constant,
    Gather,
    Graph,
    Input,
    Node,
    Result,
    Scatter,
    View,
    parameter,
    with_operands,
)
from fusewright.graph.views import as_write, overwrite, reshape, transpose, window, without_reshape
from fusewright.loops.footprints import Box, footprint

# The time for one element, as multiples of that for one that is loaded alone.
_IN_VECTORS, _TRANSPOSING = 0.15, 0.55
# A loop on a copy of an argument loses its progress to Ctrl-C, so it may only be this long.
_MOST_ELEMENTS = 1 << 28


class _Use(NamedTuple):
    position: tuple[Index, ...]
    elements: int


def choose_layouts(graph: Graph, given: dict[Input, Input] | None = None) -> Graph:
    """An array is turned by moving its last axis to the front. `given` has inputs that are so."""
    nodes, own = graph.nodes(), given or {}
    turned: dict[Node, Node] = dict(own.items())
    if not turned and not any(isinstance(node, Nested) for node in nodes):
        return graph
    new = {node: _turned_back(stored) for node, stored in turned.items()}
    fixed = set(turned)  # versions that must stay turned, since they lie in the caller's memory
    # Another thread may be writing the rest of an argument, so only what changes is copied back.
    chains = {x: versions(value) for x, value in graph.updates if x not in own}
    boxes = {x: footprint(y) for x, y in graph.updates if x in chains and chains[x][-1] is x}
    pinned = {node for x, found in boxes.items() if found is None for node in chains[x]}
    results: dict[Node, tuple[list[Node], set[int]]] = {}
    for node in (node for node in nodes if node not in new):
        write = as_write(node)
        if isinstance(node, Nested):
            results[node] = _nest(node, [new[x] for x in node.operands], turned, fixed, pinned)
            continue
        if isinstance(node, Result) and node.source in results:
            made, numbers = results[node.source]
            if node.number in numbers:
                turned[node] = made[node.number]
            new[node] = made[node.number]
        elif write and write.base in turned:
            starts = write.starts[-1:] + write.starts[:-1]
            steps = write.steps[-1:] + write.steps[:-1]
            turned[node] = overwrite(turned[write.base], _turn(new[write.value]), starts, steps)
        else:
            new[node] = with_operands(node, (new[operand] for operand in node.operands))
        if node in turned:
            new[node] = _turned_back(turned[node])
            fixed.update([node] if base_of(node) in fixed else [])
    made_graph = graph.remapped(new)
    updates: list[tuple[Input, Node]] = []
    for x, value in made_graph.updates:
        if (found := boxes.get(x)) and not turned.keys().isdisjoint(chains[x]):
            value = _copied_back(x, reshape(value, x.shape), found)
        updates.append((own[x], _turn(value)) if x in own else (x, value))
    inputs = (own.get(x, x) for x in graph.inputs)
    return replace(made_graph, inputs=tuple(inputs), updates=tuple(updates))


def _copied_back(array: Node, value: Node, boxes: list[Box]) -> Node:
    ones = [1] * array.rank
    for firsts, lasts in boxes:
        starts = [minimum(maximum(a, 0), n) for a, n in zip(firsts, array.shape, strict=True)]
        ends = zip(starts, lasts, array.shape, strict=True)
        shape = [maximum(minimum(b + 1, n) - a, 0) for a, b, n in ends]
        array = overwrite(array, window(value, starts, shape, ones), starts, ones)
    return array


def _turn(x: Node) -> Node:
    return transpose(x, [x.rank - 1, *range(x.rank - 1)])


def _turned_back(x: Node) -> Node:
    return transpose(x, [*range(1, x.rank), 0])


def _nest(
    node: Nested,
    operands: list[Node],
    turned: dict[Node, Node],
    fixed: set[Node],
    pinned: set[Node],
) -> tuple[list[Node], set[int]]:
    """Its results, and the numbers of those that are turned."""
    controls, first = len(node.controls), len(node.arguments) - node.carried
    chosen = [
        k
        for k, x in enumerate(node.arguments)
        if x in fixed
        or (
            isinstance(node, Loop)
            and (k < first or without_reshape(x) not in pinned)
            and _pays(node, k, x in turned)
        )
    ]
    for k in chosen:
        operands[controls + k] = _turn(operands[controls + k])
    shapes = {k: operands[controls + k].shape for k in chosen}
    bodies = (
        choose_layouts(
            body, {body.inputs[k]: parameter(shapes[k], body.inputs[k].dtype) for k in chosen}
        )
        for body in node.bodies
    )
    kinds = ((shapes.get(first + k, shape), dtype) for k, (shape, dtype) in enumerate(node.results))
    made = replace(node, operands=tuple(operands), results=tuple(kinds), bodies=tuple(bodies))
    return results_of(made), {k - first for k in chosen if k >= first}


def _pays(loop: Loop, argument: int, is_turned: bool) -> bool:
    array, is_carried = loop.arguments[argument], argument >= len(loop.arguments) - loop.carried
    if array.rank < 2 or 1 in array.shape[-2:]:
        return False
    uses = list(_uses(loop, argument))
    if any(use is None for use in uses):
        return False
    known = [use for use in uses if use]
    is_argument = is_carried and isinstance(versions(array)[-1], Input)
    if is_argument and sum(use.elements for use in known) > _MOST_ELEMENTS:
        return False
    passes = -1 if is_turned else (not isinstance(array, Constant)) + is_carried
    return sum(map(_saving, known)) > max(0, passes * _TRANSPOSING * estimate(array.size))


def _saving(use: _Use) -> float:
    *leading, last = (bool(axes_of(index)) for index in use.position)
    if not last:
        return use.elements * (1 - _IN_VECTORS) * leading[-1]
    return use.elements * (_IN_VECTORS - (_TRANSPOSING if leading[-1] else 1))


def _uses(nest: Nested, argument: int) -> Iterator[_Use | None]:
    """None stands for one that would need the array as it is."""
    most = nest.counter.most if isinstance(nest, Loop) else 0
    rounds = max(1, 2 * nest.symbols[0].hint if most is None else estimate(most + 1))
    for body in nest.bodies:
        first = body.inputs[argument]
        chain = {first, *versions(dict(body.updates).get(first, first))}
        for node in body.nodes():
            for use in (
                x
                for k, operand in enumerate(node.operands)
                if operand in chain
                for x in _by(node, k)
            ):
                yield use and use._replace(elements=use.elements * rounds)
        if any(node.shape != first.shape or isinstance(node, Scatter) for node in chain):
            yield None


def _by(node: Node, operand: int) -> Iterator[_Use | None]:
    if isinstance(node, Nested):
        yield from _uses(node, operand - len(node.controls))
        return
    position, write = coordinates(node.operands[operand].shape), as_write(node)
    if isinstance(node, View):
        position = node.position
    elif write and operand == 0:
        position = write.position
    is_flattened = any(axes_of(x) for index in position for x in binaries(index))
    axes = frozenset().union(*map(axes_of, position))
    elements = max(0, estimate(volume(axis.extent for axis in axes)))
    is_addressed = is_flattened or isinstance(node, Gather | Scatter | Call)
    yield None if is_addressed else _Use(position, elements)
