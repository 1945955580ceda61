"""Chooses a kernel's CPU schedule from a model of the processor."""

from __future__ import annotations

from dataclasses import replace

from fusewright.graph.index import Axis, Size, at_most, estimate
from fusewright.graph.nodes import Callee
from fusewright.kernel.ir import Invocation, Kernel
from fusewright.kernel.sweeps import sweeps
from fusewright.llvm.processor import Processor
from fusewright.schedule.dim import Tiles
from fusewright.schedule.tiling import traffic
from fusewright.targets.cpu.schedule import bandwidth
from fusewright.targets.cpu.schedule.blocks import (
    inner_blocks,
    joined_blocks,
    loop_order,
    outer_blocks,
    swept_block_bytes,
)
from fusewright.targets.cpu.schedule.model import Loop, Schedule, Tail
from fusewright.targets.cpu.schedule.overrides import cut_axes, outer_tiles, with_inner_tiles
from fusewright.targets.cpu.schedule.row_buffers import kept_values
from fusewright.targets.cpu.schedule.scatters import with_ranges
from fusewright.targets.cpu.schedule.transposing import fit_to_lines, should_run_across
from fusewright.targets.cpu.schedule.vectors import RegisterTile, body_cost, choose_tile, short_row

# From this many instructions on, masks cost less than compiling the body twice.
_MASKED_FROM_COST = 40


def plain_schedule(kernel: Kernel) -> Schedule:
    """Scalar loops on one thread, to tell a fault of scheduling from others."""
    outer, inner = (tuple(Loop(a, a.extent) for a in axes) for axes in (kernel.outer, kernel.inner))
    return Schedule(outer, inner)


def call_schedule(step: Invocation) -> Schedule:
    """A block for each of the callee's points."""
    assert isinstance(step.callee, Callee)
    return Schedule((Loop(Axis(0, step.callee.points), 1),), (), work=step.callee.work)


def work(kernel: Kernel, tile: RegisterTile, processor: Processor) -> Size:
    """About the nanoseconds that one core needs, with the data in its second cache."""
    points = max(1, estimate(kernel.points))
    instructions = body_cost(kernel) + 4 * (tile.crossing is not None)
    lanes = tile.lanes if tile.packed else 1
    computing = points * instructions / lanes / processor.instructions_per_ns
    nanoseconds = max(computing, traffic(kernel) / processor.l2_bytes_per_ns) + computing / 4
    if isinstance(kernel.points, int):
        return int(nanoseconds)
    return kernel.points * max(1, int(1024 * nanoseconds / points)) // 1024


def solve(
    kernel: Kernel,
    processor: Processor,
    company: int = 0,
    tiles: Tiles | None = None,
    repeats: int = 1,
    is_piece: bool = False,
) -> Schedule:
    """`company` is the bytes that other kernels of the same launch move. `tiles` are a user's.

    A kernel inside another's loops runs about `repeats` times in a call. One that `is_piece` writes
    a part of a buffer, and is shared out if the rest may be.
    """
    tile, moved = choose_tile(kernel, processor, cut_axes(tiles or {}), repeats), traffic(kernel)
    nanoseconds, is_static = work(kernel, tile, processor), isinstance(kernel.points, int)
    is_large = 2 * (moved + company) > processor.l3
    streams_from = bandwidth.streams_from(kernel, tile, processor, company)
    streamable = [] if at_most(streams_from, -1) else bandwidth.streamable(kernel, processor)
    bandwidth.widen_to_lines(tile, streamable)
    fit_to_lines(kernel, tile, streamable, processor)
    tile = with_inner_tiles(kernel, tile, tiles) if tiles else tile
    aligned = bandwidth.stores_to_align(kernel, tile, streamable, processor)
    direct = aligned or [store for store in streamable if bandwidth.fills_lines(store, tile)]
    may_stage = moved + company > processor.staging_from_l3s * processor.l3
    indirect = [store for store in streamable if may_stage and store not in direct]
    if not direct and should_run_across(kernel, tile, processor, is_large):
        tile.innermost = tile.crossing
    blocks: dict[Axis, Size] = {axis: axis.extent for axis in kernel.outer}
    swept_bytes = None if tiles else swept_block_bytes(kernel, tile, processor)
    is_shared = estimate(nanoseconds) * 4 >= processor.parallel_ns
    is_shared |= is_piece and company > processor.parallel_ns * processor.l2_bytes_per_ns
    if swept_bytes or not is_static or is_shared:
        most_bytes = processor.staged_block_bytes if indirect else processor.largest_block_bytes
        blocks = outer_blocks(kernel, tile, processor, swept_bytes or most_bytes, is_large)
    blocks |= inner_blocks(kernel, tile) | outer_tiles(tiles or {})

    def loops(axes: tuple[Axis, ...]) -> tuple[Loop, ...]:
        return tuple(
            Loop(axis, blocks[axis], tile.counts.get(axis, 1), _tail(kernel, tile, axis, processor))
            for axis in loop_order(kernel, tile, axes)
        )

    schedule = Schedule(
        loops(kernel.outer),
        loops(kernel.inner),
        tile.packed,
        tile.lanes,
        nanoseconds,
        tile.by_row,
        rows_at_once=tile.rows_at_once,
        short_row=short_row(kernel, tile, processor),
        by_block=swept_bytes is not None,
        aligned=kernel.stores.index(aligned[0]) if aligned else None,
        kept=kept_values(kernel, tile),
        streamed=tuple(map(kernel.stores.index, direct)),
        streams_from=0 if is_static or not direct else streams_from,
    )
    staged = [x for x in indirect if bandwidth.fits_stage(kernel, x, schedule, processor)]
    schedule = replace(schedule, staged=tuple(map(kernel.stores.index, staged)))
    stays_near = moved <= 2 * processor.l2 and (is_static or len(sweeps(kernel)) < 2)
    prefetches = () if stays_near else bandwidth.prefetches(kernel, schedule, processor, is_large)
    follows_blocks = tiles or staged or any(ahead is None for _, ahead in prefetches)
    joined = 1 if follows_blocks else joined_blocks(kernel, schedule, processor)
    return with_ranges(kernel, replace(schedule, joined=joined, prefetches=prefetches), processor)


def _tail(kernel: Kernel, tile: RegisterTile, axis: Axis, processor: Processor) -> Tail:
    if tile.by_row and axis in kernel.outer:
        return Tail.MASK
    is_repeatable = not kernel.serial and set(kernel.reads).isdisjoint(kernel.writes)
    fits = isinstance(axis.extent, int) and axis.extent >= tile.counts.get(axis, 1)
    if (
        tile.crossing is not None
        and tile.registers > 8
        and is_repeatable
        and fits
        and axis in kernel.outer
    ):
        return Tail.OVERLAP
    has_masks = "avx512bw" in processor.features and tile.packed == (axis,) and tile.registers == 1
    is_costly = body_cost(kernel) > _MASKED_FROM_COST
    return Tail.MASK if has_masks and is_costly and traffic(kernel) <= processor.l2 else Tail.PEEL
