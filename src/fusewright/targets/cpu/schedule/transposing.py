"""How the rows of a transposition's tile fall into the first cache, and what follows from that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from fusewright.graph.index import Axis, estimate, exact_quotient, stride, substitute
from fusewright.kernel.ir import Kernel, Load, Store, Values
from fusewright.llvm.processor import LINE, WAY, Processor
from fusewright.schedule.tiling import contiguous_axes, traffic, walks
from fusewright.targets.cpu.schedule.vectors import TRANSPOSED_ROWS, RegisterTile


def _crowding(access: Load | Store, tile: RegisterTile, processor: Processor) -> float:
    """The tile's rows that share a set, over the ways that it has."""

    def along(axis: Axis, rows: int) -> float:
        step = stride(access.offset, axis)
        if not isinstance(step, int) or step == 0:
            return 0
        return rows * math.gcd(step * access.buffer.dtype.itemsize, WAY) / WAY

    return max((along(*pair) for pair in tile.counts.items()), default=0) / processor.l1_ways


def with_merged_rows(kernel: Kernel) -> Kernel:
    """Makes one axis of a short odd one and the next, if only the result is contiguous along them.

    A tile of whole short rows would write parts of lines. Operands now find each row by division.
    """
    if kernel.inner or kernel.serial or kernel.limits or len(orders := walks(kernel)) != 2:
        return kernel
    store, load = sorted(orders, key=lambda access: isinstance(access, Load))
    written, read = contiguous_axes(store)[:2], contiguous_axes(load)[:1]
    if isinstance(store, Load) or len(written) < 2 or not read or read[0] in written:
        return kernel
    short, long = written
    is_odd = (
        isinstance(short.extent, int)
        and short.extent < TRANSPOSED_ROWS
        and TRANSPOSED_ROWS % short.extent != 0
    )
    if not is_odd or min(estimate(long.extent), estimate(read[0].extent)) < TRANSPOSED_ROWS:
        return kernel
    merged = Axis(short.number, short.extent * long.extent)
    axes = {long: merged // short.extent, short: merged % short.extent}
    outer = tuple(merged if axis == short else axis for axis in kernel.outer if axis != long)
    return replace(kernel, outer=outer, stores=tuple(Values().copy(kernel.stores, axes, ())))


def straddles_lines(access: Load | Store, along: Axis) -> bool:
    """Whether the rows along an axis may start within a cache line."""
    start = substitute(access.offset, {along: 0}) * access.buffer.dtype.itemsize
    return exact_quotient(start, LINE) is None


def _is_large_square(kernel: Kernel, tile: RegisterTile, processor: Processor) -> bool:
    is_long = all(
        isinstance(a.extent, int) and a.extent >= 2 * TRANSPOSED_ROWS for a in tile.counts
    )
    is_plain = not kernel.inner and not kernel.serial and len(tile.counts) == 2
    return tile.crossing is not None and is_plain and is_long and 4 * traffic(kernel) > processor.l3


def _has_short_straddling_rows(access: Load | Store, along: Axis, processor: Processor) -> bool:
    is_short = estimate(along.extent) * access.buffer.dtype.itemsize <= processor.whole_row_bytes
    return isinstance(access, Store) and is_short and straddles_lines(access, along)


def whole_rows(kernel: Kernel, tile: RegisterTile, processor: Processor) -> Axis | None:
    """The side that blocks should not cut, because results' rows along it start within lines.

    A block is then one run of those results. It is narrow, so the other side must fill lines.
    """
    if not _is_large_square(kernel, tile, processor):
        return None
    sides = [(x, a) for x in kernel.accesses for a in contiguous_axes(x)[:1] if a in tile.counts]
    straddling = {axis for x, axis in sides if straddles_lines(x, axis)}
    return next(
        (a for x, a in sides if _has_short_straddling_rows(x, a, processor) and straddling == {a}),
        None,
    )


def fit_to_lines(
    kernel: Kernel, tile: RegisterTile, streamable: Sequence[Store], processor: Processor
) -> None:
    """Reshapes a square of 16-bit elements, which is only half a line long on one side."""
    if not tile.crossing or not _is_large_square(kernel, tile, processor):
        return
    (along,), across = tile.packed, tile.crossing

    def halves(stores: Sequence[Store], axis: Axis) -> list[Store]:
        return [x for x in stores if x.buffer.dtype.itemsize == 2 and stride(x.offset, axis) == 1]

    if tile.lanes == 2 * TRANSPOSED_ROWS:
        # Each whole register would be split over two lines, and only every other half of one.
        if any(
            _has_short_straddling_rows(x, along, processor) for x in halves(kernel.stores, along)
        ):
            tile.lanes, tile.counts = (
                TRANSPOSED_ROWS,
                {along: TRANSPOSED_ROWS, across: 2 * TRANSPOSED_ROWS},
            )
    elif tile.lanes == TRANSPOSED_ROWS and any(
        not straddles_lines(x, across) for x in halves(streamable, across)
    ):
        tile.counts[across] = 2 * TRANSPOSED_ROWS  # whole lines can bypass the cache


def stores_collide(kernel: Kernel, tile: RegisterTile, processor: Processor) -> bool:
    """Whether a tile's stores push each other out. Past the cache they take 0.5 to 0.8 as long."""
    return tile.crossing is not None and any(
        _crowding(x, tile, processor) > 1 for x in kernel.stores
    )


def should_run_across(
    kernel: Kernel, tile: RegisterTile, processor: Processor, is_large: bool
) -> bool:
    """Whether the innermost loop should be along the crossing axis, and not along the lanes.

    That pays if lines on that side would leave the cache before the rest of them is wanted.
    """
    across = tile.crossing
    if not across or across not in kernel.outer:
        return False
    if (rows := tile.counts.get(across, 1)) >= estimate(across.extent):
        return False
    side = [access for access in kernel.accesses if contiguous_axes(access)[:1] == [across]]
    is_partial = any(x.buffer.dtype.itemsize * rows < LINE for x in side)
    is_wasteful = (is_large and is_partial) or any(_crowding(x, tile, processor) > 1 for x in side)
    return is_wasteful and all(
        _crowding(x, tile, processor) < 1 for x in kernel.stores if x not in side
    )
