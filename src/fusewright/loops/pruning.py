"""Drops the results of loops and branches that nothing uses, and carries nothing that is fixed."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from fusewright.graph.control import Loop, Nested
from fusewright.graph.nodes import Graph, Node, Result, topological, with_operands


def prune(graph: Graph) -> Graph:
    live, used = _liveness(graph.roots)
    new: dict[Node, Node] = {}
    results: dict[Node, dict[int, Node]] = {}
    for node in (x for x in graph.nodes() if x in live):
        if isinstance(node, Nested):
            results[node] = _pruned(node, _kept(node, used[node]), new)
        elif isinstance(node, Result) and node.source in results:
            new[node] = results[node.source][node.number]
        else:
            new[node] = with_operands(node, (new[operand] for operand in node.operands))
    made = graph.remapped(new)
    return replace(made, updates=tuple(pair for pair in made.updates if pair[0] is not pair[1]))


def _liveness(roots: Sequence[Node]) -> tuple[set[Node], dict[Node, set[int]]]:
    """The nodes that the roots need, and the numbers of the results that they need of each nest."""
    live, used = set(roots), dict[Node, set[int]]()
    for node in reversed(topological(roots)):
        if node not in live:
            continue
        if isinstance(node, Result):
            used.setdefault(node.source, set()).add(node.number)
        if isinstance(node, Nested):
            needed = _needed(node, _kept(node, used[node]))
            live.update(node.controls, (node.arguments[k] for k in needed))
        else:
            live.update(node.operands)
    return live, used


def _kept(node: Nested, used: set[int]) -> list[int]:
    """A loop also keeps whatever it carries for the sake of those results."""
    if not isinstance(node, Loop):
        return sorted(used)
    kept, first = used | ({0} if node.is_conditional else set()), len(node.arguments) - node.carried
    while more := {k - first for k in _needed(node, kept) if k >= first} - kept:
        kept |= more
    return sorted(kept)


def _needed(node: Nested, kept: Collection[int]) -> set[int]:
    """The numbers of the arguments that those results need."""
    needed = {len(node.arguments) - node.carried + k for k in kept if k < node.carried}
    for number, body in enumerate(node.bodies):
        live, _ = _liveness(_cut_down(node, number, kept).roots)
        needed.update(k for k, parameter in enumerate(body.inputs) if parameter in live)
    return needed


def _cut_down(node: Nested, number: int, kept: Collection[int]) -> Graph:
    body = node.bodies[number]
    carried = body.inputs[len(body.inputs) - node.carried :]
    first = node.first_check + sum(len(earlier.checks) for earlier in node.bodies[:number])
    return replace(
        body,
        outputs=tuple(x for k, x in enumerate(body.outputs, node.carried) if k in kept),
        updates=tuple(pair for pair in body.updates if carried.index(pair[0]) in kept),
        checks=tuple(x for k, x in enumerate(body.checks, first) if k in kept),
    )


def _pruned(node: Nested, kept: list[int], new: dict[Node, Node]) -> dict[int, Node]:
    """The node that stands for each result that is kept."""
    bodies = [prune(_cut_down(node, number, kept)) for number in range(len(node.bodies))]
    first = len(node.arguments) - node.carried
    carried = {body.inputs.index(target) for body in bodies for target, _ in body.updates}
    carried |= {first} if isinstance(node, Loop) and node.is_conditional else set()
    read = {k for body in bodies for k in _read_inputs(body)}
    order = [*sorted(read - carried), *sorted(carried)]
    left = [k for k in kept if k >= node.carried or first + k in carried]
    made = replace(
        node,
        operands=tuple(new[x] for x in (*node.controls, *(node.arguments[k] for k in order))),
        results=tuple(node.results[k] for k in left),
        carried=len(carried),
        bodies=tuple(replace(x, inputs=tuple(x.inputs[k] for k in order)) for x in bodies),
    )
    results: dict[int, Node] = {k: Result(*node.results[k], (made,), n) for n, k in enumerate(left)}
    return results | {k: new[node.arguments[first + k]] for k in kept if k not in results}


def _read_inputs(body: Graph) -> list[int]:
    nodes = set(body.nodes())
    return [k for k, parameter in enumerate(body.inputs) if parameter in nodes]
