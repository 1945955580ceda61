"""Emits a whole program as one launch with a fixed grid, which is all that MindSpore can run.

No host code surrounds such a kernel, so it does the host's work itself: it orders its phases,
copies inputs that overlap an assigned one, and ends the launch when a check fails.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, ceil_div, estimate, total
from fusewright.graph.signature import Port, Signature
from fusewright.kernel.ir import Buffer, Invocation
from fusewright.llvm.builder import I1, I64, Module, Reg, Type
from fusewright.targets.cuda.codegen import device
from fusewright.targets.cuda.codegen.abi import Launch, Launches
from fusewright.targets.cuda.codegen.block import Block, Share, Team, reduce_across
from fusewright.targets.cuda.codegen.calls import Abort
from fusewright.targets.cuda.codegen.program import Emitter, Geometry, emit_parts, emit_phase
from fusewright.targets.cuda.codegen.queue import QUEUE_BYTES, WorkQueue
from fusewright.targets.cuda.schedule.model import (
    MOST_BLOCKS,
    WARP,
    Part,
    ScheduledProgram,
    power_above,
)

_BLOCKS_PER_MULTIPROCESSOR = 8  # of 256 threads: all that can be resident
_COPIED = 16  # elements that each thread copies for one ticket


def emit_single_launch(
    scheduled: ScheduledProgram,
    signature: Signature,
    geometry: Geometry,
    name: str,
    multiprocessors: int,
) -> tuple[Module, Launches]:
    """The kernel takes a parameter for each input and for each result, echoes included. Then come
    the workspace if there is one, and the symbols."""
    scheduled = _aborting(scheduled)
    emitter = Emitter(scheduled, signature, geometry)
    parts = [part for phase in scheduled.phases for part in phase]
    counts = [total(part.blocks for part in phase) for phase in scheduled.phases]
    most = max([1, *map(estimate, counts)])
    resident = multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
    is_direct = len(counts) == 1 and not emitter.symbols and most <= MOST_BLOCKS
    blocks = most if is_direct else resident if emitter.symbols else min(most, resident)
    grid = geometry.grid or (blocks, 1, 1)

    overlaps = _Overlaps(emitter, scheduled)
    queue = [_reserve_queue(emitter)] if len(counts) > 1 else []
    positions = iter(range(len(signature.ports)))
    slots = *signature.inputs, *signature.results
    # An echo's parameter is not used, so any word will do for it.
    parameters = [next(positions) if isinstance(x, Port) else emitter.workspace for x in slots]
    parameters += [*[emitter.workspace] * (emitter.arena.size != 0), *emitter.size_slots]
    with emitter.kernel(name, parameters, parts, [*queue, *overlaps.buffers]) as given:
        block = overlaps.resolved(given, prod(grid))
        if queue:
            with _queue(block, queue[0], counts, prod(grid)).tickets() as ticket:
                emit_parts(block, parts, ticket)
        elif parts:
            emit_phase(block, parts, None if is_direct and not geometry.grid else grid)
    launch = Launch(name, grid, geometry.block, tuple(parameters))
    return emitter.module, emitter.launches([launch])


def _aborting(scheduled: ScheduledProgram) -> ScheduledProgram:
    """With a step for each check, which ends the launch if that fails."""
    program = scheduled.program
    aborts = [Invocation(Abort(), (check,), ()) for check in program.checks]
    parts = (*scheduled.parts, *((Part(step),) for step in aborts))
    return ScheduledProgram(replace(program, steps=(*program.steps, *aborts)), parts)


def _reserve_queue(emitter: Emitter) -> Buffer:
    return emitter.reserve(Buffer("queue", DType.uint8, QUEUE_BYTES))


def _queue(block: Block, state: Buffer, counts: Sequence[Size], blocks: int) -> WorkQueue:
    starts = [block.size(start) for start in accumulate(counts, initial=0)]
    return WorkQueue(block, block.pointers[state], starts, blocks)


class _Overlaps:
    """Lets an input that is only read overlap one that is assigned to.

    Every launch compares the addresses. If any meet, it first copies to the workspace all inputs
    that it reads during or after its first assignment.
    """

    def __init__(self, emitter: Emitter, scheduled: ScheduledProgram) -> None:
        inputs = [buffer for buffer in emitter.program.inputs if buffer.size != 0]
        assigned: set[Buffer] = set()
        read_late: set[Buffer] = set()
        for phase in scheduled.phases:
            assigned.update(b for part in phase for b in part.step.writes if b in inputs)
            read_late.update(b for part in phase for b in part.step.reads if assigned)
        self.assigned = [buffer for buffer in inputs if buffer in assigned]
        at_risk = [b for b in inputs if b in read_late and b not in assigned]
        self.copies = {buffer: emitter.reserve(replace(buffer)) for buffer in at_risk}
        self.queue = [_reserve_queue(emitter)] if at_risk else []
        self.buffers = [*self.queue, *self.copies.values()]

    def resolved(self, block: Block, blocks: int) -> Block:
        """The same block, with pointers to arrays that no assignment changes."""
        if not self.copies:
            return block
        # The chosen pointers take registers. Without this, ptxas spills them to fit more blocks.
        block.fn.attributes += ' "nvvm.minctasm"="1"'
        is_needed = self._any_meet(block)
        with block.fn.when(is_needed, likely=False):
            self._copy(block, blocks)
        pointers = dict(block.pointers)
        for buffer, copy in self.copies.items():
            pointers[buffer] = is_needed.select(pointers[copy], pointers[buffer])
        return replace(block, pointers=pointers, constant=block.constant.difference(self.copies))

    def _any_meet(self, block: Block) -> Reg:
        """Each lane of a warp tests one input, so the cost is not that of all pairs."""

        def span(buffer: Buffer) -> list[Reg]:
            start = block.pointers[buffer].convert("ptrtoint", I64)
            return [start, start + block.size(buffer.nbytes)]

        read = list(self.copies)
        team = Team(1, min(WARP, block.threads, power_above(len(read))))
        meets = Share(block.fn.const(I1, False), "or", DType.bool)
        for first in range(0, len(read), team.count):
            start, end = span(read[first])
            for lane, buffer in enumerate(read[first + 1 : first + team.count], 1):
                is_own = team.rank(block.thread).eq(lane)
                start, end = map(is_own.select, span(buffer), (start, end))
            for other_start, other_end in map(span, self.assigned):
                meets.value |= start.compare("ult", other_end) & other_start.compare("ult", end)
        reduce_across(block, team, [meets])
        return meets.value

    def _copy(self, block: Block, blocks: int) -> None:
        fn, tile = block.fn, _COPIED * block.threads
        counts = [ceil_div(buffer.size, tile) for buffer in self.copies]
        queue = _queue(block, self.queue[0], [total(counts)], blocks)
        with queue.tickets() as ticket:
            for (buffer, copy), count in zip(self.copies.items(), counts, strict=True):
                element, start = Type(f"i{8 * buffer.dtype.itemsize}"), ticket * tile
                end = (start + tile).intrinsic("smin", block.size(buffer.size))
                own = start + block.thread.convert("zext", I64)
                with fn.when(ticket >= 0), fn.loop(own, end, block.threads) as at:
                    found = device.load(block.pointers[buffer].offset(element, at), element)
                    device.store(block.pointers[copy].offset(element, at), found)
                ticket -= block.size(count)
        queue.await_all()
