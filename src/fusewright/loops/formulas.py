"""Evaluates an elementwise formula at other positions than its own, as tiling needs."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from fusewright.graph.index import Index, Shape
from fusewright.graph.nodes import Constant, Elementwise, Iota, Node, View

_MOST_TERMS = 400


class NoMatchError(Exception):
    """A loop does not have the form that a rewrite needs."""


class Formula:
    """Rebuilds an elementwise formula in one shape, so that its only views are of its leaves."""

    def __init__(
        self, shape: Shape, leaves: Container[Node], load: Callable[[Node, Sequence[Index]], Node]
    ) -> None:
        self.shape, self.leaves, self.load = shape, leaves, load
        self.made: dict[tuple[Node, tuple[Index, ...]], Node] = {}

    def at(self, node: Node, position: tuple[Index, ...]) -> Node:
        if (node, position) not in self.made:
            if len(self.made) > _MOST_TERMS:
                raise NoMatchError
            self.made[node, position] = node  # counts towards the limit while its operands are made
            self.made[node, position] = self._make(node, position)
        return self.made[node, position]

    def _make(self, node: Node, position: tuple[Index, ...]) -> Node:
        if node in self.leaves or isinstance(node, Constant | Iota):
            return self.load(node, position)
        if isinstance(node, View):
            return self.at(node.operands[0], node.source_position(position))
        if not isinstance(node, Elementwise):
            raise NoMatchError
        operands = tuple(self.at(operand, position) for operand in node.operands)
        return replace(node, shape=self.shape, operands=operands)
