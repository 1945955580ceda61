"""Schedules every step of a program for a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import cast

from fusewright.graph.index import (
    Axis,
    Index,
    Size,
    Symbol,
    ceil_div,
    estimate,
    leaves_of,
    minimum,
    substitute,
)
from fusewright.graph.ranges import is_below
from fusewright.kernel.axes import with_axes
from fusewright.kernel.ir import Buffer, Kernel, Load, Nest, Program, Step, Store, Total
from fusewright.kernel.sweeps import sweeps
from fusewright.schedule.halves import with_narrow_scratch
from fusewright.schedule.scans import split_scan
from fusewright.schedule.split import split_totals
from fusewright.schedule.tiling import fastest_first
from fusewright.targets.cuda.schedule import nests, products
from fusewright.targets.cuda.schedule.axes import heavy, joined, widest_lanes
from fusewright.targets.cuda.schedule.maps import schedule_map
from fusewright.targets.cuda.schedule.model import (
    Budget,
    LibraryProduct,
    Loop,
    Part,
    Schedule,
    ScheduledProgram,
    Threaded,
)
from fusewright.targets.cuda.schedule.reductions import (
    for_chunks,
    holding_rows,
    resident_points,
    row_length,
    schedule_reduction,
    wanted_chunk,
)
from fusewright.targets.cuda.schedule.scatters import adds_atomically, schedule_scatter

_THREADS, _THREADS_FOR_LONG_ROWS = products.THREADS, 512
# Rows whose length is known only at launch get one tiling up to this length, and one above.
_SHORT_ROW, _TYPICAL_SHORT_ROW, _TYPICAL_LONG_ROW = 1024, 256, 8192
# If they are swept several times, they get a tiling for each of these lengths that fits in
# registers. Idle lanes then take at most three quarters of the arithmetic.
_HELD_ROWS = (128, 512, 2048, 8192)


def block_threads(program: Program) -> int:
    """More than usual, if that keeps in registers a row which is swept several times."""
    kernels = [step for step in program.steps if isinstance(step, Kernel)]
    if not any(kernel.is_contraction for kernel in kernels):
        for kernel in kernels:
            if len(sweeps(kernel)) > 1 and isinstance(length := row_length(kernel), int):
                needed = length / max(1, resident_points(kernel))
                if _THREADS < needed <= _THREADS_FOR_LONG_ROWS:
                    return _THREADS_FOR_LONG_ROWS
    return _THREADS


def schedule_program(program: Program, budget: Budget, plain: bool) -> ScheduledProgram:
    read = {buffer for step in program.steps for buffer in step.reads}
    zeroed = set(program.inputs) - read if budget.float_atomics and not program.checks else set()
    return _Scheduler(budget, zeroed, plain).program(program)


@dataclass(frozen=True)
class _Scheduler:
    budget: Budget
    zeroed: set[Buffer]
    is_plain: bool
    rows_are_long: bool = False  # shorter ones are taken care of

    def program(self, program: Program) -> ScheduledProgram:
        schedule = self.plain if self.is_plain else self.steps
        parts = tuple(chain.from_iterable(map(schedule, with_narrow_scratch(program).steps)))
        return ScheduledProgram(replace(program, steps=tuple(x[0].step for x in parts)), parts)

    def plain(self, step: Step) -> Iterator[tuple[Part, ...]]:
        """A thread for each row, to tell a fault of scheduling from others."""
        if not isinstance(step, Kernel) or step.stores[0].shift:
            yield from self.steps(step)
            return
        flat = joined(step, [step.outer], step.inner)
        layout = Loop(flat.outer[0], self.budget.threads), *map(Loop, flat.inner)
        yield (Part(Schedule(flat, layout)),)

    def steps(self, step: Step) -> Iterator[tuple[Part, ...]]:
        if isinstance(step, Nest):
            yield from self._nest(step)
        elif not isinstance(step, Kernel):
            assert isinstance(step.callee, Threaded)
            yield (Part(step, ceil_div(step.callee.points, self.budget.threads)),)
        elif step.stores[0].shift:
            scatter = schedule_scatter(step, self.budget)
            if isinstance(scatter, Schedule):
                yield (Part(scatter),)
            else:
                yield from chain.from_iterable(map(self.steps, scatter))
        elif not step.inner:
            for kernel, fits in _by_alignment(step) if len(step.outer) > 1 else [(step, 1)]:
                yield tuple(Part(work, fits) for work in schedule_map(kernel, self.budget))
        elif _is_for_library(step, self.budget):
            yield from self._sweeping(step)
        else:
            for kernel, fits in _by_alignment(step):
                yield from _where(fits, self._sweeping(kernel))

    def _nest(self, nest: Nest) -> Iterator[tuple[Part, ...]]:
        if self.budget.has_host and not nests.suits_threads(nest, self.budget.gpu):
            inner = replace(self, zeroed=set())
            yield (Part(nests.hosted(nest, list(map(inner.program, nest.bodies)))),)
            return
        yield from chain.from_iterable(map(self.steps, nests.clearing_checks(nest)))
        plan = nests.threaded(nest)
        yield (Part(plan, ceil_div(plan.points, self.budget.threads)),)

    def _sweeping(self, kernel: Kernel) -> Iterator[tuple[Part, ...]]:
        if product := products.schedule_product(kernel, self.budget):
            yield (Part(product[0]),)
            yield from self._finishing(product[1])
        elif isinstance(row_length(kernel), int) or len(sweeps(kernel)) < 2 or self.rows_are_long:
            yield from self._reducing(kernel)
        else:
            yield from self._holding_rows(kernel)

    def _holding_rows(self, kernel: Kernel) -> Iterator[tuple[Part, ...]]:
        """Rows of a length that is known only at launch are read once, if they fit."""
        length, longest = row_length(kernel), 0
        for wanted in _HELD_ROWS:
            for most in (wanted, wanted // 2):
                if schedule := holding_rows(kernel, self.budget, most):
                    yield (Part(schedule, _exceeds(length, longest) - _exceeds(length, most)),)
                    longest = most
                    break
            if is_below(length, longest + 1):
                break
        others = replace(self, rows_are_long=longest > 0)._reducing(kernel)
        yield from _where(1 - _exceeds(length, 0) + _exceeds(length, longest), others)

    def _reducing(self, kernel: Kernel) -> Iterator[tuple[Part, ...]]:
        schedule = schedule_reduction(kernel, self.budget)
        length = row_length(kernel)
        if not isinstance(length, int):
            schedule = schedule_reduction(kernel, self.budget, _TYPICAL_LONG_ROW)
        size = wanted_chunk(schedule, self.budget)
        if size and kernel.is_scan and (scans := split_scan(schedule.kernel, size)):
            yield (Part(for_chunks(schedule, scans[0])),)
            yield from self._finishing([scans[1]])
            yield (Part(for_chunks(schedule, scans[2])),)
        elif size and not kernel.is_scan:
            yield from self._split(schedule, size)
        elif isinstance(length, int) or self.rows_are_long:
            yield (Part(schedule),)
        elif is_below(length, _SHORT_ROW + 1):
            yield (Part(schedule_reduction(kernel, self.budget)),)
        else:
            is_long = _exceeds(length, _SHORT_ROW)
            yield (Part(schedule, is_long),)
            yield (Part(schedule_reduction(kernel, self.budget, _TYPICAL_SHORT_ROW), 1 - is_long),)

    def _split(self, schedule: Schedule, size: Size) -> Iterator[tuple[Part, ...]]:
        first, *rest = split_totals(schedule.kernel, schedule.kernel.inner[0], size)
        head = for_chunks(schedule, first)
        if atomic := self._added_in_place(head, rest):
            head, rest = atomic, []
        yield (Part(head),)
        yield from self._finishing(rest)

    def _finishing(self, kernels: list[Kernel]) -> Iterator[tuple[Part, ...]]:
        """The first of these combines the chunks, which are few enough not to be split again."""
        for number, kernel in enumerate(kernels):
            if number == 0 and kernel.inner:
                yield (Part(schedule_reduction(kernel, self.budget)),)
            else:
                yield from self.steps(kernel)

    def _added_in_place(self, head: Schedule, rest: list[Kernel]) -> Schedule | None:
        """The chunks' sums added straight to their destinations, if those hold zeros."""
        if len(rest) != 1 or len(rest[0].outer) > 1 or head.kernel.is_contraction:
            return None
        (last,), kernel = rest, head.kernel
        row: dict[Axis, Index] = dict.fromkeys(last.outer, kernel.outer[-1])
        moved: dict[Buffer, Store] = {}
        for store in last.stores:
            match store.value:
                case Total(reducer="add", operands=(Load(buffer=partial),), dtype=dtype) if (
                    store.buffer in self.zeroed
                    and adds_atomically(dtype, self.budget)
                    and partial not in moved
                ):
                    moved[partial] = replace(store, offset=substitute(store.offset, row))
                case _:
                    return None
        stores = tuple(
            replace(moved[store.buffer], value=store.value) if store.buffer in moved else store
            for store in kernel.stores
        )
        atomic = tuple(store for store in stores if store.buffer in self.zeroed & set(last.writes))
        return replace(head, kernel=replace(kernel, stores=stores), atomic=atomic)


