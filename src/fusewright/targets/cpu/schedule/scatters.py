"""Shares a scatter of rows among threads, and lets it read its updates in runs.

Each thread goes through all the indices, and takes the updates for its own range of destinations.
Every element so gets its updates in order, whatever the number of threads.
"""

from __future__ import annotations

import math
from dataclasses import replace

from fusewright.graph.index import Axis, axes_of, estimate, flatten, stride, volume
from fusewright.kernel.axes import merge_contiguous
from fusewright.kernel.ir import Buffer, Kernel, Load, Store, Value, Values
from fusewright.llvm.processor import LINE, Processor
from fusewright.schedule.tiling import contiguous_axes
from fusewright.targets.cpu.schedule.model import Loop, Schedule

_MOST_RANGES = 64
_RANGES_A_LINE = 4  # a cache line takes as long to update as so many indices take to pass over
_ENOUGH_BLOCKS = 16  # along axes whose updates never meet
_TRANSPOSED_POINTS = 1 << 14  # from this many on, a kernel that transposes updates pays


def with_ranges(kernel: Kernel, schedule: Schedule, processor: Processor) -> Schedule:
    """See `Schedule.ranges`."""
    store = kernel.stores[0]
    if not store.shift or not kernel.serial or estimate(schedule.blocks) >= _ENOUGH_BLOCKS:
        return schedule
    within = [x for x in schedule.outer if x.axis not in store.shift.axes | kernel.serial]
    row = math.prod(min(estimate(x.block), estimate(x.axis.extent)) for x in within)
    lines = row * store.buffer.dtype.itemsize // LINE
    if not lines or not contiguous_axes(store) or estimate(schedule.work) < processor.parallel_ns:
        return schedule
    number = max(axis.number for axis in kernel.axes) + 1
    ranges = Loop(Axis(number, min(_MOST_RANGES, _RANGES_A_LINE * lines)), 1)
    return replace(schedule, ranges=ranges, joined=math.inf)


def with_updates_in_rows(kernel: Kernel) -> list[Kernel]:
    """Kernels that transpose what a scatter would read across its rows, and then the scatter.

    Its own tile holds one row, and so cannot transpose.
    """
    (store,) = kernel.stores
    assert store.shift
    along = next(iter(contiguous_axes(store)), None)
    if along is None or along in store.shift.axes or estimate(kernel.points) < _TRANSPOSED_POINTS:
        return [kernel]
    values, copies = Values(), list[Kernel]()

    def transposed(load: Value) -> Value | None:
        if not isinstance(load, Load) or load.shift or load.guarded:
            return None
        step = estimate(stride(load.offset, along) or 0) * load.dtype.itemsize
        if abs(step) < LINE or not contiguous_axes(load):
            return None
        axes = [axis for axis in kernel.outer if axis in axes_of(load.offset)]
        shape = [axis.extent for axis in axes]
        buffer, offset = Buffer("rows", load.dtype, volume(shape)), flatten(axes, shape)
        copy = Kernel(tuple(axes), (), (Store(buffer, offset, load),), origins=kernel.origins)
        copies.append(merge_contiguous(copy))
        return values.load(buffer, offset)

    stores = values.copy(kernel.stores, {}, (), transposed)
    return [*copies, replace(kernel, stores=tuple(stores))] if copies else [kernel]
