"""Emits a program's kernels. Independent steps share a launch, each on its own range of blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from math import prod

from fusewright.errors import UnsupportedError
from fusewright.fuse.memory import ALIGNMENT, Arena
from fusewright.graph.callees.draws import Draw
from fusewright.graph.index import (
    Atom,
    Axis,
    Index,
    Symbol,
    binaries,
    bounds,
    ceil_div,
    estimate,
    total,
)
from fusewright.graph.signature import Signature
from fusewright.kernel.axes import indices
from fusewright.kernel.ir import Buffer, Invocation, Kernel
from fusewright.llvm.builder import I8, I32, I64, VOID, Module, Reg, Type
from fusewright.llvm.indices import emit_index
from fusewright.targets.cuda.codegen import device
from fusewright.targets.cuda.codegen.abi import (
    Action,
    Address,
    Extents,
    Launch,
    Launches,
)
from fusewright.targets.cuda.codegen.block import Block, SharedMemory
from fusewright.targets.cuda.codegen.calls import emit_threads
from fusewright.targets.cuda.codegen.kernel import emit_kernel
from fusewright.targets.cuda.codegen.place import Place
from fusewright.targets.cuda.codegen.products import emit_product
from fusewright.targets.cuda.schedule.model import (
    ACCESS_BYTES,
    MOST_BLOCKS,
    Part,
    ProductSchedule,
    Schedule,
    ScheduledProgram,
    ThreadedNest,
    power_below,
)
from fusewright.targets.cuda.schedule.nests import steps_within

_MOST_PARAMETERS = 512  # words; a kernel's parameters take at most 4 kB
_NARROW = (1 << 31) - (1 << 20)  # leaves room for the points past the end of the last tile


@dataclass(frozen=True)
class Geometry:
    """The shape of every block, and of every grid if the user has chosen one."""

    block: Extents
    grid: Extents | None = None

    @property
    def threads(self) -> int:
        """Those that work. Any others end at once."""
        return power_below(prod(self.block))


class Emitter:
    """Places a program's buffers in the frame, and adds its kernels to a module."""

    def __init__(
        self, scheduled: ScheduledProgram, signature: Signature, geometry: Geometry
    ) -> None:
        self.program, self.geometry = scheduled.program, geometry
        self.module = Module(frozenset({"nvptx"}))
        self.slots = {b: k for k, b in enumerate((*self.program.inputs, *self.program.outputs))}
        self.workspace = len(self.slots)
        self.arena = scheduled.arena
        symbols: list[Symbol] = list(signature.sources)
        for nest in scheduled.hosted_nests():
            start = self.arena.offsets[nest.frames]
            inner = {b: start + at for body in nest.bodies for b, at in body.arena.offsets.items()}
            self.arena = replace(self.arena, offsets=self.arena.offsets | inner)
            symbols += nest.step.symbols
        self.symbols = tuple(dict.fromkeys(symbols))
        self.size_slots = [self.workspace + 1 + k for k in range(len(self.symbols))]

    def address(self, buffer: Buffer) -> Address:
        if buffer in self.slots:
            return Address(self.slots[buffer], 0)
        return Address(self.workspace, self.arena.offsets[buffer])

    def reserve(self, buffer: Buffer) -> Buffer:
        """Gives a buffer memory of its own, at the end of the workspace."""
        offsets, end = self.arena.offsets, self.arena.size
        size = ceil_div(buffer.nbytes, ALIGNMENT) * ALIGNMENT
        self.arena = Arena(offsets | {buffer: end}, end + size)
        return buffer

    def launches(self, actions: Sequence[Action]) -> Launches:
        steps = [inner for step in self.program.steps for inner in steps_within(step)]
        callees = [step.callee for step in steps if isinstance(step, Invocation)]
        counts_calls = any(isinstance(callee, Draw) and callee.repeatable for callee in callees)
        return Launches(tuple(actions), self.symbols, self.arena.size, counts_calls)

    def _parameters(self, parts: Sequence[Part]) -> list[int]:
        used = {self.address(buffer).word for buffer in _buffers(parts)}
        return [*sorted(used), *self.size_slots]

    def within_limit(self, parts: Sequence[Part]) -> Iterator[Sequence[Part]]:
        """A phase, in as many launches as its parameters need."""
        if len(parts) == 1 or len(self._parameters(parts)) <= _MOST_PARAMETERS:
            yield parts
        else:
            yield from self.within_limit(parts[: len(parts) // 2])
            yield from self.within_limit(parts[len(parts) // 2 :])

    def launch(self, name: str, parts: Sequence[Part]) -> Launch:
        parameters, blocks = self._parameters(parts), total(part.blocks for part in parts)
        grid = self.geometry.grid
        if grid is None and isinstance(blocks, int) and blocks > MOST_BLOCKS:
            grid = MOST_BLOCKS, 1, 1
        with self.kernel(name, parameters, parts) as block:
            emit_phase(block, parts, grid)
        return Launch(name, grid or (blocks, 1, 1), self.geometry.block, tuple(parameters))

    @contextmanager
    def kernel(
        self, name: str, parameters: list[int], parts: Sequence[Part], more: Sequence[Buffer] = ()
    ) -> Iterator[Block]:
        """The block has pointers to the buffers of `parts`, and to `more`."""
        if len(parameters) > _MOST_PARAMETERS:
            raise UnsupportedError(f"one CUDA launch takes at most {_MOST_PARAMETERS} arrays")
        geometry = self.geometry
        types = [I64 if slot > self.workspace else device.GLOBAL for slot in parameters]
        fn = self.module.function(name, VOID, types, "ptx_kernel")
        fn.attributes += f' "nvvm.maxntid"="{",".join(map(str, geometry.block))}"'
        words = dict(zip(parameters, fn.parameters, strict=True))
        thread = device.linear_number(fn, device.THREAD, geometry.block)
        if geometry.threads < prod(geometry.block):
            with fn.when(thread >= geometry.threads):
                fn.ret()
        size_words = (words[slot] for slot in self.size_slots)
        sizes: dict[Atom, Reg] = dict(zip(self.symbols, size_words, strict=True))
        addresses = {buffer: self.address(buffer) for buffer in (*_buffers(parts), *more)}
        pointers = {
            buffer: words[word].offset(I8, emit_index(fn, offset, sizes))
            for buffer, (word, offset) in addresses.items()
        }
        written = {buffer for part in parts for buffer in part.step.writes}
        shared = SharedMemory(fn.symbol(f"{name}_shared", device.SHARED))
        constant = frozenset(pointers.keys() - written)
        yield Block(fn, geometry.threads, thread, shared, pointers, constant, sizes)
        if shared.size:
            self.module.globals[f"{name}_shared"] = (
                f"internal addrspace(3) global [{shared.size} x i8] undef, align {ACCESS_BYTES}"
            )


def emit_phase(block: Block, parts: Sequence[Part], grid: Extents | None) -> None:
    """Without a `grid`, there is a block for each tile. With one, blocks take turns."""
    fn, blocks = block.fn, total(part.blocks for part in parts)
    shape = grid or (estimate(blocks) if isinstance(blocks, int) else MOST_BLOCKS, 1, 1)
    own = device.linear_number(fn, device.BLOCK, shape).convert("zext", I64)
    if grid is None:
        emit_parts(block, parts, own)
        return
    with fn.loop(own, block.size(blocks), prod(grid)) as number, block.shared.repeated():
        emit_parts(block, parts, number)


def emit_parts(block: Block, parts: Sequence[Part], number: Reg) -> None:
    """The work of one tile. The tiles of all parts are numbered in a row."""
    start = number.like(0)
    for part in parts:
        count, own = block.size(part.blocks), number - start
        with block.fn.when(own.compare("ult", count)) if len(parts) > 1 else nullcontext():
            _emit_part(block, part, own)
        block.shared.leave()
        start += count


def _buffers(parts: Sequence[Part]) -> list[Buffer]:
    return list(dict.fromkeys(b for part in parts for b in (*part.step.reads, *part.step.writes)))


def _emit_part(block: Block, part: Part, number: Reg) -> None:
    work = part.work
    if isinstance(work, Invocation | ThreadedNest):
        emit_threads(block, work, number)
        return
    assert isinstance(work, Schedule | ProductSchedule)
    integer = _index_type(work.kernel)
    sizes = {symbol: size.convert("trunc", integer) for symbol, size in block.sizes.items()}
    place = Place(replace(block, sizes=sizes), integer, work.kernel.limits)
    number = number.convert("trunc", integer)
    tiles: dict[Axis, Reg] = {}
    counts = {axis: ceil_div(axis.extent, tile) for axis, tile in work.tiles.items()}
    *faster, slowest = sorted(counts, key=lambda axis: counts[axis] != 1)
    for axis in faster:
        if counts[axis] == 1:
            tiles[axis] = number.like(0)
        else:
            count = place.index(counts[axis])
            tiles[axis], number = number.binary("urem", count), number.binary("udiv", count)
    tiles[slowest] = number
    if isinstance(work, ProductSchedule):
        emit_product(place, work, tiles)
    else:
        emit_kernel(place, work, tiles)


def _index_type(kernel: Kernel) -> Type:
    """32 bits where every position, and everything that is divided or compared, is known to fit."""
    sizes = [*(axis.extent for axis in kernel.axes), *(x.buffer.size for x in kernel.accesses)]
    found: list[Index] = [*sizes, *indices(kernel), *kernel.limits.values()]
    found += [side for x in found for atom in binaries(x) for side in (atom.left, atom.right)]
    ends = [end for index in set(found) for end in bounds(index) or (None,)]
    return I32 if all(isinstance(end, int) and abs(end) < _NARROW for end in ends) else I64
