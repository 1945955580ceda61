"""Chooses a contraction's register tile, and how each operand is read, by counting cycles.

The lanes can lie along the axes that only one operand has, along those that both have, or along a
summed axis. The first suits most matrix products and convolutions, the second depthwise ones,
and the third a few rows against a transposed matrix.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from fusewright.graph.index import Axis, axes_of, estimate
from fusewright.kernel.ir import Buffer, Kernel, Load, Total, cost
from fusewright.schedule.cpu.contraction.cuts import Box, box
from fusewright.schedule.cpu.contraction.operands import Operand
from fusewright.schedule.machine import Processor
from fusewright.schedule.tiling import contiguous_axes, even_share, memory_order

# A sum starts afresh after this many steps, as a BLAS's does, which bounds its rounding error.
_STEPS = 384
# Rows of a matrix that are far apart are read this many at a time: prefetchers follow no more.
_STREAMED_STEPS = 32
_MOST_VECTORS, _MOST_ROWS = 6, 14
# Rows whose distance is not a constant take an address register each.
_MOST_LOOSE_ROWS = 8
# Along the steps both operands take whole registers, which only the first cache can supply.
_MOST_DOTTED_ROWS = 12
# Rows this many bytes apart meet in one set of the first cache. Filling more than half of its
# ways so halves the speed.
_WAY_BYTES = 4096
# Points of the unrolled side that share one panel of the other.
GROUP_ROWS = 512
# Cycles: of a multiply-add, around a tile, and for a kernel of its own and the wait after it.
_LATENCY, _TILE_CYCLES, _KERNEL_CYCLES = 4, 30, 1500
# Each shape of tile is more code to compile, and many rows are many streams to fetch.
_VARIANT_COST = 0.005


class Reading(enum.Enum):
    IN_PLACE = enum.auto()
    COPIED = enum.auto()  # whole, by an earlier kernel
    PANELS = enum.auto()  # a panel at a time, into each thread's own buffer


@dataclass(frozen=True)
class Choice:
    """`steps` are all inner axes, slowest first, and `chunk` the part that is summed in one go.

    A tile that `streams` reads rows that lie far apart, so it moves along them between chunks.
    """

    packed: Box
    unrolled: Box
    readings: tuple[Reading, ...]
    steps: list[Axis]
    chunk: Box
    streams: bool
    cycles: float = 0


class Chooser:
    def __init__(self, kernel: Kernel, processor: Processor, constants: Collection[Buffer]) -> None:
        (self.total,) = (value for value in kernel.values if isinstance(value, Total))
        self.kernel, self.processor = kernel, processor
        self.operands = [Operand(kernel, value, constants) for value in self.total.operands]
        self.itemsize = self.total.dtype.itemsize
        self.lanes = processor.vector_bytes // self.itemsize
        self.extents = {axis: max(1, estimate(axis.extent)) for axis in kernel.axes}
        self.stored = list(dict.fromkeys((*memory_order(kernel.stores[0]), *kernel.outer[::-1])))
        left, right = (operand.value.axes for operand in self.operands)
        free = set(kernel.outer).difference(*map(axes_of, kernel.limits.values()))
        self.shared = [axis for axis in self.stored if axis in left & right & free]
        self.own = [[a for a in x.order if a in (left ^ right) & free] for x in self.operands]

    def choose(self) -> Choice:
        return min(self.candidates(), key=lambda choice: choice.cycles)

    def candidates(self) -> Iterator[Choice]:
        return itertools.chain(
            self._along_own(0), self._along_own(1), self._along_shared(), self._along_steps()
        )

    def count(self, axes: Collection[Axis]) -> int:
        return math.prod(self.extents[axis] for axis in axes)

    def tiles(self, choice: Choice, axes: Collection[Axis]) -> int:
        counts = choice.packed | choice.unrolled
        return math.prod(-(-self.extents[axis] // counts.get(axis, 1)) for axis in axes)

    def _along_own(self, side: int) -> Iterator[Choice]:
        wide, other = self.operands[side], self.operands[1 - side]
        if not (own := self.own[side]):
            return
        contiguous = contiguous_axes(wide.loads[0]) if wide.loads else []
        in_place = list(itertools.takewhile(own.__contains__, contiguous)) or own[:1]
        runs = {Reading.IN_PLACE: in_place, Reading.COPIED: [a for a in self.stored if a in own]}
        if wide.windows:
            runs[Reading.COPIED] = own[:1]
        elif self.own[1 - side] and not wide.is_constant:
            runs[Reading.PANELS] = runs[Reading.COPIED]
        for (reading, run), second in itertools.product(runs.items(), self._readings(other)):
            rows = self.own[1 - side] or [a for a in (*own, *self.shared) if a not in run]
            readings = (second, reading) if side else (reading, second)
            leader = other if reading is Reading.COPIED and not wide.windows else wide
            yield from self._tiles(run, rows, readings, leader)

    def _along_shared(self) -> Iterator[Choice]:
        if not self.shared:
            return
        larger = max(self.operands, key=lambda operand: operand.elements)
        rows = max(self.own, key=self.count)
        for readings in itertools.product((Reading.IN_PLACE, Reading.COPIED), repeat=2):
            yield from self._tiles(self.shared[:1], rows, readings, larger)

    def _along_steps(self) -> Iterator[Choice]:
        larger = max(self.operands, key=lambda operand: operand.elements)
        steps = self._steps(larger)
        if larger.strides.get(steps[-1]) != 1:
            return
        chunk = self._chunk(steps, _STEPS * self.lanes // 2)
        many, few = sorted(self.own, key=self.count, reverse=True)
        if self.count(few) > _MOST_DOTTED_ROWS:
            return
        ways = [
            [Reading.IN_PLACE] if operand is larger else self._readings(operand, steps[-1])
            for operand in self.operands
        ]
        for readings in itertools.product(*ways):
            for held in range(1, min(self.count(few), 4) + 1):
                most = min(_MOST_LOOSE_ROWS, (self.processor.registers - 2) // held - 1)
                unrolled = box(many, 1 << most.bit_length() - 1) | box(few, held)
                packed = {steps[-1]: self.lanes}
                yield self._priced(Choice(packed, unrolled, readings, steps, chunk, False))

    def _readings(self, operand: Operand, along: Axis | None = None) -> list[Reading]:
        is_ready = operand.is_plain and (along is None or operand.strides.get(along) == 1)
        return [Reading.IN_PLACE] if is_ready else [Reading.IN_PLACE, Reading.COPIED]

    def _steps(self, leader: Operand) -> list[Axis]:
        fastest = dict.fromkeys((*leader.order, *reversed(self.kernel.inner)))
        return [axis for axis in fastest if axis in self.kernel.inner][::-1]

    def _chunk(self, steps: list[Axis], points: int) -> Box:
        chunk = box(steps[::-1], points)
        first = next(iter(chunk))
        if isinstance(first.extent, int):
            chunk[first] = even_share(first.extent, chunk[first])
        return chunk

    def _tiles(
        self, run: list[Axis], rows: list[Axis], readings: tuple[Reading, ...], leader: Operand
    ) -> Iterator[Choice]:
        """The steps follow the memory of `leader`."""
        steps, registers = self._steps(leader), self.processor.registers
        streams = any(
            reading is Reading.IN_PLACE and self._is_spread(operand, run[0], steps[-1])
            for operand, reading in zip(self.operands, readings, strict=True)
        )
        chunk = self._chunk(steps, _STREAMED_STEPS if streams else _STEPS)
        is_fused = self.total.dtype.is_float and self.processor.features & {"fma", "neon"}
        for vectors in range(1, min(_MOST_VECTORS, -(-self.count(run) // self.lanes)) + 1):
            spare = registers - vectors - (1 if is_fused else 3)
            most = min(self._most_rows(rows), spare // vectors)
            packed = box(run, vectors * self.lanes)
            counts = {
                most,
                *(self._even_rows(rows, n) for n in (most, min(most, _MOST_LOOSE_ROWS))),
            }
            for unrolled in (box(rows, count) for count in sorted(counts, reverse=True)):
                yield self._priced(Choice(packed, unrolled, readings, steps, chunk, streams))

    def _is_spread(self, operand: Operand, along: Axis, step: Axis) -> bool:
        """Whether a strip of it, one tile wide, is slivers of rows that no cache holds together."""
        distance = operand.strides.get(step, 0) * self.itemsize
        is_far = distance > _MOST_VECTORS * self.processor.vector_bytes
        is_long = distance * self.extents[step] > self.processor.l1
        return along in operand.value.axes and is_far and is_long and not operand.windows

    def _most_rows(self, rows: list[Axis]) -> int:
        if not rows:
            return 1
        distance = max(operand.strides.get(rows[0], 0) for operand in self.operands)
        sets = _WAY_BYTES // math.gcd(distance * self.itemsize or 1, _WAY_BYTES)
        most = _MOST_ROWS if isinstance(self.kernel.points, int) else _MOST_LOOSE_ROWS
        return min(most, sets * max(4, self.processor.l1 // _WAY_BYTES // 2))

    def _even_rows(self, rows: list[Axis], most: int) -> int:
        """A count that leaves no thin tile at the end."""
        counts = box(rows, most)
        for axis in list(counts)[:1]:
            counts[axis] = even_share(self.extents[axis], counts[axis])
        return math.prod(counts.values())

    def _priced(self, choice: Choice) -> Choice:
        kernel, is_dot = self.kernel, choice.steps[-1] in choice.packed
        tile = choice.unrolled if is_dot else choice.unrolled | choice.packed
        chunks = math.prod(-(-self.extents[a] // choice.chunk.get(a, 1)) for a in kernel.inner)
        steps = self.tiles(choice, kernel.inner)
        prices = [
            self._load_cycles(choice, *x) for x in zip(self.operands, choice.readings, strict=True)
        ]
        cycles, variants = 0.0, list(self._variants(tile))
        for counts, number in variants:
            unrolled = {axis: counts[axis] for axis in choice.unrolled}
            width = math.prod(counts.get(axis, 1) for axis in choice.packed)
            vectors = -(-width // self.lanes)
            sums = math.prod(unrolled.values()) * vectors
            loading = 0.0
            for operand, price in zip(self.operands, prices, strict=True):
                axes = operand.value.axes
                needed = math.prod(count for axis, count in unrolled.items() if axis in axes)
                loading += price * needed * (1 if axes.isdisjoint(choice.packed) else vectors)
            step = max(sums / 2, loading, _LATENCY) + loading / 8 + vectors / 10
            ending = sums * (4 if is_dot else 1.5) + _TILE_CYCLES
            cycles += number * (steps * step + chunks * ending)
        rows = math.prod(choice.unrolled.values())
        cycles *= 1 + (len(variants) + max(0, rows - _MOST_LOOSE_ROWS) / 2) * _VARIANT_COST
        cycles *= self.count([axis for axis in kernel.outer if axis not in tile])
        cycles += sum(map(self._copy_cycles, [choice] * 2, self.operands, choice.readings))
        return replace(choice, cycles=cycles + self._epilogue_cycles(choice, tile))

    def _variants(self, tile: Box) -> Iterator[tuple[Box, int]]:
        """The shapes that tiles come in, and how many have each."""
        shapes = []
        for axis, count in tile.items():
            whole, rest = divmod(self.extents[axis], count)
            shapes.append([(count, whole), (rest, 1)] if rest else [(count, whole)])
        for shape in itertools.product(*shapes):
            counts = {axis: count for axis, (count, _) in zip(tile, shape, strict=True)}
            yield counts, math.prod(number for _, number in shape)

    def _load_cycles(self, choice: Choice, operand: Operand, reading: Reading) -> float:
        """For one register, inside the steps."""
        fastest = list(choice.packed)[-1]
        if reading is not Reading.IN_PLACE:
            steps = [window.step for window in operand.windows if window.outer == fastest]
            return 0.75 * steps[0] ** 2 if steps else 0.5
        extra = self._computing_cycles(operand)
        if fastest not in operand.value.axes:
            return 0.5 + extra
        distance = min(operand.strides.get(fastest, self.lanes), self.lanes)
        return 0.75 * min(distance**2, 2 * self.lanes) + extra  # it may straddle two lines

    def _computing_cycles(self, operand: Operand) -> float:
        varying = [v for v in operand.values if not v.axes.isdisjoint(self.kernel.inner)]
        guards = sum(isinstance(value, Load) and value.guarded for value in varying)
        return max(0, sum(map(cost, varying)) - 1) / 2 + 2 * guards

    def _copy_cycles(self, choice: Choice, operand: Operand, reading: Reading) -> float:
        if reading is Reading.IN_PLACE or (reading is Reading.COPIED and operand.is_constant):
            return 0
        along = [axis for axis in choice.packed if axis in operand.value.axes] or operand.order
        is_contiguous = not along or operand.strides.get(along[-1]) == 1 or along is operand.order
        crossing = choice.chunk if reading is Reading.PANELS else operand.order
        is_transposed = any(operand.strides.get(axis) == 1 for axis in crossing)
        each = 1.5 if is_contiguous else 4.5 if is_transposed else 1.5 * self.lanes
        each += self._computing_cycles(operand) / 2
        registers = operand.elements / self.lanes
        if reading is Reading.PANELS:
            rows = self.count([a for a in self.kernel.outer if a not in operand.value.axes])
            return registers * each * -(-rows // GROUP_ROWS)
        leaves_cache = operand.elements * self.itemsize > self.processor.l2 // 2
        return registers * (each + (10 if leaves_cache else 3)) + _KERNEL_CYCLES

    def _epilogue_cycles(self, choice: Choice, tile: Box) -> float:
        """Stores are as wide as the tile is along the result's fastest axis."""
        width = min(self.lanes, tile.get(self.stored[0], 1))
        each = 1.5 if self.stored[0] in choice.packed else 4
        return self.count(self.kernel.outer) / width * each
