"""Runs independent steps together, and lets scratch buffers that never meet share memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.graph.index import Size, at_most, ceil_div, estimate, maximum
from fusewright.kernel.ir import Buffer, Program

ALIGNMENT = 64
# A step moves at most this many phases ahead of its turn, lest its result wait long in memory.
_REACH = 3


def phases(program: Program) -> list[list[int]]:
    """The steps' numbers, in sets that can each run at once."""
    result: list[list[int]] = []
    read: dict[Buffer, int] = {}
    written: dict[Buffer, int] = {}
    for number, step in enumerate(program.steps):
        overwritten = (buffer for buffer in step.writes if buffer not in program.pieced)
        awaited = [written.get(buffer, -1) for buffer in (*step.reads, *overwritten)]
        awaited += [read.get(buffer, -1) for buffer in step.writes]
        if not set(step.writes).isdisjoint(program.inputs):  # a failed check leaves inputs alone
            awaited += [written.get(check, -1) for check in program.checks]
        phase = max(max(awaited) + 1, len(result) - _REACH)
        if phase == len(result):
            result.append([])
        result[phase].append(number)
        read.update({buffer: max(phase, read.get(buffer, 0)) for buffer in step.reads})
        written.update({buffer: max(phase, written.get(buffer, 0)) for buffer in step.writes})
    return result


@dataclass(frozen=True)
class Arena:
    """Where each scratch buffer starts, and the size of the whole, in bytes."""

    offsets: dict[Buffer, Size]
    size: Size


def allocate(program: Program, order: Sequence[Sequence[int]]) -> Arena:
    """`order` lists the steps that run together, as `phases` does."""
    arguments = {*program.inputs, *program.outputs}
    touched = [
        [b for k in phase for b in (*program.steps[k].writes, *program.steps[k].reads)]
        for phase in order
    ]
    last_use = {buffer: k for k, buffers in enumerate(touched) for buffer in buffers}
    slots: dict[Buffer, int] = {}
    sizes: list[Size] = []
    free: list[int] = []
    for k, buffers in enumerate(touched):
        scratch = [buffer for buffer in dict.fromkeys(buffers) if buffer not in arguments]
        for buffer in (buffer for buffer in scratch if buffer not in slots):
            size = ceil_div(buffer.nbytes, ALIGNMENT) * ALIGNMENT
            slot = _best_fit(free, sizes, size)
            if slot is None:
                slot = len(sizes)
                sizes.append(size)
            else:
                free.remove(slot)
                sizes[slot] = maximum(sizes[slot], size)
            slots[buffer] = slot
        free += [slots[buffer] for buffer in scratch if last_use[buffer] == k]
    starts: list[Size] = [0]
    for size in sizes:
        starts.append(starts[-1] + size)
    return Arena({buffer: starts[slot] for buffer, slot in slots.items()}, starts[-1])


def _best_fit(free: list[int], sizes: list[Size], size: Size) -> int | None:
    """The smallest free slot that is large enough, else the largest, which will grow."""
    ranked = sorted(free, key=lambda slot: estimate(sizes[slot]))
    fitting = (slot for slot in ranked if at_most(size, sizes[slot]))
    return next(fitting, ranked[-1] if ranked else None)
