"""Cuts a graph into kernels: lower it to stages, then merge them, largest saving first."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from fusewright.fuse.groups import Group
from fusewright.fuse.merge import Refusal, merge, reduces_columns
from fusewright.fuse.nests import nest_step
from fusewright.fuse.stages import Stages, lower
from fusewright.fuse.updates import place_updates
from fusewright.graph.control import Nested
from fusewright.graph.index import estimate
from fusewright.graph.nodes import Graph, Node
from fusewright.kernel.axes import footprint
from fusewright.kernel.ir import Buffer, Invocation, Kernel, Program, Step

# Kernels that only share an operand are merged if that saves a pass over at least this many bytes,
# and only the last few readers are asked, which keeps planning linear.
_SHARED_BYTES = 1024
_SIBLINGS = 3
_MOST_SIBLING_STREAMS = 12


@dataclass(frozen=True)
class Plan:
    """For each step, `refused` says why it was not fused with the writers of what it reads, and
    `computed` lists the nodes that it works out.

    `contents` is what a buffer holds once all its writers have run.
    """

    program: Program
    refused: list[dict[Buffer, Refusal]]
    computed: list[list[Node]]
    contents: dict[Buffer, Node]
    bodies: dict[int, list[tuple[Graph, Plan]]] = field(default_factory=dict)  # by step

    @property
    def refusals(self) -> dict[Buffer, Refusal]:
        """Why a buffer goes through memory between two steps."""
        return {buffer: why for refused in self.refused for buffer, why in refused.items()}


def plan(graph: Graph, fuse: bool = True, across: bool = True) -> Plan:
    """With `across`, a kernel may reduce over its rows as well as along them."""
    return _plan(lower(graph, fuse), graph, fuse, across, "")


def _plan(stages: Stages, graph: Graph, fuse: bool, across: bool, prefix: str) -> Plan:
    planner = _Planner(stages, across)
    if fuse:
        planner.merge_all()
    flat = planner.finish()
    numbers = itertools.count()

    def plan_body(step: int, body: Graph, around: Program) -> Program:
        own = f"{prefix}b{next(numbers)}."
        inner = _plan(lower(body, fuse, around, own), body, fuse, across, own)
        flat.bodies.setdefault(step, []).append((body, inner))
        return inner.program

    steps = tuple(
        nest_step(step, step.callee, partial(plan_body, k))
        if isinstance(step, Invocation) and isinstance(step.callee, Nested)
        else step
        for k, step in enumerate(flat.program.steps)
    )
    return replace(flat, program=replace(flat.program, steps=steps))


class _Planner:
    def __init__(self, stages: Stages, across: bool) -> None:
        self.stages, self.across = stages, across
        self.steps = stages.program.steps
        self.groups: list[Group] = []  # of each stage
        self.writers: dict[Buffer, list[int]] = {}
        self.producers: list[list[tuple[int, Buffer]]] = []  # the last writer of what each reads
        self.refusals: dict[tuple[int, Buffer], Refusal] = {}  # by the stage that reads
        readers: dict[Buffer, list[int]] = {}  # since the last write
        for number, step in enumerate(self.steps):
            changed = stages.layered.intersection(step.writes)
            awaited = [k for buffer in changed for k in readers.pop(buffer, ())]
            for buffer in (*step.reads, *changed):
                earlier = self.writers.get(buffer, [])
                awaited += earlier[-1:] if buffer in stages.layered else earlier
                readers.setdefault(buffer, []).append(number)
            self.groups.append(Group.of(step, number))
            self.groups[-1].wait_for(self.groups[k] for k in awaited)
            self.producers.append(
                [(self.writers[b][-1], b) for b in step.reads if b in self.writers]
            )
            for buffer in step.writes:
                self.writers.setdefault(buffer, []).append(number)
        self._check_first()

    def _check_first(self) -> None:
        """A failed check leaves the inputs alone, and starts no loop, unless it needs them."""
        program = self.stages.program
        checkers = [self.groups[k] for check in program.checks for k in self.writers[check]]
        inputs = set(program.inputs)
        for group in self.groups if checkers else ():
            if isinstance(group.first, Invocation) or not inputs.isdisjoint(group.writes):
                group.wait_for([other for other in checkers if not other.follows(group)])

    def merge_all(self) -> None:
        """Reductions over columns come second, to run across the rows of kernels that have some."""
        columns = {
            k
            for k, step in enumerate(self.steps)
            if isinstance(step, Kernel) and reduces_columns(step)
        }
        for held_back in (columns, set()) if columns else (columns,):
            readers: dict[Buffer, list[int]] = {}
            for number in range(len(self.steps)):
                if number not in held_back:
                    links = [x for x in self._links(number, readers) if x[0] not in held_back]
                    while any(self._try(number, other, buffer) for other, buffer in links):
                        pass

    def _links(self, number: int, readers: dict[Buffer, list[int]]) -> list[tuple[int, Buffer]]:
        """The earlier stages worth merging with, best first, and the buffer shared with each."""
        step = self.steps[number]
        producers = sorted(self.producers[number], key=lambda x: (-estimate(x[1].nbytes), -x[0]))
        if not isinstance(step, Kernel) or len(self.writers[step.writes[0]]) > 1:
            return producers
        siblings = []
        points = estimate(step.points)
        for load in step.loads:
            if footprint(load) >= max(_SHARED_BYTES, points * load.dtype.itemsize):
                earlier = readers.setdefault(load.buffer, [])
                siblings += [(other, load.buffer) for other in reversed(earlier[-_SIBLINGS:])]
                earlier.append(number)
        return producers + siblings

    def _try(self, number: int, other: int, shared: Buffer) -> bool:
        large, small = self.groups[other], self.groups[number]
        if large is small:
            return False
        if len(small.members) > len(large.members):
            large, small = small, large
        is_flow = other in self.writers.get(shared, ())
        flowing = (large.writes.keys() & small.reads) | (small.writes.keys() & large.reads)
        if not flowing and len(large.reads.keys() | small.reads) > _MOST_SIBLING_STREAMS:
            return False
        written, program = large.writes.keys() | small.writes, self.stages.program
        if any(len(self.writers[buffer]) > 1 for buffer in flowing - self.stages.layered):
            refusal: Refusal | None = Refusal.PIECES
        elif not (written.isdisjoint(program.checks) or written.isdisjoint(program.inputs)):
            refusal = Refusal.CHECK
        else:
            refusal = merge(large, small, shared, self.stages.numbers, self.across)
        if refusal is None:
            for member in small.members:
                self.groups[member.number] = large
        elif is_flow:
            self.refusals[number, shared] = refusal
        return refusal is None

    def finish(self) -> Plan:
        program, groups = self.stages.program, list(dict.fromkeys(self.groups))
        renamed = place_updates(self.stages, groups)
        passed = {b for group in groups for b in group.reads if b not in group.writes}
        passed.update(b for step in self.steps if not isinstance(step, Kernel) for b in step.reads)
        passed |= self.stages.layered
        is_read = passed.union(program.inputs, program.outputs, program.checks, renamed)
        kept = [group for group in _in_order(groups) if not is_read.isdisjoint(group.writes)]
        steps: list[Step] = [group.step(is_read, passed, renamed) for group in kept]
        computed = [
            [node for m in group.members for node in self.stages.computed.get(m.number, ())]
            for group in kept
        ]
        refused: dict[Group, dict[Buffer, Refusal]] = {group: {} for group in groups}
        for (number, buffer), why in self.refusals.items():
            if buffer in is_read:
                refused[self.groups[number]][renamed.get(buffer, buffer)] = why
        pieced = frozenset(b for b, writers in self.writers.items() if len(writers) > 1)
        program = replace(program, steps=tuple(steps), pieced=pieced - self.stages.layered)
        program = replace(program, replaced=frozenset(x for x, _ in self.stages.updates))
        return Plan(program, [refused[group] for group in kept], computed, self.stages.contents)


def _in_order(groups: list[Group]) -> Iterator[Group]:
    """Keeps to the program's own order where it can, which keeps values short-lived."""
    by_start = {group.start: group for group in groups}
    waiting = Counter({group: len(group.before) for group in groups})
    ready = sorted(group.start for group in groups if not group.before)
    while ready:
        group = by_start[heapq.heappop(ready)]
        yield group
        for later in group.after:
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, later.start)
    assert not any(waiting.values()), "the groups form a cycle"
