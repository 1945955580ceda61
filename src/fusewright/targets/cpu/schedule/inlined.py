"""Schedules the small kernels in the body of a loop, where entering one costs as much as its work.

Such a kernel has no blocks for threads, and no second form for data that outgrows the caches.
"""

from __future__ import annotations

from fusewright.graph.index import Axis, estimate, stride
from fusewright.graph.ranges import greatest
from fusewright.kernel.ir import Kernel
from fusewright.llvm.processor import Processor
from fusewright.targets.cpu.schedule.blocks import inner_blocks, loop_order
from fusewright.targets.cpu.schedule.model import Loop, Schedule, Tail
from fusewright.targets.cpu.schedule.row_buffers import kept_values
from fusewright.targets.cpu.schedule.solver import work
from fusewright.targets.cpu.schedule.vectors import RegisterTile, body_cost, choose_tile

# Sizes that come with the launch may outgrow their hints, so they must be smaller by this factor.
_HINT_MARGIN = 8
# More lanes would leave too many steps to a scalar tail. Only short loops give any up for that.
_MOST_LANES, _SHORT = 8, 128
_HEAVIEST_TILE = 12  # instructions for each vector of a tile that is written out


def inlined_schedule(kernel: Kernel, processor: Processor) -> Schedule | None:
    """None if the kernel may be worth sharing out, or if its size is fixed and it is no tile."""
    if isinstance(kernel.points, int):
        return _register_tile(kernel, processor)
    tile = choose_tile(kernel, processor)
    nanoseconds = work(kernel, tile, processor)
    most = greatest(nanoseconds)
    margin = 1 if isinstance(most, int) else _HINT_MARGIN
    if estimate(nanoseconds if most is None else most) * margin >= processor.parallel_ns:
        return None
    if scalar_tail := _scalar_tail(kernel, tile, processor):
        registers, tile.lanes = tile.registers, min(tile.lanes, _MOST_LANES)
        tile.counts[scalar_tail] = registers * tile.lanes
    blocks = {axis: axis.extent for axis in kernel.outer} | inner_blocks(kernel, tile)

    def loop(axis: Axis) -> Loop:
        is_masked = tile.by_row and axis in kernel.outer
        tail = Tail.SCALAR if axis == scalar_tail else Tail.MASK if is_masked else Tail.PEEL
        return Loop(axis, blocks[axis], tile.counts.get(axis, 1), tail)

    outer, inner = (
        tuple(map(loop, loop_order(kernel, tile, axes))) for axes in (kernel.outer, kernel.inner)
    )
    kept = kept_values(kernel, tile)
    return Schedule(outer, inner, tile.packed, tile.lanes, nanoseconds, tile.by_row, kept=kept)


def _register_tile(kernel: Kernel, processor: Processor) -> Schedule | None:
    """A few rows of whole vectors, with no loop, so that the array can stay in registers."""
    if kernel.inner or len(kernel.outer) != 2 or len(kernel.stores) != 1:
        return None
    (rows, columns), (store,) = kernel.outer, kernel.stores
    lanes = processor.vector_bytes // store.buffer.dtype.itemsize
    is_small = 2 * estimate(kernel.points) <= lanes * processor.registers
    is_plain = not store.revisits and stride(store.offset, columns) == 1
    if store.buffer not in kernel.reads:  # unless it accumulates, a transposition has better forms
        is_plain &= all(stride(load.offset, columns) in (0, 1) for load in kernel.loads)
    is_plain &= store.buffer.dtype.itemsize >= 4
    if not is_small or not is_plain or columns.extent % lanes or body_cost(kernel) > _HEAVIEST_TILE:
        return None
    loops = tuple(Loop(axis, axis.extent, estimate(axis.extent)) for axis in (rows, columns))
    return Schedule(
        loops, (), (columns,), lanes, work(kernel, choose_tile(kernel, processor), processor)
    )


def _scalar_tail(kernel: Kernel, tile: RegisterTile, processor: Processor) -> Axis | None:
    """The axis whose last steps are better taken one by one than under a mask.

    The next round often reads what this one has just stored. A load gets that at once from a store
    of the same size, but waits some twenty cycles if either has a mask.
    """
    if len(tile.counts) != 1 or tile.packed != tuple(tile.counts) or kernel.is_scan:
        return None
    (axis,) = tile.packed
    is_plain = kernel.inner in ((), (axis,)) and axis not in kernel.serial
    is_light = body_cost(kernel) <= processor.heavy_body
    loses_little = tile.lanes <= _MOST_LANES or estimate(axis.extent) <= _SHORT
    return (
        axis
        if is_plain and is_light and loses_little and not isinstance(axis.extent, int)
        else None
    )
