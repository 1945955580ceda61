"""Schedules every step of a program for a CPU."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

from fusewright.fuse.memory import phases
from fusewright.kernel.ir import Buffer, Kernel, Program, Step
from fusewright.schedule.cpu.chain.blocks import Chain
from fusewright.schedule.cpu.chain.find import with_chains
from fusewright.schedule.cpu.chain.solver import StepSchedule, solve_chain
from fusewright.schedule.cpu.contraction.solver import reuses_operands, solve_contraction
from fusewright.schedule.cpu.model import Schedule
from fusewright.schedule.cpu.overrides import band
from fusewright.schedule.cpu.parallel import split_for_threads
from fusewright.schedule.cpu.solver import plain_schedule, solve
from fusewright.schedule.dim import Band, Tiles, fixed_band
from fusewright.schedule.machine import Processor
from fusewright.schedule.tiling import traffic


@dataclass(frozen=True)
class ScheduledProgram:
    """Long reductions have become several steps. There is a schedule for each step."""

    program: Program
    schedules: tuple[StepSchedule, ...]

    def bands(self) -> list[Band]:
        return [
            band(step, schedule)
            if isinstance(step, Kernel) and isinstance(schedule, Schedule)
            else fixed_band(step, "a contraction's tiles are chosen with its packing")
            for step, schedule in zip(self.program.steps, self.schedules, strict=True)
        ]


def schedule_program(
    program: Program,
    processor: Processor,
    plain: bool,
    constants: Collection[Buffer] = (),
    tiles: Mapping[int, Tiles] = MappingProxyType({}),
) -> ScheduledProgram:
    """Work on `constants` alone will be done once for all calls. `tiles` are by band."""

    def ordinary(kernels: list[Kernel], company: int = 0) -> None:
        for kernel in kernels:
            for part in split_for_threads(kernel, processor):
                pairs.append((part, solve(part, processor, company, tiles.get(len(pairs)))))

    pairs: list[tuple[Step, StepSchedule]] = []
    program = program if plain else with_chains(program, processor)
    moved = [traffic(step) if isinstance(step, Kernel) else 0 for step in program.steps]
    launched: dict[int, int] = {}
    for phase in phases(program):
        launched |= dict.fromkeys(phase, sum(moved[k] for k in phase))
    for number, step in enumerate(program.steps):
        if not isinstance(step, Kernel) and isinstance(step.callee, Chain):
            pairs += solve_chain(step, step.callee, processor)
        elif not isinstance(step, Kernel):
            pairs.append((step, Schedule((), ())))
        elif plain:
            pairs.append((step, plain_schedule(step)))
        elif reuses_operands(step):
            before, kernel, schedule, after = solve_contraction(step, processor, constants)
            ordinary(before)
            pairs.append((kernel, schedule))
            ordinary(after)
        else:
            ordinary([step], launched[number] - moved[number])
    steps = tuple(step for step, _ in pairs)
    return ScheduledProgram(replace(program, steps=steps), tuple(plan for _, plan in pairs))
