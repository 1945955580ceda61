"""What memory holds at each depth of a program's loops and branches.

A scope that is dropped has changed nothing around it, so a body can be read again.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from fusewright.frontends.numpy.graph_breaks import NothingToCompile
from fusewright.graph.control import Block, branch, versions, with_sizes
from fusewright.graph.index import Bounded, Size
from fusewright.graph.nodes import Constant, Input, Node, constant, parameter
from fusewright.graph.views import reshape

if TYPE_CHECKING:
    from fusewright.frontends.numpy.storage import Storage

_DEEPEST_NESTING = 32  # of remainders, which the compiler walks by recursion


class _Remainder(NamedTuple):
    """The rest of a body, which needs a symbol bound to `value`, or else `value` to be true."""

    symbol: Bounded | None
    value: Node
    known: list[Node]  # what has been computed before
    checks: int  # how many come before


class Scope:
    """`rounds` is about how often its body runs in one call."""

    def __init__(
        self, parent: Scope | None = None, facts: Sequence[Size] = (), rounds: int | None = None
    ) -> None:
        self.parent, self.is_loop = parent, rounds is not None
        self.rounds: int = (parent.rounds if parent else 1) * (rounds or 1)
        self.facts: list[Size] = [*(parent.facts if parent else ()), *facts]
        self.contents: dict[Storage, Node] = {}
        self.parameters: dict[Storage, Input] = {}  # what a loop's round finds in outer storages
        self.written: dict[Storage, None] = {}  # the outer storages that it changes
        self.outside: list[Node] = []
        self.checks: list[Node] = []
        self.bound: dict[Hashable, Size] = dict(parent.bound) if parent else {}
        # Storages of which a variable may be an alias, though it is modelled as a copy.
        self.locked: dict[Storage, int] = dict(parent.locked) if parent else {}
        self._remainders: list[_Remainder] = []

    def read(self, storage: Storage) -> Node:
        if storage not in self.contents:
            assert self.parent is not None, "a value has outlived its loop or branch"
            node = self.parent.read(storage)
            if self.is_loop and not storage.is_immutable:
                node = self.parameters[storage] = parameter(node.shape, node.dtype)
            else:
                self.outside.append(node)
            self.contents[storage] = node
        return self.contents[storage]

    def write(self, storage: Storage, node: Node) -> None:
        self.read(storage)
        self.contents[storage] = node
        if storage.scope is not self:
            self.written[storage] = None

    def depend_on(self, symbol: Bounded | None, value: Node) -> None:
        """What follows has `value` for the symbol. Without one, it runs only if `value` holds."""
        if len(self._remainders) >= _DEEPEST_NESTING:
            raise NothingToCompile("too many of its sizes depend on data")
        known = list(self.contents.values())
        self._remainders.append(_Remainder(symbol, value, known, len(self.checks)))

    def close(self, results: Sequence[Node], origins: Mapping[Node, str]) -> Block:
        results, checks = list(results), self.checks
        for symbol, value, known, earlier in reversed(self._remainders):
            outside = {*known, *self.outside}
            inner = [
                k
                for k, x in enumerate(results)
                if x not in outside and not isinstance(x, Input | Constant)
            ]
            block = Block([results[k] for k in inner], checks[earlier:], origins)
            if symbol is None:
                skipped = [_unchanged(results[k], outside) for k in inner]
                made = branch(value, block, skipped, outside)
            else:
                made = with_sizes({symbol: value}, block, outside)
            for k, node in zip(inner, made, strict=False):
                results[k] = node
            checks = [*checks[:earlier], *made[len(inner) :]]
        return Block(results, checks, origins)


def _unchanged(result: Node, outside: set[Node]) -> Node:
    """Any value would do, since the call fails, but an earlier version needs no memory."""
    base = next((x for x in versions(result) if x in outside or isinstance(x, Input)), None)
    return constant(0, result.dtype, result.shape) if base is None else reshape(base, result.shape)
