"""Lowers a graph to stages: the simplest program that computes it, one store a kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from fusewright.fuse.in_place import Order, order_for_writes
from fusewright.fuse.inline import At, Inliner
from fusewright.fuse.nests import split_checks
from fusewright.fuse.placement import is_interleaved, staged_nodes
from fusewright.fuse.saving import capture_parts, repeat_writes, save_broadcasts, save_wholes
from fusewright.graph.control import Nested, base_of
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Axis, Index, Size, flatten, volume
from fusewright.graph.nodes import (
    Call,
    Compound,
    Graph,
    Mosaic,
    Node,
    Reduce,
    Result,
    Scan,
    Scatter,
)
from fusewright.graph.views import without_reshape
from fusewright.kernel.axes import merge_contiguous, split_divided
from fusewright.kernel.ir import Buffer, Invocation, Kernel, Program, Step, Store, Values
from fusewright.kernel.overlap import can_overwrite


@dataclass(frozen=True)
class Stages:
    """`updates` pairs an input with the buffer of its new value, unless it is changed in place.

    All axes differ; `numbers` gives further ones. The readers and writers of a `layered` buffer
    must keep their order, while the writers of any other write different parts of it. A loop, a
    branch or a binding is still an `Invocation` of its node.
    """

    program: Program
    updates: tuple[tuple[Buffer, Buffer], ...]
    layered: frozenset[Buffer]
    numbers: Iterator[int]
    computed: dict[int, list[Node]]  # by the number of a stage
    contents: dict[Buffer, Node]


def lower(graph: Graph, fuse: bool, around: Program | None = None, prefix: str = "") -> Stages:
    """A body works on the inputs and outputs of `around`. Its own buffers' names have `prefix`."""
    return _Lowering(graph, prefix).run(fuse, around)


def copy_kernel(target: Buffer, source: Buffer, numbers: Iterator[int]) -> Kernel:
    axes = () if target.size == 1 else (Axis(next(numbers), target.size),)
    offset = axes[0] if axes else 0
    return Kernel(axes, (), (Store(target, offset, Values().load(source, offset)),))


