"""The table of rules, and what a rule is told about the node that it translates.

A rule takes a `Site`, the node's inputs with None for one that is left out, and its attributes
as keywords. It returns a value, or a list of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from fusewright.errors import GraphError
from fusewright.frontends.onnx.sizes import Sizes
from fusewright.frontends.onnx.trace import Trace
from fusewright.frontends.onnx.values import Value
from fusewright.graph.index import Size
from fusewright.graph.nodes import Node
from fusewright.graph.views import normal_axis, reshape

_Function = TypeVar("_Function", bound=Callable[..., Any])
# What becomes of tensors of narrow types: the rule "moved" their values, or has "taken" them as is.
Narrowness = Literal["refused", "moved", "taken"]

MICROSOFT = "com.microsoft:"  # ONNX Runtime's own operators, which its tools put into models


@dataclass(frozen=True)
class Body:
    """A subgraph. `run` translates it for some inputs, with a label for the places of its nodes.

    `outside` are the nodes from around it that it reads.
    """

    run: Callable[[Sequence[Value], str], list[Value]]
    outputs: int
    outside: list[Node]


@dataclass(frozen=True)
class Site:
    trace: Trace
    opset: int
    outputs: int

    @property
    def sizes(self) -> Sizes:
        return self.trace.sizes

    def fixed(self, given: Node | Sequence[int]) -> list[int]:
        """Integers that were an attribute in early opsets, and are an input in later ones."""
        if not isinstance(given, Node):
            return list(given)
        return [int(number) for number in self.trace.numbers(given).flat]

    def axes(self, given: Node | Sequence[int], rank: int) -> list[int]:
        axes = [normal_axis(axis, rank) for axis in self.fixed(given)]
        if len(set(axes)) < len(axes):
            raise GraphError(f"the axes {axes} name a dimension twice")
        return axes

    def lengths(self, given: Node | Sequence[int]) -> list[Size]:
        """Integers that may be symbolic, and must not be negative."""
        sizes: list[Size] = self.trace.integers(given) if isinstance(given, Node) else [*given]
        for size in sizes:
            self.sizes.require(0, size, f"a size in {self.sizes.show(*sizes)} is negative")
        return sizes

    def scalar(self, x: Node) -> Node:
        return reshape(self.sizes.conform(x, [1] * x.rank), ())


@dataclass(frozen=True)
class Rule:
    """`since` is the first opset in which the operator has this meaning."""

    function: Callable[..., Any]
    since: int
    narrow: Narrowness


RULES: dict[tuple[str, str], Rule] = {}


def rule(
    *names: str, since: int = 1, narrow: Narrowness = "refused"
) -> Callable[[_Function], _Function]:
    """A name is `Add`, or `domain:Name`."""

    def register(function: _Function) -> _Function:
        for name in names:
            domain, _, operator = name.rpartition(":")
            RULES[domain, operator] = Rule(function, since, narrow)
        return function

    return register
