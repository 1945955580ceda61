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
from fusewright.llvm.processor import NON_TEMPORAL, Processor
from fusewright.schedule.dim import Band, Tiles
from fusewright.schedule.tiling import contiguous_axes, traffic
from fusewright.targets.cpu.schedule.contraction.choice import LONGEST_UNROLLED, Chooser
from fusewright.targets.cpu.schedule.contraction.cuts import Cut, dense, tidied
from fusewright.targets.cpu.schedule.contraction.forms import best_form, in_runs
from fusewright.targets.cpu.schedule.contraction.model import (
    ContractionSchedule,
    Nested,
    Prefetch,
    counter_symbol,
    points,
)
from fusewright.targets.cpu.schedule.contraction.operands import Operand
from fusewright.targets.cpu.schedule.contraction.overrides import band, choice_for
from fusewright.targets.cpu.schedule.contraction.product import (
    FEW_ROWS,
    Choice,
    Reading,
)
from fusewright.targets.cpu.schedule.solver import solve

_MOST_SUM_BYTES = 128 << 10  # of stack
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
    form = best_form(kernel, processor, constants)
    form = form._replace(choice=choice_for(form.chooser, tiles)) if tiles else in_runs(form)
    copies, tiled, schedule = _Rewriter(form.chooser, form.choice).rewrite()
    return ScheduledContraction([*form.before, *copies], tiled, schedule, form.after)


def contraction_band(kernel: Kernel, processor: Processor, constants: Collection[Buffer]) -> Band:
    return band(best_form(kernel, processor, constants).chooser)


