"""Schedules kernels with an inner axis: row, column and whole-tensor reductions, and scans."""

from __future__ import annotations

from dataclasses import replace

from fusewright.graph.index import Size, ceil_div, estimate, maximum, volume
from fusewright.graph.ranges import greatest
from fusewright.kernel.ir import Kernel
from fusewright.kernel.sweeps import sweeps
from fusewright.schedule.matrices import slowest_first
from fusewright.schedule.tiling import even_share, fastest_first, tile_count
from fusewright.targets.cuda.schedule.axes import heavy, joined, vector_lanes
from fusewright.targets.cuda.schedule.maps import body_cost, unrolling
from fusewright.targets.cuda.schedule.model import (
    WARP,
    WAVES,
    Budget,
    Loop,
    Schedule,
    power_above,
    power_below,
)

_ROW_REGISTERS = 96  # of a thread, for the rows that stay there between sweeps
_RESIDENT_POINTS, _RESIDENT_COST = 32, 2400  # of a thread
_GROUPS = 4  # of a row for each thread, where the row is short enough to choose
_LEAST_COLUMN_THREADS = 8  # narrower strips would fetch parts of cache lines
# A second launch takes about as long as this many trips to memory, one after another.
_LAUNCH_STEPS = 4
_MOST_STEPS = 256  # of a block; the last few blocks of more would keep the device waiting


def row_length(kernel: Kernel) -> Size:
    return volume(axis.extent for axis in kernel.inner)


def resident_points(kernel: Kernel) -> int:
    """How much of a row each thread can keep in registers."""
    streams = {load.buffer for axis in kernel.inner for load in heavy(kernel.loads, axis)}
    words = max([4, *(value.dtype.itemsize for value in kernel.values if value.axes)]) // 4
    registers = _ROW_REGISTERS // ((len(streams) + 1) * words)
    return min(_RESIDENT_POINTS, registers, _RESIDENT_COST // body_cost(kernel))


def schedule_reduction(kernel: Kernel, budget: Budget, length: int | None = None) -> Schedule:
    """`length` is the length of row to expect, where that is known only at launch."""
    order = fastest_first(kernel)
    flat = joined(kernel, [slowest_first(kernel.outer, order)], slowest_first(kernel.inner, order))
    arrange = _along_rows if order[0] in kernel.inner else _along_columns
    return Schedule(flat, arrange(flat, budget, length or max(1, estimate(flat.inner[0].extent))))


def holding_rows(kernel: Kernel, budget: Budget, length: int) -> Schedule | None:
    """Keeps in registers any row of up to this length, if that is possible."""
    schedule = schedule_reduction(kernel, budget, length)
    (loop,) = (x for x in schedule.layout if x.axis in schedule.kernel.inner)
    whole = replace(loop, unroll=-(-length // (loop.threads * loop.lanes)))
    lanes = max(x.lanes for x in schedule.layout)
    if whole.unroll * lanes > resident_points(schedule.kernel):
        return None
    layout = tuple(whole if x is loop else x for x in schedule.layout)
    return replace(schedule, layout=layout, holds_rows=True)


def _along_rows(kernel: Kernel, budget: Budget, length: int) -> tuple[Loop, Loop]:
    rows, inner = kernel.axes
    lanes = vector_lanes(kernel.accesses, inner)
    groups = -(-length // lanes)
    each = max(1, min(_GROUPS, resident_points(kernel) // lanes))
    # With few rows, each is spread wider so that no multiprocessor idles.
    filling = budget.threads * budget.gpu.multiprocessors // max(1, estimate(rows.extent))
    threads = max(power_above(-(-groups // each)), min(power_above(groups), power_below(filling)))
    threads = min(threads, budget.threads)
    return _inner_loop(kernel, threads, lanes, groups), Loop(rows, budget.threads // threads)


def _along_columns(kernel: Kernel, budget: Budget, length: int) -> tuple[Loop, Loop]:
    columns, _ = kernel.axes
    lanes = vector_lanes(kernel.accesses, columns)
    groups = max(1, estimate(columns.extent) // lanes)
    wide = power_below(groups // (budget.gpu.multiprocessors * WAVES))
    narrow = max(_LEAST_COLUMN_THREADS, WARP // lanes)
    threads = max(narrow, wide, budget.threads // power_above(-(-length // _GROUPS)))
    threads = min(threads, budget.threads, power_above(groups))
    loop = _inner_loop(kernel, budget.threads // threads, lanes, length)
    return Loop(columns, threads, lanes), replace(loop, lanes=1)


def _inner_loop(kernel: Kernel, threads: int, lanes: int, groups: int) -> Loop:
    """The whole row at once if it fits in registers, so that no later sweep reads it again."""
    (inner,), each = kernel.inner, -(-groups // threads)
    unroll = unrolling(kernel, inner, lanes)
    most = resident_points(kernel) // lanes if len(sweeps(kernel)) > 1 else 2 * unroll
    fits = isinstance(inner.extent, int) and each <= most
    return Loop(inner, threads, lanes, each if fits else min(unroll, each))


def chunk_size(extent: Size, tile: int, chunks: int) -> Size:
    """A multiple of `tile` that cuts `extent` into about `chunks` pieces."""
    steps = ceil_div(extent, tile)
    size = maximum(1, ceil_div(steps, chunks))
    is_fixed = isinstance(steps, int)
    return tile * (even_share(steps, estimate(size)) if is_fixed else size)


def wanted_chunk(schedule: Schedule, budget: Budget) -> Size | None:
    """The length to cut rows to, if blocks would be too few or too long."""
    kernel, multiprocessors = schedule.kernel, budget.gpu.multiprocessors
    (inner,) = kernel.inner
    tile = next(loop.tile for loop in schedule.layout if loop.axis == inner)
    blocks = max(1, estimate(tile_count(schedule.tiles)))
    # A row of unknown length may be long, which matters if there are known to be few rows.
    has_limit = isinstance(greatest(inner.extent), int)
    is_open = not has_limit and isinstance(kernel.outer[0].extent, int)
    steps = _MOST_STEPS if is_open else -(-estimate(inner.extent) // tile)
    # Reading the row a second time needs a better reason.
    reads_once = len(sweeps(kernel)) == 1 and not kernel.is_scan
    enough = 2 * multiprocessors if reads_once else multiprocessors // 2
    is_idle = blocks < enough and steps > _LAUNCH_STEPS * (1 if reads_once else 2)
    if not is_idle and (steps <= _MOST_STEPS or kernel.is_scan):
        return None
    chunks = max(-(-2 * WAVES * multiprocessors // blocks), -(-steps // _MOST_STEPS))
    return chunk_size(inner.extent, tile, chunks)


def for_chunks(schedule: Schedule, chunked: Kernel) -> Schedule:
    """The same layout, for a kernel whose rows are chunks of the schedule's."""
    whole = schedule.kernel
    layout = [
        replace(loop, axis=chunked.inner[0]) if loop.axis in whole.inner else loop
        for loop in schedule.layout
    ]
    numbering = [Loop(axis) for axis in chunked.outer if axis not in whole.outer]
    return Schedule(chunked, (*layout, *numbering))
