"""Emits one kernel or call, whatever its schedule, and tells which steps can share their code."""

from __future__ import annotations

from fusewright.graph.index import Expr
from fusewright.kernel.ir import BindStep, Buffer, IfStep, Invocation, Kernel, LoopStep, Nest, Step
from fusewright.kernel.printing import format_kernel
from fusewright.llvm.builder import Reg
from fusewright.targets.cpu.codegen.calls import emit_invocation
from fusewright.targets.cpu.codegen.contraction.loops import emit_contraction
from fusewright.targets.cpu.codegen.kernel import emit_kernel
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.schedule.contraction.model import ContractionSchedule
from fusewright.targets.cpu.schedule.model import Schedule
from fusewright.targets.cpu.schedule.scheduled import NestSchedule, StepSchedule

Share = tuple[Reg, Reg] | None


def emit_step(
    place: Place, step: Step, schedule: Schedule | ContractionSchedule, share: Share = None
) -> None:
    """Emits the blocks whose numbers lie in `share`, or all."""
    assert not isinstance(step, Nest)
    if isinstance(step, Invocation):
        emit_invocation(place, step, share)
    elif isinstance(schedule, ContractionSchedule):
        emit_contraction(place, step, schedule, share)
    else:
        emit_kernel(place, step, schedule, share)


def may_inline(schedule: StepSchedule) -> bool:
    """A contraction keeps a panel on the stack, and in one function those would add up."""
    return not isinstance(schedule, ContractionSchedule)


def buffers_of(step: Step) -> list[Buffer]:
    return list(dict.fromkeys((*step.reads, *step.writes)))


def step_key(step: Step, schedule: StepSchedule) -> str:
    """Equal for steps that differ only in their buffers, which can share their code."""
    names: dict[Buffer, str] = {}

    def name(item: object) -> str:
        if isinstance(item, Buffer):
            return names.setdefault(item, f"b{len(names)}:{item.dtype}")
        return item.key if isinstance(item, Expr) else str(item)

    def lines(step: Step, schedule: StepSchedule) -> list[str]:
        found = [*map(name, buffers_of(step)), str(schedule)]
        if isinstance(step, Invocation):
            return [f"call {id(step)}"]
        if isinstance(step, Kernel):
            found += [name(load.buffer.size) for load in step.loads if load.guarded]
            return [*found, format_kernel(step, name), *(axis.key for axis in step.axes)]
        assert isinstance(schedule, NestSchedule)
        found += [step.name, *map(name, (*step.symbols, *step.checks))]
        found += [name(step.condition)] if isinstance(step, LoopStep | IfStep) else []
        found += map(name, step.sizes.values()) if isinstance(step, BindStep) else []
        found += [name(buffer.size) for buffer in buffers_of(step)]
        for body in schedule.bodies:
            found += ["{", *(line for pair in body.pairs for line in lines(*pair))]
            found += [name(x.size) for inner in body.program.steps for x in inner.writes]
            found += [*map(name, body.program.checks), "}"]
        return found

    return "\n".join(lines(step, schedule))
