"""Rewrites a contraction in the axes of its tiles, with the kernels that go before and after."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.graph.index import Axis, Index, Size, ceil_div, estimate, stride, substitute
from fusewright.kernel.axes import footprint
from fusewright.kernel.ir import Buffer, Kernel, Load, Store, Total, Value, Values, cost
from fusewright.kernel.sweeps import needed
from fusewright.llvm.processor import Processor
from fusewright.schedule.dim import Band, Tiles
from fusewright.schedule.split import split_totals
from fusewright.targets.cpu.schedule.contraction.choice import LONGEST_UNROLLED, Chooser
from fusewright.targets.cpu.schedule.contraction.cuts import Cut, dense, tidied
from fusewright.targets.cpu.schedule.contraction.model import (
    ContractionSchedule,
    Nested,
    Prefetch,
    counter_symbol,
    points,
)
from fusewright.targets.cpu.schedule.contraction.operands import Operand
from fusewright.targets.cpu.schedule.contraction.overrides import band, choice_for
from fusewright.targets.cpu.schedule.contraction.product import GROUP_ROWS, Choice, Reading
from fusewright.targets.cpu.schedule.solver import solve

_CYCLES_PER_NS = 3.5
# A sum is shared out in parts at least this long, if there are too few tiles to go round.
_WANTED_TILES, _SHORTEST_PART = 64, 4096
_MOST_SUM_BYTES = 128 << 10
# Halves that are used no more often than this take longer to fetch than to widen at each use.
_FEW_USES = 64
_UNROLL = 2


class ScheduledContraction(NamedTuple):
    """The kernels `before` and `after` it are ordinary ones."""

    before: list[Kernel]
    kernel: Kernel
    schedule: ContractionSchedule
    after: list[Kernel]


def reuses_operands(kernel: Kernel) -> bool:
    """Whether the kernel is a contraction that gains from a tile. Others are plain reductions."""
    totals = [value for value in kernel.values if isinstance(value, Total)]
    if not kernel.is_contraction or len(totals) > 1:
        return False
    left, right = (operand.axes for operand in totals[0].operands)
    return not (left ^ right).isdisjoint(kernel.outer)


def solve_contraction(
    kernel: Kernel, processor: Processor, constants: Collection[Buffer], tiles: Tiles | None = None
) -> ScheduledContraction:
    """What is copied from `constants` alone costs nothing. `tiles` are a user's."""
    chooser, choice, after = _split(kernel, processor, constants)
    choice = choice_for(chooser, tiles) if tiles else choice
    return _Rewriter(chooser, choice).rewrite()._replace(after=after)


def contraction_band(kernel: Kernel, processor: Processor, constants: Collection[Buffer]) -> Band:
    return band(_split(kernel, processor, constants)[0])


