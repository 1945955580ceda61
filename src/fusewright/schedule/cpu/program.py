"""Schedules every step of a program for a CPU."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusewright.kernel.ir import Kernel, Program, Step
from fusewright.schedule.cpu.model import Schedule
from fusewright.schedule.cpu.parallel import split_for_threads
from fusewright.schedule.cpu.solver import plain_schedule, solve
from fusewright.schedule.machine import Processor


@dataclass(frozen=True)
class ScheduledProgram:
    """Long reductions have become several steps. There is a schedule for each step."""

    program: Program
    schedules: tuple[Schedule, ...]


def schedule_program(program: Program, processor: Processor, plain: bool) -> ScheduledProgram:
    steps: list[Step] = []
    schedules = []
    for step in program.steps:
        if not isinstance(step, Kernel):
            steps.append(step)
            schedules.append(Schedule((), ()))
            continue
        for kernel in [step] if plain else split_for_threads(step, processor):
            steps.append(kernel)
            schedules.append(plain_schedule(kernel) if plain else solve(kernel, processor))
    return ScheduledProgram(replace(program, steps=tuple(steps)), tuple(schedules))
