"""Schedules a program as launches. Cores cannot wait for each other within one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from fusewright.fuse.memory import Arena, allocate, phases
from fusewright.graph.index import estimate
from fusewright.kernel.ir import Buffer, Kernel, Program
from fusewright.schedule.dim import Band, Tiles
from fusewright.schedule.split import split_totals
from fusewright.targets.ascend.schedule.device import Device
from fusewright.targets.ascend.schedule.overrides import band, overridden
from fusewright.targets.ascend.schedule.solver import Schedule, Solver, is_large

_MOST_PASSES = 64  # a total is carried from pass to pass, and a long chain of additions drifts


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

    def bands(self, device: Device) -> list[Band]:
        steps = zip(self.program.steps, self.schedules, strict=True)
        return [band(Solver(k, device), schedule) for k, schedule in steps if isinstance(k, Kernel)]


def schedule_program(
    program: Program, device: Device, tiles: Mapping[int, Tiles]
) -> ScheduledProgram:
    """`tiles` replace the solver's own, by the number of a step in the scheduled program."""
    scheduled: list[tuple[Kernel, Schedule]] = []
    for step in program.steps:
        assert isinstance(step, Kernel)
        scheduled += _spread(step, device)
    for number, wanted in tiles.items():
        kernel, _ = scheduled[number]
        scheduled[number] = kernel, overridden(Solver(kernel, device), wanted)
    return in_launches(program, scheduled, device)


def in_launches(
    program: Program, scheduled: list[tuple[Kernel, Schedule]], device: Device
) -> ScheduledProgram:
    """The scheduled kernels become the program's steps."""
    program = replace(program, steps=tuple(kernel for kernel, _ in scheduled))
    order = phases(program)
    launches = []
    for phase in order:
        kernels = tuple(scheduled[number] for number in phase)
        count = sum(schedule.tiles for _, schedule in kernels)
        launches.append(Launch(kernels, min(device.cores, count)))
    schedules = tuple(schedule for _, schedule in scheduled)
    return ScheduledProgram(program, schedules, tuple(launches), allocate(program, order))


def _spread(kernel: Kernel, device: Device) -> Iterator[tuple[Kernel, Schedule]]:
    """Cuts a large reduction into chunks, if it has too few tiles or too many passes."""
    schedule = Solver(kernel, device).best()
    chunks = max(-(-device.cores // schedule.tiles), -(-schedule.passes // _MOST_PASSES))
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
