"""Runs independent steps together, and lets scratch buffers that never meet share memory."""

from __future__ import annotations

import functools
import itertools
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
    slots: list[_Slot] = []
    homes: dict[Buffer, _Slot] = {}
    free: list[_Slot] = []
    for k, buffers in enumerate(touched):
        scratch = [buffer for buffer in dict.fromkeys(buffers) if buffer not in arguments]
        for buffer in (buffer for buffer in scratch if buffer not in homes):
            size = ceil_div(buffer.nbytes, ALIGNMENT) * ALIGNMENT
            if free:
                homes[buffer] = _best_fit(free, size)
                free.remove(homes[buffer])
            else:
                homes[buffer] = _Slot()
                slots.append(homes[buffer])
            homes[buffer].grow(size)
        free += [homes[buffer] for buffer in scratch if last_use[buffer] == k]
    *starts, end = itertools.accumulate((slot.size for slot in slots), initial=0)
    start_of = dict(zip(slots, starts, strict=True))
    return Arena({buffer: start_of[slot] for buffer, slot in homes.items()}, end)


class _Slot:
    """A stretch of the arena, as long as the greatest of its `sizes`.

    They are kept apart, since little can be proved of a maximum of symbolic sizes.
    """

    def __init__(self) -> None:
        self.sizes: list[Size] = []
        self.typical = 0

    @property
    def size(self) -> Size:
        return functools.reduce(maximum, self.sizes)

    def holds(self, size: Size) -> bool:
        return size in self.sizes or any(at_most(size, own) for own in self.sizes)

    def grow(self, size: Size) -> None:
        if not self.holds(size):
            self.sizes = [*(own for own in self.sizes if not at_most(own, size)), size]
            self.typical = max(self.typical, estimate(size))


def _best_fit(free: list[_Slot], size: Size) -> _Slot:
    """The smallest free slot that is large enough, else the largest, which will grow."""
    ranked = sorted(free, key=lambda slot: slot.typical)
    return next((slot for slot in ranked if slot.holds(size)), ranked[-1])