class _Lowering:
    def __init__(self, graph: Graph, prefix: str) -> None:
        self.graph, self.prefix = graph, prefix
        self.numbers = itertools.count()
        self.buffers: dict[Node, Buffer] = {}
        self.steps: list[Step] = []
        self.layered: set[Buffer] = set()
        self.computed: dict[int, list[Node]] = {}
        self.saved: dict[Buffer, Node] = {}  # operands that a change in place reads from a copy
        self.destinations: dict[Node, list[Buffer]] = {}
        self.successors: dict[Node, Node] = {}  # the version that takes over each one's memory

    def run(self, fuse: bool, around: Program | None) -> Stages:
        listed = self._named("check", self.graph.checks)
        graph, numbers = split_checks(self.graph) if listed else (self.graph, [])
        graph, staged, (nodes, taken) = _ordered(graph, fuse, around is not None)
        self.graph, checks = graph, [listed[number] for number in numbers]
        inputs = around.inputs if around else self._named("in", graph.inputs)
        outputs = around.outputs if around else self._named("out", graph.outputs)
        self.buffers.update(zip(graph.inputs, inputs, strict=True))
        results = _results(nodes)
        for node, bases in taken.items():
            made = results.get(node, [node])
            self.successors |= {base: x for x in made for base in bases if base_of(x) is base}
        targets = [self.buffers[target] for target, _ in graph.updates]
        new = self._named("new", [value for _, value in graph.updates])
        updates = [
            self.buffers[target] if self._last(target) is without_reshape(value) else buffer
            for (target, value), buffer in zip(graph.updates, new, strict=True)
        ]
        in_place = set(targets)
        for root, buffer in zip(graph.roots, (*checks, *outputs, *updates), strict=True):
            if buffer not in in_place:
                self.destinations.setdefault(without_reshape(root), []).append(buffer)
        for node in nodes:
            if isinstance(node, Compound):
                self._call(node, results[node])
            elif node in staged and node not in self.buffers:
                buffer = self._home(node)
                self._stage(node, buffer)
                self.buffers[node] = buffer
            for buffer in self.destinations.pop(node, ()):
                if buffer.size != 0:
                    self.steps.append(copy_kernel(buffer, self.buffers[node], self.numbers))
        program = Program(inputs, outputs, tuple(self.steps), listed)
        pairs = tuple(pair for pair in zip(targets, updates, strict=True) if pair[0] is not pair[1])
        contents = self.saved | {buffer: node for node, buffer in self.buffers.items()}
        roots = map(without_reshape, graph.roots)
        contents |= zip((*checks, *outputs, *updates), roots, strict=True)
        contents |= {target: contents[new] for target, new in pairs}
        layered = frozenset(self.layered)
        return Stages(program, pairs, layered, self.numbers, self.computed, contents)

    def _named(self, stem: str, nodes: Sequence[Node]) -> tuple[Buffer, ...]:
        return tuple(
            Buffer(f"{self.prefix}{stem}{k}", x.dtype, x.size) for k, x in enumerate(nodes)
        )

    def _last(self, node: Node) -> Node:
        """The last version that lives in the node's memory."""
        while node in self.successors:
            node = self.successors[node]
        return node

    def _is_in_place(self, node: Node) -> bool:
        base = base_of(node)
        return base is not None and self.successors.get(base) is node

    def _home(self, node: Node) -> Buffer:
        if (base := base_of(node)) and self._is_in_place(node):
            return self.buffers[base]
        wanted = self.destinations.get(self._last(node))
        name = f"{self.prefix}t{len(self.buffers)}"
        return wanted.pop(0) if wanted else Buffer(name, node.dtype, node.size)

    def _start(self, node: Node, buffer: Buffer, base: Node) -> None:
        """Sees to it that the buffer of a changed version holds the old one."""
        if not self._is_in_place(node) and base.size != 0:
            self._fill(buffer, base)
        self.layered.add(buffer)

    def _call(self, node: Compound, results: Sequence[Node]) -> None:
        kept = len(node.operands) - node.carried
        for result in results:
            self.buffers[result] = self._home(result)
        writes = tuple(self.buffers[result] for result in results)
        for result, operand in zip(results, node.operands[kept:], strict=False):
            self._start(result, self.buffers[result], operand)
        reads = tuple(self.buffers[without_reshape(operand)] for operand in node.operands[:kept])
        reads += writes[: node.carried]
        origins = {self.graph.origins[x]: None for x in results if x in self.graph.origins}
        assert isinstance(node, Call | Nested)
        callee = node.callee if isinstance(node, Call) else node
        self.steps.append(Invocation(callee, reads, writes, tuple(origins)))

    def _stage(self, node: Node, buffer: Buffer) -> None:
        if node.size == 0:
            return
        if isinstance(node, Reduce | Scan):
            self._reduction(node, buffer)
        elif isinstance(node, Scatter):
            self._start(node, buffer, node.operands[0])
            self._change(buffer, node.operands[1:], partial(self._scatter, node, buffer))
        elif isinstance(node, Mosaic) and node.is_layered:
            self._start(node, buffer, node.operands[0])
            self._change(buffer, node.operands[1:], partial(self._piece, node, buffer, 1))
        elif isinstance(node, Mosaic) and not is_interleaved(node):
            for number in range(len(node.operands)):
                self._piece(node, buffer, number)
        else:
            self._fill(buffer, node)

    def _change(self, buffer: Buffer, operands: Sequence[Node], add: Callable[[], None]) -> None:
        """Adds a stage, after saving its operands if it would overwrite what it has yet to read."""
        add()
        stage = self.steps[-1]
        if isinstance(stage, Kernel) and not can_overwrite(stage, buffer):
            self.steps.pop()
            stored = dict(self.buffers)
            for k, operand in enumerate(operands):
                name = f"{self.prefix}t{len(self.buffers)}.{k}"
                stored[operand] = Buffer(name, operand.dtype, operand.size)
                self.saved[stored[operand]] = operand
                self._fill(stored[operand], operand)
            kept, self.buffers = self.buffers, stored
            add()
            self.buffers = kept

    def _piece(self, node: Mosaic, buffer: Buffer, number: int) -> None:
        piece, placement = node.operands[number], node.placements[number]
        at = self._axes(piece.shape)
        moves = zip(placement.starts, at, placement.steps, strict=True)
        offset = flatten([start + i * step for start, i, step in moves], node.shape)
        self._fill(buffer, piece, at, offset)

    def _axes(self, shape: Sequence[Size]) -> At:
        return tuple(0 if size == 1 else Axis(next(self.numbers), size) for size in shape)

    def _inliner(self) -> Inliner:
        return Inliner(self.buffers, self.graph.origins)

    def _add(self, inliner: Inliner, store: Store, at: At, reduced: Sequence[int] = ()) -> None:
        outer = [i for k, i in enumerate(at) if isinstance(i, Axis) and k not in reduced]
        inner = [i for k, i in enumerate(at) if isinstance(i, Axis) and k in reduced]
        kernel = Kernel(tuple(outer), tuple(inner), (store,), origins=tuple(inliner.origins))
        self.computed[len(self.steps)] = inliner.computed
        self.steps.append(merge_contiguous(split_divided(kernel, self.numbers), self.numbers))

    def _fill(self, buffer: Buffer, node: Node, at: At | None = None, offset: Index = 0) -> None:
        if at is None:
            at = self._axes(node.shape)
            offset = flatten(at, node.shape)
        inliner = self._inliner()
        self._add(inliner, Store(buffer, offset, inliner.rounded(node, at)), at)

    def _reduction(self, node: Reduce | Scan, buffer: Buffer) -> None:
        at, inliner = self._axes(node.operands[0].shape), self._inliner()
        operands = tuple(inliner.rounded(operand, at) for operand in node.operands)
        reduced = node.axes if isinstance(node, Reduce) else (node.axis,)
        inner = [i for k, i in enumerate(at) if isinstance(i, Axis) and k in reduced]
        if isinstance(node, Reduce):
            value = inliner.values.total(node.reducer, operands, inner)
        else:
            value = inliner.values.running(node.reducer, operands[0], inner)
        kept = [0 if size == 1 else i for i, size in zip(at, node.shape, strict=True)]
        inliner.note(node)
        self._add(inliner, Store(buffer, flatten(kept, node.shape), value), at, reduced)

    def _scatter(self, node: Scatter, buffer: Buffer) -> None:
        _, indices, updates = node.operands
        at, inliner = self._axes(updates.shape), self._inliner()
        values, axis = inliner.values, node.axis
        after = axis + (1 if node.is_elementwise else indices.rank)
        index = inliner.element(indices, at if node.is_elementwise else at[axis:after])
        # Read as unsigned, a negative index is too large as well.
        ends = (values.cast(v, DType.uint64) for v in (index, values.position(node.shape[axis])))
        store = Store(
            buffer,
            flatten((*at[:axis], 0, *at[after:]), node.shape),
            inliner.rounded(updates, at),
            node.reducer,
            shift=values.op("mul", index, values.position(volume(node.shape[axis + 1 :]))),
            condition=values.op("lt", *ends),
        )
        inliner.note(node)
        self._add(inliner, store, at)


