"""Lets a write, a scatter or a loop change an array where it lies, and so cost what it touches.

The old version's memory can be taken once nothing is left to read it. So its readers go first.
A part that is still needed afterwards is saved in a stage of its own, and only if the whole is
needed is the array copied.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from typing import NamedTuple

from fusewright.graph.control import base_of, is_body_check, versions
from fusewright.graph.index import estimate
from fusewright.graph.nodes import (
    Compound,
    Graph,
    Input,
    Node,
    Result,
    topological,
)
from fusewright.graph.views import without_reshape


class Order(NamedTuple):
    """The nodes in the order to lower them in. `taken` lists the versions that each destroys."""

    nodes: list[Node]
    taken: dict[Node, list[Node]]

    @property
    def given_up(self) -> set[Node]:
        return {base for bases in self.taken.values() for base in bases}


def order_for_writes(graph: Graph, nodes: list[Node], staged: set[Node], is_body: bool) -> Order:
    """Adds to `staged`."""
    wanted = _wanted(graph, nodes, staged, is_body)
    return _Orderer(nodes, staged, wanted).run() if wanted else Order(nodes, {})


def _wanted(
    graph: Graph, nodes: list[Node], staged: set[Node], is_body: bool
) -> dict[Node, list[Node]]:
    """For each node that changes arrays, those that are in memory and may be given up."""
    # A failed check leaves the arguments as they were, unless a body makes it.
    plain = [check for check in graph.checks if not is_body_check(check)]
    checked = set() if is_body else set(topological(plain))
    first_changes: dict[Node, Node] = {}
    for target, value in graph.updates:
        *changed, first = versions(value)
        makers = [x.source if isinstance(x, Result) else x for x in changed]
        if first is target and changed and checked.isdisjoint(makers):
            first_changes[target] = makers[-1]
    roots = set(map(without_reshape, graph.roots))
    wanted: dict[Node, list[Node]] = {}
    for node in nodes:
        if isinstance(node, Compound):
            operands = list(map(without_reshape, node.operands))
            bases = [x for x in operands[len(operands) - node.carried :] if operands.count(x) == 1]
        else:
            bases = [] if isinstance(node, Result) else [*filter(None, [base_of(node)])]
        free = [
            base
            for base in bases
            if base in staged
            and base not in roots
            and (not isinstance(base, Input) or first_changes.get(base) is node)
        ]
        if free:
            wanted[node] = free
    return wanted


class _Orderer:
    """Keeps to the given order, except that a node which takes memory waits for its readers."""

    def __init__(
        self, nodes: list[Node], staged: set[Node], wanted: dict[Node, list[Node]]
    ) -> None:
        self.nodes, self.staged, self.wanted = nodes, staged, wanted
        self.numbers = {node: k for k, node in enumerate(nodes)}
        self.users: dict[Node, list[Node]] = defaultdict(list)
        bases = {base for listed in wanted.values() for base in listed}
        # The wanted versions that a use of each node loads from, and the nodes yet to do so.
        self.loads: dict[Node, set[Node]] = {}
        self.readers: dict[Node, set[Node]] = {base: set() for base in bases}
        for node in nodes:
            for operand in set(node.operands):
                self.users[operand].append(node)
            for base in (inherited := self._loaded_by(node)):
                self.readers[base].add(node)
            self.loads[node] = bases & {node} if node in staged else inherited
        self.done: dict[Node, None] = {}

    def _loaded_by(self, node: Node) -> set[Node]:
        return set().union(*(self.loads[operand] for operand in node.operands))

    def run(self) -> Order:
        missing = Counter({node: len(set(node.operands)) for node in self.nodes})
        ready = [k for k, node in enumerate(self.nodes) if not node.operands]
        waiting: list[Node] = []
        taken: dict[Node, list[Node]] = {}
        while ready or waiting:
            node = next((x for x in waiting if self._is_last_reader(x)), None)
            if node is None and ready:
                node = self.nodes[heapq.heappop(ready)]
                if node in self.wanted:
                    waiting.append(node)
                    continue
            node = node or min(waiting, key=self._copied)
            if node in self.wanted:
                waiting.remove(node)
                taken[node] = [base for base in self.wanted[node] if self._save(node, base)]
            self.done[node] = None
            for base in self._loaded_by(node):
                self.readers[base].discard(node)
            for user in self.users[node]:
                missing[user] -= 1
                if not missing[user]:
                    heapq.heappush(ready, self.numbers[user])
        return Order(list(self.done), taken)

    def _is_last_reader(self, node: Node) -> bool:
        return all(self.readers[base] <= {node} for base in self.wanted[node])

    def _needed(self, node: Node, base: Node) -> set[Node]:
        """The nodes that load from `base`, and that will be used after `node`."""
        later = (x for reader in self.readers[base] - {node} for x in reader.operands)
        return {x for x in later if x in self.done and base in self.loads[x]}

    def _elements(self, node: Node, base: Node) -> int:
        needed = self._needed(node, base)
        return sum(estimate(x.size) for x in needed if x is base or x not in self.staged)

    def _copied(self, node: Node) -> int:
        return sum(min(self._elements(node, x), estimate(x.size)) for x in self.wanted[node])

    def _save(self, node: Node, base: Node) -> bool:
        """Stages what is still needed of `base`, unless copying the whole costs no more."""
        needed = self._needed(node, base)
        if base in needed or (needed and self._elements(node, base) >= estimate(base.size)):
            return False
        self.staged |= needed
        return True
