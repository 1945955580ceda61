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
    scheduled: list[tuple[Kernel, Schedule]] = []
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
    chunks = -(-device.cores // schedule.tiles)
    extents = {axis: estimate(axis.extent) for axis in kernel.inner if estimate(axis.extent) > 2}
    if chunks == 1 or not extents or kernel.limits or not is_large(kernel, device):
        yield kernel, schedule
        return
    # Of the axes that are long enough, the one that the tile cuts up most already.
    axis = max(extents, key=lambda a: (min(extents[a], 2 * chunks), extents[a] / schedule.sizes[a]))
    size = -(-extents[axis] // chunks)
    if size * (chunks - 1) >= extents[axis]:  # rounding up has lost a chunk
        size -= 1
    for part in split_totals(kernel, axis, max(size, 2)):
        yield from _spread(part, device)
