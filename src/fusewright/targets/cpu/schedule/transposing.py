"""How the rows of a transposition's tile fall into the first cache, and what follows from that."""

from __future__ import annotations

import math

from fusewright.graph.index import Axis, estimate, stride
from fusewright.kernel.ir import Kernel, Load, Store
from fusewright.llvm.processor import LINE, WAY, Processor
from fusewright.schedule.tiling import contiguous_axes
from fusewright.targets.cpu.schedule.vectors import RegisterTile


def _crowding(access: Load | Store, tile: RegisterTile, processor: Processor) -> float:
    """The tile's rows that share a set, over the ways that it has."""

    def along(axis: Axis, rows: int) -> float:
        step = stride(access.offset, axis)
        if not isinstance(step, int) or step == 0:
            return 0
        return rows * math.gcd(step * access.buffer.dtype.itemsize, WAY) / WAY

    return max((along(*pair) for pair in tile.counts.items()), default=0) / processor.l1_ways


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
