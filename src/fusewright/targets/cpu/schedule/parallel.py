"""Splits the reductions that would leave cores idle, or walk memory against its grain."""

from __future__ import annotations

from fusewright.graph.index import Axis, Expr, Size, at_most, ceil_div, estimate, maximum, volume
from fusewright.kernel.ir import Kernel
from fusewright.kernel.sweeps import sweeps
from fusewright.llvm.processor import Processor
from fusewright.schedule.scans import split_scan
from fusewright.schedule.split import split_serial, split_totals
from fusewright.schedule.tiling import even_share, longest, tile_count, traffic
from fusewright.targets.cpu.schedule.blocks import loop_order
from fusewright.targets.cpu.schedule.scans import (
    LONG_SCAN,
    may_regroup,
    scans_in_lanes,
    scans_of,
    with_wide_sums,
)
from fusewright.targets.cpu.schedule.scatters import with_updates_in_rows
from fusewright.targets.cpu.schedule.search import can_split_search, split_search
from fusewright.targets.cpu.schedule.solver import work
from fusewright.targets.cpu.schedule.streams import stream_axis, with_streams
from fusewright.targets.cpu.schedule.vectors import RegisterTile, choose_tile

# With this many rows in a chunk, its partial results are a small part of the bytes moved.
_CHUNK_ROWS = 64
# With fewer rows than this to share out, they are split even if that means reading them again.
_FEW_TASKS = 8
_SCAN_CHUNK = 4096  # the fewest steps
_SCAN_LAUNCHES = 32  # a scan is split from this many times the least work that is shared out


def split_for_threads(kernel: Kernel, processor: Processor) -> list[Kernel]:
    if kernel.limits:
        return [kernel]
    if kernel.stores[0].shift:
        return with_updates_in_rows(kernel)
    if not kernel.inner and not kernel.serial:
        return [kernel]
    if kernel.is_scan:
        return _split_scan(kernel, processor)
    kernel = with_streams(kernel, processor)
    tile = choose_tile(kernel, processor)
    nanoseconds = estimate(work(kernel, tile, processor))
    is_static = isinstance(kernel.points, int)
    if is_static and nanoseconds < 2 * processor.parallel_ns:
        return [kernel]
    if kernel.serial:
        axis = longest(kernel.serial)
        return split_serial(kernel, axis, _chunk(axis, tile, _rows(kernel.outer, axis), 64))
    tasks = _tasks(kernel, tile)
    # Chunks of a slow axis leave the runs of memory whole.
    slow_first = loop_order(kernel, tile, kernel.inner)
    slow_first = [a for a in slow_first if a != stream_axis(kernel, processor)]
    ample = (a for a in slow_first if estimate(a.extent) * tasks >= processor.wanted_chunks)
    axis = next(ample, longest(kernel.inner))
    is_single_pass = len(sweeps(kernel)) == 1
    if _walks_columns(kernel, tile, processor, is_single_pass):
        parts = split_totals(kernel, axis, _chunk(axis, tile, _rows(kernel.inner, axis), 64), True)
    else:
        # Later sweeps would have to read the row again, so that needs a better reason.
        wanted = processor.wanted_chunks // tasks if is_single_pass or tasks < _FEW_TASKS else 1
        steps = tasks * max(1, estimate(axis.extent))
        least = -(-processor.chunk_ns * steps // max(1, nanoseconds))
        size = _chunk(axis, tile, least, max(1, wanted))
        has_open_rows = any(isinstance(a.extent, Expr) for a in kernel.outer)
        is_short = not is_single_pass or estimate(axis.extent) <= 4 * estimate(size)
        if wanted < 2 or at_most(axis.extent, size) or (has_open_rows and is_short):
            return [kernel]
        if can_split_search(kernel):
            multiple = tile.counts.get(axis, 1)
            probed = -(-processor.parallel_ns * steps // max(1, nanoseconds) // multiple) * multiple
            return split_search(kernel, axis, probed, size)
        parts = split_totals(kernel, axis, size)
    head, combining, *rest = parts
    return [head, combining, *(k for part in rest for k in split_for_threads(part, processor))]


def _tasks(kernel: Kernel, tile: RegisterTile) -> int:
    return max(1, estimate(tile_count({a: tile.counts.get(a, 1) for a in kernel.outer})))


def _split_scan(kernel: Kernel, processor: Processor) -> list[Kernel]:
    """Chunks are read twice, and take two launches, so this needs much work in few rows."""
    wide = with_wide_sums(kernel)
    if kernel.serial or not all(map(may_regroup, scans_of(wide))):
        return [kernel]
    whole = [wide if scans_in_lanes(kernel) else kernel]
    (axis,), tile = wide.inner, choose_tile(wide, processor)
    tasks, nanoseconds = _tasks(wide, tile), estimate(work(wide, tile, processor))
    if tasks >= _FEW_TASKS or nanoseconds < _SCAN_LAUNCHES * processor.parallel_ns:
        return whole
    # The chunks' totals are few enough to be scanned one by one, as a seamless split needs.
    chunks = min(processor.wanted_chunks // tasks, LONG_SCAN - 1)
    return list(split_scan(wide, _chunk(axis, tile, _SCAN_CHUNK, chunks), True) or whole)


def _walks_columns(
    kernel: Kernel, tile: RegisterTile, processor: Processor, is_single_pass: bool
) -> bool:
    """Whether a strip of accumulators in registers would take a sliver of each of many rows."""
    if kernel.is_contraction or not tile.packed or not set(tile.packed) <= set(kernel.outer):
        return False
    columns, rows = tile.packed[0], estimate(volume(axis.extent for axis in kernel.inner))
    if at_most(columns.extent, tile.counts[columns]) or rows <= processor.prefetch_streams:
        return False
    others = estimate(volume(axis.extent for axis in kernel.outer if axis not in tile.packed))
    # Rows that are counted only at launch may well outgrow the cache.
    is_known = all(isinstance(axis.extent, int) for axis in kernel.inner)
    room = processor.l1 // 2 if is_single_pass else processor.l2 // 4
    stays_cached = is_known and traffic(kernel) // max(1, others) <= room
    has_rows = all(at_most(1, axis.extent) for axis in kernel.inner)
    return has_rows and not stays_cached


def _rows(axes: tuple[Axis, ...], axis: Axis) -> int:
    """The steps along `axis` that give a chunk enough rows."""
    return -(-_CHUNK_ROWS // max(1, estimate(volume(a.extent for a in axes if a != axis))))


def _chunk(axis: Axis, tile: RegisterTile, least: int, most_chunks: int) -> Size:
    multiple = tile.counts.get(axis, 1)
    steps = ceil_div(axis.extent, multiple)
    size = maximum(-(-least // multiple), ceil_div(steps, most_chunks))
    if isinstance(size, int) and isinstance(steps, int):
        return min(even_share(steps, size) * multiple, estimate(axis.extent))
    return size * multiple
