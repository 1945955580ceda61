"""Emits the passes over a kernel's inner axes, for one tile of its outer ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from fusewright.graph.index import Axis, at_most
from fusewright.kernel.ir import Kernel, Load, Running, Store, Total, Value, cost
from fusewright.kernel.sweeps import Sweep, needed, sweeps
from fusewright.llvm.builder import Reg
from fusewright.llvm.processor import LINE
from fusewright.llvm.reducing import combine_all, combiner
from fusewright.llvm.scalar import from_memory, memory_type, to_memory
from fusewright.targets.cpu.codegen.accumulate import Accumulator, CompensatedSum, factors
from fusewright.targets.cpu.codegen.loops import blocks, walk
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.codegen.row_buffers import RowBuffers
from fusewright.targets.cpu.codegen.tiles import Layout, Slot, Tile
from fusewright.targets.cpu.codegen.values import compute_ready
from fusewright.targets.cpu.schedule.model import Schedule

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

    def emit(self, place: Place) -> Place:
        """Returns a place that knows all totals."""
        kernel, loops = self.kernel, self.schedule.inner
        is_whole = all(x.tile == x.axis.extent and x.axis not in kernel.limits for x in loops)
        if is_whole and not self.schedule.by_row:  # the rows stay in registers throughout
            for loop in loops:
                place = place.at(loop.axis, place.index(0), loop.tile)
        self.saved = frozenset()
        for sweep in self.sweeps:
            place.known.update(
                (self._by_row if self.schedule.by_row else self._at_once)(place, sweep)
            )
        return place

    def _cost(self, sweep: Sweep) -> int:
        restored = frozenset(self.buffers.buffers).difference(sweep.roots)
        return sum(map(cost, needed(self.kernel, sweep.roots, restored)))

    def _needed(self, sweep: Sweep) -> list[Value]:
        """What the sweep's loop computes or restores."""
        kept = [
            value for value in needed(self.kernel, sweep.roots) if value in self.buffers.buffers
        ]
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
        live = place.live[axis].intrinsic("smin", count) if axis in place.live else count
        with fn.loop(0, live) as step:
            row = self.buffers.of_row(place.at(axis, place.bound[axis] + step), step)
            row = replace(row, packed=self.schedule.packed)
            row.known.update({v: _scalar(place.known[v].only.extract(step)) for v in shared})
            compute_ready(row, row_values)
            for total, tile in self._pass(row, sweep).items():
                combine = combiner(total.reducer, total.dtype)
                partial = to_memory(combine_all([*tile.registers.values()], combine), total.dtype)
                spills[total].offset(partial.type, step).store(partial)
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
        to_save = [value for value in computed if value in self.buffers.buffers]
        layouts = self._accumulator_layouts(place, sweep)
        is_blocked = not all(at_most(loop.axis.extent, loop.block) for loop in loops)
        sums = {
            total: CompensatedSum(fn, total, _one_register(layout, kernel.inner))
            for total, layout in layouts.items()
            if is_blocked and total.is_float_sum
        }
        accumulators = {t: Accumulator(fn, t, layouts[t]) for t in sweep.totals if t not in sums}
        running = [
            Accumulator(fn, value, place.layout(value.axes.difference(kernel.inner)))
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
        loops = loops if sums else tuple(replace(loop, block=loop.axis.extent) for loop in loops)
        with blocks(place, loops, kernel.limits) as (inside, stretches):
            accumulators |= {total: Accumulator(fn, total, layouts[total]) for total in sums}
            walk(inside, stretches, computed, body)
            for total, compensated in sums.items():
                compensated.add(accumulators[total].tile)
        self.saved = self.saved.union(to_save)
        return {total: (sums.get(total) or accumulators[total]).tile for total in sweep.totals}

    def _accumulator_layouts(self, place: Place, sweep: Sweep) -> dict[Total, Layout]:
        for loop in self.schedule.inner:
            if loop.tile > 1 or loop.axis in place.packed:
                place = place.at(loop.axis, place.index(0), loop.tile)
        return {total: place.layout({*total.axes, *self.kernel.inner}) for total in sweep.totals}


def _scalar(register: Reg) -> Tile:
    return Tile(Layout((), (), 0, 1), {((), 0): register})


def _one_register(layout: Layout, inner: tuple[Axis, ...]) -> Layout:
    """A layout of one register, if all lanes of `layout` go into one total; else `layout`."""
    is_one_total = all(axis in inner for axis in layout.axes) and len(layout.packed) == 1
    if is_one_total and layout.counts[-1] % layout.lanes == 0:
        return Layout(layout.packed, (layout.lanes,), 0, layout.lanes)
    return layout
