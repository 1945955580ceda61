"""Emits a contraction's register tile: the steps of one chunk, added to the tile's sums."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusewright.graph.index import Axis, Index, estimate, maximum, minimum
from fusewright.kernel.ir import Kernel, Total, Value
from fusewright.llvm.builder import I1, Reg, Variable
from fusewright.llvm.reducing import combine_all, combiner, neutral
from fusewright.targets.cpu.codegen.contraction.factors import Factors
from fusewright.targets.cpu.codegen.contraction.lookup import compute_factor
from fusewright.targets.cpu.codegen.contraction.multiply import multiply_add
from fusewright.targets.cpu.codegen.contraction.prefetch import Lookahead
from fusewright.targets.cpu.codegen.memory import Access
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.codegen.tiles import Layout, Point, Tile
from fusewright.targets.cpu.schedule.contraction.cuts import last_length
from fusewright.targets.cpu.schedule.contraction.model import ContractionSchedule

# Rows counted at launch are often one: a tile of this many takes no longer than its latency.
_FEW_ROWS = 2


@dataclass(frozen=True)
class _Span:
    """A tile's length along one axis. It may stop short of that, at `limit`."""

    count: int
    applies: Reg
    limit: Index | None = None
    is_tail: bool = False


class _Term(NamedTuple):
    """The sums of one row of the tile, and what it takes to compute each factor, itself last."""

    sums: list[Variable]
    factors: list[list[Value]]


def emit_tile(
    place: Place,
    kernel: Kernel,
    schedule: ContractionSchedule,
    ahead: Lookahead,
    has_steps: Reg,
    continues: Reg,
) -> None:
    """Where the tile `continues`, its sums already hold those of earlier chunks."""
    axes = [axis for axis in (*schedule.unrolled, *schedule.packed) if axis in kernel.outer]
    for spans in itertools.product(*(list(_spans(place, kernel, schedule, a)) for a in axes)):
        applies = place.fn.const(I1, True)
        for span in spans:
            applies &= span.applies
        with place.fn.when(applies):
            tile = _Tile(place, kernel, schedule, dict(zip(axes, spans, strict=True)), ahead)
            with place.fn.when(has_steps):
                tile.factors.hoist(tile.place, schedule.steps)
                tile.run(tile.place, schedule.steps)
            tile.finish(continues)


def needs_panel(place: Place, kernel: Kernel, schedule: ContractionSchedule) -> Reg:
    """Whether the tile at a place has several rows, and so does not use `row_factors`."""
    needs = place.fn.const(I1, False)
    for axis in schedule.unrolled:
        needs |= place.index(kernel.limits.get(axis, axis.extent)) > 1
    return needs


def _spans(
    place: Place, kernel: Kernel, schedule: ContractionSchedule, axis: Axis
) -> Iterator[_Span]:
    """The lengths that get code of their own."""
    count, limit = estimate(axis.extent), kernel.limits.get(axis)
    if limit is None:
        yield _Span(count, place.fn.const(I1, True))
        return
    length, last = place.index(limit), last_length(limit)
    if last is not None:
        yield from (_Span(count, length.eq(count)), _Span(last, length.ne(count), is_tail=True))
    elif axis in schedule.unrolled and schedule.slides:  # only whole tiles share their loads
        yield from (_Span(count, length.eq(count)), _Span(count, length.ne(count), limit, True))
    elif axis in schedule.unrolled:
        few = 1 if schedule.row_factors else _FEW_ROWS if count > 2 * _FEW_ROWS else 0
        yield _Span(count, length > few, limit)
        if few:
            yield _Span(few, length <= few, limit, is_tail=True)
    else:
        short = schedule.lanes if schedule.packed == (axis,) and count > schedule.lanes else 0
        yield _Span(count, length.eq(count))
        yield _Span(count, length.ne(count) & (length > short), limit, True)
        if short:
            yield _Span(short, length <= short, limit, True)


def _before_later_loads(registers: Sequence[Reg]) -> None:
    """Has these computed first. LLVM would do all loads at the start, and run out of registers."""
    fn, features = registers[0].fn, registers[0].fn.module.features
    kind = "w" if "neon" in features else "v" if "sse2" in features else None
    registers = [x for x in registers if kind and x.type.bits >= 8]
    constraints = ",".join([*[str(kind)] * len(registers), "~{memory}"])
    fn.do(f'call void asm sideeffect "", "{constraints}"({", ".join(map(str, registers))})')


