"""Runs the phases of a program in one launch, whatever the device and the order of its blocks.

Blocks draw numbered tickets, one for each tile, phase after phase. A ticket waits until all tiles
of the earlier phases are finished. Their tickets are lower, so blocks that are already running
hold them: nothing waits for a block that has yet to start, and the grid need not be resident.

Both counters are globals of the module. They start as zero, and the last block resets them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fusewright.llvm.builder import I32, I64, VOID, Reg, Type
from fusewright.targets.cuda.codegen import device
from fusewright.targets.cuda.codegen.block import Block

_PAUSE = 64  # nanoseconds between looks at the counter


class WorkQueue:
    """`starts` has the first ticket of each phase, and then the number of tickets."""

    def __init__(self, block: Block, starts: Sequence[Reg], blocks: int) -> None:
        self.block, self.fn, self.starts, self.blocks = block, block.fn, starts, blocks
        self.drawn = self._global("counters", device.GLOBAL, "addrspace(1)", "zeroinitializer")
        self.finished = self.drawn.offset(I64, 1)
        self.current = self._global("ticket", device.SHARED, "addrspace(3)", "undef")

    def _global(self, stem: str, type: Type, space: str, start: str) -> Reg:
        name = f"{self.fn.name}_{stem}"
        self.fn.module.globals[name] = f"internal {space} global [16 x i8] {start}, align 16"
        return self.fn.symbol(name, type)

    @contextmanager
    def tickets(self) -> Iterator[Reg]:
        """Runs the body for each ticket that this block draws, once it may start."""
        fn, is_leader = self.fn, self.block.thread.eq(0)
        with fn.repeat() as again:
            with fn.when(is_leader):
                device.store(self.current, self._draw())
            device.barrier(fn)
            ticket = device.load(self.current, I64)
            again.value = ticket < self.starts[-1]
            with fn.when(again.value):
                yield ticket
                device.barrier(fn)
                with fn.when(is_leader):
                    device.fence(fn)  # the block's results come before the word that they exist
                    device.add_atomically(self.finished, ticket.like(1))
                    device.fence(fn)  # and that before the next ticket, which may reset it

    def _draw(self) -> Reg:
        fn, end = self.fn, self.starts[-1]
        ticket = device.add_atomically(self.drawn, end.like(1))
        awaited = ticket.like(0)
        for start in self.starts[1:-1]:
            awaited = (ticket >= start).select(start, awaited)
        with fn.when(ticket < end), fn.repeat() as again:
            finished = fn.emit(I64, f"load volatile i64, {self.finished}, align 8")
            again.value = finished < awaited
            with fn.when(again.value):
                fn.call(device.SLEEP, VOID, [fn.const(I32, _PAUSE)])
        device.fence(fn)
        # Each block draws one ticket past the end. After the last of those, all are done.
        with fn.when(ticket.eq(end + (self.blocks - 1))):
            device.store(self.drawn, ticket.like(0).splat(2))
        return ticket
