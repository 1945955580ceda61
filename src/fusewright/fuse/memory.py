"""Runs independent steps together, and lets scratch buffers that never meet share memory."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusewright.errors import UnsupportedError
from fusewright.graph.index import Size, at_most, ceil_div, estimate, maximum
from fusewright.graph.ranges import greatest
from fusewright.kernel.ir import Buffer, Nest, Program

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
        # A failed check leaves the inputs alone, and starts no loop.
        if isinstance(step, Nest) or not set(step.writes).isdisjoint(program.inputs):
            awaited += [written.get(check, -1) for check in program.checks]
        phase = max(max(awaited, default=-1) + 1, len(result) - _REACH)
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


def allocate(
    program: Program,
    order: Sequence[Sequence[int]],
    is_elsewhere: Callable[[Buffer], bool] = lambda _: False,
) -> Arena:
    """`order` lists the steps that run together, as `phases` does.

    A buffer whose size changes from round to round gets room for the greatest.
    """
    arguments = {*program.inputs, *program.outputs}
    first: dict[Buffer, int] = {}
    lives: dict[Buffer, int] = {}  # the phases from its first use to its last, as a bit set
    for k, phase in enumerate(order):
        for step in map(program.steps.__getitem__, phase):
            for buffer in (b for b in (*step.writes, *step.reads) if b not in arguments):
                lives[buffer] = (2 << k) - (1 << first.setdefault(buffer, k))
    lives = {buffer: life for buffer, life in lives.items() if not is_elsewhere(buffer)}
    slots: list[_Slot] = []
    homes: dict[Buffer, _Slot] = {}
    # The largest go first, so that they share with one another and the rest fill their gaps.
    for buffer in sorted(lives, key=lambda buffer: -estimate(buffer.nbytes)):
        slot = next((slot for slot in slots if not slot.busy & lives[buffer]), None)
        if slot is None:
            slots.append(slot := _Slot())
        if (room := greatest(buffer.nbytes)) is None:
            raise UnsupportedError("an array in a loop has a size without a limit")
        slot.take(ceil_div(room, ALIGNMENT) * ALIGNMENT, lives[buffer])
        homes[buffer] = slot
    *starts, end = itertools.accumulate((slot.size for slot in slots), initial=0)
    start_of = dict(zip(slots, starts, strict=True))
    return Arena({buffer: start_of[homes[buffer]] for buffer in lives}, end)


class _Slot:
    """A stretch of the arena, as long as the greatest of its `sizes`.

    They are kept apart, since little can be proved of a maximum of symbolic sizes.
    """

    def __init__(self) -> None:
        self.sizes: list[Size] = []
        self.busy = 0  # the lives of its buffers

    @property
    def size(self) -> Size:
        return functools.reduce(maximum, self.sizes)

    def take(self, size: Size, life: int) -> None:
        self.busy |= life
        if size not in self.sizes and not any(at_most(size, own) for own in self.sizes):
            self.sizes = [*(own for own in self.sizes if not at_most(own, size)), size]
