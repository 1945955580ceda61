"""A loop whose body reads the nodes around it directly, which is the form that rewrites use."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fusewright.graph.control import Block, Loop, counter, loop, opened, stored_nodes
from fusewright.graph.index import Bounded, Index, Size, at_most, estimate, maximum
from fusewright.graph.nodes import Input, Node, parameter, topological
from fusewright.loops.symbols import depends_on, moved, sizes_depend_on
from fusewright.system.forks import cached_property


@dataclass(frozen=True)
class OpenLoop:
    """The fields are the arguments of `control.loop`."""

    counter: Bounded
    carried: Sequence[Input]
    initial: Sequence[Node]
    following: Sequence[Node]
    checks: Sequence[Node]
    origins: Mapping[Node, str]
    outside: frozenset[Node]
    is_conditional: bool = False
    keeps_order: bool = True

    @staticmethod
    def of(node: Loop, operands: Sequence[Node]) -> OpenLoop:
        first = len(operands) - node.carried
        carried = [parameter(x.shape, x.dtype) for x in operands[first:]]
        block = opened(node, 0, [*operands[:first], *carried])
        parts = carried, operands[first:], block.results, block.checks, block.origins
        outside = frozenset(stored_nodes(operands[:first]))
        return OpenLoop(node.counter, *parts, outside, node.is_conditional, node.keeps_order)

    def close(self, is_parallel: bool = False) -> list[Node]:
        """The carried results, and then the checks."""
        block = Block(self.following, self.checks, self.origins)
        parts = self.counter, self.carried, self.initial, block, self.outside, self.is_conditional
        return loop(*parts, keeps_order=self.keeps_order, is_parallel=is_parallel)

    def finish(self, results: list[Node], width: int, is_parallel: bool = False) -> list[Node]:
        """Given the results of all whole groups of `width` rounds, runs those left over."""
        assert self.count is not None
        count, carried = maximum(self.count, 0), len(self.carried)
        if count % width == 0:
            return results
        left = counter(self.counter.number, count % width)
        rest = self.at_round(count // width * width + left, self.carried)
        last = replace(rest, counter=left, initial=results[:carried]).close(is_parallel)
        return [*last[:carried], *map(operator.or_, results[carried:], last[carried:])]

    @property
    def count(self) -> Size | None:
        return None if self.counter.most is None else self.counter.most + 1

    @property
    def surely_runs(self) -> bool:
        return not self.is_conditional and self.count is not None and at_most(1, self.count)

    @cached_property
    def is_uniform(self) -> bool:
        """Whether all rounds have the same shapes, and their inner loops the same counts."""
        return not any(sizes_depend_on(node, self.counter) for node in self.nodes)

    @property
    def roots(self) -> list[Node]:
        return [*self.following, *self.checks]

    @cached_property
    def nodes(self) -> list[Node]:
        """Those that a round computes, operands first."""
        found = topological(self.roots, self.outside)
        return [node for node in found if node not in self.outside and not isinstance(node, Input)]

    @property
    def largest_array(self) -> int:
        """About the elements of the largest array that it uses."""
        return max((estimate(x.size) for x in (*self.outside, *self.carried)), default=0)

    @cached_property
    def uses(self) -> Counter[Node]:
        return Counter([*self.roots, *(x for node in self.nodes for x in node.operands)])

    @cached_property
    def changing(self) -> set[Node]:
        """The nodes that may differ from round to round."""
        found: set[Node] = set(self.carried)
        for node in self.nodes:
            if not found.isdisjoint(node.operands) or depends_on(node, self.counter):
                found.add(node)
        return found

    def remapped(self, new: Mapping[Node, Node]) -> OpenLoop:
        """With the body that `new` has for this one."""
        following, checks = (
            [new.get(x, x) for x in side] for side in (self.following, self.checks)
        )
        origins = {new.get(node, node): text for node, text in self.origins.items()}
        return replace(self, following=following, checks=checks, origins=origins)

    def at_round(
        self, counter: Index, carried: Sequence[Node], known: Mapping[Node, Node] | None = None
    ) -> OpenLoop:
        """With a body that has these for the counter, the carried values and the `known` nodes.

        The loop must be uniform.
        """
        new: dict[Node, Node] = dict(zip(self.carried, carried, strict=True))
        new |= known or {}
        for node in (node for node in self.nodes if node not in new):
            new[node] = moved(node, [new.get(x, x) for x in node.operands], {self.counter: counter})
        return self.remapped(new)
