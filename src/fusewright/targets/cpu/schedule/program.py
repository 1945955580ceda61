"""Schedules every step of a program for a CPU."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import MappingProxyType

from fusewright.fuse.memory import phases
from fusewright.kernel.ir import Buffer, Kernel, Program, Step
from fusewright.llvm.processor import Processor
from fusewright.schedule.dim import Band, Tiles
from fusewright.schedule.tiling import traffic
from fusewright.targets.cpu.schedule.chain.blocks import Chain
from fusewright.targets.cpu.schedule.chain.find import with_chains
from fusewright.targets.cpu.schedule.chain.solver import StepSchedule, solve_chain
from fusewright.targets.cpu.schedule.contraction.few_rows import forms
from fusewright.targets.cpu.schedule.contraction.solver import (
    contraction_band,
    reuses_operands,
    solve_contraction,
)
from fusewright.targets.cpu.schedule.overrides import band
from fusewright.targets.cpu.schedule.parallel import split_for_threads
from fusewright.targets.cpu.schedule.solver import call_schedule, plain_schedule, solve


@dataclass(frozen=True)
class ScheduledProgram:
    """Long reductions have become several steps. There is a schedule for each step."""

    program: Program
    schedules: tuple[StepSchedule, ...]
    bands: tuple[Callable[[], Band], ...] = ()  # worked out only on request


def schedule_program(
    program: Program,
    processor: Processor,
    plain: bool,
    constants: Collection[Buffer] = (),
    tiles: Mapping[int, Tiles] = MappingProxyType({}),
) -> ScheduledProgram:
    """Work on `constants` alone will be done once for all calls. `tiles` are by band."""

    def attendants(kernels: list[Kernel]) -> list[tuple[Step, StepSchedule]]:
        parts = [part for kernel in kernels for part in split_for_threads(kernel, processor)]
        return [(part, solve(part, processor)) for part in parts]

    pairs: list[tuple[Step, StepSchedule]] = []
    bands: list[Callable[[], Band]] = []
    program = program if plain else with_chains(program, processor)
    moved = [traffic(step) if isinstance(step, Kernel) else 0 for step in program.steps]
    launched: dict[int, int] = {}
    for phase in phases(program):
        launched |= dict.fromkeys(phase, sum(moved[k] for k in phase))
    for number, step in enumerate(program.steps):
        if not isinstance(step, Kernel) and isinstance(step.callee, Chain):
            pairs += solve_chain(step, step.callee, processor)
            bands.append(partial(Band, ()))
        elif not isinstance(step, Kernel):
            pairs.append((step, call_schedule(step)))
            bands.append(partial(Band, ()))
        elif plain:
            pairs.append((step, plain_schedule(step)))
        elif reuses_operands(step):
            asked = tiles.get(len(bands))
            for form in [step] if asked else forms(step, processor, constants):
                before, tiled, plan, after = solve_contraction(form, processor, constants, asked)
                pairs += [*attendants(before), (tiled, plan), *attendants(after)]
            bands.append(partial(contraction_band, step, processor, constants))
        else:
            company = launched[number] - moved[number]
            for part in split_for_threads(step, processor):
                solved = solve(part, processor, company, tiles.get(len(bands)))
                pairs.append((part, solved))
                bands.append(partial(band, part, solved, processor))
    steps = tuple(step for step, _ in pairs)
    schedules = tuple(plan for _, plan in pairs)
    return ScheduledProgram(replace(program, steps=steps), schedules, tuple(bands))