class _Tile:
    def __init__(
        self,
        place: Place,
        kernel: Kernel,
        schedule: ContractionSchedule,
        spans: Mapping[Axis, _Span],
        ahead: Lookahead,
    ) -> None:
        self.kernel, self.schedule, self.spans, self.ahead = kernel, schedule, spans, ahead
        (self.total,) = (value for value in kernel.values if isinstance(value, Total))
        self.sums_lanes = schedule.steps[-1] in schedule.packed
        for axis in schedule.packed:
            span = spans.get(axis) or _Span(schedule.lanes, place.fn.const(I1, True))
            live = None if span.limit is None else place.index(span.limit)
            place = place.at(axis, place.index(0), span.count, live)
        self.place, self.layout = place, place.layout(schedule.packed)
        rows = itertools.product(*(range(spans[axis].count) for axis in schedule.unrolled))
        zero = neutral(place.fn, self.total, schedule.lanes)
        fields = list(itertools.product(*(range(estimate(a.extent)) for a in schedule.fields)))
        # In a single row, each field has sums of its own, or it would wait for the one before.
        is_row = all(spans[axis].count == 1 for axis in schedule.unrolled)
        chains = len(fields) if is_row else 1
        self.values = (is_row and schedule.row_factors) or schedule.factors
        self.sums = {
            row: [[Variable(zero) for _ in self.layout.points] for _ in range(chains)]
            for row in rows
        }
        self.factors = Factors(frozenset((schedule.steps[-1], *schedule.packed)))
        slides = schedule.slides and all(spans[axis].limit is None for axis in schedule.unrolled)
        is_rare = any(span.is_tail for span in spans.values()) and not slides
        self.unroll = 1 if is_rare else schedule.unroll
        order = list(itertools.product(range(len(fields)), self.sums))
        if self.sums_lanes:  # each row loads bytes of its own, which should not stay alive
            order.sort(key=lambda pair: pair[1])
        self.terms = [
            [
                _Term(self.sums[row][k % chains], self._factors(row, step, fields[k]))
                for k, row in order
            ]
            for step in range(self.unroll)
        ]

    def _factors(self, row: Point, step: int, field: Point) -> list[list[Value]]:
        last = self.schedule.steps[-1]
        point: dict[Axis, Index] = dict(zip(self.schedule.fields, field, strict=True))
        point[last] = last + step
        for axis, k in zip(self.schedule.unrolled, row, strict=True):
            limit = self.spans[axis].limit  # rows past it repeat the last real one
            point[axis] = k if limit is None or k == 0 else minimum(k, limit - 1)
        return [self.factors.at(factor, point) for factor in self.values]

    def run(self, place: Place, steps: Sequence[Axis]) -> None:
        fn, (axis, *rest) = place.fn, steps
        stop = self.kernel.limits.get(axis, axis.extent)
        if rest:
            with fn.loop(0, place.index(stop)) as step:
                self.run(place.at(axis, step), rest)
            return
        count = self.schedule.lanes if self.sums_lanes else None
        stride = (count or 1) * self.unroll
        requests = self.ahead.requests(place, stride, is_thin=len(self.sums) <= _FEW_ROWS)
        place = self.factors.with_pointers(place)
        is_even = axis.extent % stride == (last_length(stop) or 1) % stride == 0
        end = place.index(stop if is_even else maximum(stop, 0) // stride * stride)
        with nullcontext(place.index(0)) if stop == stride else fn.loop(0, end, stride) as step:
            for request in requests:
                request(step)
            self._add(place.at(axis, step, count), self.terms)
        if not is_even:
            with fn.loop(end, place.index(stop), count or 1) as step:
                live = place.index(stop) - step if self.sums_lanes else None
                self._add(place.at(axis, step, count, live), self.terms[:1])

    def _add(self, place: Place, terms: Sequence[Sequence[_Term]]) -> None:
        """Each factor is computed just before its first use, so that few are alive at once."""
        layout, dot = self.layout, self.schedule.dot
        # Idle lanes are stored with the others and never read, unless the lanes are added up.
        masks = [place.mask(layout, x) if self.sums_lanes else None for x in layout.points.values()]
        for step in terms:
            if not self.schedule.slides:
                place = replace(place, known={})
            for sums, factors in step:
                for needed in factors:
                    compute_factor(place, needed)
                left, right = (
                    place.known[x[-1]].spread(layout).registers.values() for x in factors
                )
                for total, a, b, mask in zip(sums, left, right, masks, strict=True):
                    more = multiply_add(a, b, total.value, dot)
                    total.value = more if mask is None else mask.select(more, total.value)
                _before_later_loads([total.value for total in sums])

    def finish(self, continues: Reg) -> None:
        schedule, place, unrolled = self.schedule, self.place, self.schedule.unrolled
        for axis in unrolled:
            place = place.at(axis, place.index(0), self.spans[axis].count)
        counts = (*(self.spans[axis].count for axis in unrolled), *self.layout.counts)
        layout = Layout(unrolled + schedule.packed, counts, len(unrolled), schedule.lanes)
        add = combiner("add", self.total.dtype)
        registers = {
            (row, k): combine_all([total.value for total in totals], add)
            for row, chains in self.sums.items()
            for k, totals in enumerate(zip(*chains, strict=True))
        }
        tile = Tile(layout, registers)
        if self.sums_lanes:
            place = replace(place, packed=unrolled)
            tile = tile.fold(place.layout(unrolled), add)
        sums = Access(
            replace(place, live={}), schedule.sums.buffer, schedule.sums.offset, tile.layout
        )
        results = {slot: Variable(register) for slot, register in tile.registers.items()}
        if schedule.depth:
            with place.fn.when(continues):
                for slot, earlier in sums.load().registers.items():
                    results[slot].value = add(earlier, results[slot].value)
        sums.store(Tile(tile.layout, {slot: result.value for slot, result in results.items()}))
