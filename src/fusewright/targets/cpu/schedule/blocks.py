"""Chooses the loop order, and the blocks that threads share out and that sums restart in."""

from __future__ import annotations

from fusewright.graph.index import Axis, Size, estimate, maximum, volume
from fusewright.kernel.ir import Kernel, Total
from fusewright.llvm.processor import Processor
from fusewright.schedule.tiling import (
    Constraint,
    contiguous_axes,
    fastest_first,
    grow,
    leading_accesses,
    walks,
)
from fusewright.targets.cpu.schedule.vectors import RegisterTile

_FEWEST_STRIPS = 16  # of columns, where each has its accumulators in the first cache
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
    itemsize = max((x.buffer.dtype.itemsize for x in leading_accesses(kernel)), default=4)
    share = most_bytes
    if isinstance(kernel.points, int):
        share = kernel.points * itemsize // processor.wanted_blocks
    capacity = min(max(share, processor.smallest_block_bytes), most_bytes) // itemsize
    order = [a for a in reversed(loop_order(kernel, tile, kernel.outer)) if a not in kernel.serial]
    sizes: dict[Axis, Size] = {axis: tile.counts.get(axis, 1) for axis in order}
    whole = {axis: axis.extent for axis in kernel.serial}
    if kernel.serial and not kernel.inner:  # a block's accumulators stay in the first cache
        width = estimate(volume(axis.extent for axis in order)) // _FEWEST_STRIPS
        width = min(
            max(width, processor.smallest_block_bytes // 4), processor.accumulated_bytes // 4
        )
        return _lengthened(sizes, order[: len(tile.packed)], width) | whole
    if not kernel.inner and len(orders := walks(kernel)) > 1:
        length = processor.permuted_run_bytes // itemsize
        if tile.crossing is not None:
            cached = processor.cached_run_bytes // itemsize
            length = min(length, processor.transposed_side) if is_large else cached
        for access in orders:
            sizes = _lengthened(sizes, contiguous_axes(access), min(capacity, length))
    row = volume(axis.extent for axis in (*kernel.inner, *kernel.serial))
    if tile.by_row and not isinstance(row, int):  # a batch is masked, so it may be short
        sizes[kernel.outer[-1]] = 1
    constraints = [Constraint(axis, estimate(sizes[axis])) for axis in order]
    return grow(constraints, capacity // maximum(1, row)) | whole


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
    """Short runs of additions, whose sums are then added with compensation."""
    order = loop_order(kernel, tile, kernel.inner)[::-1]
    points = estimate(volume(tile.counts.get(axis, 1) for axis in order))
    extent = volume(axis.extent for axis in order)
    is_short = isinstance(extent, int) and extent <= 2 * _SUM_STEPS * points
    sums = any(isinstance(value, Total) and value.is_float_sum for value in kernel.values)
    if not sums or is_short or kernel.is_scan:
        return {axis: axis.extent for axis in order}
    return grow([Constraint(axis, tile.counts.get(axis, 1)) for axis in order], _SUM_STEPS * points)
