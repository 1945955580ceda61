"""Cuts a compilation into its kernels, each with the schedule that it has in the whole."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fusewright.fuse.memory import ALIGNMENT
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Port, Signature
from fusewright.kernel.ir import Buffer, Program, Step
from fusewright.reference.comparison import sizes_of
from fusewright.system.forks import cached_property
from fusewright.targets.pipeline import Compilation

_SIZES = Buffer("sizes", DType.uint8, 0)


@dataclass(frozen=True)
class Part:
    """One of the plan's steps, or several that the schedule interleaves, compiled alone.

    The compilation's inputs are the buffers that the part shares with the rest of the program,
    and then, if there are symbols, `_SIZES`: an empty array that has them as its dimensions.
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
    plan = compilation.plan
    # Whatever a scheduler makes of a step keeps its origins, so they can carry the step's number.
    steps = tuple(replace(step, origins=(str(k),)) for k, step in enumerate(plan.program.steps))
    numbered = compilation.assuming(plan=replace(plan, program=replace(plan.program, steps=steps)))
    program, runs = numbered.scheduled.program, _runs(numbered.scheduled.program.steps)
    users = Counter(buffer for _, run in runs for buffer in _touched(program.steps[run]))
    users.update((*program.inputs, *program.outputs, *program.checks))
    parts = []
    for numbers, run in runs:
        shared = tuple(buffer for buffer in _touched(program.steps[run]) if users[buffer] > 1)
        shared += (_SIZES,) if compilation.signature.sources else ()
        alone = Program(shared, (), program.steps[run], pieced=program.pieced)
        signature = _signature(alone, compilation.signature)
        own = numbered.assuming(signature=signature, scheduled=numbered.narrowed(alone, run))
        origins = {origin: None for k in numbers for origin in plan.program.steps[k].origins}
        parts.append(Part(numbers, tuple(origins), own))
    return parts


class Memory:
    """The buffers that parts pass to one another, by name. The inputs are copied."""

    def __init__(
        self, program: Program, inputs: Sequence[Array], sizes: Mapping[Symbol, int]
    ) -> None:
        self._sizes = sizes
        self._arrays: dict[str, Array] = {}
        for buffer, array in zip(program.inputs, inputs, strict=True):
            self[buffer][...] = np.ravel(array).view(buffer.dtype.numpy)

    def __getitem__(self, buffer: Buffer) -> Array:
        if buffer.name not in self._arrays:
            self._arrays[buffer.name] = aligned_zeros(*sizes_of((buffer.nbytes,), self._sizes))
        return self._arrays[buffer.name].view(buffer.dtype.numpy)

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


def _signature(program: Program, whole: Signature) -> Signature:
    ports = (
        Port(x.name, x.dtype.numpy, (0, *whole.sources) if x is _SIZES else (x.size,))
        for x in program.inputs
    )
    changed = {buffer for step in program.steps for buffer in step.writes}
    written = tuple(k for k, buffer in enumerate(program.inputs) if buffer in changed)
    return Signature(whole.name, tuple(ports), (), written)
