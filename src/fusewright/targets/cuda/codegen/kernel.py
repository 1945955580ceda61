"""Emits the work of one block on one tile of a kernel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate

from fusewright.graph.index import Axis, at_most
from fusewright.kernel.ir import Kernel, Load, Running, Store, Total, Value
from fusewright.kernel.sweeps import Sweep, is_swept, needed, sweeps
from fusewright.llvm.builder import Reg, Variable
from fusewright.llvm.math.lanes import variables
from fusewright.llvm.reducing import (
    add_compensated,
    combine_all,
    combiner,
    corrected,
    neutral,
)
from fusewright.llvm.scalar import (
    emit_primitive,
    from_memory,
    memory_type,
    to_memory,
)
from fusewright.targets.cuda.codegen import device
from fusewright.targets.cuda.codegen.block import Share, reduce_across
from fusewright.targets.cuda.codegen.place import Place, Point, alike, pack, teams, unpack
from fusewright.targets.cuda.schedule.model import Schedule

_LONGEST_CHAIN = 16  # of plain additions, as in NumPy's pairwise sum; longer ones are compensated


def emit_kernel(place: Place, schedule: Schedule, tiles: Mapping[Axis, Reg]) -> None:
    """`place` has no axes yet, and `tiles` numbers the block's tile along each outer axis."""
    kernel, rows = schedule.kernel, place.forked().laid_out(schedule.layout, tiles)
    if schedule.crossing:
        _transpose(rows, place.forked().laid_out(schedule.crossed, tiles), schedule)
    elif kernel.inner:
        _Sweeper(rows, schedule).emit()
    else:
        emit_stores(rows, kernel, kernel.stores, rows.points(), schedule.atomic)


def only_if(place: Place, condition: Reg | None) -> AbstractContextManager[None]:
    return nullcontext() if condition is None else place.block.fn.when(condition, likely=True)


def fetch(place: Place, values: Sequence[Value], points: Sequence[Point]) -> None:
    """Starts all plain loads before anything waits for one of them."""
    loads = [value for value in values if isinstance(value, Load) and not value.shift]
    for point in points:
        place.compute(loads, point)


def emit_stores(
    place: Place,
    kernel: Kernel,
    stores: Sequence[Store],
    points: Sequence[Point],
    atomic: Sequence[Store] = (),
    condition: Reg | None = None,
) -> None:
    if stores and stores[0].shift:
        _scatter(place, kernel, stores[0], points, bool(atomic))
        return
    values = needed(kernel, [store.value for store in stores])
    fetch(place, values, points)
    for point in points if stores else ():
        place.compute(values, point)
        with only_if(place, place.mask(point, condition)):
            for store in stores:
                place.store(store, point, place.value(store.value, point), store in atomic)


def _scatter(
    place: Place, kernel: Kernel, store: Store, points: Sequence[Point], is_atomic: bool
) -> None:
    """An update is only fetched once its index has turned out to be wanted."""
    assert store.shift and store.condition
    fetch(place, needed(kernel, [store.condition]), points)
    for point in points:
        with only_if(place, place.mask(point, place.value(store.condition, point))):
            inside = place.forked()
            inside.compute(needed(kernel, list(store.operands)), point)
            value = inside.value(store.value, point)
            if store.reducer and not is_atomic:
                value = combiner(store.reducer, store.buffer.dtype)(
                    inside.load(store, point), value
                )
            inside.store(store, point, value, is_atomic)


def _transpose(main: Place, crossed: Place, schedule: Schedule) -> None:
    kernel, (along, across, _) = schedule.kernel, schedule.layout
    # With an odd pitch, a column of the tile lies in different banks.
    pitches = {along.axis: 1, across.axis: along.tile + 1}

    def carry(values: Sequence[Value], source: Place, target: Place) -> None:
        sizes = [across.tile * (along.tile + 1) * value.dtype.itemsize for value in values]
        behind = needed(kernel, list(values))
        fetch(source, behind, source.points())
        with source.block.shared.exchange(sizes) as arrays:
            for point in source.points():
                source.compute(behind, point)
                for value, array in zip(values, arrays, strict=True):
                    held = to_memory(source.value(value, point), value.dtype)
                    slots = source.in_tile(array, memory_type(value.dtype), point, pitches)
                    for lane, slot in enumerate(slots):
                        device.store(slot, held.extract(lane))
        for point in target.points():
            for value, array in zip(values, arrays, strict=True):
                type = memory_type(value.dtype)
                slots = target.in_tile(array, type, point, pitches)
                found = pack([device.load(slot, type) for slot in slots])
                target.set(value, point, from_memory(found, value.dtype))

    loads = [access for access in schedule.crossing if isinstance(access, Load)]
    turned = [store for store in kernel.stores if store in schedule.crossing]
    fetch(main, [load for load in kernel.loads if load not in loads], main.points())
    if loads:
        carry(loads, crossed, main)
    if turned:
        carry([store.value for store in turned], main, crossed)
    emit_stores(main, kernel, [s for s in kernel.stores if s not in turned], main.points())
    for point in crossed.points() if turned else ():
        with only_if(crossed, crossed.mask(point)):
            for store in turned:
                crossed.store(store, point, crossed.value(store.value, point))


