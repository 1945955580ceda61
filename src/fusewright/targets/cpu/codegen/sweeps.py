"""Emits the passes over a kernel's inner axes, for one tile of its outer ones."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from fusewright.graph.index import Axis, at_most, maximum
from fusewright.kernel.ir import Kernel, Load, Running, Store, Total, Value, cost
from fusewright.kernel.sweeps import Sweep, needed, sweeps
from fusewright.llvm.builder import Reg
from fusewright.llvm.math.lanes import spilled
from fusewright.llvm.processor import LINE
from fusewright.llvm.reducing import combine_all, combiner
from fusewright.llvm.scalar import from_memory, memory_type, to_memory
from fusewright.targets.cpu.codegen.accumulate import Accumulator, CompensatedSum, LaneScan, factors
from fusewright.targets.cpu.codegen.blocks import blocks
from fusewright.targets.cpu.codegen.loops import Body, walk
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.codegen.row_buffers import RowBuffers
from fusewright.targets.cpu.codegen.search import are_decided, is_settled
from fusewright.targets.cpu.codegen.tiles import Layout, Slot, Tile
from fusewright.targets.cpu.codegen.values import compute_ready
from fusewright.targets.cpu.schedule.model import Loop, Schedule, Tail
from fusewright.targets.cpu.schedule.search import is_search

# Ends the work on a tile: does its stores and, if the flag is set, its prefetches.
Finish = Callable[[Place, Sequence[Store], bool], None]


class Sweeper:
    def __init__(
        self, kernel: Kernel, schedule: Schedule, buffers: RowBuffers, finish: Finish
    ) -> None:
        self.kernel, self.schedule, self.buffers, self.finish = kernel, schedule, buffers, finish
        self.sweeps = sweeps(kernel)
        self.saved: frozenset[Value] = frozenset()
        # Memory would lie idle during the costliest sweep, so that is where to prefetch.
        self.costliest = max(self.sweeps, key=self._cost, default=None)

    def emit(self, place: Place, part: slice) -> Place:
        """Emits some of the sweeps. Returns a place that knows all totals so far."""
        kernel, loops = self.kernel, self.schedule.inner
        is_whole = all(x.tile == x.axis.extent and x.axis not in kernel.limits for x in loops)
        if is_whole and not self.schedule.by_row:  # the rows stay in registers throughout
            for loop in loops:
                place = place.at(loop.axis, place.index(0), loop.tile)
        earlier = self.sweeps[: part.start or 0]
        self.saved = self._saved_by(earlier)
        place.known.update({t: self.buffers.restore(place, t) for x in earlier for t in x.totals})
        for sweep in self.sweeps[part]:
            totals = (self._by_row if self.schedule.by_row else self._at_once)(place, sweep)
            place.known.update(totals)
            for total in totals if self.schedule.by_block else ():
                self.buffers.save(place, total)
        return place

    def _cost(self, sweep: Sweep) -> int:
        earlier = self.sweeps[: self.sweeps.index(sweep)]
        restored = self._saved_by(earlier)
        return sum(cost(v) for v in needed(self.kernel, sweep.roots, restored) if v not in restored)

    def _saved_by(self, done: Sequence[Sweep]) -> frozenset[Value]:
        roots = [value for sweep in done for value in sweep.roots]
        return self.buffers.kept.intersection(needed(self.kernel, roots))

    def _needed(self, sweep: Sweep) -> list[Value]:
        """What the sweep's loop computes or restores."""
        kept = [value for value in needed(self.kernel, sweep.roots) if value in self.buffers.kept]
        roots = [value for total in sweep.totals for value in factors(total)]
        roots += [value for store in sweep.stores for value in store.operands]
        return needed(self.kernel, roots + [v for v in kept if v not in self.saved], self.saved)

    def _row_values(self, sweep: Sweep) -> list[Value]:
        """What the sweep needs that is the same all along a row."""
        stop = self.saved if self.buffers.fits is None else frozenset()
        values = needed(self.kernel, sweep.roots, stop)
        return [value for value in values if value.axes.isdisjoint(self.kernel.inner)]

    def _at_once(self, place: Place, sweep: Sweep) -> dict[Value, Tile]:
        compute_ready(place, self._row_values(sweep))
        return {
            total: tile.fold(place.layout(total.axes), combiner(total.reducer, total.dtype))
            for total, tile in self._pass(place, sweep).items()
        }

    def _by_row(self, place: Place, sweep: Sweep) -> dict[Value, Tile]:
        """Each row leaves a register of partial totals, and those are reduced together."""
        fn, axis, lanes = place.fn, self.schedule.outer[-1].axis, self.schedule.lanes
        count, row_values = place.counts[axis], self._row_values(sweep)
        shared = [v for v in row_values if axis in v.axes and not isinstance(v, Load)]
        compute_ready(place, needed(self.kernel, shared))
        spills = {t: fn.alloca(count * lanes * t.dtype.itemsize, LINE) for t in sweep.totals}
        scalars = {v: spilled(to_memory(place.known[v].only, v.dtype)) for v in shared}
        live = place.live[axis].intrinsic("smin", count) if axis in place.live else count
        batch = place if self.schedule.by_block else self.buffers.starting_at(place, {})
        group = self.schedule.rows_at_once

        def each_row(batch: Place) -> None:
            with fn.loop(0, live, group) as step:
                rows = batch.at(axis, place.bound[axis] + step, group if group > 1 else None)
                rows = replace(rows, packed=self.schedule.packed)
                for value, spill in scalars.items():
                    type = memory_type(value.dtype)
                    loaded = (spill.offset(type, step + k).load(type) for k in range(group))
                    own = (from_memory(scalar, value.dtype) for scalar in loaded)
                    rows.known[value] = Tile.of(rows.layout({axis}), own)
                compute_ready(rows, row_values)
                for total, tile in self._pass(rows, sweep).items():
                    for k, partial in enumerate(_partial_totals(total, tile, axis, group)):
                        spills[total].offset(partial.type, step + k).store(partial)

        if most := self.schedule.short_row:
            (along,) = self.kernel.inner
            length = place.index(along.extent)
            short = batch.at(along, place.index(0), most, length)
            is_short = (length - 1).compare("ult", most)
            fn.branch(is_short, lambda: each_row(short), lambda: each_row(batch))
        else:
            each_row(batch)
        return {total: self._gathered(place, total, spill) for total, spill in spills.items()}

    def _gathered(self, place: Place, total: Total, spill: Reg) -> Tile:
        """The totals of a batch of rows, from a register of partial ones for each."""
        axis, lanes = self.schedule.outer[-1].axis, self.schedule.lanes
        count, type = place.counts[axis], memory_type(total.dtype).times(lanes)
        layout = Layout((axis, self.schedule.packed[0]), (count, lanes), 1, lanes)
        loaded: dict[Slot, Reg] = {
            ((k,), 0): spill.offset(type, k).load(type) for k in range(count)
        }
        tile = Tile(layout, loaded).map(lambda register: from_memory(register, total.dtype))
        tile = tile.fold(place.layout({axis}), combiner(total.reducer, total.dtype))
        return tile if axis in total.axes else _scalar(tile.only.extract(0))

    def _pass(self, place: Place, sweep: Sweep) -> dict[Total, Tile]:
        """The loops of a sweep. The totals come back with the inner axes still in them."""
        fn, kernel, loops = place.fn, self.kernel, self.schedule.inner
        values = self._needed(sweep)
        restored = [value for value in values if value in self.saved]
        computed = [value for value in values if value not in self.saved]
        to_save = [value for value in computed if value in self.buffers.kept]
        layouts = self._accumulator_layouts(place, sweep)
        divided = [
            x for x in loops if x.axis not in place.bound and not at_most(x.axis.extent, x.block)
        ]
        sums = {
            total: CompensatedSum(
                fn, total, _one_register(layout, kernel.inner), _is_long(place, divided)
            )
            for total, layout in layouts.items()
            if divided and total.is_float_sum
        }
        accumulators = {t: Accumulator(fn, t, layouts[t]) for t in sweep.totals if t not in sums}
        running = [
            LaneScan(fn, value, place.lanes)
            if place.packed == kernel.inner
            else Accumulator(fn, value, place.layout(value.axes.difference(kernel.inner)))
            for value in computed
            if isinstance(value, Running)
        ]

        def body(place: Place) -> None:
            place.known.update({value: self.buffers.restore(place, value) for value in restored})
            for accumulator in running:
                compute_ready(place, computed)
                place.known[accumulator.total] = accumulator.advance(place)
            compute_ready(place, computed)
            for accumulator in accumulators.values():
                accumulator.add(place)
            for value in to_save:
                self.buffers.save(place, value)
            self.finish(place, sweep.stores, sweep is self.costliest)

        if all(axis in place.bound for axis in kernel.inner):
            body(place)
            return {total: accumulator.tile for total, accumulator in accumulators.items()}

        def is_over() -> Reg:
            return are_decided(accumulators.values()) | is_settled(place, kernel)

        is_one_row = all(set(layout.axes) <= set(kernel.inner) for layout in layouts.values())
        stops = is_search(sweep) and is_one_row and not to_save
        if not sums and not stops:
            loops = tuple(replace(loop, block=loop.axis.extent) for loop in loops)
        inner = blocks(place, loops, kernel.limits, is_over=is_over if stops else None)
        with inner as (inside, stretches):
            accumulators |= {total: Accumulator(fn, total, layouts[total]) for total in sums}
            # Which lane a term is added in must not depend on an address.
            aligned = None if sweep.totals else self.schedule.aligned_among(kernel, sweep.stores)
            walk(inside, stretches, Body(body, computed, sweep.stores, aligned, is_sweep=True))
            for total, compensated in sums.items():
                compensated.add(accumulators[total].tile)
        self.saved = self.saved.union(to_save)
        totals = {t: sums[t].finish() if t in sums else accumulators[t].tile for t in sweep.totals}
        if loops[-1].tail is not Tail.SCALAR:
            return totals
        (axis,) = kernel.inner
        accumulators = {t: Accumulator.after(fn, t, tile) for t, tile in totals.items()}
        length = place.index(maximum(axis.extent, 0))
        with fn.loop(length & -place.lanes, length) as step:
            body(place.at(axis, step))
        return {total: accumulator.tile for total, accumulator in accumulators.items()}

    def _accumulator_layouts(self, place: Place, sweep: Sweep) -> dict[Total, Layout]:
        for loop in self.schedule.inner:
            if loop.axis not in place.bound and (loop.tile > 1 or loop.axis in place.packed):
                place = place.at(loop.axis, place.index(0), loop.tile)
        return {total: place.layout({*total.axes, *self.kernel.inner}) for total in sweep.totals}


