"""What the threads of a block have in common, and how they hand values to one another."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Atom, Size
from fusewright.kernel.ir import Buffer
from fusewright.llvm.builder import I8, Function, Reg
from fusewright.llvm.indices import emit_index
from fusewright.llvm.reducing import Combine, combiner
from fusewright.llvm.scalar import from_memory, memory_type, to_memory
from fusewright.targets.cuda.codegen import device
from fusewright.targets.cuda.schedule.model import ACCESS_BYTES, SHARED_BYTES, WARP

_EXCHANGE_BYTES = SHARED_BYTES // 3  # so that the next exchange finds room beside this one


class SharedMemory:
    """Hands out regions, and places the barriers that their use needs.

    Each region is written, and then read until the next exchange. The barrier of that exchange
    frees it, so only the latest region is ever in use.
    """

    def __init__(self, start: Reg) -> None:
        self.start, self.size = start, 0
        self._in_use = range(0)
        self._exchanges = 0

    @contextmanager
    def exchange(self, sizes: Sequence[int]) -> Iterator[list[Reg]]:
        """Arrays of these sizes in bytes: write them in the body, and read them after it."""
        *offsets, total = accumulate((size + -size % ACCESS_BYTES for size in sizes), initial=0)
        assert total <= SHARED_BYTES
        first = 0 if total <= self._in_use.start else self._in_use.stop
        if first + total > SHARED_BYTES:
            device.barrier(self.start.fn)
            first = 0
        yield [self.start.offset(I8, first + offset) for offset in offsets]
        device.barrier(self.start.fn)
        self._in_use, self.size = range(first, first + total), max(self.size, first + total)
        self._exchanges += 1

    @contextmanager
    def repeated(self) -> Iterator[None]:
        """Goes around a loop's body, whose next turn must not overtake the readers of this one."""
        in_use, exchanges = self._in_use, self._exchanges
        yield
        if self._exchanges != exchanges:
            device.barrier(self.start.fn)
        self._in_use = in_use  # the loop may have no turn at all

    def leave(self) -> None:
        """Ends a branch that the block takes instead of those which are emitted next."""
        self._in_use = range(0)


@dataclass(frozen=True)
class Block:
    """`sizes` holds the symbols. The buffers in `constant` do not change during the launch."""

    fn: Function
    threads: int
    thread: Reg
    shared: SharedMemory
    pointers: Mapping[Buffer, Reg]
    constant: frozenset[Buffer]
    sizes: Mapping[Atom, Reg]

    def size(self, size: Size) -> Reg:
        return emit_index(self.fn, size, self.sizes)


@dataclass(frozen=True)
class Team:
    """The `count` threads of a block whose numbers lie `step` apart; both are powers of two."""

    step: int
    count: int

    def rank(self, thread: Reg) -> Reg:
        if self.count == 1:
            return thread.like(0)
        return (thread.binary("lshr", self.step.bit_length() - 1)) & self.count - 1


@dataclass
class Share:
    """One thread's scalar in a reduction. `before`, if it starts as the reducer's identity, ends
    as the reduction over the threads of lower rank."""

    value: Reg
    reducer: str
    dtype: DType
    before: Reg | None = None

    @property
    def combine(self) -> Combine:
        return combiner(self.reducer, self.dtype)


def reduce_across(block: Block, team: Team, shares: Sequence[Share]) -> None:
    """Leaves each share's `value` as the reduction over the team, in a fixed order."""
    distance, end = team.step, team.step * team.count
    while distance < min(end, WARP):
        for share in shares:
            other = device.shuffle(share.value, distance, min(WARP, block.threads))
            if share.before is not None:
                is_later = (block.thread & distance).ne(0)
                share.before = is_later.select(share.combine(other, share.before), share.before)
            share.value = share.combine(share.value, other)
        distance *= 2
    if distance < end:
        most = _EXCHANGE_BYTES // (8 * block.threads)
        for first in range(0, len(shares), most):
            _across_warps(block, Team(distance, end // distance), shares[first : first + most])


def _across_warps(block: Block, team: Team, shares: Sequence[Share]) -> None:
    types = [memory_type(share.dtype) for share in shares]
    with block.shared.exchange([block.threads * x.dtype.itemsize for x in shares]) as arrays:
        for share, type, array in zip(shares, types, arrays, strict=True):
            device.store(array.offset(type, block.thread), to_memory(share.value, share.dtype))
    rank = team.rank(block.thread)
    leader = block.thread - rank * team.step
    for share, type, array in zip(shares, types, arrays, strict=True):
        slots = [array.offset(type, leader).offset(type, k * team.step) for k in range(team.count)]
        found = [from_memory(device.load(slot, type), share.dtype) for slot in slots]
        *earlier, share.value = accumulate(found, share.combine)
        if (own := share.before) is not None:
            before = own
            for k, running in enumerate(earlier, 1):
                before = rank.eq(k).select(share.combine(running, own), before)
            share.before = before
