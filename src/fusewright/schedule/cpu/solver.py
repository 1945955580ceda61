"""Chooses a kernel's CPU schedule from a model of the processor."""

from __future__ import annotations

from dataclasses import replace

from fusewright.graph.index import Axis, Size, axes_of, estimate, minimum, stride, volume
from fusewright.kernel.ir import Const, Kernel, Store, Total, Value, cost
from fusewright.kernel.sweeps import needed, sweeps
from fusewright.schedule.cpu.model import Loop, Schedule, Tail
from fusewright.schedule.cpu.vectors import RegisterTile, body_cost, choose_tile
from fusewright.schedule.machine import Processor
from fusewright.schedule.tiling import (
    Constraint,
    contiguous_axes,
    grow,
    leading_accesses,
    memory_order,
    traffic,
)

# Nanoseconds of work below which waking a second thread does not pay.
PARALLEL_WORK = 1200
# One core, from its second cache.
_BYTES_PER_NS, _INSTRUCTIONS_PER_NS = 90, 8
# Enough to share out evenly over 64 cores.
_WANTED_BLOCKS = 256
_SMALLEST_BLOCK, _LARGEST_BLOCK, _STAGED_BLOCK = 1 << 10, 16 << 10, 4 << 10
_TRANSPOSED_RUN = 1 << 10
# NumPy's pairwise sums add this many values in a row.
_SUM_STEPS = 16
_ROW_BUFFER = 256 << 10
_WORTH_KEEPING = 8
_MASKED_FROM_COST = 40
_PREFETCH = 2048
_LINE = 64


def plain_schedule(kernel: Kernel) -> Schedule:
    """Scalar loops on one thread, to tell a fault of scheduling from others."""
    outer, inner = (tuple(Loop(a, a.extent) for a in axes) for axes in (kernel.outer, kernel.inner))
    return Schedule(outer, inner)


def work(kernel: Kernel, tile: RegisterTile) -> Size:
    points = max(1, estimate(kernel.points))
    instructions = body_cost(kernel) + 4 * (tile.crossing is not None)
    computing = points * instructions / (tile.lanes if tile.packed else 1) / _INSTRUCTIONS_PER_NS
    nanoseconds = max(computing, traffic(kernel) / _BYTES_PER_NS) + computing / 4
    if isinstance(kernel.points, int):
        return int(nanoseconds)
    return kernel.points * max(1, int(1024 * nanoseconds / points)) // 1024


def solve(kernel: Kernel, processor: Processor, tile: RegisterTile | None = None) -> Schedule:
    tile = tile or choose_tile(kernel, processor)
    nanoseconds, moved = work(kernel, tile), traffic(kernel)
    is_static = isinstance(kernel.points, int)
    # Past half of the last cache, results would only push out what is still to be read.
    is_large = 2 * moved > processor.l3 or not is_static
    streamable = _streamable(kernel, processor) if is_large else []
    aligned = [k for k in streamable if _fills_lines(kernel.stores[k], tile)]
    if is_static and estimate(nanoseconds) * 4 < PARALLEL_WORK:
        blocks: dict[Axis, Size] = {axis: axis.extent for axis in kernel.outer}
    else:
        blocks = _outer_blocks(kernel, tile, _STAGED_BLOCK if aligned != streamable else None)
    blocks |= _inner_blocks(kernel, tile)

    def loops(axes: tuple[Axis, ...]) -> tuple[Loop, ...]:
        return tuple(
            Loop(axis, blocks[axis], tile.counts.get(axis, 1), _tail(kernel, tile, axis, processor))
            for axis in _loop_order(kernel, tile, axes)
        )

    schedule = Schedule(
        loops(kernel.outer),
        loops(kernel.inner),
        tile.packed,
        tile.lanes,
        nanoseconds,
        tile.by_row,
        _kept(kernel, tile),
    )
    if not is_large:
        return schedule
    staged = [k for k in streamable if k not in aligned and _fits_stage(kernel, k, schedule)]
    bytes_per_point = max(1, round(moved / max(1, estimate(kernel.points))))
    return replace(
        schedule,
        streamed=tuple(aligned),
        staged=tuple(staged),
        streams_from=0 if is_static else kernel.points * 2 * bytes_per_point - processor.l3,
        prefetch=_PREFETCH if 2 * moved > processor.l3 else 0,
    )