def _is_for_library(kernel: Kernel, budget: Budget) -> bool:
    product = products.schedule_product(kernel, budget) if budget.vendor_products else None
    return product is not None and isinstance(product[0], LibraryProduct)


def _exceeds(size: Size, limit: int) -> Size:
    """1 if it does, and otherwise 0."""
    return minimum(1, size // (limit + 1))


def _where(fits: Size, steps: Iterator[tuple[Part, ...]]) -> Iterator[tuple[Part, ...]]:
    for parts in steps:
        yield tuple(replace(part, chosen=part.chosen * fits) for part in parts)


def _by_alignment(kernel: Kernel) -> list[tuple[Kernel, Size]]:
    """If the contiguous axis is a symbol long: a kernel for when vectors divide it, and one for
    when they do not. Each comes with a size that is 1 in its case, and 0 in the other."""
    fastest = fastest_first(kernel)[0]
    symbols = [leaf for leaf in leaves_of(fastest.extent) if isinstance(leaf, Symbol)]
    lanes = widest_lanes(heavy(kernel.accesses, fastest))
    if len(symbols) != 1 or lanes == 1 or estimate(fastest.extent) < lanes:
        return [(kernel, 1)]
    multiple = cast("dict[Axis, Index]", {symbols[0]: symbols[0] // lanes * lanes})
    axes = {axis: Axis(axis.number, substitute(axis.extent, multiple)) for axis in kernel.axes}
    outer, inner = ([axes[axis] for axis in side] for side in (kernel.outer, kernel.inner))
    is_odd = minimum(1, symbols[0] % lanes)
    return [(with_axes(kernel, outer, inner, multiple | axes), 1 - is_odd), (kernel, is_odd)]
