"""Runs the phases of a program in one launch, whatever the device and the order of its blocks.

Blocks draw numbered tickets, one for each tile, phase after phase. A ticket waits until all tiles
of the earlier phases are finished. Their tickets are lower, so blocks that are already running
hold them: nothing waits for a block that has yet to start, and the grid need not be resident.

The counters lie in the workspace, so launches on different streams do not disturb each other.
Nobody clears a workspace, so a tag beside the counters says whether this launch has zeroed them.
The first block to arrive does that, and the last one to leave erases the tag.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fusewright.llvm.builder import I32, I64, VOID, Reg
from fusewright.targets.cuda.codegen import device
from fusewright.targets.cuda.codegen.block import Block

QUEUE_BYTES = 24
_PAUSE = 64  # nanoseconds between looks at a counter
# Random bits, which other data in the workspace will not match.
_CLEARING, _CLEARED = 0x6B1F_93D4_C85A_27E1, 0x3E97_50AC_1D68_F4B3


class WorkQueue:
    """`starts` has the first ticket of each phase, and then the number of tickets. `state` points
    to `QUEUE_BYTES` of the workspace, and all `blocks` of the grid must take part."""

    def __init__(self, block: Block, state: Reg, starts: Sequence[Reg], blocks: int) -> None:
        self.block, self.fn, self.starts, self.blocks = block, block.fn, starts, blocks
        self.drawn, self.finished, self.tag = (state.offset(I64, k) for k in range(3))
        name = f"{self.fn.name}_ticket"
        self.fn.module.globals[name] = "internal addrspace(3) global [16 x i8] undef, align 16"
        self.current = self.fn.symbol(name, device.SHARED)

    @contextmanager
    def tickets(self) -> Iterator[Reg]:
        """Runs the body for each ticket that this block draws, once it may start."""
        fn, is_leader = self.fn, self.block.thread.eq(0)
        with fn.when(is_leader):
            self._await_clearing()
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

    def await_all(self) -> None:
        """After `tickets`, holds the block until the other blocks' tickets are finished too."""
        with self.fn.when(self.block.thread.eq(0)):
            self._await_finished(self.starts[-1])
        device.barrier(self.fn)

    def _await_clearing(self) -> None:
        fn = self.fn
        with fn.repeat() as again:
            tag = device.load_volatile(self.tag, I64)
            again.value = tag.ne(_CLEARED)
            with fn.when(tag.eq(_CLEARING)):
                self._pause()
            with (
                fn.when(again.value & tag.ne(_CLEARING)),
                fn.when(device.swap_if_equal(self.tag, tag, tag.like(_CLEARING))),
            ):
                device.store(self.drawn, tag.like(0).splat(2))
                device.fence(fn)
                device.store_volatile(self.tag, tag.like(_CLEARED))
        device.fence(fn)

    def _draw(self) -> Reg:
        fn, end = self.fn, self.starts[-1]
        ticket = device.add_atomically(self.drawn, end.like(1))
        awaited = ticket.like(0)
        for start in self.starts[1:-1]:
            awaited = (ticket >= start).select(start, awaited)
        with fn.when(ticket < end):
            self._await_finished(awaited)
        # Each block draws one ticket past the end, so after the last of those none needs the tag.
        with fn.when(ticket.eq(end + (self.blocks - 1))):
            device.fence(fn)
            device.store_volatile(self.tag, ticket.like(0))
        return ticket

    def _await_finished(self, count: Reg) -> None:
        with self.fn.repeat() as again:
            again.value = device.load_volatile(self.finished, I64) < count
            with self.fn.when(again.value):
                self._pause()
        device.fence(self.fn)

    def _pause(self) -> None:
        self.fn.call(device.SLEEP, VOID, [self.fn.const(I32, _PAUSE)])
