"""Lets every other launch walk its threads' shares backwards, a piece at a time.

A launch then starts on the data that the one before it touched last, which the caches still hold.
Blocks are independent, so their order changes no result. The direction travels to the tasks in
the lowest bit of their closure's address.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fusewright.llvm.builder import I8, I64, Reg

_LAST = "last_direction"
_MOST_PIECES = 64  # of one task


def with_direction(closure: Reg) -> Reg:
    """Callers on several threads may race for the next direction, which does no harm."""
    fn = closure.fn
    fn.module.globals[_LAST] = "internal global i64 0, align 64"
    backwards = fn.emit(I64, f"load atomic i64, {fn.symbol(_LAST)} monotonic, align 8") ^ 1
    fn.do(f"store atomic {backwards}, {fn.symbol(_LAST)} monotonic, align 8")
    return closure.offset(I8, backwards)


def split_direction(argument: Reg) -> tuple[Reg, Reg]:
    """The closure, and whether to walk backwards."""
    bit = argument.convert("ptrtoint", I64) & 1
    return argument.offset(I8, -bit), bit.ne(0)


@contextmanager
def each_piece(task: Reg, tasks: Reg, pieces: Reg, backwards: Reg) -> Iterator[tuple[Reg, Reg]]:
    """Gives a task's part of about so many `pieces`, each as one of a greater number of tasks."""
    count = pieces.binary("udiv", tasks).intrinsic("smax", 1).intrinsic("smin", _MOST_PIECES)
    with task.fn.loop(0, count) as turn:
        yield task * count + backwards.select(count - 1 - turn, turn), tasks * count
