"""Cuts a compilation into its kernels, each with the schedule that it has in the whole."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fusewright.compiler.frozen import FrozenCompilation
from fusewright.fuse.memory import ALIGNMENT
from fusewright.fuse.planner import Plan
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Port, Signature
from fusewright.kernel.ir import Buffer, Program, Step
from fusewright.reference.comparison import sizes_of
from fusewright.system.forks import cached_property
from fusewright.targets.cpu.schedule.scheduled import ScheduledProgram
from fusewright.targets.pipeline import Compilation

SIZES = Buffer("sizes", DType.uint8, 0)
_ONCE = -1  # stands for the number of a step, in the work that is done once


@dataclass(frozen=True)
class Part:
    """One of the plan's steps, or several that the schedule interleaves, compiled alone.

    The compilation's inputs are the buffers that the part shares with the rest of the program,
    and then, if there are symbols, `SIZES`: an empty array that has them as its dimensions.
    """

    numbers: tuple[int, ...]
    origins: tuple[str, ...]
    compilation: Compilation

    @property
    def name(self) -> str:
        return f"kernel {'+'.join(map(str, self.numbers))}"

    @property
    def program(self) -> Program:
        return self.compilation.scheduled.program

    @property
    def reads(self) -> list[Buffer]:
        return [x for x in self.program.inputs if any(x in s.reads for s in self.program.steps)]

    @property
    def writes(self) -> list[Buffer]:
        return [self.program.inputs[k] for k in self.compilation.signature.written]

    @cached_property
    def kernel(self) -> Any:
        return self.compilation.load(self.compilation.artefact())


def parts_of(compilation: Compilation) -> list[Part]:
    """In the order in which they run."""
    return _cut(_numbered(compilation), compilation.plan)


def recurring_parts(compilation: Compilation) -> tuple[Part | None, list[Part]]:
    """The work on frozen inputs that is done only once, if any, and the parts of each call."""
    numbered = _numbered(compilation)
    if not isinstance(numbered, FrozenCompilation):
        return None, _cut(numbered, compilation.plan)
    once, always = (half.scheduled.pairs for half in numbered.halves())
    early = [(replace(step, origins=(str(_ONCE),)), schedule) for step, schedule in once]
    scheduled = ScheduledProgram.of(numbered.scheduled.program, [*early, *always])
    parts = _cut(numbered.assuming(scheduled=scheduled), compilation.plan)
    return (parts[0], parts[1:]) if once else (None, parts)


def _numbered(compilation: Compilation) -> Compilation:
    """Whatever a scheduler makes of a step keeps its origins, so they can carry its number."""
    plan = compilation.plan
    steps = tuple(replace(step, origins=(str(k),)) for k, step in enumerate(plan.program.steps))
    return compilation.assuming(plan=replace(plan, program=replace(plan.program, steps=steps)))


def _cut(numbered: Compilation, plan: Plan) -> list[Part]:
    program, runs = numbered.scheduled.program, _runs(numbered.scheduled.program.steps)
    users = Counter(buffer for _, run in runs for buffer in _touched(program.steps[run]))
    users.update((*program.inputs, *program.outputs, *program.checks))
    parts = []
    for numbers, run in runs:
        shared = tuple(buffer for buffer in _touched(program.steps[run]) if users[buffer] > 1)
        shared += (SIZES,) if numbered.signature.sources else ()
        alone = Program(shared, (), program.steps[run], pieced=program.pieced)
        signature = signature_of(alone, numbered.signature)
        own = numbered.assuming(signature=signature, scheduled=numbered.narrowed(alone, run))
        origins = {origin: None for k in numbers for origin in plan.program.steps[k].origins}
        parts.append(Part(numbers, tuple(origins), own))
    return parts


class Memory:
    """The buffers that parts pass to one another. The inputs are copied."""

    def __init__(
        self, program: Program, inputs: Sequence[Array], sizes: Mapping[Symbol, int]
    ) -> None:
        self._sizes = sizes
        self._arrays: dict[Buffer, Array] = {}
        for buffer, array in zip(program.inputs, inputs, strict=True):
            self[buffer][...] = np.ravel(array).view(buffer.dtype.numpy)

    def __getitem__(self, buffer: Buffer) -> Array:
        if buffer not in self._arrays:
            self._arrays[buffer] = aligned_zeros(self.nbytes(buffer))
        return self._arrays[buffer].view(buffer.dtype.numpy)

    def nbytes(self, buffer: Buffer) -> int:
        return sizes_of((buffer.nbytes,), self._sizes)[0]

    def call_of(self, part: Part) -> Callable[[], object]:
        pairs = zip(part.program.inputs, part.compilation.signature.inputs, strict=True)
        arrays = [self[buffer].reshape(sizes_of(port.shape, self._sizes)) for buffer, port in pairs]
        return partial(part.kernel, *arrays)


def aligned_zeros(count: int) -> Array:
    """Bytes that are aligned as scratch memory is, in pages of their own."""
    block = np.full(count + ALIGNMENT, 0, np.uint8)
    return block[-block.ctypes.data % ALIGNMENT :][:count]


def _runs(steps: Sequence[Step]) -> list[tuple[tuple[int, ...], slice]]:
    """The shortest stretches of scheduled steps that hold all the work of some planned ones."""
    last = {origin: k for k, step in enumerate(steps) for origin in step.origins}
    runs, start, end = [], 0, 0
    for k, step in enumerate(steps):
        end = max(end, *(last[origin] for origin in step.origins))
        if k == end:
            numbers = {int(origin) for member in steps[start : k + 1] for origin in member.origins}
            runs.append((tuple(sorted(numbers)), slice(start, k + 1)))
            start = k + 1
    return runs


def _touched(steps: Iterable[Step]) -> list[Buffer]:
    return list({buffer: None for step in steps for buffer in (*step.reads, *step.writes)})


def signature_of(program: Program, whole: Signature) -> Signature:
    ports = (
        Port(x.name, x.dtype.numpy, (0, *whole.sources) if x is SIZES else (x.size,))
        for x in program.inputs
    )
    changed = {buffer for step in program.steps for buffer in step.writes}
    written = tuple(k for k, buffer in enumerate(program.inputs) if buffer in changed)
    return Signature(whole.name, tuple(ports), (), written)
