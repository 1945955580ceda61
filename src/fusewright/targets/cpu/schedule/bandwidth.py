"""For kernels that outgrow the caches: which stores bypass them, and what is fetched ahead."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright.graph.index import (
    Size,
    axes_of,
    estimate,
    minimum,
    stride,
    total,
    volume,
)
from fusewright.kernel.axes import footprint
from fusewright.kernel.ir import Kernel, Load, Store
from fusewright.kernel.sweeps import sweeps
from fusewright.llvm.processor import LINE, Processor
from fusewright.schedule.tiling import contiguous_axes, traffic, walks
from fusewright.targets.cpu.schedule.model import Schedule, Tail
from fusewright.targets.cpu.schedule.search import mark_of
from fusewright.targets.cpu.schedule.streams import stream_axis
from fusewright.targets.cpu.schedule.transposing import stores_collide, straddles_lines
from fusewright.targets.cpu.schedule.vectors import RegisterTile, has_function, waits_for_memory


def streams_from(kernel: Kernel, tile: RegisterTile, processor: Processor, company: int) -> Size:
    """Not negative if results should bypass the cache. `company` is other kernels' bytes.

    Streamed stores are slower than those that hit the last cache, so they pay only where all the
    data outgrows it, or where results would push out the operands.
    """
    moved, points = max(1, traffic(kernel)), max(1, estimate(kernel.points))
    read = moved - sum(
        footprint(store) for store in kernel.stores if store.buffer not in kernel.reads
    )
    own = max(processor.streaming_moved_weight * moved, processor.streaming_read_weight * read)
    pressure = own * (moved + company) / moved
    if isinstance(kernel.points, int):
        if stores_collide(kernel, tile, processor) and moved > 2 * processor.l2:
            return 0
        return min(int(pressure) - processor.l3, moved - processor.l2)
    return kernel.points * max(1, round(pressure / points)) - processor.l3


def streamable(kernel: Kernel, processor: Processor) -> list[Store]:
    """The large stores to lines that the kernel does not read."""
    if not processor.triple.startswith("x86"):
        return []
    return [
        store
        for store in kernel.stores
        if not store.revisits
        and store.buffer not in kernel.reads
        and _is_whole(kernel, store)
        and contiguous_axes(store)
    ]


def _is_whole(kernel: Kernel, access: Load | Store) -> bool:
    return not access.shift and len(axes_of(access.offset)) == len(kernel.axes)


def widen_to_lines(tile: RegisterTile, stores: list[Store]) -> None:
    """Half-written lines are flushed at the price of whole ones, so a tile should fill lines."""
    for store in stores:
        if tile.packed == (along := contiguous_axes(store)[0],) and tile.crossing is None:
            per_line = LINE // store.buffer.dtype.itemsize
            if estimate(along.extent) >= per_line:
                tile.counts[along] = max(tile.counts[along], per_line)


def fills_lines(store: Store, tile: RegisterTile) -> bool:
    """Whether each tile writes whole cache lines, if the buffer starts on one."""
    per_line, run = LINE // store.buffer.dtype.itemsize, 1
    inside = set()
    for axis in contiguous_axes(store):
        count = tile.counts.get(axis, 1)
        run *= count
        inside.add(axis)
        if count != axis.extent:
            break
    strides = [stride(store.offset, axis) for axis in axes_of(store.offset) - inside]
    are_aligned = all(not isinstance(step, int) or step % per_line == 0 for step in strides)
    return tile.lanes > 1 and run % per_line == 0 and are_aligned and None not in strides


def stores_to_align(
    kernel: Kernel, tile: RegisterTile, stores: list[Store], processor: Processor
) -> list[Store]:
    """Of stores that should bypass the cache, those whose long rows start anywhere in a line.

    Their tiles fill whole lines if the first of each row is cut short. The largest comes first.
    """
    tiled = tile.counts.keys() - (kernel.outer if tile.by_row else ())
    if len(tiled) != 1 or tiled != set(tile.packed) or "avx2" not in processor.features:
        return []
    if kernel.is_scan:  # how it rounds must not depend on an address
        return []
    (along,), shortest = tiled, processor.aligned_row_bytes
    if isinstance(kernel.points, int):  # several short rows go through a buffer together
        shortest = processor.staged_block_bytes

    def qualifies(store: Store) -> bool:
        itemsize = store.buffer.dtype.itemsize
        straddles = straddles_lines(store, along)
        is_long = estimate(along.extent) * itemsize >= shortest
        is_wide = tile.counts[along] * itemsize % LINE == 0
        return straddles and is_long and is_wide and stride(store.offset, along) == 1

    found = sorted(filter(qualifies, stores), key=footprint, reverse=True)
    return [store for store in found if store.offset == found[0].offset]


def fits_stage(kernel: Kernel, store: Store, schedule: Schedule, processor: Processor) -> bool:
    """Whether a block of the store is one small run of memory."""
    sizes = {loop.axis: minimum(loop.block, loop.axis.extent) for loop in schedule.outer}
    sizes |= {axis: axis.extent for axis in kernel.inner}
    points = volume(sizes.values())
    leaves_block = any(
        loop.tail is Tail.OVERLAP
        and loop.block != loop.axis.extent
        and loop.axis.extent % loop.tile
        for loop in schedule.outer
    )
    if not isinstance(points, int) or kernel.limits or leaves_block:
        return False
    strides = {axis: stride(store.offset, axis) or 0 for axis in sizes}
    span = 1 + sum((size - 1) * strides[axis] for axis, size in sizes.items())
    is_forward = all(estimate(step) > 0 for step in strides.values())
    size = points * store.buffer.dtype.itemsize
    is_small = processor.smallest_block_bytes <= size <= processor.largest_block_bytes
    return is_forward and span == points and is_small


def prefetches(
    kernel: Kernel, schedule: Schedule, processor: Processor, is_large: bool
) -> tuple[tuple[int, Size | None], ...]:
    """See `Schedule.prefetches`. Unless the kernel `is_large`, only jumps are worth it."""
    whole = [(k, x) for k, x in enumerate(kernel.accesses) if _is_whole(kernel, x)]
    loads = [(k, x) for k, x in whole if isinstance(x, Load) and not _trails(kernel, x)]
    bypassing = (*schedule.streamed, *schedule.staged)
    if len(walks(kernel)) > 1:
        uncut = [[x.axis] for x in schedule.outer if x.block == x.axis.extent and x.tile > 1]
        runs = [(k, x) for k, x in whole if x in kernel.stores and contiguous_axes(x)[:1] in uncut]
        return tuple((k, None) for k, _ in loads + runs if is_large and k not in bypassing)
    # Where results are written as fast as operands are read, the hardware does better unaided.
    needs_help = is_large and bool(kernel.inner or kernel.serial)
    if has_function(kernel) and len(loads) == 1:  # the core looks too few of these loads ahead
        lanes = min(schedule.lanes, processor.vector_bytes // 4)
        needs_help |= waits_for_memory(kernel, lanes, processor)
    if stream_axis(kernel, processor) and len(loads) == 1:  # the hardware follows so few runs
        return ()
    found: list[tuple[int, Size | None]] = []
    for k, load in loads:
        ahead = processor.prefetch_bytes // load.dtype.itemsize
        if schedule.by_block:
            found.append((k, None))
        elif (jump := _jump(kernel, schedule, load, ahead)) or needs_help:
            found.append((k, jump or ahead))
    if len(passes := sweeps(kernel)) > 1 and has_function(kernel):
        # A short last sweep would wait for the lines that it writes, so a long one asks for them.
        found += [(k, 0) for k, x in whole if x in passes[-1].stores and k not in bypassing]
    return tuple(found)


def _trails(kernel: Kernel, access: Load) -> bool:
    """Whether another load walks the same way, further on, as in a stencil."""
    gaps = (load.offset - access.offset for load in kernel.loads if load.buffer is access.buffer)
    return any(not axes_of(gap) and estimate(gap) > 0 for gap in gaps)


def _jump(kernel: Kernel, schedule: Schedule, load: Load, ahead: int) -> Size:
    """The distance to what is read `ahead` elements later, or 0 if the load simply runs on."""
    steps = {axis: stride(load.offset, axis) or 0 for axis in kernel.axes}
    if len(sweeps(kernel)) > 1 and schedule.outer:  # the next rows, while these are worked on
        rows = steps[schedule.outer[-1].axis] * schedule.batch
        is_along = estimate(rows) > 0 and len(schedule.inner) == 1
        return -(-ahead // estimate(rows)) * rows if is_along else 0
    has_columns = bool(kernel.inner) and set(schedule.packed) <= set(kernel.outer)
    run = math.prod(x.tile for x in schedule.outer if has_columns and x.axis in schedule.packed)
    for loop in reversed([*(x for x in schedule.outer if x.block != 1), *schedule.inner]):
        if not run <= estimate(steps[loop.axis]) <= run + run // 8:  # small gaps break no run
            turns = -(-ahead // (run * loop.tile))
            return turns * loop.tile * steps[loop.axis] if run < 4 * ahead else 0
        run *= max(1, estimate(loop.axis.extent))
    return 0


def reversible_pieces(steps: Sequence[tuple[Kernel, Schedule]], processor: Processor) -> Size:
    """Into how many pieces to cut the kernels of a launch, for `codegen.direction`, or 0.

    Turning round gains nothing if the second cache holds everything, or the last one very little.
    """
    moved = sum(traffic(kernel) for kernel, _ in steps)
    if not processor.l2 < moved < 2 * processor.l3:
        return 0
    for kernel, schedule in steps:
        # Searches are meant to go in order, and the others leave too little of use in the cache.
        bypasses = (schedule.streamed or schedule.staged) and not schedule.streams_from
        if mark_of(kernel) or bypasses or (len(walks(kernel)) > 1 and 2 * moved > processor.l3):
            return 0
        if schedule.ranges:  # each piece would go through all the indices
            return 0
    work = total(schedule.work for _, schedule in steps)
    pieces = work // max(1, estimate(work) * processor.piece_bytes // moved)
    _, heaviest = max(steps, key=lambda step: estimate(step[1].work))
    is_strips = 1 < heaviest.joined < math.inf  # which a piece should not narrow
    pieces = minimum(pieces, heaviest.blocks // int(heaviest.joined if is_strips else 1))
    return pieces if estimate(pieces) >= processor.l2 // processor.piece_bytes else 0
