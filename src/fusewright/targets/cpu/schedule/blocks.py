"""Chooses the loop order, and the blocks that threads share out and that sums restart in."""

from __future__ import annotations

import math

from fusewright.graph.index import Axis, Size, estimate, maximum, volume
from fusewright.kernel.ir import Kernel, Total
from fusewright.kernel.sweeps import sweeps
from fusewright.llvm.processor import LINE, Processor
from fusewright.schedule.tiling import (
    Constraint,
    contiguous_axes,
    fastest_first,
    grow,
    leading_accesses,
    walks,
)
from fusewright.targets.cpu.schedule.model import Schedule
from fusewright.targets.cpu.schedule.search import is_search, mark_of
from fusewright.targets.cpu.schedule.transposing import whole_rows
from fusewright.targets.cpu.schedule.vectors import RegisterTile, is_long_running

_SUM_BYTES = 4  # of a typical accumulator
_SWEPT_BATCHES = 4
_SWEPT_BYTES_A_POINT = 16  # of the first cache, for operands, results and row buffers
# NumPy's pairwise sums add this many values in a row.
_SUM_STEPS = 16


def loop_order(kernel: Kernel, tile: RegisterTile, axes: tuple[Axis, ...]) -> list[Axis]:
    """Outermost first, as the heaviest operand lies, unless order is part of the meaning."""
    if kernel.is_scan or any(store.shift for store in kernel.stores):
        return list(axes)
    first = [tile.innermost] if tile.innermost else []
    order = [a for a in dict.fromkeys((*first, *fastest_first(kernel))) if a in axes][::-1]
    return sorted(order, key=lambda axis: axis not in kernel.limiting)


def outer_blocks(
    kernel: Kernel, tile: RegisterTile, processor: Processor, most_bytes: int, is_large: bool
) -> dict[Axis, Size]:
    """Blocks in which each heavy operand is walked in long runs."""
    itemsize, share = _itemsize(kernel), most_bytes
    if isinstance(kernel.points, int):
        share = kernel.points * itemsize // processor.wanted_blocks
    capacity = min(max(share, processor.smallest_block_bytes), most_bytes) // itemsize
    order = [a for a in reversed(loop_order(kernel, tile, kernel.outer)) if a not in kernel.serial]
    sizes: dict[Axis, Size] = {axis: tile.counts.get(axis, 1) for axis in order}
    whole = {axis: axis.extent for axis in kernel.serial}
    if kernel.serial and not kernel.inner:
        width = estimate(volume(axis.extent for axis in order)) // processor.wanted_blocks
        width = max(width, processor.smallest_block_bytes // _SUM_BYTES)
        width = min(width, processor.accumulated_bytes // _SUM_BYTES // 2)
        # A scalar scatter has no lanes, but neighbours in memory still belong to one thread.
        run = order[: len(tile.packed)] or contiguous_axes(kernel.stores[0])[:1]
        return _lengthened(sizes, [axis for axis in run if axis in sizes], width) | whole
    if not kernel.inner and len(orders := walks(kernel)) > 1:
        length = processor.permuted_run_bytes // itemsize
        if tile.crossing is not None:
            cached = processor.cached_run_bytes // itemsize
            length = min(length, processor.transposed_side) if is_large else cached
        if is_large and tile.crossing is not None and isinstance(kernel.points, int):
            length = min(
                length,
                max(
                    processor.cached_run_bytes // itemsize,
                    math.isqrt(kernel.points // processor.wanted_chunks),
                ),
            )
        if rows := whole_rows(kernel, tile, processor):
            sizes[rows], length = rows.extent, LINE // itemsize
        for access in orders:
            sizes = _lengthened(sizes, contiguous_axes(access), min(capacity, length))
    row = volume(axis.extent for axis in (*kernel.inner, *kernel.serial))
    if tile.by_row and not isinstance(row, int):  # a batch is masked, so it may be short
        sizes[kernel.outer[-1]] = 1
    constraints = [Constraint(axis, estimate(sizes[axis])) for axis in order]
    return grow(constraints, capacity // maximum(1, row)) | whole


def swept_block_bytes(kernel: Kernel, tile: RegisterTile, processor: Processor) -> int | None:
    """The size of a block that each sweep should cover in turn, or None to finish batch by batch.

    A sweep cannot start until the totals of the one before are known. Over short rows that wait is
    as long as the work, unless other batches fill it.
    """
    row = volume(axis.extent for axis in kernel.inner)
    is_plain = isinstance(kernel.points, int) and not kernel.serial and not kernel.limits
    if not (is_plain and tile.by_row and len(sweeps(kernel)) > 1):
        return None
    batch = estimate(row) * tile.counts[kernel.outer[-1]]
    batches = min(_SWEPT_BATCHES, processor.l1 // _SWEPT_BYTES_A_POINT // max(1, batch))
    is_worthwhile = batches > 1 and is_long_running(kernel, tile.lanes, processor)
    return batches * batch * _itemsize(kernel) if is_worthwhile else None


def _itemsize(kernel: Kernel) -> int:
    return max((x.buffer.dtype.itemsize for x in leading_accesses(kernel)), default=4)


def joined_blocks(kernel: Kernel, schedule: Schedule, processor: Processor) -> float:
    """See `Schedule.joined`. Blocks that only divide the work can be joined without a limit."""
    if schedule.blocks == 1 or schedule.by_block or mark_of(kernel):
        return 1
    if kernel.inner:
        # The rows of a batch wait in the first cache between sweeps, so long ones come in fewer.
        limits_batch = schedule.by_row and schedule.batch != schedule.outer[-1].tile
        return 1 if kernel.serial or (limits_batch and len(sweeps(kernel)) > 1) else math.inf
    if kernel.serial:  # the accumulators of a strip of columns stay in the first cache
        strip = volume(x.block for x in schedule.outer if x.axis not in kernel.serial)
        return max(1, processor.accumulated_bytes // (_SUM_BYTES * max(1, estimate(strip))))
    return 1 if len(walks(kernel)) > 1 else math.inf


def _lengthened(sizes: dict[Axis, Size], run: list[Axis], length: int) -> dict[Axis, Size]:
    """Enlarges a block until it holds about `length` points in a row along `run`."""
    sizes = dict(sizes)
    for axis in run:
        least = estimate(sizes[axis])
        steps = max(1, length // least)
        if not isinstance(axis.extent, int) or axis.extent > 2 * steps * least:
            sizes[axis] = steps * least
            break
        sizes[axis] = max(1, axis.extent)
        length //= max(1, axis.extent)
    return sizes


def inner_blocks(kernel: Kernel, tile: RegisterTile) -> dict[Axis, Size]:
    """Short runs of additions, whose sums are then added with compensation.

    A search for a true or a false looks at what it has after each such run.
    """
    order = loop_order(kernel, tile, kernel.inner)[::-1]
    points = estimate(volume(tile.counts.get(axis, 1) for axis in order))
    extent = volume(axis.extent for axis in order)
    is_short = isinstance(extent, int) and extent <= 2 * _SUM_STEPS * points
    sums = any(isinstance(value, Total) and value.is_float_sum for value in kernel.values)
    if not (sums or any(map(is_search, sweeps(kernel)))) or is_short or kernel.is_scan:
        return {axis: axis.extent for axis in order}
    return grow([Constraint(axis, tile.counts.get(axis, 1)) for axis in order], _SUM_STEPS * points)
