"""Compiles for a CPU with inputs that never change, whose folding and packing is done once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, replace
from functools import partial

from fusewright.compiler.debugging.switches import checked, dump
from fusewright.compiler.repository import tilings
from fusewright.compiler.targets import graph_key
from fusewright.compiler.tuned import with_tilings
from fusewright.errors import GraphError
from fusewright.fuse.freeze import constant_buffers, split_constant
from fusewright.graph.index import estimate
from fusewright.graph.nodes import Graph
from fusewright.graph.signature import Port, Signature
from fusewright.kernel.ir import Buffer, Program
from fusewright.runtime.binary import Binary
from fusewright.runtime.cache import cached_later
from fusewright.runtime.kernel import Kernel
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.cpu.schedule.scheduled import ScheduledProgram, ScheduledStep
from fusewright.targets.options import Options
from fusewright.targets.reproducer import reproducible


def compile_frozen(
    graph: Graph, signature: Signature, options: Options, frozen: Collection[int]
) -> tuple[Kernel, Kernel]:
    """A kernel to call once, and one to call each time. `frozen` holds numbers of inputs.

    The first takes the frozen inputs in order, and gives flat arrays. The second takes all the
    inputs and then those arrays, and gives what the signature says.
    """
    return start_frozen(graph, signature, options, frozen)()


def start_frozen(
    graph: Graph, signature: Signature, options: Options, frozen: Collection[int]
) -> Callable[[], tuple[Kernel, Kernel]]:
    """Gives a function that waits for LLVM, and then gives what `compile_frozen` does."""
    numbers = sorted(set(frozen))
    for k in numbers:
        if k in signature.written or not isinstance(graph.inputs[k].size, int):
            name = signature.inputs[k].name
            raise GraphError(f"{name} cannot be frozen: it is written, or its shape varies")
    key = graph_key(graph, signature), numbers, options, CpuCompilation.machine(options)
    compilation = FrozenCompilation(graph, signature, options, frozen=tuple(numbers))
    start = partial(with_tilings, compilation)
    dump(start)
    with reproducible(compilation, "start_halves"):
        binaries = cached_later((key, tilings(options)), lambda: start().start_halves())

    def end() -> tuple[Kernel, Kernel]:
        once, always = binaries()
        return Kernel(once), checked(Kernel(always), start)

    return end


@dataclass(frozen=True)
class FrozenCompilation(CpuCompilation):
    frozen: tuple[int, ...] = ()

    @property
    def frozen_buffers(self) -> set[Buffer]:
        return {self.plan.program.inputs[k] for k in self.frozen}

    @property
    def constants(self) -> set[Buffer]:
        return constant_buffers(self.plan.program, self.frozen_buffers)

    def start_halves(self) -> Callable[[], tuple[Binary, Binary]]:
        once, always = (half.start() for half in self.halves())
        return lambda: (once(), always())

    def halves(self) -> tuple[CpuCompilation, CpuCompilation]:
        """What runs once and what runs on each call, each scheduled as it is in the whole."""
        scheduled, signature = self.scheduled, self.signature
        schedules = dict(zip(map(id, scheduled.program.steps), scheduled.schedules, strict=True))

        def half(part: Program, ports: Signature) -> CpuCompilation:
            own = ScheduledProgram(part, tuple(schedules[id(step)] for step in part.steps))
            return self.assuming(signature=ports, scheduled=own)

        once, always = split_constant(scheduled.program, self.frozen_buffers)
        passed = tuple(
            Port(f"constant{k}", buffer.dtype.numpy, (buffer.size,))
            for k, buffer in enumerate(once.outputs)
        )
        taken = tuple(signature.inputs[k] for k in self.frozen)
        return (
            half(once, Signature(f"{signature.name}_constants", taken, passed)),
            half(always, replace(signature, inputs=signature.inputs + passed)),
        )


def without_unread(
    half: CpuCompilation, weights: Container[int]
) -> tuple[CpuCompilation, list[int]]:
    """Drops those of the inputs numbered in `weights` that it never reads, and lists the others."""
    program, ports = half.scheduled.program, half.signature.inputs
    read = {buffer for step in program.steps for buffer in step.reads}
    kept = [k for k, buffer in enumerate(program.inputs) if k not in weights or buffer in read]
    lean = half.assuming(
        signature=replace(half.signature, inputs=tuple(ports[k] for k in kept)),
        scheduled=half.narrowed(
            replace(program, inputs=tuple(program.inputs[k] for k in kept)), slice(None)
        ),
    )
    return lean, [k for k in kept if k in weights]


def in_batches(once: CpuCompilation, batch_bytes: int) -> list[CpuCompilation]:
    """Programs that make its results in turn, so that the weights need not all be held at once."""
    program, results = once.scheduled.program, once.signature.results
    ends = itertools.accumulate(estimate(buffer.nbytes) for buffer in program.outputs)
    batches = []
    for _, group in itertools.groupby(enumerate(ends), lambda pair: pair[1] // batch_bytes):
        numbers = [k for k, _ in group]
        outputs = tuple(program.outputs[k] for k in numbers)
        needed, pairs = set(outputs), list[ScheduledStep]()
        for step, schedule in reversed(once.scheduled.pairs):
            if not needed.isdisjoint(step.writes):
                needed.update(step.reads)
                pairs.insert(0, (step, schedule))
        steps, schedules = zip(*pairs, strict=True)
        own = ScheduledProgram(replace(program, outputs=outputs, steps=steps), schedules)
        ports = replace(once.signature, results=tuple(results[k] for k in numbers))
        batches.append(once.assuming(signature=ports, scheduled=own))
    return batches