class _Sweeper:
    """Each thread works on one group of rows, and the threads of `team` share those rows."""

    def __init__(self, rows: Place, schedule: Schedule) -> None:
        self.rows, self.schedule, self.kernel = rows, schedule, schedule.kernel
        self.block, self.fn = rows.block, rows.block.fn
        (self.row,), (self.axis,) = rows.points(), self.kernel.inner
        self.loop = next(loop for loop in schedule.layout if loop.axis == self.axis)
        self.team = teams(schedule.layout)[self.axis]
        self.lanes = max(rows.lanes, self.loop.lanes)

    def emit(self) -> None:
        kernel = self.kernel
        for sweep in sweeps(kernel):
            self._sweep(sweep)
        last = [store for store in kernel.stores if not is_swept(kernel, store)]
        is_leader = None
        if last and self.team.count > 1:
            is_leader = self.team.rank(self.block.thread).eq(0)
            if any(store.buffer in kernel.reads for store in last):
                device.barrier(self.fn)  # the others may still have to read the old value
        emit_stores(self.rows, kernel, last, [self.row], self.schedule.atomic, is_leader)

    @contextmanager
    def _steps(self) -> Iterator[Place]:
        """Each tile of the row in turn. If there is only one, its values stay for later sweeps."""
        rows, loop, extent = self.rows, self.loop, self.axis.extent
        is_short = isinstance(extent, int) and extent <= loop.tile and not rows.limits
        if is_short or self.schedule.holds_rows:
            yield rows.along(loop, self.team, rows.index(0))
            return
        steps = (rows.end(self.axis) + (loop.tile - 1)).binary("udiv", loop.tile)
        with self.fn.loop(0, steps) as step, self.block.shared.repeated():
            yield rows.forked().along(loop, self.team, step)

    def _sweep(self, sweep: Sweep) -> None:
        kernel, rows = self.kernel, self.rows
        values = needed(kernel, sweep.roots)
        if any(store.shift for store in sweep.stores):
            values = []
        rows.compute([value for value in values if self.axis not in value.axes], self.row)
        scans = [value for value in values if isinstance(value, Running)]
        starts = [neutral(self.fn, total, rows.lanes) for total in sweep.totals]
        with (
            variables(*starts) as sums,
            variables(*starts) as errors,
            variables(*(neutral(self.fn, scan, rows.lanes) for scan in scans)) as carries,
            self._steps() as place,
        ):
            points = place.points()
            fetch(place, values, points)
            for scan, carry in zip(scans, carries, strict=True):
                self._scan(place, scan, carry)
            for point in points:
                place.compute(values, point)
            for total, partial, error in zip(sweep.totals, sums, errors, strict=True):
                term = self._tile_total(place, total)
                if self._is_compensated(total):
                    add_compensated(partial, error, term)
                else:
                    partial.value = combiner(total.reducer, total.dtype)(partial.value, term)
            emit_stores(place, kernel, sweep.stores, points)
        partials = {
            total: corrected(x.value, error.value) if self._is_compensated(total) else x.value
            for total, x, error in zip(sweep.totals, sums, errors, strict=True)
        }
        self._finish(partials)

    def _is_compensated(self, total: Total) -> bool:
        is_short = at_most(self.axis.extent, _LONGEST_CHAIN * self.loop.tile)
        return total.is_float_sum and not (is_short or self.schedule.holds_rows)

    def _tile_total(self, place: Place, total: Total) -> Reg:
        """Over this thread's points of the tile, with a lane for each of its rows."""
        combine = combiner(total.reducer, total.dtype)
        terms = combine_all([self._term(place, total, point) for point in place.points()], combine)
        return combine_all(unpack(terms), combine) if self.loop.lanes > 1 else terms

    def _term(self, place: Place, total: Total, point: Point) -> Reg:
        term, *others = (place.value(x, point).splat(self.lanes) for x in total.operands)
        if others:
            term = emit_primitive("mul", [term, *others], total.dtype, total.dtype)
        live = place.spans[self.axis].live[point[self.axis]]
        return term if live is None else live.select(term, neutral(self.fn, total, self.lanes))

    def _finish(self, partials: Mapping[Total, Reg]) -> None:
        """Combines each thread's own results over the team."""
        shares = {
            total: [Share(scalar, total.reducer, total.dtype) for scalar in unpack(partial)]
            for total, partial in partials.items()
        }
        reduce_across(self.block, self.team, [share for own in shares.values() for share in own])
        for total, own in shares.items():
            self.rows.set(total, self.row, pack([share.value for share in own]))

    def _scan(self, place: Place, scan: Running, carry: Variable) -> None:
        """Within each thread's groups, then across the team, then from the tiles before."""
        combine, points = combiner(scan.reducer, scan.dtype), place.points()
        behind = needed(self.kernel, list(scan.operands))
        groups, shares, nothing = [], [], neutral(self.fn, scan)
        for point in points:
            place.compute(behind, point)
            group = place.value(scan.operands[0], point).splat(self.lanes)
            ends = unpack(group)
            if self.loop.lanes > 1:
                running = list(accumulate(ends, combine))
                group, ends = pack(running), running[-1:]
            groups.append(group)
            shares.append([Share(x, scan.reducer, scan.dtype, nothing) for x in ends])
        reduce_across(self.block, self.team, [share for own in shares for share in own])
        for point, group, own in zip(points, groups, shares, strict=True):
            start = carry.value
            if self.team.count > 1:
                start = combine(start, pack([share.before for share in own if share.before]))
            place.set(scan, point, combine(*alike(start, group)))
            carry.value = combine(carry.value, pack([share.value for share in own]))
