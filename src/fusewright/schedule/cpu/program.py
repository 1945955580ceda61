"""Schedules every step of a program for a CPU."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from fusewright.fuse.memory import phases
from fusewright.kernel.ir import Buffer, Kernel, Program, Step
from fusewright.schedule.cpu.contraction.model import ContractionSchedule
from fusewright.schedule.cpu.contraction.solver import reuses_operands, solve_contraction
from fusewright.schedule.cpu.model import Schedule
from fusewright.schedule.cpu.parallel import split_for_threads
from fusewright.schedule.cpu.solver import plain_schedule, solve
from fusewright.schedule.machine import Processor
from fusewright.schedule.tiling import traffic


@dataclass(frozen=True)
class ScheduledProgram:
    """Long reductions have become several steps. There is a schedule for each step."""

    program: Program
    schedules: tuple[Schedule | ContractionSchedule, ...]


def schedule_program(
    program: Program, processor: Processor, plain: bool, constants: Collection[Buffer] = ()
) -> ScheduledProgram:
    """Work on `constants` alone will be done once for all calls."""

    def ordinary(kernels: list[Kernel], company: int = 0) -> Iterator[tuple[Step, Schedule]]:
        for kernel in kernels:
            for part in split_for_threads(kernel, processor):
                yield part, solve(part, processor, company)

    pairs: list[tuple[Step, Schedule | ContractionSchedule]] = []
    moved = [traffic(step) if isinstance(step, Kernel) else 0 for step in program.steps]
    launched: dict[int, int] = {}
    for phase in phases(program):
        launched |= dict.fromkeys(phase, sum(moved[k] for k in phase))
    for number, step in enumerate(program.steps):
        if not isinstance(step, Kernel):
            pairs.append((step, Schedule((), ())))
        elif plain:
            pairs.append((step, plain_schedule(step)))
        elif reuses_operands(step):
            before, kernel, schedule, after = solve_contraction(step, processor, constants)
            pairs += [*ordinary(before), (kernel, schedule), *ordinary(after)]
        else:
            pairs += ordinary([step], launched[number] - moved[number])
    steps = tuple(step for step, _ in pairs)
    return ScheduledProgram(replace(program, steps=steps), tuple(plan for _, plan in pairs))