def _ordered(graph: Graph, fuse: bool, is_body: bool) -> tuple[Graph, set[Node], Order]:
    """The graph with what must be saved of its inputs, the nodes to stage, and their order."""

    def attempt(graph: Graph, copies: set[Node]) -> tuple[Graph, set[Node], Order]:
        graph, saved = save_broadcasts(graph)
        nodes = graph.nodes()
        staged = staged_nodes(graph, nodes, fuse) | saved | copies
        return graph, staged, order_for_writes(graph, nodes, staged, is_body)

    graph = capture_parts(graph)
    best = attempt(graph, set())
    # An input that could not be changed in place may be, once it is saved or its writes repeated.
    saving, copies = save_wholes(graph, best[2].given_up)
    if copies and (other := attempt(saving, copies))[2].given_up >= {x.operands[0] for x in copies}:
        return other
    repeating = repeat_writes(graph, best[2].given_up)
    changed = {x for x, value in set(repeating.updates) - set(graph.updates)}
    if changed and (other := attempt(repeating, set()))[2].given_up >= changed:
        return other
    return best


def _results(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """All the results of each compound node, the unused ones too."""
    results: dict[Node, list[Node]] = {}
    for node in nodes:
        if isinstance(node, Compound):
            results[node] = [Result(*kind, (node,), k) for k, kind in enumerate(node.results)]
        elif isinstance(node, Result):
            results[node.source][node.number] = node
    return results
