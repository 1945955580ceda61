"""Emits one step of a program, whatever its schedule."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from fusewright.kernel.ir import Buffer, Kernel, Step
from fusewright.kernel.printing import format_kernel
from fusewright.llvm.builder import I8, Reg
from fusewright.targets.cpu.codegen.calls import emit_invocation
from fusewright.targets.cpu.codegen.contraction.loops import emit_contraction
from fusewright.targets.cpu.codegen.kernel import emit_kernel
from fusewright.targets.cpu.codegen.outline import outlined
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.schedule.chain.solver import ChainSchedule, Scheduled, StepSchedule
from fusewright.targets.cpu.schedule.contraction.model import ContractionSchedule

Share = tuple[Reg, Reg] | None


def emit_step(place: Place, step: Step, schedule: StepSchedule, share: Share = None) -> None:
    """Emits the blocks whose numbers lie in `share`, or all."""
    if isinstance(schedule, ChainSchedule):
        _emit_chain(place, schedule, share)
    elif not isinstance(step, Kernel):
        emit_invocation(place, step, share)
    elif isinstance(schedule, ContractionSchedule):
        emit_contraction(place, step, schedule, share)
    else:
        emit_kernel(place, step, schedule, share)


def step_key(step: Step, schedule: StepSchedule) -> str:
    """Equal for steps that differ only in their buffers, which can share their code."""
    if isinstance(schedule, ChainSchedule):
        chain, arena = schedule.chain, schedule.arena
        where = repr((chain.number.key, chain.bindings, [*arena.offsets.values()], arena.size))
        return where + _kernels_key(schedule.steps, [*buffers_of(step), *arena.offsets])
    if isinstance(step, Kernel):
        return _kernels_key([(step, schedule)], buffers_of(step))
    return f"call {id(step)}"


def may_inline(schedule: StepSchedule) -> bool:
    """A contraction keeps a panel on the stack, and in one function those would add up."""
    return not isinstance(schedule, ContractionSchedule)


def buffers_of(step: Step) -> list[Buffer]:
    return list(dict.fromkeys((*step.reads, *step.writes)))


def _kernels_key(kernels: Sequence[Scheduled], buffers: Sequence[Buffer]) -> str:
    names = {buffer: f"b{k}:{buffer.dtype}" for k, buffer in enumerate(buffers)}
    lines = []
    for kernel, schedule in kernels:
        lines += [format_kernel(kernel, names.__getitem__), str(schedule)]
        lines += [str(load.buffer.size) for load in kernel.loads if load.guarded]
        lines += [axis.key for axis in kernel.axes]
    return "\n".join(lines)


def _emit_chain(place: Place, schedule: ChainSchedule, share: Share) -> None:
    chain, arena = schedule.chain, schedule.arena
    count, runs = place.index(chain.number.extent), place.index(schedule.blocks)
    first, last = share or (place.index(0), runs)
    start = place.pointers[schedule.scratch].offset(I8, first * place.index(arena.size))
    ends = ((end * count).binary("udiv", runs.intrinsic("smax", 1)) for end in (first, last))
    with place.fn.loop(*ends) as number:
        numbered = place.at(chain.number, number)
        known = {symbol: numbered.index(index) for symbol, index in chain.bindings.items()}
        block = replace(place, bound={**place.bound, **known})
        own = {buffer: start.offset(I8, block.index(at)) for buffer, at in arena.offsets.items()}
        block = replace(block, pointers={**place.pointers, **own})
        for kernel, plan in schedule.steps:
            outlined(block, kernel, functools.partial(emit_step, step=kernel, schedule=plan))
