"""Schedules a chain: threads share out its blocks, and each runs the kernels of a block in turn."""

from __future__ import annotations

import textwrap
from collections.abc import Collection
from dataclasses import dataclass, replace

from fusewright.fuse.memory import Arena, allocate
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, leaves_of, maximum, minimum, substitute
from fusewright.kernel.axes import symbols
from fusewright.kernel.ir import Buffer, Invocation, Kernel, Program, Step
from fusewright.kernel.printing import format_kernel
from fusewright.llvm.processor import Processor
from fusewright.targets.cpu.schedule.chain.blocks import Chain
from fusewright.targets.cpu.schedule.contraction.model import ContractionSchedule
from fusewright.targets.cpu.schedule.contraction.solver import reuses_operands, solve_contraction
from fusewright.targets.cpu.schedule.model import Schedule
from fusewright.targets.cpu.schedule.solver import solve

Scheduled = tuple[Kernel, Schedule | ContractionSchedule]
_MOST_SHARES = 128


@dataclass(frozen=True)
class ChainSchedule:
    """`scratch` has room for an arena for each of `blocks`, which are runs of the chain's blocks.

    A thread uses the arena of the first that it is given, and never touches the others.
    """

    chain: Chain
    steps: tuple[Scheduled, ...]
    arena: Arena
    scratch: Buffer
    blocks: Size
    work: Size

    def __str__(self) -> str:
        where = ", ".join(f"{symbol} = {index}" for symbol, index in self.chain.bindings.items())
        kernels = "\n".join(f"{format_kernel(kernel)}\n{plan}" for kernel, plan in self.steps)
        heading = f"for {self.chain.number} < {self.chain.number.extent}, with {where}:"
        return f"{heading}\n{textwrap.indent(kernels, '  ')}"


StepSchedule = Schedule | ContractionSchedule | ChainSchedule


def solve_chain(
    step: Invocation, chain: Chain, processor: Processor
) -> list[tuple[Step, StepSchedule]]:
    """What is the same for all blocks, such as packed weights, comes before the chain."""
    loads = [load for kernel in chain.kernels for load in kernel.loads]
    moving = {x.buffer for x in loads if not leaves_of(x.offset).isdisjoint(chain.bindings)}
    invariant = set(step.reads).difference(moving, step.writes)
    before, steps = [], []
    for kernel, schedule in (
        pair for x in chain.kernels for pair in _solved(x, processor, invariant)
    ):
        is_copy = chain.own.union(step.writes).isdisjoint(kernel.writes)
        if (
            is_copy
            and invariant.issuperset(kernel.reads)
            and symbols(kernel).isdisjoint(chain.bindings)
        ):
            before.append((kernel, schedule))
        else:
            steps.append((kernel, schedule))
    kernels = tuple(kernel for kernel, _ in steps)
    local = {buffer for kernel in kernels for buffer in kernel.writes}.difference(step.writes)
    reads = tuple({b: None for kernel in kernels for b in kernel.reads if b not in local})
    arena = allocate(Program(reads, step.writes, kernels), [[k] for k in range(len(kernels))])

    def in_block(size: Size, number: Size) -> Size:
        return substitute(substitute(size, chain.bindings), {chain.number: number})

    count = chain.number.extent
    arena = replace(arena, size=maximum(in_block(arena.size, 0), in_block(arena.size, count - 1)))
    blocks = minimum(count, _MOST_SHARES)
    scratch = Buffer("blocks", DType.uint8, blocks * arena.size)
    work = count * in_block(sum(schedule.work for _, schedule in steps), 0)
    whole = replace(step, reads=reads, writes=(*step.writes, scratch))
    return [*before, (whole, ChainSchedule(chain, tuple(steps), arena, scratch, blocks, work))]


def _solved(kernel: Kernel, processor: Processor, invariant: Collection[Buffer]) -> list[Scheduled]:
    if not reuses_operands(kernel):
        return [(kernel, solve(kernel, processor))]
    before, kernel, schedule, after = solve_contraction(kernel, processor, invariant)
    copies, finishing = ([(x, solve(x, processor)) for x in side] for side in (before, after))
    return [*copies, (kernel, schedule), *finishing]
