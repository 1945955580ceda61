"""Decides where a loop, a branch or a binding runs.

Either one thread runs all of it, kernels included, or one thread for each round if the rounds are
independent. Or else the host runs it, and launches the steps of its bodies as it does any others.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from fusewright.fuse.memory import allocate
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, estimate, maximum, minimum, volume
from fusewright.graph.ranges import bounded_in, greatest
from fusewright.kernel.ir import (
    BindStep,
    Buffer,
    IfStep,
    Kernel,
    LoopStep,
    Nest,
    Step,
    Store,
    Values,
    cost,
)
from fusewright.targets.cuda.schedule.model import Gpu, HostedNest, ScheduledProgram, ThreadedNest

# Rough figures in cycles, which only have to tell a few scalars from a whole array.
_INSTRUCTION, _ACCESS = 4, 30
_LAUNCH, _READ_BACK = 10_000, 30_000
_STACK_BYTES = 512  # a buffer up to this size is a thread's own, and may end up in registers
_MOST_FRAME_BYTES = 1 << 28  # of all threads together


def is_on_stack(buffer: Buffer) -> bool:
    return isinstance(buffer.nbytes, int) and buffer.nbytes <= _STACK_BYTES


def steps_within(step: Step) -> Iterator[Step]:
    """The step, and those of its bodies at all depths."""
    yield step
    for body in step.bodies if isinstance(step, Nest) else ():
        for inner in body.steps:
            yield from steps_within(inner)


def suits_threads(nest: Nest, gpu: Gpu) -> bool:
    """Whether threads can run it, and would be faster than the host's launches."""
    return _threaded_cycles(nest, gpu) <= _hosted_cycles(nest, gpu)


def threaded(nest: Nest) -> ThreadedNest:
    loops = _shared_loops(nest)
    offsets: dict[Buffer, Size] = {}
    frame = _place_scratch(nest, 0, offsets)
    threads = volume(map(rounds_of, loops))
    if frame != 0:
        limit = maximum(1, _MOST_FRAME_BYTES // maximum(1, frame))
        most = greatest(threads)
        threads = limit if most is None else minimum(most, limit)
    frames = Buffer("frames", DType.uint8, threads * frame)
    step = replace(nest, writes=(*nest.writes, frames)) if frame != 0 else nest
    return ThreadedNest(step, loops, threads, frames, frame, offsets)


def hosted(nest: Nest, bodies: Sequence[ScheduledProgram]) -> HostedNest:
    frames = Buffer("frames", DType.uint8, reduce(maximum, (body.arena.size for body in bodies)))
    programs = tuple(body.program for body in bodies)
    step = replace(nest, bodies=programs, writes=(*nest.writes, frames))
    return HostedNest(step, tuple(bodies), frames)


def clearing_checks(nest: Nest) -> list[Kernel]:
    """Threads only ever set the nest's checks, so a kernel clears them first."""
    false = Values().const(DType.bool, False)
    stores = tuple(Store(check, 0, false) for check in nest.checks)
    return [Kernel((), (), stores, origins=nest.origins)] if stores else []


def checks_of(nest: Nest, number: int) -> dict[Buffer, Buffer]:
    """For each check of a body, the nest's check that it stands for."""
    first = sum(len(earlier.checks) for earlier in nest.bodies[:number])
    return dict(zip(nest.bodies[number].checks, nest.checks[first:], strict=False))


def rounds_of(loop: LoopStep) -> Size:
    assert loop.counter.most is not None
    return maximum(loop.counter.most + 1, 0)


def _shared_loops(nest: Nest) -> tuple[LoopStep, ...]:
    """The outermost loops whose rounds are independent, and together form a grid."""
    loops: list[LoopStep] = []
    step: Step = nest
    while isinstance(step, LoopStep) and step.is_parallel and step.condition is None:
        if any(outer.counter in bounded_in(rounds_of(step)) for outer in loops):
            break
        loops.append(step)
        (body,) = step.bodies
        if len(body.steps) != 1 or not {*body.steps[0].writes} <= {*body.inputs, *body.outputs}:
            break
        step = body.steps[0]
    return tuple(loops)


def _place_scratch(nest: Nest, start: Size, offsets: dict[Buffer, Size]) -> Size:
    """Places the larger scratch buffers of all bodies from `start` on. Returns where they end."""
    ends = [start]
    for body in nest.bodies:
        arena = allocate(body, [[k] for k in range(len(body.steps))], is_on_stack)
        offsets.update({buffer: start + offset for buffer, offset in arena.offsets.items()})
        ends.append(end := start + arena.size)
        ends += [_place_scratch(x, end, offsets) for x in body.steps if isinstance(x, Nest)]
    return reduce(maximum, ends)


def _typical_rounds(nest: Nest) -> int:
    if not isinstance(nest, LoopStep):
        return 1
    is_counted = nest.counter.most is not None
    return max(1, estimate(rounds_of(nest)) if is_counted else 2 * nest.counter.hint)


def _serial_cycles(step: Step) -> float:
    """On one thread."""
    if isinstance(step, Kernel):
        each = _INSTRUCTION * sum(map(cost, step.values)) + _ACCESS * len(step.accesses)
        return max(1, estimate(step.points)) * each
    if not isinstance(step, Nest):
        return float("inf")
    return _typical_rounds(step) * max(sum(map(_serial_cycles, x.steps)) for x in step.bodies)


def _threaded_cycles(nest: Nest, gpu: Gpu) -> float:
    threads = estimate(volume(map(rounds_of, _shared_loops(nest))))
    return _LAUNCH + _serial_cycles(nest) / max(1, min(threads, gpu.resident_threads))


def _hosted_cycles(nest: Nest, gpu: Gpu) -> float:
    def cycles(step: Step) -> float:
        if isinstance(step, Nest):
            return min(_threaded_cycles(step, gpu), _hosted_cycles(step, gpu))
        return _LAUNCH + _serial_cycles(step) / gpu.resident_threads * isinstance(step, Kernel)

    controls: list[Buffer | Size | None] = []
    if isinstance(nest, BindStep):
        controls += nest.sizes.values()
    elif isinstance(nest, IfStep | LoopStep):
        controls.append(nest.condition)
    waits = sum(isinstance(control, Buffer) for control in controls)
    each = max(sum(map(cycles, x.steps)) + _READ_BACK * len(x.checks) for x in nest.bodies)
    return _typical_rounds(nest) * (each + _READ_BACK * waits)