def _is_long(place: Place, divided: Sequence[Loop]) -> Reg | None:
    """Whether the loops have more than one block, or None if that is certain."""
    if any(at_most(loop.block + 1, loop.axis.extent) for loop in divided):
        return None
    return combine_all([place.index(x.axis.extent - x.block) > 0 for x in divided], operator.or_)


def _partial_totals(total: Total, tile: Tile, axis: Axis, count: int) -> list[Reg]:
    """For each of `count` rows along `axis`, one register in the form that memory holds."""
    axes, combine = tile.layout.axes, combiner(total.reducer, total.dtype)
    rows: dict[int, list[Reg]] = {}
    for (step, _), register in tile.registers.items():
        rows.setdefault(step[axes.index(axis)] if axis in axes else 0, []).append(register)
    return [to_memory(combine_all(rows[k % len(rows)], combine), total.dtype) for k in range(count)]


def _scalar(register: Reg) -> Tile:
    return Tile(Layout((), (), 0, 1), {((), 0): register})


def _one_register(layout: Layout, inner: tuple[Axis, ...]) -> Layout:
    """A layout of one register, if all lanes of `layout` go into one total; else `layout`."""
    is_one_total = all(axis in inner for axis in layout.axes) and len(layout.packed) == 1
    if is_one_total and layout.counts[-1] % layout.lanes == 0:
        return Layout(layout.packed, (layout.lanes,), 0, layout.lanes)
    return layout
