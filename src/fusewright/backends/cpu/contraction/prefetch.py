"""Spreads the fetching of a contraction's next operands over the steps that use the last ones."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.backends.cpu.memory import LINE, prefetch
from fusewright.backends.cpu.place import Place
from fusewright.backends.llvm.builder import Reg
from fusewright.backends.llvm.scalar import memory_type
from fusewright.graph.index import Axis, estimate, stride, substitute, unflatten
from fusewright.schedule.cpu.contraction.model import ContractionSchedule, Prefetch, points


@dataclass(frozen=True)
class Lookahead:
    """Places at the next `chunk` and the next `tile`. `turn` counts the tiles of this chunk."""

    schedule: ContractionSchedule
    chunk: Place
    tile: Place
    turn: Reg

    def prefetch(self, place: Place, step: int, count: int) -> None:
        """For one of the `count` steps that are unrolled at `place`."""
        if count == self.schedule.unroll:
            for wanted in self.schedule.prefetches:
                self._prefetch(place, wanted, step)

    def _prefetch(self, place: Place, wanted: Prefetch, step: int) -> None:
        schedule, load, last = self.schedule, wanted.load, self.schedule.steps[-1]
        per_line, width = LINE // load.dtype.itemsize, estimate(points(wanted.along))
        turns = estimate(schedule.group) if wanted.shared else 1
        turn = self.turn if wanted.shared else place.index(0)
        if stride(load.offset, wanted.along[-1]) == 1:  # each turn takes other lines of the row
            share = -(-width // (per_line * turns))
            first = (turn * (share * per_line)).intrinsic("smin", max(0, width - share * per_line))
            offsets = [k * per_line for k in range(share)]
        else:  # the steps within one line take turns too
            phases = max(1, per_line // schedule.unroll)
            share = -(-width // (phases * turns))
            phase = place.bound[last].binary("udiv", schedule.unroll).binary("urem", phases)
            first = ((turn * phases + phase) * share).intrinsic("smin", width - share)
            offsets = list(range(step, share, schedule.unroll))
            step = 0
        there = self.chunk if wanted.shared else self.tile
        for axis in schedule.steps:
            there = there.at(axis, place.bound[axis])
        flat = Axis(-1, width)
        there = there.at(flat, first)
        for offset in offsets:
            positions = unflatten(flat + offset, [axis.extent for axis in wanted.along])
            point = dict(zip(wanted.along, positions, strict=True)) | {last: last + step}
            element = there.index(substitute(load.offset, point))
            prefetch(place.pointers[load.buffer].offset(memory_type(load.dtype), element), level=2)