def _loop_order(kernel: Kernel, tile: RegisterTile, axes: tuple[Axis, ...]) -> list[Axis]:
    """As the heaviest operand lies in memory, unless the order is part of the meaning."""
    if kernel.is_scan or any(store.shift for store in kernel.stores):
        return list(axes)
    fastest = [axis for access in leading_accesses(kernel) for axis in memory_order(access)]
    first = [kernel.outer[-1]] if tile.by_row else []
    return [a for a in dict.fromkeys((*first, *fastest, *reversed(axes))) if a in axes][::-1]


def _outer_blocks(kernel: Kernel, tile: RegisterTile, most_bytes: int | None) -> dict[Axis, Size]:
    """Blocks in which each heavy operand is walked in long runs."""
    leaders = leading_accesses(kernel)
    itemsize = max((access.buffer.dtype.itemsize for access in leaders), default=4)
    row = max(1, estimate(volume(axis.extent for axis in (*kernel.inner, *kernel.serial))))
    share = estimate(kernel.points) * itemsize // _WANTED_BLOCKS
    if not isinstance(kernel.points, int):
        share = _STAGED_BLOCK
    capacity = min(max(share, _SMALLEST_BLOCK), most_bytes or _LARGEST_BLOCK) // itemsize
    parallel = [axis for axis in kernel.outer if axis not in kernel.serial]
    order = [axis for axis in reversed(_loop_order(kernel, tile, kernel.outer)) if axis in parallel]
    whole = {axis: axis.extent for axis in kernel.serial}
    if kernel.serial and not kernel.inner:
        # The accumulators of a block stay in the first cache, and nothing else is reused.
        kept = [a for a in order if all(a in memory_order(x)[:2] for x in leaders[:1])][:1]
        sizes = grow([Constraint(a, tile.counts.get(a, 1)) for a in kept], _LARGEST_BLOCK // 8)
        return (
            {axis: min(tile.counts.get(axis, 1), estimate(axis.extent)) for axis in parallel}
            | sizes
            | whole
        )
    least = {axis: tile.counts.get(axis, 1) for axis in parallel}
    for access in leaders[1:2] if not kernel.inner else ():
        if len(axes_of(access.offset)) == len(kernel.axes):
            run = [Constraint(axis, least[axis]) for axis in contiguous_axes(access)]
            sizes = grow(run, min(capacity, _TRANSPOSED_RUN // itemsize))
            least |= {axis: n for axis, n in sizes.items() if isinstance(n, int)}
    constraints = [Constraint(axis, least[axis]) for axis in order]
    if any(least[axis] != tile.counts.get(axis, 1) for axis in parallel):
        run = [c for c in constraints if c.axis in contiguous_axes(leaders[0])]
        return {**least, **grow(run, min(capacity, _TRANSPOSED_RUN // itemsize))}
    return grow(constraints, max(1, capacity // row)) | whole


def _inner_blocks(kernel: Kernel, tile: RegisterTile) -> dict[Axis, Size]:
    """Short runs of additions, wherever NumPy would sum pairwise."""
    sums = any(
        isinstance(v, Total) and v.reducer == "add" and v.dtype.is_float for v in kernel.values
    )
    order = _loop_order(kernel, tile, kernel.inner)[::-1]
    points = volume(tile.counts.get(axis, 1) for axis in order)
    extent = volume(axis.extent for axis in order)
    is_short = isinstance(extent, int) and extent <= 2 * _SUM_STEPS * estimate(points)
    if not sums or is_short or kernel.is_scan:
        return {axis: axis.extent for axis in order}
    constraints = [Constraint(axis, tile.counts.get(axis, 1)) for axis in order]
    return grow(constraints, _SUM_STEPS * estimate(points))


def _tail(kernel: Kernel, tile: RegisterTile, axis: Axis, processor: Processor) -> Tail:
    if tile.by_row and axis in kernel.outer:
        return Tail.MASK
    is_repeatable = not kernel.serial and set(kernel.reads).isdisjoint(kernel.writes)
    fits = isinstance(axis.extent, int) and axis.extent >= tile.counts.get(axis, 1)
    if tile.crossing is not None and is_repeatable and fits and axis in kernel.outer:
        return Tail.OVERLAP
    has_masks = "avx512bw" in processor.features and tile.packed == (axis,) and tile.registers == 1
    return Tail.MASK if has_masks and body_cost(kernel) > _MASKED_FROM_COST else Tail.PEEL


def _kept(kernel: Kernel, tile: RegisterTile) -> tuple[int, ...]:
    """The values that a later sweep needs again, and that are dearer to compute than to load."""
    if not kernel.inner or any(a in kernel.outer for a in tile.counts) != tile.by_row:
        return ()
    row = volume(axis.extent for axis in kernel.inner)
    if not isinstance(row, int):
        return ()
    room = _ROW_BUFFER // (row * (tile.counts[kernel.outer[-1]] if tile.by_row else 1))
    effort: dict[Value, int] = {}
    for value in kernel.values:
        is_free = isinstance(value, Const | Total) or value.axes.isdisjoint(kernel.inner)
        effort[value] = (
            0 if is_free else cost(value) + max(map(effort.__getitem__, value.operands), default=0)
        )
    kept: set[Value] = set()
    earlier: set[Value] = set()
    for sweep in sweeps(kernel):
        wanted = set(sweep.roots)
        for value in reversed(needed(kernel, sweep.roots)):
            if value not in wanted or value in kept:
                continue
            if (
                value in earlier
                and effort[value] >= _WORTH_KEEPING
                and room >= value.dtype.itemsize
            ):
                kept.add(value)
                room -= value.dtype.itemsize
            else:
                wanted.update(value.operands)
        earlier.update(needed(kernel, sweep.roots, frozenset(kept & earlier)))
    return tuple(k for k, value in enumerate(kernel.values) if value in kept)


def _streamable(kernel: Kernel, processor: Processor) -> list[int]:
    """The large stores to lines that the kernel does not read."""
    if not processor.triple.startswith("x86"):
        return []
    return [
        k
        for k, store in enumerate(kernel.stores)
        if not store.revisits
        and store.buffer not in kernel.reads
        and len(axes_of(store.offset)) == len(kernel.axes)
        and contiguous_axes(store)
    ]


def _fills_lines(store: Store, tile: RegisterTile) -> bool:
    """Whether tiles start on cache lines and follow one another, if the buffer starts on one."""
    run = contiguous_axes(store)
    per_line = _LINE // store.buffer.dtype.itemsize
    if tile.lanes * store.buffer.dtype.itemsize < 16 or run[0] not in tile.counts:
        return False
    if tile.crossing is not None and tile.counts[run[0]] % per_line:
        return False
    for axis in axes_of(store.offset):
        step, count = stride(store.offset, axis), tile.counts.get(axis, 1)
        if step is None:
            return False
        if axis in tile.packed[1:] or not isinstance(step, int):
            continue
        is_along = axis in tile.packed and step <= per_line
        if step * count % tile.lanes if is_along else axis != run[0] and step % per_line:
            return False
    return True


def _fits_stage(kernel: Kernel, number: int, schedule: Schedule) -> bool:
    """Whether a block of the store is one small run of memory."""
    store = kernel.stores[number]
    sizes = {loop.axis: minimum(loop.block, loop.axis.extent) for loop in schedule.outer}
    sizes |= {axis: axis.extent for axis in kernel.inner}
    points = volume(sizes.values())
    if (
        not isinstance(points, int)
        or kernel.limits
        or any(
            x.tail is Tail.OVERLAP and x.block != x.axis.extent and x.axis.extent % x.tile != 0
            for x in schedule.outer
        )
    ):
        return False
    span = 1 + sum((n - 1) * (stride(store.offset, axis) or 0) for axis, n in sizes.items())
    is_forward = all(estimate(stride(store.offset, axis) or 0) > 0 for axis in sizes)
    return (
        is_forward
        and span == points
        and _SMALLEST_BLOCK <= points * store.buffer.dtype.itemsize <= _LARGEST_BLOCK
    )
