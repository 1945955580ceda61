"""Runs independent rounds of a loop side by side: each value gets a first axis, a lane a round.

An array that the rounds change in place stays one array, which all lanes share. Where lanes would
take different paths, all take every path, and a mask says whose results count.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace

from fusewright.graph.control import (
    Bind,
    Block,
    If,
    Loop,
    Nested,
    alternatives,
    branch,
    is_body_check,
    opened,
    stored_nodes,
    versions,
    with_sizes,
)
from fusewright.graph.dtypes import DType
from fusewright.graph.index import (
    Atom,
    Bounded,
    Index,
    Size,
    bind,
    coordinates,
    flatten,
    substitute,
)
from fusewright.graph.nodes import (
    Call,
    Gather,
    Iota,
    Node,
    Result,
    Scatter,
    View,
    broadcast_to,
    parameter,
    topological,
    view,
    where,
    with_operands,
)
from fusewright.graph.reductions import reduce, scatter
from fusewright.graph.views import (
    Write,
    as_write,
    overwrite,
    reshape,
    take,
)
from fusewright.loops.open_loop import OpenLoop
from fusewright.loops.symbols import (
    depends_on,
    holds,
    inner_nodes,
    is_always_inside,
    positions_of,
    step_of,
)
from fusewright.operators.batching import with_batch
from fusewright.operators.shapes import merge_axes, move_axis


class LanesDifferError(Exception):
    """The rounds differ in a way that lanes cannot."""


class Lanes:
    """Lane p does the round `first + p`. `new` has what stands for each node of the loop."""

    def __init__(self, counter: Bounded, first: Size, count: Size) -> None:
        self.counter, self.first, self.count = counter, first, count
        self.new: dict[Node, Node] = {}
        self.varying: set[Node] = set()  # the old nodes whose new ones have the axis of lanes
        self.shared: set[Node] = set()  # the versions of the arrays that all lanes change
        self.origins: dict[Node, str] = {}
        self._results: dict[Node, list[tuple[Node, bool]]] = {}

    def share(self, first: Node, last: Node, array: Node) -> None:
        """The versions from `first` to `last` are one array, which starts as `array`."""
        self.new[first] = array
        self.shared.update(versions(last))

    def spread(self, node: Node) -> Node:
        """With the axis of lanes, even if they agree."""
        made = self.new.get(node, node)
        return made if node in self.varying else broadcast_to(made, (self.count, *node.shape))

    def failed(self, check: Node, mask: Node | None = None) -> Node:
        """Whether the check fails in any lane."""
        parts = alternatives(check)
        found = [self.new[part] for part in parts if is_body_check(part)]
        if own := [self.spread(part) for part in parts if not is_body_check(part)]:
            fails = functools.reduce(operator.or_, own)
            found.append(_any(fails if mask is None else fails & mask))
        return functools.reduce(operator.or_, found)

    def run(
        self, nodes: Sequence[Node], origins: dict[Node, str], mask: Node | None = None
    ) -> None:
        for node in nodes:
            if isinstance(node, Nested):
                self._results[node] = self._nested(node, mask)
                continue
            if isinstance(node, Result) and node.source in self._results:
                self.new[node], is_varying = self._results[node.source][node.number]
            elif node in self.shared:
                self.new[node], is_varying = self._change(node, mask), False
            else:
                is_varying = self._varies(node)
                self.new[node] = self._compute(node) if is_varying else self._uniform(node)
            if is_varying:
                self.varying.add(node)
            if node in origins:
                self.origins[self.new[node]] = origins[node]

    def _varies(self, node: Node) -> bool:
        return not self.varying.isdisjoint(node.operands) or depends_on(node, self.counter)

    def _uniform(self, node: Node) -> Node:
        if isinstance(node, Call):
            raise LanesDifferError
        return with_operands(node, (self.new.get(x, x) for x in node.operands))

    def _in_lanes(self, node: Node, indices: Sequence[Index]) -> tuple[Index, list[Index]]:
        """The lane's coordinate, and the indices in the coordinates of the node's new shape."""
        lane, *at = coordinates((self.count, *node.shape))
        values: dict[Atom, Index] = {self.counter: self.first + lane}
        values |= bind(coordinates(node.shape), at).items()
        return lane, [substitute(index, values) for index in indices]

    def _compute(self, node: Node) -> Node:
        shape = (self.count, *node.shape)
        if isinstance(node, Iota):
            return replace(node, shape=shape, index=self._in_lanes(node, [node.index])[1][0])
        if isinstance(node, View):
            (source,), (lane, position) = node.operands, self._in_lanes(node, node.position)
            return view(
                self.new.get(source, source), shape, [lane] * (source in self.varying) + position
            )
        if isinstance(node, Call) or holds(positions_of(node), self.counter):
            raise LanesDifferError
        if isinstance(node, Gather) and not self.varying.issuperset(node.operands):
            source, indices = (self.new.get(x, x) for x in node.operands)
            if node.operands[0] in self.varying:
                return take(source, indices, node.axis + 1)
            return move_axis(take(source, indices, node.axis), node.axis, 0)
        return with_batch(node, tuple(map(self.spread, node.operands)), self.count)

    def _change(self, node: Node, mask: Node | None) -> Node:
        base = self.new[node.operands[0]]
        if write := as_write(node):
            return self._write(base, write, mask)
        assert isinstance(node, Scatter)
        indices, updates = map(self.spread, node.operands[1:])
        if mask is not None:
            indices = where(_widened(mask, indices), indices, -1)
        axis, updates = node.axis, move_axis(updates, 0, node.axis)
        if node.is_elementwise:
            indices, updates = (merge_axes(x, axis) for x in (move_axis(indices, 0, axis), updates))
        return scatter(node.reducer, base, indices, updates, axis, node.is_elementwise)

    def _write(self, base: Node, write: Write, mask: Node | None) -> Node:
        value = self.spread(write.value)
        counter: Atom = self.counter
        _, position = self._in_lanes(write.value, write.position)
        if mask is not None:
            value = where(_widened(mask, value), value, view(base, value.shape, position))
        moving = [axis for axis, start in enumerate(write.starts) if holds([start], counter)]
        if len(moving) == 1:
            (axis,) = moving
            start, length = write.starts[axis], write.value.shape[axis]
            step = step_of(start, counter)
            is_tiled = step == length and write.steps[axis] == 1
            if is_tiled or (isinstance(step, int) and step != 0 and length == 1):
                starts, steps = list(write.starts), list(write.steps)
                starts[axis] = substitute(start, {counter: self.first})
                steps[axis] = step if isinstance(step, int) and not is_tiled else 1
                return overwrite(base, merge_axes(move_axis(value, 0, axis), axis), starts, steps)
        if write.value.size != 1:
            raise LanesDifferError
        offsets = Iota(value.shape, DType.int64, (), flatten(position, base.shape))
        return reshape(scatter(None, reshape(base, [base.size]), offsets, value, 0), base.shape)

    def _nested(self, node: Nested, mask: Node | None) -> list[tuple[Node, bool]]:
        """Each result, and whether it has the axis of lanes."""
        first = len(node.arguments) - node.carried
        initial = node.arguments[first:]
        shared = [k for k in range(node.carried) if self._is_shared(node, k)]
        if not shared and not self._varies(node) and mask is None:
            made = self._uniform(node)
            return [(Result(*kind, (made,), k), False) for k, kind in enumerate(node.results)]
        if isinstance(node, Loop):
            results = self._loop(OpenLoop.of(node, node.arguments), shared, mask)
        elif self.varying.isdisjoint(node.controls):
            results = self._together(node, initial, shared, mask)
        elif isinstance(node, If):
            results = self._both(node, initial, shared, mask)
        else:
            raise LanesDifferError
        return [(x, k not in shared and k < node.first_check) for k, x in enumerate(results)]

    def _is_shared(self, node: Nested, number: int) -> bool:
        results = (x for x in self.shared if isinstance(x, Result))
        return any(x.source is node and x.number == number for x in results)

    def _body(self, node: Nested, number: int, arrays: dict[int, Node], mask: Node | None) -> Block:
        """A body of a branch or a binding. `arrays` are the shared ones that it carries."""
        arguments, first = list(node.arguments), len(node.arguments) - node.carried
        for k in arrays:
            arguments[first + k] = parameter(arguments[first + k].shape, arguments[first + k].dtype)
        block = opened(node, number, arguments)
        for k, array in arrays.items():
            self.share(arguments[first + k], block.results[k], array)
        stop = stored_nodes(arguments)
        found = topological([*block.results, *block.checks], stop)
        self.run([x for x in found if x not in stop and x not in self.new], {**block.origins}, mask)
        results = [
            self.new[x] if k in arrays else self.spread(x) for k, x in enumerate(block.results)
        ]
        return Block(results, [self.failed(x, mask) for x in block.checks], self.origins)

    def _around(self, nodes: Sequence[Node], mask: Node | None) -> list[Node]:
        """The new nodes that a body may read."""
        return [self.new.get(x, x) for x in stored_nodes(nodes)] + ([mask] if mask else [])

    def _together(
        self, node: Nested, initial: Sequence[Node], shared: list[int], mask: Node | None
    ) -> list[Node]:
        """All lanes take the same branch, or bind the same sizes."""
        arrays = {k: self.new[initial[k]] for k in shared}
        blocks = [self._body(node, k, arrays, mask) for k in range(len(node.bodies))]
        controls, outside = (
            [self.new.get(x, x) for x in node.controls],
            self._around(node.arguments, mask),
        )
        if isinstance(node, Bind):
            return with_sizes(dict(zip(node.sizes, controls, strict=True)), blocks[0], outside)
        return branch(controls[0], blocks[0], blocks[1], outside)

    def _both(
        self, node: If, initial: Sequence[Node], shared: list[int], mask: Node | None
    ) -> list[Node]:
        _require_inside(node)
        holds = self.spread(node.controls[0])
        then_mask, else_mask = (x if mask is None else x & mask for x in (holds, ~holds))
        then = self._body(node, 0, {k: self.new[initial[k]] for k in shared}, then_mask)
        otherwise = self._body(node, 1, {k: then.results[k] for k in shared}, else_mask)
        pairs = enumerate(zip(then.results, otherwise.results, strict=True))
        results = [b if k in shared else where(_widened(holds, a), a, b) for k, (a, b) in pairs]
        return [*results, *then.checks, *otherwise.checks]

    def _loop(self, inner: OpenLoop, shared: list[int], mask: Node | None) -> list[Node]:
        """A loop with a condition goes on while that holds in any lane."""
        pairs = list(enumerate(inner.initial))
        initial = [self.new[x] if k in shared else self.spread(x) for k, x in pairs]
        carried = [parameter(x.shape, x.dtype) for x in initial]
        for k, own in enumerate(inner.carried):
            if k in shared:
                self.share(own, inner.following[k], carried[k])
            else:
                self.new[own] = carried[k]
                self.varying.add(own)
        outside, active = self._around([*inner.outside], mask), mask
        if inner.is_conditional:
            for node in inner.nodes:
                _require_inside(node)
            initial[0], active = initial[0] if mask is None else initial[0] & mask, carried[0]
        self.run([x for x in inner.nodes if x not in self.new], {**inner.origins}, active)
        following = [
            self.new[x] if k in shared else self.spread(x) for k, x in enumerate(inner.following)
        ]
        checks = [self.failed(check, active) for check in inner.checks]
        if inner.is_conditional and active is not None:
            following = [
                x if k in shared else where(_widened(active, x), x, carried[k])
                for k, x in enumerate(following)
            ]
            carried = [parameter((), DType.bool), *carried]
            initial, following = [_any(initial[0]), *initial], [_any(following[0]), *following]
        made = replace(inner, carried=carried, initial=initial, following=following, checks=checks)
        made = replace(made, origins=self.origins, outside=frozenset(outside))
        return made.close()[inner.is_conditional :]


def _require_inside(node: Node) -> None:
    """Lanes that are masked off compute too."""
    if not all(map(is_always_inside, inner_nodes(node))):
        raise LanesDifferError


def _any(flags: Node) -> Node:
    return reduce("max", flags, range(flags.rank))


def _widened(mask: Node, like: Node) -> Node:
    return reshape(mask, (*mask.shape, *[1] * (like.rank - 1)))
