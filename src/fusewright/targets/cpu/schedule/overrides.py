"""The tilings that the CPU accepts in place of its own: an outer tile is a `Loop.block`, and an
inner tile a `Loop.tile`. The order of the loops and the axis along the lanes stay the solver's."""

from __future__ import annotations

import math
from dataclasses import replace

from fusewright.graph.index import Axis, Size, axes_of, estimate
from fusewright.kernel.ir import Kernel
from fusewright.llvm.processor import Processor
from fusewright.schedule.dim import AxisSpace, Band, Span, Tile, Tiles, extent, fixed_axis
from fusewright.schedule.tiling import role
from fusewright.targets.cpu.schedule.model import Loop, Schedule
from fusewright.targets.cpu.schedule.search import mark_of
from fusewright.targets.cpu.schedule.vectors import RegisterTile, choose_tile

# For each value of the body. Twice what any processor has, and compile time grows with it.
_MOST_REGISTERS = 64


def band(kernel: Kernel, schedule: Schedule, processor: Processor) -> Band:
    """`schedule` is the solver's own."""
    loops = {loop.axis: loop for loop in (*schedule.outer, *schedule.inner)}
    most = max(_MOST_REGISTERS, _registers(kernel, choose_tile(kernel, processor)))

    def overflow(tiles: Tiles) -> str | None:
        own = choose_tile(kernel, processor, cut_axes(tiles))
        needed = _registers(kernel, with_inner_tiles(kernel, own, tiles))
        if needed <= most:
            return None
        return f"the inner tiles take {needed} registers for each value, and the limit is {most}"

    return Band(tuple(_space(kernel, schedule, loops[axis]) for axis in kernel.axes), overflow)


def _space(kernel: Kernel, schedule: Schedule, loop: Loop) -> AxisSpace:
    axis, whole = loop.axis, extent(loop.axis)
    if axis in schedule.packed[1:] and _is_ordered(kernel):
        return fixed_axis(kernel, axis, "so short an axis lies whole in the vector lanes")
    if kernel.is_scan and axis in kernel.inner and axis in schedule.packed:
        return fixed_axis(kernel, axis, "a long scan takes one register of steps at a time")
    if mark_of(kernel) and axis in kernel.outer:
        return fixed_axis(kernel, axis, "each chunk of a search may end it")
    outer = Span(1, whole)
    if axis in kernel.serial or (kernel.is_scan and axis in kernel.inner):
        outer = Span(whole, whole, reason="its steps must run in order")
    points = _MOST_REGISTERS * (schedule.lanes if axis in schedule.packed else 1)
    inner = Span(1, min(whole, points), reason="it is held in registers")
    if _is_ordered(kernel) and axis not in schedule.packed:
        inner = Span(1, 1, reason="scans and scatters are not unrolled")
    if any(axis in axes_of(limit) for limit in kernel.limits.values()):
        inner = Span(1, 1, reason="it counts chunks that differ in length")
    block = whole if loop.block == axis.extent else min(whole, max(1, estimate(loop.block)))
    chosen = Tile(block, min(block, loop.tile))
    return AxisSpace(axis, role(kernel, axis), outer, inner, chosen)


def _is_ordered(kernel: Kernel) -> bool:
    return kernel.is_scan or any(store.shift for store in kernel.stores)


def _registers(kernel: Kernel, tile: RegisterTile) -> int:
    rows = tile.counts[kernel.outer[-1]] if tile.by_row else 1
    across = math.prod(tile.counts[axis] for axis in tile.packed)
    return math.prod(tile.counts.values()) // across // rows * -(-across // tile.lanes)


def with_inner_tiles(kernel: Kernel, tile: RegisterTile, tiles: Tiles) -> RegisterTile:
    """Where no second level is asked for, the solver's tile shrinks to divide the outer one."""
    counts, asked = dict(tile.counts), set()
    for axis, (outer, inner) in tiles.items():
        if inner != outer and (inner > 1 or axis not in tile.packed):
            counts[axis] = inner
            asked.add(axis)
        elif outer < extent(axis):
            counts[axis] = math.gcd(outer, counts.get(axis, 1))
    # A row's partial totals must fill their registers, so these narrow to suit the tile.
    lanes = math.gcd(tile.lanes, counts[tile.packed[0]]) if len(tile.packed) == 1 else tile.lanes
    if tile.by_row and (rows := kernel.outer[-1]) not in asked and counts[rows] > lanes:
        counts[rows] = math.gcd(counts[rows], lanes)  # a register holds one total for each row
    packed = tile.packed if lanes > 1 else ()
    counts = {axis: count for axis, count in counts.items() if count > 1 or axis in packed}
    tiled = [axis for axis in kernel.outer if axis in counts]
    by_row = tile.by_row and tiled == [kernel.outer[-1]] and counts[tiled[0]] <= lanes
    return replace(tile, lanes=lanes, packed=packed, counts=counts, by_row=by_row, rows_at_once=1)


def cut_axes(tiles: Tiles) -> list[Axis]:
    return [axis for axis, tile in tiles.items() if min(tile) < extent(axis)]


def outer_tiles(tiles: Tiles) -> dict[Axis, Size]:
    return {a: a.extent if outer == extent(a) else outer for a, (outer, _) in tiles.items()}
