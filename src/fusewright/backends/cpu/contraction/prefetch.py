"""Spreads the fetching of a contraction's next operands over the steps that use the last ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fusewright.backends.cpu.memory import prefetch
from fusewright.backends.cpu.place import Place
from fusewright.backends.cpu.values import access
from fusewright.backends.llvm.builder import Reg
from fusewright.backends.llvm.scalar import memory_type
from fusewright.graph.index import estimate, stride, substitute
from fusewright.schedule.cpu.contraction.cuts import dense
from fusewright.schedule.cpu.contraction.model import ContractionSchedule, Prefetch, points
from fusewright.schedule.machine import LINE

# Takes the position along the last step, and emits the requests for one unrolled stretch of it.
Requests = Callable[[Reg], None]


def fetch_for_epilogue(place: Place, schedule: ContractionSchedule) -> None:
    """Asks for a whole tile, even where less is real."""
    tile = (*schedule.unrolled, *schedule.packed)
    for axis in tile:
        place = place.at(axis, place.index(0), estimate(axis.extent))
    for load in schedule.awaited:
        access(place, load).prefetch(place.index(0))


@dataclass(frozen=True)
class Lookahead:
    """Places at the next `chunk` and the next `tile`. `turn` counts the tiles of this chunk."""

    schedule: ContractionSchedule
    chunk: Place
    tile: Place
    turn: Reg

    def requests(self, place: Place, unroll: int) -> list[Requests]:
        """`place` lies just outside the loop of the last step."""
        return [self._requests(place, wanted, unroll) for wanted in self.schedule.prefetches]

    def _requests(self, place: Place, wanted: Prefetch, unroll: int) -> Requests:
        schedule, load = self.schedule, wanted.load
        *slower, last = schedule.steps
        there = self.chunk if wanted.shared else self.tile
        for axis in slower:
            there = there.at(axis, place.bound[axis])
        element, per_line = memory_type(load.dtype), LINE // load.dtype.itemsize
        corner = there.index(substitute(load.offset, dict.fromkeys((*wanted.along, last), 0)))
        across, down = (stride(load.offset, axis) or 0 for axis in (wanted.along[-1], last))
        # Each turn takes other lines. Where lines run along the steps, those take turns too.
        phases = 1 if across == 1 else max(1, per_line // unroll)
        spacing = per_line if across == 1 else across
        lines = -(-estimate(points(wanted.along)) // (per_line if across == 1 else 1))
        share = -(-lines // (phases * (estimate(schedule.group) if wanted.shared else 1)))
        if wanted.shared:
            turn = self.turn.intrinsic("smin", (lines - 1) // (share * phases))
            corner += turn * place.index(spacing * share * phases)
        start = place.pointers[load.buffer].offset(element, corner)
        passed = place.index(dense(slower) * last.extent)

        def request(position: Reg) -> None:
            pointer = start.offset(element, position * place.index(down))
            if phases > 1:
                phase = (passed + position).binary("udiv", unroll).binary("urem", phases)
                pointer = pointer.offset(element, phase * place.index(spacing * share))
            for step in range(unroll if across == 1 else 1):
                for line in range(share):
                    distance = place.index(step * down + line * spacing)
                    prefetch(pointer.offset(element, distance), level=2)

        return request
