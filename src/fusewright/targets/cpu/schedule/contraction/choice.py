"""Chooses a contraction's register tile, and how each operand is read, by counting cycles.

The lanes can lie along the axes that only one operand has, along those that both have, or along a
summed axis. The first suits most matrix products and convolutions, the second depthwise ones,
and the third a few rows against a transposed matrix.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from fusewright.graph.index import Axis
from fusewright.kernel.ir import Const
from fusewright.llvm.processor import WAY
from fusewright.schedule.tiling import contiguous_axes, even_share
from fusewright.targets.cpu.schedule.contraction.cuts import Box, box
from fusewright.targets.cpu.schedule.contraction.cycles import cycles
from fusewright.targets.cpu.schedule.contraction.operands import Operand
from fusewright.targets.cpu.schedule.contraction.product import (
    FEW_ROWS,
    MOST_LOOSE_ROWS,
    Choice,
    Product,
    Reading,
)

# A sum starts afresh after this many steps, as a BLAS's does, which bounds its rounding error.
_STEPS = 384
_FEWEST_STEPS = 96  # with fewer, adding up the chunks would show
_MOST_VECTORS, _MOST_ROWS = 6, 14
LONGEST_UNROLLED = 7


class Chooser(Product):
    def candidates(self) -> Iterator[Choice]:
        ways = self._along_own(0), self._along_own(1), self._along_shared(), self._along_steps()
        return (replace(x, cycles=cycles(self, x)) for x in itertools.chain(*ways))

    def cheapest(self, choices: Iterable[Choice]) -> Choice:
        return self._with_near_panel(min(choices, key=lambda choice: choice.cycles))

    def _with_near_panel(self, choice: Choice) -> Choice:
        """Shortens the chunks until a panel takes half of the first cache, and so stays in it.

        They keep the square root of the sum's length, at which its rounding error is least.
        """
        step, lanes = choice.steps[-1], self.lanes
        if Reading.PANELS not in choice.readings or self.kernel.inner != (step,) or choice.streams:
            return choice
        row = -(-math.prod(choice.packed.values()) // lanes) * self.processor.vector_bytes
        steps = max(self.processor.l1 // 2 // row, _FEWEST_STEPS, math.isqrt(self.extents[step]))
        if 2 * choice.chunk.get(step, 1) <= 3 * steps:
            return choice
        wanted, squares = steps // lanes, -(-self.extents[step] // lanes)  # as it is transposed
        shares = (even_share(squares, most) for most in (wanted * 4 // 3, wanted))
        share = min(shares, key=lambda n: abs(n - wanted))
        return replace(
            choice, chunk={step: lanes * (share if isinstance(step.extent, int) else wanted)}
        )

    def walked_steps(self, choice: Choice) -> list[Axis]:
        """A tile can walk its own panel in any order, so it follows the other operand's windows.

        Visiting all taps at each channel would keep more lines in use than the first cache holds.
        """
        windowed = [operand for operand in self.operands if operand.windows]
        if Reading.PANELS not in choice.readings or not windowed:
            return choice.steps
        orders = choice.steps, self._steps(windowed[0])
        return max(orders, key=lambda steps: choice.chunk.get(steps[-1], 1))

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
        elif self.stays_narrow(wide) and self.uses(wide) > self.processor.panel_widening_rows:
            runs = {Reading.PANELS: runs[Reading.COPIED]}
        for (reading, run), second in itertools.product(runs.items(), self._readings(other)):
            readings = (second, reading) if side else (reading, second)
            leader = other if self.is_copied(wide, reading) and not wide.windows else wide
            rows = self.own[1 - side] or [a for a in (*own, *self.shared) if a not in run]
            yield from self._tiles(run, rows, readings, leader)
            if self.stored[0] in rows[1:]:
                yield from self._tiles(run, [a for a in self.stored if a in rows], readings, leader)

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
        chunk = self._chunk(steps, _STEPS * self.lanes)
        many, few = sorted(self.own, key=self.count, reverse=True)
        if self.count(few) > FEW_ROWS:
            return
        ways = [
            [Reading.IN_PLACE] if operand is larger else self._readings(operand, steps[-1])
            for operand in self.operands
        ]
        # Long rows are fetched a whole tile ahead, which should fit the first cache.
        row_bytes = larger.distance(steps[-1]) * self.count(steps)
        fitting = self.processor.product_prefetch_bytes // row_bytes
        rows = min(MOST_LOOSE_ROWS, max(self.processor.fma_latency_cycles, fitting))
        for readings in itertools.product(*ways):
            for held in range(1, min(self.count(few), 4) + 1):
                most = (self.processor.registers - 2) // held - 1
                if larger.windows:  # its rows overlap, so more of them cost no more fetching
                    count = min(most, _MOST_ROWS)
                else:
                    count = 1 << min(rows, most).bit_length() - 1
                unrolled = box(many, count) | box(few, held)
                packed = {steps[-1]: self.lanes}
                yield Choice(packed, unrolled, readings, steps, chunk)

    def _readings(self, operand: Operand, along: Axis | None = None) -> list[Reading]:
        is_ready = operand.is_plain and (along is None or operand.strides.get(along) == 1)
        is_final = is_ready or self.stays_narrow(operand)
        return [Reading.IN_PLACE] if is_final else [Reading.IN_PLACE, Reading.COPIED]

    def _steps(self, leader: Operand) -> list[Axis]:
        fastest = dict.fromkeys((*leader.order, *reversed(self.kernel.inner)))
        return [axis for axis in fastest if axis in self.stepped][::-1]

    def _chunk(self, steps: list[Axis], points: int) -> Box:
        chunk = box(steps[::-1], points // self.count(self.fields))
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
        # Prefetchers follow only so many rows that lie far apart. Reading more of them at a time
        # pays only where a tile has many sums to store in between.
        streamed = self.processor.prefetch_streams * min(4, self.count(rows)) // 2
        chunk = self._chunk(steps, streamed if streams else _STEPS)
        pairs = zip(self.operands, readings, strict=True)
        computed = [x for x, reading in pairs if self.is_computed_in_steps(x, reading)]
        constants = sum(isinstance(value, Const) for x in computed for value in x.values)
        temporaries = (1 if self.is_fused else 2) + min(2, constants)
        held = 2 if constants and self.fields else 1  # a loaded register, beside its field
        for vectors in range(1, min(_MOST_VECTORS, -(-self.count(run) // self.lanes)) + 1):
            spare = registers - vectors * held - temporaries
            most = min(self._most_rows(rows), spare // vectors)
            if most < 1:
                break
            packed = box(run, vectors * self.lanes)
            counts = {
                most,
                *(self._even_rows(rows, n) for n in (most, min(most, MOST_LOOSE_ROWS))),
            }
            for unrolled in (box(rows, count) for count in sorted(counts, reverse=True)):
                yield Choice(packed, unrolled, readings, steps, chunk, streams)
            yield from self._sliding(packed, rows, readings, steps)

    def _sliding(
        self, packed: Box, rows: list[Axis], readings: tuple[Reading, ...], steps: list[Axis]
    ) -> Iterator[Choice]:
        """Where each row takes whole registers of its own, the next tap can have them again."""
        vectors = -(-math.prod(packed.values()) // self.lanes)
        wide = [x for x in self.operands if not x.value.axes.isdisjoint(packed)]
        for window in (window for operand in wide for window in operand.windows):
            taps = window.tap.extent
            most = (self.processor.registers - 2 - vectors) // (vectors * (1 + window.step))
            is_short = isinstance(taps, int) and taps <= LONGEST_UNROLLED
            if window.outer in rows[:1] and is_short and most > 1:
                order = [*(axis for axis in steps if axis != window.tap), window.tap]
                unrolled = box(rows[:1], self._even_rows(rows[:1], min(most, _MOST_ROWS)))
                chunk = self._chunk(order, _STEPS)
                yield Choice(packed, unrolled, readings, order, chunk, slides=True)

    def _is_spread(self, operand: Operand, along: Axis, step: Axis) -> bool:
        """Whether a strip of it, one tile wide, is slivers of rows that no cache holds together."""
        distance = operand.distance(step)
        is_far = distance > _MOST_VECTORS * self.processor.vector_bytes
        is_long = distance * self.extents[step] > self.processor.l1
        return along in operand.value.axes and is_far and is_long and not operand.windows

    def _most_rows(self, rows: list[Axis]) -> int:
        if not rows:
            return 1
        distance = max(operand.distance(rows[0]) for operand in self.operands)
        sets = WAY // math.gcd(distance or 1, WAY)
        most = _MOST_ROWS if isinstance(self.kernel.points, int) else MOST_LOOSE_ROWS
        # Rows may take two thirds of a set's ways: the other operand needs the rest.
        return min(most, sets * max(4, self.processor.l1 // WAY * 2 // 3))

    def _even_rows(self, rows: list[Axis], most: int) -> int:
        """A count that leaves no thin tile at the end."""
        counts = box(rows, most)
        for axis in list(counts)[:1]:
            if isinstance(axis.extent, int) or self.is_likely_short(axis):
                counts[axis] = even_share(self.extents[axis], counts[axis])
        return math.prod(counts.values())
