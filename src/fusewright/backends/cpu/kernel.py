"""Emits one scheduled kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusewright.backends.cpu.accumulate import (
    Accumulator,
    CompensatedSum,
    factors,
)
from fusewright.backends.cpu.loops import Stretch, blocks, walk
from fusewright.backends.cpu.memory import Access, prefetch
from fusewright.backends.cpu.place import Place
from fusewright.backends.cpu.shuffles import combine_all
from fusewright.backends.cpu.stores import emit_store
from fusewright.backends.cpu.streaming import fence, stream_out
from fusewright.backends.cpu.tiles import Layout, Tile
from fusewright.backends.cpu.values import combiner, compute_ready
from fusewright.backends.llvm.builder import I1, I8, Reg
from fusewright.backends.llvm.scalar import from_memory, memory_type, to_memory
from fusewright.graph.index import (
    Axis,
    Index,
    at_most,
    axes_of,
    estimate,
    flatten,
    substitute,
    volume,
)
from fusewright.kernel.ir import Buffer, Kernel, Load, Running, Store, Total, Value, cost
from fusewright.kernel.sweeps import Sweep, is_swept, needed, sweeps
from fusewright.schedule.cpu.model import Schedule
from fusewright.schedule.machine import LINE


def emit_kernel(
    place: Place, kernel: Kernel, schedule: Schedule, share: tuple[Reg, Reg] | None
) -> None:
    """Emits the blocks whose numbers lie in `share`, or all."""
    _Emitter(place, kernel, schedule).emit(share)


class _Emitter:
    def __init__(self, place: Place, kernel: Kernel, schedule: Schedule) -> None:
        self.kernel, self.schedule, self.fn = kernel, schedule, place.fn
        self.sweeps = sweeps(kernel)
        self.last_stores = [store for store in kernel.stores if not is_swept(kernel, store)]
        self.rows = schedule.outer[-1] if schedule.by_row else None
        row = volume(axis.extent for axis in kernel.inner)
        self.kept = {
            value: Buffer("row", value.dtype, row)
            for value in (kernel.values[k] for k in schedule.kept)
        }
        self.kept_offset = flatten(kernel.inner, [axis.extent for axis in kernel.inner])
        batch = self.rows.tile if self.rows else 1
        pointers = {b: self.fn.alloca(estimate(b.nbytes) * batch, LINE) for b in self.kept.values()}
        self.filled: set[Value] = set()
        self.distances: dict[Load | Store, Reg] = {}
        packed = (self.rows.axis,) if self.rows else schedule.packed
        self.place = replace(
            place,
            pointers={**place.pointers, **pointers},
            packed=packed,
            lanes=schedule.lanes,
            known={},
        )
        is_large = self.fn.const(I1, True)
        if schedule.streams_from != 0:
            is_large = place.index(schedule.streams_from) >= 0
        self.streams = {kernel.stores[k].buffer: is_large for k in schedule.streamed}

    def emit(self, share: tuple[Reg, Reg] | None) -> None:
        kernel, schedule = self.kernel, self.schedule
        # Row by row, what a sweep loads for its row is loaded there, as a scalar.
        early = [v for v in kernel.values if not (self.rows and self.rows.axis in v.axes)]
        with blocks(self.place, schedule.outer, kernel.limits, share) as (place, stretches):
            staged = [self._stage(place, kernel.stores[k], stretches) for k in schedule.staged]
            place = replace(place, pointers={**place.pointers, **{b: p for b, p, _ in staged}})
            self.distances = self._distances(place, stretches)
            walk(place, stretches, early, self._tile)
            for _, _, arguments in staged:
                stream_out(*arguments)
        if schedule.streamed or schedule.staged:
            fence(self.fn)

    def _stage(
        self, place: Place, store: Store, stretches: list[Stretch]
    ) -> tuple[Buffer, Reg, tuple[Reg, Reg, Reg]]:
        """A pointer that leads a block's stores into a buffer, and the copy that empties that."""
        itemsize, row = store.buffer.dtype.itemsize, volume(a.extent for a in self.kernel.inner)
        corner = dict.fromkeys(self.kernel.inner, 0) | {s.loop.axis: s.start for s in stretches}
        start = place.index(substitute(store.offset, corner) * itemsize)
        size = place.index(volume(s.stop - s.start for s in stretches) * row * itemsize)
        most = volume(min(estimate(s.loop.block), estimate(s.loop.axis.extent)) for s in stretches)
        stage = self.fn.alloca(estimate(most * row) * itemsize, LINE)
        target = place.pointers[store.buffer].offset(I8, start)
        with self.fn.when(
            ((target.offset(I8, size).convert("ptrtoint", size.type)) & LINE - 1).ne(0)
        ):
            prefetch(target.offset(I8, size), for_writing=True)
        return store.buffer, stage.offset(I8, -start), (target, stage, size)

    def _tile(self, place: Place) -> None:
        """The work on one tile of the outer axes."""
        self.filled = set()
        if not self.rows and all(loop.tile == loop.axis.extent for loop in self.schedule.inner):
            for loop in self.schedule.inner:  # whole rows are in registers, and stay there
                place = place.at(loop.axis, place.index(0), loop.tile)
        for sweep in self.sweeps:
            totals = self._sweep_rows(place, sweep) if self.rows else self._sweep_tile(place, sweep)
            place.known.update(totals)
        roots = [value for store in self.last_stores for value in store.operands]
        compute_ready(place, needed(self.kernel, roots))
        if not self.sweeps:
            self._prefetch(place)
        self._store(place, self.last_stores)

    def _store(self, place: Place, stores: Sequence[Store]) -> None:
        for store in stores:
            emit_store(place, self.kernel, store, self.streams.get(store.buffer))

    def _sweep_tile(self, place: Place, sweep: Sweep) -> dict[Value, Tile]:
        compute_ready(
            place, [v for v in self._needed(sweep) if v.axes.isdisjoint(self.kernel.inner)]
        )
        return {
            total: tile.fold(place.layout(total.axes), combiner(total.reducer, total.dtype))
            for total, tile in self._sweep(place, sweep).items()
        }

    def _sweep_rows(self, place: Place, sweep: Sweep) -> dict[Value, Tile]:
        """Each row leaves a register of partial totals, and those are reduced together."""
        assert self.rows is not None
        fn, axis, lanes = self.fn, self.rows.axis, self.schedule.lanes
        count, inner = place.counts[axis], self.kernel.inner
        per_row = [v for v in self._needed(sweep) if axis in v.axes and v.axes.isdisjoint(inner)]
        shared = [value for value in per_row if not isinstance(value, Load)]
        compute_ready(place, needed(self.kernel, shared))
        types = {total: memory_type(total.dtype).times(lanes) for total in sweep.totals}
        spills = {total: fn.alloca(count * lanes * total.dtype.itemsize, LINE) for total in types}
        live = place.live[axis].intrinsic("smin", count) if axis in place.live else count
        with fn.loop(0, live) as step:
            row = place.at(axis, place.bound[axis] + step)
            buffers = {
                b: row.pointers[b].offset(I8, step * estimate(b.nbytes)) for b in self.kept.values()
            }
            row = replace(row, packed=self.schedule.packed, pointers={**row.pointers, **buffers})
            for value in shared:
                row.known[value] = Tile(
                    row.layout(()), {((), 0): place.known[value].only.extract(step)}
                )
            for total, tile in self._sweep(row, sweep).items():
                partial = combine_all(
                    list(tile.registers.values()), combiner(total.reducer, total.dtype)
                )
                spills[total].offset(types[total], step).store(to_memory(partial, total.dtype))
        layout = Layout((axis, self.schedule.packed[0]), (count, lanes), 1, lanes)
        results: dict[Value, Tile] = {}
        for total, type in types.items():
            loaded = [spills[total].offset(type, k).load(type) for k in range(count)]
            tile = Tile(
                layout, {((k,), 0): from_memory(x, total.dtype) for k, x in enumerate(loaded)}
            )
            tile = tile.fold(place.layout({axis}), combiner(total.reducer, total.dtype))
            is_same = axis not in total.axes
            results[total] = (
                Tile(place.layout(()), {((), 0): tile.only.extract(0)}) if is_same else tile
            )
        return results

    def _needed(self, sweep: Sweep) -> list[Value]:
        roots = [value for total in sweep.totals for value in factors(total)]
        roots += [value for store in sweep.stores for value in store.operands]
        roots += [
            v for v in needed(self.kernel, sweep.roots) if v in self.kept and v not in self.filled
        ]
        return needed(self.kernel, roots, frozenset(self.filled))

    def _sweep(self, place: Place, sweep: Sweep) -> dict[Total, Tile]:
        """One pass over the inner axes. The totals come back with those axes still in them."""
        fn, kernel, loops = self.fn, self.kernel, self.schedule.inner
        values = self._needed(sweep)
        reloaded = [value for value in values if value in self.filled]
        saved = [value for value in values if value in self.kept and value not in self.filled]
        computed = [value for value in values if value not in reloaded]
        full = place
        for loop in loops:
            if loop.tile > 1 or loop.axis in place.packed:
                full = full.at(loop.axis, place.index(0), loop.tile)
        layouts = {total: full.layout({*total.axes, *kernel.inner}) for total in sweep.totals}
        is_blocked = not all(at_most(loop.axis.extent, loop.block) for loop in loops)
        sums = {
            total: CompensatedSum(fn, total, _one_register(layout, kernel.inner))
            for total, layout in layouts.items()
            if is_blocked and total.is_float_sum
        }
        accumulators = {t: Accumulator(fn, t, layouts[t]) for t in sweep.totals if t not in sums}
        running = {
            value: Accumulator(fn, value, place.layout(value.axes.difference(kernel.inner)))
            for value in values
            if isinstance(value, Running)
        }

        def body(place: Place) -> None:
            for value in reloaded:
                place.known[value] = self._row_buffer(place, value).load()
            for value, accumulator in running.items():
                compute_ready(place, computed)
                place.known[value] = accumulator.advance(place)
            compute_ready(place, computed)
            if sweep is max(self.sweeps, key=self._effort):
                self._prefetch(place)
            for accumulator in accumulators.values():
                accumulator.add(place)
            for value in saved:
                self._row_buffer(place, value).store(place.known[value])
            self._store(place, sweep.stores)

        if all(axis in place.bound for axis in kernel.inner):
            body(place)
            return {total: accumulator.tile for total, accumulator in accumulators.items()}
        loops = loops if sums else tuple(replace(loop, block=loop.axis.extent) for loop in loops)
        with blocks(place, loops, kernel.limits) as (inside, stretches):
            accumulators |= {total: Accumulator(fn, total, layouts[total]) for total in sums}
            walk(inside, stretches, computed, body)
            for total, compensated in sums.items():
                compensated.add(accumulators[total].tile)
        self.filled.update(saved)
        return {total: (sums.get(total) or accumulators[total]).tile for total in sweep.totals}

    def _row_buffer(self, place: Place, value: Value) -> Access:
        """Padded with the inner axes that the value does not vary along."""
        zeros: dict[Axis, Index] = {a: 0 for a in self.kernel.inner if a not in value.axes}
        offset = substitute(self.kept_offset, zeros)
        return Access(place, self.kept[value], offset, place.layout(value.axes))

    def _effort(self, sweep: Sweep) -> int:
        return sum(
            map(cost, needed(self.kernel, sweep.roots, frozenset(self.kept) - set(sweep.roots)))
        )

    def _distances(self, place: Place, stretches: list[Stretch]) -> dict[Load | Store, Reg]:
        """How many elements ahead of the tile each access is fetched."""
        corners: list[dict[Axis, Index]] = [
            dict.fromkeys(self.kernel.inner, 0) | {s.loop.axis: s.start for s in stretches},
            dict.fromkeys(self.kernel.inner, 0) | {s.loop.axis: s.next_start for s in stretches},
        ]
        distances = {}
        for number, ahead in self.schedule.prefetches:
            fetched = self.kernel.accesses[number]
            here, there = (substitute(fetched.offset, corner) for corner in corners)
            distances[fetched] = place.index(there - here if ahead is None else ahead)
        return distances

    def _prefetch(self, place: Place) -> None:
        for fetched, distance in self.distances.items():
            layout = place.layout(axes_of(fetched.offset))
            Access(place, fetched.buffer, fetched.offset, layout).prefetch(distance)


def _one_register(layout: Layout, inner: tuple[Axis, ...]) -> Layout:
    """A layout of one register, if all lanes of `layout` go into one total; else `layout`."""
    is_one_total = all(axis in inner for axis in layout.axes) and len(layout.packed) == 1
    if is_one_total and layout.counts[-1] % layout.lanes == 0:
        return Layout(layout.packed, (layout.lanes,), 0, layout.lanes)
    return layout
