"""Loads and stores tiles.

A tile's addresses are covered with windows, each a register's worth of consecutive elements, and
shuffles take lanes between those and the tile. That one mechanism serves contiguous access, short
rows packed together, strides and transpositions. Addresses too far apart are gathered.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Expr, Index, axes_of, maximum, stride
from fusewright.kernel.ir import Buffer
from fusewright.llvm.builder import I32, I64, VOID, Module, Reg, Type
from fusewright.llvm.processor import LINE
from fusewright.llvm.reducing import combine_all
from fusewright.llvm.scalar import from_memory, memory_type, to_memory
from fusewright.system.forks import cached_property
from fusewright.targets.cpu.codegen.masked import masked
from fusewright.targets.cpu.codegen.near import can_pick, pick
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.codegen.shuffles import Cell, fenced, opaque_bytes, permute
from fusewright.targets.cpu.codegen.tiles import Layout, Point, Slot, Tile

# With fewer useful elements a window than this, moving them one by one is quicker.
_SPARSEST = 2
_MOST_SCALAR_MOVES = 32  # in place of gathers or scatters; more would take long to compile
_PAGE = 4096  # bytes


@dataclass(frozen=True)
class Window:
    offset: Reg  # of its first element
    points: Sequence[Point | None]


class Access:
    """`buffer[offset + shift]` over the points of a layout."""

    def __init__(
        self,
        place: Place,
        buffer: Buffer,
        offset: Index,
        layout: Layout,
        shift: Tile | None = None,
        guarded: bool = False,
    ) -> None:
        self.place, self.fn, self.buffer = place, place.fn, buffer
        self.offset, self.layout, self.shift, self.guarded = offset, layout, shift, guarded
        self.type = memory_type(buffer.dtype).times(layout.lanes)
        self.strides = [stride(offset, axis) for axis in layout.axes]
        self.is_direct = self._is_direct()
        self._is_one_run = self.is_direct and not layout.unrolled
        self._twins: dict[Point, Point] = {}  # for a point in no window, one at its address
        self.windows = self._find_windows()

    def load(self) -> Tile:
        layout = self.layout
        if self.windows is None and self._is_strided:
            registers = [self._load_by_lane(points) for points in layout.points.values()]
        elif self.windows is None:
            registers = self._load_if_near() if self._shares_indices else self._gather()
        else:
            registers = self._load_windows(self.windows)
            if not self.is_direct:
                pairs = zip(self.windows, registers, strict=True)
                found = {p: (reg, k) for w, reg in pairs for k, p in enumerate(w.points) if p}
                found |= {point: found[twin] for point, twin in self._twins.items()}
                registers = permute([[found[p] for p in ps] for ps in layout.points.values()])
        return Tile.of(layout, (from_memory(register, self.buffer.dtype) for register in registers))

    def store(self, tile: Tile, stream: Reg | None = None) -> None:
        """Where `stream` is true and the tile starts on a line, it bypasses the cache.

        The tile must then be made of runs that fill whole lines.
        """
        tile = tile.map(lambda reg: to_memory(reg, self.buffer.dtype)).spread(self.layout)
        if self.windows is None:
            for slot, register in tile.registers.items():
                if self._is_strided:
                    for lane, point in enumerate(self.layout.points[slot]):
                        self._pointer(self._start(point)).store(register.extract(lane))
                else:
                    masked("scatter", self.type, *self._addresses(slot), register)
            return
        registers = list(tile.registers.values())
        if not self.is_direct:
            cells = tile.cells()
            registers = permute([[cells.get(p or ()) for p in w.points] for w in self.windows])
        elif self._is_converted and len(registers) <= 8:
            # x86 converts straight to memory more slowly than to a register and from there.
            registers = [fenced(register) for register in registers]
        pairs = list(zip(self.windows, registers, strict=True))
        is_whole = all(
            None not in w.points and len(w.points) == self.type.lanes for w in self.windows
        )
        size = len(pairs) * self.type.lanes * self.type.bits // 8

        def plainly() -> None:
            for window, register in pairs:
                self._store_window(window, register)

        if stream is None or not is_whole or size % LINE or self.place.is_cut(self.layout):
            plainly()
            return
        per_line = max(1, 8 * LINE // (self.type.bits * self.type.lanes))
        lines = [pairs[k : k + per_line] for k in range(0, len(pairs), per_line)]

        def past_the_cache() -> None:
            for line in lines:
                whole = combine_all([register for _, register in line], _concatenate)
                pointer = self._pointer(line[0][0].offset)
                self.fn.do(f"store {whole}, {pointer}, align {LINE}, {Module.STREAMING}")

        bits = stream.select(self.fn.const(I64, 0), 1)
        for (window, _), *_ in lines[: 1 if self._is_one_run else None]:
            bits |= self._pointer(window.offset).convert("ptrtoint", I64)
        # Whichever way memory is written, it takes longer than a jump. The cache does not.
        likely = None if stream.literal else False
        self.fn.branch((bits & LINE - 1).eq(0), past_the_cache, plainly, likely)

    def store_if(self, tile: Tile, condition: Tile) -> None:
        """It does not touch the elements at which the condition is false."""
        tile = tile.map(lambda reg: to_memory(reg, self.buffer.dtype)).spread(self.layout)
        conditions = condition.spread(self.layout).registers
        for slot, register in tile.registers.items():
            if not self.is_direct:
                pointers, live = self._addresses(slot)
                masked("scatter", self.type, pointers, live & conditions[slot], register)
                continue
            window = Window(self._start(self.layout.points[slot][0]), self.layout.points[slot])
            pointer = self._mapped(window, self._pointer(window.offset))
            inside = self.place.mask(self.layout, window.points)
            mask = conditions[slot] if inside is None else conditions[slot] & inside
            if self.type.lanes == 1:
                mask.select(pointer, self._nowhere).store(register)
            else:
                masked("store", self.type, pointer, mask, register)

    def prefetch(self, elements: Reg) -> None:
        """Asks for the lines that lie this many elements past the tile's."""
        per_line = 8 * LINE // self.type.bits
        for window in (self.windows or [])[: 1 if self._is_one_run else None]:
            count = math.prod(self.layout.counts) if self._is_one_run else len(window.points)
            for start in range(0, count, per_line):
                prefetch(self._pointer(window.offset + elements + start))

    @property
    def _is_converted(self) -> bool:
        is_half = self.buffer.dtype is DType.float16
        return is_half and self.type.lanes % 8 == 0 and "f16c" in self.fn.module.features

    @property
    def _is_strided(self) -> bool:
        """Whether the addresses are regular, so that scalar moves are quicker than gathers."""
        is_plain = not (self.guarded or self.place.is_cut(self.layout) or None in self.strides)
        is_small = math.prod(self.layout.counts) <= _MOST_SCALAR_MOVES
        return is_plain and is_small and not (self.shift and self.shift.layout.packed)

    @property
    def _shares_indices(self) -> bool:
        """Whether several rows are read at the same indices, which pays for a look at those."""
        if not self.shift or self.guarded or self.shift.layout.packed != self.layout.packed:
            return False
        is_shared = len(self.shift.registers) < len(self.layout.points)
        is_plain = axes_of(self.offset).isdisjoint(self.layout.packed)
        return is_shared and is_plain and can_pick(self.type, self.fn.module.features)

    def _gather(self) -> list[Reg]:
        return [masked("gather", self.type, *self._addresses(k)) for k in self.layout.points]

    def _load_if_near(self) -> list[Reg]:
        """Indices that lie within two registers of the first, as in resizing, need no gather."""
        assert self.shift
        layout, lanes, shifts = self.layout, self.type.lanes, self.shift.spread(self.layout)
        limit = self.place.index(maximum(0, self.buffer.size - 2 * lanes + 1))
        tests, places = [], []
        for slot, points in layout.points.items():
            first = shifts.registers[slot].extract(0)
            distances = shifts.registers[slot] - first.splat(lanes)
            is_far = distances.compare("uge", 2 * lanes)
            if (mask := self.place.mask(layout, points)) is not None:
                is_far &= mask
            start = self.place.index(self.offset, dict(zip(layout.axes, points[0], strict=True)))
            tests += [
                is_far.bitcast(Type(f"i{lanes}")).eq(0),
                (start + first).compare("ult", limit),
            ]
            places.append((start + first, distances))

        def picked() -> list[Reg]:
            return [pick(self._pointer(start), self.type, distances) for start, distances in places]

        are_near = combine_all([*dict.fromkeys(tests)], operator.and_)
        return self.fn.branch(are_near, picked, self._gather)

    def _load_by_lane(self, points: Sequence[Point]) -> Reg:
        scalars = [self._pointer(self._start(point)).load(self.type.times(1)) for point in points]
        register = scalars[0].splat(self.type.lanes)
        for lane, scalar in enumerate(scalars[1:], 1):
            register = register.insert(scalar, lane)
        return opaque_bytes(register)

    def _pointer(self, offset: Reg) -> Reg:
        return self.place.pointers[self.buffer].offset(self.type.times(1), offset)

    def _is_direct(self) -> bool:
        """Whether each register is itself a window."""
        step = 1
        for k in reversed(range(self.layout.unrolled, len(self.strides))):
            if self.strides[k] != step:
                return False
            step *= self.layout.counts[k]
        return not (self.shift and self.shift.layout.packed)

    def _start(self, point: Point) -> Reg:
        """The offset of a point, as a constant distance from one that others share."""
        pairs = list(zip(self.layout.axes, self.strides, point, strict=True))
        if None in self.strides:
            irregular = {axis: k for axis, step, k in pairs if not isinstance(step, int)}
            start = self.place.index(self.offset, irregular)
        else:
            start = self.place.offset(self.offset)
            for _, step, k in pairs:
                if isinstance(step, Expr) and k:
                    start += self.place.index(step * k)
        if self.shift:
            register, lane = self._shifts[self.layout.projection(self.shift.layout.axes)(point)]
            start += register.extract(lane) if self.shift.layout.packed else register
        return start + sum(step * k for _, step, k in pairs if isinstance(step, int))

    @cached_property
    def _shifts(self) -> dict[Point, Cell]:
        return self.shift.cells() if self.shift else {}

    def _find_windows(self) -> list[Window] | None:
        layout = self.layout
        if self.is_direct:
            return [Window(self._start(points[0]), points) for points in layout.points.values()]
        shifted = self.shift.layout.axes if self.shift else ()
        if self.shift and self.shift.layout.packed:  # each lane may still read a short row
            unrolled = zip(layout.axes[: layout.unrolled], self.strides, strict=False)
            if self.guarded or not any(step == 1 and a not in shifted for a, step in unrolled):
                return None
        steps = [
            step if isinstance(step, int) and axis not in shifted else None
            for axis, step in zip(layout.axes, self.strides, strict=True)
        ]
        runs: dict[Point, dict[int, Point]] = {}
        points = [point for held in layout.points.values() for point in held]
        for point in points:
            pairs = list(zip(steps, point, strict=True))
            run = runs.setdefault(tuple(k for step, k in pairs if step is None), {})
            twin = run.setdefault(sum(step * k for step, k in pairs if step is not None), point)
            if twin != point:
                self._twins[point] = twin
        covers: list[list[Point | None]] = []
        for run in runs.values():
            first = None
            for distance in sorted(run):
                if first is None or distance >= first + layout.lanes:
                    first = distance
                    covers.append([])
                covers[-1] += [*[None] * (distance - first - len(covers[-1])), run[distance]]
        may_miss_twins = self._twins and self.place.is_cut(layout) and not self.guarded
        if may_miss_twins or len(points) < _SPARSEST * len(covers):
            return None
        return [Window(self._start(cover[0] or ()), cover) for cover in covers]

    def _is_inside(self, offsets: Reg) -> Reg:
        return offsets.compare("ult", self.place.index(self.buffer.size).splat(offsets.type.lanes))

    def _needs_no_mask(self, window: Window) -> bool:
        """Whether a shorter vector will do. Only AVX-512 masks all types at no cost."""
        is_odd = len(window.points).bit_count() > 1
        is_cheap = "avx512bw" in self.fn.module.features and is_odd
        return not (self.place.is_cut(self.layout) or is_cheap)

    def _load_windows(self, windows: Sequence[Window]) -> list[Reg]:
        if not self.guarded:
            return [self._load_window(window) for window in windows]
        fn, lanes = self.fn, self.type.lanes

        def whole() -> list[Reg]:
            return [self._pointer(window.offset).load(self.type) for window in windows]

        def clipped(window: Window) -> Reg:
            # Even lanes that are off cost hundreds of cycles on a page that is not mapped.
            reach = self.place.index(self.buffer.size + lanes - 1)
            is_near = (window.offset + (lanes - 1)).compare("ult", reach)
            pointer = is_near.select(self._pointer(window.offset), self._nowhere)
            if lanes == 1:
                return pointer.load(self.type)
            mask = self._is_inside(window.offset.splat(lanes) + fn.vector(I64, range(lanes)))
            return masked("load", self.type, pointer, mask)

        if lanes == 1:
            return [clipped(window) for window in windows]
        # Only tiles at the ends of the buffer, and beyond them, need masks.
        starts = self.place.index(maximum(0, self.buffer.size - lanes + 1))
        fit = combine_all([w.offset.compare("ult", starts) for w in windows], operator.and_)
        return fn.branch(fit, whole, lambda: [clipped(window) for window in windows], likely=True)

    def _load_window(self, window: Window) -> Reg:
        pointer, lanes, count = self._pointer(window.offset), self.type.lanes, len(window.points)
        if self._needs_no_mask(window):  # gaps between the points lie inside the buffer too
            part = pointer.load(self.type.times(count))
            if count in (1, lanes):
                return part.splat(lanes)
            return opaque_bytes(part.shuffle(None, [k % count for k in range(lanes)]))
        mask = self.place.mask(self.layout, window.points)
        if mask is None:
            return pointer.load(self.type)
        if lanes == 1:
            return mask.select(pointer, self.fn.alloca(8)).load(self.type)
        return masked("load", self.type, self._mapped(window, pointer), mask)

    def _mapped(self, window: Window, pointer: Reg) -> Reg:
        """A window in a row past the tile's last is all masked, and may lie far outside the buffer.

        That costs hundreds of cycles on a page that is not mapped, so it goes to the stack instead.
        """
        for k, (axis, step) in enumerate(zip(self.layout.axes, self.strides, strict=True)):
            row = min(point[k] for point in window.points if point)
            is_far = not isinstance(step, int) or abs(step) * row * self.type.bits >= 8 * _PAGE
            if axis in self.place.live and row and is_far:
                pointer = (self.place.live[axis] > row).select(pointer, self._nowhere)
        return pointer

    @cached_property
    def _nowhere(self) -> Reg:
        return self.fn.alloca(self.type.lanes * self.type.bits // 8)

    def _store_window(self, window: Window, register: Reg) -> None:
        pointer, count = self._pointer(window.offset), len(window.points)
        mask = self.place.mask(self.layout, window.points)
        if mask is None:
            pointer.store(register)
        elif self.type.lanes == 1:
            mask.select(pointer, self.fn.alloca(8)).store(register)
        elif self._needs_no_mask(window) and None not in window.points:
            pointer.store(
                register.shuffle(None, range(count)) if count > 1 else register.extract(0)
            )
        else:
            masked("store", self.type, self._mapped(window, pointer), mask, register)

    def _addresses(self, slot: Slot) -> tuple[Reg, Reg]:
        points = self.layout.points[slot]
        offsets = self.place.indices(self.offset, self.layout, points)
        if self.shift:
            offsets += self.shift.spread(self.layout).registers[slot]
        mask = self.place.mask(self.layout, points) or self.fn.const(offsets.eq(0).type, True)
        return self._pointer(offsets), mask & self._is_inside(offsets) if self.guarded else mask


def _concatenate(low: Reg, high: Reg) -> Reg:
    return low.shuffle(high, range(2 * low.type.lanes))


def prefetch(pointer: Reg, for_writing: bool = False, level: int = 1) -> None:
    settings = [pointer.fn.const(I32, value) for value in (for_writing, 4 - level, 1)]
    pointer.fn.call("llvm.prefetch.p0", VOID, [pointer, *settings])
