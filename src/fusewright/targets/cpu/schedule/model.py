"""What a CPU schedule says."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection
from dataclasses import dataclass

from fusewright.graph.index import Axis, Size, minimum
from fusewright.kernel.ir import Kernel, Store
from fusewright.schedule.tiling import tile_count


class Tail(enum.Enum):
    """What happens where a tile does not divide its axis."""

    PEEL = "peel"  # a second, smaller copy of the body
    MASK = "mask"  # one copy, with masks throughout
    SCALAR = "scalar"  # whole registers, and then one step at a time
    OVERLAP = "overlap"  # the last tile moves back; only if doing a point twice does no harm


@dataclass(frozen=True)
class Loop:
    """An axis, cut into blocks, and those into tiles that are held in registers.

    A block is a multiple of the tile, or the whole axis, unless the tail is masked.
    """

    axis: Axis
    block: Size
    tile: int = 1
    tail: Tail = Tail.PEEL

    def __str__(self) -> str:
        tail = f" ({self.tail.value})" if self.axis.extent % self.tile != 0 else ""
        return f"{self.axis} block {self.block} tile {self.tile}{tail}"


@dataclass(frozen=True)
class Schedule:
    """Loops are listed outermost first. Threads share out the blocks of the outer ones. Sums start
    afresh in each block of the inner ones, and those results are added with compensation.

    A tile's `packed` axes lie row-major across registers of `lanes` lanes, and all but the first
    of them are whole. Its other axes are unrolled.
    """

    outer: tuple[Loop, ...]
    inner: tuple[Loop, ...]
    packed: tuple[Axis, ...] = ()
    lanes: int = 1
    work: Size = 0  # about the nanoseconds that one core needs
    by_row: bool = False  # sweep the last outer tile row by row; only totals share registers
    rows_at_once: int = 1  # of those, so many are swept side by side; it divides their number
    short_row: int = 0  # rows whose length comes with the call need no loop up to this length
    by_block: bool = False  # each sweep covers a whole block of rows before the next one starts
    joined: float = 1  # a thread runs up to so many of its blocks as one; all if it is infinite
    # A scatter's destinations, in equal ranges. A block takes only the updates for its own range.
    ranges: Loop | None = None
    aligned: int | None = None  # the store on whose cache lines whole tiles start
    kept: tuple[int, ...] = ()  # which of `Kernel.values` wait in a row buffer for a later sweep
    streamed: tuple[int, ...] = ()  # the stores that bypass the cache
    staged: tuple[int, ...] = ()  # those that do so a block at a time, through a buffer
    streams_from: Size = 0  # they bypass it only if this is not negative
    # Positions in `Kernel.accesses`, and how many elements ahead to fetch; None is the next block.
    prefetches: tuple[tuple[int, Size | None], ...] = ()

    @property
    def batch(self) -> Size:
        """The most rows that a tile of the last outer loop really holds."""
        return minimum(self.outer[-1].tile, self.outer[-1].block)

    @property
    def shared(self) -> tuple[Loop, ...]:
        """The loops whose blocks the threads share out."""
        return (*self.outer, self.ranges) if self.ranges else self.outer

    @property
    def blocks(self) -> Size:
        return tile_count({loop.axis: loop.block for loop in self.shared})

    def aligned_among(self, kernel: Kernel, stores: Collection[Store]) -> Store | None:
        store = None if self.aligned is None else kernel.stores[self.aligned]
        return store if store in stores else None

    def __str__(self) -> str:
        lines = [f"{side} {loop}" for side in ("outer", "inner") for loop in getattr(self, side)]
        lines.append(f"{self.lanes} lanes along {list(self.packed)}" if self.packed else "scalar")
        notes = {
            "row by row": self.by_row,
            f"{self.rows_at_once} rows at once": self.rows_at_once > 1,
            f"rows of up to {self.short_row} in one step": self.short_row,
            "each sweep covers a block": self.by_block,
            f"{self.ranges and self.ranges.axis.extent} ranges of destinations": self.ranges,
            "a thread joins its blocks": self.joined == math.inf,
            f"a thread joins up to {self.joined} blocks": 1 < self.joined < math.inf,
            f"tiles start on the cache lines of store {self.aligned}": self.aligned is not None,
            f"row buffers for {[f'v{k}' for k in self.kept]}": self.kept,
            f"stores {list(self.streamed)} bypass the cache": self.streamed,
            f"stores {list(self.staged)} bypass the cache through a buffer": self.staged,
            f"if {self.streams_from} >= 0": self.streams_from != 0,
            f"prefetch (access, elements ahead) {list(self.prefetches)}": self.prefetches,
        }
        return "\n".join(lines + [text for text, applies in notes.items() if applies])
