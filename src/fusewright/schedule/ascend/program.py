"""Schedules a program as launches. Cores cannot wait for each other within one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusewright.fuse.memory import Arena, allocate, phases
from fusewright.graph.index import estimate
from fusewright.kernel.ir import Buffer, Kernel, Program
from fusewright.schedule.ascend.device import Device
from fusewright.schedule.ascend.solver import Schedule, Solver, is_large
from fusewright.schedule.split import split_totals


@dataclass(frozen=True)
class Launch:
    """Independent kernels. Their tiles are dealt out in turn to `blocks` cores."""

    kernels: tuple[tuple[Kernel, Schedule], ...]
    blocks: int

    @property
    def buffers(self) -> list[Buffer]:
        used = (b for kernel, _ in self.kernels for b in (*kernel.reads, *kernel.writes))
        return list(dict.fromkeys(used))


@dataclass(frozen=True)
class ScheduledProgram:
    program: Program
    schedules: tuple[Schedule, ...]  # one for each step
    launches: tuple[Launch, ...]
    workspace: Arena


def schedule_program(program: Program, device: Device) -> ScheduledProgram:
    scheduled = []
    for step in program.steps:
        assert isinstance(step, Kernel)
        scheduled += _spread(step, device)
    program = replace(program, steps=tuple(kernel for kernel, _ in scheduled))
    order = phases(program)
    launches = []
    for phase in order:
        kernels = tuple(scheduled[number] for number in phase)
        tiles = sum(schedule.tiles for _, schedule in kernels)
        launches.append(Launch(kernels, min(device.cores, tiles)))
    schedules = tuple(schedule for _, schedule in scheduled)
    return ScheduledProgram(program, schedules, tuple(launches), allocate(program, order))


def _spread(kernel: Kernel, device: Device) -> Iterator[tuple[Kernel, Schedule]]:
    """A large reduction with too few results for the cores is cut into chunks."""
    schedule = Solver(kernel, device).best()
    if kernel.inner and schedule.tiles < device.cores and is_large(kernel, device):
        chunks = -(-device.cores // schedule.tiles)
        axis = max(kernel.inner, key=lambda a: estimate(a.extent) / schedule.sizes[a])
        extent = estimate(axis.extent)
        size = -(-extent // chunks)
        size -= size * (chunks - 1) >= extent
        if not kernel.limits and size >= (1 if len(kernel.inner) > 1 else 2):
            for part in split_totals(kernel, axis, size):
                yield from _spread(part, device)
            return
    yield kernel, schedule
