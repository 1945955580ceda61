"""What a plan tells of each kernel: its sources, operations, memory traffic and neighbours."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fusewright.explaining.model import Body, Boundary, Code, Kernel, Operation
from fusewright.explaining.outline import source
from fusewright.fuse.merge import Refusal
from fusewright.fuse.planner import Plan
from fusewright.graph.index import estimate
from fusewright.graph.nodes import (
    Call,
    Constant,
    Contract,
    Elementwise,
    Mosaic,
    Node,
    Reduce,
    Result,
    View,
)
from fusewright.graph.printing import printable
from fusewright.kernel import ir
from fusewright.kernel.axes import footprint
from fusewright.kernel.ir import BindStep, Buffer, IfStep, LoopStep, Nest, Step
from fusewright.kernel.printing import format_step, nest_headings
from fusewright.targets.pipeline import Compilation

_NOT_FUSED = "fusion is switched off"
_COPIED_BACK = "an input is overwritten only after all readers of its old value"
_NESTED = "fusion stops at a loop or a branch"
_KINDS = {LoopStep: "loop", IfStep: "branch", BindStep: "block"}

Traffic = list[tuple[Buffer, int]]


@dataclass(frozen=True, eq=False)
class Group:
    """The planned steps that run as one kernel, which may be the `same_as` an earlier one."""

    numbers: tuple[int, ...]
    schedule: str
    code: Code
    same_as: Group | None = None


@dataclass(frozen=True)
class PlanReader:
    """`labels` say more of some buffers than their names. A body's kernels are numbered from
    `first`, after the `prefix` that stands for its loop or branch."""

    plan: Plan
    origins: Mapping[Node, str]
    labels: Mapping[Buffer, str]
    line_of: Callable[[str], str]
    is_fusing: bool
    prefix: str = ""
    first: int = 0

    @staticmethod
    def of(compilation: Compilation, line_of: Callable[[str], str]) -> PlanReader:
        plan, ports = compilation.plan, compilation.signature.ports
        labels = {
            buffer: f"{buffer.name} ({printable(port.name)})"
            for buffer, port in zip(
                (*plan.program.inputs, *plan.program.outputs), ports, strict=True
            )
            if re.sub("put_?", "", port.name, count=1) != buffer.name  # "input_0" says no more
        }
        origins = compilation.simplified.origins
        return PlanReader(plan, origins, labels, line_of, compilation.options.fuse)

    def kernels(self, groups: Sequence[Group]) -> list[Kernel]:
        shared = self._shared(groups)
        touching: dict[str, list[Boundary]] = {self._name(group): [] for group in groups}
        for boundary in self._boundaries(groups):
            touching[boundary.writer].append(boundary)
            touching[boundary.reader].append(boundary)
        return [self._kernel(x, shared, touching[self._name(x)]) for x in groups]

    def traffic(self, groups: Sequence[Group]) -> list[Traffic]:
        shared = self._shared(groups)
        return [_traffic(self._steps(group), shared) for group in groups]

    def _kernel(self, group: Group, shared: set[Buffer], not_fused: list[Boundary]) -> Kernel:
        plan, steps = self.plan, self._steps(group)
        reads = {buffer for step in steps for buffer in step.reads if buffer in shared}
        writes = [buffer for step in steps for buffer in step.writes if buffer in shared]
        stored = [plan.contents[buffer] for buffer in writes if buffer in plan.contents]
        computed = [node for k in group.numbers for node in plan.computed[k]]
        # A call or a mosaic is not computed point by point, so only its buffer tells of it.
        whole = [x for x in stored if isinstance(x, Mosaic) or _is_called(x)]
        nodes = [x for x in dict.fromkeys(computed + whole) if not isinstance(x, Constant | View)]
        kept = sum(estimate(x.size) * x.dtype.itemsize for x in nodes if x not in stored)
        places = [origin for step in steps for origin in step.origins]
        places += [self.origins[x] for x in nodes if x in self.origins]
        return Kernel(
            self._name(group),
            [source(origin, self.line_of(origin)) for origin in dict.fromkeys(places)],
            _operations(nodes, self.origins),
            self._listed(reads),
            self._listed({*writes}),
            sum(count for _, count in _traffic(steps, shared)),
            2 * kept,
            not_fused,
            group.schedule,
            group.code,
            None,
            self._name(group.same_as) if group.same_as else "",
            [body for k in group.numbers for body in self._bodies(k, group.code)],
        )

    def _bodies(self, number: int, code: Code) -> Iterator[Body]:
        nest, first = self.plan.program.steps[number], 0
        if not isinstance(nest, Nest):
            return
        prefix = f"{self.prefix}{self.first + number}."
        for heading, (graph, plan) in zip(
            nest_headings(nest), self.plan.bodies[number], strict=True
        ):
            inner = replace(self, plan=plan, origins=graph.origins, prefix=prefix, first=first)
            groups = [Group((k,), format_step(x), code) for k, x in enumerate(plan.program.steps)]
            yield Body(heading, inner.kernels(groups))
            first += len(groups)

    def _steps(self, group: Group) -> list[Step]:
        return [self.plan.program.steps[k] for k in group.numbers]

    def _name(self, group: Group) -> str:
        kind = _KINDS.get(type(self._steps(group)[0]), "kernel")
        return f"{kind} {self.prefix}{'+'.join(str(self.first + k) for k in group.numbers)}"

    def _shared(self, groups: Sequence[Group]) -> set[Buffer]:
        """The buffers that pass between groups, or come from outside them."""
        program = self.plan.program
        owners = {k: group for group in groups for k in group.numbers}
        users: dict[Buffer, set[Group | None]] = {}
        for k, step in enumerate(program.steps):
            for buffer in (*step.reads, *step.writes):
                users.setdefault(buffer, set()).add(owners.get(k))
        passed = (buffer for buffer, own in users.items() if len(own) > 1)
        return {*passed, *program.inputs, *program.outputs, *program.checks}

    def _label(self, buffer: Buffer) -> str:
        return self.labels.get(buffer, buffer.name)

    def _listed(self, buffers: set[Buffer]) -> list[str]:
        """By kind, and then by number."""
        return [*map(self._label, sorted(buffers, key=lambda x: (x.name[0], len(x.name), x.name)))]

    def _boundaries(self, groups: Sequence[Group]) -> Iterator[Boundary]:
        written = {group: _touched(self._steps(group), "writes") for group in groups}
        counts = Counter(buffer for own in written.values() for buffer in own)
        writers: dict[Buffer, list[Group]] = {}
        for group in groups:
            reasons = {
                x: why.value for k in group.numbers for x, why in self.plan.refused[k].items()
            }
            for buffer in _touched(self._steps(group), "reads"):
                for writer in writers.get(buffer, ()):
                    reason = reasons.get(buffer) or self._never_tried(counts[buffer])
                    if any(isinstance(x, Nest) for x in self._steps(writer) + self._steps(group)):
                        reason = _NESTED
                    ends = self._name(writer), self._name(group)
                    yield Boundary(self._label(buffer), estimate(buffer.nbytes), *ends, reason)
            for buffer in written[group]:
                # Of an array that is changed again and again, only the last version is shown.
                earlier = writers.get(buffer, []) if buffer in self.plan.program.pieced else []
                writers[buffer] = [*earlier, group]

    def _never_tried(self, writers: int) -> str:
        """Why the planner has not even tried to fuse across a buffer."""
        if not self.is_fusing:
            return _NOT_FUSED
        return Refusal.PIECES.value if writers > 1 else _COPIED_BACK


def _touched(steps: Sequence[Step], how: str) -> list[Buffer]:
    return list(dict.fromkeys(buffer for step in steps for buffer in getattr(step, how)))


def _traffic(steps: Sequence[Step], shared: set[Buffer]) -> Traffic:
    """The bytes that must be read from each shared buffer, and those that must be written."""
    return [
        (buffer, min(count, estimate(buffer.nbytes)))
        for side in _accessed(steps)
        for buffer, count in side.items()
        if buffer in shared
    ]


def _accessed(steps: Sequence[Step], times: int = 1) -> tuple[Counter[Buffer], Counter[Buffer]]:
    """The bytes read and the bytes written by running the steps so many times, by buffer."""
    read, written = Counter[Buffer](), Counter[Buffer]()
    for step in steps:
        if isinstance(step, ir.Kernel):
            for side, accesses in ((read, step.loads), (written, step.stores)):
                for access in accesses:
                    side[access.buffer] += times * footprint(access)
        elif isinstance(step, Nest):
            # A counter's hint is its value halfway through.
            rounds = 2 * step.counter.hint + 1 if isinstance(step, LoopStep) else 1
            inner = _accessed([x for body in step.bodies for x in body.steps], times * rounds)
            read, written = read + inner[0], written + inner[1]
        else:
            read.update({buffer: estimate(buffer.nbytes) for buffer in step.reads})
            written.update({buffer: estimate(buffer.nbytes) for buffer in step.writes})
    return read, written


def _is_called(node: Node) -> bool:
    return isinstance(node, Result) and isinstance(node.source, Call)


def _operations(nodes: Sequence[Node], origins: Mapping[Node, str]) -> list[Operation]:
    places = {node: k for k, node in enumerate(nodes)}
    return [
        Operation(
            _name(node),
            f"{node.dtype}{list(node.shape)}",
            printable(origins.get(node, "")),
            sorted({places[x] for x in map(_viewed, node.operands) if x in places}),
        )
        for node in nodes
    ]


def _viewed(node: Node) -> Node:
    while isinstance(node, View):
        node = node.operands[0]
    return node


def _name(node: Node) -> str:
    match node:
        case Elementwise():
            return node.primitive
        case Result(operands=(Call() as call,)):
            return printable(call.callee.name)
        case Reduce() if not isinstance(node, Contract):
            return f"reduce {node.reducer}"
    return type(node).__name__.lower()
