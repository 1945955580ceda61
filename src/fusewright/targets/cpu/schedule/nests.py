"""Schedules loops, branches and bindings around their scheduled bodies."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce

from fusewright.fuse.freeze import constant_buffers
from fusewright.fuse.memory import allocate, phases
from fusewright.graph.dtypes import DType
from fusewright.graph.index import (
    Atom,
    Size,
    estimate,
    maximum,
    minimum,
    stride,
    substitute,
    total,
    within,
)
from fusewright.graph.ranges import bounded_in, greatest, is_below
from fusewright.kernel.axes import symbols
from fusewright.kernel.ir import BindStep, Buffer, IfStep, Kernel, LoopStep, Nest, Step, cost
from fusewright.llvm.processor import LINE, Processor
from fusewright.targets.cpu.schedule.scheduled import NestSchedule, ScheduledProgram, ScheduledStep

_STACK_BYTES = 1024  # a buffer up to this size may end up in registers
_MOST_BLOCKS = 128
_MOST_FRAME_BYTES = 1 << 30  # of all blocks together; only those that a thread starts at are used
_FEWEST_ROUNDS = 16  # with fewer, large rounds are better shared out one after another
_LONG_NS = 2_000_000
_SMALLEST_HOISTED = 64  # points of a kernel


def is_on_stack(buffer: Buffer) -> bool:
    return isinstance(buffer.nbytes, int) and 0 < buffer.nbytes <= _STACK_BYTES


def shares_rounds(nest: Nest, processor: Processor) -> bool:
    """Whether threads take whole rounds, and not parts of each step in a round."""
    if not isinstance(nest, LoopStep) or not nest.is_parallel or nest.counter.most is None:
        return False
    rounds = nest.counter.most + 1
    if not isinstance(rounds, int) or rounds >= _FEWEST_ROUNDS:
        return True
    large = _FEWEST_ROUNDS * processor.parallel_ns
    return not any(
        (isinstance(step, LoopStep) and step.is_parallel and step.counter.hint > nest.counter.hint)
        or (isinstance(step, Kernel) and estimate(step.points) > large)
        for step in _steps(nest)
    )


def handover_ns(body: ScheduledProgram, processor: Processor) -> int:
    """What sharing out a body's large kernels adds, if one thread then works on their results.

    A boundary column takes a cache line from another core for each of its elements.
    """
    small, written = list[Kernel](), set[Buffer]()
    for phase in phases(body.program):
        work = total(body.schedules[k].work for k in phase)
        steps = [body.program.steps[k] for k in phase]
        if is_below(work, processor.parallel_ns):
            small += [step for step in steps if isinstance(step, Kernel)]
        else:
            written.update(buffer for step in steps for buffer in step.writes)
    lines = 0
    for kernel in small:
        for access in (x for x in kernel.accesses if x.buffer in written):
            is_dense = any(stride(access.offset, axis) in (1, -1) for axis in kernel.axes)
            step_bytes = access.buffer.dtype.itemsize if is_dense else LINE
            lines += estimate(kernel.points) * step_bytes // LINE
    return lines * processor.line_transfer_ns


def invariant_buffers(nest: Nest, constants: Collection[Buffer]) -> set[Buffer]:
    """What the nest reads alike each time, so that copies of it can be made beforehand."""
    loads = [load for kernel in _kernels(nest) for load in kernel.loads]
    moving = {load.buffer for load in loads if bounded_in(load.offset)}
    unchanged = set(nest.reads).difference(nest.writes)
    return (unchanged if isinstance(nest, LoopStep) else unchanged.intersection(constants)) - moving


def unproved_buffers(nest: Nest) -> set[Buffer]:
    """Those whose loads may stay in bounds only when the body really runs."""
    loads = [load for kernel in _kernels(nest) for load in kernel.loads if not load.guarded]
    return {x.buffer for x in loads if x.shift or not within(x.offset, x.buffer.size)}


def hoist(
    body: ScheduledProgram, invariant: Collection[Buffer], unproved: set[Buffer]
) -> tuple[list[ScheduledStep], ScheduledProgram]:
    """The steps that can run once, before the nest, and the body without them."""

    def can_run_early(step: Step) -> bool:
        if not isinstance(step, Kernel) or estimate(step.points) < _SMALLEST_HOISTED:
            return False
        sizes = [*symbols(step), *(buffer.size for buffer in step.writes)]
        return not bounded_in(*sizes) and unproved.isdisjoint(step.reads)

    constants = constant_buffers(body.program, invariant, can_run_early)
    early = [pair for pair in body.pairs if constants.issuperset(pair[0].writes)]
    late = [pair for pair in body.pairs if not constants.issuperset(pair[0].writes)]
    made = {buffer: None for step, _ in early for buffer in step.writes}
    program = replace(body.program, inputs=(*body.program.inputs, *made))
    return early, ScheduledProgram.of(program, late)


def schedule_nest(
    nest: Nest, bodies: Sequence[ScheduledProgram], is_shared: bool = False, is_ours: bool = False
) -> tuple[Nest, NestSchedule]:
    """A loop that `is_ours` stands for plain kernels, which never stop for a signal."""
    programs = tuple(body.program for body in bodies)
    arenas = tuple(allocate(program, phases(program), is_on_stack) for program in programs)
    frame = reduce(maximum, (arena.size for arena in arenas))
    round_work = reduce(_typically_greater, map(_work, bodies))
    work, is_long = _over_symbols(nest, round_work), False
    blocks: Size = 1
    frames: Size = 1
    if isinstance(nest, LoopStep):
        most = nest.counter.most
        rounds = maximum(most + 1, 0) if most is not None else 2 * nest.counter.hint
        work *= rounds
        is_long = not is_ours and (most is None or not is_below(rounds * round_work, _LONG_NS))
        if is_shared:
            limit = max(2, min(_MOST_BLOCKS, _MOST_FRAME_BYTES // max(1, estimate(frame))))
            blocks, frames = minimum(rounds, limit), minimum(greatest(rounds) or limit, limit)
    is_long |= any(isinstance(x, NestSchedule) and x.is_long for b in bodies for x in b.schedules)
    scratch = Buffer("frames", DType.uint8, frames * frame)
    reads = {buffer: None for x in programs for buffer in x.inputs if buffer not in nest.writes}
    used = {buffer for program in programs for step in program.steps for buffer in step.reads}
    reads = dict.fromkeys((*nest.reads, *(buffer for buffer in reads if buffer in used)))
    whole = replace(nest, bodies=programs, reads=(*reads,), writes=(*nest.writes, scratch))
    plan = NestSchedule(tuple(bodies), arenas, scratch, frame, round_work, work, blocks)
    return whole, replace(plan, is_shared=is_shared, is_ours=is_ours, is_long=is_long)


def join_branches(scheduled: ScheduledProgram) -> ScheduledProgram:
    """Independent branches on one size become one, so that their steps can share launches."""
    pairs, order = scheduled.pairs, phases(scheduled.program)
    joined: list[ScheduledStep] = []
    for phase in order:
        alike: dict[Size, list[tuple[IfStep, NestSchedule]]] = {}
        for step, schedule in map(pairs.__getitem__, phase):
            if isinstance(step, IfStep) and not isinstance(step.condition, Buffer):
                assert isinstance(schedule, NestSchedule)
                alike.setdefault(step.condition, []).append((step, schedule))
            else:
                joined.append((step, schedule))
        joined += [group[0] if len(group) == 1 else _joined(group) for group in alike.values()]
    return (
        scheduled if len(joined) == len(pairs) else ScheduledProgram.of(scheduled.program, joined)
    )


def _joined(branches: Sequence[tuple[IfStep, NestSchedule]]) -> ScheduledStep:
    steps = [step for step, _ in branches]
    bodies = []
    for side in zip(*(schedule.bodies for _, schedule in branches), strict=True):
        inputs = tuple({x: None for body in side for x in body.program.inputs})
        outputs = tuple({x: None for body in side for x in body.program.outputs})
        program = replace(side[0].program, inputs=inputs, outputs=outputs)
        bodies.append(ScheduledProgram.of(program, (pair for x in side for pair in x.pairs)))
    whole = replace(
        steps[0],
        reads=tuple({buffer: None for step in steps for buffer in step.reads}),
        writes=tuple(
            {x: None for step, own in branches for x in step.writes if x is not own.scratch}
        ),
        origins=tuple({origin: None for step in steps for origin in step.origins}),
    )
    return schedule_nest(whole, bodies, is_ours=True)


def _steps(nest: Nest) -> list[Step]:
    own = [step for body in nest.bodies for step in body.steps]
    return [*own, *(inner for step in own if isinstance(step, Nest) for inner in _steps(step))]


def _kernels(nest: Nest) -> list[Kernel]:
    return [step for step in _steps(nest) if isinstance(step, Kernel)]


def _work(body: ScheduledProgram) -> Size:
    """A kernel's own estimate rounds a few scalar instructions down to nothing."""
    kernels = [step for step in body.program.steps if isinstance(step, Kernel)]
    instructions = sum(cost(value) for kernel in kernels for value in kernel.values)
    return total(schedule.work for schedule in body.schedules) + 1 + instructions // 12


def _typically_greater(a: Size, b: Size) -> Size:
    return a if estimate(a) >= estimate(b) else b


def _over_symbols(nest: Nest, work: Size) -> Size:
    """The work of a typical run of a body."""
    values: dict[Atom, Size] = {symbol: symbol.hint for symbol in nest.symbols}
    if isinstance(nest, LoopStep) and nest.counter.most is not None:
        values[nest.counter] = maximum(nest.counter.most, 0) // 2
    elif isinstance(nest, BindStep):
        values |= {x: size for x, size in nest.sizes.items() if not isinstance(size, Buffer)}
    return substitute(work, values)