class _Rewriter:
    def __init__(self, chooser: Chooser, choice: Choice) -> None:
        kernel = chooser.kernel
        self.chooser, self.choice, self.lanes = chooser, choice, chooser.lanes
        self.numbers = itertools.count(max(axis.number for axis in kernel.axes) + 1)
        self.sums_lanes = choice.sums_lanes
        counts = choice.packed | choice.unrolled | choice.chunk
        counts |= {axis: chooser.extents[axis] for axis in chooser.fields}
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
        self.packed = self.steps[-1:] if self.sums_lanes else self._within(choice.packed)
        self.tile = self.unrolled if self.sums_lanes else self.unrolled + self.packed
        self.symbols: dict[Axis, Index] = {
            a: counter_symbol(a) for a in self._counters(kernel.axes)
        }

    def _counters(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(counter for axis in axes for counter in self.cuts[axis].counters)

    def _within(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(part for axis in axes for part in self.cuts[axis].within)

    def rewrite(self) -> tuple[list[Kernel], Kernel, ContractionSchedule]:
        chooser, choice = self.chooser, self.choice
        batch, panels, tiles = self._roles()
        depth, values = self._counters(choice.steps), Values()
        before: list[Kernel] = []
        pairs = zip(chooser.operands, choice.readings, strict=True)
        operands = tuple(self._operand(values, *pair, before) for pair in pairs)
        fields = tuple(chooser.fields)
        inner = depth + self.steps + fields
        total = values.total("add", operands, inner)
        swapped: dict[Value, Value] = {chooser.total: total}
        stores = values.copy(chooser.kernel.stores, self.mapping, inner, swapped.get)
        outer = batch + panels + tiles + self.tile
        kernel = Kernel(outer, inner, tuple(stores), self.limits, chooser.kernel.origins)
        factors, packing = list(operands), None
        if Reading.PANELS in choice.readings:
            side, steps = choice.readings.index(Reading.PANELS), self._within(choice.steps) + fields
            factors[side] = panel = self._on_stack("panel", total, steps, self.packed)
            filling = Store(panel.buffer, panel.offset, operands[side])
            packing = self._nested(steps + self.packed, [filling], is_panel=True)
        rows, row = ((), self.unrolled) if self.sums_lanes else (self.unrolled, self.packed)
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
            fields=fields,
            dot=chooser.dot,
            unroll=self._unroll(factors),
            slides=choice.slides,
            factors=tuple(factors),
            row_factors=operands if self._widens() else None,
            sums=sums,
            packing=packing,
            epilogue=self._nested(self.tile, finishing),
            prefetches=tuple(self._prefetches(operands, tiles)),
            awaited=tuple(self._awaited(kernel)),
            work=self._work(),
        )
        return before, kernel, schedule

    def _roles(self) -> tuple[tuple[Axis, ...], ...]:
        """The counters of the batch, the panels and the tiles, slowest first."""
        chooser, choice = self.chooser, self.choice
        is_depthwise = not all(chooser.own) and any(x.windows for x in chooser.operands)
        if is_depthwise and Reading.PANELS not in choice.readings:
            # In the order of memory, a thread reads long runs, and those that it has just written.
            return (), (), self._counters(chooser.stored[::-1])
        many, few = sorted(chooser.own, key=chooser.count, reverse=True)
        if not self.sums_lanes:
            many, few = sorted(chooser.own, key=choice.packed.keys().isdisjoint)
        if not set(choice.packed).isdisjoint(chooser.shared):
            many, few = [], many + few
        elif choice.streams or not (few or self._is_one_stream()):
            many, few = [], few + many
        batch = [axis for axis in chooser.stored if axis not in many and axis not in few]
        return tuple(self._counters(axes[::-1]) for axes in (batch, many, few))

    def _is_one_stream(self) -> bool:
        """Whether finishing each tile's sum before the next reads the larger operand in order."""
        pairs = zip(self.chooser.operands, self.choice.readings, strict=True)
        return max(pairs, key=lambda pair: pair[0].elements)[1] is Reading.COPIED

    def _operand(
        self, values: Values, operand: Operand, reading: Reading, before: list[Kernel]
    ) -> Value:
        if not self.chooser.is_copied(operand, reading):
            return values.moved(operand.value, self.mapping)
        parts: Sequence[Value] = [operand.value]
        if self.chooser.stays_narrow(operand):
            parts = [load for load in operand.loads if not load.axes.isdisjoint(self.choice.steps)]
        copies = {x: self._copied(values, replace(operand, value=x), before) for x in parts}
        return values.moved(operand.value, self.mapping, copies.get)

    def _copied(self, values: Values, operand: Operand, before: list[Kernel]) -> Value:
        chooser, choice = self.chooser, self.choice
        across = {} if self.sums_lanes else choice.packed
        across = {axis: count for axis, count in across.items() if axis in operand.value.axes}
        steps = [*choice.steps, *chooser.fields] if across else []
        if self.sums_lanes:
            steps = [*chooser.fields, *choice.steps]
        kernel, buffer, offset = operand.copied(across, steps, self.lanes, self.numbers)
        before.append(tidied(kernel, chooser.processor, self.numbers))
        return values.load(buffer, substitute(offset, self.mapping))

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
        repeats = 1 if is_panel else self.chooser.tiles(self.choice, self.chooser.kernel.outer)
        return Nested(kernel, solve(kernel, processor, repeats=repeats))

    def _widens(self) -> bool:
        """Whether an operand is widened from a narrow copy, or from bytes as they lie."""
        chooser = self.chooser
        return any(
            chooser.stays_narrow(x)
            if reading is not Reading.IN_PLACE
            else x.is_widened and x.loads[0].dtype.bits == 8
            for x, reading in zip(chooser.operands, self.choice.readings, strict=True)
        )

    def _largest_group(self, sum_bytes: int) -> int:
        """Enough tiles to make a panel worth its fetching, and few enough to stay in the cache."""
        most = _MOST_SUM_BYTES // sum_bytes
        enough = self.chooser.processor.panel_rows // estimate(points(self.unrolled)) + 1
        return most if self.choice.streams else min(most, enough)

    def _unroll(self, factors: Sequence[Value]) -> int:
        extent = estimate(self.steps[-1].extent)
        is_simple = self.chooser.is_fused and all(isinstance(x, Load) for x in factors)
        if self.sums_lanes or not (is_simple or self.choice.slides):
            return 1  # the next step's values would wait in registers that the sums need
        return extent if extent <= LONGEST_UNROLLED else _UNROLL

    def _prefetches(
        self, operands: tuple[Value, ...], tiles: tuple[Axis, ...]
    ) -> Iterator[Prefetch]:
        """Of the operands that may well not be waiting in the cache.

        A small one that is used only a few times counts too: it may be one of many in a model.
        """
        chooser, processor = self.chooser, self.chooser.processor
        for value, operand in zip(operands, chooser.operands, strict=True):
            has_few_uses = chooser.uses(operand) <= FEW_ROWS
            least = processor.l1 if has_few_uses else processor.l2 // 4
            loads = Operand(chooser.kernel, value, ()).main_loads
            in_runs = self.choice.in_runs and len(tiles) == 1 and tiles[0] in value.axes
            for load in loads[:1] if in_runs else loads:
                along = tuple(axis for axis in self.tile if axis in load.axes)
                if footprint(load) >= least and self._can_prefetch(load, along):
                    ahead = self._bytes_ahead(load, along)
                    yield Prefetch(
                        load,
                        along,
                        shared=load.axes.isdisjoint(tiles),
                        streams=self.choice.streams,
                        has_few_uses=has_few_uses,
                        ahead=ahead,
                        level=self._level(ahead, has_few_uses),
                        run_rows=len(loads) * in_runs,
                    )

    def _level(self, ahead: int, has_few_uses: bool) -> int:
        processor = self.chooser.processor
        if has_few_uses and processor.bypasses_l3:
            return NON_TEMPORAL
        return 1 if 3 * ahead <= processor.l1 else 2

    def _can_prefetch(self, load: Load, along: tuple[Axis, ...]) -> bool:
        is_rows = len(along) == 1 and (len(self.steps) == 1 or self.sums_lanes)
        is_regular = along == self.packed or (is_rows and not self.choice.streams)
        return is_regular and not load.shift and load.axes.isdisjoint(self.chooser.fields)

    def _bytes_ahead(self, load: Load, along: tuple[Axis, ...]) -> int:
        """0 unless a tile's part is one run. Rows that are read side by side must be whole."""
        walked = along + self.steps
        if set(walked) != set(contiguous_axes(load)[: len(walked)]):
            return 0
        rows = estimate(points(walked)) * load.dtype.itemsize if self.sums_lanes else 0
        return max(self.chooser.processor.product_prefetch_bytes, rows)

    def _awaited(self, kernel: Kernel) -> Iterator[Load]:
        """The epilogue's large operands, of which each tile takes a few short runs."""
        for value in needed(kernel, [store.value for store in kernel.stores]):
            if isinstance(value, Load) and not value.shift and not self.sums_lanes:
                is_large = footprint(value) > 2 * self.chooser.processor.l2
                if is_large and stride(value.offset, self.tile[-1]) == 1:
                    yield value

    def _work(self) -> Size:
        chooser, kernel = self.chooser, self.chooser.kernel
        finishing = sum(cost(value) for value in kernel.values if value.axes <= {*kernel.outer})
        cycles = self.choice.cycles + chooser.count(kernel.outer) * finishing / chooser.lanes / 2
        processor, moved = chooser.processor, traffic(kernel)
        if moved > processor.l2:  # decoding waits for memory, which more cores read faster
            cycles = max(cycles, moved / processor.memory_bytes_per_cycle)
        if isinstance(kernel.points, int):
            return int(cycles / processor.cycles_per_ns)
        each = cycles / processor.cycles_per_ns / chooser.count(kernel.axes)
        return kernel.points * max(1, int(4096 * each)) // 4096
