"""Spreads the fetching of a contraction's next operands over the steps that use the last ones."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from fusewright.graph.index import Index, Size, estimate, stride, substitute
from fusewright.llvm.builder import I8, Reg
from fusewright.llvm.processor import LINE
from fusewright.schedule.tiling import contiguous_axes
from fusewright.targets.cpu.codegen.contraction.factors import opaque
from fusewright.targets.cpu.codegen.memory import prefetch
from fusewright.targets.cpu.codegen.place import Place
from fusewright.targets.cpu.codegen.values import access
from fusewright.targets.cpu.schedule.contraction.cuts import dense
from fusewright.targets.cpu.schedule.contraction.model import ContractionSchedule, Prefetch, points

# Takes the position along the last step, and emits the requests for one unrolled stretch of it.
Requests = Callable[[Reg], None]
# The tiles of a group share the fetching of its next panel, but a thread may get only some.
_MOST_TURNS, _UNKNOWN_TURNS = 12, 4


def fetch_for_epilogue(place: Place, schedule: ContractionSchedule) -> None:
    """Asks for a whole tile, even where less is real."""
    tile = (*schedule.unrolled, *schedule.packed)
    for axis in tile:
        place = place.at(axis, place.index(0), estimate(axis.extent))
    for load in schedule.awaited:
        access(place, load).prefetch(place.index(0))


@dataclass(frozen=True)
class Lookahead:
    """Places at the next `chunk` and the next `tile`. `turn` counts the tiles of this chunk.

    `has_all` says whether this thread has every tile of it.
    """

    schedule: ContractionSchedule
    chunk: Place
    tile: Place
    turn: Reg
    has_all: Reg

    def requests(self, place: Place, unroll: int, is_thin: bool) -> list[Requests]:
        """`place` lies just outside the loop of the last step. A thin tile has very few rows."""

        def requests_for(wanted: Prefetch) -> Requests:
            if wanted.run_rows:
                return self._in_runs(place, wanted, unroll)
            if wanted.ahead and (wanted.has_few_uses or (is_thin and wanted.shared)):
                return self._in_order(place, wanted, unroll)
            return self._part(place, wanted, unroll).requests()

        return [*map(requests_for, self.schedule.prefetches)]

    def _in_runs(self, place: Place, wanted: Prefetch, unroll: int) -> Requests:
        """A tile asks for its share of the next chunk: a stretch of it, or else its own columns."""
        load, (last,), (tile,) = wanted.load, self.schedule.steps, self.schedule.tiles
        size, rows, index = load.dtype.itemsize, wanted.run_rows, place.index
        width, down = estimate(points(wanted.along)) * size, stride(load.offset, last) or 0
        corner = substitute(load.offset, dict.fromkeys((*wanted.along, last, tile), 0))
        across = self.has_all.select(index(last.extent * rows * width), width)
        first = index((corner + down * last.extent) * size) + place.bound[tile] * across
        start = opaque(place.pointers[load.buffer].offset(I8, first))
        apart = self.has_all.select(index(width), index(down * size // rows))

        def request(position: Reg) -> None:
            for row, distance in itertools.product(range(unroll * rows), range(0, width, LINE)):
                piece = start.offset(I8, (position * rows + row) * apart)
                prefetch(piece.offset(I8, distance), level=wanted.level)

        return request

    def _in_order(self, place: Place, wanted: Prefetch, unroll: int) -> Requests:
        """Keeps a fixed distance ahead, in the order of memory, whichever way the steps walk."""
        load, (*slower, last) = wanted.load, self.schedule.steps
        width, size = estimate(points(wanted.along)), load.dtype.itemsize
        corner = substitute(load.offset, dict.fromkeys((*wanted.along, *slower, last), 0))
        first = (corner + dense(slower) * last.extent * width) * size + wanted.ahead
        start = opaque(place.pointers[load.buffer].offset(I8, place.index(first)))

        def request(position: Reg) -> None:
            for distance in range(0, unroll * width * size, LINE):
                prefetch(start.offset(I8, position * (width * size) + distance), level=wanted.level)

        return request

    def _part(self, place: Place, wanted: Prefetch, unroll: int) -> _Part:
        schedule, load = self.schedule, wanted.load
        *slower, last = schedule.steps
        there = self.chunk if wanted.shared else place if wanted.streams else self.tile
        for axis in slower:
            there = there.at(axis, place.bound[axis])
        origin = dict.fromkeys((*wanted.along, last), 0)
        corner, down = substitute(load.offset, origin), stride(load.offset, last) or 0
        passed = dense(slower) * last.extent
        if wanted.streams:  # the same columns of the next rows
            corner += down * last.extent
        # Steps that make one run in memory are fetched in its order, whichever way they walk it.
        if {*schedule.steps} == {*contiguous_axes(load)[: len(schedule.steps)]}:
            corner, down = substitute(corner, dict.fromkeys(slower, 0)) + passed, 1
        group = schedule.group if wanted.shared else 1
        turns = min(group, _MOST_TURNS) if isinstance(group, int) else _UNKNOWN_TURNS
        size = load.dtype.itemsize
        return _Part(
            place=place,
            start=place.pointers[load.buffer].offset(I8, there.index(corner * size)),
            size=size,
            width=estimate(points(wanted.along)),
            across=(stride(load.offset, wanted.along[-1]) or 0) * size,
            down=down * size,
            steps=last.extent,
            passed=passed,
            unroll=unroll,
            turn=self.turn.intrinsic("smin", turns - 1) if turns > 1 else place.index(0),
            turns=turns,
        )


@dataclass(frozen=True)
class _Part:
    """What `turns` tiles fetch between them: `width` elements of `size` bytes for each step.

    The elements lie `across` bytes apart, and the steps `down`. `passed` steps came before these.
    """

    place: Place
    start: Reg
    size: int
    width: int
    across: Size
    down: Size
    steps: Size
    passed: Index
    unroll: int
    turn: Reg
    turns: int

    def requests(self) -> Requests:
        if self.across != self.size:
            return self._by_columns()
        lines = math.ceil(self.width * self.size / LINE)
        return self._in_one_run(lines) if self.down == lines * LINE else self._by_rows(lines)

    def _in_one_run(self, lines: int) -> Requests:
        """Each turn takes a stretch of the bytes."""
        share = math.ceil(lines * LINE / self.turns)
        start = opaque(self.start.offset(I8, self.turn * self.place.index(self.steps * share)))

        def request(position: Reg) -> None:
            for distance in range(0, self.unroll * share, LINE):
                prefetch(start.offset(I8, position * share + distance), level=2)

        return request

    def _by_rows(self, lines: int) -> Requests:
        """Each step has lines of its own, and each turn takes a stretch of the steps."""
        start, earlier = opaque(self.start), self.turn * self.place.index(self.steps)

        def request(position: Reg) -> None:
            first = ((earlier + position) * lines).binary("udiv", self.turns)
            for k in range(math.ceil(self.unroll * lines / self.turns)):
                row, line = ((first + k).binary(name, lines) for name in ("udiv", "urem"))
                prefetch(start.offset(I8, row * self.place.index(self.down) + line * LINE), level=2)

        return request

    def _by_columns(self) -> Requests:
        """Lines run along the steps, so the steps within one line take turns too."""
        index, phases = self.place.index, max(1, LINE // self.size // self.unroll)
        share = math.ceil(self.width / (phases * self.turns))
        last = max(0, self.width - phases * share)
        first = (self.turn * (phases * share)).intrinsic("smin", last)
        start = opaque(self.start.offset(I8, first * index(self.across)))

        def request(position: Reg) -> None:
            step = index(self.passed) + position
            phase = step.binary("udiv", self.unroll).binary("urem", phases)
            distance = position * index(self.down) + phase * index(self.across * share)
            for k in range(share):
                prefetch(start.offset(I8, distance + index(self.across * k)), level=2)

        return request
