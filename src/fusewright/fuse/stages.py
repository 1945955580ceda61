"""Lowers a graph to stages: the simplest program that computes it, one store a kernel."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusewright.fuse.inline import At, Inliner
from fusewright.fuse.placement import is_interleaved, staged_nodes
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Axis, Index, Size, flatten, volume
from fusewright.graph.nodes import Call, Graph, Mosaic, Node, Reduce, Result, Scan, Scatter
from fusewright.graph.views import without_reshape
from fusewright.kernel.axes import merge_contiguous, split_divided
from fusewright.kernel.ir import Buffer, Invocation, Kernel, Program, Step, Store, Values


@dataclass(frozen=True)
class Stages:
    """No stage writes an input yet: `updates` pairs each with the buffer of its new value.

    All axes differ; `numbers` gives further ones. The writers of a `layered` buffer must keep
    their order, while those of any other write different parts of it.
    """

    program: Program
    updates: tuple[tuple[Buffer, Buffer], ...]
    layered: frozenset[Buffer]
    numbers: Iterator[int]
    computed: dict[int, list[Node]]  # by the number of a stage
    contents: dict[Buffer, Node]


def lower(graph: Graph, fuse: bool) -> Stages:
    return _Lowering(graph).run(fuse)


def copy_kernel(target: Buffer, source: Buffer, numbers: Iterator[int]) -> Kernel:
    axes = () if target.size == 1 else (Axis(next(numbers), target.size),)
    offset = axes[0] if axes else 0
    return Kernel(axes, (), (Store(target, offset, Values().load(source, offset)),))


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.numbers = itertools.count()
        self.buffers: dict[Node, Buffer] = {}
        self.steps: list[Step] = []
        self.layered: set[Buffer] = set()
        self.computed: dict[int, list[Node]] = {}

    def run(self, fuse: bool) -> Stages:
        graph, nodes = self.graph, self.graph.nodes()
        inputs = _named("in", graph.inputs)
        outputs, checks = _named("out", graph.outputs), _named("check", graph.checks)
        updates = _named("new", [value for _, value in graph.updates])
        self.buffers.update(zip(graph.inputs, inputs, strict=True))
        destinations: dict[Node, list[Buffer]] = {}
        for root, buffer in zip(graph.roots, (*checks, *outputs, *updates), strict=True):
            destinations.setdefault(without_reshape(root), []).append(buffer)

        def home(node: Node) -> Buffer:
            wanted = destinations.get(node)
            return (
                wanted.pop(0) if wanted else Buffer(f"t{len(self.buffers)}", node.dtype, node.size)
            )

        staged = staged_nodes(graph, nodes, fuse)
        results = {(n.operands[0], n.number): n for n in nodes if isinstance(n, Result)}
        for node in nodes:
            if isinstance(node, Call):
                made = [
                    results.get((node, k)) or Result(shape, dtype, (node,), k)
                    for k, (shape, dtype) in enumerate(node.results)
                ]
                for result in made:
                    self.buffers[result] = home(result)
                self._call(node, made)
            elif node in staged and node not in self.buffers:
                buffer = home(node)
                self._stage(node, buffer)
                self.buffers[node] = buffer
            for buffer in destinations.pop(node, ()):
                if buffer.size != 0:
                    self.steps.append(copy_kernel(buffer, self.buffers[node], self.numbers))
        targets = [self.buffers[target] for target, _ in graph.updates]
        program = Program(inputs, outputs, tuple(self.steps), checks)
        pairs = tuple(zip(targets, updates, strict=True))
        contents = {buffer: node for node, buffer in self.buffers.items()}
        roots = map(without_reshape, graph.roots)
        contents |= zip((*checks, *outputs, *updates), roots, strict=True)
        contents |= {target: contents[new] for target, new in pairs}
        layered = frozenset(self.layered)
        return Stages(program, pairs, layered, self.numbers, self.computed, contents)

    def _call(self, node: Call, results: Sequence[Node]) -> None:
        kept = len(node.operands) - node.carried
        writes = tuple(self.buffers[result] for result in results)
        for buffer, operand in zip(writes, node.operands[kept:], strict=False):
            if operand.size != 0:
                self._fill(buffer, operand)
            self.layered.add(buffer)
        reads = tuple(self.buffers[without_reshape(operand)] for operand in node.operands[:kept])
        reads += writes[: node.carried]
        origins = {self.graph.origins[x]: None for x in results if x in self.graph.origins}
        self.steps.append(Invocation(node.callee, reads, writes, tuple(origins)))

    def _stage(self, node: Node, buffer: Buffer) -> None:
        if node.size == 0:
            return
        if isinstance(node, Reduce | Scan):
            self._reduction(node, buffer)
        elif isinstance(node, Scatter):
            self._fill(buffer, node.operands[0])
            self._scatter(node, buffer)
            self.layered.add(buffer)
        elif isinstance(node, Mosaic) and not is_interleaved(node):
            for piece, placement in zip(node.operands, node.placements, strict=True):
                at = self._axes(piece.shape)
                moves = zip(placement.starts, at, placement.steps, strict=True)
                offset = flatten([start + i * step for start, i, step in moves], node.shape)
                self._fill(buffer, piece, at, offset)
            if node.is_layered:
                self.layered.add(buffer)
        else:
            self._fill(buffer, node)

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
        values, axis, after = inliner.values, node.axis, node.axis + indices.rank
        index = inliner.element(indices, at[axis:after])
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


def _named(stem: str, nodes: Sequence[Node]) -> tuple[Buffer, ...]:
    return tuple(Buffer(f"{stem}{k}", node.dtype, node.size) for k, node in enumerate(nodes))
