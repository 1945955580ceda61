"""The tilings that a vector core accepts in place of the solver's own.

An outer tile is what lies in the unified buffer at once. There is no inner tile: the vector unit
walks a whole buffer by itself. The axes that `dim` leaves out are solved around those it names.
"""

from __future__ import annotations

import bisect

from fusewright.errors import ScheduleError
from fusewright.graph.index import Axis
from fusewright.schedule.dim import AxisSpace, Band, Span, Tile, Tiles, extent
from fusewright.schedule.tiling import role
from fusewright.targets.ascend.schedule.solver import Schedule, Solver

_NO_INNER_TILE = Span(1, 1, reason="the unified buffer is the only level")
_OUTSIDE = Span(1, 1, reason="a tile cannot span this axis as well as the others")


def band(solver: Solver, schedule: Schedule) -> Band:
    """`schedule` is the solver's own."""

    def space(axis: Axis) -> AxisSpace:
        outer = _span(solver, axis) if axis in solver.layout else _OUTSIDE
        chosen = Tile(schedule.sizes[axis], 1)
        return AxisSpace(axis, role(solver.kernel, axis), outer, _NO_INNER_TILE, chosen)

    def overflow(tiles: Tiles) -> str | None:
        return None if solver.around(_sizes(tiles)) else _too_large(solver, tiles)

    return Band(tuple(map(space, solver.kernel.axes)), overflow)


def overridden(solver: Solver, tiles: Tiles) -> Schedule:
    if schedule := solver.around(_sizes(tiles)):
        return schedule
    raise ScheduleError(_too_large(solver, tiles))


def _sizes(tiles: Tiles) -> dict[Axis, int]:
    return {axis: tile.outer for axis, tile in tiles.items()}


def _span(solver: Solver, axis: Axis) -> Span:
    """Up to the largest size that fits, with 1 along every other axis."""

    def overflows(size: int) -> bool:
        return solver.schedule({axis: size}).buffer_bytes > solver.capacity

    if not overflows(whole := extent(axis)):
        return Span(1, whole)
    most = bisect.bisect_left(range(1, whole), True, key=overflows)
    return Span(1, most, reason="no more fits in the unified buffer")


def _too_large(solver: Solver, tiles: Tiles) -> str:
    needed = solver.schedule(_sizes(tiles)).buffer_bytes
    return (
        f"the tile takes {needed} bytes of the unified buffer, and the limit is {solver.capacity}"
    )
