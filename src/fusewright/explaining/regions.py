"""Works out the report on what a front end has compiled."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from fusewright.compiler.parts import Part, parts_of
from fusewright.explaining.measure import Stopwatch
from fusewright.explaining.model import (
    Boundary,
    Code,
    Flow,
    Kernel,
    Line,
    Measurement,
    Operation,
    Region,
)
from fusewright.explaining.outline import Outline, Subject, source
from fusewright.fuse.merge import Refusal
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
from fusewright.kernel.axes import footprint
from fusewright.kernel.ir import Buffer, Invocation, Nest
from fusewright.kernel.printing import format_program
from fusewright.targets.reproducer import reproducible

_NOT_FUSED = "fusion is switched off"
_COPIED_BACK = "an input is overwritten only after all readers of its old value"


def report_on(outline: Outline, stopwatch: Stopwatch | None) -> Flow:
    def region(subject: Subject) -> Region:
        compilation = subject.compilation
        with reproducible(compilation):
            stages = dict(compilation.stages()) if subject.shows_stages else {}
            return Region(_Kernels(subject).listed(stopwatch), stages | subject.more_stages)

    steps = [region(step) if isinstance(step, Subject) else step for step in outline.steps]
    lines = [
        Line(x.number, printable(x.text.rstrip().expandtabs()), x.how, printable(x.reason))
        for x in outline.listing
    ]
    return Flow(printable(outline.name), printable(outline.note), steps, lines)


class _Kernels:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.compilation = subject, subject.compilation
        self.plan, self.parts = self.compilation.plan, parts_of(self.compilation)
        program, ports = self.plan.program, self.compilation.signature.ports
        self.names = {b.name: b.name for part in self.parts for b in part.program.inputs}
        for buffer, port in zip((*program.inputs, *program.outputs), ports, strict=True):
            says_more = re.sub("put_?", "", port.name, count=1) != buffer.name  # than "in0" does
            label = f"{buffer.name} ({printable(port.name)})"
            self.names[buffer.name] = label if says_more else buffer.name

    def listed(self, stopwatch: Stopwatch | None) -> list[Kernel]:
        touching: dict[str, list[Boundary]] = {part.name: [] for part in self.parts}
        for boundary in self._boundaries():
            touching[boundary.writer].append(boundary)
            touching[boundary.reader].append(boundary)
        traffic = list(map(self._traffic, self.parts))
        times: Sequence[Measurement | None] = [None] * len(self.parts)
        if stopwatch:
            times = stopwatch.time(self.compilation, self.parts, traffic, self.subject.inputs)
        return [
            self._kernel(part, touching[part.name], sum(count for _, count in moved), measured)
            for part, moved, measured in zip(self.parts, traffic, times, strict=True)
        ]

    def _kernel(
        self, part: Part, not_fused: list[Boundary], moved: int, measured: Measurement | None
    ) -> Kernel:
        shared = {buffer.name for buffer in part.writes}
        written = [b for k in part.numbers for b in self.plan.program.steps[k].writes]
        stored = [self.plan.contents[buffer] for buffer in written if buffer.name in shared]
        computed = [node for k in part.numbers for node in self.plan.computed[k]]
        # A call or a mosaic is not computed point by point, so only its buffer tells of it.
        whole = [x for x in stored if isinstance(x, Result | Mosaic)]
        nodes = [x for x in dict.fromkeys(computed + whole) if not isinstance(x, Constant | View)]
        kept = sum(estimate(x.size) * x.dtype.itemsize for x in nodes if x not in stored)
        origins = self.compilation.simplified.origins
        places = dict.fromkeys([*part.origins, *(origins[x] for x in nodes if x in origins)])

        def generate() -> Iterator[tuple[str, str]]:
            with reproducible(self.compilation):
                yield from part.compilation.generated()

        return Kernel(
            part.name,
            [source(origin, self.subject.line_of(origin)) for origin in places],
            _operations(nodes, origins),
            self._named(part.reads),
            self._named(part.writes),
            moved,
            2 * kept,
            not_fused,
            format_program(part.program, part.compilation.schedule_note, titled=False),
            Code(generate),
            measured,
        )

    def _named(self, buffers: Sequence[Buffer]) -> list[str]:
        """By kind, and then by number."""
        names = [buffer.name for buffer in buffers]
        return [self.names[x] for x in sorted(names, key=lambda x: (x[0], len(x), x))]

    def _boundaries(self) -> Iterator[Boundary]:
        writes = Counter(buffer.name for part in self.parts for buffer in part.writes)
        writers: dict[str, list[Part]] = {}
        for part in self.parts:
            refused = (x for k in part.numbers for x in self.plan.refused[k].items())
            reasons = {buffer.name: why.value for buffer, why in refused}
            for buffer in part.reads:
                for writer in writers.get(buffer.name, ()):
                    reason = reasons.get(buffer.name) or self._never_tried(writes[buffer.name])
                    name, size = self.names[buffer.name], estimate(buffer.nbytes)
                    yield Boundary(name, size, writer.name, part.name, reason)
            for buffer in part.writes:
                writers.setdefault(buffer.name, []).append(part)

    def _never_tried(self, writers: int) -> str:
        """Why the planner has not even tried to fuse across a buffer."""
        if not self.compilation.options.fuse:
            return _NOT_FUSED
        return Refusal.PIECES.value if writers > 1 else _COPIED_BACK

    def _traffic(self, part: Part) -> list[tuple[Buffer, int]]:
        """The bytes that must be read from each buffer, and those that must be written to each."""
        shared = {buffer.name: buffer for buffer in part.program.inputs}
        read: dict[str, int] = {}
        written: dict[str, int] = {}
        for step in (self.plan.program.steps[k] for k in part.numbers):
            if isinstance(step, Invocation | Nest):
                read |= {buffer.name: estimate(buffer.nbytes) for buffer in step.reads}
                written |= {buffer.name: estimate(buffer.nbytes) for buffer in step.writes}
                continue
            for side, accesses in ((read, step.loads), (written, step.stores)):
                for access in accesses:
                    side[access.buffer.name] = side.get(access.buffer.name, 0) + footprint(access)
        return [
            (shared[name], min(count, estimate(shared[name].nbytes)))
            for name, count in (*read.items(), *written.items())
            if name in shared
        ]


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
