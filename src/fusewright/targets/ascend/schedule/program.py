"""Schedules a program as launches. Cores cannot wait for each other within one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from fusewright.fuse.memory import Arena, allocate, phases
from fusewright.graph.index import Axis, Size, ceil_div, estimate, maximum, total
from fusewright.kernel.ir import Buffer, Invocation, Kernel, Program, Step
from fusewright.schedule.dim import Band, Tiles
from fusewright.schedule.halves import with_narrow_scratch
from fusewright.schedule.scans import split_scan
from fusewright.schedule.split import split_totals
from fusewright.schedule.tiling import longest
from fusewright.targets.ascend.schedule.cube import CubeProduct, cube_steps
from fusewright.targets.ascend.schedule.device import Device
from fusewright.targets.ascend.schedule.overrides import band, overridden
from fusewright.targets.ascend.schedule.solver import Schedule, Solver, is_large

_MOST_PASSES = 64  # a total is carried from pass to pass, and a long chain of additions drifts

Work = tuple[Step, Schedule | CubeProduct]


@dataclass(frozen=True)
class Launch:
    """Independent steps, whose tiles are dealt out in turn to `blocks` cores of one kind."""

    steps: tuple[Work, ...]
    blocks: int
    is_cube: bool

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(b for step, _ in self.steps for b in (*step.reads, *step.writes)))


@dataclass(frozen=True)
class ScheduledProgram:
    program: Program
    schedules: tuple[Schedule | CubeProduct, ...]  # one for each step
    launches: tuple[Launch, ...]
    workspace: Arena

    def bands(self, device: Device) -> list[Band]:
        return [
            band(Solver(step, device), schedule)
            if isinstance(step, Kernel) and isinstance(schedule, Schedule)
            else Band(())
            for step, schedule in zip(self.program.steps, self.schedules, strict=True)
        ]


def schedule_program(
    program: Program, device: Device, tiles: Mapping[int, Tiles]
) -> ScheduledProgram:
    """`tiles` replace the solver's own, by the number of a step in the scheduled program."""
    scheduled: list[Work] = []
    for whole in with_narrow_scratch(program).steps:
        assert isinstance(whole, Kernel), "legalise refuses all other steps"
        for step in cube_steps(whole, device) or [whole]:
            if isinstance(step, Kernel):
                scheduled += _spread(step, device)
            else:
                assert isinstance(step, Invocation) and isinstance(step.callee, CubeProduct)
                scheduled.append((step, step.callee))
    for number, wanted in tiles.items():
        kernel, _ = scheduled[number]
        assert isinstance(kernel, Kernel)
        scheduled[number] = kernel, overridden(Solver(kernel, device), wanted)
    return in_launches(program, scheduled, device)


def in_launches(program: Program, scheduled: list[Work], device: Device) -> ScheduledProgram:
    """The scheduled steps become the program's."""
    program = replace(program, steps=tuple(step for step, _ in scheduled))
    order = phases(program)
    launches = []
    for phase in order:
        for is_cube, cores in ((True, device.cube_cores), (False, device.cores)):
            works = map(scheduled.__getitem__, phase)
            if steps := tuple(x for x in works if isinstance(x[1], CubeProduct) == is_cube):
                count = total(schedule.tiles for _, schedule in steps)
                blocks = min(cores, count) if isinstance(count, int) else cores
                launches.append(Launch(steps, blocks, is_cube))
    schedules = tuple(schedule for _, schedule in scheduled)
    return ScheduledProgram(program, schedules, tuple(launches), allocate(program, order))


def _spread(kernel: Kernel, device: Device) -> Iterator[tuple[Kernel, Schedule]]:
    """Cuts a large reduction or scan into chunks, if it has too few tiles or too many passes."""
    schedule = Solver(kernel, device).best()
    cut = None if kernel.limits else _chunks(kernel, schedule, device)
    parts = cut and (split_scan(kernel, cut[1]) if kernel.is_scan else split_totals(kernel, *cut))
    if not cut or not parts:
        yield kernel, schedule
        return
    for number, part in enumerate(parts):
        # The second combines the chunks. A count from run-time sizes only looks as if it were long.
        if kernel.is_scan or (number < 2 and not isinstance(cut[1], int)):
            yield part, Solver(part, device).best()
        else:
            yield from _spread(part, device)


def _chunks(kernel: Kernel, schedule: Schedule, device: Device) -> tuple[Axis, Size] | None:
    """The axis to cut, and the length to cut it to."""
    for_cores = -(-device.cores // max(1, estimate(schedule.tiles)))
    unknown = [axis for axis in kernel.inner if not isinstance(axis.extent, int)]
    if unknown:  # the rows may be long, which matters if there are known to be few
        axis = longest(unknown)
        size = maximum(schedule.sizes[axis], ceil_div(axis.extent, for_cores))
        return (axis, size) if isinstance(schedule.tiles, int) and for_cores > 1 else None
    chunks = max(for_cores, 1 if kernel.is_scan else -(-schedule.passes // _MOST_PASSES))
    extents = {axis: estimate(axis.extent) for axis in kernel.inner if estimate(axis.extent) > 2}
    if chunks == 1 or not extents or not is_large(kernel, device):
        return None
    # Of the axes that are long enough, the one that the tile cuts up most already.
    axis = max(extents, key=lambda a: (min(extents[a], 2 * chunks), extents[a] / schedule.sizes[a]))
    length = -(-extents[axis] // chunks)
    if length * (chunks - 1) >= extents[axis]:  # rounding up has lost a chunk
        length -= 1
    return axis, max(length, 2)
