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
        start = place.pointers[load.buffer].offset(element, corner)
        across, down = (stride(load.offset, axis) or 0 for axis in (wanted.along[-1], last))
        width, group = estimate(points(wanted.along)), schedule.group if wanted.shared else 1
        turns = min(group, _MOST_TURNS) if isinstance(group, int) else _UNKNOWN_TURNS
        turn = self.turn.intrinsic("smin", turns - 1) if turns > 1 else place.index(0)

        def by_rows(position: Reg) -> None:
            """Each step has lines of its own, and each turn takes a stretch of the steps."""
            lines = -(-width // per_line)
            first = ((turn * place.index(last.extent) + position) * lines).binary("udiv", turns)
            for k in range(-(-unroll * lines // turns)):
                row, line = ((first + k).binary(name, lines) for name in ("udiv", "urem"))
                is_dense = down == lines * per_line
                distance = (
                    (first + k) * per_line
                    if is_dense
                    else row * place.index(down) + line * per_line
                )
                prefetch(start.offset(element, distance), level=2)

        def by_columns(position: Reg) -> None:
            """Lines run along the steps, so the steps within one line take turns too."""
            phases = max(1, per_line // unroll)
            share = -(-width // (phases * turns))
            step = place.index(dense(slower) * last.extent) + position
            phase = turn * phases + step.binary("udiv", unroll).binary("urem", phases)
            phase = phase.intrinsic("smin", (width - 1) // share) if turns > 1 else phase
            first = position * place.index(down) + phase * place.index(across * share)
            for k in range(share):
                prefetch(start.offset(element, first + place.index(across * k)), level=2)

        return by_rows if across == 1 else by_columns