def _split(
    kernel: Kernel, processor: Processor, constants: Collection[Buffer]
) -> tuple[Chooser, Choice, list[Kernel]]:
    """A long sum with few results is cut into parts, which the kernels of the list add up."""
    chooser = Chooser(kernel, processor, constants)
    choice, after = chooser.choose(), []
    longest = max(kernel.inner, key=chooser.extents.__getitem__)
    parts = min(
        _WANTED_TILES // chooser.tiles(choice, kernel.outer),
        chooser.count(kernel.inner) // _SHORTEST_PART,
    )
    if parts > 1:
        size = -(-chooser.extents[longest] // (parts * chooser.lanes)) * chooser.lanes
        if size < chooser.extents[longest]:
            kernel, *after = split_totals(kernel, longest, size)
            chooser = Chooser(kernel, processor, constants)
            choice = chooser.choose()
    return chooser, choice, after


class _Rewriter:
    def __init__(self, chooser: Chooser, choice: Choice) -> None:
        kernel = chooser.kernel
        self.chooser, self.choice, self.lanes = chooser, choice, chooser.lanes
        self.numbers = itertools.count(max(axis.number for axis in kernel.axes) + 1)
        self.is_dot = choice.is_dot
        counts = choice.packed | choice.unrolled | choice.chunk
        self.cuts = {
            axis: Cut.of(axis, counts.get(axis, 1), self.numbers, kernel.limits.get(axis))
            for axis in kernel.axes
        }
        self.mapping = {axis: cut.index for axis, cut in self.cuts.items()}
        self.limits = {
            axis: substitute(limit, self.mapping)
            for cut in self.cuts.values()
            for axis, limit in cut.limits.items()
        }
        self.unrolled = self._within(choice.unrolled)
        self.steps = self._within(chooser.walked_steps(choice))
        self.packed = self.steps[-1:] if self.is_dot else self._within(choice.packed)
        self.tile = self.unrolled if self.is_dot else self.unrolled + self.packed
        self.symbols: dict[Axis, Index] = {
            a: counter_symbol(a) for a in self._counters(kernel.axes)
        }

    def _counters(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(counter for axis in axes for counter in self.cuts[axis].counters)

    def _within(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(part for axis in axes for part in self.cuts[axis].within)

    def rewrite(self) -> ScheduledContraction:
        chooser, choice = self.chooser, self.choice
        batch, panels, tiles = self._roles()
        depth, values = self._counters(choice.steps), Values()
        before: list[Kernel] = []
        pairs = zip(chooser.operands, choice.readings, strict=True)
        operands = tuple(self._operand(values, *pair, before) for pair in pairs)
        total = values.total("add", operands, depth + self.steps)
        swapped: dict[Value, Value] = {chooser.total: total}
        stores = values.copy(chooser.kernel.stores, self.mapping, depth + self.steps, swapped.get)
        outer = batch + panels + tiles + self.tile
        kernel = Kernel(
            outer, depth + self.steps, tuple(stores), self.limits, chooser.kernel.origins
        )
        factors, packing = list(operands), None
        if Reading.PANELS in choice.readings:
            side, steps = choice.readings.index(Reading.PANELS), self._within(choice.steps)
            factors[side] = panel = self._on_stack("panel", total, steps, self.packed)
            filling = Store(panel.buffer, panel.offset, operands[side])
            packing = self._nested(steps + self.packed, [filling], is_panel=True)
        rows, row = ((), self.unrolled) if self.is_dot else (self.unrolled, self.packed)
        sums = self._on_stack("sums", total, rows, row)
        finishing = Values().copy(stores, {}, (), {total: sums}.get)
        schedule = ContractionSchedule(
            batch=batch,
            panels=panels,
            depth=depth,
            tiles=tiles,
            largest_group=self._largest_group(estimate(sums.buffer.nbytes)),
            unrolled=self.unrolled,
            packed=self.packed,
            lanes=self.lanes,
            steps=self.steps,
            unroll=self._unroll(),
            slides=choice.slides,
            factors=tuple(factors),
            sums=sums,
            packing=packing,
            epilogue=self._nested(self.tile, finishing),
            prefetches=tuple(self._prefetches(operands, tiles)),
            awaited=tuple(self._awaited(kernel)),
            work=self._work(),
        )
        return ScheduledContraction(before, kernel, schedule, [])

    def _roles(self) -> tuple[tuple[Axis, ...], ...]:
        """The counters of the batch, the panels and the tiles, slowest first."""
        chooser, choice = self.chooser, self.choice
        many, few = sorted(chooser.own, key=chooser.count, reverse=True)
        if not self.is_dot:
            many, few = sorted(chooser.own, key=choice.packed.keys().isdisjoint)
        if not set(choice.packed).isdisjoint(chooser.shared):
            many, few = [], many + few
        elif choice.streams or not few:
            many, few = [], few + many
        batch = [axis for axis in chooser.stored if axis not in many and axis not in few]
        return tuple(self._counters(axes[::-1]) for axes in (batch, many, few))

    def _operand(
        self, values: Values, operand: Operand, reading: Reading, before: list[Kernel]
    ) -> Value:
        if reading is not Reading.COPIED:
            return values.moved(operand.value, self.mapping)
        across = {} if self.is_dot else self.choice.packed
        across = {axis: count for axis, count in across.items() if axis in operand.value.axes}
        steps = self.choice.steps if across or self.is_dot else []
        stored = (
            operand.unwidened if across and self.chooser.uses(operand) <= _FEW_USES else operand
        )
        kernel, buffer, offset = stored.copied(across, steps, self.lanes, self.numbers)
        kernel = tidied(kernel, self.chooser.processor, self.numbers)
        before.append(replace(kernel, outer=(*self.chooser.gates, *kernel.outer)))
        return values.cast(
            values.load(buffer, substitute(offset, self.mapping)), operand.value.dtype
        )

    def _on_stack(
        self, name: str, total: Value, rows: tuple[Axis, ...], row: tuple[Axis, ...]
    ) -> Load:
        width = ceil_div(points(row), self.lanes) * self.lanes
        buffer = Buffer(name, total.dtype, points(rows) * width)
        offset = dense(rows) * width + dense(row)
        return Load(total.dtype, (), frozenset(rows + row), buffer, offset, False)

    def _nested(
        self, axes: tuple[Axis, ...], stores: Sequence[Store], is_panel: bool = False
    ) -> Nested:
        processor = self.chooser.processor
        limits = {axis: self.limits[axis] for axis in axes if axis in self.limits}
        kernel = Kernel(axes, (), tuple(Values().copy(stores, self.symbols, ())), limits)
        kernel = tidied(kernel, processor, self.numbers, is_panel)
        kernel = replace(
            kernel,
            stores=tuple(Values().copy(kernel.stores, self.symbols, ())),
            limits={axis: substitute(end, self.symbols) for axis, end in kernel.limits.items()},
        )
        return Nested(kernel, solve(kernel, processor))

    def _largest_group(self, sum_bytes: int) -> int:
        """Enough tiles to make a panel worth its fetching, and few enough to stay in the cache."""
        most = _MOST_SUM_BYTES // sum_bytes
        return (
            most
            if self.choice.streams
            else min(most, GROUP_ROWS // estimate(points(self.unrolled)) + 1)
        )

    def _unroll(self) -> int:
        extent = estimate(self.steps[-1].extent)
        if self.is_dot or not (self.chooser.is_fused or self.choice.slides):
            return 1  # separate products would wait in registers that the sums need
        return extent if extent <= LONGEST_UNROLLED else _UNROLL

    def _prefetches(
        self, operands: tuple[Value, ...], tiles: tuple[Axis, ...]
    ) -> Iterator[Prefetch]:
        """Of the operands that are too large to be waiting in the cache."""
        if self.is_dot or self.choice.streams:
            return
        for value in operands:
            for load in Operand(self.chooser.kernel, value, ()).loads[:1]:
                along = tuple(axis for axis in self.tile if axis in load.axes)
                is_row = len(along) == len(self.steps) == 1
                is_large = footprint(load) >= self.chooser.processor.l2 // 4
                if is_large and not load.shift and (is_row or along == self.packed):
                    yield Prefetch(load, along, shared=load.axes.isdisjoint(tiles))

    def _awaited(self, kernel: Kernel) -> Iterator[Load]:
        """The epilogue's large operands, of which each tile takes a few short runs."""
        for value in needed(kernel, [store.value for store in kernel.stores]):
            if isinstance(value, Load) and not value.shift and not self.is_dot:
                is_large = footprint(value) > 2 * self.chooser.processor.l2
                if is_large and stride(value.offset, self.tile[-1]) == 1:
                    yield value

    def _work(self) -> Size:
        chooser, kernel = self.chooser, self.chooser.kernel
        finishing = sum(cost(value) for value in kernel.values if value.axes <= {*kernel.outer})
        cycles = self.choice.cycles + chooser.count(kernel.outer) * finishing / chooser.lanes / 2
        if isinstance(kernel.points, int):
            return int(cycles / _CYCLES_PER_NS)
        each = cycles / _CYCLES_PER_NS / chooser.count(kernel.axes)
        return kernel.points * max(1, int(4096 * each)) // 4096
